"""Computes and certifies minimum cuts with a terminal capacity of any sign at each node.

Capacities are quantized as in `mincut`. They are float32 or float64, and `1.0 *` widens them.
These are plain functions for `TieredFunction`.
"""

import math
from typing import NamedTuple

from torchflow.flow._numba.boykov_kolmogorov import cancel_adjacent, run_boykov_kolmogorov
from torchflow.flow._numba.mincut import (
    LIMIT_FACTOR,
    MAX_CAPACITY,
    NUM_BITS,
    TOLERANCE,
    Workspace,
    drop_infinity,
    get_slice,
    mark_source_side,
)
from torchflow.flow._numba.pseudoflow import Array, run_pseudoflow

# Steps of Boykov-Kolmogorov for each arc and node, after which pseudoflow takes over. Noisy images
# need fewer than 2.
WORK_LIMIT_FACTOR = 8


class CutArrays(NamedTuple):
    """Edges `u`-`v`, their capacities, each node's terminal capacities, and the output `side`."""

    u: Array
    v: Array
    forward: Array
    backward: Array
    source: Array
    sink: Array
    side: Array


def find_graph_starts(batch: Array, u: Array, node_start: Array, edge_start: Array) -> bool:
    """Write each graph's first node and edge. Return False unless both are sorted by graph."""
    node = edge = 0
    for graph in range(len(node_start)):
        first = node_start[graph] = node
        edge_start[graph] = edge
        while node < len(batch) and batch[node] == graph:
            node += 1
        while edge < len(u) and first <= u[edge] < node:
            edge += 1
    return node == len(batch) and edge == len(u)


def solve_cuts(
    batch: CutArrays,
    node_start: Array,
    edge_start: Array,
    out: Array,
    workspace: Workspace,
    start: int,
    stop: int,
) -> None:
    """Solve problems `start` to `stop`, and write what `measure_cut` returns to each one's `out`.

    Problem p is graph p mod G of column p // G. The arrays of `batch` list their columns one after
    another, or just one if all share it.
    """
    num_graphs = len(node_start) - 1
    for problem in range(start, stop):
        column, graph = problem // num_graphs, problem % num_graphs
        arrays = CutArrays(
            batch.u[get_slice(batch.u, edge_start, column, graph)],
            batch.v[get_slice(batch.v, edge_start, column, graph)],
            batch.forward[get_slice(batch.forward, edge_start, column, graph)],
            batch.backward[get_slice(batch.backward, edge_start, column, graph)],
            batch.source[get_slice(batch.source, node_start, column, graph)],
            batch.sink[get_slice(batch.sink, node_start, column, graph)],
            batch.side[get_slice(batch.side, node_start, column, graph)],
        )
        if not workspace.forest.cancel_flag[0]:
            measures = solve_cut(arrays, node_start[graph], workspace)
            out[0, problem], out[1, problem], out[2, problem] = measures


def solve_cut(arrays: CutArrays, base: int, workspace: Workspace) -> tuple[float, float, float]:
    """Solve one problem, whose edges number its nodes from `base`."""
    arcs, forest, _, excess, _, _ = workspace
    num_nodes = len(arrays.side)
    flow_bound, total, max_degree = count_rows(arrays, base, arcs.first)
    while True:
        limit = min(LIMIT_FACTOR * flow_bound, MAX_CAPACITY) if flow_bound > 0 else 1.0
        max_load = 1 + 2 * min(1.0 * max_degree, total / limit)  # at a node, in limits
        exponent = math.frexp(limit)[1] + math.frexp(max_load)[1] - NUM_BITS
        unit = math.ldexp(1.0, max(exponent, -1074))
        fill_network(arrays, base, workspace, limit, unit)
        cancel_adjacent(arcs, excess, num_nodes)
        work_limit = WORK_LIMIT_FACTOR * (2 * len(arrays.u) + num_nodes)
        if not run_boykov_kolmogorov(arcs, forest, excess, arrays.side, work_limit):
            for node in range(num_nodes):
                forest.label[node] = 0
            run_pseudoflow(arcs, forest, excess, num_nodes)
            mark_source_side(arcs, excess, arrays.side, forest.parent)
        energy, cut, slack = measure_cut(arrays, base, workspace, limit, unit)
        if forest.cancel_flag[0] or not (slack > TOLERANCE * cut and 0 < 2 * cut < limit):
            return energy, cut, slack
        flow_bound = cut


def count_rows(arrays: CutArrays, base: int, first: Array) -> tuple[float, float, int]:
    """Write the offsets of the nodes' arcs to `first`.

    Returns an upper bound on any finite flow, the edges' total capacity, and the largest degree.
    """
    u, v, forward, backward, source, sink, side = arrays
    for node in range(len(side) + 1):
        first[node] = 0
    edge_total = finite_total = supply = demand = 0.0
    for edge in range(len(u)):
        first[u[edge] - base + 1] += u[edge] != v[edge]
        first[v[edge] - base + 1] += u[edge] != v[edge]
        forward_cap, reverse_cap = 1.0 * forward[edge], 1.0 * backward[edge]
        edge_total += max(forward_cap, reverse_cap)
        finite_total += max(drop_infinity(forward_cap), drop_infinity(reverse_cap))
    max_degree = 0
    for node in range(len(side)):
        max_degree = max(max_degree, first[node + 1])
        first[node + 1] += first[node]
        difference = 1.0 * source[node] - sink[node]
        supply, demand = supply + max(difference, 0.0), demand + max(-difference, 0.0)
        finite_total += drop_infinity(abs(difference))
    return min(supply, demand, edge_total, finite_total), edge_total, max_degree


def fill_network(
    arrays: CutArrays, base: int, workspace: Workspace, limit: float, unit: float
) -> None:
    """Fill the arcs and the excesses, in units."""
    u, v, forward, backward, source, sink, side = arrays
    (first, head, mate, residual), forest, slot, excess, _, _ = workspace
    cursor = forest.current
    for node in range(len(side)):
        cursor[node] = first[node]
        excess[node] = int(max(-limit, min(1.0 * source[node] - sink[node], limit)) / unit)
    for edge in range(len(u)):
        i, j = u[edge] - base, v[edge] - base
        if i != j:
            forward_arc, reverse_arc = cursor[i], cursor[j]
            cursor[i], cursor[j], slot[edge] = forward_arc + 1, reverse_arc + 1, forward_arc
            head[forward_arc], mate[forward_arc] = j, reverse_arc
            head[reverse_arc], mate[reverse_arc] = i, forward_arc
            residual[forward_arc] = int(min(1.0 * forward[edge], limit) / unit)
            residual[reverse_arc] = int(min(1.0 * backward[edge], limit) / unit)


def measure_cut(
    arrays: CutArrays, base: int, workspace: Workspace, limit: float, unit: float
) -> tuple[float, float, float]:
    """Return the fields of `CutMeasures`, from the input, `side` and the flow on each edge."""
    u, v, forward, backward, source, sink, side = arrays
    residual, slot, outflow = workspace.arcs.residual, workspace.slot, workspace.supply
    for node in range(len(side)):
        outflow[node] = 0
    cut = slack = 0.0
    is_feasible = True
    for edge in range(len(u)):
        i, j = u[edge] - base, v[edge] - base
        if i != j:
            forward_cap, reverse_cap = 1.0 * forward[edge], 1.0 * backward[edge]
            units = int(min(forward_cap, limit) / unit) - residual[slot[edge]]
            outflow[i] += units
            outflow[j] -= units
            flow = units * unit
            is_feasible &= (-reverse_cap <= flow) & (flow <= forward_cap)
            if side[i] != side[j]:
                cut += forward_cap if side[i] else reverse_cap
                slack += forward_cap - flow if side[i] else reverse_cap + flow
    energy = cut
    for node in range(len(side)):
        energy += sink[node] if side[node] else source[node]
        sign, difference = 1 - 2 * side[node], 1.0 * source[node] - sink[node]
        cut += max(0.0, sign * difference)
        slack += max(0.0, sign * (difference - outflow[node] * unit))
    return energy, cut, slack if is_feasible else math.inf

"""Computes a maximum flow and the smallest minimum cut of an edge list, through `pseudoflow`.

All arithmetic is in int64, so saturation is exact. Capacities are clamped to an upper bound on the
flow, and quantized to a power of two that leaves 62 bits for their total at the sources. If the cut
is far below that bound and quantization lost accuracy, the problem is solved again with the cut as
the bound.

These are plain functions for `TieredFunction`.
"""

import math
from typing import Any, NamedTuple

from torchflow.flow._numba.pseudoflow import NONE, Arcs, Array, Forest, run_pseudoflow
from torchflow.flow._numba.series_reduction import contract_series_nodes, restore_series_nodes

FREE, SOURCE, SINK = 0, 1, 2
NUM_BITS = 62
LIMIT_FACTOR = 1.001  # the limit over the cut's capacity; no clamped edge saturates
MAX_CAPACITY = 1.7e308
TOLERANCE = 1e-12  # the fraction of a floating cut that quantization may lose
MAX_CIRCULATION_RATIO = 4096.0  # edge flow over cut capacity, beyond which rounding loses the value


class FlowArrays(NamedTuple):
    """Edges `u`-`v` with int64 or float64 capacities, each node's role, and the output arrays."""

    u: Array
    v: Array
    forward: Array
    backward: Array
    role: Array
    flow: Array
    side: Array


class Workspace(NamedTuple):
    arcs: Arcs
    forest: Forest
    slot: Array  # the arc along each edge between free nodes
    excess: Array
    supply: Array  # each node's units from the sources: first available, then used
    demand: Array  # the same, to the sinks


def solve_problems(
    batch: FlowArrays,
    node_start: Array,
    edge_start: Array,
    workspace: Workspace,
    start: int,
    stop: int,
) -> bool:
    """Solve problems `start` to `stop`, and return whether all are bounded.

    Problem p is graph p mod G of column p // G. The arrays of `batch` list their columns one after
    another, or just one if all share it, and each graph numbers its nodes from 0.
    """
    num_graphs, is_bounded = len(node_start) - 1, True
    for problem in range(start, stop):
        column, graph = problem // num_graphs, problem % num_graphs
        arrays = FlowArrays(
            batch.u[get_slice(batch.u, edge_start, column, graph)],
            batch.v[get_slice(batch.v, edge_start, column, graph)],
            batch.forward[get_slice(batch.forward, edge_start, column, graph)],
            batch.backward[get_slice(batch.backward, edge_start, column, graph)],
            batch.role[get_slice(batch.role, node_start, column, graph)],
            batch.flow[get_slice(batch.flow, edge_start, column, graph)],
            batch.side[get_slice(batch.side, node_start, column, graph)],
        )
        is_bounded &= workspace.forest.cancel_flag[0] or solve_problem(arrays, workspace)
    return is_bounded


def get_slice(values: Array, start: Array, column: int, graph: int) -> slice:
    """Return the range of one problem in `values`, which may hold one column for all."""
    offset = column * start[-1] if len(values) > start[-1] else 0
    return slice(offset + start[graph], offset + start[graph + 1])


def solve_problem(arrays: FlowArrays, workspace: Workspace) -> bool:
    is_integral = len(arrays.flow) > 0 and not isinstance(arrays.flow[0], float)
    flow_bound, total_supply, supply_count = count_arcs(arrays, workspace.forest.current)
    while True:
        limit = (
            min(LIMIT_FACTOR * flow_bound + is_integral, MAX_CAPACITY) if flow_bound > 0 else 1.0
        )
        total = max(
            limit * 2.0**-NUM_BITS,
            min(total_supply * 2.0**-NUM_BITS, limit * 2.0**-NUM_BITS * supply_count),
        )
        exponent = max(math.frexp(max(total, 5e-324))[1], 0 if is_integral else -1074)
        build_residual_graph(arrays, workspace, limit, exponent)
        find_cut_and_flow(arrays, workspace)
        cut, direct_cut, rounding_loss, max_flow = read_flow(arrays, workspace, limit, exponent)
        is_approximate = exponent > 0 if is_integral else rounding_loss > TOLERANCE * cut
        if not ((is_approximate or max_flow > MAX_CIRCULATION_RATIO * cut) and 0 < 2 * cut < limit):
            return cut + direct_cut < math.inf
        flow_bound = cut
        count_arcs(arrays, workspace.forest.current)


def count_arcs(arrays: FlowArrays, degree: Array) -> tuple[float, float, int]:
    """Write the number of arcs of each free node to `degree`.

    Returns an upper bound on any finite flow through those nodes, and the total and the number of
    the capacities from the sources to them.
    """
    u, v, forward, backward, role, _, _ = arrays
    for node in range(len(role)):
        degree[node] = 0
    total_finite = total_supply = total_demand = 0.0
    supply_count = 0
    for edge in range(len(u)):
        i, j, forward_cap = u[edge], v[edge], float(forward[edge])
        reverse_cap = float(backward[edge])
        total_finite += max(drop_infinity(forward_cap), drop_infinity(reverse_cap))
        if role[i] == role[j] == FREE:
            degree[i] += i != j
            degree[j] += i != j
        elif role[i] + role[j] == SOURCE:
            total_supply += forward_cap if role[i] == SOURCE else reverse_cap
            supply_count += 1
        elif role[i] == FREE or role[j] == FREE:
            total_demand += forward_cap if role[j] == SINK else reverse_cap
    return min(total_finite, total_supply, total_demand), total_supply, supply_count


def drop_infinity(value: float) -> float:
    return value if value < math.inf else 0.0


def quantize_capacity(capacity: Any, limit: float, exponent: int, unit: float) -> int:
    """Return min(`capacity`, `limit`) in units of 2^exponent, rounded down."""
    if isinstance(capacity, float):
        return int(min(capacity, limit) / unit)
    return min(capacity >> exponent, int(limit / unit))


def dequantize_flow(units: int, like: Any, exponent: int, unit: float) -> Any:
    if isinstance(like, float):
        return units * unit
    return units << exponent


def build_residual_graph(
    arrays: FlowArrays, workspace: Workspace, limit: float, exponent: int
) -> None:
    """Fill the arcs between free nodes. Edges to terminals become supplies and demands."""
    u, v, forward, backward, role, _, _ = arrays
    (first, head, mate, residual), forest, slot, _, supply, demand = workspace
    cursor, unit = forest.current, math.ldexp(1.0, exponent)
    first[0] = 0
    for node in range(len(role)):
        first[node + 1], cursor[node] = first[node] + cursor[node], first[node]
        supply[node] = demand[node] = 0
    for edge in range(len(u)):
        i, j = u[edge], v[edge]
        forward_cap = quantize_capacity(forward[edge], limit, exponent, unit)
        reverse_cap = quantize_capacity(backward[edge], limit, exponent, unit)
        if role[i] != FREE:
            i, j, forward_cap, reverse_cap = j, i, reverse_cap, forward_cap
        if role[i] != FREE or i == j:
            continue
        if role[j] == SOURCE:
            supply[i] += reverse_cap
        elif role[j] == SINK:
            demand[i] = min(demand[i] + forward_cap, 2**NUM_BITS)
        else:
            forward_arc, reverse_arc = cursor[i], cursor[j]
            cursor[i], cursor[j], slot[edge] = forward_arc + 1, reverse_arc + 1, forward_arc
            head[forward_arc], mate[forward_arc] = j, reverse_arc
            residual[forward_arc] = forward_cap
            head[reverse_arc], mate[reverse_arc] = i, forward_arc
            residual[reverse_arc] = reverse_cap


def find_cut_and_flow(arrays: FlowArrays, workspace: Workspace) -> None:
    """Find the cut, and then return the remaining excess to the sources."""
    arcs, forest, _, excess, supply, demand = workspace
    role, side, label, queue = arrays.role, arrays.side, forest.label, forest.parent
    for node in range(len(role)):
        label[node] = 0 if role[node] == FREE else NONE
        excess[node] = supply[node] - demand[node]
    contract_series_nodes(arcs, label, supply, demand, len(role))
    for node in range(len(role)):
        side[node] = label[node] == NONE and role[node] == FREE
    run_pseudoflow(arcs, forest, excess, len(role))
    restore_series_nodes(arcs, side, supply, demand, len(role))

    mark_source_side(arcs, excess, side, queue)
    for node in range(len(role)):
        side[node] |= role[node] == SOURCE
        label[node] = 0 if side[node] else NONE
        demand[node] += min(excess[node], 0)
        excess[node] = max(excess[node], 0) - supply[node]
    run_pseudoflow(arcs, forest, excess, len(role))
    for node in range(len(role)):
        supply[node] = -excess[node]


def mark_source_side(arcs: Arcs, excess: Array, side: Array, queue: Array) -> None:
    """Write to `side` the nodes that the remaining excess reaches in the residual graph."""
    begin = end = 0
    for node in range(len(side)):
        side[node], queue[end] = excess[node] > 0, node
        end += int(excess[node] > 0)
    while begin < end:
        node = queue[begin]
        begin += 1
        for arc in range(arcs.first[node], arcs.first[node + 1]):
            neighbor = arcs.head[arc]
            if not side[neighbor] and arcs.residual[arc] > 0:
                side[neighbor], queue[end] = True, neighbor
                end += 1


def read_flow(
    arrays: FlowArrays, workspace: Workspace, limit: float, exponent: int
) -> tuple[float, float, float, float]:
    """Write `arrays.flow`.

    Returns the capacity of the cut without the source-to-sink edges, the capacity of those edges,
    the unused capacity of the cut, and the largest flow on another edge.
    """
    u, v, forward, backward, role, flow, side = arrays
    arcs, _, slot, _, supply, demand = workspace
    unit, cut, direct_cut, rounding_loss, max_flow = (math.ldexp(1.0, exponent), 0.0, 0.0, 0.0, 0.0)
    for edge in range(len(u)):
        i, j, forward_cap, reverse_cap, sign = (u[edge], v[edge], forward[edge], backward[edge], 1)
        if role[i] == SINK or role[j] == SOURCE:
            i, j, forward_cap, reverse_cap, sign = (j, i, reverse_cap, forward_cap, -1)
        if role[i] == SOURCE and role[j] == SINK:
            flow[edge] = sign * forward_cap
            direct_cut += forward_cap
            continue
        units = quantize_capacity(forward_cap, limit, exponent, unit)
        if i == j or role[i] == role[j] != FREE:
            units = 0
        elif role[i] == SOURCE:
            units = min(units, supply[j])
            supply[j] -= units
        elif role[j] == SINK:
            units = min(units, demand[i])
            demand[i] -= units
        else:
            units -= arcs.residual[slot[edge]]
        amount = dequantize_flow(units, forward_cap, exponent, unit)
        flow[edge], max_flow = sign * amount, max(max_flow, abs(float(amount)))
        if side[i] != side[j]:
            cut += forward_cap if side[i] else reverse_cap
            rounding_loss += forward_cap - amount if side[i] else reverse_cap + amount
    if cut == 0:  # all flow among the free nodes is a circulation
        for edge in range(len(u)):
            flow[edge] *= role[u[edge]] + role[v[edge]] == SOURCE + SINK
    return cut, direct_cut, rounding_loss, max_flow

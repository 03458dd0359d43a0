"""The minimum cut within a band around a cut, as in `flow_refinement.py`, for a compiled search."""

from typing import Any

import numpy as np

from torchflow.cuts._numba.fm_refinement import Workspace, initialize_gains
from torchflow.cuts._numba.primitives import Array, CsrArrays
from torchflow.flow._numba.pseudoflow import NONE, Arcs, Forest, run_pseudoflow
from torchflow.jit.compilation import compile_allocating

MIN_SLACK = 0.04  # of the node weight; `stretch` multiplies this in place of a smaller slack
CUT_UNITS = 2.0**30  # the integer capacity of the current cut, which limits that of an edge


@compile_allocating
def move_to_minimum_cut(
    matrix: CsrArrays,
    node_weight: Array,
    balance: Any,
    side: Array,
    workspace: Workspace,
    hops: int,
    stretch: float,
) -> bool:
    """Replace `side` by the lightest cut in its band, and return whether that is lighter.

    Of equal cuts, this is the one that takes the most from the side with the larger surplus.
    """
    state, n = workspace.state, len(node_weight)
    cut_weight, num_listed = initialize_gains(matrix, node_weight, (0, n), side, state)
    side_weight, nodes, index = state.side_weight, state.boundary, np.full(n, NONE, np.uint32)
    surplus = side_weight[0] - balance[0], side_weight[1] - balance[1]
    extra = stretch * max(surplus[0] + surplus[1], MIN_SLACK * (side_weight[0] + side_weight[1]))
    limits = (
        min(surplus[0] + extra, side_weight[0] / 2),
        min(surplus[1] + extra, side_weight[1] / 2),
    )
    size = _select_band(matrix, node_weight, side, limits, hops, nodes, num_listed, index)
    if not (size and cut_weight > 0):
        return False
    source = int(surplus[1] > surplus[0])
    arcs, excess = _build_network(matrix, side, source, nodes[:size], index, cut_weight)
    rows = np.zeros((10, size + 3), np.uint32)
    forest = Forest(
        rows[0], rows[1], rows[2], rows[3], rows[4], rows[5], rows[6], rows[7], rows[8], rows[9],
        workspace.cancel_flag,
    )  # fmt: skip
    run_pseudoflow(arcs, forest, excess, size)

    # The source side is the set of nodes reachable from the remaining excess.
    queue, is_reached, begin, end = rows[0], rows[1], 0, 0
    for i in range(size):
        is_reached[i], queue[end] = excess[i] > 0, i
        end += is_reached[i]
    while begin < end:
        for arc in range(arcs.first[queue[begin]], arcs.first[queue[begin] + 1]):
            if arcs.residual[arc] > 0 and not is_reached[arcs.head[arc]]:
                is_reached[arcs.head[arc]], queue[end] = True, arcs.head[arc]
                end += 1
        begin += 1
    gain = 0.0
    for i in range(size):
        node = nodes[i]
        if (side[node] == source) != is_reached[i]:
            side[node] ^= 1
            for entry in range(matrix.indptr[node], matrix.indptr[node + 1]):
                gain += matrix.values[entry] * (
                    1 - 2.0 * (side[matrix.indices[entry]] ^ side[node])
                )
    return gain > 0


@compile_allocating
def _select_band(
    matrix: CsrArrays,
    node_weight: Array,
    side: Array,
    limits: Any,
    hops: int,
    nodes: Array,
    num_listed: int,
    index: Array,
) -> int:
    """Extend the boundary in `nodes` by whole layers, within each side's weight limit.

    Returns the size of the band, and writes the `index` in `nodes` of each of its nodes.
    """
    indptr, indices, _ = matrix
    weight, size, end = np.zeros(2), 0, num_listed
    for position in range(end):
        index[nodes[position]] = 0
    for hop in range(hops):
        start = size
        for position in range(start, end):
            node = nodes[position]
            weight[side[node]] += node_weight[node] * (indptr[node] < indptr[node + 1])
        for position in range(start, end):
            node, index[nodes[position]] = nodes[position], NONE
            if weight[side[node]] <= limits[side[node]] and indptr[node] < indptr[node + 1]:
                nodes[size], index[node] = node, size
                size += 1
        end = size
        for position in range(start, size if hop + 1 < hops else start):
            node = nodes[position]
            for entry in range(indptr[node], indptr[node + 1]):
                other = indices[entry]
                if index[other] == NONE and side[other] == side[node]:
                    nodes[end], index[other] = other, 0
                    end += 1
    return size


@compile_allocating
def _build_network(
    matrix: CsrArrays, side: Array, source: int, nodes: Array, index: Array, cut_weight: float
) -> tuple[Arcs, Array]:
    """Return the arcs among `nodes`, and their net capacities from the rest of side `source`."""
    indptr, indices, values = matrix
    first, cursor = np.zeros(len(nodes) + 1, np.uint32), np.empty(len(nodes), np.uint32)
    for i in range(len(nodes)):
        cursor[i] = end = first[i]
        for entry in range(indptr[nodes[i]], indptr[nodes[i] + 1]):
            end += index[indices[entry]] != NONE
        first[i + 1] = end
    head, mate = np.empty(first[-1], np.uint32), np.empty(first[-1], np.uint32)
    residual, excess = np.empty(first[-1], np.int64), np.zeros(len(nodes), np.int64)
    for i in range(len(nodes)):
        for entry in range(indptr[nodes[i]], indptr[nodes[i] + 1]):
            j, capacity = index[indices[entry]], int(min(values[entry] / cut_weight, 2) * CUT_UNITS)
            if j == NONE:
                excess[i] += capacity if side[indices[entry]] == source else -capacity
            elif i < j:
                forward, backward = cursor[i], cursor[j]
                cursor[i], cursor[j] = forward + 1, backward + 1
                head[forward], mate[forward], residual[forward] = j, backward, capacity
                head[backward], mate[backward], residual[backward] = i, forward, capacity
    return Arcs(first, head, mate, residual), excess

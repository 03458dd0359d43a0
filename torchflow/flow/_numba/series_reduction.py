"""Contracts the nodes of degree two in the residual graph, and restores them after the solve.

In a road network most nodes have degree two. These are plain functions for `TieredFunction`.
"""

from torchflow.flow._numba.pseudoflow import NONE, Arcs, Array


def contract_series_nodes(
    arcs: Arcs, label: Array, supply: Array, demand: Array, num_nodes: int
) -> None:
    """Join the two arcs into each node of degree two without excess, and label it NONE.

    Its `supply` and `demand`, which are 0, then store the former residuals of those arcs.
    """
    first, head, mate, residual = arcs
    for node in range(num_nodes):
        first_out, second_out = first[node], first[node] + 1
        if first[node + 1] != second_out + 1 or supply[node] or demand[node]:
            continue
        if head[first_out] != head[second_out]:
            first_in, second_in = mate[first_out], mate[second_out]
            label[node], supply[node], demand[node] = NONE, residual[first_in], residual[second_in]
            head[first_in], mate[first_in] = head[second_out], second_in
            head[second_in], mate[second_in] = head[first_out], first_in
            residual[first_in] = min(residual[first_in], residual[second_out])
            residual[second_in] = min(residual[second_in], residual[first_out])


def restore_series_nodes(
    arcs: Arcs, bypassed: Array, supply: Array, demand: Array, num_nodes: int
) -> None:
    """Undo `contract_series_nodes`, and route each joined arc's flow through its node."""
    first, head, mate, residual = arcs
    for node in range(num_nodes - 1, -1, -1):
        if bypassed[node]:
            first_out, second_out = first[node], first[node] + 1
            first_in, second_in = mate[first_out], mate[second_out]
            flow = min(supply[node], residual[second_out]) - residual[first_in]
            head[first_in], mate[first_in] = node, first_out
            residual[first_in] = supply[node] - flow
            head[second_in], mate[second_in] = node, second_out
            residual[second_in] = demand[node] + flow
            residual[first_out] += flow
            residual[second_out] -= flow
            supply[node] = demand[node] = 0

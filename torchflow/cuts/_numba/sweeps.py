"""The starting cuts of a compiled search. These functions allocate nothing."""

from typing import Any

from torchflow.cuts._numba import fm_refinement
from torchflow.cuts._numba.fm_refinement import NOT_IN_HEAP, CutState, Workspace
from torchflow.cuts._numba.primitives import Array, CsrArrays, advance_seed

MIN_DEGREE_SKEW = 6  # the largest degree over the mean, from which a graph may have a dense core
PENALTY_STEP = 0.05  # added to a node's rate of absorption


def embed_nodes(
    matrix: CsrArrays,
    node_weight: Array,
    balance: Any,
    walk_weights: Array,
    scratch: Array,
    seed: int,
) -> None:
    """Take one round of the method in `spectral.py` on a sketch of one vector.

    Writes a random vector after the walk to `scratch[0]`. The walk is absorbed at the rates in
    `scratch[3]`, which increase where no balanced cut has so large an entry. `scratch[4]` holds
    the degrees.
    """
    indptr, indices, values = matrix
    n, total = len(node_weight), max(node_weight.sum(), 1e-200)
    embedding, x, y, penalty, degree = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    for i in range(n):
        seed = advance_seed(advance_seed(seed))
        x[i], embedding[i] = seed / 2**30 - 1, 0.0
    for probability in walk_weights:
        mean = 0.0
        for i in range(n):
            mean += x[i] * node_weight[i] / total
        for i in range(n):
            embedding[i] += probability * (x[i] - mean)
            neighbor_sum = 0.0
            for entry in range(indptr[i], indptr[i + 1]):
                neighbor_sum += values[entry] * x[indices[entry]]
            y[i] = ((neighbor_sum / degree[i] if degree[i] else x[i]) - mean) / (1 + penalty[i])
        x, y = y, x
    variance, minimum = 0.0, min(balance[0], balance[1])
    for i in range(n):
        variance += embedding[i] ** 2 * node_weight[i] / total
    for i in range(n):
        penalty[i] += PENALTY_STEP * (embedding[i] ** 2 * minimum > variance * (total - minimum))


def find_sweep_cut(
    matrix: CsrArrays,
    node_weight: Array,
    balance: Any,
    values: Array,
    side: Array,
    workspace: Workspace,
) -> None:
    """Write the cheapest cut whose side 1 has the nodes of the largest `values`."""
    (heaps, state, _), n = workspace, len(node_weight)
    heaps.sizes[0] = 0
    for i in range(n):
        side[i] = 0
        fm_refinement.set_key(heaps, 0, i, values[i])
    weight = fm_refinement.initialize_gains(matrix, node_weight, (0, n), side, state)[0]
    best_cost, best_count, count = (
        fm_refinement.compute_cost(weight, state.side_weight, balance),
        0,
        0,
    )
    while count < n and state.side_weight[0] >= balance[0]:
        i = state.moves[count] = fm_refinement.pop_max(heaps, 0)
        weight, count = weight - state.gain[i], count + 1
        fm_refinement.move_node(matrix, node_weight, side, state, i)
        cost = fm_refinement.compute_cost(weight, state.side_weight, balance)
        if cost < best_cost:
            best_cost, best_count = cost, count
    for move in range(best_count, count):
        side[state.moves[move]] = 0
    for i in range(n):
        heaps.heap_index[i] = NOT_IN_HEAP


def find_singleton_cut(
    matrix: CsrArrays, node_weight: Array, balance: Any, side: Array, state: CutState
) -> bool:
    """Write the cheapest balanced cut with one node on side 1. Returns whether there is one."""
    best, best_cost, total, side_weight = -1, fm_refinement.IMBALANCE_COST, 0.0, state.side_weight
    for i in range(len(side)):
        if node_weight[i] >= balance[1]:
            total = total or node_weight.sum()
            side_weight[0], side_weight[1] = total - node_weight[i], node_weight[i]
            cost = fm_refinement.compute_cost(sum_row(matrix, i), side_weight, balance)
            if cost < best_cost:
                best, best_cost = i, cost
    for i in range(len(side)):
        side[i] = i == best
    return best >= 0


def compute_densities(matrix: CsrArrays, node_weight: Array, density: Array) -> bool:
    """Write each node's degree over its weight, and return whether those are skewed."""
    volume = total = maximum = 0.0
    for i in range(len(node_weight)):
        degree = sum_row(matrix, i)
        density[i] = degree / max(node_weight[i], 1e-200)
        volume, total, maximum = volume + degree, total + node_weight[i], max(maximum, density[i])
    return maximum * total > MIN_DEGREE_SKEW * volume


def sum_row(matrix: CsrArrays, row: int) -> float:
    total = 0.0
    for entry in range(matrix.indptr[row], matrix.indptr[row + 1]):
        total += matrix.values[entry]
    return total

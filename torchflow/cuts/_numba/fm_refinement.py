"""Fiduccia and Mattheyses' local search for two-way cuts. `TieredFunction` compiles it."""

from typing import Any, NamedTuple

import numpy as np

from torchflow.cuts._numba.primitives import Array, CsrArrays, advance_seed

IMBALANCE_COST = 1e100  # times 1 + the weight deficit, which exceeds the cost of any balanced cut
NOT_IN_HEAP, MOVED = -1, -2  # special values of `heap_index`
MAX_PASSES, MAX_MOVES = 16, 400
MAX_COST_RATIO = 0.997  # passes continue while each reduces the cost below this fraction


class CutBatch(NamedTuple):
    """Fields of a `BisectionProblem`, and k cuts of each graph. Job j is column j mod k."""

    node_weight: Array
    offsets: Array
    min_side_weight: Array
    is_ratio_cut: bool
    sides: Array  # (k · n,) 0 or 1, column after column
    cost: Array  # of each job
    seed: int


class Heaps(NamedTuple):
    """A binary max-heap of the movable nodes of each side."""

    keys: Array  # (2, n)
    nodes: Array  # (2, n)
    sizes: Array  # (2,)
    heap_index: Array  # (n,) each node's index in its heap, or NOT_IN_HEAP or MOVED


class CutState(NamedTuple):
    """The incrementally updated state of one cut."""

    gain: Array  # (n,) the decrease in cut weight if a node moves
    degree: Array
    side_weight: Array  # (2,) the node weight of each side
    boundary: Array  # the nodes that may have an edge in the cut
    is_listed: Array  # (n,) whether a node is among those
    moves: Array  # of the current pass


class Workspace(NamedTuple):
    heaps: Heaps
    state: CutState
    cancel_flag: Array  # set by Ctrl-C


def create_workspace(n: int, cancel_flag: Array) -> Workspace:
    """Return a workspace for graphs of up to `n` nodes. No other function here allocates."""
    floats, indices = np.empty((4, n)), np.empty((4, n), np.uint32)
    heap_index, is_listed = np.full(n, NOT_IN_HEAP, np.int32), np.empty(n, np.bool_)
    heaps = Heaps(floats[:2], indices[:2], np.empty(2, np.int64), heap_index)
    state = CutState(floats[2], floats[3], np.empty(2), indices[2], is_listed, indices[3])
    return Workspace(heaps, state, cancel_flag)


def refine_batch(matrix: CsrArrays, batch: CutBatch, workspace: Workspace) -> None:
    """Refine `batch.sides` in place, and write their costs."""
    node_weight, n = batch.node_weight, len(batch.node_weight)
    for job in range(len(batch.cost)):
        graph, column = divmod(job, len(batch.sides) // n)
        span = batch.offsets[graph], batch.offsets[graph + 1]
        minimum = batch.min_side_weight
        balance = minimum[graph, 0], minimum[graph, 1], batch.is_ratio_cut
        side, seed = batch.sides[column * n : column * n + n], batch.seed + job
        cost = refine_cut(matrix, node_weight, span, balance, side, workspace, seed, MAX_MOVES)
        batch.cost[job] = cost


def refine_cut(
    matrix: CsrArrays,
    node_weight: Array,
    span: Any,
    balance: Any,
    side: Array,
    workspace: Workspace,
    seed: int,
    max_moves: int,
) -> float:
    """Run passes that move each node at most once and roll back to their cheapest cut.

    `span` is the graph's range of nodes. `balance` is the two minimum side weights and
    `is_ratio_cut`. A pass ends after `max_moves` without improvement. Returns the cost of the cut.
    """
    indptr, indices, _ = matrix
    heaps, state, cancel_flag = workspace
    gain, degree, side_weight, boundary, is_listed, moves = state
    keys, nodes, sizes, heap_index = heaps
    weight, num_listed = initialize_gains(matrix, node_weight, span, side, state)
    best_cost, max_degree = compute_cost(weight, side_weight, balance), 0.0
    for _ in range(MAX_PASSES):
        # The latest update breaks ties, so that consecutive moves stay local.
        time_step = 1e-13 * weight
        timestamp = time_step * num_listed
        sizes[0] = sizes[1] = num_kept = 0
        for index in range(num_listed):
            i = boundary[index]
            is_listed[i] = gain[i] > -0.999999 * degree[i] or degree[i] == 0
            if is_listed[i]:
                boundary[num_kept] = i
                num_kept += 1
                seed = advance_seed(seed)
                set_key(heaps, side[i], i, gain[i] + timestamp * seed / 2**31)
        num_listed = num_kept

        num_moves = num_accepted = 0
        previous_cost, best_weight = best_cost, weight
        best_deficit = _get_deficit(side_weight, balance)
        limit, has_interior = min(max_moves, 15 + num_listed), False
        while num_moves - num_accepted < limit and not cancel_flag[0]:
            source = int(side_weight[1] - balance[1] > side_weight[0] - balance[0])
            if _get_deficit(side_weight, balance) <= 0:
                other = 1 - source
                if sizes[other] and (
                    not sizes[source] or keys[other, 0] > keys[source, 0] + timestamp
                ):
                    source = other
            elif not has_interior and not sizes[source]:  # only interior nodes can move
                has_interior = True
                for node in range(*span):
                    if side[node] == source and heap_index[node] == NOT_IN_HEAP:
                        set_key(heaps, side[node], node, gain[node])
            if not sizes[source]:
                break
            i = moves[num_moves] = pop_max(heaps, source)
            num_moves += 1
            weight, max_degree = weight - gain[i], max(max_degree, degree[i])
            move_node(matrix, node_weight, side, state, i)
            if not is_listed[i]:
                is_listed[i], boundary[num_listed] = True, i
                num_listed += 1
            for entry in range(indptr[i], indptr[i + 1]):
                j = indices[entry]
                if heap_index[j] != MOVED:
                    timestamp += time_step
                    set_key(heaps, side[j], j, gain[j] + timestamp)
                if not is_listed[j]:
                    is_listed[j], boundary[num_listed] = True, j
                    num_listed += 1
            cost = compute_cost(weight, side_weight, balance)
            deficit = _get_deficit(side_weight, balance)
            if cost < best_cost or (cost == best_cost and deficit < best_deficit):
                best_cost, best_weight, best_deficit = cost, weight, deficit
                num_accepted = num_moves

        for move in range(num_moves):
            heap_index[moves[move]] = NOT_IN_HEAP
            if move >= num_accepted:
                move_node(matrix, node_weight, side, state, moves[move])
        for heap in range(2):
            for index in range(sizes[heap]):
                heap_index[nodes[heap, index]] = NOT_IN_HEAP
        weight = best_weight
        if weight < 1e-7 * max_degree:  # the running sums have cancelled
            weight, num_listed = initialize_gains(matrix, node_weight, span, side, state)
            best_cost, max_degree = compute_cost(weight, side_weight, balance), 0.0
        is_rebalancing = IMBALANCE_COST <= best_cost < previous_cost
        if not (best_cost < MAX_COST_RATIO * previous_cost or is_rebalancing):
            break
    return best_cost


def initialize_gains(
    matrix: CsrArrays, node_weight: Array, span: Any, side: Array, state: CutState
) -> tuple[float, int]:
    """Initialise `state`. Returns the cut weight and the number of boundary nodes."""
    indptr, indices, values = matrix
    gain, degree, side_weight, boundary, is_listed, _ = state
    weight = weight_true = weight_false = 0.0
    num_listed = 0
    for i in range(*span):
        total = external = 0.0
        for entry in range(indptr[i], indptr[i + 1]):
            total += values[entry]
            external += values[entry] * (side[indices[entry]] ^ side[i])
        degree[i], gain[i] = total, 2 * external - total
        weight_true += node_weight[i] * side[i]
        weight_false += node_weight[i] * (1 - side[i])
        weight += external
        is_listed[i], boundary[num_listed] = external > 0 or total == 0, i
        num_listed += is_listed[i]
    side_weight[0], side_weight[1] = weight_false, weight_true
    return weight / 2, num_listed


def _get_deficit(side_weight: Array, balance: Any) -> float:
    return max(balance[0] - side_weight[0], balance[1] - side_weight[1])


def compute_cost(weight: float, side_weight: Array, balance: Any) -> float:
    deficit = _get_deficit(side_weight, balance)
    if deficit > 0:
        return IMBALANCE_COST * (1 + deficit)
    return weight / min(side_weight[0], side_weight[1]) if balance[2] else weight


def move_node(matrix: CsrArrays, node_weight: Array, side: Array, state: CutState, i: int) -> None:
    indptr, indices, values = matrix
    gain, side_weight = state.gain, state.side_weight
    side_weight[side[i]] -= node_weight[i]
    side[i] ^= 1
    side_weight[side[i]] += node_weight[i]
    gain[i] = -gain[i]
    for entry in range(indptr[i], indptr[i + 1]):
        j = indices[entry]
        gain[j] += values[entry] * (4.0 * (side[i] ^ side[j]) - 2.0)


def set_key(heaps: Heaps, heap: Any, node: Any, key: float) -> None:
    """Insert `node` into a heap, or change its key there."""
    keys, nodes, sizes, heap_index = heaps
    index = heap_index[node]
    if index == NOT_IN_HEAP:
        index = sizes[heap]
        sizes[heap] += 1
    while index > 0 and keys[heap, (index - 1) >> 1] < key:
        parent = (index - 1) >> 1
        keys[heap, index], nodes[heap, index] = keys[heap, parent], nodes[heap, parent]
        heap_index[nodes[heap, index]], index = index, parent
    while 2 * index + 1 < sizes[heap]:
        child = 2 * index + 1
        child += child + 1 < sizes[heap] and keys[heap, child + 1] > keys[heap, child]
        if keys[heap, child] <= key:
            break
        keys[heap, index], nodes[heap, index] = keys[heap, child], nodes[heap, child]
        heap_index[nodes[heap, index]], index = index, child
    keys[heap, index], nodes[heap, index], heap_index[node] = key, node, index


def pop_max(heaps: Heaps, heap: int) -> int:
    keys, nodes, sizes, heap_index = heaps
    top = nodes[heap, 0]
    last = sizes[heap] = sizes[heap] - 1
    heap_index[nodes[heap, last]] = 0
    set_key(heaps, heap, nodes[heap, last], keys[heap, last])
    heap_index[top] = MOVED
    return top

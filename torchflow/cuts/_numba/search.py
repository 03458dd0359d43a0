"""The multilevel search of one graph within one compiled call.

Below about 100,000 edges, tensor operations between the steps would take most of the time. Jobs
share nothing, so their results do not depend on the number of threads.
"""

from typing import Any, NamedTuple

import numpy as np

from torchflow.cuts._numba import clustering, fm_refinement, primitives, sweeps
from torchflow.cuts._numba.band_flow import move_to_minimum_cut
from torchflow.cuts._numba.contraction import coarsen_graph
from torchflow.cuts._numba.fm_refinement import CutBatch, Workspace, refine_cut
from torchflow.cuts._numba.primitives import Array, CsrArrays, advance_seed
from torchflow.flow._numba import pseudoflow
from torchflow.jit.compilation import compile_allocating
from torchflow.jit.openmp import ParallelKernel
from torchflow.jit.tiered_jit import register_functions

NUM_SWEEPS, MIN_SWEEPS = 8, 2  # on all copies of the coarsest level, and on each
NUM_EXTRA_CUTS = 2  # of a level: its dense core, and a single node

for _module in (primitives, clustering, fm_refinement, pseudoflow, sweeps):
    register_functions(_module)
_create_workspace = compile_allocating(fm_refinement.create_workspace)


class SearchPlan(NamedTuple):
    """The parameters of one job. Counts are by depth, and the last entry repeats."""

    copy_counts: Array  # coarsenings of all the copies of a level; empty to refine a given cut
    cut_counts: Array  # cuts that they refine together
    flow_counts: Array  # cuts of each copy that get flow refinement
    bands: Array  # (b, 2) `hops` and `stretch` of each flow
    budget: float  # limits a level's entries times its cuts, relative to the finest level's entries
    max_moves: int  # as in `refine_cut`
    walk_weights: Array  # the probability of each length of the random walk


class Level(NamedTuple):
    matrix: CsrArrays
    node_weight: Array
    balance: Any  # as in `refine_cut`
    label: Array  # the node that contains each node of the finer level
    multiplicity: int  # the number of copies of this level in the search
    num_copies: int  # of the next level, for each of those
    num_cuts: int  # to take from each of these
    sides: Array  # (capacity, n) the candidate cuts
    counts: Array  # the copies made, and the rows of `sides` filled


@ParallelKernel
def run_searches(
    matrix: CsrArrays,
    batch: CutBatch,
    plan: SearchPlan,
    cancel_flag: Array,
    is_connected: Array,
    start: int,
    stop: int,
) -> None:
    """Write `batch.sides` and `batch.cost` for the jobs `start` to `stop`.

    A search also writes `is_connected`. Coarsening merges only components that are single nodes.
    """
    n = len(batch.node_weight)
    for job in range(np.int64(start), np.int64(stop)):
        graph, column = divmod(job, len(batch.sides) // n)
        first, end = batch.offsets[graph], batch.offsets[graph + 1]
        side, seed = batch.sides[column * n + first : column * n + end], batch.seed + 7919 * job
        minimum = batch.min_side_weight[graph]
        balance = minimum[0], minimum[1], batch.is_ratio_cut
        rows, node_weight = _extract_rows(matrix, first, end), batch.node_weight[first:end]
        workspace = _create_workspace(len(side), cancel_flag)
        max_work = plan.budget * (len(rows.indices) + 1)
        label = np.empty(0, np.uint32)
        levels = [_create_level(rows, node_weight, balance, label, plan, len(label), 1, max_work)]
        if not len(plan.copy_counts):
            _append_cut(levels[0], side, label)

        # The copies of the levels form a tree, which this traverses depth first.
        while not cancel_flag[0]:
            level, depth, seed = levels[-1], len(levels) - 1, advance_seed(seed)
            if level.counts[0] < level.num_copies:
                level.counts[0] += 1
                coarse, weight, label = coarsen_graph(level.matrix, level.node_weight, seed)
                relaxed, count = (
                    _relax_balance(balance, weight),
                    level.multiplicity * level.num_copies,
                )
                levels.append(
                    _create_level(coarse, weight, relaxed, label, plan, depth + 1, count, max_work)
                )
                continue
            if len(plan.copy_counts):
                if not level.num_copies:
                    is_connected[job] = _is_connected(level.matrix)
                _append_sweep_cuts(level, depth, plan, workspace, seed)
            cost = _refine_candidates(level, depth, plan, workspace, seed)
            levels.pop()
            if not depth:
                best = cost.argmin()
                batch.cost[job] = cost[best]
                _copy_values(level.sides[best], side)
                break
            for _ in range(levels[-1].num_cuts):
                best = _take_cheapest(cost)
                if best >= 0:
                    _append_cut(levels[-1], level.sides[best], level.label)


@compile_allocating
def _extract_rows(matrix: CsrArrays, first: int, end: int) -> CsrArrays:
    """Return the diagonal block of the nodes `first` to `end`."""
    indptr, entries = (
        matrix.indptr[first : end + 1],
        slice(matrix.indptr[first], matrix.indptr[end]),
    )
    indices = matrix.indices[entries]
    if first:
        indptr, indices = _subtract_offset(indptr, indptr[0]), _subtract_offset(indices, first)
    return CsrArrays(indptr, indices, matrix.values[entries])


@compile_allocating
def _subtract_offset(values: Array, offset: int) -> Array:
    out = np.empty(len(values), np.uint32)
    for index in range(len(values)):
        out[index] = values[index] - offset
    return out


@compile_allocating
def _create_level(
    matrix: CsrArrays,
    node_weight: Array,
    balance: Any,
    label: Array,
    plan: SearchPlan,
    depth: int,
    multiplicity: int,
    max_work: float,
) -> Level:
    n, num_copies, num_cuts = len(node_weight), 0, 0
    if len(plan.copy_counts) and n > clustering.MAX_COARSEST_NODES:
        total = min(_get_count(plan.cut_counts, depth), int(max_work / (len(matrix.indices) + 1)))
        num_copies = max(1, min(_get_count(plan.copy_counts, depth), total) // multiplicity)
        num_cuts = max(1, total // (multiplicity * num_copies))
    capacity = NUM_EXTRA_CUTS + (
        num_copies * num_cuts or max(MIN_SWEEPS, NUM_SWEEPS // multiplicity)
    )
    sides, counts = np.empty((capacity, n), np.uint8), np.zeros(2, np.int64)
    shape = multiplicity, num_copies, num_cuts
    return Level(matrix, node_weight, balance, label, *shape, sides, counts)


@compile_allocating
def _relax_balance(balance: Any, node_weight: Array) -> Any:
    """Return `balance` with enough slack for heavy nodes to move, as `relax_balance` does."""
    slack, heaviest = -balance[0] - balance[1], 0.0
    for weight in node_weight:
        slack, heaviest = slack + weight, max(heaviest, weight)
    change = max(0.0, clustering.MIN_SLACK * heaviest - slack) / 2
    low, high = balance[0], balance[1]
    return max(low - change, low / 2), max(high - change, high / 2), balance[2]


@compile_allocating
def _is_connected(matrix: CsrArrays) -> bool:
    """Return whether a coarsest level is connected, with its nodes as the bits of an integer."""
    n, reached, previous = len(matrix.indptr) - 1, 1, 0
    while reached != previous:
        previous = reached
        for node in range(n):
            for entry in range(matrix.indptr[node], matrix.indptr[node + 1]):
                reached |= (reached >> node & 1) << np.int64(matrix.indices[entry])
    return n > 1 and reached == (1 << n) - 1


@compile_allocating
def _append_sweep_cuts(
    level: Level, depth: int, plan: SearchPlan, workspace: Workspace, seed: int
) -> None:
    """Append the cuts of a coarsest level, and those that coarser levels cannot contain."""
    matrix, weight, balance = level.matrix, level.node_weight, level.balance
    sides, counts = level.sides, level.counts
    scratch = np.empty((5, len(weight)))
    for node in range(0 if level.num_copies else len(weight)):
        scratch[3, node], scratch[4, node] = 0.0, sweeps.sum_row(matrix, node)
    for index in range(0 if level.num_copies else len(sides) - NUM_EXTRA_CUTS):
        sweeps.embed_nodes(
            matrix, weight, balance, plan.walk_weights, scratch, seed + 104729 * index
        )
        sweeps.find_sweep_cut(matrix, weight, balance, scratch[0], sides[counts[1]], workspace)
        counts[1] += 1
    if not depth and sweeps.compute_densities(matrix, weight, scratch[0]):
        sweeps.find_sweep_cut(matrix, weight, balance, scratch[0], sides[counts[1]], workspace)
        counts[1] += 1
    counts[1] += sweeps.find_singleton_cut(
        matrix, weight, balance, sides[counts[1]], workspace.state
    )


@compile_allocating
def _refine_candidates(
    level: Level, depth: int, plan: SearchPlan, workspace: Workspace, seed: int
) -> Array:
    """Refine the cuts of `level` in place, and return their costs."""
    matrix, node_weight, balance = level.matrix, level.node_weight, level.balance
    span, count = (0, len(node_weight)), level.counts[1]
    cost, pending, trial = np.empty(count), np.empty(count), np.empty(span[1], np.uint8)
    limit = plan.max_moves
    for index in range(count):
        side = level.sides[index]
        cost[index] = refine_cut(
            matrix, node_weight, span, balance, side, workspace, seed + index, limit
        )
        pending[index] = cost[index]
    for _ in range(_get_count(plan.flow_counts, depth)):
        index = _take_cheapest(pending)
        if index < 0:
            break
        for band in range(len(plan.bands)):
            _copy_values(level.sides[index], trial)
            hops, stretch = int(plan.bands[band, 0]), plan.bands[band, 1]
            if move_to_minimum_cut(matrix, node_weight, balance, trial, workspace, hops, stretch):
                new_cost = refine_cut(
                    matrix, node_weight, span, balance, trial, workspace, seed, limit
                )
                if new_cost < cost[index]:
                    cost[index] = new_cost
                    _copy_values(trial, level.sides[index])
    return cost


@compile_allocating
def _append_cut(level: Level, side: Array, label: Array) -> None:
    """Append `side` of the coarser level with `label`, or of this level if `label` is empty."""
    out = level.sides[level.counts[1]]
    level.counts[1] += 1
    for node in range(len(out)):
        out[node] = side[label[node] if len(label) else node]


@compile_allocating
def _take_cheapest(cost: Array) -> int:
    """Return the index of the least finite `cost`, or -1, and set all equal ones to infinity."""
    best = cost.argmin()
    minimum = cost[best]
    for index in range(len(cost)):
        cost[index] = np.inf if cost[index] == minimum else cost[index]
    return best if minimum < np.inf else -1


@compile_allocating
def _get_count(counts: Array, depth: int) -> int:
    return counts[min(depth, len(counts) - 1)]


@compile_allocating
def _copy_values(source: Array, out: Array) -> None:
    for index in range(len(out)):  # a slice assignment takes seconds to compile
        out[index] = source[index]

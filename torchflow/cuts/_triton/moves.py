# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The step of `move_step.py` in three kernels: rank the nodes, find the thresholds, and move.

Only `histograms` has several writers, which add to it. Each cut has `shard_count` copies of its
histogram, because atomic sums on one address serialise. The step number is on the device, so that
a captured step can be replayed.
"""

import torch
import triton
import triton.language as tl

from torchflow.cuts import move_step
from torchflow.cuts._numba import fm_refinement
from torchflow.cuts.bisection_problem import BisectionProblem
from torchflow.kernels import BoundKernel, chain_kernels
from torchflow.kernels._triton import launch, products
from torchflow.kernels._triton.graph_kernels import compile_kernel
from torchflow.kernels._triton.products import _multiply_tile, get_tile
from torchflow.kernels._triton.setup import get_chunks

NUM_MAGNITUDES = tl.constexpr(move_step.NUM_MAGNITUDES)
FROZEN_BUCKET = tl.constexpr(move_step.FROZEN_BUCKET)
BUCKETS_PER_OCTAVE = tl.constexpr(move_step.BUCKETS_PER_OCTAVE)
UNIT_MAGNITUDE = tl.constexpr(move_step.UNIT_MAGNITUDE)
VIOLATION_PERIOD = tl.constexpr(move_step.VIOLATION_PERIOD)
MAX_VIOLATION = tl.constexpr(move_step.MAX_VIOLATION)
DRIFT, DRIFT_STEPS = tl.constexpr(move_step.DRIFT), tl.constexpr(move_step.DRIFT_STEPS)
NOISE_STRIDE = tl.constexpr(move_step.NOISE_STRIDE)
IMBALANCE_COST = tl.constexpr(fm_refinement.IMBALANCE_COST)
CUT_SLOT, NUM_SLOTS = tl.constexpr(127), tl.constexpr(128)  # the cut weight follows the buckets
MAX_SHARDS, NODES_PER_SHARD = tl.constexpr(16), 512
ROWS, COLUMNS = 64, 4  # of a tile; one shape, so that each kernel is compiled once


@compile_kernel
def rank_nodes(
    indptr, indices, values, chunk_indptr, chunk_sums, side, nodes, graphs, is_movable,
    node_weight, degree, noise_scale, gain_scale, temperatures, logistic, steps, buckets,
    histograms, shard_count, node_count, size, width,
    HAS_LONG_ROWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write the bucket of each band node, and add its weight and its cut edges to the histogram."""
    row, column, offsets, inside = get_tile(tl.program_id(0), size, width, ROWS, COLUMNS)
    is_row, step = row < size, tl.load(steps)
    node, source = tl.load(nodes + row, is_row, node_count), step % 2
    to_true = _multiply_tile(
        indptr, indices, values, chunk_indptr, chunk_sums, side,
        tl.zeros((ROWS, COLUMNS), tl.float64), node, column, node_count, width,
        False, HAS_LONG_ROWS,
    )  # fmt: skip
    noise = tl.load(logistic + NOISE_STRIDE * step * width + offsets, inside, 0)
    noise += DRIFT * (1 - 2 * ((step + step // DRIFT_STEPS) % 2))
    noise = tl.load(temperatures + step) * tl.load(noise_scale + row, is_row, 0)[:, None] * noise
    gain = (2 * to_true - tl.load(degree + row, is_row, 0)[:, None]) * (1 - 2 * source) + noise
    gain *= tl.load(gain_scale + row, is_row, 0)[:, None]
    absolute = tl.minimum(tl.maximum(tl.abs(gain), 1e-30), 1e30).to(tl.float32)
    magnitude = BUCKETS_PER_OCTAVE * tl.log2(absolute) + UNIT_MAGNITUDE
    magnitude = tl.minimum(tl.maximum(magnitude.to(tl.int32), 0), NUM_MAGNITUDES - 1)
    bucket = tl.where(gain > 0, NUM_MAGNITUDES - 1 - magnitude, NUM_MAGNITUDES + magnitude)
    bucket = tl.where(tl.load(is_movable + row, is_row, 0)[:, None], bucket, FROZEN_BUCKET)
    tl.store(buckets + offsets, bucket.to(tl.int8), inside)

    own_side = tl.load(side + node[:, None] * width + column[None, :], inside, 0)
    cut = tl.load(graphs + row, is_row, 0).to(tl.int64)[:, None] * width + column[None, :]
    histogram = histograms + (cut * shard_count + (row % shard_count)[:, None]) * NUM_SLOTS
    weight = tl.broadcast_to(tl.load(node_weight + row, is_row, 0)[:, None], (ROWS, COLUMNS))
    tl.atomic_add(histogram + bucket, weight, inside & (own_side == source), sem="relaxed")
    is_cut = inside & (own_side == 0) & (to_true > 0)
    tl.atomic_add(histogram + CUT_SLOT, to_true, is_cut, sem="relaxed")


@compile_kernel
def find_thresholds(
    histograms, outside_weight, total_weight, min_side_weight, temperatures, steps, best_cost,
    is_best, thresholds, is_ratio_cut, shard_count, size, width,
):  # fmt: skip
    """One program for each of `size` cuts. It consumes the histograms, and counts the step."""
    cut, slot, shard = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, NUM_SLOTS),
        tl.arange(0, MAX_SHARDS),
    )
    shards = histograms + (cut * shard_count + shard[:, None]) * NUM_SLOTS + slot[None, :]
    is_shard = (shard < shard_count)[:, None]
    histogram = tl.sum(tl.load(shards, is_shard, 0), 0)
    graph, step, previous_cost = cut // width, tl.load(steps + cut), tl.load(best_cost + cut)
    tl.debug_barrier()  # every thread has read what the stores below overwrite
    tl.store(shards, tl.zeros((MAX_SHARDS, NUM_SLOTS), tl.float64), is_shard)

    source, total = step % 2, tl.load(total_weight + graph)
    source_weight = tl.load(outside_weight + source * size + cut)
    source_weight += tl.sum(tl.where(slot <= FROZEN_BUCKET, histogram, 0), 0)
    target_weight = total - source_weight
    surplus = source_weight - tl.load(min_side_weight + 2 * graph + source)
    deficit = tl.load(min_side_weight + 2 * graph + 1 - source) - target_weight
    violation, smaller = tl.maximum(deficit, -surplus), tl.minimum(source_weight, target_weight)
    cost = tl.sum(tl.where(slot == CUT_SLOT, histogram, 0), 0)
    cost /= tl.where((is_ratio_cut != 0) & (smaller > 0), smaller, 1)
    cost = tl.where(violation > 0, tl.full((), IMBALANCE_COST, tl.float64) * (1 + violation), cost)
    tl.store(is_best + cut, cost < previous_cost)
    tl.store(best_cost + cut, tl.minimum(cost, previous_cost))

    positive = tl.sum(tl.where(slot < NUM_MAGNITUDES, histogram, 0), 0)
    allowance = MAX_VIOLATION * tl.load(temperatures + step) * total
    surplus = tl.where(step % VIOLATION_PERIOD == 0, tl.maximum(surplus, 0) + allowance, surplus)
    amount = tl.minimum(tl.maximum(positive, deficit), surplus)
    remaining = amount - (tl.cumsum(histogram, 0) - histogram)
    is_partial = (remaining > 0) & (remaining < histogram)
    fraction = tl.where(is_partial, remaining / tl.where(is_partial, histogram, 1), 1)
    threshold = tl.sum(tl.where((slot < FROZEN_BUCKET) & (remaining > 0), fraction, 0), 0)
    tl.store(thresholds + cut, tl.where(amount == positive, NUM_MAGNITUDES, threshold))
    tl.store(steps + cut, step + 1)


@compile_kernel
def move_nodes(
    side, best_side, nodes, graphs, buckets, uniform, steps, is_best, thresholds, size, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Save the cuts that are the best so far, and then move the nodes below the thresholds."""
    row, column, offsets, inside = get_tile(tl.program_id(0), size, width, ROWS, COLUMNS)
    step = tl.load(steps) - 1
    cut = tl.load(graphs + row, row < size, 0).to(tl.int64)[:, None] * width + column[None, :]
    entry = side + tl.load(nodes + row, row < size, 0)[:, None] * width + column[None, :]
    own_side = tl.load(entry, inside, 0)
    tl.store(best_side + offsets, own_side > 0, inside & tl.load(is_best + cut, inside, 0))
    margin = tl.load(thresholds + cut, inside, 0) - tl.load(buckets + offsets, inside, 0)
    is_moved = tl.load(uniform + NOISE_STRIDE * step * width + offsets, inside, 0) < margin
    tl.debug_barrier()  # the two stores may have different layouts, each with its own load
    tl.store(entry, 1 - own_side, inside & is_moved & (own_side == step % 2))


def bind_move_step(problem: BisectionProblem, state: move_step.MoveState) -> BoundKernel:
    """Return the kernels of `move_step.bind_move_step`."""
    matrix, side, (size, width) = problem.adjacency, state.side, state.best_side.shape
    cut_count, column_tiles = state.best_cost.numel(), triton.cdiv(width, COLUMNS)
    shard_count = min(MAX_SHARDS.value, 1 + size // (NODES_PER_SHARD * problem.graphs.size))
    histograms = side.new_zeros(cut_count, shard_count, NUM_SLOTS.value)
    steps, thresholds = side.new_zeros(cut_count, dtype=torch.int32), side.new_empty(cut_count)
    is_best = side.new_empty(cut_count, dtype=torch.bool)
    buckets = side.new_empty(size, width, dtype=torch.int8)
    grid, tile = (triton.cdiv(size, ROWS), column_tiles), {"ROWS": ROWS, "COLUMNS": COLUMNS}

    kernels, long_rows = [], (matrix.indptr, side)  # without long rows, never read
    if (chunks := get_chunks(matrix)) is not None:
        long_rows = chunks.indptr, side.new_empty(len(chunks.bounds), width)
        arguments = matrix.indices, matrix.values, chunks.bounds, long_rows[1], side, width
        chunk_grid = len(chunks.bounds), column_tiles
        kernels.append(
            launch.bind_kernel(
                products.sum_chunks, chunk_grid, *arguments, DIFFERENCES=False, **tile
            )
        )
    rank_arguments = (
        *(matrix.indptr, matrix.indices, matrix.values, *long_rows, side, state.nodes, state.graph),
        *(state.is_movable, state.node_weight, state.degree, state.noise_scale, state.gain_scale),
        *(state.temperatures, state.logistic, steps, buckets, histograms),
        *(shard_count, problem.num_nodes, size, width),
    )
    threshold_arguments = (
        *(
            histograms,
            state.outside_weight,
            problem.total_weight,
            problem.min_side_weight.contiguous(),
        ),
        *(state.temperatures, steps, state.best_cost, is_best, thresholds),
        *(int(problem.is_ratio_cut), shard_count, cut_count, width),
    )
    move_arguments = (
        *(side, state.best_side, state.nodes, state.graph, buckets, state.uniform),
        *(steps, is_best, thresholds, size, width),
    )
    kernels += [
        launch.bind_kernel(rank_nodes, grid, *rank_arguments, HAS_LONG_ROWS=bool(kernels), **tile),
        launch.bind_kernel(find_thresholds, (cut_count,), *threshold_arguments),
        launch.bind_kernel(move_nodes, grid, *move_arguments, **tile),
    ]
    return chain_kernels(kernels)

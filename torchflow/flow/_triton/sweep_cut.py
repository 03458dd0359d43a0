# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""`flow.sweep_cut.bind_sweep` in Triton. Its float64 sums are atomic, in any order."""

import triton
import triton.language as tl

from torchflow.kernels._triton import launch
from torchflow.kernels._triton.graph_kernels import compile_kernel
from torchflow.kernels.sparse_types import BoundKernel, chain_kernels

BLOCK = 512  # edges in a program


def bind_sweep(sweep, threshold_count: int) -> BoundKernel:
    edges, problems, x, clamped_capacities, capacities, threshold, cut_capacity = sweep
    changes = x.new_empty(problems.size, threshold_count)
    graph = edges.contiguous(), problems.label if problems.size > 1 else None, x
    size, grid = edges.shape[1], (triton.cdiv(edges.shape[1], BLOCK),)
    constants = {"THRESHOLDS": threshold_count}
    histogram_arguments = *graph, *clamped_capacities, changes, size
    sum_arguments = *graph, *capacities, threshold, cut_capacity, size
    return chain_kernels(
        [
            changes.zero_,
            launch.bind_kernel(
                add_cut_changes, grid, *histogram_arguments, **constants, BLOCK=BLOCK
            ),
            launch.bind_kernel(
                select_threshold, (problems.size,), changes, threshold, cut_capacity, **constants
            ),
            launch.bind_kernel(add_cut_capacity, grid, *sum_arguments, BLOCK=BLOCK),
        ]
    )


@triton.jit
def _load_edges(ends, label, x, size, BLOCK: tl.constexpr):
    """Return the edges, their problems and their ends' potentials, which are 0 past `size`."""
    edge = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, problem = edge < size, edge * 0
    if label is not None:
        problem = tl.load(label + edge, inside, 0).to(tl.int64)
    tail = tl.load(x + tl.load(ends + edge, inside, 0), inside, 0)
    return edge, problem, tail, tl.load(x + tl.load(ends + size + edge, inside, 0), inside, 0)


@triton.jit
def _get_bucket(potential, THRESHOLDS: tl.constexpr):
    return (tl.minimum(tl.where(potential > 0, potential, 0), 1) * THRESHOLDS).to(tl.int32)


@compile_kernel
def add_cut_changes(
    ends, label, x, forward, backward, changes, size,
    THRESHOLDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """changes[problem, t] += the capacity of threshold t's cut, minus that of threshold t - 1."""
    edge, problem, tail, head = _load_edges(ends, label, x, size, BLOCK)
    tail, head = _get_bucket(tail, THRESHOLDS), _get_bucket(head, THRESHOLDS)
    capacity = tl.load(forward + edge, tail > head, 0) + tl.load(backward + edge, tail < head, 0)
    row, high = changes + problem * THRESHOLDS, tl.maximum(tail, head)
    tl.atomic_add(row + tl.minimum(tail, head), capacity, tail != head, sem="relaxed")
    tl.atomic_add(row + high, -capacity, (tail != head) & (high < THRESHOLDS), sem="relaxed")


@compile_kernel
def select_threshold(changes, threshold, cut_capacity, THRESHOLDS: tl.constexpr):
    """One program for each problem, which also zeroes its `cut_capacity`."""
    problem = tl.program_id(0).to(tl.int64)
    cuts = tl.cumsum(tl.load(changes + problem * THRESHOLDS + tl.arange(0, THRESHOLDS)), 0)
    tl.store(threshold + problem, (tl.argmin(cuts, 0) + 1).to(tl.float64) / THRESHOLDS)
    tl.store(cut_capacity + problem, 0)


@compile_kernel
def add_cut_capacity(
    ends, label, x, forward, backward, threshold, cut_capacity, size, BLOCK: tl.constexpr
):
    edge, problem, tail, head = _load_edges(ends, label, x, size, BLOCK)
    level = tl.load(threshold + problem)
    direction = (tail >= level).to(tl.int32) - (head >= level).to(tl.int32)
    capacity = tl.load(forward + edge, direction > 0, 0)
    capacity += tl.load(backward + edge, direction < 0, 0)
    # Atomic sums on one address serialise, so the block's last problem is summed first.
    common = tl.max(problem, 0)
    total = tl.sum(tl.where(problem == common, capacity, 0), 0)
    tl.atomic_add(cut_capacity + common, total, total > 0, sem="relaxed")
    is_other = (problem != common) & (direction != 0)
    tl.atomic_add(cut_capacity + problem, capacity, is_other, sem="relaxed")

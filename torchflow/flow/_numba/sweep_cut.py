"""`flow.sweep_cut.bind_sweep` in Numba."""

from typing import Any

import numpy as np
import torch

from torchflow.jit.openmp import ParallelKernel
from torchflow.kernels._numba.launch import bind_kernel, split_evenly
from torchflow.kernels.sparse_types import BoundKernel

Array = Any


def bind_sweep(sweep: Any, threshold_count: int) -> BoundKernel:
    edges, problems, x, clamped_capacities, capacities, threshold, cut_capacity = sweep
    bucket, best = torch.empty_like(x, dtype=torch.int16), threshold.long()
    # Each thread has its own histograms, so there is one thread if they are larger than the edges.
    max_threads = 1 + edges.shape[1] // (1 + problems.size * threshold_count)
    ranges = split_evenly(edges.shape[1], max_threads=max_threads)
    changes = x.new_empty(len(ranges), problems.size, threshold_count + 1)
    cuts = x.new_empty(len(ranges), problems.size)
    label = problems.label if problems.size > 1 else problems.label.new_empty(0)
    graph = *edges, label, bucket
    fill_buckets = bind_kernel(_fill_buckets, split_evenly(len(x)), x, threshold_count, bucket)
    add_changes = bind_kernel(
        _add_changes, ranges, graph, *clamped_capacities, per_thread=[changes]
    )
    add_cuts = bind_kernel(_add_cuts, ranges, graph, *capacities, best, per_thread=[cuts])

    def run_kernel() -> None:
        fill_buckets()
        add_changes()
        torch.argmin(changes.sum(0).cumsum_(1)[:, :-1], 1, out=best)
        add_cuts()
        torch.sum(cuts, 0, out=cut_capacity)
        threshold.copy_(best + 1).div_(threshold_count)

    return run_kernel


@ParallelKernel
def _fill_buckets(x: Array, threshold_count: int, bucket: Array, start: int, stop: int) -> None:
    for node in range(start, stop):
        bucket[node] = np.int16(min(x[node], 1.0) * threshold_count) if x[node] > 0 else 0


@ParallelKernel
def _add_changes(
    graph: Any, forward: Array, backward: Array, changes: Array, start: int, stop: int
) -> None:
    tails, heads, label, bucket = graph
    changes[:] = 0
    for edge in range(start, stop):
        tail, head = bucket[tails[edge]], bucket[heads[edge]]
        if tail != head:
            problem = label[edge] if len(label) else np.uint64(0)
            capacity = forward[edge] if tail > head else -backward[edge]
            changes[problem, head] += capacity
            changes[problem, tail] -= capacity


@ParallelKernel
def _add_cuts(
    graph: Any, forward: Array, backward: Array, best: Array, cuts: Array, start: int, stop: int
) -> None:
    tails, heads, label, bucket = graph
    cuts[:] = 0
    for edge in range(start, stop):
        problem = label[edge] if len(label) else np.uint64(0)
        is_leaving = bucket[tails[edge]] > best[problem]
        if is_leaving != (bucket[heads[edge]] > best[problem]):
            cuts[problem] += forward[edge] if is_leaving else backward[edge]

"""Pairs arcs in linear time on the CPU, by a counting sort."""

from typing import Any

import numpy as np

from torchflow.jit.compilation import compile_serial
from torchflow.jit.openmp import ParallelKernel
from torchflow.jit.simd import prefetch
from torchflow.kernels._numba.launch import bind_kernel, split_evenly

PREFETCH_DISTANCE = 16  # arcs


def pair_arcs(arcs: Any, num_nodes: int) -> tuple[Any, Any, Any]:
    """Return `edges`, `slot` and `count` of an `ArcToEdgeMap`, for under 2**30 nodes and arcs.

    A counting sort groups the arcs by their lower node, and a marker per node finds the repeats.
    """
    (tail, head), a = arcs, arcs.shape[1]
    ranges = split_evenly(
        a, max_threads=4
    )  # each thread needs its own tables, with an entry per node
    cursor, first = np.zeros((len(ranges), num_nodes), np.int32), np.empty(a, np.int32)
    bucket, repeats = np.empty((a, 2), np.int32), np.zeros((len(ranges), 1), np.int64)
    bind_kernel(_count_by_lower_node, ranges, tail, head, per_thread=[cursor])()
    starts = _compute_bucket_offsets(cursor)
    bind_kernel(_fill_buckets, ranges, tail, head, bucket, first, per_thread=[cursor])()
    nodes = starts.searchsorted(ranges.astype(np.int32)).astype(np.uint64)
    bind_kernel(_link_to_first_arc, nodes, starts, bucket, first, per_thread=[repeats])()
    m = a - int(repeats.sum())
    count = np.zeros((2, m), np.int8)
    if m == a:
        count[0] = 1
        return arcs, np.right_shift(first, 1, out=first), count
    edges, slot = np.empty((2, m), np.int64), np.empty(a, np.int32)
    _number_edges(tail, head, first, slot, edges, count.ravel())
    return edges, slot, count


@ParallelKernel
def _count_by_lower_node(tail: Any, head: Any, count: Any, start: int, stop: int) -> None:
    for arc in range(start, stop):
        count[min(tail[arc], head[arc])] += 1


@compile_serial
def _compute_bucket_offsets(cursor: Any) -> Any:
    """Convert each thread's counts to its offsets in the buckets. Return the buckets' starts."""
    start = np.zeros(cursor.shape[1] + 1, np.int32)
    for node in range(cursor.shape[1]):
        total = start[node]
        for thread in range(len(cursor)):
            cursor[thread, node], total = total, total + cursor[thread, node]
        start[node + 1] = total
    return start


@ParallelKernel
def _fill_buckets(
    tail: Any, head: Any, bucket: Any, first: Any, cursor: Any, start: int, stop: int
) -> None:
    """Write each arc's entry: its higher node, and twice its index plus its direction."""
    for i in range(np.int64(start), np.int64(stop)):
        next_arc = min(i + PREFETCH_DISTANCE, len(tail) - 1)
        prefetch_arc = min(i + 2 * PREFETCH_DISTANCE, len(tail) - 1)
        prefetch(cursor, min(tail[prefetch_arc], head[prefetch_arc]))
        prefetch(bucket, cursor[min(tail[next_arc], head[next_arc])])
        low, high = min(tail[i], head[i]), max(tail[i], head[i])
        bucket[cursor[low], 0], bucket[cursor[low], 1] = high, 2 * i + (tail[i] > head[i])
        cursor[low] += 1
        first[i] = 2 * i


@ParallelKernel
def _link_to_first_arc(
    starts: Any, bucket: Any, first: Any, repeats: Any, start: int, stop: int
) -> None:
    """Give each later arc of a pair twice the first one's index, plus 1 if they are opposite."""
    last_index, repeat_count = np.full(len(starts), -1, np.int32), 0
    for node in range(np.int64(start), np.int64(stop)):
        for index in range(starts[node], starts[node + 1]):
            high = bucket[index, 0]
            if last_index[high] >= starts[node]:
                code = bucket[index, 1]
                first[code >> 1] = bucket[last_index[high], 1] ^ (code & 1)
                repeat_count += 1
            else:
                last_index[high] = index
    repeats[0] = repeat_count


@compile_serial
def _number_edges(tail: Any, head: Any, first: Any, slot: Any, edges: Any, count: Any) -> None:
    """Number the edges, in separate branch-free loops whose cache misses overlap."""
    m, next_edge = edges.shape[1], 0
    for arc in range(len(tail)):
        if next_edge < m:
            edges[0, next_edge], edges[1, next_edge], slot[arc] = tail[arc], head[arc], next_edge
            next_edge += first[arc] == 2 * arc
    for arc in range(len(tail)):
        slot[arc] = slot[first[arc] >> 1] + (first[arc] & 1) * m
    for index in slot:
        count[index] = min(count[index] + 1, 2)

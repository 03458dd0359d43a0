"""Elimination orders by breadth-first search. Each returns False once the fill-in is too large.

An order is a `permutation`, the node at each index, and a mask of the indices that start a panel:
a few nodes that are eliminated together.
"""

from typing import Any

import numba
import numpy as np

from torchflow.jit.compilation import compile_serial, compile_sparse_kernel

Array = Any
ONE = np.uint64(1)
ORDERED_FLAG = np.uint32(2**32 - 1)
THIN_PANEL, WIDE_PANEL = 8, 48  # nodes of a panel in a narrow subgraph, and in a separator
MAX_LEAF_NODES = 40  # smaller subgraphs are not dissected
MAX_SIDE_FRACTION = 0.8  # the largest fraction of a subgraph on one side of its separator
HUB_DEGREE_FACTOR = 30  # times the mean degree; such a node would collapse the BFS levels


def order_by_reverse_bfs(
    graph: Any, permutation: Array, is_panel_start: Array, limits: Any
) -> bool:
    """Compute the reverse Cuthill-McKee order, unless its envelope exceeds `limits`.

    `limits` bounds the factor's entries and multiplications.
    """
    counters = np.zeros(len(permutation), np.uint32), np.zeros(len(permutation) + 1, np.uint32)
    return _search_backwards(graph, permutation, is_panel_start, limits, counters)


@compile_sparse_kernel
def _search_backwards(
    graph: Any, permutation: Array, is_panel_start: Array, limits: Any, counters: Any
) -> bool:
    (indptr, indices), (visit_number, closing_counts) = graph, counters
    node_count, queue = permutation.size, permutation[::-1]
    seed = visited_count = front = fill = flops = 0
    for queue_index in range(node_count):
        if queue_index == visited_count:
            while visit_number[seed]:
                seed += 1
            queue[queue_index], visit_number[seed] = seed, visited_count + 1
            visited_count = visited_count + 1
            is_panel_start[-queue_index] = True
        last_neighbor, before = queue_index + 1, visited_count
        for neighbor in indices[indptr[queue[queue_index]] : indptr[queue[queue_index] + ONE]]:
            if not visit_number[neighbor]:
                queue[visited_count], visit_number[neighbor] = neighbor, visited_count + 1
                visited_count = visited_count + 1
            last_neighbor = max(last_neighbor, np.int64(visit_number[neighbor]))
        if visited_count - before >= THIN_PANEL:  # so that a clique shares no panel with the next
            is_panel_start[-before] = True
        closing_counts[last_neighbor] += 1
        # The front is the earlier nodes that have an unvisited neighbour.
        front += 1 - np.int64(closing_counts[queue_index + 1])
        fill, flops = fill + front, flops + front * front // 2
        if fill > limits[0] or flops > limits[1]:
            return False
    length = 0
    for index in range(node_count):
        length = 0 if is_panel_start[index] or length == THIN_PANEL - 1 else length + 1
        is_panel_start[index] = length == 0
    return True


@compile_serial
def order_by_dissection(
    graph: Any, permutation: Array, is_panel_start: Array, max_separator_size: int
) -> bool:
    """Compute George's nested dissection by level sets, unless a separator is too large."""
    indptr, indices = graph
    node_count = permutation.size
    mark, queue = np.zeros(node_count, np.uint32), np.empty(node_count, np.uint32)
    levels = np.empty(node_count + 2, np.uint32)
    hub_degree = HUB_DEGREE_FACTOR * (1 + indices.size // node_count)
    low, high = 0, node_count
    for vertex in range(node_count):
        if indptr[vertex + 1] - indptr[vertex] > hub_degree:
            high -= 1
            permutation[high], mark[vertex] = vertex, ORDERED_FLAG
        else:
            permutation[low], low = vertex, low + 1
    if node_count - high > max_separator_size:
        return False
    is_panel_start[high::WIDE_PANEL] = True

    subgraphs, stamp = [(0, high)], 0  # a search marks its nodes with a new stamp
    while subgraphs:
        low, high = subgraphs.pop()
        initial_stamp, first = stamp, low
        for seed in permutation[low:high]:
            if mark[seed] > initial_stamp:
                continue
            part = queue[first:high]
            depth = _search_levels(graph, seed, mark, stamp + 1, part, levels)
            part, stamp = part[: levels[depth]], stamp + 2
            remaining_count = 0
            if part.size > MAX_LEAF_NODES:
                depth = _search_levels(graph, part[-1], mark, stamp, part, levels)
                remaining_count = _move_separator(graph, mark, stamp + 1, part, levels[: depth + 1])
                stamp += 1
            if part.size - remaining_count > max_separator_size:
                return False
            if remaining_count:
                subgraphs.append((first, first + remaining_count))
            panel_size = WIDE_PANEL if part.size > MAX_LEAF_NODES else THIN_PANEL
            is_panel_start[first + remaining_count : first + part.size : panel_size] = True
            first += part.size
        permutation[low:high] = queue[low:high]
    return True


@compile_serial
def _search_levels(
    graph: Any, seed: int, mark: Array, stamp: int, queue: Array, levels: Array
) -> int:
    """Fill `queue` from `seed`, and `levels` with each level's start. Return the level count."""
    indptr, indices = graph
    queue[0], mark[seed], levels[0] = seed, stamp, 0
    visited_count, depth = ONE, 0
    while levels[depth] < visited_count:
        levels[depth + 1] = visited_count
        for queue_index in range(np.uint64(levels[depth]), visited_count):
            for entry in range(indptr[queue[queue_index]], indptr[queue[queue_index] + ONE]):
                neighbor = indices[entry]
                if mark[neighbor] < stamp:
                    queue[visited_count], mark[neighbor] = neighbor, stamp
                    visited_count = visited_count + ONE
        depth += 1
    return depth


@numba.njit(inline="always")
def _move_separator(graph: Any, mark: Array, stamp: int, part: Array, levels: Array) -> int:
    """Move a small, central level to the end of `part`. Return the count of nodes before it."""
    indptr, indices = graph
    best, best_score = 0, np.inf
    for level in range(1, levels.size - 2):
        before, after = float(levels[level]), float(part.size - np.int64(levels[level + 1]))
        width = part.size - before - after
        is_balanced = max(before, after) <= MAX_SIDE_FRACTION * part.size
        if is_balanced and width / (before * after) < best_score:
            best, best_score = level, width / (before * after)
    if not best:
        return 0
    for vertex in part[levels[best + 1] : levels[best + 2]]:
        mark[vertex] = stamp
    remaining_count = part.size
    for queue_index in range(np.int64(levels[best + 1]) - 1, np.int64(levels[best]) - 1, -1):
        vertex = part[queue_index]
        for neighbor in indices[indptr[vertex] : indptr[vertex + ONE]]:
            if mark[neighbor] == stamp:  # only nodes adjacent to the next level separate
                remaining_count -= 1
                part[queue_index], part[remaining_count] = part[remaining_count], vertex
                mark[vertex] = ORDERED_FLAG
                break
    return remaining_count

"""Dijkstra's shortest paths, as plain functions for `TieredFunction`.

Arc 2e runs along edge e, and arc 2e + 1 against it.
"""

import math
from typing import Any, NamedTuple

Array = Any


class ArcAdjacency(NamedTuple):
    """The arcs out of each node. Arc a starts at `tail[a]`, and uses link `a >> shift`."""

    first: Array
    head: Array
    arc: Array
    tail: Array
    shift: int  # 1 if opposite arcs share a length and a capacity, and otherwise 0


class Pairs(NamedTuple):
    """Group g joins `source[g]` to each of `sink[start[g] : start[g + 1]]`."""

    source: Array
    start: Array
    sink: Array


class SearchWorkspace(NamedTuple):
    """Between searches, every distance is infinite and no node is a target."""

    distance: Array
    parent_arc: Array  # the last arc of the path to each node
    is_target: Array
    reached: Array
    keys: Array  # a binary heap, which may hold a node once for each arc into it
    queue: Array


def search_targets(
    adjacency: ArcAdjacency, length: Array, workspace: SearchWorkspace, source: int, sinks: Array
) -> int:
    """Search until all reachable `sinks` are settled. Return the number of nodes reached."""
    first, head, arc, _, shift = adjacency
    distance, parent_arc, is_target, reached, keys, queue = workspace
    target_count = 0
    for sink in sinks:
        target_count += 1 - is_target[sink]
        is_target[sink] = 1
    distance[source], reached[0], keys[0], queue[0] = 0.0, source, 0.0, source
    num_reached = heap_size = 1
    while heap_size > 0:
        node_distance, node = keys[0], queue[0]
        heap_size -= 1
        heap_index, child = 0, 1
        while child < heap_size:  # sift down to a leaf, which avoids branch mispredictions
            child += keys[child + 1] < keys[child]
            keys[heap_index], queue[heap_index] = keys[child], queue[child]
            heap_index, child = child, 2 * child + 1
        sift_up(keys, queue, heap_index, keys[heap_size], queue[heap_size])
        if node_distance > distance[node]:
            continue
        target_count -= is_target[node]
        if target_count == 0:
            break
        for entry in range(first[node], first[node + 1]):
            neighbor, candidate = head[entry], node_distance + length[arc[entry] >> shift]
            if candidate < distance[neighbor]:
                reached[num_reached] = neighbor
                num_reached += distance[neighbor] == math.inf
                distance[neighbor], parent_arc[neighbor] = candidate, arc[entry]
                sift_up(keys, queue, heap_size, candidate, neighbor)
                heap_size += 1
    for sink in sinks:
        is_target[sink] = 0
    return num_reached


def sift_up(keys: Array, queue: Array, heap_index: int, key: float, node: int) -> None:
    while heap_index > 0 and keys[(heap_index - 1) >> 1] > key:
        parent = (heap_index - 1) >> 1
        keys[heap_index], queue[heap_index] = keys[parent], queue[parent]
        heap_index = parent
    keys[heap_index], queue[heap_index] = key, node


def reset_distances(workspace: SearchWorkspace, num_reached: int) -> None:
    for node in workspace.reached[:num_reached]:
        workspace.distance[node] = math.inf


def compute_distances(
    adjacency: ArcAdjacency,
    length: Array,
    workspace: SearchWorkspace,
    pairs: Pairs,
    out: Array,
    start: int,
    stop: int,
) -> None:
    """Write the distance of each pair of the groups `start` to `stop` to `out`."""
    for group in range(start, stop):
        begin, end = pairs.start[group], pairs.start[group + 1]
        num_reached = search_targets(
            adjacency, length, workspace, pairs.source[group], pairs.sink[begin:end]
        )
        for pair in range(begin, end):
            out[pair] = workspace.distance[pairs.sink[pair]]
        reset_distances(workspace, num_reached)


def trace_paths(
    adjacency: ArcAdjacency,
    length: Array,
    workspace: SearchWorkspace,
    sources: Array,
    sinks: Array,
    direction: Array,
) -> None:
    """Mark each pair's shortest path in `direction`. Pairs are in distinct components."""
    for index in range(len(sources)):
        search_targets(adjacency, length, workspace, sources[index], sinks[index : index + 1])
        node = sinks[index]
        while node != sources[index] and workspace.distance[node] < math.inf:
            arc = workspace.parent_arc[node]
            direction[arc >> 1], node = 1.0 - 2.0 * (arc & 1), adjacency.tail[arc]

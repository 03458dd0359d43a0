"""Flow moves from long paths to short ones, under lengths that grow exponentially with the load.

These are plain functions for `TieredFunction`.
"""

import math
from typing import NamedTuple

from torchflow.flow._numba.dijkstra import (
    ArcAdjacency,
    Array,
    Pairs,
    SearchWorkspace,
    reset_distances,
    search_targets,
)

IMBALANCE_REDUCTION = 0.3  # a transfer stops at this fraction of the initial length difference


class LinkLengths(NamedTuple):
    """`length` is (exp(`log_weight`) + `floor`) * `inverse_capacity`, for each link."""

    length: Array
    log_weight: Array
    inverse_capacity: Array
    rate: Array  # the increase of `log_weight` per unit of flow
    floor: float
    tolerance: float  # paths within this relative length of the shortest are skipped


class Paths(NamedTuple):
    """Pair i has the paths `first[i]` to `first[i + 1]`, and path p the arcs from `start[p]`."""

    first: Array
    start: Array
    amount: Array
    arcs: Array


class LinkBuffers(NamedTuple):
    mark: Array  # one for each link, 0 between uses
    old_links: Array  # the links that only the longer of two paths has
    new_links: Array


def extend_paths(
    adjacency: ArcAdjacency,
    lengths: LinkLengths,
    workspace: SearchWorkspace,
    buffers: LinkBuffers,
    pairs: Pairs,
    demand: Array,
    old: Paths,
    new: Paths,
    group: int,
    stop: int,
) -> int:
    """Copy the paths in use to `new`, add each pair's shortest path, and move flow to it.

    Returns the first unprocessed group: `stop`, or an earlier one if `new.arcs` is full.
    """
    while group < stop:
        source, begin, end = pairs.source[group], pairs.start[group], pairs.start[group + 1]
        num_reached = search_targets(
            adjacency, lengths.length, workspace, source, pairs.sink[begin:end]
        )
        for pair in range(begin, end):
            path = new.first[pair]
            size = old.start[old.first[pair + 1]] - old.start[old.first[pair]]
            if new.start[path] + size + num_reached > len(new.arcs):
                reset_distances(workspace, num_reached)
                return group
            for old_path in range(old.first[pair], old.first[pair + 1]):
                if old.amount[old_path] > 0:
                    cursor = new.start[path]
                    for arc in old.arcs[old.start[old_path] : old.start[old_path + 1]]:
                        new.arcs[cursor] = arc
                        cursor += 1
                    new.amount[path], new.start[path + 1] = old.amount[old_path], cursor
                    path += 1
            node, cursor = pairs.sink[pair], new.start[path]
            while node != source:
                new.arcs[cursor] = workspace.parent_arc[node]
                node = adjacency.tail[workspace.parent_arc[node]]
                cursor += 1
            new.amount[path] = demand[pair] if path == new.first[pair] else 0.0
            new.start[path + 1], new.first[pair + 1] = cursor, path + 1
        reset_distances(workspace, num_reached)
        equilibrate_paths(adjacency.shift, lengths, buffers, new, begin, end)
        group += 1
    return group


def equilibrate_paths(
    shift: int, lengths: LinkLengths, buffers: LinkBuffers, paths: Paths, begin: int, end: int
) -> None:
    """Move the flow of each of these pairs towards the shortest of its paths."""
    (first, start, amount, arcs), (mark, old_links, new_links) = paths, buffers
    for pair in range(begin, end):
        if first[pair + 1] - first[pair] < 2:
            continue
        best, min_length, max_length = first[pair], math.inf, 0.0
        for path in range(first[pair], first[pair + 1]):
            total = 0.0
            for arc in arcs[start[path] : start[path + 1]]:
                total += lengths.length[arc >> shift]
            if total < min_length:
                best, min_length = path, total
            if amount[path] > 0:
                max_length = max(max_length, total)
        if max_length <= (1 + lengths.tolerance) * min_length:
            continue
        shortest_path = arcs[start[best] : start[best + 1]]
        for path in range(first[pair], first[pair + 1]):
            if path != best and amount[path] > 0:
                longer_path = arcs[start[path] : start[path + 1]]
                old_count = list_link_difference(longer_path, shortest_path, shift, mark, old_links)
                new_count = list_link_difference(shortest_path, longer_path, shift, mark, new_links)
                moved = transfer_flow(
                    lengths, old_links[:old_count], new_links[:new_count], amount[path]
                )
                amount[path] -= moved
                amount[best] += moved


def list_link_difference(path: Array, other: Array, shift: int, mark: Array, out: Array) -> int:
    """List and count the links of `path` that `other` lacks."""
    for arc in other:
        mark[arc >> shift] = 1
    link_count = 0
    for arc in path:
        out[link_count] = arc >> shift
        link_count += 1 - mark[arc >> shift]
    for arc in other:
        mark[arc >> shift] = 0
    return link_count


def transfer_flow(
    lengths: LinkLengths, old_links: Array, new_links: Array, max_amount: float
) -> float:
    """Move up to `max_amount` between two sets of links, to equalize their lengths.

    This is Newton's method on the logarithms of the lengths, which are nearly linear in the flow.
    """
    moved = 0.0
    old_length, old_slope = add_link_flow(lengths, old_links, 0.0)
    new_length, new_slope = add_link_flow(lengths, new_links, 0.0)
    if old_length <= new_length:
        return 0.0
    high, tolerance = max_amount, IMBALANCE_REDUCTION * (old_length - new_length)
    for link in new_links:  # no single link may become longer than the donor path
        if lengths.rate[link] * high > 1:
            max_log_increase = (
                math.log(old_length / lengths.inverse_capacity[link]) - lengths.log_weight[link]
            )
            high = min(high, max_log_increase / lengths.rate[link])
    for attempt in range(6):
        target = high
        if min(old_length, new_length) > 0 and old_slope + new_slope > 0:
            target = moved + math.log(old_length / new_length) / (
                old_slope / old_length + new_slope / new_length
            )
        if not 0 < target < high:
            target = high if attempt == 0 else high / 2
        old_length, old_slope = add_link_flow(lengths, old_links, moved - target)
        new_length, new_slope = add_link_flow(lengths, new_links, target - moved)
        moved = target
        if new_length - old_length <= tolerance:
            break
        high = moved
    return moved


def add_link_flow(lengths: LinkLengths, links: Array, amount: float) -> tuple[float, float]:
    """Add `amount` to `links`. Return their total length, and its derivative in the flow."""
    length, log_weight, inverse_capacity, rate, floor, _ = lengths
    total = slope = 0.0
    for link in links:
        if amount != 0:
            log_weight[link] += rate[link] * amount
            length[link] = (math.exp(log_weight[link]) + floor) * inverse_capacity[link]
        total += length[link]
        slope += (length[link] - floor * inverse_capacity[link]) * rate[link]
    return total, slope


def accumulate_flows(paths: Paths, offset: Array, shift: int, sign: float, out: Array) -> None:
    """Add each path's flow to `out[offset[pair] + link]`, times `sign` against an edge."""
    first, start, amount, arcs = paths
    for pair in range(len(offset)):
        for path in range(first[pair], first[pair + 1]):
            for arc in arcs[start[path] : start[path + 1]]:
                out[offset[pair] + (arc >> shift)] += amount[path] * (sign if arc & 1 else 1.0)

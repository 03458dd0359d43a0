"""Balance of k parts as a bin-packing problem, for when moves between two parts do not reach it.

The functions take the node weights of one graph as a list in descending order.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from torchflow.cuts.subset_sum import find_subset

MAX_STEPS = 500_000  # of each search, which then takes a fraction of a second
MAX_EXACT_ITEMS = 200  # bounds the depth of the exact search's recursion
LOAD_RTOL = 1e-12

type Neighbors = Callable[[int], Iterator[tuple[int, float]]]
"""Maps an item to its adjacent items and the weights of the edges to them."""


class Packing(NamedTuple):
    """Each item's bin, the heaviest bin's weight, and whether no packing has a lighter one."""

    bins: list[int]
    max_load: float
    is_optimal: bool


def pack_bins(weights: list[float], k: int, limit: float) -> Packing:
    """Return a packing into `k` bins with loads of at most `limit`, or else the best one found.

    It is never worse than the greedy rule that adds each item to the lightest bin. `limit` only
    stops the search, so the returned `max_load` is met again when it is the limit.
    """
    bound = _compute_lower_bound(weights, k) * (1 + LOAD_RTOL)
    target, heap, bins = max(limit, bound), [(0.0, part) for part in range(k)], []
    for weight in weights:
        load, part = heap[0]
        heapq.heapreplace(heap, (load + weight, part))
        bins.append(part)
    _improve_pairs(weights, bins, k, target)
    is_exhaustive = False
    is_small = sum(map(bool, weights)) <= MAX_EXACT_ITEMS
    if is_small and max(_compute_loads(weights, bins, k)) > target:
        is_exhaustive = _search_exactly(weights, bins, k, target)
    max_load = max(_compute_loads(weights, bins, k))
    return Packing(bins, max_load, is_exhaustive or max_load <= bound)


def repair_parts(
    weights: list[float], parts: list[int], k: int, limit: float, get_neighbors: Neighbors
) -> list[int] | None:
    """Return `parts` with loads of at most `limit`, or None if some item then fits nowhere.

    An item stays if it fits beside the heavier ones. Otherwise it moves to the part with spare
    capacity to which it has the heaviest edges, or else displaces lighter items.
    """
    parts, loads, assigned_loads = list(parts), _compute_loads(weights, parts, k), [0.0] * k
    for item, weight in enumerate(weights):
        part = parts[item]
        if assigned_loads[part] + weight > limit:
            loads[part] -= weight
            connectivity: dict[int, float] = {}
            for neighbor, edge_weight in get_neighbors(item):
                if loads[other := parts[neighbor]] + weight <= limit:
                    connectivity[other] = connectivity.get(other, 0.0) + edge_weight
            if connectivity:
                part = max(connectivity, key=connectivity.__getitem__)
            else:
                candidates = (i for i in range(k) if assigned_loads[i] + weight <= limit)
                if (part := min(candidates, key=loads.__getitem__, default=-1)) < 0:
                    return None
            parts[item] = part
            loads[part] += weight
        assigned_loads[part] += weight
    return parts


def merge_packing(
    weights: list[float],
    parts: list[int],
    bins: list[int],
    k: int,
    limit: float,
    get_neighbors: Neighbors,
) -> list[int]:
    """Repair `parts` after moving as few of the heaviest items as necessary to their `bins`.

    `bins` must have loads of at most `limit`.
    """
    part_of_bin, free_parts = {}, set(range(k))
    for bin_index, part in zip(bins, parts, strict=True):
        if bin_index not in part_of_bin and part in free_parts:
            part_of_bin[bin_index] = part
            free_parts.remove(part)
    part_of_bin |= zip(sorted(set(range(k)) - part_of_bin.keys()), sorted(free_parts), strict=True)
    packed, num_items = [part_of_bin[bin_index] for bin_index in bins], k
    while num_items < len(weights):
        merged = packed[:num_items] + parts[num_items:]
        if repaired := repair_parts(weights, merged, k, limit, get_neighbors):
            return repaired
        num_items *= 2
    return packed


def fill_empty_parts(parts: list[int], k: int) -> None:
    """Move one item into each empty part, in place. There must be at least `k` items."""
    sizes = _compute_loads([1.0] * len(parts), parts, k)
    empty_parts = [part for part in range(k) if not sizes[part]]
    for item, part in enumerate(parts):
        if empty_parts and sizes[part] > 1:
            sizes[part] -= 1
            parts[item] = empty_parts.pop()


def _compute_loads(weights: list[float], bins: list[int], k: int) -> list[float]:
    loads = [0.0] * k
    for weight, bin_index in zip(weights, bins, strict=True):
        loads[bin_index] += weight
    return loads


def _compute_lower_bound(weights: list[float], k: int) -> float:
    """Return a load that the heaviest bin of every packing reaches."""
    # Some bin holds j + 1 of the j k + 1 heaviest items.
    sums = [0.0, *accumulate(weights)]
    bound = max(sums[last + 1] - sums[last - last // k] for last in range(0, len(weights), k))
    # Every load is a multiple of the weights' greatest common divisor.
    ratios = [weight.as_integer_ratio() for weight in weights]
    scale = max(denominator for _, denominator in ratios)
    integers = [numerator * (scale // denominator) for numerator, denominator in ratios]
    divisor = math.gcd(*integers)
    return max(bound, -(-sum(integers) // (k * divisor)) * divisor / scale)


def _improve_pairs(weights: list[float], bins: list[int], k: int, target: float) -> None:
    """Redivide the items of the heaviest bin and another one in place, while loads decrease."""
    loads, members = _compute_loads(weights, bins, k), [list[int]() for _ in range(k)]
    for item, bin_index in enumerate(bins):
        members[bin_index].append(item)
    remaining_steps = MAX_STEPS
    while max(loads) > target:
        *others, heaviest = sorted(range(k), key=loads.__getitem__)
        for other in others:
            items = sorted(members[heaviest] + members[other])
            total = loads[heaviest] + loads[other]
            if (remaining_steps := remaining_steps - 20 * len(items)) < 0:
                return
            high = 0.75 * loads[heaviest] + 0.25 * loads[other]
            pair_weights = [weights[item] for item in items]
            subset = find_subset(pair_weights, total - high, high, MAX_STEPS // 100)[0]
            if subset is not None and high < loads[heaviest]:
                members[other] = [items[index] for index in subset]
                members[heaviest] = sorted(set(items) - set(members[other]))
                break
        else:
            return
        for bin_index in (heaviest, other):
            loads[bin_index] = sum(weights[item] for item in members[bin_index])
            for item in members[bin_index]:
                bins[item] = bin_index


def _search_exactly(weights: list[float], bins: list[int], k: int, target: float) -> bool:
    """Improve `bins` in place by branch and bound, until no load exceeds `target`.

    Returns whether the search was exhaustive, which proves that `bins` is optimal.
    """
    num_items = bisect_left(weights, True, key=lambda weight: weight == 0)
    remaining = [*accumulate(reversed(weights[:num_items]))][::-1]
    capacity = max(_compute_loads(weights, bins, k)) * (1 - LOAD_RTOL)
    loads, assignment, remaining_steps = [0.0] * k, [0] * num_items, MAX_STEPS * 4

    def assign_item(item: int) -> bool:
        """Try every bin for `item`. Returns False to stop the search."""
        nonlocal capacity, remaining_steps
        if item == num_items:
            bins[:num_items], capacity = assignment, max(loads) * (1 - LOAD_RTOL)
            return max(loads) > target
        if (remaining_steps := remaining_steps - k - 10) < 0:
            return False
        usable = sum(capacity - load for load in loads if load + weights[num_items - 1] <= capacity)
        if usable < remaining[item]:
            return True
        for load in sorted(set(loads)):  # bins of equal load are interchangeable
            if max(load + weights[item], *loads) > capacity:
                break
            assignment[item] = loads.index(load)
            loads[assignment[item]] = load + weights[item]
            if not assign_item(item + 1):
                return False
            loads[assignment[item]] = load
        return True

    return assign_item(0)

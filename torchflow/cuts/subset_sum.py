"""Balance as a subset-sum problem, for when moves of single nodes do not reach it."""

import torch
from torch import Tensor

from torchflow.cuts.bisection_problem import BisectionProblem

MAX_STEPS = 2_000_000  # of the exact search, which then takes about a second


class UnbalancedError(Exception):
    """No balanced cut of `graph` was found. If the search `is_exhaustive`, none exists."""

    def __init__(self, graph: int, is_exhaustive: bool) -> None:
        self.graph, self.is_exhaustive = graph, is_exhaustive


def pack_components(problem: BisectionProblem, side: Tensor, graph_mask: Tensor) -> Tensor:
    """Return the (n,) `side`, with no cut edge in each masked graph whose components allow that."""
    label, num_components = components = problem.backend.label_components(problem.adjacency)
    if num_components == problem.graphs.size:
        return side
    weight, side = components.sum(problem.node_weight), side.clone()
    max_side_weight = problem.total_weight - problem.min_side_weight.amin(1)
    graph_mask = graph_mask & (problem.graphs.max(weight[label]) <= max_side_weight)
    for graph in graph_mask.nonzero()[:, 0].tolist():
        nodes = slice(*problem.offsets[graph : graph + 2].tolist())
        local_label = label[nodes] - label[nodes.start]
        weights = weight[label[nodes.start] :][: int(local_label.max()) + 1]
        if (mask := _select_balanced_side(problem, graph, weights, MAX_STEPS // 20)[0]) is not None:
            side[nodes] = mask[local_label]
    return side


def pack_nodes(problem: BisectionProblem, side: Tensor, graph_mask: Tensor) -> Tensor:
    """Return the (n,) `side`, balanced in each masked graph by moving few of its light nodes."""
    side, weight = side.clone(), problem.node_weight
    for graph in graph_mask.nonzero()[:, 0].tolist():
        start, stop = problem.offsets[graph : graph + 2].tolist()
        nodes = start + side[start:stop].argsort(descending=True, stable=True)
        mask, is_exhaustive = _select_balanced_side(problem, graph, weight[nodes], MAX_STEPS)
        if mask is None:
            raise UnbalancedError(graph, is_exhaustive)
        side[nodes] = mask
    return side


def _select_balanced_side(
    problem: BisectionProblem, graph: int, weight: Tensor, max_steps: int
) -> tuple[Tensor | None, bool]:
    """Return a mask of items that form a balanced side True, or None and whether none exists.

    Items no heavier than the slack cannot skip the feasible interval, so only others are searched.
    """
    low, slack = float(problem.min_side_weight[graph, 1]), float(problem.slack[graph])
    is_light = weight <= slack
    heavy, light_weight = (~is_light).nonzero()[:, 0], weight * is_light
    heavy = heavy[weight[heavy].argsort(descending=True, stable=True)]
    interval = low - float(light_weight.sum()), low + slack
    subset, is_exhaustive = find_subset(weight[heavy].tolist(), *interval, max_steps)
    if subset is None:
        return None, is_exhaustive
    mask = torch.zeros_like(is_light).index_fill_(0, heavy[subset], True)
    is_needed = light_weight.cumsum(0) - light_weight < low - weight[mask].sum()
    return mask | (is_light & is_needed), True


def find_subset(
    weights: list[float], low: float, high: float, max_steps: int
) -> tuple[list[int] | None, bool]:
    """Return items whose sum is in [`low`, `high`], or None and whether the search was exhaustive.

    Of the sums in a bucket of width high - low, only the minimum and the maximum need be kept
    (Kellerer, Mansini, Pferschy and Speranza).
    """
    if high < max(low, 0):
        return None, True
    total, subset = 0.0, []
    for item, weight in enumerate(weights):
        if total + weight <= high:
            total += weight
            subset.append(item)
    if total >= low:
        return subset, True
    sums, width = [(0.0, 0)], max(high - low, 1e-15 * high)  # each with its items, as a bitmask
    for item, weight in enumerate(weights):
        if (max_steps := max_steps - len(sums) * (1 + item // 1000)) < 0:
            return None, False
        sums += [(x + weight, bits | 1 << item) for x, bits in sums if x + weight <= high]
        sums.sort()
        if sums[-1][0] >= low:
            return [each for each in range(item + 1) if sums[-1][1] >> each & 1], True
        bucket = [-1.0, *(x // width for x, _ in sums), -1.0]
        sums = [x for i, x in enumerate(sums) if not bucket[i] == bucket[i + 1] == bucket[i + 2]]
    return None, True

"""Minimizes the congestion of many demands on one graph, by multiplicative weights on its links.

A link's weight is exp(beta · congestion / the largest congestion), and its length is its weight
over its capacity, as in Plotkin, Shmoys and Tardos, and Leighton et al. Each round finds one
shortest-path tree for each source, as in Fleischer and Karakostas. Those add flow to the new paths;
this moves flow to them from the old ones until the lengths are equal: pair by pair on the CPU, as
gradient projection does in traffic assignment, and for all pairs at once elsewhere.

Beta increases whenever the smoothing error dominates the measured gap. No bound on the number of
rounds is claimed.
"""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchflow.dispatch import select_target
from torchflow.errors import InputError
from torchflow.flow.parallel_path_flows import ParallelPathFlows
from torchflow.flow.path_flows import LinkWeights, PathFlows

MAX_ROUNDS = 2000
INITIAL_BETA = 4.0
BETA_GROWTH = 1.5
UNIFORM_WEIGHT_FACTOR = 0.1  # times the gap: a uniform weight, which keeps paths short
PATH_TOLERANCE = 0.1  # times the gap: the relative length difference of a pair's paths

BoundsCallback = Callable[[float, float], object]


class ConcurrentSolution(NamedTuple):
    flow: Tensor  # (m, sources)
    value: float
    length: Tensor  # (m, directions), such that Σ demand · distance is 1
    distance: Tensor


def solve_concurrent_flow(
    edges: Tensor,
    pairs: Tensor,
    capacity: Tensor,
    demand: Tensor,
    zones: Tensor | None,
    eps: float,
    report: BoundsCallback,
) -> ConcurrentSolution:
    """Solve one problem: `capacity` is (m, directions), and `pairs` sorted by source."""
    nodes, endpoints = torch.cat((edges, pairs), 1).unique(return_inverse=True)
    edges, pairs = endpoints.split([edges.shape[1], pairs.shape[1]], 1)
    capacity_scale, demand_scale = (_compute_scale(capacity), _compute_scale(demand))
    zones = None if zones is None else zones[nodes]
    is_cpu = select_target(edges.device, edges.numel(), detached=True).is_cpu
    paths = (PathFlows if is_cpu else ParallelPathFlows)(
        edges, len(nodes), pairs, demand / demand_scale, zones, directed=capacity.shape[1] == 2
    )
    length, distance = _minimize_congestion(
        paths,
        capacity.flatten() / capacity_scale,
        eps,
        lambda lower, upper: report(
            lower * capacity_scale / demand_scale, upper * capacity_scale / demand_scale
        ),
    )
    flow, total = paths.compute_flows(), paths.demands @ distance
    factor = _compute_feasible_factor(flow, capacity / capacity_scale)
    value = factor * (capacity_scale / demand_scale) if factor else 0.0
    if factor and not sys.float_info.min <= value < math.inf:
        raise InputError(
            f"the concurrent flow of capacities near {capacity_scale:.0e} and demands near "
            f"{demand_scale:.0e} is outside the range of float64; scale the demands"
        )
    length = length.view_as(capacity) / total / demand_scale
    distance = distance / total / demand_scale
    return ConcurrentSolution(flow.mul_(factor).mul_(capacity_scale), value, length, distance)


def _minimize_congestion(
    paths: PathFlows | ParallelPathFlows, capacity: Tensor, eps: float, report: BoundsCallback
) -> tuple[Tensor, Tensor]:
    """Improve `paths` until the gap is within `eps`, for at most `MAX_ROUNDS` rounds.

    Returns the best link lengths, and the pairs' distances under them. Each round reports both
    bounds on the factor. If some pair is disconnected, nothing is routed.
    """
    is_zero, inverse_capacity = capacity == 0, capacity.abs().reciprocal()  # -0.0 too
    distance = paths.compute_distances(inverse_capacity)
    if distance.isinf().any():
        return is_zero.double(), paths.compute_distances(is_zero.double()).clamp_(
            max=len(is_zero) + 1
        )
    if not distance.any():
        raise InputError(
            "the concurrent flow is unbounded: paths of infinite capacity serve every demand; "
            "give one of their edges a finite capacity"
        )
    is_constrained = ~is_zero & capacity.isfinite()
    per_unit, num_links = inverse_capacity.masked_fill(is_zero, 0), int(is_constrained.sum())
    paths.route_on_shortest_paths(inverse_capacity)
    beta, bound, best = INITIAL_BETA, math.inf, (inverse_capacity, distance)
    for _ in range(MAX_ROUNDS):
        congestion = paths.compute_loads().mul_(per_unit)
        value = 1 / float(congestion.max())
        congestion *= value
        weight = (beta * (congestion - 1)).exp_().mul_(is_constrained)
        total_weight = float(weight.sum())
        floor = UNIFORM_WEIGHT_FACTOR * max(eps, 1 - value / bound) * total_weight / num_links
        length = (weight + floor) * inverse_capacity
        distance = paths.compute_distances(length)
        dual_bound = (total_weight + floor * num_links) / float(paths.demands @ distance)
        if dual_bound < bound:
            # A link of zero capacity must not shorten any distance.
            bound, best = dual_bound, (length.masked_fill(is_zero, float(distance.max())), distance)
        report(value, bound)
        if value >= (1 - 0.999 * eps) * bound:
            break
        smoothing = 1 - float(weight @ congestion) / total_weight
        if 1 - value / dual_bound <= 2 * smoothing + UNIFORM_WEIGHT_FACTOR * max(
            eps, 1 - value / bound
        ):
            beta *= BETA_GROWTH
        log_weight, rate = beta * (congestion - 1), beta * value * per_unit
        weights = LinkWeights(log_weight, rate, inverse_capacity, floor, beta)
        paths.reroute_demands(weights, PATH_TOLERANCE * (1 - value / bound))
    return best


def _compute_scale(values: Tensor) -> float:
    """Return a power of two half way through the range of the positive finite `values`."""
    exponents = values[(values > 0) & values.isfinite()].frexp().exponent
    return math.ldexp(0.5, int(sum(exponents.aminmax())) // 2) if len(exponents) else 1.0


def _compute_feasible_factor(flow: Tensor, capacity: Tensor) -> float:
    """Return the largest multiple of the (m, s) `flow` within the (m, directions) `capacity`."""
    load = flow.abs().sum(1, keepdim=True)
    if capacity.shape[1] == 2:
        load = torch.stack((flow.clamp(min=0).sum(1), flow.clamp(max=0).sum(1).abs()), 1)
    is_used = load > 0
    return float((capacity[is_used] / load[is_used]).min()) * (1 - 1e-14) if is_used.any() else 0.0

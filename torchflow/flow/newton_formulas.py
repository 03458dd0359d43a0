"""The elementwise formulas of `CentralPath`: those of each problem, each edge and each node."""

import torch
from torch import Tensor

from torchflow.certificate import compute_relative_gap
from torchflow.flow.barrier import compute_duality_gap, compute_newton_duals, linearize_barrier

GAP_MARGIN = 0.8  # times eps: the gap at which a repair is tried
CENTERING_FACTOR = 0.25  # each round's μ is this fraction of the mean z s
# Times Σ z s, the excess that a round before the last may leave. Most of it cancels between
# neighbours, so it weakens the lower bound but does not disturb the path.
INEXACT_SOLVE_FACTOR = 300.0
MAX_INEXACT_GAP = 0.1  # times the best cut: a larger Σ z s allows no more excess
# A repair is tried if the value is this close to the cut: the sum of multiples of eps and of
# `max_excess`, which is the largest excess for a repair, relative to the best cut.
VALUE_ERROR_FACTOR, VALUE_ERROR_PER_EXCESS = 10.0, 0.02
MAX_STEP_FRACTION = 0.9  # the largest relative decrease of a slack or a dual in one round
# An optimal z is at most 1. A flow above the maximum would raise it far beyond, and it would take
# many rounds to return. So z is limited to 1 + MAX_CENTRALITY μ / s.
MAX_CENTRALITY = 10.0
# Without a limit on the conductances, in units of the best cut, the loop can diverge. A round moves
# at most limit / L cuts along a path of L edges, so the limit grows with the number of edges.
BASE_CONDUCTANCE_LIMIT = 1000.0
CONDUCTANCE_LIMIT_PER_SLACK = 10.0
# Times μ, from each node to the ground. A region whose only edges to the rest are tiny would
# otherwise need huge potentials to push its excess through them.
GROUND_CONDUCTANCE = 0.01
CAPACITY_LIMIT_FACTOR = 2.0  # no edge needs more capacity than the best cut
RESTART_RATIO = 100.0  # restart when the clamp on the capacities falls by this factor
MIN_CAPACITY = 1e-100  # of a problem's unit

# Problems


def get_scale(upper: Tensor, flow_bound: Tensor) -> Tensor:
    """Return a positive, finite upper bound on the maximum flow."""
    return torch.where(upper > 0, upper.minimum(flow_bound), flow_bound)


def plan_round(
    lower: Tensor,
    upper: Tensor,
    scale: Tensor,
    unit: Tensor,
    duality_gap: Tensor,
    cut_gap: Tensor,
    slack_count: Tensor,
    eps: Tensor,
    max_excess: Tensor,
) -> tuple[Tensor, ...]:
    """Return μ, each edge's series resistance, each node's shift, and the solver's tolerance."""
    scale, gap = scale / unit, (upper - lower) / unit
    goal = eps * scale
    # A converged problem keeps its μ while the others continue.
    duality_gap = duality_gap.maximum(1e-3 * goal)
    mu = CENTERING_FACTOR * duality_gap / slack_count
    limit = BASE_CONDUCTANCE_LIMIT + CONDUCTANCE_LIMIT_PER_SLACK * slack_count
    inexact = INEXACT_SOLVE_FACTOR * duality_gap.minimum(MAX_INEXACT_GAP * scale)
    is_repair_due = (1 - MAX_STEP_FRACTION) * cut_gap <= GAP_MARGIN * eps
    inexact = torch.where(is_repair_due, inexact.minimum(max_excess * scale), inexact)
    final = (0.3 * gap).maximum(1e-4 * goal).minimum(0.3 * goal)
    tolerance = torch.where(CENTERING_FACTOR * duality_gap > 0.6 * goal, inexact, final)
    return mu, (limit * scale).reciprocal(), GROUND_CONDUCTANCE * mu, tolerance


def assess_round(
    lower: Tensor,
    upper: Tensor,
    flow_bound: Tensor,
    max_capacity: Tensor,
    unit: Tensor,
    value: Tensor,
    stranded_excess: Tensor,
    source_side_excess: Tensor,
    duality_gap: Tensor,
    eps: Tensor,
    max_excess: Tensor,
) -> tuple[Tensor, ...]:
    """Return the new lower bound, scale and cut gap, and the fields of `Status`."""
    lower, scale = lower.maximum((value - stranded_excess) * unit), get_scale(upper, flow_bound)
    is_unbounded, lower = lower > 1.5 * flow_bound, lower.minimum(upper)
    # A repair keeps the flow across the cut. If the value differs, a lighter cut is in the way.
    cut_gap = compute_relative_gap((value - source_side_excess) * unit, upper)
    value_gap = compute_relative_gap(value * unit, upper) - VALUE_ERROR_PER_EXCESS * max_excess
    is_repairable = stranded_excess * unit <= max_excess * scale
    estimated_gap = torch.where(is_repairable, cut_gap.maximum(value_gap / VALUE_ERROR_FACTOR), 1.0)
    estimated_gap = torch.where(upper > 0, estimated_gap, 0.0)
    can_improve = duality_gap * unit > 1e-3 * eps * scale
    flags = can_improve, max_capacity > RESTART_RATIO * scale, is_unbounded
    gap = compute_relative_gap(lower, upper)
    return lower, scale, cut_gap, gap, estimated_gap, *(flag.double() for flag in flags)


# Edges and nodes


def scale_capacities(
    forward: Tensor, backward: Tensor, difference: Tensor, scale: Tensor, unit: Tensor
) -> tuple[Tensor, ...]:
    """Return the clamped capacities in `unit`, their mean, and the current that it conducts."""
    forward, backward = (
        capacity.minimum(CAPACITY_LIMIT_FACTOR * scale).div_(unit).clamp_min_(MIN_CAPACITY)
        for capacity in (forward, backward)
    )
    mean = (forward + backward).mul_(0.5)
    return forward, backward, mean, mean * difference


def initialize_edges(
    forward: Tensor, backward: Tensor, difference: Tensor, margin: Tensor, mu: Tensor
) -> tuple[Tensor, ...]:
    """Return the results of `step_edges` for the flow nearest to 0 with slacks of `margin`."""
    margin = (forward + backward).mul_(0.5).minimum(margin)
    flow = (margin - backward).clamp_min_(0) - (margin - forward).clamp_min_(0)
    s_plus, s_minus = forward - flow, backward + flow
    z_plus, z_minus = mu / s_plus + difference.clamp_min(0), mu / s_minus - difference.clamp_max(0)
    barrier = s_plus, s_minus, z_plus, z_minus
    return flow, *barrier, compute_duality_gap(*barrier)


def linearize_edges(
    flow: Tensor,
    s_plus: Tensor,
    s_minus: Tensor,
    z_plus: Tensor,
    z_minus: Tensor,
    difference: Tensor,
    mu: Tensor,
    resistance: Tensor,
) -> tuple[Tensor, ...]:
    """Return the conductance, and the Newton step and flow for unchanged potentials."""
    barrier = s_plus, s_minus, z_plus, z_minus, mu, mu
    conductance, step = linearize_barrier(*barrier, difference, resistance)
    return conductance, step, flow + step


def step_edges(
    flow: Tensor,
    s_plus: Tensor,
    s_minus: Tensor,
    z_plus: Tensor,
    z_minus: Tensor,
    conductance: Tensor,
    step: Tensor,
    difference: Tensor,
    mu: Tensor,
) -> tuple[Tensor, ...]:
    """Return the new flow, slacks and dual variables, and each edge's z⁺s⁺ + z⁻s⁻.

    The slacks are kept beside the flow, since c - f would round to zero.
    """
    step = step.addcmul(conductance, difference)
    new_plus, new_minus = compute_newton_duals(s_plus, s_minus, z_plus, z_minus, mu, mu, step)
    step.clamp_min_(-MAX_STEP_FRACTION * s_minus).clamp_max_(MAX_STEP_FRACTION * s_plus)
    s_plus, s_minus = s_plus - step, s_minus + step
    z_plus, z_minus = (
        new.clamp_min_((1 - MAX_STEP_FRACTION) * old).clamp_max_((MAX_CENTRALITY * mu / s).add_(1))
        for new, old, s in ((new_plus, z_plus, s_plus), (new_minus, z_minus, s_minus))
    )
    duality_gap = compute_duality_gap(s_plus, s_minus, z_plus, z_minus)
    return flow + step, s_plus, s_minus, z_plus, z_minus, duality_gap


def split_excess(excess: Tensor, side: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positive excess, which reaches no sink, and the excess on the source side."""
    return excess.clamp_min(0), torch.where(side, excess, 0.0)

"""The elementwise formulas of `CentralPath`: those of each arc, each node and each problem.

An arc's flow has the slacks s⁺ = capacity - flow and s⁻ = flow, with dual variables z⁺ and z⁻.
"""

import math

import torch
from torch import Tensor

from torchflow.flow.barrier import (
    compute_boundary_ratio,
    compute_duality_gap,
    compute_newton_duals,
    linearize_barrier,
)
from torchflow.linalg.direct.dense import MAX_CONDITION

MIN_CENTERING, MAX_CENTERING = 0.02, 0.5  # the factors by which a round aims to reduce μ
# Times the gap over the largest potential, the excess that the predictor may leave.
PREDICTOR_TOLERANCE, CORRECTOR_REDUCTION = 0.2, 0.1
# Times μ over the square of the largest potential, each node's conductance to the ground. It keeps
# nearly disconnected systems solvable.
GROUND_FACTOR = 1e-3
# This fraction of its degree is added. The first lets a dense inverse be accurate. The second takes
# over once the current that the ground absorbs makes the excess lag behind the gap.
INITIAL_GROUND_FRACTION, MIN_GROUND_FRACTION = 2 / MAX_CONDITION, 1e-14
MIN_GAP = 1e-15  # relative; rounding limits further progress
MIN_OBJECTIVE = 1e-3  # the gap of a smaller objective is relative to this
MIN_STEP, MAX_SHORT_STEPS = 0.01, 8
TINY = 1e-100

# Arcs


def initialize_arcs(
    flow: Tensor, capacity: Tensor, cost: Tensor, regularization: Tensor, mu: Tensor
) -> tuple[Tensor, ...]:
    """Return s⁺, s⁻, z⁺ and z⁻."""
    slack, marginal_cost = capacity - flow, cost.addcmul(regularization, flow)
    z_plus = (-marginal_cost).clamp_min(0.0) + mu / slack
    return slack, flow * 1.0, z_plus, marginal_cost.clamp_min(0.0) + mu / flow


def linearize_arcs(
    s_plus: Tensor,
    s_minus: Tensor,
    z_plus: Tensor,
    z_minus: Tensor,
    mu_plus: Tensor,
    mu_minus: Tensor,
    drop_change: Tensor,
    drop: Tensor,
    cost: Tensor,
    regularization: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the conductances, and the Newton step if the drops change by `drop_change`."""
    slope = (drop - cost).add_(drop_change).sub_(regularization * s_minus)
    return linearize_barrier(
        s_plus, s_minus, z_plus, z_minus, mu_plus, mu_minus, slope, regularization
    )


def compute_direction(
    s_plus: Tensor,
    s_minus: Tensor,
    z_plus: Tensor,
    z_minus: Tensor,
    mu_plus: Tensor,
    mu_minus: Tensor,
    drop_change: Tensor,
    step: Tensor,
    conductance: Tensor,
) -> tuple[Tensor, ...]:
    """Return the changes of the flow, z⁺ and z⁻, and the fractions of a slack and a dual used."""
    step = step.addcmul(conductance, drop_change)
    plus, minus = compute_newton_duals(s_plus, s_minus, z_plus, z_minus, mu_plus, mu_minus, step)
    plus_change, minus_change = plus.sub_(z_plus), minus.sub_(z_minus)
    dual_ratio = (plus_change / z_plus).minimum(minus_change / z_minus).neg_()
    primal_ratio = compute_boundary_ratio(step, s_plus, s_minus)
    return step, plus_change, minus_change, primal_ratio, dual_ratio


def step_arcs(
    s_plus: Tensor,
    s_minus: Tensor,
    z_plus: Tensor,
    z_minus: Tensor,
    step: Tensor,
    plus_change: Tensor,
    minus_change: Tensor,
    primal_length: Tensor,
    dual_length: Tensor,
) -> tuple[Tensor, ...]:
    """Return the new s⁺, s⁻, z⁺ and z⁻."""
    step = primal_length * step
    z_plus = z_plus.addcmul(dual_length, plus_change)
    return s_plus - step, s_minus + step, z_plus, z_minus.addcmul(dual_length, minus_change)


def predict_gaps(*arguments: Tensor) -> tuple[Tensor]:
    """Return z⁺s⁺ + z⁻s⁻ after `step_arcs(*arguments)`."""
    return (compute_duality_gap(*step_arcs(*arguments)),)


def correct_targets(
    step: Tensor, plus_change: Tensor, minus_change: Tensor, mu: Tensor, damping: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the targets of z⁺s⁺ and z⁻s⁻, less the predictor's second-order terms."""
    step = damping * step
    return mu.addcmul(step, plus_change), mu - step * minus_change


def measure_arcs(
    s_plus: Tensor,
    s_minus: Tensor,
    z_plus: Tensor,
    z_minus: Tensor,
    cost: Tensor,
    regularization: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return z⁺s⁺ + z⁻s⁻, and the term of the objective."""
    objective = cost.addcmul(0.5 * regularization, s_minus).mul_(s_minus)
    return compute_duality_gap(s_plus, s_minus, z_plus, z_minus), objective


# Nodes


def compute_shifts(degree: Tensor, ground: Tensor, ground_fraction: Tensor) -> tuple[Tensor]:
    return (ground.addcmul(ground_fraction, degree),)


def compute_currents(
    excess: Tensor, outflow: Tensor, shift: Tensor, change: Tensor, fraction: Tensor
) -> tuple[Tensor]:
    """Return what is left to route of a `fraction` of `excess`, after a step with `outflow`."""
    return ((fraction * excess).sub_(outflow).sub_(shift * change),)


def step_nodes(potential: Tensor, change: Tensor, x: Tensor, length: Tensor) -> tuple[Tensor]:
    return (potential.addcmul(length, change + x),)


def measure_nodes(supply: Tensor, outflow: Tensor, potential: Tensor) -> tuple[Tensor, ...]:
    excess = supply - outflow
    return excess, excess.abs(), potential.abs()


# Problems


def plan_predictor(
    gap: Tensor,
    slack_count: Tensor,
    max_potential: Tensor,
    excess: Tensor,
    rounding_error: Tensor,
    step_fraction: Tensor,
    ground_fraction: Tensor,
) -> tuple[Tensor, ...]:
    """Return both terms of the ground, the solver's tolerance, and the fraction to route."""
    scale, gap = max_potential.clamp_min(1.0), gap.clamp_min(TINY)
    is_lagging = (excess * scale > gap) & (excess > rounding_error)
    tolerance = (PREDICTOR_TOLERANCE * gap / scale).maximum(excess)
    return (
        GROUND_FACTOR * gap / (slack_count * scale * scale),
        torch.where(is_lagging, MIN_GROUND_FRACTION, ground_fraction),
        torch.where(step_fraction > 0, tolerance, math.inf),
        _compute_routed_fraction(excess, 0.0 * excess, rounding_error),
    )


def plan_corrector(
    gap: Tensor,
    slack_count: Tensor,
    excess_per_gap: Tensor,
    excess: Tensor,
    rounding_error: Tensor,
    predicted_gap: Tensor,
    primal_length: Tensor,
    dual_length: Tensor,
    tolerance: Tensor,
) -> tuple[Tensor, ...]:
    """Return μ, the weight of the second-order terms, and the new tolerance and fraction."""
    ratio = predicted_gap / gap.clamp_min(TINY)
    target_gap = (ratio * ratio).clamp_min(MIN_CENTERING).clamp_max(MAX_CENTERING) * gap
    min_excess = excess_per_gap * target_gap
    return (
        target_gap / slack_count,
        primal_length.minimum(dual_length).sqrt(),
        CORRECTOR_REDUCTION * tolerance,
        _compute_routed_fraction(excess, min_excess, rounding_error),
    )


def _compute_routed_fraction(excess: Tensor, min_excess: Tensor, rounding_error: Tensor) -> Tensor:
    # Rounded data may have no flow with much less excess than their rounding error.
    min_excess = min_excess.maximum(0.2 * rounding_error)
    return (1 - min_excess / excess.clamp_min(TINY)).clamp_min(0.0)


def compute_step_lengths(
    primal_ratio: Tensor, dual_ratio: Tensor, regularization: Tensor, factor: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `factor` times the longest steps. They are equal if the duals depend on the flow."""
    common = torch.where(regularization > 0, primal_ratio.maximum(dual_ratio), 1.0).clamp_min(1.0)
    return factor / primal_ratio.maximum(common), factor / dual_ratio.maximum(common)


def update_activity(
    step_fraction: Tensor,
    short_step_count: Tensor,
    primal_length: Tensor,
    dual_length: Tensor,
    gap: Tensor,
    objective: Tensor,
    max_potential: Tensor,
    potential_limit: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return both first arguments. A problem that converges, stalls or diverges gets no steps."""
    is_short = primal_length.maximum(dual_length) < MIN_STEP
    short_step_count = torch.where(is_short, short_step_count + 1, 0.0)
    is_active = (short_step_count < MAX_SHORT_STEPS) & (max_potential < potential_limit)
    is_active = is_active & (gap > MIN_GAP * objective.abs().clamp_min(MIN_OBJECTIVE))
    return torch.where(is_active, step_fraction, 0.0), short_step_count

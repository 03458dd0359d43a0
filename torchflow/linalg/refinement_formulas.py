"""The arithmetic of iterative refinement on norms by component and column. CUDA fuses each."""

import math

import torch
from torch import Tensor

from torchflow.linalg.compensated import EPSILON
from torchflow.linalg.scaling import MAX_EXPONENT

GOAL_MARGIN = 0.9  # times the goal for CG, whose own residual drifts from the true one
ROUNDING_ERROR = EPSILON / 3  # the standard deviation of a few roundings
PROBE_MARGIN = 1000  # one random vector and one multigrid cycle may underestimate A⁺

type Tensors = tuple[Tensor, ...]


def to_affine_terms(factor: Tensor) -> Tensors:
    """Return the affine terms that multiply by `factor`."""
    return factor, 0 * factor


def invert_unit(unit: Tensor) -> Tensors:
    """Return the affine terms that divide by `unit`."""
    return to_affine_terms(unit.reciprocal())


def split_ratio(unit: Tensor, system_unit: Tensor) -> Tensors:
    """Return two affine maps that multiply by a ratio that may overflow where x does not."""
    ratio = unit / system_unit
    is_normal = (ratio >= 2.0**-MAX_EXPONENT) & (ratio <= 2.0**MAX_EXPONENT)
    second = torch.where(is_normal, 1.0, system_unit.reciprocal())
    return *to_affine_terms(torch.where(is_normal, ratio, unit)), *to_affine_terms(second)


def start_solve(residual_square: Tensor, rtol: Tensor) -> Tensors:
    """Return |b|, the pending mask, the goal for the residual, and |x|²."""
    norm = residual_square.sqrt()
    return norm, (norm > 0).double(), rtol * norm, 0 * norm


def start_pass(residual_square: Tensor, pending: Tensor) -> Tensors:
    """Return the pending residual norms, their reciprocals and mask, and a floor of 0."""
    norm = residual_square.sqrt() * pending
    return norm, torch.where(norm > 0, norm.reciprocal(), 0.0), (norm > 0).double(), 0 * pending


def compute_goals(
    start_norm: Tensor,
    goal: Tensor,
    solution_square: Tensor,
    rhs_square: Tensor,
    tolerance: Tensor,
    reduction: Tensor,
) -> Tensors:
    """Return the rows of `BlockCG.goals`, for a residual that was divided by `start_norm`."""
    return (
        torch.where(start_norm > 0, GOAL_MARGIN * goal / start_norm, math.inf),
        torch.where(start_norm > 0, solution_square.sqrt() / start_norm, math.inf),
        torch.where(goal < math.inf, GOAL_MARGIN * tolerance, math.inf),
        reduction * rhs_square.sqrt(),
    )


def assess_pass(
    residual_square: Tensor,
    solution_square: Tensor,
    error_square: Tensor,
    floor_square: Tensor,
    start_norm: Tensor,
    initial_norm: Tensor,
    goal: Tensor,
    pending: Tensor,
    rtol: Tensor,
    tolerance: Tensor,
    amplification_bound: Tensor,
    amplification: Tensor,
    sizes: Tensor,
) -> Tensors:
    """Return the fields of `Status`, the relative residual, and the new `goal` and `pending`."""
    residual, solution = residual_square.sqrt(), solution_square.sqrt()
    floor, has_stalled = EPSILON * floor_square.sqrt(), residual > start_norm / 2
    is_accurate = error_square.sqrt() * start_norm <= tolerance * solution
    is_small = (residual <= rtol * initial_norm) | has_stalled & (residual <= 4 * floor)
    is_pending = (pending > 0) & ~(is_accurate & is_small) & (residual != 0)
    relative_residual = torch.where(initial_norm > 0, residual / initial_norm, 0.0)

    # Rounding is relative to the currents, whose norm is at most √(bᵀx) for weights up to 1.
    currents = initial_norm.maximum((initial_norm * solution).sqrt())
    worst_error = ROUNDING_ERROR * amplification_bound * currents
    currents = currents.minimum(sizes.sqrt() * initial_norm)
    error = worst_error.fmin(PROBE_MARGIN * EPSILON * amplification * currents)
    is_safe = (error <= tolerance * solution) & (solution < math.inf) | (initial_norm == 0)
    return (
        torch.where(is_pending, relative_residual, 0.0),
        (is_pending & ~is_small & (is_accurate | has_stalled)).double(),
        (~is_safe).double(),
        relative_residual,
        goal.maximum(floor.minimum(residual) / 4),
        is_pending.double(),
    )

"""Minimization of convex functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Unpack

import torch
from torch import Tensor

from torchflow.certificate import compute_relative_gap
from torchflow.errors import ConvergenceError, InputError
from torchflow.online.domains import Domain
from torchflow.online.learners import FollowTheRegularizedLeader, TensorOptions
from torchflow.online.norms import TINY, compute_p_norm
from torchflow.online.regularizers import Regularizer
from torchflow.online.stopping import BestIterate, BoundsProgress, StoppingCriterion, is_check_step
from torchflow.progress import Callback, estimate_progress
from torchflow.validation import check_count, check_positive, check_real

TensorMap = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Minimum:
    """The result of a minimization. A batch adds a last axis to each tensor.

    Attributes:
        x: the best point found.
        value: f(x).
        bound: a lower bound on min f, if f is convex.
        gap: their relative difference.
        steps: the number of iterations.
    """

    x: Tensor = field(repr=False)
    value: Tensor
    bound: Tensor
    gap: Tensor
    steps: int


@torch.no_grad()
def mirror_descent(
    function: TensorMap,
    regularizer: Regularizer,
    *,
    subgradient: TensorMap | None = None,
    eps: float | None = None,
    atol: float | None = None,
    max_steps: int = 100_000,
    callback: Callback | None = None,
    **tensor_options: Unpack[TensorOptions],
) -> Minimum:
    """Minimize a convex, possibly non-smooth function by lazy mirror descent.

    Each subgradient is divided by the root of the summed squared norms, so no step size is needed.
    An average of tangent planes gives `bound`, and value - bound decreases about as 1/√steps or
    faster.

    Args:
        function: maps a point, or a batch of points, to one value each.
        regularizer: the mirror map, which defines the domain.
        subgradient: maps a point to a subgradient of the same shape; by default autograd is used.
        eps: stop at this relative gap.
        atol: stop when value - bound ≤ atol; required for an optimum of 0. If neither tolerance is
            given, it is 1% of value - bound at the first point.
        max_steps: the largest number of iterations; 100,000 by default.
        callback: receives the `step`, `fraction`, `value` and `bound` at each convergence check.
        tensor_options: `batch`, `device` and `dtype`, as in `Learner`.

    Returns:
        A `Minimum`.

    Raises:
        ConvergenceError: if the tolerance is not met in `max_steps`.
    """
    learner = FollowTheRegularizedLeader(regularizer, eta=1.0, **tensor_options)
    domain, x = learner.domain, learner.play()
    evaluate_objective = _create_first_order_oracle(
        function, subgradient, x.shape[len(domain.shape) :]
    )
    value, grad = evaluate_objective(x)
    best, bound = BestIterate(x, value), value - _compute_frank_wolfe_gap(domain, x, grad)
    default_atol = (0.01 * (value - bound)).maximum(_estimate_rounding(x, grad, x.dtype, domain))
    criterion = StoppingCriterion.from_arguments(eps, atol, default_atol, callback)
    step_size = math.sqrt(2 * regularizer.strong_convexity * regularizer.reach(100))
    gradient_norm, is_converged = torch.full_like(value, 1e-150), False
    tangent_planes = _TangentPlaneAverage(x, value)
    for step in range(1, check_count(max_steps, "max_steps", 1) + 1):
        gradient_norm = gradient_norm.hypot(regularizer.dual_norm(grad))
        weight = (step_size or 1.0) / gradient_norm
        learner.update(weight * grad)
        tangent_planes.add_plane(weight, x, grad, value - domain.inner(grad, x))
        if is_check_step(step, max_steps):
            mean, mean_grad, intercept = tangent_planes.compute_average(step)
            _require_finite(intercept)
            best.update_if_better(mean.to(x.dtype), evaluate_objective(mean.to(x.dtype))[0])
            bound = bound.maximum(intercept + domain.minimum(mean_grad))
            bound = bound.maximum(value - _compute_frank_wolfe_gap(domain, x, grad))
            fraction = criterion.report_progress(step, best.score, bound.minimum(best.score))
            if is_converged := fraction == 1:
                break
        x = learner.play().to(x.dtype)
        value, grad = evaluate_objective(x)
        best.update_if_better(x, value)
    hint_text = "increase max_steps, eps or atol; an optimum near 0 needs atol"
    return _create_result(best.point, best.score, bound, step, None if is_converged else hint_text)


@torch.no_grad()
def gradient_descent(
    function: TensorMap,
    start: Tensor,
    *,
    gradient: TensorMap | None = None,
    domain: Domain | None = None,
    accelerated: bool = True,
    strong_convexity: float | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    max_steps: int = 100_000,
    callback: Callback | None = None,
) -> Minimum:
    """Minimize a smooth convex function by gradient descent with backtracking in each column.

    On a domain the residual is the Frank-Wolfe gap, which also gives `bound`. Without one it is
    ‖∇f‖, and `bound` is -inf unless `strong_convexity` is given.

    Args:
        function: maps a point, or a batch of points, to one value each.
        start: (n,) or the domain's shape, with an optional last axis of k batch members.
        gradient: maps a point to the gradient of the same shape; by default autograd is used.
        domain: a `Domain` with a projection, which contains every evaluated point; none by default.
        accelerated: whether to use Nesterov's method with restarts (the default), whose error
            decreases as 1/steps² instead of 1/steps.
        strong_convexity: the modulus μ of the function, which gives the bound f - ‖∇f‖²/2μ.
        rtol: stop at this fraction of the initial residual; 1e-6 by default, or 1e-4 in float32.
        atol: stop at this residual; 0 by default.
        max_steps: the largest number of iterations; 100,000 by default.
        callback: receives the `step`, `fraction`, `value` and `bound` at each convergence check.

    Returns:
        A `Minimum`.

    Raises:
        ConvergenceError: if the tolerance is not met in `max_steps`.
    """
    point_ndim = 1 if domain is None else len(domain.shape)
    if not isinstance(start, Tensor) or start.ndim - point_ndim not in (0, 1) or not start.numel():
        raise InputError("start must be a tensor: one point, or a batch on its last axis")
    if domain is not None and start.shape[:point_ndim] != domain.shape:
        raise InputError(f"start has shape {tuple(start.shape)}; the domain's is {domain.shape}")
    dtype = start.dtype if start.is_floating_point() else torch.get_default_dtype()
    default_rtol = 1e-6 if dtype == torch.float64 else 1e-4
    rtol = check_positive(default_rtol if rtol is None else rtol, "rtol")
    atol = check_real(atol, "atol", 0)
    modulus = (
        0.0 if strong_convexity is None else check_positive(strong_convexity, "strong_convexity")
    )
    oracle = _create_first_order_oracle(function, gradient, start.shape[point_ndim:])

    def compute_residual_and_bound(x: Tensor, value: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Return the residual and the lower bound at `x`."""
        if domain is not None:
            residual = _compute_frank_wolfe_gap(domain, x, grad)
            norm = compute_p_norm(grad.flatten(0, point_ndim - 1), 2)
            return residual, value - (norm / (2 * modulus) * norm).fmin(residual)
        residual = compute_p_norm(grad, 2)
        return residual, value - torch.where(residual > 0, residual / (2 * modulus) * residual, 0)

    state = _DescentState(lambda x: oracle(x.to(dtype)), start.double(), domain, accelerated)
    _require_finite(state.value + state.grad.sum())
    initial_residual = compute_residual_and_bound(state.x, state.value, state.grad)[0]
    target = (rtol * initial_residual).clamp_min(atol)
    if domain is not None:
        target = target.maximum(_estimate_rounding(state.x, state.grad, dtype, domain))
    best, is_converged = BestIterate(state.x, initial_residual), False
    for step in range(1, check_count(max_steps, "max_steps", 1) + 1):
        state.take_step()
        if is_check_step(step, max_steps):
            residual, bound = compute_residual_and_bound(state.x, state.value, state.grad)
            best.update_if_better(state.x, residual)
            is_converged = bool((best.score <= target).all())
            if callback is not None:
                error = float((best.score / initial_residual).nan_to_num(0.0).max())
                callback(BoundsProgress(step, estimate_progress(error, rtol), state.value, bound))
            if is_converged or (state.smoothness.isinf() | (best.score <= target)).all():
                break
    value, grad = oracle(best.point.to(dtype))
    hint_text = "increase max_steps, rtol or atol, or use mirror_descent if function is not smooth"
    bound = compute_residual_and_bound(best.point, value, grad)[1]
    x = best.point.to(dtype)
    return _create_result(x, value, bound, step, None if is_converged else hint_text)


class _TangentPlaneAverage:
    """Weighted sums of the iterates and their tangent planes, over a sliding window."""

    def __init__(self, x: Tensor, value: Tensor) -> None:
        self._recent = [
            torch.zeros_like(like, dtype=torch.float64) for like in (value, x, x, value)
        ]
        self._older = [total.clone() for total in self._recent]
        self._next_window_step = 1

    def add_plane(self, weight: Tensor, x: Tensor, grad: Tensor, intercept: Tensor) -> None:
        terms = torch.ones_like(weight), x, grad, intercept
        for total, term in zip(self._recent, terms, strict=True):
            total += weight * term

    def compute_average(self, step: int) -> list[Tensor]:
        """Return the mean point, gradient and intercept of the last 50% to 75% of the steps."""
        total_weight, *sums = map(torch.add, self._older, self._recent)
        if step >= self._next_window_step:
            self._older, self._recent = self._recent, list(map(torch.zeros_like, self._recent))
            self._next_window_step = 2 * step
        return [total / total_weight for total in sums]


class _DescentState:
    """The method of similar triangles, which is gradient descent if `_weight` stays 0."""

    def __init__(
        self,
        evaluate_objective: Callable[[Tensor], tuple[Tensor, Tensor]],
        start: Tensor,
        domain: Domain | None,
        accelerated: bool,
    ) -> None:
        self._evaluate_objective = evaluate_objective
        self._domain, self._accelerated = domain, accelerated
        self.x = self._anchor = self._project_point(start)
        self.value, self.grad = evaluate_objective(self.x)
        self._weight = torch.zeros_like(self.value)
        point_norm = self._compute_inner(self.x, self.x).sqrt()
        gradient_norm = self._compute_inner(self.grad, self.grad).sqrt().clamp_min(1e-150)
        self.smoothness = gradient_norm / torch.where(point_norm > 0, point_norm, 1)

    def _compute_inner(self, x: Tensor, y: Tensor) -> Tensor:
        return (x * y).sum(0) if self._domain is None else self._domain.inner(x, y)

    def _project_point(self, x: Tensor) -> Tensor:
        return x if self._domain is None else self._domain.project(x)

    def take_step(self) -> None:
        """Attempt one step. A column that rejects it keeps `x` and increases `smoothness`."""
        step_size = (1 + (1 + 4 * self.smoothness * self._weight).sqrt()) / (2 * self.smoothness)
        fraction = step_size / (self._weight + step_size)
        lookahead = self.x.lerp(self._anchor, fraction)
        lookahead_grad = self._evaluate_objective(lookahead)[1] if self._accelerated else self.grad
        anchor = self._project_point(self._anchor - step_size * lookahead_grad)
        x = self.x.lerp(anchor, fraction)
        value, grad = self._evaluate_objective(x)

        # Differences of gradients estimate curvature with less cancellation than those of values.
        displacement = x - lookahead
        squared_length = self._compute_inner(displacement, displacement).clamp_min(TINY)
        curvature = self._compute_inner(grad - lookahead_grad, displacement) / squared_length
        is_accepted = (curvature <= self.smoothness / 2) & value.isfinite()
        increased = (2.5 * curvature).nan_to_num(math.inf)
        increased = increased.clamp(self.smoothness * 2, self.smoothness * 100)
        decreased = (0.9 * self.smoothness).clamp_min(1e-150)
        self.smoothness = torch.where(is_accepted, decreased, increased)

        restart = (
            self._compute_inner(lookahead - x, x - self.x) > 0 if self._accelerated else is_accepted
        )
        weight = torch.where(restart, 0, self._weight + step_size)
        self._weight = torch.where(is_accepted, weight, self._weight)
        self._anchor = torch.where(is_accepted, torch.where(restart, x, anchor), self._anchor)
        self.x = torch.where(is_accepted, x, self.x)
        self.value = torch.where(is_accepted, value, self.value)
        self.grad = torch.where(is_accepted, grad, self.grad)


def _create_first_order_oracle(
    function: TensorMap, gradient: TensorMap | None, batch_shape: torch.Size
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Return the function x ↦ (f(x), a subgradient at x), with float64 results."""

    def evaluate_objective(x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.set_grad_enabled(gradient is None):
            x = x.detach().requires_grad_(gradient is None)
            value = function(x)
            if not isinstance(value, Tensor) or value.shape != batch_shape:
                raise InputError(
                    f"function must return a tensor of shape {tuple(batch_shape)}, one value for "
                    "each point; the batch is the last axis"
                )
            if gradient is not None:
                grad = gradient(x)
            elif value.requires_grad:
                (grad,) = torch.autograd.grad(value.sum(), x, materialize_grads=True)
            else:
                raise InputError("autograd cannot differentiate function; pass its (sub)gradient")
        if grad.shape != x.shape:
            raise InputError(f"the gradient has shape {tuple(grad.shape)}, not {tuple(x.shape)}")
        return value.detach().double(), grad.detach().double()

    return evaluate_objective


def _compute_frank_wolfe_gap(domain: Domain, x: Tensor, grad: Tensor) -> Tensor:
    """Return the largest decrease of the tangent plane at `x` over the domain."""
    return (domain.inner(grad, x) - domain.minimum(grad)).clamp_min(0)


def _estimate_rounding(x: Tensor, grad: Tensor, dtype: torch.dtype, domain: Domain) -> Tensor:
    """Return a bound on the rounding error of the Frank-Wolfe gap in `dtype`."""
    return 8 * torch.finfo(dtype).eps * domain.inner(grad.abs(), x.abs())


def _require_finite(total: Tensor) -> None:
    if not total.isfinite().all():
        raise InputError("the function or its gradient was NaN or infinite; both must be finite")


def _create_result(
    x: Tensor, value: Tensor, bound: Tensor, steps: int, hint_text: str | None
) -> Minimum:
    bound = bound.minimum(value)
    result = Minimum(x, value, bound, compute_relative_gap(value, bound), steps)
    if hint_text is not None:
        raise ConvergenceError(f"the tolerance was not met in {steps} steps; {hint_text}", result)
    return result

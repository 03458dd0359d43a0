"""Solves y = r x + (1 - r) W y for a matrix W of norm at most 1, such as a directed walk's."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchflow.errors import ConvergenceError, InputError
from torchflow.graph.tensors import allocate_tensor
from torchflow.kernels import Segments
from torchflow.kernels.matrix_polynomial import (
    Report,
    apply_matrix,
    apply_polynomials,
    optimize_layout,
)
from torchflow.kernels.recurrence_types import SquareMatrix
from torchflow.linalg.sparse_operator import ProductFunction, SparseOperator
from torchflow.progress import estimate_progress
from torchflow.torch_compat import NO_VMAP, are_kernel_inputs, is_transform_active, unpack_primals

type Solve = Callable[[Tensor, Tensor, bool], Tensor]  # of detached (x, r, whether to transpose)

FIRST_TERM_COUNT = 12  # cycles of 1, 2, 3, 4 and 6 arcs then share one eigenvalue
CYCLE_LENGTH = 6  # search directions that are kept, at two blocks each
TARGET_ERROR = 0.8  # of the updated residual over the tolerance; the rest is left for rounding
MAX_PRODUCTS = 2 * 10**6
MAX_ROUNDING_FAILURES = 4  # restarts at which only the updated residual met the tolerance
RESIDUAL_FLOOR = 2e-15  # relative to y, which rounding may not get below
MAX_RELAXED_TOLERANCE = 1e-8  # a smaller tolerance is met as far as `RESIDUAL_FLOOR` allows


class ComponentNorm(NamedTuple):
    """The 1-norm or the maximum norm of `scale` times a column, on each of the `components`."""

    components: Segments
    is_maximum: bool
    scale: Tensor | None = None  # (n, 1)

    def compute_norms(self, block: Tensor) -> Tensor:
        magnitudes = block.abs() if self.scale is None else (block * self.scale).abs_()
        return (self.components.max if self.is_maximum else self.components.sum)(magnitudes)

    def get_dual(self) -> "ComponentNorm":
        """Return the norm in which Wᵀ has the norm that W has in this one."""
        scale = None if self.scale is None else 1 / self.scale
        return ComponentNorm(self.components, not self.is_maximum, scale)


def solve_contraction(
    matrix: SquareMatrix,
    x: Tensor,
    restart: Tensor,
    norm: ComponentNorm,
    rtol: float,
    report: Report,
) -> Tensor:
    """Return the y with y = r x + (1 - r) W y, to `rtol` in `norm`, in which ‖W‖ ≤ 1.

    `restart` is r > 0, for all columns or for each. The error is at most ‖residual‖ / r. The
    method is restarted GCR, preconditioned by terms of the Neumann series. Their number doubles at
    each restart, so it is never much slower than the power iteration, and cannot stagnate.
    """
    damping = 1 - restart
    relaxed_rtol = (RESIDUAL_FLOOR / restart).clamp(max=MAX_RELAXED_TOLERANCE)
    tolerance = restart * relaxed_rtol.clamp(min=rtol)
    # Components get equal weight in the least-squares problems, and their squares stay finite.
    unit = norm.compute_norms(x)
    if not math.isfinite(unit.sum()):
        if x.isfinite().all():
            raise InputError("the absolute values of x add up beyond float64; scale them down")
        return torch.full_like(x, math.nan)  # a loss scaler must see a gradient's overflow
    unit = norm.components.broadcast(unit.masked_fill_(unit == 0, 1))
    b, matrix = (x / unit).mul_(restart), optimize_layout(matrix, x)

    def apply_system(block: Tensor) -> Tensor:
        return apply_matrix(matrix, block).mul_(-damping).add_(block)

    def measure_error(residual: Tensor) -> float:
        """Return the largest ratio of a residual to its tolerance."""
        ratios = norm.compute_norms(residual) / norm.compute_norms(y) / tolerance
        return float(ratios.nan_to_num_(0.0, math.inf).max())

    def repeat_report(_: float) -> None:
        report(fraction)

    y, residual = torch.zeros_like(b), b.clone()
    term_count, product_count, rounding_failures, fraction = FIRST_TERM_COUNT, 0, 0, 0.0
    estimate, needed_count = math.inf, None
    while product_count + term_count <= MAX_PRODUCTS:
        exponents = torch.arange(term_count, device=b.device)[:, None, None]
        series, directions = damping**exponents, list[tuple[Tensor, Tensor]]()
        for _ in range(min(CYCLE_LENGTH, (MAX_PRODUCTS - product_count) // term_count)):
            terms = series[:needed_count]
            (direction,) = apply_polynomials(matrix, residual, terms, False, repeat_report)
            image = _orthonormalize_image(direction, apply_system(direction), directions)
            length = torch.linalg.vecdot(image, residual, dim=0)
            y.addcmul_(length, direction)
            previous, estimate = estimate, measure_error(residual.addcmul_(length, image, value=-1))
            product_count += len(terms)
            fraction = max(fraction, estimate_progress(estimate * rtol, rtol))
            needed_count = _predict_term_count(len(terms), previous, estimate)
            if estimate <= TARGET_ERROR:
                break
        residual = apply_system(y).neg_().add_(b)
        if (error := measure_error(residual)) <= 1:
            report(1.0)
            return y.mul_(unit)
        rounding_failures += estimate <= TARGET_ERROR
        if rounding_failures == MAX_ROUNDING_FAILURES:
            break
        term_count *= 1 if estimate <= TARGET_ERROR else 2
    raise ConvergenceError(
        f"the directed walk's error bound is {error * rtol:.1e} after {product_count} steps, above "
        f"rtol={rtol:g}; increase restart={float(restart.min()):.3g} or rtol",
        y.mul_(unit),
    )


def _predict_term_count(last_count: int, previous_error: float, error: float) -> int | None:
    """Return the terms that reach `TARGET_ERROR` at the last step's rate, if that is known."""
    if not TARGET_ERROR < error < previous_error / 2 < math.inf:
        return None
    return 2 + int(last_count * math.log(error / TARGET_ERROR, previous_error / error))


def _orthonormalize_image(
    direction: Tensor, image: Tensor, directions: list[tuple[Tensor, Tensor]]
) -> Tensor:
    """Make `image` orthonormal to those of `directions`, with `direction` to match. Append both."""
    for old_direction, old_image in directions:
        overlap = torch.linalg.vecdot(old_image, image, dim=0)
        image.addcmul_(overlap, old_image, value=-1)
        direction.addcmul_(overlap, old_direction, value=-1)
    scale = torch.linalg.vecdot(image, image, dim=0).rsqrt_().nan_to_num_(posinf=0.0)
    directions.append((direction.mul_(scale), image.mul_(scale)))
    return image


def apply_resolvent(operator: SparseOperator, x: Tensor, restart: Tensor, solve: Solve) -> Tensor:
    """Return the y with y = r x + (1 - r) W y, differentiable to any order.

    `restart` is r > 0, for all columns or for each.
    """
    matrix = operator.values, operator.diagonal
    y = _ResolventFunction.apply(x, restart, *matrix, operator, False, solve)
    if not y.requires_grad or is_transform_active(y):
        return y
    return allocate_tensor(y.shape, y.dtype, y.device).detach().copy_(y)  # y itself is saved


class _ResolventFunction(torch.autograd.Function):
    """Each derivative is one more solve, with W or Wᵀ. Only y is saved."""

    @staticmethod
    def forward(x: Tensor, restart: Tensor, *arguments: Any) -> Tensor:
        *_, transpose, solve = arguments
        if not are_kernel_inputs(x):  # a gradient that autograd has batched
            raise InputError(NO_VMAP)
        return solve(x.detach(), restart.detach(), transpose).detach() if x.numel() else x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, *tensors, ctx.operator, ctx.transpose, ctx.solve = inputs
        ctx.save_for_backward(output, *tensors)
        ctx.save_for_forward(output, *tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        y, restart, *matrix = ctx.saved_tensors
        operator, transpose, restart_gradient = ctx.operator, ctx.transpose, None
        arguments = restart, *matrix, operator, not transpose, ctx.solve
        adjoint, matrix_gradients = _ResolventFunction.apply(gradient, *arguments), [None, None]
        if ctx.needs_input_grad[1]:
            product = ProductFunction.apply(y, *matrix, operator, transpose)
            dots = (gradient * y).sum(0) - (adjoint * product).sum(0)
            restart_gradient = dots.sum_to_size(restart.shape) / restart
        if any(ctx.needs_input_grad[2:4]):
            factor = (1 - restart) / restart
            left, factor = (adjoint, factor) if len(factor) == 1 else (factor * adjoint, 1)
            gradients = operator.compute_gradients(left, y, transpose)
            matrix_gradients = [factor * each for each in gradients]
        return adjoint, restart_gradient, *matrix_gradients, None, None, None

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, restart_dot: Tensor, *tangents: Tensor) -> Tensor:
        operator, transpose = ctx.operator, ctx.transpose
        with unpack_primals(ctx) as (y, restart, *matrix):
            change = (1 - restart) * operator.multiply_tangent(tangents, y, transpose)
            change = change - restart_dot * ProductFunction.apply(y, *matrix, operator, transpose)
            arguments = restart, *matrix, operator, transpose, ctx.solve
            y_dot = _ResolventFunction.apply(x_dot + change / restart, *arguments)
            return y_dot + restart_dot / restart * y

    @staticmethod
    def vmap(_: Any, axes: tuple[int | None, ...], x: Tensor, restart: Tensor, *rest: Any) -> Any:
        """Merge the mapped axis of `x` into its columns."""
        if axes[0] is None or any(axis is not None for axis in axes[1:]):
            raise InputError(NO_VMAP)
        x = x.movedim(axes[0], 1)
        restart = restart.repeat(x.shape[1]) if len(restart) > 1 else restart
        return _ResolventFunction.apply(x.flatten(1), restart, *rest).view(x.shape), 1

"""Products with the exponential of a symmetric matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchflow.entry_point import entry_point
from torchflow.errors import InputError
from torchflow.linalg.chebyshev import chebyshev_multiply
from torchflow.linalg.lanczos import MAX_STEPS, create_convergence_error, iterate_projections
from torchflow.linalg.linear_operator import (
    Operator,
    check_block,
    clamp_tolerance,
    compute_column_norms,
)

Times = float | Sequence[float] | Tensor


@entry_point
def exp_multiply(
    operator: Operator,
    x: Tensor,
    t: Times = 1.0,
    *,
    spectrum: tuple[float, float] | None = None,
    rtol: float = 1e-8,
    max_steps: int = MAX_STEPS,
) -> Tensor:
    """Compute exp(tA) x for a symmetric A.

    Args:
        operator: maps a contiguous (n, k) block x to A x, without modifying x.
        x: (n,) or (n, k) floating-point tensor.
        t: one time, or a sequence or tensor of times (default 1).
        spectrum: (lower, upper) around the eigenvalues, for a differentiable Chebyshev expansion.
            By default, Lanczos runs as in `scaled_exp_multiply`.
        rtol: each column's error is at most rtol ‖x‖ max exp(tλ) over `spectrum`, or without
            `spectrum` rtol times the column's norm (default 1e-8).
        max_steps: the limit on Lanczos steps (default 1000). It cannot be set with `spectrum`.

    Returns:
        A tensor with the shape of `t`, followed by the shape of `x`.

    Raises:
        ConvergenceError: if Lanczos does not reach `rtol` in `max_steps` steps.
    """
    if spectrum is not None:
        if max_steps != MAX_STEPS:
            raise InputError("max_steps limits only Lanczos; omit max_steps or spectrum")
        times = _convert_times(t, check_block(x))[..., None]
        return chebyshev_multiply(operator, x, lambda v: (times * v).exp(), spectrum, rtol=rtol)
    direction, log_norm = scaled_exp_multiply(operator, x, t, rtol=rtol, max_steps=max_steps)
    result = (direction * log_norm.exp().unsqueeze(-x.ndim)).to(x.dtype)
    if not result.isfinite().all():
        raise InputError(f"exp(tA) x overflows {x.dtype}; use scaled_exp_multiply")
    return result


@torch.no_grad()
def scaled_exp_multiply(
    operator: Operator, x: Tensor, t: Times = 1.0, *, rtol: float = 1e-8, max_steps: int = MAX_STEPS
) -> tuple[Tensor, Tensor]:
    """Return exp(tA) x as unit columns and their float64 log norms, which cannot overflow.

    Lanczos runs until each column's error is at most `rtol` times its norm. The error is the
    residual of y' = Ay integrated to time t, which is a bound once the extreme Ritz value has
    converged. It stores one block per step, and is not differentiable.
    """
    block, rtol = check_block(x), clamp_tolerance(rtol, x.dtype)
    times = _convert_times(t, block)
    shape, times = times.shape, times[..., None, None]
    if not block.numel():
        return x.new_zeros(shape + x.shape), times.new_full(shape + x.shape[1:], -torch.inf)
    for projection in iterate_projections(operator, block, max_steps):
        exponents = times * projection.values
        max_exponent = exponents.amax(-1, keepdim=True)
        exponents = (exponents - max_exponent).clamp_max(-1e-300)
        coordinates = projection.compute_coordinates(exponents.exp())
        integral = projection.compute_coordinates(times * exponents.expm1() / exponents)
        error = (projection.beta * integral[..., -1]).abs()
        is_accurate = error <= rtol / 2 * coordinates.norm(dim=-1)
        if is_converged := bool(is_accurate.all()):
            break
    image = projection.expand_coordinates(coordinates)
    norms = compute_column_norms(image.movedim(-2, 0))
    direction = image / torch.where(norms > 0, norms, 1)[..., None, :].to(x.dtype)
    log_norm = max_exponent[..., 0] + norms.log() + compute_column_norms(block).log()
    result = direction.reshape(shape + x.shape), log_norm.reshape(shape + x.shape[1:])
    if not is_converged:
        raise create_convergence_error(max_steps, result)
    return result


def _convert_times(t: Times, like: Tensor) -> Tensor:
    try:
        times = torch.as_tensor(t, dtype=torch.float64, device=like.device)
    except (TypeError, ValueError, OverflowError):
        times = like.new_empty(0)
    if not times.numel() or not times.isfinite().all():
        raise InputError(f"t must be one or more finite numbers, got {t!r}")
    return times

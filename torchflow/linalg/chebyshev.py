"""f(A) x by a Chebyshev expansion: no inner products, three blocks of memory, a known error."""

import math
import sys
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError, InputError
from torchflow.kernels.recurrence_types import get_recurrence_factors
from torchflow.linalg.linear_operator import (
    Operator,
    check_block,
    clamp_tolerance,
    compute_column_norms,
)
from torchflow.torch_compat import call_detached

MAX_DEGREE = 2**20
MIN_SAMPLE_COUNT = 2**9  # each attempt costs a transfer from the device
ROUNDING_NOISE = 1e-16  # of a coefficient, relative to the largest value


def compute_chebyshev_coefficients(
    function: Callable[[Tensor], Tensor],
    spectrum: tuple[float, float],
    *,
    rtol: float,
    device: torch.device,
    probe: Callable[[Tensor, Tensor], Tensor | None] = lambda points, values: None,
    max_degree: int = MAX_DEGREE,
) -> Tensor:
    """Return coefficients c with |Σ c_j T_j - f| ≤ rtol max|f| on the interval `spectrum`.

    `function` maps (p,) float64 points to (..., p) values, so leading axes hold several functions.
    The result is (..., degree + 1), truncated where the remaining terms sum to the tolerance.
    `probe(points, values)` may return the values of further functions that the degree must suit.
    """
    sample_count = MIN_SAMPLE_COUNT
    while sample_count <= 2 * max_degree:
        points = create_chebyshev_points(spectrum, sample_count, device)
        values = function(points)
        samples = values.reshape(-1, len(points))
        if (probe_values := probe(points, values)) is not None:
            samples = torch.cat((samples, probe_values.reshape(-1, len(points))))
        series = torch.fft.hfft(samples, norm="forward")[:, :sample_count]
        term_count = _count_terms(series, samples, rtol / 4)
        if term_count is None:
            raise InputError(f"function is not finite on spectrum={spectrum}; rescale or shift it")
        if term_count <= sample_count // 2:  # the unused half shows that aliasing is negligible
            series = series[: values.shape[:-1].numel(), : max(term_count, 2)]
            return torch.cat((series[:, :1], 2 * series[:, 1:]), 1).view(*values.shape[:-1], -1)
        sample_count *= 4
    raise ConvergenceError(
        f"no polynomial of degree {max_degree} matches function on {spectrum}; use Lanczos"
    )


def create_chebyshev_points(
    spectrum: tuple[float, float], interval_count: int, device: torch.device
) -> Tensor:
    """Return the extrema of T_`interval_count` on `spectrum`, from the upper end to the lower."""
    lower, upper = spectrum
    angles = torch.linspace(math.pi / 2, 0, interval_count + 1, dtype=torch.float64, device=device)
    # This interpolation is accurate near both endpoints, where f may be steep.
    weights = angles.sin().square()
    return (upper * weights).add(weights.flip(0), alpha=lower) if lower else upper * weights


def _count_terms(series: Tensor, values: Tensor, rtol: float) -> int | None:
    """Return the index from which |series| sums to rtol max|values|, or None if one is infinite."""
    largest = torch.linalg.vector_norm(values.detach(), math.inf, -1, keepdim=True)
    relative = series.detach() / largest.clamp(min=sys.float_info.min)
    envelope = torch.linalg.vector_norm(relative, math.inf, 0)
    magnitudes = call_detached(Tensor.tolist, envelope)
    if not math.isfinite(sum(magnitudes)):
        return None
    tails = accumulate(max(0, each - ROUNDING_NOISE) for each in reversed(magnitudes))
    return sum(tail > rtol for tail in tails)


@entry_point
def chebyshev_multiply(
    operator: Operator,
    x: Tensor,
    function: Callable[[Tensor], Tensor],
    spectrum: tuple[float, float],
    *,
    rtol: float = 1e-8,
) -> Tensor:
    """Compute f(A) x for a symmetric A by a Chebyshev expansion, differentiably.

    Args:
        operator: maps a contiguous (n, k) block x to A x, without modifying x.
        x: (n,) or (n, k) floating-point tensor.
        function: maps (p,) float64 points to (..., p) values of f. Leading axes hold several
            functions, which share the products.
        spectrum: (lower, upper), an interval that contains the eigenvalues of A.
        rtol: each column's error is at most rtol ‖x‖ max|f|, plus rounding (default 1e-8).

    Returns:
        A tensor with the leading axes of `function`, followed by the shape of `x`.

    Raises:
        InputError: if A is not symmetric with its eigenvalues in `spectrum`.
    """
    try:
        lower, upper = map(float, spectrum)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        lower = upper = math.nan
    if not -math.inf < lower <= upper < math.inf:
        raise InputError(f"spectrum must be a finite interval (lower, upper), got {spectrum}")
    block = check_block(x)
    rtol = clamp_tolerance(rtol, x.dtype)
    series = compute_chebyshev_coefficients(function, (lower, upper), rtol=rtol, device=x.device)
    middle, scale = (upper + lower) / 2, 2 / ((upper - lower) or abs(upper) or 1.0)

    first, *rest = series.to(x.dtype)[..., None, None].unbind(-3)
    result, previous, term = first * block, torch.zeros_like(block), block.clone()
    for j, coefficient in enumerate(rest):
        product, (a, b) = operator(term), get_recurrence_factors(j, chebyshev=True)
        is_saved = any(each.requires_grad for each in (series, term, product))
        out = previous * b if is_saved else previous.mul_(b)
        previous, term = (
            term,
            out.add_(product, alpha=a * scale).sub_(term, alpha=a * scale * middle),
        )
        result.addcmul_(coefficient, term)
    # |T_j| ≤ 1 on the interval, and it grows fast outside.
    if not (compute_column_norms(term) <= 2 * compute_column_norms(block)).all():
        raise InputError(f"the operator is not symmetric with its eigenvalues in {spectrum}")
    return result.reshape(series.shape[:-1] + x.shape)

"""Chooses for each time or restart a polynomial or solves, on an undirected graph."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchflow.diffusion.normalized_laplacian import NormalizedLaplacian
from torchflow.diffusion.polynomial import Report, apply_recurrence, ignore_progress
from torchflow.errors import InputError
from torchflow.kernels import matrix_polynomial
from torchflow.linalg.chebyshev import compute_chebyshev_coefficients
from torchflow.linalg.resolvent import apply_resolvent
from torchflow.torch_compat import is_autograd_active

PRODUCTS_PER_SOLVE = 100  # sparse products that cost as much as one solve
SOLVES_PER_TIME = 25
TIME_RATIO = 8  # long times within this factor share their solves
MAX_EXACT_STEPS = 100  # of a lazy walk, which are applied individually
MAX_POWERS = 10**6
MAX_STEPS = 10**300
MAX_SOLVE_NORM_RATIO = 1e100  # above it, the squares in a solve's residual underflow
NEGLIGIBLE_RATE = 1e-100  # of restarts in the mixing time

Task = tuple[list[int], Callable[[Tensor, Report], Tensor]]
"""Indices of parameters, and the function that diffuses a block to (p, n, k) for them."""


class Parameters(NamedTuple):
    """A vector of times or restarts. Each applies to all columns, or to its own if `per_column`."""

    tensor: Tensor
    values: list[float]  # a copy on the host
    per_column: bool = False

    def select_tensor(self, indices: Sequence[int]) -> Tensor:
        """Return the parameters `indices` as (p, 1, 1), or as (1, k, 1) if `per_column`."""
        is_all = list(indices) == list(range(len(self.values)))
        selected = self.tensor if is_all else self.tensor[indices]
        return selected[None, :, None] if self.per_column else selected[:, None, None]

    def map_values(self, function: Callable[[Any], Any]) -> "Parameters":
        """Apply an arithmetic `function` to both copies."""
        values = [function(value) for value in self.values]
        return Parameters(function(self.tensor), values, self.per_column)


def create_heat_tasks(
    laplacian: NormalizedLaplacian, times: Parameters, rtol: float
) -> Iterator[Task]:
    if laplacian.unit != 1:
        times = times.map_values(lambda t: t * laplacian.unit)
    values, max_time = times.values, _get_break_even_time(laplacian, rtol)
    if indices := [i for i, t in enumerate(values) if t < max_time]:
        yield (
            indices,
            partial(_apply_heat_polynomial, laplacian, times.select_tensor(indices), rtol),
        )
    long_indices = sorted(set(range(len(values))) - set(indices), key=values.__getitem__)
    while long_indices:
        group = [i for i in long_indices if values[i] <= TIME_RATIO * values[long_indices[0]]]
        long_times = times.select_tensor(group)
        yield group, partial(_apply_rational_function, laplacian, long_times, lambda y: y, rtol)
        long_indices = long_indices[len(group) :]


def _get_break_even_time(laplacian: NormalizedLaplacian, rtol: float) -> float:
    """Return the time from which solves cost less than products."""
    if laplacian.is_ill_scaled:
        return laplacian.mixing_time_bound
    digits = max(1, -math.log(laplacian.scale_tolerance(rtol)))
    return (PRODUCTS_PER_SOLVE * SOLVES_PER_TIME) ** 2 / laplacian.max_eigenvalue_bound / digits


def _apply_heat_polynomial(
    laplacian: NormalizedLaplacian, t: Tensor, rtol: float, x: Tensor, report: Report
) -> Tensor:
    if not laplacian.is_ill_scaled:
        return laplacian.apply_function(lambda value: (-t * value).exp(), rtol, x, report)
    # A Poisson number of steps of the walk: nothing cancels.
    max_time = float(t.detach().max())
    j = _create_exponents(math.ceil(max_time + 8 * math.sqrt(max_time) + 20), x)
    poisson = (j * (t + 1e-300).log() - t - (j + 1).lgamma()).exp()
    return laplacian.apply_powers(1.0, poisson, x, report)


def _apply_rational_function(
    laplacian: NormalizedLaplacian,
    times: Tensor,
    decay: Callable[[Tensor], Tensor],
    rtol: float,
    x: Tensor,
    report: Report,
) -> Tensor:
    """Return exp(-t decay(N)) x, for a `decay` with decay(λ) ≈ λ near 0.

    With s = λ / (λ + rate), that function is smooth on 0 ≤ s ≤ 1 for every spectrum.
    """
    if times.min() >= laplacian.mixing_time_bound:
        report(1.0)
        zeros = 0 * times.clamp(max=1).mT  # with the gradient 0 in `times`
        return laplacian.project_to_null_space(x) + zeros
    tolerance = laplacian.scale_tolerance(rtol)
    rate = (1 - 0.8 * math.log(tolerance)) / times.detach().log().mean().exp()
    resolvent = laplacian.create_resolvent(rate, rtol / 100)

    def evaluate_kernel(s: Tensor) -> Tensor:
        return (-times * decay(rate * s / (1 - s).clamp(min=1e-6))).exp()

    coefficients = laplacian.compute_series(evaluate_kernel, 1.0, rtol)
    return apply_recurrence(lambda block: block - 2 * resolvent(block), x, coefficients, report)


def create_pagerank_tasks(
    laplacian: NormalizedLaplacian, restarts: Parameters, rtol: float
) -> Iterator[Task]:
    # The expansion has about ln(1 / rtol) √(top / restart) / 2 terms.
    digits = -math.log(laplacian.scale_tolerance(rtol))
    min_rate = laplacian.max_eigenvalue_bound * (digits / (4 * PRODUCTS_PER_SOLVE)) ** 2
    if laplacian.unit != 1:
        restarts = restarts.map_values(lambda r: r / (r + (1 - r) * laplacian.unit))
    indices = [
        i
        for i, restart in enumerate(restarts.values)
        if restart == 1 or (restart > min_rate * (1 - restart) and not laplacian.is_ill_scaled)
    ]

    def apply_solver(restart: Tensor, x: Tensor, report: Report) -> Tensor:
        if not restart or restart * laplacian.mixing_time_bound < NEGLIGIBLE_RATE:
            return laplacian.project_to_null_space(x)[None]
        if laplacian.norm_ratio > MAX_SOLVE_NORM_RATIO:  # a geometric series does not cancel
            degree = math.log(rtol) / math.log1p(-float(restart.detach()))
            j = _create_exponents(math.ceil(min(degree, MAX_STEPS)), x)
            series = (restart * (1 - restart) ** j)[None, None]
            return laplacian.apply_powers(1.0, series, x, report)
        return laplacian.create_resolvent(restart / (1 - restart), rtol, report)(x)[None]

    if indices:
        yield (
            indices,
            partial(_apply_pagerank_polynomial, laplacian, restarts.select_tensor(indices), rtol),
        )
    for i in sorted(set(range(len(restarts.values))) - set(indices)):
        yield [i], partial(apply_solver, restarts.tensor[i])


def _apply_pagerank_polynomial(
    laplacian: NormalizedLaplacian, restart: Tensor, rtol: float, x: Tensor, report: Report
) -> Tensor:
    def evaluate_response(restart: Tensor, value: Tensor) -> Tensor:
        return restart / torch.addcmul(restart, 1 - restart, value)

    is_tracked = laplacian.tracks_weights or is_autograd_active(restart)
    if not (is_tracked and laplacian.normalization and len(restart) == 1):
        return laplacian.apply_function(partial(evaluate_response, restart), rtol, x, report)
    # The adjoint equation costs one more polynomial, and the adjoint recurrence over two.
    walk, reports = laplacian.create_affine_operator(-1.0, 1.0), [report]
    tolerance = laplacian.scale_tolerance(rtol)

    def solve_block(b: Tensor, restart: Tensor, transpose: bool) -> Tensor:
        series = compute_chebyshev_coefficients(
            lambda value: evaluate_response(restart[:, None], 1 - value),
            (-1.0, 1.0),
            rtol=tolerance,
            device=b.device,
        )
        series[:, 0] += 1 - series.sum(1)  # which conserves mass
        arguments = b, series.T[:, None], True, reports.pop() if reports else ignore_progress
        return matrix_polynomial.apply_polynomials(walk.get_matrix(transpose), *arguments)[0]

    return apply_resolvent(walk, x, restart.flatten(), solve_block)[None]


def create_lazy_walk_task(laplacian: NormalizedLaplacian, steps: int, rtol: float) -> Task:
    def apply_steps(x: Tensor, report: Report) -> Tensor:
        return laplacian.apply_powers(0.5, create_monomial(steps, x), x, report)

    def compute_decay(value: Tensor) -> Tensor:
        return -2 * (-value.clamp(max=2) / 2).log1p()

    if steps <= MAX_EXACT_STEPS:
        return [0], apply_steps
    time = laplacian.mass.new_full((1, 1, 1), steps / 2)
    if steps / 2 >= _get_break_even_time(laplacian, rtol):
        return [0], partial(_apply_rational_function, laplacian, time, compute_decay, rtol)
    if laplacian.is_ill_scaled:
        return [0], apply_steps
    return [0], partial(laplacian.apply_function, lambda y: (-time * compute_decay(y)).exp(), rtol)


def create_monomial(degree: int, like: Tensor) -> Tensor:
    """Return the (1, 1, degree + 1) coefficients of one power."""
    return (_create_exponents(degree, like) == degree).double()[None, None]


def _create_exponents(degree: int, like: Tensor) -> Tensor:
    if degree > MAX_POWERS:
        raise InputError(
            f"the degree ratio of a component is too large for a walk of over {MAX_POWERS} steps; "
            'set the smallest weights to 0, or use normalization="symmetric"'
        )
    return torch.arange(degree + 1, dtype=like.dtype, device=like.device)

"""A normalized Laplacian, and methods that apply functions of it."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Literal, get_args

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.diffusion.polynomial import Report, apply_polynomials
from torchflow.diffusion.scaling import (
    compute_weight_range,
    is_extreme,
    rescale_by_maximum,
    rescale_components,
)
from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.kernels import Laplacian
from torchflow.kernels.matrix_polynomial import apply_laplacian
from torchflow.linalg.chebyshev import compute_chebyshev_coefficients
from torchflow.linalg.sparse_operator import SparseOperator, gather, list_entries
from torchflow.torch_compat import call_detached, is_autograd_active
from torchflow.validation import check_choice

Normalization = Literal["symmetric", "random_walk"] | None
WalkNormalization = Literal["symmetric", "random_walk", "row_stochastic"]
DiffusionNormalization = WalkNormalization | None
Resolvent = Callable[..., Tensor]  # of a block, and optionally of whether to transpose
MIN_TOLERANCE = 1e-15  # of an expansion or a solve


class NormalizedLaplacian:
    """N = M^-½ L M^-½, or L M⁻¹ for "random_walk", or its transpose M⁻¹ L if `transposed`.

    The masses M are ones, or else the degrees with 1 in place of 0. Extreme weights are rescaled:
    the caller's N is `unit` times this one.
    """

    def __init__(
        self, operator: LaplacianOperator, normalization: Normalization, transposed: bool = False
    ) -> None:
        check_choice(normalization, "normalization", get_args(Normalization)[0], optional=True)
        self.normalization, self.transposed, self.unit = normalization, transposed, 1.0
        min_weight, max_weight = self._set_operator(operator)
        if normalization is None and is_extreme(max_weight):
            operator, self.unit = rescale_by_maximum(operator)
            self._set_operator(operator)
        elif normalization and (is_extreme(min_weight) or is_extreme(max_weight)):
            self._set_operator(rescale_components(operator)[0])

    def _set_operator(self, operator: LaplacianOperator) -> list[float]:
        """Compute the masses and the bounds, in one transfer. Return the range of the weights."""
        self.operator = operator
        if self.normalization is None:
            self.mass = torch.ones_like(operator.shift)
        else:
            self._degree = mass = operator.compute_degrees()
            if len(operator.pattern.indices) < operator.edges.numel():  # a loop has no entries
                u, v = operator.edges
                mass = mass.index_add(0, u, operator.weight * (u == v))
            self.is_isolated = mass == 0
            self.mass = mass.masked_fill(self.is_isolated, 1)
        *weight_range, self._statistic = call_detached(
            partial(self._read_statistics, operator.matrix), operator.weight, self.mass
        )
        return weight_range

    def _read_statistics(self, matrix: Laplacian, weight: Tensor, mass: Tensor) -> list[float]:
        """Return the weights' range, and the volume over the least mass or else the bound on N."""
        if not len(mass):
            return [0.0, 0.0, 1.0]
        if self.normalization:
            statistic = mass.sum() / mass.min()
        else:  # the maximum of a degree plus its neighbours' mean degree
            backend = kernels.select_backend(mass.device, matrix.adjacency.num_entries)
            degree = backend.sum_rows(matrix.adjacency)[:, None]
            difference = (apply_laplacian(matrix, degree) / degree).nan_to_num_(0.0)
            statistic = (2 * degree - difference).max()
        return torch.stack((*compute_weight_range(weight), statistic)).tolist()

    @cached_property
    def sqrt_mass(self) -> Tensor:
        return self.mass.sqrt()[:, None]

    @property
    def max_eigenvalue_bound(self) -> float:
        return 2.0 if self.normalization else self._statistic or 1.0

    @cached_property
    def norm_ratio(self) -> float:
        """√(volume / minimum degree) on the worst component, or a bound on it; 1 if unnormalized.

        A relative error in the 2-norm of the symmetric N's coordinates is at most this many times
        larger in the 1-norm of the walk's, or in the maximum norm of its transpose's.
        """
        if self.normalization is None:
            return 1.0
        ratio = self._statistic
        if ratio > 1e8:
            mass = self.mass.detach()
            ratio = float((self.operator.sum_components(mass) / mass).max())
        return math.sqrt(ratio)

    @cached_property
    def mixing_time_bound(self) -> float:
        """A time after which x is stationary: 1 / λ₂ is at most the volume times any resistance."""
        weight = self.operator.weight
        # A gradient also depends on the edges of weight 0.
        weight = (weight if is_autograd_active(weight) else weight[weight > 0]).detach()
        volume = self.mass.detach().sum() * self.operator.num_nodes
        return float(100 * volume / weight.min()) if len(weight) else 0.0

    @property
    def tracks_weights(self) -> bool:
        """Whether autograd needs the derivative of N."""
        return is_autograd_active(self.operator.weight)

    def scale_tolerance(self, rtol: float) -> float:
        """Return the tolerance of a polynomial that gives `rtol` in the caller's norm."""
        norm_ratio = self.norm_ratio if self.normalization == "random_walk" else 1
        return max(MIN_TOLERANCE, rtol / norm_ratio)

    @property
    def is_ill_scaled(self) -> bool:
        """Whether the degree ratio is so large that rounding would dominate a Chebyshev sum."""
        return self.normalization == "random_walk" and self.norm_ratio > 1e7

    def get_scales(self, transpose: bool = False) -> tuple[Tensor | float, Tensor | float]:
        """Return the (n, 1) diagonals (R, C) with N = R⁻¹ L C⁻¹, or those of Nᵀ."""
        if self.normalization != "random_walk":
            return (self.sqrt_mass, self.sqrt_mass) if self.normalization else (1.0, 1.0)
        mass = self.mass[:, None]
        return (1.0, mass) if self.transposed == transpose else (mass, 1.0)

    def create_affine_operator(self, scale: float, offset: float) -> SparseOperator:
        """Return scale N + offset I."""
        operator, pattern = self.operator, self.operator.pattern
        weight = operator.adjacency.values
        if is_autograd_active(operator.weight):
            weight = gather(operator.weight, pattern.edge)
        if self.normalization is None:
            shift = torch.full_like(operator.shift, offset)
            return SparseOperator(pattern, scale * weight, shift, True, is_laplacian=True)
        for node_scale, index in zip(self.get_scales(), list_entries(pattern), strict=True):
            if isinstance(node_scale, Tensor):
                weight = weight / gather(node_scale[:, 0], index)
        diagonal = self._degree / self.mass * scale + offset
        is_symmetric, edge_count = self.normalization == "symmetric", len(operator.weight)
        return SparseOperator(pattern, -scale * weight, diagonal, is_symmetric, False, edge_count)

    def apply_function(
        self, function: Callable[[Tensor], Tensor], rtol: float, x: Tensor, report: Report
    ) -> Tensor:
        """Return f(N) x as (p, n, k), for a `function` with (p, k or 1) values that are 1 at 0."""
        series = self.compute_series(function, self.max_eigenvalue_bound, rtol)
        return self.apply_series(series, x, report)

    def apply_series(self, series: Tensor, x: Tensor, report: Report) -> Tensor:
        """Return f(N) x, given Chebyshev coefficients on [0, `max_eigenvalue_bound`]."""
        matrix = self.create_affine_operator(2 / self.max_eigenvalue_bound, -1.0)
        return apply_polynomials(matrix, x, series, report)

    def apply_powers(self, step: float, coefficients: Tensor, x: Tensor, report: Report) -> Tensor:
        """Return Σ_j c_j (I - step N)ʲ x, whose terms do not cancel for non-negative `x`."""
        operator = self.create_affine_operator(-step, 1.0)
        return apply_polynomials(operator, x, coefficients, report, chebyshev=False)

    def create_resolvent(
        self, rate: Tensor, rtol: float, report: Report | None = None
    ) -> Resolvent:
        """Return x ↦ (I + N / rate)⁻¹ x, computed by solves that share one setup."""
        shifted = self.operator.with_values(self.operator.weight, rate * self.mass)
        tolerance = max(MIN_TOLERANCE, rtol / self.norm_ratio)
        callback = (lambda progress: report(progress.fraction)) if report else None

        def solve_shifted(x: Tensor, transpose: bool = False) -> Tensor:
            row_scale, column_scale = self.get_scales(transpose)
            return column_scale * shifted.solve_block(rate * row_scale * x, tolerance, callback).x

        return solve_shifted

    def project_to_null_space(self, x: Tensor) -> Tensor:
        """Return the projection of `x` on the null space of N, the limit of every diffusion."""
        sum_components, (row_scale, column_scale) = self.operator.sum_components, self.get_scales()
        return column_scale / sum_components(self.mass)[:, None] * sum_components(row_scale * x)

    def compute_series(
        self, function: Callable[[Tensor], Tensor], upper_bound: float, rtol: float
    ) -> Tensor:
        """Return Chebyshev coefficients on [0, upper_bound] for functions that are 1 at 0.

        The series is made exact at 0. That conserves mass, and at most doubles the error.
        """

        def evaluate_probe(points: Tensor, values: Tensor) -> Tensor | None:
            # Derivatives need more terms than values do: at t = 0, two are exact for the values.
            needs_probe = self.tracks_weights or is_autograd_active(values)
            return (points / -upper_bound).exp() if needs_probe else None

        series = compute_chebyshev_coefficients(
            function,
            (0.0, upper_bound),
            rtol=self.scale_tolerance(rtol),
            device=self.mass.device,
            probe=evaluate_probe,
        )[..., 1:]
        odd_sum, even_sum = (series[..., start::2].sum(-1, keepdim=True) for start in (0, 1))
        return torch.cat((odd_sum - even_sum + 1, series), -1)

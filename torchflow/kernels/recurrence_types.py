"""The arrays of the recurrence T_(j+1) = a_j A T_j + b_j T_(j-1), and of its adjoint."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from torchflow.kernels.sparse_types import Csr


class SquareMatrix(NamedTuple):
    """The float64 matrix A with (Ax)_i = diagonal_i x_i + Σ_j entries_ij x_j.

    With `is_laplacian`, the sum is Σ_j entries_ij (x_i - x_j), as in `Laplacian`.
    """

    entries: Csr
    diagonal: Tensor
    is_laplacian: bool = False
    sliced: Any = None  # a backend's copy of `entries`, from `optimize_layout`


@dataclass(frozen=True, eq=False)
class Recurrence:
    """The terms T_j(A) x of Chebyshev's recurrence, or else Aʲ x, and their weighted sums."""

    matrix: SquareMatrix
    chebyshev: bool
    coefficients: Tensor  # (degree + 1, p, k), or (degree + 1, p, 1) for equal columns
    terms: Tensor  # (slots, n, k) term j is in the slot j % slots
    sums: Tensor  # (p, n, k) in the adjoint recurrence, their gradient

    @property
    def degree(self) -> int:
        return len(self.coefficients) - 1

    def get_factors(self, j: int) -> tuple[float, float]:
        return get_recurrence_factors(j, self.chebyshev)


@dataclass(frozen=True, eq=False)
class Adjoint:
    """The gradients Y_j in the terms, which add to those in the matrix and the coefficients."""

    transposed: SquareMatrix  # Aᵀ
    terms: Tensor  # (2, n, k) Y_j is in the slot j % 2; both start as 0
    matrix_gradient: Tensor | None  # in the entries of Aᵀ, followed by its diagonal
    coefficient_gradient: Tensor | None  # (parts, degree + 1, p, k), to be summed over the parts


def get_recurrence_factors(j: int, chebyshev: bool) -> tuple[float, float]:
    """Return (a, b) such that term j + 1 is a A (term j) + b (term j - 1)."""
    return (2.0, -1.0) if chebyshev and j else (1.0, 0.0)

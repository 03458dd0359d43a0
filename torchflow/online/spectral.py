"""Regularizers on density matrices, as functions of their eigenvalues."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.online.domains import CappedSimplex, Domain, Simplex
from torchflow.online.regularizers import Regularizer, wrap_argmin


class DensityMatrices(Domain):
    """The symmetric X ⪰ 0 of trace 1, of shape (n, n) or (n, n, k).

    Only the symmetric part of a loss is used.

    Args:
        n: the number of rows.
        cap: an upper bound on the eigenvalues, at least 1/n; none by default.
    """

    def __init__(self, n: int, cap: float | None = None) -> None:
        self.spectrum = Simplex(n) if cap is None else CappedSimplex(n, cap)
        self.shape = 2 * self.spectrum.shape

    def best_response(self, loss: Tensor) -> Tensor:
        return _map_eigenvalues(self.spectrum.best_response, loss)

    def minimum(self, loss: Tensor) -> Tensor:
        return self.spectrum.minimum(_compute_eigenvalues(loss))

    def project(self, x: Tensor) -> Tensor:
        return _map_eigenvalues(self.spectrum.project, x)


class Spectral(Regularizer):
    """F(X) = f(eigenvalues of X) on `DensityMatrices`, for a symmetric f on a (capped) simplex.

    `Entropy` becomes Tr X log X, `PNorm` Tr X^p, `SquareRoot` -Tr X^(1/2) and `LogBarrier`
    -log det X. The p-norm becomes the Schatten p-norm. The range carries over for any f, and the
    strong convexity for every built-in f; for another, overwrite `strong_convexity` if it differs.
    A step costs one dense eigendecomposition.

    Args:
        base: the regularizer f, on a `Simplex` or `CappedSimplex`.
    """

    def __init__(self, base: Regularizer) -> None:
        if not isinstance(base, Regularizer) or not isinstance(
            base.domain, Simplex | CappedSimplex
        ):
            raise InputError(f"base must be a Regularizer on a (capped) simplex, got {base!r}")
        self.base = base
        self.domain = DensityMatrices(base.domain.shape[0], getattr(base.domain, "cap", None))
        self.norm, self.strong_convexity, self.range = base.norm, base.strong_convexity, base.range

    def __call__(self, x: Tensor) -> Tensor:
        return self.base(_compute_eigenvalues(x).clamp_min(0))

    @wrap_argmin
    def argmin(self, loss: Tensor, eta: float | Tensor = 1.0) -> Tensor:
        return _map_eigenvalues(lambda values: self.base.argmin(values, eta), loss)

    def factors(self, loss: Tensor, eta: float | Tensor = 1.0) -> tuple[Tensor, Tensor]:
        """Return the (n,) eigenvalues and (n, n) eigenvectors of `argmin` for `loss` and `eta`."""
        values, vectors = _compute_eigenpairs(loss)
        dtype = torch.result_type(loss, 1.0)
        return self.base.argmin(values, eta).to(dtype), vectors.to(dtype)

    def dual_norm(self, loss: Tensor) -> Tensor:
        return self.base.dual_norm(_compute_eigenvalues(loss))

    @property
    def diameter(self) -> float:
        return 2.0  # in the trace norm, which is the largest

    def reach(self, steps: int) -> float:
        return self.base.reach(steps)

    def __repr__(self) -> str:
        return f"Spectral({self.base})"


def _apply_eigensolver(solver: Callable[[Tensor], Any], matrix: Tensor) -> Any:
    """Apply `solver` to the symmetric part of `matrix`, with the batch axis first."""
    matrix = matrix.double().movedim((0, 1), (-2, -1))  # autocast and TF32 ignore float64
    try:
        return solver((matrix + matrix.mT) / 2)
    except torch.linalg.LinAlgError as error:
        raise InputError("the eigendecomposition failed; the matrix must be finite") from error


def _compute_eigenvalues(matrix: Tensor) -> Tensor:
    return (
        _apply_eigensolver(torch.linalg.eigvalsh, matrix)
        .movedim(-1, 0)
        .to(torch.result_type(matrix, 1.0))
    )


def _compute_eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = _apply_eigensolver(torch.linalg.eigh, matrix)
    return values.movedim(-1, 0), vectors.movedim((-2, -1), (0, 1))


def _map_eigenvalues(function: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    values, vectors = _compute_eigenpairs(matrix)
    result = torch.einsum("ij...,kj...->ik...", vectors * function(values), vectors)
    return result.to(torch.result_type(matrix, 1.0))

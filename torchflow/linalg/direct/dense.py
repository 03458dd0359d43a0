"""The explicit inverse of a small Laplacian, on any device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from torchflow.dispatch import Target
from torchflow.kernels.backend import Backend
from torchflow.kernels.sparse_types import BoundKernel, Csr

MAX_CONDITION = 1e10  # the pivots' subtractions amplify rounding errors by this factor


@dataclass(frozen=True, eq=False)
class DenseInverse:
    """S (I - S W S)⁻¹ S, for weights W and a diagonal scale S."""

    is_exact: ClassVar[bool] = False

    matrix: Tensor

    @classmethod
    def from_adjacency(
        cls, adjacency: Csr, compute_scale: Callable[[Tensor], Tensor], backend: Backend
    ) -> Self | None:
        """Return the inverse for S = `compute_scale(degree)`, or None if it is inaccurate."""
        size = adjacency.num_rows
        weights = adjacency.values.new_zeros(size * size, dtype=torch.float64)
        entries = torch.add(adjacency.indices, adjacency.rows, alpha=size)
        weights = weights.index_add_(0, entries, adjacency.values.double()).view(size, size)
        weights = weights.lerp(weights.T, 0.5)
        invert = invert_scaled_weights
        if backend.target is Target.TRITON:
            from torchflow.linalg._triton import dense_inverse

            invert = dense_inverse.invert_scaled_weights
        inverse, failed = invert(weights, compute_scale(weights.sum(1)), MAX_CONDITION)
        return None if any(failed.tolist()) else cls(inverse)

    def bind_solve(self, b: Tensor, out: Tensor, backend: Backend) -> BoundKernel:
        return backend.bind_dense_product(self.matrix, b, out)


def invert_scaled_weights(
    weights: Tensor, scale: Tensor, max_condition: float
) -> tuple[Tensor, Tensor]:
    """Return S (I - S W S)⁻¹ S, and a mask that is all False if it is accurate.

    That requires a definite I - S W S whose inverse has no entry above `max_condition`.
    `weights` is symmetric, and is overwritten.
    """
    scales = scale.outer(scale)
    factor, failed = torch.linalg.cholesky_ex(weights.mul_(scales).neg_().fill_diagonal_(1))
    # Unlike `cholesky_inverse`, this accepts a failed factor, so one transfer tests both.
    identity = torch.eye(len(scale), dtype=torch.float64, device=factor.device)
    half = torch.linalg.solve_triangular(factor, identity, upper=False)
    inverse = half.T @ half
    is_accurate = inverse.diagonal().add(failed, alpha=2 * max_condition) <= max_condition
    return inverse.mul_(scales), ~is_accurate

"""SciPy's sparse LU factorization, for matrices too small to justify JIT compilation."""

from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from torch import Tensor

from torchflow.kernels.backend import Backend
from torchflow.kernels.sparse_types import BoundKernel, Csr

MAX_CONDITION = 1e12  # bounds the row sums of the scaled inverse


def factorize_symmetric(matrix: sparse.csc_array) -> Any:
    """Return the factors of a positive definite `matrix`. Raise `RuntimeError` at a zero pivot."""
    # Graphs of this size have narrow supernodes, which wide panels would only pad.
    options = {"diag_pivot_thresh": 0, "panel_size": 1, "relax": 1}
    return splu(matrix, "MMD_AT_PLUS_A", options={"SymmetricMode": True}, **options)


class SuperLu:
    """S (I - S W S)⁻¹ S, for weights W and a diagonal `scale` S."""

    is_exact: ClassVar[bool] = False

    def __init__(self, adjacency: Csr, scale: Tensor) -> None:
        values = adjacency.values * scale[adjacency.rows] * scale[adjacency.indices]
        arrays = [each.numpy().copy() for each in (values, adjacency.indices, adjacency.indptr)]
        weights = sparse.csc_array(tuple(arrays), shape=(len(scale),) * 2)
        self._matrix = sparse.eye_array(len(scale), format="csc") - weights
        self._scale = scale.numpy()[:, None]

    @cached_property
    def _factor(self) -> Any:
        return factorize_symmetric(self._matrix)

    @classmethod
    def from_matrix(cls, adjacency: Csr, scale: Tensor) -> Self | None:
        """Return the factorization, or None if it is inaccurate."""
        solver = cls(adjacency, scale)
        try:
            row_sums = solver._factor.solve(np.ones(len(scale)))  # positive in exact arithmetic
        except RuntimeError:  # a pivot was rounded to zero
            return None
        return solver if row_sums.min() > 0 and row_sums.max() <= MAX_CONDITION else None

    def bind_solve(self, b: Tensor, out: Tensor, backend: Backend) -> BoundKernel:
        scale, rhs, result = self._scale, b.numpy(), out.numpy()
        return lambda: np.multiply(scale, self._factor.solve(scale * rhs), out=result)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_factor"}

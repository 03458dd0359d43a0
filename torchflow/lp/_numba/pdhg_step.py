"""The Numba kernel of `lp.pdhg_step`, for one column."""

from typing import Any

import numpy as np
from torch import Tensor

from torchflow.jit.openmp import ParallelKernel
from torchflow.kernels._numba.launch import as_arrays, bind_kernel, split_by_nonzeros
from torchflow.kernels.sparse_types import BoundKernel, Csr

SORT_WINDOW = 1024  # rows that are sorted by length, for branch prediction
MAX_SORTED_LENGTH = 32  # longer rows gain nothing from sorting


def bind_compiled_step(
    matrix: Csr, other: Tensor, iterate: tuple[Tensor, ...], anchor_weight: Tensor
) -> BoundKernel:
    indptr, indices, values = as_arrays(matrix)
    if "pdhg_layout" not in matrix.plans:
        lengths = np.diff(indptr).clip(max=MAX_SORTED_LENGTH)
        keys = np.arange(matrix.num_rows) // SORT_WINDOW * (MAX_SORTED_LENGTH + 1) + lengths
        matrix.plans["pdhg_layout"] = np.argsort(keys, kind="stable").astype(np.uint32)
    pattern = indptr, indices, matrix.plans["pdhg_layout"]
    # The product is memory-bound, and omitting unit values saves two thirds of the traffic.
    weights = None if (values == 1).all() else values
    vectors = tuple(block.view(-1) for block in (other, anchor_weight, *iterate))
    return bind_kernel(_update_rows, split_by_nonzeros(matrix), pattern, weights, vectors)


@ParallelKernel
def _update_rows(pattern: Any, weights: Any, vectors: Any, start: int, stop: int) -> None:
    indptr, indices, order = pattern
    other, anchor_weight, point, offset, step_size, anchor, projected, reflected = vectors
    for i in order[start:stop]:
        total = 0.0
        for entry in range(indptr[i], indptr[i + np.uint64(1)]):
            total += other[indices[entry]] * (1.0 if weights is None else weights[entry])
        x_projected = max(point[i] + step_size[i] * (total - offset[i]), 0.0)
        x_reflected = 2 * x_projected - point[i]
        x_next = x_reflected + anchor_weight[0] * (anchor[i] - x_reflected)
        projected[i], reflected[i], point[i] = x_projected, x_reflected, x_next

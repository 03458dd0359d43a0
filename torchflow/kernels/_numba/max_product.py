"""`kernels.max_product` in Numba."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.jit.openmp import ParallelKernel
from torchflow.kernels._numba.launch import bind_kernel, split_by_nonzeros
from torchflow.kernels.sparse_types import BoundKernel, Csr


def bind_max_product(
    matrix: Csr, x: Tensor, largest: Tensor, argmax: Tensor | None = None, *, weighted: bool
) -> BoundKernel:
    argmax = torch.zeros_like(largest[:0], dtype=torch.int64) if argmax is None else argmax
    arguments = matrix, x, weighted, largest, argmax
    return bind_kernel(_compute_row_maxima, split_by_nonzeros(matrix, x), *arguments)


@ParallelKernel
def _compute_row_maxima(
    matrix: Any, x: Any, weighted: bool, largest: Any, argmax: Any, start: int, stop: int
) -> None:
    indptr, indices, values = matrix
    for i in range(start, stop):
        entries = range(indptr[i], indptr[i + np.uint64(1)])
        for column in range(x.shape[1]):
            best = 0.0
            for entry in entries:
                best = max(best, x[indices[entry], column] * (values[entry] if weighted else 1))
            largest[i, column] = best
            if len(argmax):
                for entry in entries:
                    j = indices[entry]
                    if x[j, column] * (values[entry] if weighted else 1) == best:
                        argmax[i, column] = max(argmax[i, column], j)

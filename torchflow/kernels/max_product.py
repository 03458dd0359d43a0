"""The sparse product with max in place of the sum, for float64 blocks."""

import torch
from torch import Tensor

from torchflow.dispatch import Target, select_target
from torchflow.kernels.sparse_types import BoundKernel, Csr


def compute_max_product(matrix: Csr, x: Tensor, *, weighted: bool) -> Tensor:
    """Return max(0, max_j A_ij x_j) for each row and column. Unless `weighted`, A_ij is 1."""
    largest = x.new_empty(matrix.num_rows, x.shape[1])
    bind_max_product(matrix, x.contiguous(), largest, weighted=weighted)()
    return largest


def compute_argmax_product(matrix: Csr, x: Tensor, *, weighted: bool) -> tuple[Tensor, Tensor]:
    """Return `compute_max_product`, and the largest j that attains it, or 0 if there is none."""
    largest = x.new_empty(matrix.num_rows, x.shape[1])
    argmax = torch.zeros_like(largest, dtype=torch.int64)
    bind_max_product(matrix, x.contiguous(), largest, argmax, weighted=weighted)()
    return largest, argmax


def bind_max_product(
    matrix: Csr, x: Tensor, largest: Tensor, argmax: Tensor | None = None, *, weighted: bool
) -> BoundKernel:
    """Fill `largest`, and `argmax` if given, which must hold zeros before each call."""
    target = select_target(x.device, matrix.num_entries * x.shape[1])
    if target is Target.CPU_COMPILED:
        from torchflow.kernels._numba import max_product as numba_kernels

        return numba_kernels.bind_max_product(matrix, x, largest, argmax, weighted=weighted)
    if target is Target.TRITON:
        from torchflow.kernels._triton import max_product as triton_kernels

        return triton_kernels.bind_max_product(matrix, x, largest, argmax, weighted=weighted)
    rows = matrix.rows[:, None].expand(-1, x.shape[1])

    def run_kernel() -> None:
        terms = x.index_select(0, matrix.indices)
        if weighted:
            terms *= matrix.values[:, None]
        largest.zero_().scatter_reduce_(0, rows, terms, "amax")
        if argmax is not None:
            columns = matrix.indices[:, None].long() * (terms == largest[matrix.rows])
            argmax.scatter_reduce_(0, rows, columns, "amax")

    return run_kernel

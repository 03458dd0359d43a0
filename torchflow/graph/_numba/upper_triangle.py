"""Extracts the upper triangle of a large symmetric CSR matrix, in two passes over its rows."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchflow.jit import memory
from torchflow.jit.compilation import define_subroutine
from torchflow.jit.openmp import SparseKernel
from torchflow.kernels._numba.launch import as_arrays, bind_kernel, split_by_nonzeros
from torchflow.kernels.sparse_types import Csr

Array = Any
ONE = np.uint64(1)
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Triangle(NamedTuple):
    edges: Tensor
    weight: Tensor
    diagonal: np.ndarray  # of a Laplacian, in float64
    degree: np.ndarray


def extract_upper_triangle(matrix: Csr, *, laplacian: bool) -> Triangle | None:
    """Return the upper triangle, or None unless `matrix` is bitwise symmetric.

    `matrix` has no duplicates. A `laplacian` has its weights negated, and its diagonal excluded.
    """
    ranges = split_by_nonzeros(matrix)
    pattern, values = as_arrays((matrix.indptr, matrix.indices)), matrix.values.numpy()
    thread_totals, bits = np.zeros((len(ranges), 2), np.uint64), values.view(f"u{values.itemsize}")
    bind_kernel(_checksum_triangles, ranges, pattern, bits, laplacian, per_thread=[thread_totals])()
    size, imbalance = thread_totals.sum(0)
    if imbalance:
        return None
    edges = memory.allocate_array((2, int(size)), torch.int64)
    weight = memory.allocate_array((int(size),), matrix.values.dtype)
    sums = memory.allocate_array((2, matrix.num_rows * laplacian), torch.float64)
    first = thread_totals[:, :1].cumsum(0) - thread_totals[:, :1]
    outputs = *edges, weight.numpy(), *sums
    bind_kernel(_copy_upper, ranges, pattern, values, laplacian, outputs, per_thread=[first])()
    return Triangle(edges, weight, *sums.numpy())


@SparseKernel
def _checksum_triangles(
    pattern: Any, bits: Array, laplacian: bool, out: Array, start: int, stop: int
) -> None:
    """Count the edges, and subtract the triangles' checksums.

    Looking up each mirror entry would miss the cache. Unequal triangles pass with chance 2**-64.
    """
    indptr, indices = pattern
    edges, imbalance = 0, np.uint64(0)
    for row in range(start, stop):
        for entry in range(indptr[row], indptr[row + ONE]):
            column = np.uint64(indices[entry])
            pair = min(row, column) << np.uint64(32) | max(row, column)
            digest = _mix_hash(pair * HASH_MULTIPLIER ^ np.uint64(bits[entry]))
            imbalance += digest * np.uint64(np.int64(column > row) - np.int64(column < row))
            edges += column >= row + np.uint64(laplacian)
    out[0], out[1] = edges, imbalance


@define_subroutine
def _mix_hash(x: Any) -> Any:
    """Return the output function of the SplitMix64 generator."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


@SparseKernel
def _copy_upper(
    pattern: Any, values: Array, laplacian: bool, out: Any, first: Array, start: int, stop: int
) -> None:
    (indptr, indices), (u, v, weight, diagonal, degree), edge = pattern, out, first[0]
    for row in range(start, stop):
        diagonal_sum = off_diagonal_sum = 0.0
        for entry in range(indptr[row], indptr[row + ONE]):
            column, value = indices[entry], values[entry]
            diagonal_sum, off_diagonal_sum = (
                (diagonal_sum + value, off_diagonal_sum)
                if column == row
                else (diagonal_sum, off_diagonal_sum - value)
            )
            if column >= row + np.uint64(laplacian):
                u[edge], v[edge], weight[edge] = row, column, -value if laplacian else value
                edge += ONE
        if laplacian:
            diagonal[row], degree[row] = diagonal_sum, off_diagonal_sum

"""Passes tensors to the Numba kernels, and partitions their rows among threads."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.jit.openmp import ParallelKernel, get_thread_count
from torchflow.kernels.sparse_types import BoundKernel, Csr

Ranges = np.ndarray  # a row (start, stop) for each thread
UNSIGNED_DTYPES = {
    torch.int8: np.uint8,
    torch.int16: np.uint16,
    torch.int32: np.uint32,
    torch.int64: np.uint64,
}


def as_arrays(value: Any) -> Any:
    """Return `value` as NumPy views, with unsigned integers and a `Csr` as a tuple."""
    if isinstance(value, tuple):
        return tuple(map(as_arrays, value))
    if isinstance(value, Csr):
        return as_arrays((value.indptr, value.indices, value.values))
    if not isinstance(value, Tensor):
        return value
    if not value.is_contiguous():
        raise ValueError(f"a kernel argument must be contiguous, got strides {value.stride()}")
    array = (value.detach() if value.requires_grad else value).numpy()
    return array.view(UNSIGNED_DTYPES[value.dtype]) if value.dtype in UNSIGNED_DTYPES else array


def bind_kernel(
    kernel: ParallelKernel, ranges: Ranges, *arguments: Any, per_thread: Sequence[Any] = ()
) -> BoundKernel:
    """Bind `kernel(*arguments, start, stop)` to each range, with its row of `per_thread`."""
    return kernel.bind(ranges, as_arrays(arguments), as_arrays(tuple(per_thread)))


def get_simd_width(block: Tensor) -> tuple[int, ...]:
    """Return a tuple whose length, the column count, is a compile-time constant for Numba."""
    return (0,) * block.shape[1]


def bounds_to_ranges(bounds: Any) -> Ranges:
    return np.array(list(pairwise(bounds)), np.uint64)


def split_evenly(size: int, block: Tensor | None = None, max_threads: int = 2**31) -> Ranges:
    """Split `size` rows, as wide as `block`, into equal ranges, no more than `max_threads`."""
    thread_count = min(max_threads, _select_thread_count(size, size, 0, block))
    return bounds_to_ranges(size * thread // thread_count for thread in range(thread_count + 1))


def split_by_nonzeros(matrix: Csr, block: Tensor | None = None, group_size: int = 1) -> Ranges:
    """Split groups of `group_size` rows into ranges of equal cost. A row counts as 4 entries."""
    indptr, size = matrix.indptr.numpy(), matrix.num_rows

    def get_prefix_cost(group: int) -> int:
        row = min(group * group_size, size)
        return indptr.item(row) + 4 * row

    return split_by_cost(-(-size // group_size), get_prefix_cost, matrix, block)


def split_by_cost(
    size: int, get_prefix_cost: Callable[[int], int], matrix: Csr, block: Tensor | None = None
) -> Ranges:
    """Split `size` items of `matrix` into ranges of equal cost."""
    total = get_prefix_cost(size)
    thread_count = _select_thread_count(total, matrix.num_rows, matrix.num_entries, block)
    bounds = [
        bisect_left(range(size), total * i // thread_count, key=get_prefix_cost)
        for i in range(1, thread_count)
    ]
    return bounds_to_ranges([0, *bounds, size])


def _select_thread_count(
    operation_count: int, row_count: int, entry_count: int, block: Tensor | None
) -> int:
    width = 1 if block is None else block.shape[1]
    return get_thread_count(operation_count * (1 + width // 4), max(row_count * width, entry_count))

"""Sparse rows rearranged so that a product has no unpredictable branch (SELL-C-σ).

A loop over short rows of mixed lengths spends most of its time on mispredicted exits. So the rows
of each window are sorted by length, and stored in slices of `SLICE_ROWS` rows, entry by entry,
zero-padded. One column then runs a slice at a time in SIMD lanes. Long rows stay in CSR form.
A slice whose rows and whose steps' columns are consecutive, as on a grid, is a *run*: it reads
contiguous ranges of x from each step's `origins` on, with no gather.
See Kreutzer, Hager, Wellein, Fehske and Bishop, arXiv 1307.6209.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.jit import memory
from torchflow.jit.compilation import define_subroutine
from torchflow.jit.openmp import SparseKernel
from torchflow.jit.simd import (
    add_in_any_order,
    create_zero,
    gather_lanes,
    prefetch,
    scatter_lanes,
    view_rows,
)
from torchflow.jit.simd import view_columns as view
from torchflow.kernels._numba.launch import (
    Ranges,
    as_arrays,
    bind_kernel,
    get_simd_width,
    split_by_nonzeros,
)
from torchflow.kernels.sparse_types import BoundKernel, Csr

Array = Any
WINDOW_ROWS = 512  # rows; their products fit in the first-level cache
SLICE_ROWS = 8
SLICES_PER_WINDOW = WINDOW_ROWS // SLICE_ROWS
MAX_SLICE_DEPTH = 128  # entries
LANES = (0,) * SLICE_ROWS
SCATTERED = np.uint32(2**32 - 1)


class SellMatrix:
    """A CSR matrix with its weights in slices. The layout is cached in the matrix's `plans`."""

    def __init__(self, matrix: Csr) -> None:
        self._matrix, self._ranges = matrix, dict[tuple[int, int], Ranges]()
        ranges, cached = self._split_windows(), matrix.plans.get("sell_layout")
        layout = cached or _allocate_layout(matrix, ranges)
        weights = memory.allocate_array(layout[3].shape, matrix.values.dtype)
        self._arrays = as_arrays((matrix, (*layout, weights)))
        bind_kernel(fill_slices, ranges, *self._arrays, not cached)()
        matrix.plans["sell_layout"] = layout

    def bind(
        self, kernel: SparseKernel, block: Tensor, *arguments: Any, per_thread: Sequence[Any] = ()
    ) -> BoundKernel:
        """Bind `kernel(matrix, layout, *arguments, width, scratch, *own)` for `block`'s shape."""
        ranges = self._split_windows(block)
        scratch = block.new_empty(len(ranges), WINDOW_ROWS, block.shape[1])
        shared = *self._arrays, *as_arrays(arguments), get_simd_width(block)
        return kernel.bind(ranges, shared, as_arrays((scratch, *per_thread)))

    def get_thread_rows(self, block: Tensor) -> Ranges:
        """Return the rows that each thread multiplies, and therefore has in its cache."""
        return np.minimum(self._split_windows(block) * WINDOW_ROWS, len(block))

    def _split_windows(self, block: Tensor | None = None) -> Ranges:
        key = 1 if block is None else block.shape[1], torch.get_num_threads()
        if key not in self._ranges:
            self._ranges[key] = split_by_nonzeros(self._matrix, block, WINDOW_ROWS)
        return self._ranges[key]


def _allocate_layout(matrix: Csr, ranges: Ranges) -> tuple[Array, ...]:
    """Return the layout with its rows sorted. `fill_slices` sets its last three arrays."""

    def allocate_indices(*sizes: int) -> list[Array]:
        return [as_arrays(memory.allocate_array((size,), torch.int32)) for size in sizes]

    window_count = -(-matrix.num_rows // WINDOW_ROWS)
    order, slice_counts = allocate_indices(matrix.num_rows, window_count)
    offsets = np.zeros(window_count * SLICES_PER_WINDOW + 1, np.uint32)
    cursors = np.empty((len(ranges), 2 * MAX_SLICE_DEPTH), np.int64)  # padded against false sharing
    arguments = matrix.indptr, order, offsets[1:], slice_counts
    bind_kernel(sort_windows, ranges, *arguments, per_thread=[cursors])()
    step_count = int(offsets.cumsum(out=offsets)[-1])
    columns, runs, origins = allocate_indices(step_count * SLICE_ROWS, len(offsets) - 1, step_count)
    return order, slice_counts, offsets, columns, runs, origins


@SparseKernel
def sort_windows(
    indptr: Array,
    order: Array,
    depth: Array,
    slice_counts: Array,
    cursor: Array,
    start: int,
    stop: int,
) -> None:
    """Sort each window's rows by length, and set `depth` for its first `slice_counts` slices."""
    for window in range(np.int64(start), np.int64(stop)):
        first = window * WINDOW_ROWS
        last = min(first + WINDOW_ROWS, indptr.size - 1)
        for length in range(MAX_SLICE_DEPTH + 2):
            cursor[length] = 0
        for i in range(first, last):
            cursor[min(np.int64(indptr[i + 1] - indptr[i]), MAX_SLICE_DEPTH) + 1] += 1
        for length in range(MAX_SLICE_DEPTH):
            cursor[length + 1] += cursor[length]
        slice_counts[window] = cursor[MAX_SLICE_DEPTH] // SLICE_ROWS
        for i in range(first, last):
            length = min(np.int64(indptr[i + 1] - indptr[i]), MAX_SLICE_DEPTH)
            order[first + cursor[length]] = i
            cursor[length] += 1
        for index in range(SLICES_PER_WINDOW):
            longest = order[min(first + index * SLICE_ROWS + SLICE_ROWS, last) - 1]
            length = indptr[longest + 1] - indptr[longest]
            depth[first // SLICE_ROWS + index] = length if index < slice_counts[window] else 0


@SparseKernel
def fill_slices(matrix: Any, layout: Any, is_new_layout: bool, start: int, stop: int) -> None:
    """Copy the weights into the slices, and for a new layout also set its columns and runs."""
    indptr, indices, values = matrix
    order, _, offsets, columns, runs, origins, weights = layout
    for index in range(np.int64(start) * SLICES_PER_WINDOW, np.int64(stop) * SLICES_PER_WINDOW):
        first_step, depth = np.int64(offsets[index]), np.int64(offsets[index + 1] - offsets[index])
        for lane in range(SLICE_ROWS if depth else 0):
            i = order[index * SLICE_ROWS + lane]
            first, length = np.int64(indptr[i]), np.int64(indptr[i + 1] - indptr[i])
            for step in range(depth):  # the same count in every lane, so its end is predicted
                slot = np.uint64((first_step + step) * SLICE_ROWS + lane)
                entry = np.uint64((first + step) * (step < length))
                weights[slot] = values[entry] if step < length else 0
                if is_new_layout:
                    columns[slot] = indices[entry]
        if is_new_layout:
            is_run = depth > 0 and _is_consecutive(order, index)
            for step in range(first_step, first_step + depth if is_run else first_step):
                origins[step] = columns[step * SLICE_ROWS]
                is_run = is_run and _is_consecutive(columns, step)
            runs[index] = order[index * SLICE_ROWS] if is_run else SCATTERED


@define_subroutine
def _is_consecutive(indices: Array, group: int) -> bool:
    first, mismatch = np.uint64(group * SLICE_ROWS), np.uint64(0)
    for lane in range(np.uint64(SLICE_ROWS)):
        mismatch |= indices[first + lane] ^ (indices[first] + lane)
    return mismatch == 0


@define_subroutine
def _compute_term(weight: Any, x_i: Any, x_j: Any, subtract: bool) -> Any:
    return weight * (x_i - x_j if subtract else x_j)


@define_subroutine
def multiply_window(
    matrix: Any,
    layout: Any,
    x: Array,
    subtract: bool,
    width: Any,
    window: int,
    out: Array,
    next_blocks: Any,
) -> None:
    """Set out[i % WINDOW_ROWS] = Σ_j w_ij (x_i - x_j), or Σ_j w_ij x_j, for the rows of a window.

    Sorted rows defeat the hardware prefetcher, so for several columns this prefetches the rows of
    `x`, and this window's rows of the two `next_blocks`, which the caller reads next.
    """
    indptr, indices, values = matrix
    order, slice_counts, offsets, columns, runs, origins, weights = layout
    first = np.uint64(window * WINDOW_ROWS)
    xs, outs = view_rows(x, width), view_rows(out, width)
    next_a, next_b = view_rows(next_blocks[0], width), view_rows(next_blocks[1], width)
    first_slice = first // np.uint64(SLICE_ROWS)
    for index in range(first_slice, first_slice + slice_counts[window]):
        steps = range(np.uint64(offsets[index]), np.uint64(offsets[index + np.uint64(1)]))
        lanes = view_rows(weights, LANES)
        if len(width) == 1 and runs[index] != SCATTERED:
            contiguous_x = view(x, LANES, 0, 1)
            x_rows, totals = contiguous_x[runs[index]], create_zero(lanes)
            for step in steps:
                totals += _compute_term(lanes[step], x_rows, contiguous_x[origins[step]], subtract)
            view(out, LANES, 0, 1)[runs[index] - first] = totals
        elif len(width) == 1:
            x_rows = gather_lanes(x, order, index, LANES) if subtract else create_zero(lanes)
            totals = create_zero(lanes)
            for step in steps:
                totals += _compute_term(
                    lanes[step], x_rows, gather_lanes(x, columns, step, LANES), subtract
                )
            scatter_lanes(out, order, index, first, totals)
        else:
            for lane in range(np.uint64(SLICE_ROWS)):
                i = order[index * np.uint64(SLICE_ROWS) + lane]
                x_i, total = xs[i] if subtract else create_zero(xs), create_zero(xs)
                prefetch(next_a, index * np.uint64(SLICE_ROWS) + lane)
                prefetch(next_b, index * np.uint64(SLICE_ROWS) + lane)
                for step in steps:
                    slot = step * np.uint64(SLICE_ROWS) + lane
                    prefetch(xs, columns[min(slot + np.uint64(256), np.uint64(columns.size - 1))])
                    total += _compute_term(weights[slot], x_i, xs[columns[slot]], subtract)
                outs[i - first] = total
    sliced_rows = slice_counts[window] * np.uint64(SLICE_ROWS)
    for i in order[first + sliced_rows : first + np.uint64(WINDOW_ROWS)]:
        x_i, total = xs[i] if subtract else create_zero(xs), create_zero(xs)
        for entry in range(indptr[i], indptr[i + np.uint64(1)]):
            total = add_in_any_order(
                total, _compute_term(values[entry], x_i, xs[indices[entry]], subtract)
            )
        outs[i - first] = total

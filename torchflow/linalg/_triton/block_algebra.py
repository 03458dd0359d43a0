# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The Triton versions of `linalg.block_algebra`. Each output element has one writer."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchflow.kernels import BoundKernel, chain_kernels
from torchflow.kernels._triton import launch
from torchflow.kernels._triton.graph_kernels import compile_kernel
from torchflow.linalg._triton.jacobi import compute_row_squares, orthogonalize_rows, rank_entry
from torchflow.linalg._triton.small_matrices import bind_per_matrix

MIN_CHUNK_ROWS, MAX_CHUNKS = 128, 1024  # of the partial sums of a Gram matrix
GRAM_TILE, UNROLLED_ROWS = 32, tl.constexpr(4)
COMBINATION_ROWS, COMBINATION_COLUMNS = 64, 16
# Of the trace. It keeps a semidefinite matrix's factorization from breaking down.
RELATIVE_SHIFT = tl.constexpr(2.0**-44)


def bind_gram(left: Tensor, right: Tensor, out: Tensor, mass: Tensor | None = None) -> BoundKernel:
    count, row_count, _ = left.shape
    chunk_count = min(MAX_CHUNKS, triton.cdiv(row_count, MIN_CHUNK_ROWS))
    sums = out if chunk_count == 1 else out.new_empty(chunk_count, *out.shape)
    grid = chunk_count * count, *(triton.cdiv(size, GRAM_TILE) for size in out.shape[1:])
    sizes = count, row_count, triton.cdiv(row_count, chunk_count), *out.shape[1:]
    arguments = *_describe_view(left), *_describe_view(right), mass, sums, *sizes
    kernel = launch.bind_kernel(sum_outer_products, grid, *arguments, TILE=GRAM_TILE)
    return kernel if sums is out else chain_kernels([kernel, lambda: torch.sum(sums, 0, out=out)])


def bind_combination(
    block: Tensor,
    coefficients: Tensor,
    out: Tensor,
    minuend: Tensor | None = None,
    mass: Tensor | None = None,
) -> BoundKernel:
    count, row_count, column_count = out.shape
    tile = {"ROWS": COMBINATION_ROWS, "COLUMNS": COMBINATION_COLUMNS}
    grid = count * triton.cdiv(row_count, tile["ROWS"]), triton.cdiv(column_count, tile["COLUMNS"])
    arguments = (
        *_describe_view(block),
        *_describe_view(coefficients),
        *_describe_view(out),
        minuend,
        mass,
    )
    sizes = count, row_count, block.shape[2], column_count
    return launch.bind_kernel(combine_columns, grid, *arguments, *sizes, **tile)


def bind_inverse_factor(gram: Tensor, out: Tensor, min_pivot: float) -> BoundKernel:
    return bind_per_matrix(invert_factor, gram, torch.empty_like(gram), out, MIN_PIVOT=min_pivot)


def bind_lowest_eigenvectors(matrix: Tensor, out: Tensor) -> BoundKernel:
    factor = torch.empty_like(matrix)
    return bind_per_matrix(find_lowest_eigenvectors, matrix, factor, out, out.shape[1])


def _describe_view(view: Tensor) -> tuple[Any, ...]:
    """Return the first element and the three strides of `view`."""
    return view.as_strided((1,), (1,)), *view.stride()


@compile_kernel
def sum_outer_products(
    left, left_stride, left_row_stride, left_column_stride,
    right, right_stride, right_row_stride, right_column_stride,
    mass, sums, count, row_count, chunk_rows, left_width, right_width, TILE: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    problem, first = program % count, program // count * chunk_rows
    i = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    j = tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :]
    left += problem * left_stride + i * left_column_stride
    right += problem * right_stride + j * right_column_stride
    total, stop = tl.zeros((TILE, TILE), tl.float64), tl.minimum(first + chunk_rows, row_count)
    while first < stop:
        for offset in tl.static_range(UNROLLED_ROWS):  # so that several loads are in flight
            row = first + offset
            x = tl.load(left + row * left_row_stride, i < tl.where(row < stop, left_width, 0), 0)
            y = tl.load(right + row * right_row_stride, j < tl.where(row < stop, right_width, 0), 0)
            if mass is not None:
                y *= tl.load(mass + problem * row_count + row, row < stop, 0)
            total += x * y
        first += UNROLLED_ROWS
    offsets = (program * left_width + i) * right_width + j
    tl.store(sums + offsets, total, (i < left_width) & (j < right_width))


@compile_kernel
def combine_columns(
    block, block_stride, block_row_stride, block_column_stride,
    weights, weights_stride, weights_row_stride, weights_column_stride,
    out, out_stride, out_row_stride, out_column_stride,
    minuend, mass, count, row_count, inner_size, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`minuend` and `mass` are contiguous."""
    program = tl.program_id(0).to(tl.int64)
    problem, row = program % count, program // count * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    block += problem * block_stride + row * block_row_stride
    weights += problem * weights_stride + column * weights_column_stride
    total, index = tl.zeros((ROWS, COLUMNS), tl.float64), 0
    while index < inner_size:
        x = tl.load(block + index * block_column_stride, row < row_count, 0)
        total += x * tl.load(weights + index * weights_row_stride, column < width, 0)
        index += 1
    inside = (row < row_count) & (column < width)
    if mass is not None:
        total *= tl.load(mass + problem * row_count + row, row < row_count, 0)
    if minuend is not None:
        total = tl.load(minuend + (problem * row_count + row) * width + column, inside, 0) - total
    offsets = problem * out_stride + row * out_row_stride + column * out_column_stride
    tl.store(out + offsets, total, inside)


@triton.jit
def _compute_factor(
    matrix, shift, factor, inverse, width, min_pivot, ROWS: tl.constexpr, SIZE: tl.constexpr
):
    """Write the upper Cholesky factor of `matrix` + diag(`shift`), and any `inverse` of the lower.

    The rows of the pivots that are at most `min_pivot` times their diagonal entry are zero.
    """
    column, first = tl.arange(0, SIZE), 0
    while first < width:
        row = first + tl.arange(0, ROWS)[:, None]
        offsets, inside = row * width + column, (row < width) & (column < width)
        entries = tl.load(matrix + offsets, inside, 0) + tl.where(row == column, shift, 0)
        tl.store(factor + offsets, entries, inside)
        if inverse is not None:
            tl.store(inverse + offsets, tl.where(row == column, 1, 0).to(tl.float64), inside)
        first += ROWS
    index = 0
    while index < width:
        tl.debug_barrier()
        start, pivot = index * width, tl.load(factor + index * (width + 1))
        is_kept = pivot > tl.load(matrix + index * (width + 1)) * min_pivot
        scale = tl.where(is_kept, 1 / tl.sqrt(pivot), 0)
        pivot_row = scale * tl.load(factor + start + column, column < width, 0)
        if inverse is not None:
            inverse_row = scale * tl.load(inverse + start + column, column < width, 0)
        first = index + 1
        while first < width:
            row = first + tl.arange(0, ROWS)[:, None]
            offsets, inside = row * width + column, (row < width) & (column < width)
            multiplier = scale * tl.load(factor + start + row, row < width, 0)
            entries = tl.load(factor + offsets, inside, 0) - multiplier * pivot_row
            tl.store(factor + offsets, tl.where(column > index, entries, 0), inside)
            if inverse is not None:
                entries = tl.load(inverse + offsets, inside, 0) - multiplier * inverse_row
                tl.store(inverse + offsets, entries, inside)
            first += ROWS
        tl.debug_barrier()
        tl.store(factor + start + column, pivot_row, column < width)
        if inverse is not None:
            tl.store(inverse + start + column, inverse_row, column < width)
        index += 1
    tl.debug_barrier()


@compile_kernel
def invert_factor(
    grams, factors, inverses, width, MIN_PIVOT: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr
):
    start = tl.program_id(0).to(tl.int64) * width * width
    shift, min_pivot = tl.zeros((SIZE,), tl.float64), tl.full((), MIN_PIVOT, tl.float64)
    _compute_factor(
        grams + start, shift, factors + start, inverses + start, width, min_pivot, ROWS, SIZE
    )


@compile_kernel
def find_lowest_eigenvectors(
    matrices, factors, vectors, num_vectors, width, ROWS: tl.constexpr, SIZE: tl.constexpr
):
    problem, column = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    matrix, factor = matrices + problem * width * width, factors + problem * width * width
    diagonal = tl.load(matrix + column * (width + 1), column < width, 0)
    trace = tl.sum(diagonal, 0)
    trace = tl.where(trace > 0, trace, 1)
    shift = tl.where(diagonal == 0, 2 * trace, trace * RELATIVE_SHIFT)
    _compute_factor(matrix, shift, factor, None, width, 0, ROWS, SIZE)
    orthogonalize_rows(factor, width, width, ROWS, SIZE)
    squares, index = compute_row_squares(factor, width, width, SIZE), 0
    while index < width:
        square, rank = rank_entry(squares, column, index)
        if rank < num_vectors:
            vector = tl.load(factor + index * width + column, column < width, 0)
            vector *= tl.where(square > 0, 1 / tl.sqrt(square), 0)
            tl.store(
                vectors + (problem * num_vectors + rank) * width + column, vector, column < width
            )
        index += 1

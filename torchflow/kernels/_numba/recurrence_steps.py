"""`kernels.recurrence_steps` in Numba. A step is one pass over the rows."""

from collections.abc import Callable
from functools import cache
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor

from torchflow.jit.compilation import compile_inline
from torchflow.jit.openmp import ParallelKernel
from torchflow.jit.simd import create_zero, prefetch, sum_lanes, view_columns, view_rows
from torchflow.kernels._numba.backend import WIDTHS
from torchflow.kernels._numba.launch import as_arrays, bind_kernel, split_by_nonzeros
from torchflow.kernels._numba.sell_matrix import WINDOW_ROWS, SellMatrix, multiply_window
from torchflow.kernels.recurrence_types import Adjoint, Recurrence, SquareMatrix
from torchflow.kernels.sparse_types import BoundKernel, Csr

ONE = np.uint64(1)
PREFETCH_DISTANCE = np.uint64(24)  # in matrix entries
DOT_LANES = (0,) * 8
CACHE_LINE_ELEMENTS = 8  # of padding between the sums of two threads


def get_panel_width(column_count: int) -> int:
    return next((width for width in WIDTHS if width >= column_count), WIDTHS[-1])


def count_partial_sums(row_count: int, shape: tuple[int, ...]) -> int:
    return 1


def attach_slices(matrix: SquareMatrix) -> SquareMatrix:
    return matrix._replace(sliced=SellMatrix(matrix.entries))


def bind_product(matrix: SquareMatrix, x: Tensor, out: Tensor) -> BoundKernel:
    width = max(width for width in WIDTHS if width <= x.shape[1])
    return _bind_update(matrix, x, out, 1.0, 0.0, width)


def _bind_update(
    matrix: SquareMatrix, x: Any, out: Any, a: float, b: float, width: int
) -> BoundKernel:
    """out = a A x + b out."""
    scalars = np.array([a, b, 0.0]), np.empty((0, 2, width))
    return _create_step_binder(matrix, x, *scalars)(as_arrays((x, out, out[None])))


def _create_step_binder(
    matrix: SquareMatrix, like: Any, scalars: Any, weights: Any
) -> Callable[[Any], BoundKernel]:
    """Return the function that binds `_advance_term`, or its sliced version, to its `blocks`."""
    arrays, width = _get_arrays(matrix), (0,) * weights.shape[2]
    if matrix.sliced:
        shared = arrays[3], matrix.is_laplacian, scalars, weights
        return lambda blocks: matrix.sliced.bind(_advance_sliced_term, like, *shared, blocks)
    ranges = split_by_nonzeros(matrix.entries, like)
    return lambda blocks: _advance_term.bind(ranges, (arrays, blocks, scalars, weights, width), ())


def bind_sampled_product(matrix: SquareMatrix, y: Tensor, x: Tensor, out: Tensor) -> BoundKernel:
    ranges = split_by_nonzeros(matrix.entries, x)
    return bind_kernel(_accumulate_sampled_product, ranges, _get_arrays(matrix), y, x, out)


def bind_recurrence(recurrence: Recurrence) -> BoundKernel:
    """Odd steps add two terms to the sums, which halves the traffic to them."""
    terms, sums, indices = recurrence.terms, recurrence.sums, count()
    scalars, weights = np.empty(3), np.empty((len(sums), 2, terms.shape[2]))
    bind_blocks = _create_step_binder(recurrence.matrix, terms[0], scalars, weights)
    pairs, step_weights = as_arrays(recurrence.coefficients), weights.swapaxes(0, 1)
    is_used = pairs.any((1, 2)).tolist()
    slots, sum_arrays = as_arrays(terms), as_arrays(sums)

    @cache
    def bind_step(slot: int) -> BoundKernel:
        return bind_blocks((slots[slot], slots[(slot + 1) % len(slots)], sum_arrays))

    def run_step() -> None:
        j = next(indices)
        is_summed = (j % 2 or j + 1 == len(pairs) - 1) and (is_used[j] or is_used[j + 1])
        scalars[:] = *recurrence.get_factors(j), is_summed
        if is_summed:
            step_weights[:] = pairs[j : j + 2]
            if not j % 2:
                step_weights[0] = 0
        bind_step(j % len(slots))()

    return run_step


def bind_adjoint_recurrence(recurrence: Recurrence, adjoint: Adjoint) -> BoundKernel:
    degree, (sum_count, _, width) = recurrence.degree, recurrence.sums.shape
    matrix, transposed = _get_arrays(recurrence.matrix), _get_arrays(adjoint.transposed)
    is_fused = recurrence.matrix.entries.indices is adjoint.transposed.entries.indices
    ranges = split_by_nonzeros(adjoint.transposed.entries, recurrence.terms[0])
    terms, adjoints, gradient, coefficients, coefficient_gradient = as_arrays(
        (
            *(recurrence.terms, adjoint.terms, recurrence.sums),
            *(recurrence.coefficients, adjoint.coefficient_gradient),
        )
    )
    matrix_gradient = as_arrays(adjoint.matrix_gradient)
    forward_values = matrix[2] if recurrence.chebyshev and is_fused else None
    weights, indices = np.empty((sum_count, width)), count(degree, -1)
    dots = np.zeros((len(ranges), sum_count + CACHE_LINE_ELEMENTS, width))
    factors, flags, needs_dots = np.empty(2), np.empty(4, bool), coefficient_gradient is not None
    is_summed = (coefficients.any((1, 2)) | needs_dots).tolist()

    @cache
    def bind_step(slot: int, parity: int) -> BoundKernel:
        blocks = terms[slot], terms[1 - parity], adjoints[1 - parity], adjoints[parity]
        shared = blocks, gradient, matrix_gradient, weights, factors, flags, (0,) * width
        return _advance_adjoint.bind(ranges, (transposed, forward_values, *shared), (dots,))

    def run_step() -> None:
        j = next(indices)
        is_reversed = recurrence.chebyshev and 0 < j < degree
        weights[:] = coefficients[j]
        factors[:] = recurrence.get_factors(j)[0], recurrence.get_factors(j + 1)[1]
        flags[:] = j < degree, is_reversed, needs_dots, is_summed[j]
        bind_step(j % len(terms), j % 2)()
        if is_reversed and not is_fused:
            _bind_update(recurrence.matrix, terms[j % 2], terms[1 - j % 2], 2.0, -1.0, width)()
        if needs_dots:
            dots[:, :sum_count].sum(0, out=coefficient_gradient[0, j])
            dots.fill(0)

    return run_step


def _get_arrays(matrix: SquareMatrix) -> tuple[Any, ...]:
    """Return the arrays of `matrix`, and the factor 1 for a Laplacian or else 0."""
    entries: Csr = matrix.entries
    arrays = as_arrays((entries, matrix.diagonal.contiguous()))
    return *arrays[0], arrays[1], float(matrix.is_laplacian)


@compile_inline
def _multiply_row(matrix: Any, x: Any, i: Any, width: Any) -> Any:
    """Return row i of A x."""
    indptr, indices, values, diagonal, is_laplacian = matrix
    last = np.uint64(len(indices) - 1)
    center, total = is_laplacian * x[i], create_zero(x)
    for entry in range(indptr[i], indptr[i + ONE]):
        if len(width) >= 8:
            prefetch(x, indices[min(entry + PREFETCH_DISTANCE, last)])
        total += values[entry] * (x[indices[entry]] - center)
    return diagonal[i] * x[i] + (1 - 2 * is_laplacian) * total


@ParallelKernel
def _advance_term(
    matrix: Any, blocks: Any, scalars: Any, weights: Any, width: Any, start: int, stop: int
) -> None:
    """For `scalars` (a, b, is_summed), set out = a Ax + b out and sums[p] += weights[p] · (x, out).

    The last panel may overlap the one before it, if b and is_summed are 0.
    """
    (row_count, column_count), a, b = blocks[0].shape, scalars[0], scalars[1]
    sum_count, weight_rows = len(weights) if scalars[2] else 0, view_rows(weights, width)
    for panel in range(0, column_count, len(width)):
        first = min(panel, column_count - len(width))
        x = view_columns(blocks[0], width, first, column_count)
        out = view_columns(blocks[1], width, first, column_count)
        sums = view_columns(blocks[2], width, first, column_count)
        for i in range(start, stop):
            term = a * _multiply_row(matrix, x, i, width)
            if b:
                term += b * out[i]
            out[i] = term
            for p in range(sum_count):
                increment = weight_rows[2 * p] * x[i] + weight_rows[2 * p + 1] * term
                sums[p * row_count + np.int64(i)] += increment


@ParallelKernel
def _advance_sliced_term(
    matrix: Any,
    layout: Any,
    diagonal: Any,
    is_laplacian: bool,
    scalars: Any,
    weights: Any,
    blocks: Any,
    width: Any,
    scratch: Any,
    start: int,
    stop: int,
) -> None:
    """`_advance_term` for one column, on windows of a `SellMatrix`."""
    x, out, sums = blocks
    a, b = scalars[0], scalars[1]
    for window in range(np.int64(start), np.int64(stop)):
        multiply_window(matrix, layout, x, is_laplacian, width, window, scratch, (x, out))
        rows = slice(window * WINDOW_ROWS, (window + 1) * WINDOW_ROWS)
        sources, terms, centers = x[rows], out[rows], diagonal[rows]
        for i in range(len(terms)):
            term = a * (scratch[i, 0] + centers[i] * sources[i, 0])
            terms[i, 0] = term + b * terms[i, 0] if b else term
        for p in range(len(weights) if scalars[2] else 0):
            totals, first, second = sums[p][rows], weights[p, 0, 0], weights[p, 1, 0]
            for i in range(len(terms)):
                totals[i, 0] += first * sources[i, 0] + second * terms[i, 0]


@ParallelKernel
def _advance_adjoint(
    transposed: Any,
    forward_values: Any,
    blocks: Any,
    gradient: Any,
    matrix_gradient: Any,
    weights: Any,
    factors: Any,
    flags: Any,
    width: Any,
    dots: Any,
    start: int,
    stop: int,
) -> None:
    """One step of `bind_adjoint_recurrence`, in one pass over the rows.

    To reverse a term, A must have the pattern of Aᵀ, with `forward_values`. That and
    `matrix_gradient` may be None, which removes their code. A Laplacian's differences are
    expanded, which halves the registers that the loop needs.
    """
    indptr, indices, values, diagonal, is_laplacian = transposed
    term, other_term = view_rows(blocks[0], width), view_rows(blocks[1], width)
    source, out = view_rows(blocks[2], width), view_rows(blocks[3], width)
    gradient_rows, weight_rows = view_rows(gradient, width), view_rows(weights, width)
    dot_rows, row_count, entry_count = view_rows(dots, width), len(diagonal), len(indices)
    a, b = factors[0], factors[1]
    has_source, is_reversed, needs_dots, is_summed = flags[0], flags[1], flags[2], flags[3]
    sign, last = 1 - 2 * is_laplacian, np.uint64(entry_count - 1)
    sum_count = len(weights) if is_summed else 0
    for i in range(start, stop):
        result, product, row_sum = create_zero(out), create_zero(out), 0.0
        if has_source:
            own = a * sum_lanes(term[i] * source[i])
            offset, factor = is_laplacian * own, a * sign
            for entry in range(indptr[i], indptr[i + ONE]):
                if len(width) >= 8:
                    ahead = indices[min(entry + PREFETCH_DISTANCE, last)]
                    prefetch(source, ahead)
                    if forward_values is not None:
                        prefetch(term, ahead)
                j, value = indices[entry], values[entry]
                operand = source[j]
                result += value * operand
                row_sum += value
                if forward_values is not None:
                    product += forward_values[entry] * term[j]
                if matrix_gradient is not None:
                    matrix_gradient[entry] += offset + factor * sum_lanes(term[i] * operand)
            if matrix_gradient is not None:
                matrix_gradient[np.uint64(entry_count) + i] += own
            center = diagonal[i] + is_laplacian * row_sum
            result = a * center * source[i] + factor * result + b * out[i]
            if forward_values is not None and is_reversed:
                other_term[i] = 2 * center * term[i] + 2 * sign * product - other_term[i]
        for p in range(sum_count):
            row = gradient_rows[p * row_count + np.int64(i)]
            result += weight_rows[p] * row
            if needs_dots:
                dot_rows[p] += row * term[i]
        out[i] = result


@ParallelKernel
def _accumulate_sampled_product(
    matrix: Any, y: Any, x: Any, out: Any, start: int, stop: int
) -> None:
    indptr, indices, _, _, is_laplacian = matrix
    for i in range(start, stop):
        own = _compute_dot(y, x, i, i)
        out[np.uint64(len(indices)) + i] += own
        for entry in range(indptr[i], indptr[i + ONE]):
            product = _compute_dot(y, x, i, indices[entry])
            out[entry] += own - product if is_laplacian else product


@compile_inline
def _compute_dot(y: Any, x: Any, i: Any, j: Any) -> float:
    """Return y[i] · x[j]."""
    column_count, total = x.shape[1], 0.0
    tail = column_count - column_count % len(DOT_LANES)
    if tail:
        lanes = create_zero(view_rows(x, DOT_LANES))
        for first in range(0, tail, len(DOT_LANES)):
            row = view_columns(y, DOT_LANES, first, column_count)[i]
            lanes += row * view_columns(x, DOT_LANES, first, column_count)[j]
        total = sum_lanes(lanes)
    for column in range(np.uint64(tail), np.uint64(column_count)):
        total += y[i, column] * x[j, column]
    return total

"""`kernels.recurrence_steps` in Triton. The launches of a recurrence repeat with period 2."""

import math
from itertools import cycle
from typing import Any

import torch
import triton
from torch import Tensor

from torchflow.kernels._triton import launch, products, recurrence_kernels
from torchflow.kernels._triton.backend import TILE, _get_tile_shape
from torchflow.kernels._triton.setup import get_chunks
from torchflow.kernels.recurrence_types import Adjoint, Recurrence, SquareMatrix
from torchflow.kernels.sparse_types import BoundKernel, chain_kernels

REDUCTION_TILE = 4 * TILE
MAX_PARTS = 512
MAX_PARTIAL_SUMS = 2**23  # elements in all the parts


def get_panel_width(column_count: int) -> int:
    return column_count


def count_partial_sums(row_count: int, shape: tuple[int, ...]) -> int:
    tile_count = triton.cdiv(row_count, _get_tile_shape(shape[-1], REDUCTION_TILE)[0])
    return max(1, min(tile_count, MAX_PARTS, MAX_PARTIAL_SUMS // math.prod(shape)))


def bind_product(matrix: SquareMatrix, x: Tensor, out: Tensor) -> BoundKernel:
    product = _Product(matrix, x.shape[1])
    chunks = product.bind_chunks(products.sum_chunks, x, DIFFERENCES=matrix.is_laplacian)
    return chain_kernels([chunks, product.bind_rows(recurrence_kernels.multiply_block, x, out)])


def bind_sampled_product(matrix: SquareMatrix, y: Tensor, x: Tensor, out: Tensor) -> BoundKernel:
    return _bind_sampled_product(matrix, y[None], x[None], out, None, chebyshev=False)


def bind_recurrence(recurrence: Recurrence) -> BoundKernel:
    terms, coefficients = recurrence.terms, recurrence.coefficients
    product = _Product(recurrence.matrix, terms.shape[2])

    def bind_step(step: Tensor, next_step: Tensor) -> BoundKernel:
        arguments = terms, recurrence.sums, coefficients, step, next_step, len(terms)
        advance = product.bind_rows(
            recurrence_kernels.advance_term,
            *(*arguments, *coefficients.shape[1:]),
            CHEBYSHEV=recurrence.chebyshev,
        )
        return chain_kernels([product.bind_term_chunks(terms, step, 0), advance])

    return _alternate_steps(bind_step, 0, terms)


def bind_adjoint_recurrence(recurrence: Recurrence, adjoint: Adjoint) -> BoundKernel:
    terms, gradient, coefficients = recurrence.terms, recurrence.sums, recurrence.coefficients
    (slot_count, size, k), chebyshev = terms.shape, recurrence.chebyshev
    product, transposed = _Product(recurrence.matrix, k), _Product(adjoint.transposed, k)

    def bind_step(step: Tensor, next_step: Tensor) -> BoundKernel:
        arguments = adjoint.terms, gradient, coefficients, step, next_step, *coefficients.shape[1:]
        launches = [
            transposed.bind_term_chunks(adjoint.terms, step, 1),
            transposed.bind_rows(
                recurrence_kernels.advance_adjoint, *arguments, CHEBYSHEV=chebyshev
            ),
        ]
        if adjoint.matrix_gradient is not None:
            blocks = terms, adjoint.terms, adjoint.matrix_gradient
            launches.append(_bind_sampled_product(adjoint.transposed, *blocks, step, chebyshev))
        if (parts := adjoint.coefficient_gradient) is not None:
            sizes = slot_count, recurrence.degree, len(gradient), size, k
            kernel = recurrence_kernels.sum_coefficient_gradients
            launches.append(
                _bind_tiled(
                    kernel, len(parts), REDUCTION_TILE, terms, gradient, parts, step, *sizes
                )
            )
        if chebyshev:
            launches += [
                product.bind_term_chunks(terms, step, 0),
                product.bind_rows(recurrence_kernels.reverse_term, terms, step, recurrence.degree),
            ]
        return chain_kernels(launches)

    return _alternate_steps(bind_step, recurrence.degree, terms)


class _Product:
    """Binds the kernels that multiply blocks of `column_count` columns by `matrix`."""

    def __init__(self, matrix: SquareMatrix, column_count: int) -> None:
        self._matrix, self._column_count = matrix, column_count
        self._chunks, self._diagonal = get_chunks(matrix.entries), matrix.diagonal.contiguous()
        chunk_count = 1 if self._chunks is None else len(self._chunks.bounds)
        self._chunk_sums = self._diagonal.new_empty(chunk_count, column_count)

    def bind_chunks(self, kernel: Any, *arguments: Any, **constants: Any) -> BoundKernel:
        """Bind the kernel that sums the chunks of long rows for the next `bind_rows`."""
        if self._chunks is None:
            return chain_kernels([])
        entries, bounds = self._matrix.entries, self._chunks.bounds
        operands = entries.indices, entries.values, bounds, self._chunk_sums, *arguments
        return _bind_tiled(kernel, len(bounds), TILE, *operands, self._column_count, **constants)

    def bind_term_chunks(self, terms: Tensor, step: Tensor, lag: int) -> BoundKernel:
        arguments = terms, step, len(terms), lag, terms.shape[1]
        kernel = recurrence_kernels.sum_term_chunks
        return self.bind_chunks(kernel, *arguments, LAPLACIAN=self._matrix.is_laplacian)

    def bind_rows(self, kernel: Any, *arguments: Any, **constants: Any) -> BoundKernel:
        entries, k = self._matrix.entries, self._column_count
        chunk_indptr = entries.indptr if self._chunks is None else self._chunks.indptr
        operands = entries.indptr, entries.indices, entries.values, chunk_indptr, self._chunk_sums
        programs = triton.cdiv(entries.num_rows, _get_tile_shape(k)[0])
        return _bind_tiled(
            kernel,
            programs,
            TILE,
            *(*operands, self._diagonal, *arguments, entries.num_rows, k),
            **constants,
            LAPLACIAN=self._matrix.is_laplacian,
            HAS_LONG_ROWS=self._chunks is not None,
        )


def _alternate_steps(bind_step: Any, first_index: int, like: Tensor) -> BoundKernel:
    """Return the step that reads its index from one counter, and writes the next to the other."""
    even, odd = like.new_full((2, 1), first_index, dtype=torch.int64)
    steps = cycle([bind_step(even, odd), bind_step(odd, even)])
    return lambda: next(steps)()


def _bind_sampled_product(
    matrix: SquareMatrix, y: Tensor, x: Tensor, out: Tensor, step: Tensor | None, chebyshev: bool
) -> BoundKernel:
    entries, (slot_count, size, k) = matrix.entries, y.shape
    rows, columns = _get_tile_shape(k, REDUCTION_TILE)
    return launch.bind_kernel(
        recurrence_kernels.accumulate_sampled_product,
        (triton.cdiv(len(out), rows),),
        *(entries.rows, entries.indices, y, x, out, step, slot_count, entries.num_entries, size, k),
        CHEBYSHEV=chebyshev,
        LAPLACIAN=matrix.is_laplacian,
        ROWS=rows,
        COLUMNS=columns,
    )


def _bind_tiled(
    kernel: Any, programs: int, tile: int, *arguments: Any, **constants: Any
) -> BoundKernel:
    """Bind a kernel whose last argument is the number of columns."""
    rows, columns = _get_tile_shape(arguments[-1], tile)
    grid = programs, triton.cdiv(arguments[-1], columns)
    return launch.bind_kernel(kernel, grid, *arguments, **constants, ROWS=rows, COLUMNS=columns)

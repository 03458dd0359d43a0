"""The primitives of `matrix_polynomial` in plain torch. Its Numba and Triton twins equal them."""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor

from torchflow.kernels.recurrence_types import Adjoint, Recurrence, SquareMatrix
from torchflow.kernels.sparse_types import BoundKernel

MAX_DENSE_ELEMENTS = 2**18  # n² times the columns, below which a dense product is fastest
MAX_GATHERED_ELEMENTS = 2**24  # entries times columns in a temporary


def get_panel_width(column_count: int) -> int:
    """Return the number of columns that a recurrence takes at once. Any excess is padding."""
    return column_count


def count_partial_sums(row_count: int, shape: tuple[int, ...]) -> int:
    """Return the number of parts of an `Adjoint.coefficient_gradient` that each have `shape`."""
    return 1


def compute_product(matrix: SquareMatrix, x: Tensor) -> Tensor:
    """Return `matrix` @ `x`, in operations that every mode of autograd supports."""
    entries = matrix.entries
    terms = entries.values[:, None] * _gather_operands(matrix, x)
    return (matrix.diagonal[:, None] * x).index_add(0, entries.rows, terms)


def compute_sampled_product(matrix: SquareMatrix, y: Tensor, x: Tensor) -> Tensor:
    """Return the gradient of Σ yᵀAx in the entries of A, followed by that in its diagonal."""
    products = y.index_select(0, matrix.entries.rows) * _gather_operands(matrix, x)
    return torch.cat((products.sum(1), (y * x).sum(1)))


def bind_product(matrix: SquareMatrix, x: Tensor, out: Tensor) -> BoundKernel:
    """out = `matrix` @ `x`."""

    def run_kernel() -> None:
        for columns in _split_columns(matrix, x):
            out[:, columns] = compute_product(matrix, x[:, columns])

    return run_kernel


def bind_sampled_product(matrix: SquareMatrix, y: Tensor, x: Tensor, out: Tensor) -> BoundKernel:
    """out += `compute_sampled_product(matrix, y, x)`."""

    def run_kernel() -> None:
        for columns in _split_columns(matrix, x):
            out.add_(compute_sampled_product(matrix, y[:, columns], x[:, columns]))

    return run_kernel


def bind_recurrence(recurrence: Recurrence) -> BoundKernel:
    """Call j, from 0, computes term j + 1. After the last call, the sums have terms 1 and above."""
    terms, sums, indices = recurrence.terms.unbind(), recurrence.sums, count()
    advance = _create_update(recurrence.matrix, terms[0])
    coefficients = recurrence.coefficients[:, :, None]

    def run_step() -> None:
        j = next(indices)
        term = terms[(j + 1) % len(terms)]  # it holds term j - 1 if that is needed
        advance(terms[j % len(terms)], term, *recurrence.get_factors(j))
        sums.addcmul_(coefficients[j + 1], term)

    return run_step


def bind_adjoint_recurrence(recurrence: Recurrence, adjoint: Adjoint) -> BoundKernel:
    """Each call computes one Y_j and term j's gradients, for j from the degree down to 0.

    Chebyshev's recurrence also replaces term j + 1 by term j - 1.
    """
    terms, adjoints, gradient = recurrence.terms, adjoint.terms, recurrence.sums
    indices = count(recurrence.degree, -1)
    advance = _create_update(adjoint.transposed, terms[0])
    reverse = _create_update(recurrence.matrix, terms[0])

    def run_step() -> None:
        j = next(indices)
        term, source, out = terms[j % len(terms)], adjoints[(j + 1) % 2], adjoints[j % 2]
        a = recurrence.get_factors(j)[0]
        advance(source, out, a, recurrence.get_factors(j + 1)[1])
        out.add_((recurrence.coefficients[j, :, None] * gradient).sum(0))
        if adjoint.matrix_gradient is not None:
            bind_sampled_product(adjoint.transposed, a * term, source, adjoint.matrix_gradient)()
        if adjoint.coefficient_gradient is not None:
            adjoint.coefficient_gradient[0, j] = (gradient * term).sum(1)
        if recurrence.chebyshev and 0 < j < recurrence.degree:
            reverse(term, terms[(j + 1) % 2], 2.0, -1.0)

    return run_step


def _create_update(
    matrix: SquareMatrix, like: Tensor
) -> Callable[[Tensor, Tensor, float, float], object]:
    """Return a function of (x, out, a, b): out = a A x + b out, where b = 0 discards NaN."""
    (size, column_count), entries = like.shape, matrix.entries
    if size * size * max(4, column_count) <= MAX_DENSE_ELEMENTS:
        dense = like.new_zeros(size * size)
        dense = dense.index_add_(0, entries.rows * size + entries.indices, entries.values)
        dense = dense.view(size, size)
        if matrix.is_laplacian:
            dense.neg_().diagonal().sub_(dense.sum(1))
        dense.diagonal().add_(matrix.diagonal)
        return lambda x, out, a, b: out.addmm_(dense, x, alpha=a, beta=b)
    product = torch.empty_like(like)

    def update(x: Tensor, out: Tensor, a: float, b: float) -> None:
        bind_product(matrix, x, product)()
        (out.mul_(b) if b else out.zero_()).add_(product, alpha=a)

    return update


def _gather_operands(matrix: SquareMatrix, x: Tensor) -> Tensor:
    """Return the row by which each entry is multiplied."""
    operands = x.index_select(0, matrix.entries.indices)
    return x.index_select(0, matrix.entries.rows) - operands if matrix.is_laplacian else operands


def _split_columns(matrix: SquareMatrix, x: Tensor) -> list[slice]:
    width = max(1, MAX_GATHERED_ELEMENTS // max(1, matrix.entries.num_entries))
    return [slice(start, start + width) for start in range(0, x.shape[1], width)]

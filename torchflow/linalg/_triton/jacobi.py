# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Eigenpairs of small matrices by one-sided Jacobi rotations, with one program for each matrix.

Rotations orthogonalize the rows of a Cholesky factor F. They leave FᵀF unchanged, so the
rows become its eigenvectors, with the eigenvalues as their squared norms (Veselić and Hari,
"A note on a one-sided Jacobi algorithm", 1989).
"""

import triton
import triton.language as tl
from torch import Tensor

from torchflow.kernels._triton.graph_kernels import compile_kernel
from torchflow.linalg import small_constants
from torchflow.linalg._triton.small_matrices import bind_per_matrix, copy_weights, eliminate_node

TIE_RTOL = tl.constexpr(small_constants.TIE_RTOL)
PIVOT_RTOL = tl.constexpr(small_constants.PIVOT_RTOL)
MIN_PIVOT = tl.constexpr(small_constants.MIN_PIVOT)
ROUNDING = tl.constexpr(small_constants.ROUNDING)
INFINITY = tl.constexpr(float("inf"))
MAX_SWEEPS = tl.constexpr(30)
MIN_SQUARED_COSINE = tl.constexpr(1e-30)  # of two rows that are rotated
FINAL_SQUARED_COSINE = tl.constexpr(1e-24)  # a sweep that finds no larger one is the last


def decompose_laplacians(
    adjacency: Tensor,
    label: Tensor,
    sizes: Tensor,
    k: int,
    is_normalized: bool,
    skip_null_space: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    count, width, _ = adjacency.shape
    factors, bases = adjacency.new_empty(2, *adjacency.shape)
    sqrt_mass, rounding = adjacency.new_empty(count, width), adjacency.new_empty(count)
    values, errors = adjacency.new_empty(count, k), adjacency.new_empty(count, k)
    outputs = values, adjacency.new_empty(count, width, k), errors
    arguments = sizes, factors, sqrt_mass, rounding, int(is_normalized)
    bind_per_matrix(factorize_laplacians, adjacency.contiguous(), *arguments)()
    arguments = sizes, label.contiguous(), sqrt_mass, rounding, bases, *outputs, k
    bind_per_matrix(select_eigenpairs, factors, *arguments, int(skip_null_space), num_warps=1)()
    return outputs


@triton.jit
def orthogonalize_rows(matrix, size, width, ROWS: tl.constexpr, SIZE: tl.constexpr):
    """Rotate the first `size` rows in place, and return whether they converged.

    A sweep is a round-robin tournament, whose steps each rotate disjoint pairs.
    """
    column, last = tl.arange(0, SIZE), size - 1 + size % 2
    sweep_count, pending_count = tl.zeros((), tl.int32), 1
    while (pending_count > 0) & (sweep_count < MAX_SWEEPS):
        is_pending, step = tl.zeros((ROWS,), tl.int1), 0
        while step < last:
            first = 0
            while 2 * first < last:
                pair = first + tl.arange(0, ROWS)
                upper = (step + pair) % last
                lower = tl.where(pair == 0, last, (step - pair + last) % last)
                inside = ((2 * pair < last) & (lower < size))[:, None] & (column < size)
                x_pointers = matrix + upper[:, None] * width + column
                y_pointers = matrix + lower[:, None] * width + column
                x, y = tl.load(x_pointers, inside, 0), tl.load(y_pointers, inside, 0)
                xx, xy, yy = tl.sum(x * x, 1), tl.sum(x * y, 1), tl.sum(y * y, 1)
                half_gap = (yy - xx) / 2
                radius = tl.sqrt(half_gap * half_gap + xy * xy)
                tangent = xy / (half_gap + tl.where(half_gap < 0, -radius, radius))
                tangent = tl.where(xy * xy > xx * yy * MIN_SQUARED_COSINE, tangent, 0)[:, None]
                cosine = 1 / tl.sqrt(1 + tangent * tangent)
                tl.store(x_pointers, cosine * (x - tangent * y), inside)
                tl.store(y_pointers, cosine * (y + tangent * x), inside)
                is_pending |= xy * xy > xx * yy * FINAL_SQUARED_COSINE
                first += ROWS
            tl.debug_barrier()
            step += 1
        sweep_count, pending_count = sweep_count + 1, tl.sum(is_pending.to(tl.int32), 0)
    return pending_count == 0


@compile_kernel
def factorize_laplacians(
    adjacency,
    sizes,
    factors,
    sqrt_masses,
    roundings,
    is_normalized,
    width,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
):
    """Write F with orthogonal rows and FᵀF = N. The row of each component's lowest node is 0."""
    graph, column = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    adjacency, matrix = adjacency + graph * width * width, factors + graph * width * width
    degree = copy_weights(adjacency, None, matrix, width, ROWS, SIZE)
    mass = degree + tl.load(adjacency + column * (width + 1), column < width, 0)
    mass = tl.where(mass * is_normalized > 0, mass, 1)
    rounding, sqrt_mass = tl.max(degree / mass, 0) * ROUNDING, tl.sqrt(mass)
    tl.store(sqrt_masses + graph * width + column, sqrt_mass, column < width)
    size = tl.load(sizes + graph).to(tl.int32)
    node = size - 1
    while node >= 0:
        pivot, weights = eliminate_node(matrix, node, node, width, ROWS, SIZE)
        weights = tl.where(column < node, -weights, tl.where(column == node, pivot, 0))
        weights *= tl.where(pivot > 0, 1 / tl.sqrt(pivot), 0) / sqrt_mass
        tl.store(matrix + node * width + column, weights, column < width)
        node -= 1
    tl.debug_barrier()
    is_converged = orthogonalize_rows(matrix, size, width, ROWS, SIZE)
    tl.store(roundings + graph, tl.where(is_converged, rounding, INFINITY))


@triton.jit
def _get_entry(vector, column, index):
    return tl.sum(tl.where(column == index, vector, 0), 0)


@triton.jit
def rank_entry(keys, column, index):
    """Return entry `index` of `keys`, and its position in a stable ascending sort."""
    key = _get_entry(keys, column, index)
    return key, tl.sum(((keys < key) | ((keys == key) & (column < index))).to(tl.int32), 0)


@triton.jit
def compute_row_squares(matrix, size, width, SIZE: tl.constexpr):
    """Return the squared norms of the first `size` rows, followed by `inf`."""
    column, squares, index = tl.arange(0, SIZE), tl.full((SIZE,), INFINITY, tl.float64), 0
    while index < size:
        row = tl.load(matrix + index * width + column, column < size, 0)
        squares, index = tl.where(column == index, tl.sum(row * row, 0), squares), index + 1
    return squares


@triton.jit
def _sort_eigenpairs(factor, basis, label, sqrt_mass, size, width, SIZE: tl.constexpr):
    """Write the unit vectors as rows of `basis`, null vectors first. Return their values."""
    column = tl.arange(0, SIZE)
    keys = tl.where(label == column, -1, compute_row_squares(factor, size, width, SIZE))
    spectrum, index = tl.full((SIZE,), INFINITY, tl.float64), 0
    while index < size:
        key, rank = rank_entry(keys, column, index)
        vector = tl.load(factor + index * width + column, column < size, 0)
        vector = tl.where(label == index, sqrt_mass, vector)
        vector /= tl.sqrt(tl.sum(vector * vector, 0))
        tl.store(basis + rank * width + column, vector, column < size)
        spectrum = tl.where(column == rank, tl.where(key < 0, 0, key), spectrum)
        index += 1
    tl.debug_barrier()
    return spectrum


@triton.jit
def _extract_canonical_vector(basis, first, last, label, size, width, SIZE: tl.constexpr):
    """Return the next canonical vector of the rows `first` to `last`, and remove it from them."""
    column = tl.arange(0, SIZE)
    diagonal, index = tl.zeros((SIZE,), tl.float64), first
    while index < last:
        row = tl.load(basis + index * width + column, column < size, 0)
        diagonal, index = diagonal + row * row, index + 1
    is_member = label == tl.min(tl.where(diagonal > MIN_PIVOT, label, SIZE), 0)
    diagonal = tl.where(is_member, diagonal, 0)
    pivot = tl.min(tl.where(diagonal >= tl.max(diagonal, 0) * (1 - PIVOT_RTOL), column, SIZE), 0)
    scale = 1 / tl.sqrt(_get_entry(diagonal, column, pivot))
    vector, index = tl.zeros((SIZE,), tl.float64), first
    while index < last:
        row = tl.load(basis + index * width + column, column < size, 0)
        vector, index = vector + scale * _get_entry(row, column, pivot) * row, index + 1
    index = first
    while index < last:
        row = tl.load(basis + index * width + column, column < size, 0)
        row -= scale * _get_entry(row, column, pivot) * vector
        tl.debug_barrier()
        tl.store(basis + index * width + column, row, column < size)
        index += 1
    tl.debug_barrier()
    return tl.where(is_member, vector, 0)


@compile_kernel
def select_eigenpairs(
    factors,
    sizes,
    labels,
    sqrt_masses,
    roundings,
    bases,
    values,
    vectors,
    errors,
    num_pairs,
    skip_null_space,
    width,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
):
    graph, column = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    factor, basis = factors + graph * width * width, bases + graph * width * width
    size, node = tl.load(sizes + graph).to(tl.int32), graph * width + column
    label = tl.load(labels + node, column < size, SIZE).to(tl.int32)
    sqrt_mass = tl.load(sqrt_masses + node, column < size, 0)
    spectrum = _sort_eigenpairs(factor, basis, label, sqrt_mass, size, width, SIZE)
    null_count = tl.sum((label == column).to(tl.int32), 0)
    offset = tl.where(skip_null_space != 0, null_count, 0)
    first, last, index = offset, offset, offset  # of the rows of the current eigenspace
    while index < offset + num_pairs:
        value, error = tl.full((), INFINITY, tl.float64), tl.zeros((), tl.float64)
        vector = tl.zeros((SIZE,), tl.float64)
        if index < size:
            value = _get_entry(spectrum, column, index)
            if index == last:
                tied_count = tl.sum((spectrum <= value + value * TIE_RTOL).to(tl.int32), 0)
                first, last = index, tl.where(index < null_count, index + 1, tied_count)
            vector = _extract_canonical_vector(basis, first, last, label, size, width, SIZE)
            spread = _get_entry(spectrum, column, last - 1) - _get_entry(spectrum, column, first)
            error = tl.where(index < null_count, 0, (tl.load(roundings + graph) + spread) / value)
        tl.store(values + graph * num_pairs + index - offset, value)
        tl.store(errors + graph * num_pairs + index - offset, error)
        tl.store(vectors + node * num_pairs + index - offset, vector, column < width)
        index += 1

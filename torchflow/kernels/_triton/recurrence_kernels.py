# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The Triton kernels of `recurrence_steps`. Every output has one writer.

A kernel reads the index j of its term from `step`, so that a replayed launch advances. One kernel
of a step writes the next index to `next_step`, and the next step exchanges the two.
"""

import triton
import triton.language as tl

from torchflow.kernels._triton.products import _multiply_tile, get_tile, sum_chunks


@triton.jit
def _get_term(terms, j, slots, size, k):
    """Return the block in which the (slots, size, k) `terms` hold term j."""
    return terms + j % slots * size * k


@triton.jit
def _apply_matrix(
    indptr, indices, values, chunk_indptr, chunk_sums, diagonal, x, size, k,
    LAPLACIAN: tl.constexpr, HAS_LONG_ROWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Return this program's tile of A x."""
    row, column, offsets, inside = get_tile(tl.program_id(0), size, k, ROWS, COLUMNS)
    center = tl.load(x + offsets, inside, 0)
    return tl.load(diagonal + row, row < size, 0)[:, None] * center + _multiply_tile(
        indptr, indices, values, chunk_indptr, chunk_sums, x, center, row, column, size, k,
        LAPLACIAN, HAS_LONG_ROWS,
    )  # fmt: skip


@triton.jit
def _load_coefficients(coefficients, index, series_width, k, COLUMNS: tl.constexpr):
    """Return the row `index` of `coefficients` for this program's columns."""
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.load(coefficients + index * series_width + column % series_width, column < k, 0)


@triton.jit(do_not_specialize=["size"])
def multiply_block(
    indptr, indices, values, chunk_indptr, chunk_sums, diagonal, x, out, size, k,
    LAPLACIAN: tl.constexpr, HAS_LONG_ROWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out = A x."""
    _row, _column, offsets, inside = get_tile(tl.program_id(0), size, k, ROWS, COLUMNS)
    product = _apply_matrix(
        indptr, indices, values, chunk_indptr, chunk_sums, diagonal, x, size, k,
        LAPLACIAN, HAS_LONG_ROWS, ROWS, COLUMNS,
    )  # fmt: skip
    tl.store(out + offsets, product, inside)


@triton.jit(do_not_specialize=["step", "slots", "lag", "size"])
def sum_term_chunks(
    indices, values, chunks, chunk_sums, terms, step, slots, lag, size, k,
    LAPLACIAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The long rows' part of the product with term j + lag."""
    x = _get_term(terms, tl.load(step) + lag, slots, size, k)
    sum_chunks(indices, values, chunks, chunk_sums, x, k, LAPLACIAN, ROWS, COLUMNS)


@triton.jit(do_not_specialize=["step", "next_step", "slots", "sum_count", "series_width", "size"])
def advance_term(
    indptr, indices, values, chunk_indptr, chunk_sums, diagonal, terms, sums, coefficients,
    step, next_step, slots, sum_count, series_width, size, k, CHEBYSHEV: tl.constexpr,
    LAPLACIAN: tl.constexpr, HAS_LONG_ROWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Compute term j + 1, and add it to the sums."""
    _row, _column, offsets, inside = get_tile(tl.program_id(0), size, k, ROWS, COLUMNS)
    j = tl.load(step)
    x, out = _get_term(terms, j, slots, size, k), _get_term(terms, j + 1, slots, size, k)
    term = _apply_matrix(
        indptr, indices, values, chunk_indptr, chunk_sums, diagonal, x, size, k,
        LAPLACIAN, HAS_LONG_ROWS, ROWS, COLUMNS,
    )  # fmt: skip
    if CHEBYSHEV:
        term = tl.where(j > 0, 2 * term - tl.load(out + offsets, inside, 0), term)
    tl.store(out + offsets, term, inside)
    p, total = 0, sums + offsets
    while p < sum_count:
        weight = _load_coefficients(coefficients, (j + 1) * sum_count + p, series_width, k, COLUMNS)
        is_summed = inside & (weight != 0)
        tl.store(total, tl.load(total, is_summed, 0) + weight * term, is_summed)
        p, total = p + 1, total + size.to(tl.int64) * k
    tl.store(next_step, j + 1, tl.program_id(0) + tl.program_id(1) == 0)


@triton.jit(do_not_specialize=["step", "next_step", "sum_count", "series_width", "size"])
def advance_adjoint(
    indptr, indices, values, chunk_indptr, chunk_sums, diagonal, adjoints, gradient, coefficients,
    step, next_step, sum_count, series_width, size, k, CHEBYSHEV: tl.constexpr,
    LAPLACIAN: tl.constexpr, HAS_LONG_ROWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Compute Y_j from Y_(j+1) and the Y_(j+2) that it replaces. The matrix is Aᵀ."""
    _row, _column, offsets, inside = get_tile(tl.program_id(0), size, k, ROWS, COLUMNS)
    j = tl.load(step)
    x, out = _get_term(adjoints, j + 1, 2, size, k), _get_term(adjoints, j, 2, size, k)
    result = _apply_matrix(
        indptr, indices, values, chunk_indptr, chunk_sums, diagonal, x, size, k,
        LAPLACIAN, HAS_LONG_ROWS, ROWS, COLUMNS,
    )  # fmt: skip
    if CHEBYSHEV:
        result = tl.where(j > 0, 2 * result, result) - tl.load(out + offsets, inside, 0)
    p, source = 0, gradient + offsets
    while p < sum_count:
        weight = _load_coefficients(coefficients, j * sum_count + p, series_width, k, COLUMNS)
        result += weight * tl.load(source, inside & (weight != 0), 0)
        p, source = p + 1, source + size.to(tl.int64) * k
    tl.store(out + offsets, result, inside)
    tl.store(next_step, j - 1, tl.program_id(0) + tl.program_id(1) == 0)


@triton.jit(do_not_specialize=["step", "degree", "size"])
def reverse_term(
    indptr, indices, values, chunk_indptr, chunk_sums, diagonal, terms, step, degree, size, k,
    LAPLACIAN: tl.constexpr, HAS_LONG_ROWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Replace Chebyshev's term j + 1 by term j - 1, if both exist."""
    _row, _column, offsets, inside = get_tile(tl.program_id(0), size, k, ROWS, COLUMNS)
    j = tl.load(step)
    if (j > 0) & (j < degree):
        x, out = _get_term(terms, j, 2, size, k), _get_term(terms, j + 1, 2, size, k)
        product = _apply_matrix(
            indptr, indices, values, chunk_indptr, chunk_sums, diagonal, x, size, k,
            LAPLACIAN, HAS_LONG_ROWS, ROWS, COLUMNS,
        )  # fmt: skip
        tl.store(out + offsets, 2 * product - tl.load(out + offsets, inside, 0), inside)


@triton.jit(do_not_specialize=["step", "slots", "entry_count", "size"])
def accumulate_sampled_product(
    rows, indices, y, x, out, step, slots, entry_count, size, k,
    CHEBYSHEV: tl.constexpr, LAPLACIAN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Add the gradient of Σ yᵀAx in ROWS entries. Those from `entry_count` on are the diagonal.

    With a `step`, y is a_j times term j, and x is Y_(j+1).
    """
    entry = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_stored, is_inside = entry < entry_count, entry - entry_count < size
    row = tl.where(is_stored, tl.load(rows + entry, is_stored, 0), entry - entry_count)
    neighbor = tl.where(is_stored, tl.load(indices + entry, is_stored, 0).to(tl.int64), row)
    if step is not None:
        j = tl.load(step)
        y, x = _get_term(y, j, slots, size, k), _get_term(x, j + 1, 2, size, k)
    total, first = tl.zeros((ROWS, COLUMNS), tl.float64), 0
    while first < k:
        column = (first + tl.arange(0, COLUMNS))[None, :]
        inside, offsets = is_inside[:, None] & (column < k), row[:, None] * k + column
        operand = tl.load(x + neighbor[:, None] * k + column, inside, 0)
        if LAPLACIAN:
            difference = tl.load(x + offsets, inside, 0) - operand
            operand = tl.where(is_stored[:, None], difference, operand)
        total += tl.load(y + offsets, inside, 0) * operand
        first += COLUMNS
    products = tl.sum(total, 1)
    if CHEBYSHEV:
        products = tl.where(j > 0, 2 * products, products)
    products += tl.load(out + entry, is_inside, 0)
    tl.debug_barrier()  # threads hold copies of a small tile
    tl.store(out + entry, products, is_inside)


@triton.jit(do_not_specialize=["step", "slots", "degree", "sum_count", "size"])
def sum_coefficient_gradients(
    terms, gradient, parts, step, slots, degree, sum_count, size, k,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Store this program's part of the dot products of term j with each sum's gradient."""
    j, p = tl.load(step), 0
    term, columns = _get_term(terms, j, slots, size, k), tl.arange(0, COLUMNS)
    columns += tl.program_id(1) * COLUMNS
    while p < sum_count:
        source = gradient + p * size.to(tl.int64) * k
        total, index = tl.zeros((ROWS, COLUMNS), tl.float64), tl.program_id(0)
        while index < tl.cdiv(size, ROWS):
            _row, _column, offsets, inside = get_tile(index, size, k, ROWS, COLUMNS)
            total += tl.load(term + offsets, inside, 0) * tl.load(source + offsets, inside, 0)
            index += tl.num_programs(0)
        part = (tl.program_id(0).to(tl.int64) * (degree + 1) + j) * sum_count + p
        tl.store(parts + part * k + columns, tl.sum(total, 0), columns < k)
        p += 1

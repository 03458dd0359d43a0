# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The Triton kernels. Every output has one writer, and sums have a fixed order.

Blocks are contiguous (size, k). A program takes a tile of ROWS rows and COLUMNS columns, and reads
ENTRIES_PER_STEP entries of each row at a time. A row of more than MAX_ROW_LENGTH entries would
delay its tile, so `sum_chunks` first splits it among programs, and the tile adds their results.

Triton reads annotations as type declarations, so only its compile-time constants have them.
"""

import triton
import triton.language as tl

ENTRIES_PER_STEP = tl.constexpr(4)
MAX_ROW_LENGTH = tl.constexpr(64)
CHUNK_LENGTH, MAX_CHUNKS = (
    tl.constexpr(512),
    tl.constexpr(64),
)  # entries in a chunk, and chunks in a row

# Otherwise each kernel is compiled again for sizes that 16 divides, for 1, and for the alignment
# of small tensors.
compile_kernel = triton.jit(
    do_not_specialize=["size", "sums", "squares", "scale", "offset", "curvature", "max_step"]
)


@triton.jit
def get_tile(index, size, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return the tile's rows and columns, its offsets in a block, and their mask."""
    row = index.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (row < size)[:, None] & (column < k)[None, :]
    return row, column, row[:, None] * k + column[None, :], inside


@triton.jit
def _sum_terms(indices, values, x, center, entry, present, column, k, DIFFERENCES: tl.constexpr):
    """Σ w (center - x), or Σ w x, over the second axis of `entry`.

    Without `values`, w is 1. Without `indices`, x has a row for each entry.
    """
    if indices is None:
        neighbor = entry.to(tl.int64)
    else:
        neighbor = tl.load(indices + entry, present, 0).to(tl.int64)
    mask = present[:, :, None] & (column < k)[None, None, :]
    term = tl.load(x + neighbor[:, :, None] * k + column[None, None, :], mask, 0)
    if DIFFERENCES:
        term = center[:, None, :] - term
    if values is not None:
        term *= tl.load(values + entry, present, 0)[:, :, None]
    return tl.sum(term, 1)


@triton.jit
def _multiply_tile(
    indptr, indices, values, chunk_indptr, chunk_sums, x, center, row, column, size, k,
    DIFFERENCES: tl.constexpr, HAS_LONG_ROWS: tl.constexpr,
):  # fmt: skip
    """The tile's part of a sparse product, in the shape of `center`."""
    first = tl.load(indptr + row, row < size, 0)
    length = tl.load(indptr + row + 1, row < size, 0) - first
    length = tl.where(length > MAX_ROW_LENGTH, 0, length)
    total, start, max_length = tl.zeros_like(center), 0, tl.max(length, 0)
    while start < max_length:
        entry_index = start + tl.arange(0, ENTRIES_PER_STEP)[None, :]
        entry, present = first[:, None] + entry_index, entry_index < length[:, None]
        total += _sum_terms(indices, values, x, center, entry, present, column, k, DIFFERENCES)
        start += ENTRIES_PER_STEP
    if HAS_LONG_ROWS:
        chunk = tl.load(chunk_indptr + row, row < size, 0)
        stop = tl.load(chunk_indptr + row + 1, row < size, 0)
        while tl.max(stop - chunk, 0) > 0:
            mask = (chunk < stop)[:, None] & (column < k)[None, :]
            total += tl.load(chunk_sums + chunk[:, None] * k + column[None, :], mask, 0)
            chunk += 1
    return total


@triton.jit
def sum_chunks(
    indices, values, chunks, chunk_sums, x, k,
    DIFFERENCES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program for each (row, first entry, end) in `chunks`, which reads ROWS at a time."""
    chunk = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, stop = tl.load(chunks + 3 * chunk + 1), tl.load(chunks + 3 * chunk + 2)
    total = tl.zeros((1, COLUMNS), x.dtype.element_ty)
    center = total
    if DIFFERENCES:
        center = tl.load(
            x + tl.load(chunks + 3 * chunk) * k + column[None, :], column[None, :] < k, 0
        )
    while first < stop:
        entry = first + tl.arange(0, ROWS)[None, :]
        total += _sum_terms(indices, values, x, center, entry, entry < stop, column, k, DIFFERENCES)
        first += ROWS
    tl.store(chunk_sums + chunk * k + column[None, :], total, column[None, :] < k)


@compile_kernel
def multiply_sparse(
    indptr, indices, values, chunk_indptr, chunk_sums, x, out, damping, damped, size, k,
    DAMP: tl.constexpr, HAS_LONG_ROWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out = M x, and if DAMP, damped = S out."""
    row, column, offsets, inside = get_tile(tl.program_id(0), size, k, ROWS, COLUMNS)
    zeros = tl.zeros((ROWS, COLUMNS), x.dtype.element_ty)
    if DAMP:
        factor = tl.load(damping + row, row < size, 0)[:, None]
    total = _multiply_tile(
        indptr, indices, values, chunk_indptr, chunk_sums, x, zeros, row, column, size, k,
        False, HAS_LONG_ROWS,
    )  # fmt: skip
    tl.store(out + offsets, total, inside)
    if DAMP:
        tl.store(damped + offsets, factor * total, inside)


@compile_kernel
def relax_rows(
    indptr, indices, values, chunk_indptr, chunk_sums, y, r, out, shift, damping, size, k,
    SMOOTH: tl.constexpr, HAS_LONG_ROWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out = y + S (r - A y) if SMOOTH, or else r - A y."""
    row, column, offsets, inside = get_tile(tl.program_id(0), size, k, ROWS, COLUMNS)
    center = tl.load(y + offsets, inside, 0)
    residual = (
        tl.load(r + offsets, inside, 0) - tl.load(shift + row, row < size, 0)[:, None] * center
    )
    residual -= _multiply_tile(
        indptr,
        indices,
        values,
        chunk_indptr,
        chunk_sums,
        y,
        center,
        row,
        column,
        size,
        k,
        True,
        HAS_LONG_ROWS,
    )
    if SMOOTH:
        residual = center + tl.load(damping + row, row < size, 0)[:, None] * residual
    tl.store(out + offsets, residual, inside)


@compile_kernel
def prolong_correction(label, coarse, y, size, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, offsets, inside = get_tile(tl.program_id(0), size, k, ROWS, COLUMNS)
    part = tl.load(label + row, row < size, 0).to(tl.int64)
    correction = tl.load(coarse + part[:, None] * k + column[None, :], inside, 0)
    tl.store(y + offsets, tl.load(y + offsets, inside, 0) + correction, inside)


@compile_kernel
def multiply_dense(matrix, x, out, size, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """out = M x. A program takes a few rows of the float64 M, and ROWS columns at a time."""
    row, column, offsets, inside = get_tile(tl.program_id(0), size, k, ENTRIES_PER_STEP, COLUMNS)
    total, start = tl.zeros((ENTRIES_PER_STEP, COLUMNS), tl.float64), 0
    while start < size:
        inner = start + tl.arange(0, ROWS)
        mask = (row < size)[:, None] & (inner < size)[None, :]
        matrix_tile = tl.load(matrix + row[:, None] * size + inner[None, :], mask, 0)
        mask = (inner < size)[:, None] & (column < k)[None, :]
        x_tile = tl.load(x + inner[:, None].to(tl.int64) * k + column[None, :], mask, 0)
        total += tl.sum(matrix_tile[:, :, None] * x_tile.to(tl.float64)[None, :, :], 1)
        start += ROWS
    tl.store(out + offsets, total.to(out.dtype.element_ty), inside)


@triton.jit
def _store_sum(sums, sum_index, terms, k, COLUMNS: tl.constexpr):
    """Store this program's part of a dot product, into the float64 (·, programs, k) `sums`."""
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row = (sum_index * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
    tl.store(sums + row * k + column, tl.sum(terms.to(tl.float64), 0), column < k)


@compile_kernel
def multiply_with_dots(
    indptr, indices, values, chunk_indptr, chunk_sums, z, r, q, w, shift, dots, size, k,
    HAS_LONG_ROWS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """w = A z, and z's dot products with w, r, q and z. A program takes many tiles."""
    zw = tl.zeros((ROWS, COLUMNS), z.dtype.element_ty)
    zr, zq, zz, index = zw, zw, zw, tl.program_id(0)
    while index < tl.cdiv(size, ROWS):
        row, column, offsets, inside = get_tile(index, size, k, ROWS, COLUMNS)
        center = tl.load(z + offsets, inside, 0)
        product = tl.load(shift + row, row < size, 0)[:, None] * center + _multiply_tile(
            indptr, indices, values, chunk_indptr, chunk_sums, z, center, row, column, size, k,
            True, HAS_LONG_ROWS,
        )  # fmt: skip
        tl.store(w + offsets, product, inside)
        zw += center * product
        zr += center * tl.load(r + offsets, inside, 0)
        zq += center * tl.load(q + offsets, inside, 0)
        zz += center * center
        index += tl.num_programs(0)
    _store_sum(dots, 0, zw, k, COLUMNS)
    _store_sum(dots, 1, zr, k, COLUMNS)
    _store_sum(dots, 2, zq, k, COLUMNS)
    _store_sum(dots, 3, zz, k, COLUMNS)


@compile_kernel
def compute_step_lengths(
    dots, curvature, max_step, squares, lengths, size, k,
    FIRST: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """α and β for one column, from the dot products of `size` programs."""
    column, program = tl.program_id(0), tl.arange(0, PROGRAMS).to(tl.int64)
    zw = tl.sum(tl.load(dots + program * k + column, program < size, 0), 0)
    zr = tl.sum(tl.load(dots + (size + program) * k + column, program < size, 0), 0)
    zq = tl.sum(tl.load(dots + (2 * size + program) * k + column, program < size, 0), 0)
    zz = tl.sum(tl.load(dots + (3 * size + program) * k + column, program < size, 0), 0)
    limit, beta = tl.load(max_step + column), tl.zeros_like(zw)
    if not FIRST:
        old_curvature = tl.load(curvature + column)
        beta = tl.where(
            old_curvature * limit > 0, -zq / tl.where(old_curvature > 0, old_curvature, 1), beta
        )
    new_curvature = zw + beta * zq
    alpha = tl.where(new_curvature > 0, zr / tl.where(new_curvature > 0, new_curvature, 1), 0)
    tl.debug_barrier()  # every thread has read the old curvature
    tl.store(curvature + column, new_curvature)
    tl.store(squares + k + column, zz)
    tl.store(lengths + column, tl.maximum(-limit, tl.minimum(alpha, limit)))
    tl.store(lengths + k + column, beta)


@compile_kernel
def update_vectors(
    x, r, y, z, p, q, damping, lengths, norms, size, k,
    FIRST: tl.constexpr, LAST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The vector updates of a step, with A z in y. A program takes many tiles."""
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    alpha = tl.load(lengths + columns, columns < k, 0).to(x.dtype.element_ty)
    beta = tl.load(lengths + k + columns, columns < k, 0).to(x.dtype.element_ty)
    rr, index = tl.zeros((ROWS, COLUMNS), x.dtype.element_ty), tl.program_id(0)
    while index < tl.cdiv(size, ROWS):
        row, _column, offsets, inside = get_tile(index, size, k, ROWS, COLUMNS)
        direction = tl.load(z + offsets, inside, 0)
        if FIRST:
            tl.store(x + offsets, alpha * direction, inside)
        else:
            direction += beta * tl.load(p + offsets, inside, 0)
            tl.store(x + offsets, tl.load(x + offsets, inside, 0) + alpha * direction, inside)
        if not LAST:
            product = tl.load(y + offsets, inside, 0)
            if not FIRST:
                product += beta * tl.load(q + offsets, inside, 0)
            residual = tl.load(r + offsets, inside, 0) - alpha * product
            tl.store(p + offsets, direction, inside)
            tl.store(q + offsets, product, inside)
            tl.store(r + offsets, residual, inside)
            tl.store(y + offsets, tl.load(damping + row, row < size, 0)[:, None] * residual, inside)
            rr += residual * residual
        index += tl.num_programs(0)
    _store_sum(norms, 0, rr, k, COLUMNS)

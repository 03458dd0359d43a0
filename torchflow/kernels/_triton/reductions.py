# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The Triton kernels that reduce or scale a block by segment or by edge."""

import triton.language as tl

from torchflow.kernels._triton.products import compile_kernel, get_tile


@compile_kernel
def accumulate_moments(
    block, label, sums, squares, size, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Add each row and its square to its segment's sums, in float64 and in any order.

    Atomic sums on one address serialise, so the segment of the tile's middle row is summed first.
    """
    row, column, offsets, inside = get_tile(tl.program_id(0), size, k, ROWS, COLUMNS)
    values = tl.load(block + offsets, inside, 0).to(tl.float64)
    segment = tl.load(label + row, row < size, 0).to(tl.int64)[:, None]
    middle = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + ROWS // 2, size - 1)
    common = tl.load(label + middle).to(tl.int64)
    shared = tl.where(segment == common, values, 0)
    tl.atomic_add(sums + common * k + column, tl.sum(shared, 0), column < k, sem="relaxed")
    tl.atomic_add(
        squares + common * k + column, tl.sum(shared * shared, 0), column < k, sem="relaxed"
    )
    is_other, other = inside & (segment != common), segment * k + column[None, :]
    tl.atomic_add(sums + other, values, is_other, sem="relaxed")
    tl.atomic_add(squares + other, values * values, is_other, sem="relaxed")


@compile_kernel
def rescale_rows(
    block, label, scale, offset, out, size, k,
    ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out (+)= scale * block + offset, with a row of `scale` and `offset` for each segment."""
    row, column, offsets, inside = get_tile(tl.program_id(0), size, k, ROWS, COLUMNS)
    term = tl.load(label + row, row < size, 0).to(tl.int64)[:, None] * k + column[None, :]
    result = tl.load(scale + term, inside, 0) * tl.load(block + offsets, inside, 0).to(tl.float64)
    result += tl.load(offset + term, inside, 0)
    if ADD:
        result += tl.load(out + offsets, inside, 0)
    tl.store(out + offsets, result.to(out.dtype.element_ty), inside)


@compile_kernel
def center_rows(
    block, label, sums, averaging, scale, out, size, k,
    ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out (+)= scale * (block - sums * averaging), with a row of each term for each segment."""
    row, column, offsets, inside = get_tile(tl.program_id(0), size, k, ROWS, COLUMNS)
    segment = tl.load(label + row, row < size, 0).to(tl.int64)[:, None]
    term = segment * k + column[None, :]
    mean = tl.load(sums + term, inside, 0) * tl.load(averaging + segment)
    result = tl.load(block + offsets, inside, 0).to(tl.float64) - mean
    if scale is not None:
        result *= tl.load(scale + term, inside, 0)
    if ADD:
        result += tl.load(out + offsets, inside, 0)
    tl.store(out + offsets, result.to(out.dtype.element_ty), inside)


@compile_kernel
def multiply_differences(ends, x, y, out, size, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """out[e] = (x_u - x_v) · (y_u - y_v), for the `size` edges (u, v) in the (2, size) `ends`."""
    edge = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    u = tl.load(ends + edge, edge < size, 0)[:, None] * k
    v = tl.load(ends + size + edge, edge < size, 0)[:, None] * k
    total, first = tl.zeros((ROWS, COLUMNS), x.dtype.element_ty), 0
    while first < k:
        column = (first + tl.arange(0, COLUMNS))[None, :]
        inside = (edge < size)[:, None] & (column < k)
        x_difference = tl.load(x + u + column, inside, 0) - tl.load(x + v + column, inside, 0)
        y_difference = tl.load(y + u + column, inside, 0) - tl.load(y + v + column, inside, 0)
        total += x_difference * y_difference
        first += COLUMNS
    tl.store(out + edge, tl.sum(total, 1), edge < size)

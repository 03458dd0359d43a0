"""Products, smoothing and Krylov updates. Each kernel writes the rows from `start` to `stop`.

A `matrix` is (indptr, indices, values). Indices are unsigned, which avoids Numba's check for
negative ones. Kernels that take a `layout` count in its windows, and not in rows: they compute a
window's products into `scratch`, and then use them in order.
"""

from typing import Any

import numpy as np

from torchflow.jit.compilation import define_subroutine
from torchflow.jit.openmp import SparseKernel
from torchflow.jit.simd import add_in_any_order, create_zero, view_columns, view_rows
from torchflow.kernels._numba.sell_matrix import WINDOW_ROWS, multiply_window

Array = Any
Width = tuple[int, ...]


@define_subroutine
def _get_window_rows(window: int, size: int) -> tuple[int, int]:
    return window * WINDOW_ROWS, min(window * WINDOW_ROWS + WINDOW_ROWS, size)


@SparseKernel
def multiply_sparse(matrix: Any, x: Array, out: Array, width: Width, start: int, stop: int) -> None:
    indptr, indices, values = matrix
    column_count = x.shape[1]
    for panel in range(0, column_count, len(width)):
        first = min(panel, column_count - len(width))  # the last panel may overlap the one before
        source = view_columns(x, width, first, column_count)
        target = view_columns(out, width, first, column_count)
        for i in range(start, stop):
            total = create_zero(target)
            for entry in range(indptr[i], indptr[i + np.uint64(1)]):
                total += values[entry] * source[indices[entry]]
            target[i] = total


@SparseKernel
def compute_residual(
    matrix: Any, shift: Array, blocks: Any, width: Width, start: int, stop: int
) -> None:
    indptr, indices, values = matrix
    x, b = view_rows(blocks[0], width), view_rows(blocks[1], width)
    out = view_rows(blocks[2], width)
    for i in range(start, stop):
        x_i = x[i]
        total = shift[i] * x_i
        for entry in range(indptr[i], indptr[i + np.uint64(1)]):
            total += values[entry] * (x_i - x[indices[entry]])
        out[i] = b[i] - total


@SparseKernel
def apply_smoother(
    matrix: Any,
    layout: Any,
    diagonals: Any,
    blocks: Any,
    smoothing: bool,
    width: Width,
    scratch: Array,
    start: int,
    stop: int,
) -> None:
    """Set z = y + S (r - A y) if `smoothing`, or else r - A y."""
    shift, damping = diagonals
    r, y, z = view_rows(blocks[0], width), view_rows(blocks[1], width), view_rows(blocks[2], width)
    product = view_rows(scratch, width)
    for window in range(np.int64(start), np.int64(stop)):
        multiply_window(
            matrix, layout, blocks[1], True, width, window, scratch, (blocks[0], blocks[2])
        )
        first, last = _get_window_rows(window, shift.size)
        for i in range(np.uint64(first), np.uint64(last)):
            r_i = r[i] - product[np.int64(i) - first] - shift[i] * y[i]
            z[i] = y[i] + damping[i] * r_i if smoothing else r_i


@SparseKernel
def restrict_residual(
    matrix: Any,
    layout: Any,
    damping: Array,
    blocks: Any,
    width: Width,
    scratch: Array,
    start: int,
    stop: int,
) -> None:
    """Compute the coarse r and y from the fine residual."""
    r, y = view_rows(blocks[1], width), view_rows(blocks[2], width)
    total = view_rows(scratch, width)
    for window in range(np.int64(start), np.int64(stop)):
        multiply_window(
            matrix, layout, blocks[0], False, width, window, scratch, (blocks[1], blocks[2])
        )
        first, last = _get_window_rows(window, damping.size)
        for i in range(np.uint64(first), np.uint64(last)):
            r[i] = total[np.int64(i) - first]
            y[i] = damping[i] * total[np.int64(i) - first]


@SparseKernel
def prolong_correction(
    label: Array, coarse: Array, fine: Array, width: Width, start: int, stop: int
) -> None:
    x, y = view_rows(coarse, width), view_rows(fine, width)
    for i in range(start, stop):
        y[i] += x[label[i]]


@SparseKernel
def multiply_with_dots(
    matrix: Any,
    layout: Any,
    shift: Array,
    blocks: Any,
    width: Width,
    scratch: Array,
    dots: Array,
    start: int,
    stop: int,
) -> None:
    """Set y = A z, and compute z's dot products with y, r, q and z."""
    r, y, z = view_rows(blocks[0], width), view_rows(blocks[1], width), view_rows(blocks[2], width)
    q, product = view_rows(blocks[3], width), view_rows(scratch, width)
    sums = view_rows(dots, width)
    sums[0] = sums[1] = sums[2] = sums[3] = 0.0
    for window in range(np.int64(start), np.int64(stop)):
        multiply_window(
            matrix, layout, blocks[2], True, width, window, scratch, (blocks[0], blocks[3])
        )
        first, last = _get_window_rows(window, shift.size)
        zw = zr = zq = zz = create_zero(z)
        for i in range(np.uint64(first), np.uint64(last)):
            z_i = z[i]
            y[i] = w = product[np.int64(i) - first] + shift[i] * z_i
            zw, zr = add_in_any_order(zw, z_i * w), add_in_any_order(zr, z_i * r[i])
            zq, zz = add_in_any_order(zq, z_i * q[i]), add_in_any_order(zz, z_i * z_i)
        sums[0] += zw
        sums[1] += zr
        sums[2] += zq
        sums[3] += zz


@SparseKernel
def compute_step_lengths(
    dots: Array, scalars: Any, first: bool, lengths: Array, start: int, stop: int
) -> None:
    """Compute α and β of the columns from `start` on, from every thread's dot products."""
    curvature, max_step, squares = scalars
    for column in range(start, stop):
        zw = zr = zq = zz = 0.0
        for thread in range(len(dots)):
            zw += dots[thread, 0, column]
            zr += dots[thread, 1, column]
            zq += dots[thread, 2, column]
            zz += dots[thread, 3, column]
        limit = max_step[column]
        beta = -zq / curvature[column] if curvature[column] * limit > 0 and not first else 0.0
        curvature[column] = zw if first else zw + beta * zq
        alpha = zr / curvature[column] if curvature[column] > 0 else 0.0
        lengths[0, column], lengths[1, column] = max(-limit, min(alpha, limit)), beta
        squares[1, column] = zz


@SparseKernel
def update_cg_vectors(
    damping: Array,
    blocks: Any,
    lengths: Array,
    first: bool,
    last: bool,
    width: Width,
    dots: Array,
    start: int,
    stop: int,
) -> None:
    """Update the vectors of a CG step, given A z in y, and write r·r to `dots[0]`."""
    r, y, z = view_rows(blocks[0], width), view_rows(blocks[1], width), view_rows(blocks[2], width)
    q, p, x = view_rows(blocks[3], width), view_rows(blocks[4], width), view_rows(blocks[5], width)
    alpha, beta = view_rows(lengths, width)[0], view_rows(lengths, width)[1]
    sums = view_rows(dots, width)
    rr = create_zero(sums)
    for i in range(start, stop):
        direction = z[i] if first else z[i] + beta * p[i]
        x[i] = alpha * direction if first else x[i] + alpha * direction
        if not last:
            image = y[i] if first else y[i] + beta * q[i]
            r_i = r[i] - alpha * image
            p[i], q[i], r[i], y[i] = direction, image, r_i, damping[i] * r_i
            rr = add_in_any_order(rr, r_i * r_i)
    sums[0] = rr


@SparseKernel
def accumulate_moments(
    block: Array, label: Array, width: Width, out: Array, start: int, stop: int
) -> None:
    """Add to `out`, (2, segments, k), once for each run of equal labels."""
    x, sums = view_rows(block, width), view_rows(out, width)
    squares = view_columns(out, width, out.size // 2, len(width))
    i = start
    while i < stop:
        segment, total, square = label[i], create_zero(sums), create_zero(sums)
        while i < stop and label[i] == segment:
            value = create_zero(sums) + x[i]
            total, square, i = total + value, square + value * value, i + np.uint64(1)
        sums[segment] += total
        squares[segment] += square


@SparseKernel
def rescale_rows(
    block: Array,
    label: Array,
    affine: Array,
    out: Array,
    add: bool,
    width: Width,
    start: int,
    stop: int,
) -> None:
    x, result = view_rows(block, width), view_rows(out, width)
    scale, offset = (
        view_rows(affine, width),
        view_columns(affine, width, affine.size // 2, len(width)),
    )
    for i in range(start, stop):
        value = scale[label[i]] * x[i] + offset[label[i]]
        result[i] = value + result[i] if add else value

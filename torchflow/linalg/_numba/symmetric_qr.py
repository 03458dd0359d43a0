"""The compiled `decompose_laplacians`: Householder tridiagonalization and implicit QR steps.

At the size of a molecule, LAPACK spends most of its time outside the arithmetic. Vectors are rows
here, padded to whole SIMD registers, so that no inner loop has a scalar remainder.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.jit.compilation import compile_inline
from torchflow.jit.openmp import ParallelKernel
from torchflow.jit.simd import view_rows
from torchflow.kernels._numba.launch import bind_kernel, split_evenly
from torchflow.linalg.small_constants import MIN_PIVOT, PIVOT_RTOL, ROUNDING, TIE_RTOL

EPSILON = float(np.finfo(np.float64).eps)
LANE_COUNT = 8
LANES = (0,) * LANE_COUNT
MAX_STEPS = 30  # for each eigenvalue
NEGLIGIBLE_SQUARE = 1e-200  # of a row's norm, where the largest diagonal entry is 1


def decompose_laplacians(
    adjacency: Tensor,
    label: Tensor,
    sizes: Tensor,
    k: int,
    is_normalized: bool,
    skip_null_space: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    count, width, _ = adjacency.shape
    values = adjacency.new_full((count, k), math.inf)
    outputs = values, adjacency.new_zeros(count, width, k), torch.zeros_like(values)
    inputs = adjacency.contiguous(), label.contiguous(), sizes.contiguous()
    ranges = split_evenly(count, adjacency.new_empty(0, 4 * width**2))
    scratch = adjacency.new_zeros(len(ranges), 2 * width + 4, width + -width % LANE_COUNT)
    options = is_normalized, skip_null_space
    bind_kernel(_decompose_laplacians, ranges, inputs, outputs, *options, per_thread=[scratch])()
    return outputs


@ParallelKernel
def _decompose_laplacians(
    inputs: Any,
    outputs: Any,
    is_normalized: bool,
    skip_null_space: bool,
    scratch: Any,
    start: int,
    stop: int,
) -> None:
    (adjacency, labels, sizes), (all_values, all_vectors, all_errors) = inputs, outputs
    width, k = adjacency.shape[1], all_values.shape[1]
    matrix, basis = scratch[4 : 4 + width], scratch[4 + width :]
    values, subdiagonal, sqrt_mass, buffer = scratch[0], scratch[1], scratch[2], scratch[3]
    for graph in range(np.int64(start), np.int64(stop)):
        size, label = np.int64(sizes[graph]), labels[graph]
        scale = _load_laplacian(adjacency[graph], size, is_normalized, matrix, sqrt_mass)
        _tridiagonalize_matrix(matrix, size, values, subdiagonal, buffer)
        _accumulate_reflections(matrix, size, basis)
        rounding = ROUNDING if _diagonalize_matrix(values, subdiagonal, size, basis) else np.inf
        _sort_eigenpairs(values, basis, size)
        null_count = _set_null_vectors(label, sqrt_mass, size, values, basis)
        offset = null_count if skip_null_space else 0
        first, last = 0, offset  # the rows of the current eigenspace
        for row in range(offset, min(size, offset + k)):
            if row == last:
                first, last = row, row + 1
                while null_count <= row and last < size and _is_tied(values, last):
                    last += 1
            _extract_canonical_vector(basis, first, last, label, size, matrix, buffer)
            for node in range(size):
                all_vectors[graph, node, row - offset] = buffer[node]
            all_values[graph, row - offset] = scale * values[row]
            if row >= null_count:
                spread = values[last - 1] - values[first]
                all_errors[graph, row - offset] = (rounding + spread) / abs(values[row])


@compile_inline
def _load_laplacian(
    adjacency: Any, size: int, is_normalized: bool, matrix: Any, sqrt_mass: Any
) -> float:
    """Write the Laplacian divided by its largest diagonal entry, and return that entry."""
    scale = 0.0
    for i in range(size):
        degree = 0.0
        _fill_zeros(matrix[i], size)
        for j in range(size):
            matrix[i, j] = -adjacency[i, j]
            degree += adjacency[i, j] if j != i else 0.0
        mass = degree + adjacency[i, i]
        mass = mass if is_normalized and mass > 0 else 1.0
        matrix[i, i], sqrt_mass[i], scale = degree, math.sqrt(mass), max(scale, degree / mass)
    for i in range(size if scale > 0 else 0):
        for j in range(size):
            if matrix[i, j]:
                matrix[i, j] = matrix[i, j] / sqrt_mass[i] / sqrt_mass[j] / scale
    return scale


@compile_inline
def _tridiagonalize_matrix(matrix: Any, size: int, diagonal: Any, subdiagonal: Any, p: Any) -> None:
    """Reduce from the last row. Row i becomes the u of a reflection I - u uᵀ of the first i nodes.

    `subdiagonal[i]` joins the nodes i - 1 and i.
    """
    for i in range(size - 1, -1, -1):
        u, square = matrix[i], 0.0
        diagonal[i], subdiagonal[i] = u[i], 0.0
        _fill_zeros(u, i)
        _fill_zeros(p, 0)
        for j in range(i):
            square += u[j] * u[j]
        scale = 0.0
        if square > NEGLIGIBLE_SQUARE:
            subdiagonal[i] = norm = -math.copysign(math.sqrt(square), u[i - 1])
            scale = 1 / math.sqrt(square - u[i - 1] * norm)
            u[i - 1] -= norm
        for j in range(i):
            u[j] *= scale
        for j in range(i):
            _add_scaled(p, u[j], matrix[j], i)
        _fill_zeros(p, i)
        dot = 0.0
        for j in range(i):
            dot += u[j] * p[j]
        _add_scaled(p, -dot / 2, u, i)
        u_lanes, p_lanes = view_rows(u, LANES), view_rows(p, LANES)
        for j in range(i):
            row, u_j, p_j = view_rows(matrix[j], LANES), u[j], p[j]
            for part in range(_count_registers(i)):
                row[part] -= u_j * p_lanes[part] + p_j * u_lanes[part]


@compile_inline
def _accumulate_reflections(reflections: Any, size: int, basis: Any) -> None:
    """Write the product of the reflections to `basis`, with the tridiagonal form's axes as rows."""
    for i in range(size):
        _fill_zeros(basis[i], 0)
        basis[i, i] = 1.0
    p = reflections[0]  # row 0 holds no reflection
    for i in range(1, size):
        u = reflections[i]
        _fill_zeros(p, 0)
        for j in range(i):
            _add_scaled(p, u[j], basis[j], i)
        for j in range(i):
            _add_scaled(basis[j], -u[j], p, i)
    for i in range(size):
        for j in range(i):
            basis[i, j], basis[j, i] = basis[j, i], basis[i, j]


@compile_inline
def _diagonalize_matrix(diagonal: Any, subdiagonal: Any, size: int, basis: Any) -> bool:
    """Run QR steps with Wilkinson's shift, and rotate `basis`. Return whether they converged."""
    last = size - 1
    for _ in range((MAX_STEPS + 1) * size):
        first = last
        while first > 0 and not _is_negligible(diagonal, subdiagonal, first):
            first -= 1
        if first == last:
            last -= 1
            if last <= 0:
                return True
            continue
        half_gap, coupling = (diagonal[last - 1] - diagonal[last]) / 2, subdiagonal[last]
        radius = math.copysign(math.sqrt(half_gap**2 + coupling**2), half_gap)
        shift = diagonal[last] - coupling**2 / (half_gap + radius)
        x, bulge = diagonal[first] - shift, subdiagonal[first + 1]
        for i in range(first, last):
            radius = math.sqrt(x * x + bulge * bulge)
            cosine, sine = (x / radius, bulge / radius) if radius else (1.0, 0.0)
            subdiagonal[i] = radius if i > first else 0.0
            term = sine * (diagonal[i + 1] - diagonal[i]) + 2 * cosine * subdiagonal[i + 1]
            diagonal[i] += sine * term
            diagonal[i + 1] -= sine * term
            x = subdiagonal[i + 1] = cosine * term - subdiagonal[i + 1]
            if i + 1 < last:
                bulge = sine * subdiagonal[i + 2]
                subdiagonal[i + 2] *= cosine
            upper, lower = view_rows(basis[i], LANES), view_rows(basis[i + 1], LANES)
            for j in range(_count_registers(size)):
                a, b = upper[j], lower[j]
                upper[j], lower[j] = cosine * a + sine * b, cosine * b - sine * a
    return size == 0


@compile_inline
def _is_negligible(diagonal: Any, subdiagonal: Any, i: int) -> bool:
    """A coupling below the rounding of its diagonal entries changes no shift, so it would stay."""
    return abs(subdiagonal[i]) <= EPSILON * max(0.5, abs(diagonal[i]) + abs(diagonal[i - 1]))


@compile_inline
def _sort_eigenpairs(values: Any, basis: Any, size: int) -> None:
    for i in range(size):
        lowest = i
        for j in range(i + 1, size):
            lowest = j if values[j] < values[lowest] else lowest
        values[i], values[lowest] = values[lowest], values[i]
        first, second = view_rows(basis[i], LANES), view_rows(basis[lowest], LANES)
        for j in range(_count_registers(size)):
            first[j], second[j] = second[j], first[j]


@compile_inline
def _set_null_vectors(label: Any, sqrt_mass: Any, size: int, values: Any, basis: Any) -> int:
    """Replace the lowest pairs by the exact one of each component, and return their number."""
    count = 0
    for root in range(size):
        if np.int64(label[root]) == root:
            volume = 0.0
            for node in range(size):
                basis[count, node] = sqrt_mass[node] if label[node] == label[root] else 0.0
                volume += basis[count, node] ** 2
            for node in range(size):
                basis[count, node] /= math.sqrt(volume)
            values[count] = 0.0
            count += 1
    return count


@compile_inline
def _is_tied(values: Any, index: int) -> bool:
    return values[index] - values[index - 1] <= TIE_RTOL * abs(values[index])


@compile_inline
def _extract_canonical_vector(
    basis: Any, first: int, last: int, label: Any, size: int, scratch: Any, vector: Any
) -> None:
    """Write the next canonical `vector` of the rows `first` to `last`, and remove it from them."""
    diagonal, component, largest = scratch[0], size, 0.0
    _fill_zeros(vector, 0)
    for node in range(size):
        diagonal[node] = 0.0
        for row in range(first, last):
            diagonal[node] += basis[row, node] ** 2
        if diagonal[node] > MIN_PIVOT:
            component = min(component, np.int64(label[node]))
    for node in range(size):
        diagonal[node] = diagonal[node] if np.int64(label[node]) == component else 0.0
        largest = max(largest, diagonal[node])
    pivot = 0
    while diagonal[pivot] < (1 - PIVOT_RTOL) * largest:
        pivot += 1
    scale = 1 / math.sqrt(diagonal[pivot])
    for row in range(first, last):
        _add_scaled(vector, scale * basis[row, pivot], basis[row], size)
    for row in range(first, last):
        _add_scaled(basis[row], -scale * basis[row, pivot], vector, size)
    for node in range(size):
        vector[node] = vector[node] if np.int64(label[node]) == component else 0.0


@compile_inline
def _add_scaled(out: Any, scale: float, x: Any, size: int) -> None:
    """Update the first `size` entries, and the rest of their last register."""
    out_lanes, x_lanes = view_rows(out, LANES), view_rows(x, LANES)
    for i in range(_count_registers(size)):
        out_lanes[i] += scale * x_lanes[i]


@compile_inline
def _fill_zeros(row: Any, start: int) -> None:
    for i in range(start, len(row)):
        row[i] = 0.0


@compile_inline
def _count_registers(size: int) -> int:
    return (size + LANE_COUNT - 1) // LANE_COUNT

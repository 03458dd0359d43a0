"""The symbolic and numeric kernels of a sparse Cholesky factorization by panels.

A panel's front is its own indices and the later ones that are adjacent to them when it is
eliminated. Each of its own indices stores a dense row of weights to the front. A pivot is the sum
of its row (Grassmann, Taksar and Heyman): without subtraction, any weight ratio is accurate.

Each thread takes a range of panels, and performs all updates of its own indices. An index that
depends on two ranges is *deferred*: one thread updates those in a second phase.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchflow.jit.compilation import compile_sparse_kernel, define_subroutine
from torchflow.jit.openmp import SparseKernel
from torchflow.jit.simd import create_zero, view_columns, view_rows
from torchflow.kernels._numba.launch import as_arrays
from torchflow.kernels.sparse_types import Csr
from torchflow.linalg.direct._numba import ordering

Array = Any
ONE = np.uint64(1)
SIMD_WIDTH = 16  # entries of a row that are computed at once
LANES = (0,) * SIMD_WIDTH
# The factor's entries and multiplications, relative to a product's cost, that beat multigrid.
BFS_LIMITS = 5.0, 150.0  # in one solve
DISSECTION_LIMITS = 16.0, 4000.0  # in a few dozen solves
EXACT_LIMITS = 2.0**25, 1.2e10  # in addition to those, in absolute terms; 4096 dense nodes fit
FIXED_OVERHEAD = 8000  # multigrid's cost per level beyond its entries
MAX_ENTRIES = 2.0**28


class FactorStructure(NamedTuple):
    permutation: Tensor  # the node at each index
    inverse_permutation: Tensor  # the index of each node
    panel_index: Tensor  # the panel of each index
    first: Tensor  # each panel's first index
    indptr: Tensor  # of the fronts
    fronts: Tensor
    offsets: Tensor  # of the panels' rows in the factor


def analyze_bfs_order(matrix: Csr) -> FactorStructure | None:
    """Return the factor's structure in BFS order, if one solve is faster than by multigrid."""
    if "bfs_structure" not in matrix.plans:
        limits = _compute_limits(matrix, BFS_LIMITS)
        # The envelope overstates the fill of cliques, and on dense graphs the true count is cheap.
        envelope = limits if matrix.num_entries < 32 * matrix.num_rows else (np.inf, np.inf)
        order = ordering.order_by_reverse_bfs
        matrix.plans["bfs_structure"] = _analyze_structure(matrix, order, envelope, limits)
    return matrix.plans["bfs_structure"]


def analyze_dissection_order(matrix: Csr) -> FactorStructure | None:
    """Return the structure in nested dissection order, if a few dozen solves amortize it."""
    limits = _compute_limits(matrix, DISSECTION_LIMITS)
    max_separator_size = int((limits[1] / 3) ** (1 / 3))  # a planar factor costs 3 s³ for size s
    return _analyze_structure(matrix, ordering.order_by_dissection, max_separator_size, limits)


def analyze_exact_order(matrix: Csr) -> FactorStructure | None:
    """Return any structure that takes seconds at most, for results that solves cannot give."""
    if "exact_structure" not in matrix.plans:
        entries, multiplications = _compute_limits(matrix, DISSECTION_LIMITS)
        limits = min(entries + EXACT_LIMITS[0], MAX_ENTRIES), multiplications + EXACT_LIMITS[1]
        analyze, max_separator_size = partial(_analyze_structure, matrix), int(limits[1] ** (1 / 3))
        matrix.plans["exact_structure"] = (
            analyze_bfs_order(matrix)
            or analyze(ordering.order_by_dissection, max_separator_size, limits)
            or analyze(ordering.order_by_reverse_bfs, limits, limits)
            or analyze(_order_leaves_first, (np.inf, np.inf), limits)
        )
    return matrix.plans["exact_structure"]


def _order_leaves_first(graph: Any, permutation: Array, is_panel_start: Array, limits: Any) -> bool:
    """Compute the reverse BFS order with one node in each panel, so that a tree has no fill-in."""
    is_within_limits = ordering.order_by_reverse_bfs(graph, permutation, is_panel_start, limits)
    is_panel_start[:] = True
    return is_within_limits


def _compute_limits(matrix: Csr, relative_limits: tuple[float, float]) -> tuple[float, float]:
    product_cost = matrix.num_entries + 4 * matrix.num_rows + FIXED_OVERHEAD
    return min(relative_limits[0] * product_cost, MAX_ENTRIES), relative_limits[1] * product_cost


def _analyze_structure(
    matrix: Csr, compute_order: Any, order_limit: Any, limits: tuple[float, float]
) -> FactorStructure | None:
    graph, size = as_arrays((matrix.indptr, matrix.indices)), matrix.num_rows
    permutation, is_panel_start = np.empty(size, np.uint32), np.zeros(size, np.bool_)
    if not compute_order(graph, permutation, is_panel_start, order_limit):
        return None
    inverse_permutation = np.empty_like(permutation)
    inverse_permutation[permutation] = np.arange(size, dtype=np.uint32)
    panel_index = is_panel_start.cumsum(dtype=np.uint32) - 1
    node_panel = panel_index.take(inverse_permutation)
    first = np.append(is_panel_start.nonzero()[0], size)
    sizes, no_fronts = np.zeros(len(first) - 1, np.int64), permutation[:0]

    def trace_fronts(cursor: Array, fronts: Array, max_entries: float) -> bool:
        inputs = graph, permutation, node_panel, panel_index, cursor, fronts, max_entries
        return _trace_fronts(*inputs, np.zeros(len(cursor), np.uint32), np.full(len(cursor), -1))

    if not trace_fronts(sizes, no_fronts, limits[0] / ordering.THIN_PANEL):
        return None
    entries = sizes * np.diff(first)
    indptr, offsets = np.append(0, sizes.cumsum()), np.append(0, entries.cumsum())
    if offsets[-1] > limits[0] or (entries * (sizes / 2)).sum() > limits[1]:
        return None
    fronts = np.empty(indptr[-1], np.uint32)
    trace_fronts(indptr[:-1].copy(), fronts, np.inf)
    arrays = permutation, inverse_permutation, panel_index, first, indptr, fronts, offsets
    return FactorStructure(*(torch.from_numpy(each.view(f"i{each.itemsize}")) for each in arrays))


@compile_sparse_kernel
def mark_deferred(structure: Any, ranges: Array, is_deferred: Array) -> int:
    """Mark the deferred panels in `is_deferred`, and return their entry count."""
    panel_index, first, entries = structure[2], structure[3], 0
    for low, high in ranges:
        for panel in range(np.int64(low), np.int64(high)):
            start, count, front, _ = get_panel(structure, panel)
            if is_deferred[start]:
                is_deferred[start : start + count], entries = True, entries + count * front.size
            if front.size > count and (is_deferred[start] or panel_index[front[count]] >= high):
                is_deferred[first[panel_index[front[count]]]] = True
    return entries


@compile_sparse_kernel
def _trace_fronts(
    graph: Any,
    permutation: Array,
    node_panel: Array,
    panel_index: Array,
    cursor: Array,
    fronts: Array,
    remaining_entries: float,
    parent: Array,
    last_added: Array,
) -> bool:
    """Add each index to the fronts that contain it, or only count if `fronts` is empty.

    Those lie on the paths from its neighbours' panels up to its own, in the elimination tree.
    """
    indptr, indices = graph
    for p in range(permutation.size):
        node, current_panel = permutation[p], panel_index[p]
        entry, stop, panel = np.uint64(indptr[node]), np.uint64(indptr[node + ONE]), current_panel
        while True:
            while last_added[panel] != p:
                if fronts.size:
                    fronts[cursor[panel]] = p
                cursor[panel], last_added[panel] = cursor[panel] + 1, p
                remaining_entries = remaining_entries - 1
                if panel != current_panel:
                    parent[panel] = parent[panel] if parent[panel] else current_panel
                    panel = parent[panel]
            while entry < stop and last_added[panel] == p:
                panel, entry = min(current_panel, node_panel[indices[entry]]), entry + ONE
            if last_added[panel] == p:
                break
        if remaining_entries < 0:
            return False
    return True


@define_subroutine
def get_panel(structure: Any, panel: int) -> tuple[int, int, Array, int]:
    """Return the panel's first index, index count, front, and offset in the factor."""
    _, _, _, first, indptr, fronts, offsets = structure
    start, front = np.int64(first[panel]), fronts[indptr[panel] : indptr[panel + 1]]
    return start, np.int64(first[panel + 1]) - start, front, np.int64(offsets[panel])


@define_subroutine
def _get_phase_range(front: Array, phase_mask: Any) -> tuple[int, int]:
    """Return the range of `front` that belongs to the phase. Deferred indices come last."""
    is_deferred, is_deferred_phase = phase_mask
    boundary = front.size
    while boundary and is_deferred[front[boundary - 1]]:
        boundary -= 1
    return (boundary, front.size) if is_deferred_phase else (0, boundary)


@SparseKernel
def factorize_panels(
    matrix: Any,
    ground: Array,
    structure: Any,
    factor: Array,
    inverse_pivot: Array,
    phase_mask: Any,
    column: Array,
    target_column: Array,
    updates: Array,
    multipliers: Array,
    first: int,
    stop: int,
) -> None:
    """Factorize the panels: add to each row of a front the updates from the earlier pivots."""
    indptr, indices, values = matrix
    permutation, inverse_permutation, panel_index = structure[:3]
    for panel in range(np.int64(first), np.int64(stop)):
        start, count, front, origin = get_panel(structure, panel)
        (low, high), size, target = _get_phase_range(front, phase_mask), front.size, -1
        target_start, target_front, target_origin = start, front, origin
        if low == 0 < high:
            for j in range(size):
                column[front[j]] = j
            for p in range(start, start + count):
                row = np.uint64(origin + (p - start) * size)
                for entry in range(indptr[permutation[p]], indptr[permutation[p] + ONE]):
                    if inverse_permutation[indices[entry]] > p:
                        factor[row + column[inverse_permutation[indices[entry]]]] += values[entry]
        for j in range(low, high):
            p, earlier_count = np.int64(front[j]), min(j, count)
            for i in range(earlier_count):
                weight = factor[np.uint64(origin + i * size + j)]
                multipliers[i] = weight * inverse_pivot[np.uint64(start + i)]
                ground[p] += multipliers[i] * ground[np.uint64(start + i)]
            for k in range(j + 1, size, SIMD_WIDTH):
                weights = view_columns(factor, LANES, origin + k, size)
                total = create_zero(weights)
                for i in range(np.uint64(earlier_count)):
                    total += multipliers[i] * weights[i]
                view_columns(updates, LANES, k, 0)[0] = total

            if panel_index[p] != target:
                target, cursor = np.int64(panel_index[p]), 0
                target_start, _, target_front, target_origin = get_panel(structure, target)
                for k in range(j, size):
                    while target_front[cursor] != front[k]:
                        cursor += 1
                    target_column[k] = cursor
            row = np.uint64(target_origin + (p - target_start) * target_front.size)
            pivot = ground[p]
            for k in range(np.uint64(j + 1), np.uint64(size)):
                factor[row + target_column[k]] += updates[k]
            if j < count:
                for k in range(np.uint64(j + 1), np.uint64(size)):
                    pivot += factor[row + k]
                inverse_pivot[p] = 1 / pivot if pivot > 1e-300 else 0.0


@SparseKernel
def permute_rows(
    permutation: Array, source: Array, target: Array, width: Any, start: int, stop: int
) -> None:
    b, y = view_rows(source, width), view_rows(target, width)
    for p in range(start, stop):
        y[p] = b[permutation[p]]


@SparseKernel
def substitute_forward(
    structure: Any,
    factor: Array,
    inverse_pivot: Array,
    block: Array,
    width: Any,
    phase_mask: Any,
    first: int,
    stop: int,
) -> None:
    y = view_rows(block, width)
    for panel in range(np.int64(first), np.int64(stop)):
        start, count, front, origin = get_panel(structure, panel)
        low, high = _get_phase_range(front, phase_mask)
        for j in range(low, high):
            total = y[front[j]]
            for i in range(min(j, count)):
                total += factor[np.uint64(origin + i * front.size + j)] * y[start + i]
            y[front[j]] = inverse_pivot[front[j]] * total if j < count else total


@SparseKernel
def substitute_backward(
    structure: Any,
    factor: Array,
    inverse_pivot: Array,
    block: Array,
    width: Any,
    result: Array,
    phase_mask: Any,
    first: int,
    stop: int,
) -> None:
    permutation, (is_deferred, is_deferred_phase) = structure[0], phase_mask
    y, out = view_rows(block, width), view_rows(result, width)
    for panel in range(np.int64(stop) - 1, np.int64(first) - 1, -1):
        start, count, front, origin = get_panel(structure, panel)
        for i in range(count - 1 if is_deferred[start] == is_deferred_phase else -1, -1, -1):
            total, row = create_zero(y), origin + i * front.size
            for j in range(front.size - 1, i, -1):
                total += factor[np.uint64(row + j)] * y[front[np.uint64(j)]]
            x_i = y[start + i] + inverse_pivot[start + i] * total
            y[start + i] = out[permutation[start + i]] = x_i

"""Return probabilities in Numba, for a panel of consecutive start nodes at a time.

Step j of a closed walk of at most K steps is within min(j, K - j) arcs of its start. So a panel
copies the ball of radius K / 2 in breadth-first order, and each step takes a prefix of its rows.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.jit import memory
from torchflow.jit.compilation import compile_inline
from torchflow.jit.openmp import ParallelKernel, get_thread_count
from torchflow.jit.simd import create_zero, sum_lanes, view_columns
from torchflow.kernels._numba.launch import as_arrays
from torchflow.linalg.sparse_operator import SparseOperator

WIDTH = 16
LANES = (0,) * WIDTH
ONE = np.uint64(1)
MAX_ENTRIES_PER_CALL = 2**30  # for each thread, between checks for Ctrl-C


def compute_diagonals(
    operator: SparseOperator, num_steps: int, report: Callable[[float], object]
) -> Tensor:
    """Return the (n, num_steps) diagonals of the powers of `operator`, whose `diagonal` is 0."""
    out = memory.allocate_array((len(operator.diagonal), num_steps), torch.float64)
    _run_panels(operator, out, False, report)
    return out


def compute_gradient(operator: SparseOperator, gradient: Tensor) -> Tensor:
    """Return the gradient in `operator.values`, given that in `compute_diagonals`."""
    return _run_panels(operator, gradient.contiguous(), True, lambda _: None).sum(0)


def _run_panels(
    operator: SparseOperator,
    diagonals: Tensor,
    is_backward: bool,
    report: Callable[[float], object],
) -> Tensor:
    """Run the kernel on all panels, and return each thread's part of the gradient."""
    (node_count, num_steps), entry_count = diagonals.shape, len(operator.values)
    panel_count, max_work = -(-node_count // WIDTH), (entry_count + node_count) * num_steps
    thread_count = get_thread_count(WIDTH * max_work, WIDTH * max_work)
    matrices = operator.matrix.entries, operator.transposed_matrix.entries
    shared = as_arrays((*matrices, diagonals, is_backward))
    gradients = diagonals.new_zeros(thread_count, entry_count * is_backward)
    workspaces = (
        np.zeros((thread_count, 3, node_count + 1), np.uint32),
        np.empty((thread_count, 2, entry_count), np.uint32),
        np.empty((thread_count, entry_count)),
        as_arrays(gradients),
    )
    call_length = thread_count * max(4, MAX_ENTRIES_PER_CALL // (max_work + 1))
    for first in range(0, panel_count, call_length):
        stop = min(first + call_length, panel_count)
        bounds = np.linspace(first, stop, thread_count + 1).astype(np.uint64)
        _walk_panels.bind(np.stack((bounds[:-1], bounds[1:]), 1), shared, workspaces)()
        report(stop / panel_count)
    return gradients


@ParallelKernel
def _walk_panels(
    matrix: Any,
    transposed: Any,
    diagonals: Any,
    is_backward: bool,
    node_arrays: Any,
    entry_arrays: Any,
    values: Any,
    gradient: Any,
    start: int,
    stop: int,
) -> None:
    """Write `diagonals`, or if `is_backward` read their gradient and add to `gradient`."""
    node_count, num_steps = diagonals.shape
    local_index, nodes = node_arrays[0], node_arrays[1]  # the index is from 1, and 0 outside
    ball = node_arrays[2], entry_arrays[0], values, entry_arrays[1]
    level_ends, blocks = np.empty(num_steps // 2 + 1, np.int64), np.empty(0)
    slot_count = num_steps + 1 if is_backward else 2
    for panel in range(start, stop):
        first = np.int64(panel) * WIDTH
        source_count = min(WIDTH, node_count - first)
        size = _search_ball(matrix, transposed, first, source_count, local_index, nodes, level_ends)
        _copy_ball(matrix, nodes, size, local_index, ball)
        stride = size * WIDTH
        if len(blocks) < (slot_count + 2) * stride:
            blocks = np.empty((slot_count + 2) * stride * 5 // 4)
        blocks[: slot_count * stride] = 0
        for source in range(source_count):
            blocks[source * (WIDTH + 1)] = 1
        for j in range(1, num_steps + 1):
            x = view_columns(blocks, LANES, (j - 1) % slot_count * stride, WIDTH)
            offset = j % slot_count * stride
            out = view_columns(blocks, LANES, offset, WIDTH)
            _multiply_prefix(ball, level_ends[min(j, num_steps - j)], x, out)
            for source in range(0 if is_backward else source_count):
                diagonals[first + source, j - 1] = blocks[offset + source * (WIDTH + 1)]
        if is_backward:
            sources = diagonals[first : first + source_count]
            _backpropagate_walks(ball, level_ends, blocks, stride, sources, gradient)


@compile_inline
def _search_ball(
    matrix: Any,
    transposed: Any,
    first: int,
    source_count: int,
    local_index: Any,
    nodes: Any,
    level_ends: Any,
) -> int:
    """List the nodes by their distance from the sources, along arcs in either direction."""
    for source in range(source_count):
        nodes[source], local_index[first + source] = first + source, source + 1
    begin, size, level_ends[0] = 0, source_count, source_count
    for level in range(1, len(level_ends)):
        for position in range(begin, level_ends[level - 1]):
            size = _append_neighbors(matrix, nodes[position], local_index, nodes, size)
            size = _append_neighbors(transposed, nodes[position], local_index, nodes, size)
        begin, level_ends[level] = level_ends[level - 1], size
    return size


@compile_inline
def _append_neighbors(matrix: Any, node: Any, local_index: Any, nodes: Any, size: int) -> int:
    indptr, indices, _ = matrix
    for entry in range(indptr[node], indptr[node + ONE]):
        if not local_index[indices[entry]]:
            nodes[size], local_index[indices[entry]] = indices[entry], size + 1
            size += 1
    return size


@compile_inline
def _copy_ball(matrix: Any, nodes: Any, size: int, local_index: Any, ball: Any) -> None:
    """Copy the entries between `nodes[:size]` to `ball`, and reset `local_index`."""
    (indptr, indices, values), (ball_indptr, ball_indices, ball_values, origins) = matrix, ball
    entry_count = 0
    for row in range(size):
        for entry in range(indptr[nodes[row]], indptr[nodes[row] + ONE]):
            index = local_index[indices[entry]]
            if index:
                ball_indices[entry_count], origins[entry_count] = index - 1, entry
                ball_values[entry_count] = values[entry]
                entry_count += 1
        ball_indptr[row + 1] = entry_count
    for row in range(size):
        local_index[nodes[row]] = 0


@compile_inline
def _multiply_prefix(ball: Any, row_count: int, x: Any, out: Any) -> None:
    indptr, indices, values, _ = ball
    for row in range(np.uint64(row_count)):
        total = create_zero(x)
        for entry in range(indptr[row], indptr[row + ONE]):
            total += values[entry] * x[indices[entry]]
        out[row] = total


@compile_inline
def _backpropagate_walks(
    ball: Any, level_ends: Any, blocks: Any, stride: int, sources: Any, gradient: Any
) -> None:
    """Run the adjoint steps in the two slots of `blocks` that follow the walk's."""
    (indptr, indices, values, origins), num_steps = ball, sources.shape[1]
    first_adjoint = (num_steps + 1) * stride
    blocks[first_adjoint : first_adjoint + 2 * stride] = 0
    for j in range(num_steps, 0, -1):
        offset = first_adjoint + j % 2 * stride
        for source in range(len(sources)):
            blocks[offset + source * (WIDTH + 1)] += sources[source, j - 1]
        adjoint = view_columns(blocks, LANES, offset, WIDTH)
        earlier = view_columns(blocks, LANES, first_adjoint + (j - 1) % 2 * stride, WIDTH)
        x = view_columns(blocks, LANES, (j - 1) * stride, WIDTH)
        # The rows beyond this prefix are never read again.
        for row in range(np.uint64(level_ends[min(j, num_steps - j)])):
            row_adjoint, adjoint[row] = adjoint[row], 0.0
            for entry in range(indptr[row], indptr[row + ONE]):
                gradient[origins[entry]] += sum_lanes(row_adjoint * x[indices[entry]])
                earlier[indices[entry]] += values[entry] * row_adjoint

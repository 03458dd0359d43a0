"""Sequential elimination of nodes with one or two edges.

No row is rewritten. An eliminated node records its two neighbours, and an entry that points to it
is later resolved through that record to the opposite neighbour. The *source* of a weight is its
entry in the matrix or, for a series edge, the entry count plus the step that created it.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchflow.jit.compilation import compile_sparse_kernel, define_subroutine
from torchflow.jit.simd import view_rows
from torchflow.kernels._numba.launch import as_arrays, get_simd_width
from torchflow.kernels.backend import Backend
from torchflow.kernels.sparse_types import BoundKernel, Csr, Laplacian

Array = Any
ONE = np.uint64(1)
ELIMINATED_FLAG = np.uint32(2**31)  # the state is an elimination step, and not a degree
LEAF = np.uint32(2**32 - 1)  # the state of a node that was eliminated with one neighbour
NODE, FIRST, SECOND = range(3)  # a step's nodes; a leaf's neighbour is both first and second
INVERSE_PIVOT, FIRST_MULTIPLIER, SECOND_MULTIPLIER, SERIES_WEIGHT = range(4)


class _Schedule(NamedTuple):
    """The steps of an elimination. They depend only on the pattern, whose `plans` cache them."""

    nodes: Tensor  # (steps, 3)
    sources: Tensor  # (steps, 2) of the weights to the first and second neighbour
    kept: Tensor
    core: Csr  # whose values are sources


def eliminate_nodes(matrix: Laplacian, backend: Backend) -> tuple[Laplacian, Tensor, Any]:
    """Return the Schur complement, the nodes that it keeps, and the records of the others.

    The second call on a pattern stores its schedule, which later calls repeat without a search.
    """
    adjacency, size, plans = matrix.adjacency, matrix.size, matrix.adjacency.plans
    allocate = partial(backend.allocate_buffer, device=matrix.shift.device)
    shift = allocate((size,), torch.float64).copy_(matrix.shift)
    if schedule := plans.get("elimination"):
        nodes, sources, kept, pattern = schedule
        records = nodes, allocate((len(nodes), 4), torch.float64)
        core = pattern.with_values(allocate((pattern.num_entries,), torch.float64))
        arguments = adjacency.values, sources, pattern.values, shift, records, core.values
        _repeat_steps(*as_arrays(arguments))
        return Laplacian(core, backend.gather_values(shift, kept)), kept, records

    is_reused = "elimination" in plans
    state = torch.diff(adjacency.indptr, out=allocate((size,), torch.int32))
    records = allocate((size, 3), torch.int32), allocate((size, 4), torch.float64)
    sources = allocate((size * is_reused, 2), torch.int32)
    step_count, entry_count = _select_steps(*as_arrays((adjacency, shift, state, records, sources)))
    records, size = (records[0][:step_count], records[1][:step_count]), size - step_count

    lengths = size, size + 1, entry_count, entry_count * is_reused
    kept, indptr, indices, core_sources = (allocate((n,), torch.int32) for n in lengths)
    core = Csr(indptr, indices, allocate((entry_count,), torch.float64), size)
    _gather_core(*as_arrays((adjacency, state, records, kept, core, core_sources)))
    schedule = _Schedule(records[0], sources, kept, core.with_values(core_sources))
    plans["elimination"] = schedule if is_reused else None
    return Laplacian(core, backend.gather_values(shift, kept)), kept, records


def bind_substitutions(
    records: Any, kept: Tensor | None, block: Tensor, core: Tensor
) -> tuple[BoundKernel, BoundKernel]:
    """Return the forward substitution from `block` to `core`, and the back substitution."""
    arguments = as_arrays((records, kept, block, core, get_simd_width(block)))
    return partial(_substitute_forward, *arguments), partial(_substitute_backward, *arguments)


@define_subroutine
def _resolve_entry(node: int, entry: int, matrix: Any, state: Array, records: Any) -> Any:
    """Return the current endpoint of `entry`, or `node` if it is removed, its weight and source."""
    (_, indices, values), (nodes, coefficients) = matrix, records
    neighbor, weight, source = indices[entry], values[entry], np.uint32(entry)
    while state[neighbor] >= ELIMINATED_FLAG:
        if state[neighbor] == LEAF:
            return node, weight, source
        step = state[neighbor] - ELIMINATED_FLAG
        neighbor = nodes[step, FIRST] ^ nodes[step, SECOND] ^ node
        weight, source = coefficients[step, SERIES_WEIGHT], np.uint32(values.size + np.int64(step))
    return neighbor, weight, source


@define_subroutine
def _run_step(step: int, first: float, second: float, shift: Array, records: Any) -> None:
    """Eliminate the step's node, whose weights are `first` and `second`. Nothing is subtracted."""
    nodes, coefficients = records
    node_shift = shift[nodes[step, NODE]]
    pivot = first + second + node_shift
    inverse = 1 / pivot if pivot > 0 else 0.0
    coefficients[step, INVERSE_PIVOT] = inverse
    coefficients[step, FIRST_MULTIPLIER] = first * inverse
    coefficients[step, SECOND_MULTIPLIER] = second * inverse
    coefficients[step, SERIES_WEIGHT] = first * inverse * second
    if node_shift:
        shift[nodes[step, FIRST]] += first * inverse * node_shift
        shift[nodes[step, SECOND]] += second * inverse * node_shift


@compile_sparse_kernel
def _select_steps(matrix: Any, shift: Array, state: Array, records: Any, sources: Array) -> Any:
    """Run the steps, and fill `sources` unless it is empty. Return the step and entry counts."""
    (indptr, indices, _), nodes = matrix, records[0]
    step, entry_count = 0, indices.size
    # Leaves go first, as they add no indirection; trees are mostly numbered from the root.
    for visit in range(-state.size, state.size):
        start, max_degree = (-1 - visit, 1) if visit < 0 else (visit, 2)
        node = np.uint32(start)
        while 0 < state[node] <= max_degree:
            first, second, first_weight, second_weight = node, node, 0.0, 0.0
            first_source = second_source = np.uint32(indices.size + step)  # has weight 0
            for entry in range(indptr[node], indptr[node + ONE]):
                neighbor, weight, source = _resolve_entry(node, entry, matrix, state, records)
                if neighbor != node:
                    first, second = np.uint32(neighbor), first
                    first_weight, second_weight = weight, first_weight
                    first_source, second_source = source, first_source
            second = first if second == node else second
            nodes[step, NODE], nodes[step, FIRST], nodes[step, SECOND] = node, first, second
            if len(sources):
                sources[step, 0], sources[step, 1] = first_source, second_source
            _run_step(np.uint64(step), first_weight, second_weight, shift, records)
            removed_count = state[node] if first == second else np.uint32(0)
            state[first] -= removed_count
            entry_count -= np.int64(state[node] + removed_count)
            state[node], step = LEAF if first == second else ELIMINATED_FLAG + step, step + 1
            if (first > start) == (visit < 0):  # the scan has passed it
                node = first
    return step, entry_count


@compile_sparse_kernel
def _gather_core(
    matrix: Any, state: Array, records: Any, kept: Array, core: Any, sources: Array
) -> None:
    indptr, (offsets, columns, weights) = matrix[0], core
    size = cursor = offsets[0] = 0
    for node in range(state.size):
        if state[node] < ELIMINATED_FLAG:
            kept[size], state[node], size = node, size, size + 1
    for row, node in enumerate(kept):
        for entry in range(indptr[node], indptr[node + ONE]):
            neighbor, weight, source = _resolve_entry(node, entry, matrix, state, records)
            if neighbor != node:
                if sources.size:
                    sources[cursor] = source
                columns[cursor], weights[cursor], cursor = state[neighbor], weight, cursor + 1
        offsets[row + 1] = cursor


@define_subroutine
def _get_weight(source: int, values: Array, coefficients: Array) -> float:
    """Return the weight at `source`. Both candidates are loaded, to avoid a branch."""
    index, size = np.uint64(source), np.uint64(values.size)
    original = values[min(index, size - ONE)]
    series = coefficients[max(index, size) - size, SERIES_WEIGHT]
    return original if index < size else series


@compile_sparse_kernel
def _repeat_steps(
    values: Array, sources: Array, core_sources: Array, shift: Array, records: Any, out: Array
) -> None:
    """Run the recorded steps on new `values`, and write the core's weights to `out`."""
    coefficients = records[1]
    for step in range(np.uint64(len(coefficients))):
        coefficients[step, SERIES_WEIGHT] = 0
        first = _get_weight(sources[step, 0], values, coefficients)
        second = _get_weight(sources[step, 1], values, coefficients)
        _run_step(step, first, second, shift, records)
    for entry in range(np.uint64(out.size)):
        out[entry] = _get_weight(core_sources[entry], values, coefficients)


@compile_sparse_kernel
def _substitute_forward(records: Any, kept: Array, block: Array, core: Array, width: Any) -> None:
    nodes, coefficients = records
    b, reduced = view_rows(block, width), view_rows(core, width)
    for step in range(len(nodes)):
        b_i = b[nodes[step, NODE]]
        b[nodes[step, FIRST]] += coefficients[step, FIRST_MULTIPLIER] * b_i
        b[nodes[step, SECOND]] += coefficients[step, SECOND_MULTIPLIER] * b_i
    for row, node in enumerate(kept):
        reduced[row] = b[node]


@compile_sparse_kernel
def _substitute_backward(records: Any, kept: Array, block: Array, core: Array, width: Any) -> None:
    nodes, coefficients = records
    x, reduced = view_rows(block, width), view_rows(core, width)
    for row, node in enumerate(kept):
        x[node] = reduced[row]
    for step in range(len(nodes) - 1, -1, -1):
        x[nodes[step, NODE]] = (
            coefficients[step, INVERSE_PIVOT] * x[nodes[step, NODE]]
            + coefficients[step, FIRST_MULTIPLIER] * x[nodes[step, FIRST]]
            + coefficients[step, SECOND_MULTIPLIER] * x[nodes[step, SECOND]]
        )

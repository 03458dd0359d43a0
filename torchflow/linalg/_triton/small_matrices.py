# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The Triton versions of `linalg.small_matrices`, with one program for each matrix.

A program updates its matrix in place, ROWS rows at a time, which keeps it in the cache and needs
few registers at any size. A barrier separates each write from the reads before and after it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchflow.kernels import BoundKernel
from torchflow.kernels._triton import launch
from torchflow.kernels._triton.graph_kernels import compile_kernel
from torchflow.linalg.small_constants import SAFE_WEIGHTS, WeightStatus

MIN_WEIGHT, MAX_WEIGHT = map(tl.constexpr, SAFE_WEIGHTS)
ZERO = tl.constexpr(WeightStatus.ZERO.value)
UNSUPPORTED = tl.constexpr(WeightStatus.UNSUPPORTED.value)
BLOCK = 256
MIN_TILE_SIZE = 32  # so that few sizes are compiled
TILE_ELEMENTS = 512
MAX_REGISTERS = 168  # without a limit, ptxas spills a few registers to reach a rounder count


def rank_nodes(
    edges: Tensor, weight: Tensor, batch: Tensor, num_graphs: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ranks, the sizes, and a tensor of the largest size and the `WeightStatus`."""
    batch = batch.contiguous()
    rank = torch.searchsorted(batch, batch)
    summary, sizes = batch.new_zeros(2 + num_graphs).split((2, num_graphs))
    inputs = edges.contiguous(), weight.contiguous(), batch
    counts = len(batch), len(weight), num_graphs
    grid = (triton.cdiv(max(counts[:2]), BLOCK),)
    launch.bind_kernel(check_batch, grid, *inputs, rank, sizes, summary, *counts, BLOCK=BLOCK)()
    return rank, sizes, summary


def label_components(adjacency: Tensor, sizes: Tensor) -> Tensor:
    label = sizes.new_empty(adjacency.shape[:2])
    bind_per_matrix(propagate_labels, adjacency.contiguous(), sizes, label)()
    return label


def invert_laplacians(
    adjacency: Tensor, sizes: Tensor, shift: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    inverses, condition = adjacency.new_empty(adjacency.shape), adjacency.new_empty(len(sizes))
    bind_per_matrix(invert_grounded, adjacency.contiguous(), sizes, shift, inverses, condition)()
    return inverses, condition


def bind_per_matrix(kernel: Any, matrices: Tensor, *arguments: Any, **options: Any) -> BoundKernel:
    """Bind `kernel(matrices, *arguments, width, ROWS, SIZE)` with one program for each matrix."""
    count, width, _ = matrices.shape
    size = max(MIN_TILE_SIZE, triton.next_power_of_2(width))
    options |= {"ROWS": TILE_ELEMENTS // size, "SIZE": size, "maxnreg": MAX_REGISTERS}
    return launch.bind_kernel(kernel, (count,), matrices, *arguments, width, **options)


@compile_kernel
def check_batch(
    edges,
    weights,
    batch,
    ranks,
    sizes,
    summary,
    num_nodes,
    num_edges,
    num_graphs,
    BLOCK: tl.constexpr,
):
    """`ranks` holds the first node of each node's graph on entry. The atomics take maxima."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_node, is_edge = index < num_nodes, index < num_edges
    graph = tl.load(batch + index, is_node, 0)
    next_graph = tl.load(batch + index + 1, index + 1 < num_nodes, num_graphs)
    is_valid = (graph >= 0) & (graph < num_graphs) & (graph <= next_graph)
    rank = tl.where(is_node, index - tl.load(ranks + index, is_node, 0), 0)
    tl.store(ranks + index, rank, is_node)
    tl.store(sizes + graph, rank + 1, is_node & is_valid & (graph < next_graph))

    u, v = tl.load(edges + index, is_edge, 0), tl.load(edges + num_edges + index, is_edge, 0)
    is_in_range = (tl.minimum(u, v) >= 0) & (tl.maximum(u, v) < num_nodes)
    is_valid &= tl.load(batch + u, is_in_range, 0) == tl.load(batch + v, is_in_range, 1)
    weight = tl.load(weights + index, is_edge, 1)
    is_valid &= (weight == 0) | ((weight >= MIN_WEIGHT) & (weight <= MAX_WEIGHT))
    status = tl.where(is_valid, tl.where(weight == 0, ZERO, 0), UNSUPPORTED)
    tl.atomic_max(summary, tl.max(rank, 0) + 1, sem="relaxed")
    tl.atomic_max(summary + 1, tl.max(status, 0).to(tl.int64), sem="relaxed")


@compile_kernel
def propagate_labels(adjacency, sizes, labels, width, ROWS: tl.constexpr, SIZE: tl.constexpr):
    graph, column = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    adjacency, labels = adjacency + graph * width * width, labels + graph * width
    size, label, change_count = tl.load(sizes + graph).to(tl.int32), column, 1
    while change_count > 0:
        tl.store(labels + column, label, column < width)
        tl.debug_barrier()
        previous, first = label, 0
        while first < size:
            row = first + tl.arange(0, ROWS)[:, None]
            weights = tl.load(adjacency + row * width + column, (row < size) & (column < size), 0)
            neighbor_label = tl.load(labels + row, row < size, 0).to(tl.int32)
            label = tl.minimum(label, tl.min(tl.where(weights > 0, neighbor_label, SIZE), 0))
            first += ROWS
        change_count = tl.sum((label != previous).to(tl.int32), 0)
        tl.debug_barrier()


@triton.jit
def copy_weights(adjacency, shifts, matrix, width, ROWS: tl.constexpr, SIZE: tl.constexpr):
    """Copy the weights to `matrix`, with `shifts` or 0 as the diagonal. Return the column sums."""
    column, sums, first = tl.arange(0, SIZE), tl.zeros((SIZE,), tl.float64), 0
    while first < width:
        row = first + tl.arange(0, ROWS)[:, None]
        offsets, inside = row * width + column, (row < width) & (column < width)
        weights = tl.load(adjacency + offsets, inside & (row != column), 0)
        if shifts is not None:
            weights = tl.where(row == column, tl.load(shifts + row, row < width, 0), weights)
        tl.store(matrix + offsets, weights, inside)
        sums, first = sums + tl.sum(weights, 0), first + ROWS
    tl.debug_barrier()
    return sums


@triton.jit
def eliminate_node(matrix, node, row_count, width, ROWS: tl.constexpr, SIZE: tl.constexpr):
    """Take a Gauss-Jordan step on the magnitudes of the entries in the first `row_count` rows.

    The later nodes are already eliminated, and the diagonal holds the shifts of the others. The
    pivot is a sum of conductances, so nothing is subtracted, and it is exactly 0 at the lowest node
    of a component without a shift. Returns it with the node's row, which the caller overwrites.
    """
    column, pivot_row = tl.arange(0, SIZE), matrix + node * width
    weights, shift = tl.load(pivot_row + column, column < width, 0), tl.load(pivot_row + node)
    pivot = tl.sum(tl.where(column <= node, weights, 0), 0)
    reciprocal, first = tl.where(pivot > 0, 1 / pivot, 0), 0
    weights = tl.where(column == node, 1, weights)
    while first < row_count:
        row = first + tl.arange(0, ROWS)[:, None]
        is_updated = (row < row_count) & (row != node)
        fraction = tl.load(pivot_row + row, is_updated, 0) * reciprocal
        pointers, inside = matrix + row * width + column, is_updated & (column < width)
        entries = tl.load(pointers, inside & (column != node), 0)
        entries += fraction * tl.where((row == column) & (row < node), shift, weights)
        tl.store(pointers, entries, inside)
        first += ROWS
    tl.debug_barrier()
    return pivot, weights


@compile_kernel
def invert_grounded(
    adjacency, sizes, shifts, inverses, conditions, width, ROWS: tl.constexpr, SIZE: tl.constexpr
):
    graph, column = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    adjacency, matrix = adjacency + graph * width * width, inverses + graph * width * width
    if shifts is not None:
        shifts += graph * width
    diagonal = copy_weights(adjacency, shifts, matrix, width, ROWS, SIZE)
    size = tl.load(sizes + graph).to(tl.int32)
    node = size - 1
    while node >= 0:
        pivot, weights = eliminate_node(matrix, node, size, width, ROWS, SIZE)
        weights *= tl.where(pivot > 0, 1 / pivot, 0)
        tl.store(matrix + node * width + column, weights, column < width)
        tl.debug_barrier()
        node -= 1
    inverse_diagonal = tl.load(matrix + column * (width + 1), column < size, 0)
    tl.store(conditions + graph, tl.sum(diagonal * inverse_diagonal, 0))

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The two passes over the nodes in a stage of `ParallelElimination`, which defines them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchflow.kernels._triton.graph_kernels import compile_kernel, get_block
from torchflow.kernels._triton.setup import launch_kernel
from torchflow.kernels.sparse_types import Csr, Laplacian


def mask_kept_nodes(adjacency: Csr) -> Tensor:
    is_kept = adjacency.indptr.new_empty(adjacency.num_rows, dtype=torch.bool)
    launch_kernel(select_kept_nodes, adjacency.indptr, adjacency.indices, is_kept, len(is_kept))
    return is_kept


def build_prolongation(matrix: Laplacian, is_kept: Tensor, rank: Tensor) -> tuple[Tensor, Tensor]:
    adjacency, size = matrix.adjacency, matrix.size
    columns, values = rank.new_empty(size, 3), matrix.shift.new_empty(size, 3)
    entries = adjacency.indptr, adjacency.indices, adjacency.values, matrix.shift.contiguous()
    launch_kernel(fill_prolongation, *entries, is_kept, rank, columns, values, size)
    return columns, values


@triton.jit
def _get_priority(indptr, node, inside):
    length = tl.load(indptr + node + 1, inside, 0) - tl.load(indptr + node, inside, 0)
    node = node.to(tl.int64)
    priority = (node * 0x9E3779B1) & 0xFFFFFFFF | (node & 1) << 32
    return tl.where(length == 1, priority | 1 << 33, tl.where(length == 2, priority, -1))


@compile_kernel
def select_kept_nodes(indptr, indices, is_kept, size, BLOCK: tl.constexpr):
    node, inside = get_block(size, BLOCK)
    priority = _get_priority(indptr, node, inside)
    is_low = priority >= 0
    first = tl.load(indices + tl.load(indptr + node, is_low, 0), is_low, 0)
    second = tl.load(indices + tl.load(indptr + node + 1, is_low, 1) - 1, is_low, 0)
    neighbor_max = tl.maximum(
        _get_priority(indptr, first, is_low), _get_priority(indptr, second, is_low)
    )
    tl.store(is_kept + node, priority <= neighbor_max, inside)


@compile_kernel
def fill_prolongation(
    indptr, indices, weights, shift, is_kept, rank, columns, values, size, BLOCK: tl.constexpr
):
    node, inside = get_block(size, BLOCK)
    is_eliminated = tl.load(is_kept + node, inside, 1) == 0
    first = tl.load(indptr + node, is_eliminated, 0)
    last = tl.load(indptr + node + 1, is_eliminated, 1) - 1
    has_second = last > first
    first_weight = tl.load(weights + first, is_eliminated, 0)
    second_weight = tl.load(weights + last, has_second, 0)
    inverse = 1 / (first_weight + second_weight + tl.load(shift + node, is_eliminated, 0))
    inverse = tl.where(inverse < float("inf"), inverse, 0)

    own_b = tl.load(rank + size - 1) + node.to(tl.int32)
    first_end = tl.where(is_eliminated, tl.load(indices + first, is_eliminated, 0), node)
    second_end = tl.load(rank + tl.load(indices + last, has_second, 0), has_second, 0) - 1
    tl.store(columns + 3 * node, tl.load(rank + first_end, inside, 0) - 1, inside)
    tl.store(columns + 3 * node + 1, tl.where(has_second, second_end, own_b), inside)
    tl.store(columns + 3 * node + 2, own_b, inside)
    tl.store(values + 3 * node, tl.where(is_eliminated, first_weight * inverse, 1), inside)
    tl.store(values + 3 * node + 1, second_weight * inverse, inside)
    tl.store(values + 3 * node + 2, inverse, inside)

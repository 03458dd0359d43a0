# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The Triton version of `direct.dense.invert_scaled_weights`, by block Gauss-Jordan elimination.

A step eliminates TILE nodes, from one buffer into another, with one program for each tile. The
program of the next diagonal tile also inverts it, so a step is one launch. The matrix is stored
negated: its off-diagonal entries are then non-negative, and only the diagonal has subtractions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchflow.kernels._triton import launch
from torchflow.kernels._triton.graph_kernels import compile_kernel

TILE = 64
CHUNK = tl.constexpr(16)  # of a product; whole tiles spill on a GPU without float64 tensor cores
OPTIONS = {"TILE": TILE, "num_warps": 8, "maxnreg": 255}


def invert_scaled_weights(
    weights: Tensor, scale: Tensor, max_condition: float
) -> tuple[Tensor, Tensor]:
    size, tile_count = len(scale), triton.cdiv(len(scale), TILE)
    source, target, grid = weights, torch.empty_like(weights), (tile_count, tile_count)
    pivots, failed = weights.new_empty(tile_count, TILE, TILE), scale.new_empty(size, dtype=bool)
    launch.bind_kernel(scale_weights, grid, source, target, scale, pivots, size, **OPTIONS)()
    for step in range(tile_count):
        source, target = target, source
        arguments = source, target, scale, pivots, failed, step, size
        launch.bind_kernel(eliminate_tile, grid, *arguments, LIMIT=max_condition, **OPTIONS)()
    return target, failed


@triton.jit
def _get_tile_indices(tile_row, tile_column, TILE: tl.constexpr):
    index = tl.arange(0, TILE)
    return tile_row * TILE + index[:, None], tile_column * TILE + index[None, :]


@triton.jit
def _load_factor(matrix, row, column, is_pivot, size):
    """Load entries of the pivot's rows or columns, with the identity in place of the pivot."""
    entries = tl.load(matrix + row * size + column, (row < size) & (column < size), 0)
    return tl.where(is_pivot, (row == column).to(tl.float64), entries)


@triton.jit
def _store_pivot(tile, pivots, step, size, TILE: tl.constexpr):
    """pivots[step] = the inverse of -`tile`, or NaN if that is not positive definite."""
    row, column = _get_tile_indices(0, 0, TILE)
    node, node_count = 0, tl.minimum(size - step * TILE, TILE)
    while node < node_count:
        weights = tl.sum(tl.where(row == node, tile, 0), 0)
        pivot = -tl.sum(tl.where(tl.arange(0, TILE) == node, weights, 0), 0)
        weights = tl.where(tl.arange(0, TILE) == node, 1, weights)
        tile = tl.where((row == node) | (column == node), 0, tile)
        tile += weights[:, None] * (weights / tl.where(pivot > 0, pivot, float("nan")))[None, :]
        node += 1
    tl.store(pivots + (step * TILE + row) * TILE + column, tile)


@triton.jit
def _load_scales(scale, row, column, size):
    return tl.load(scale + row, row < size, 0) * tl.load(scale + column, column < size, 0)


@compile_kernel
def scale_weights(weights, out, scale, pivots, size, TILE: tl.constexpr):
    """out = S W S - I, and the first pivot."""
    i, j = tl.program_id(0), tl.program_id(1)
    row, column = _get_tile_indices(i, j, TILE)
    offsets, inside = row * size + column, (row < size) & (column < size)
    tile = tl.load(weights + offsets, inside, 0) * _load_scales(scale, row, column, size)
    tile = tl.where(row == column, -1, tile)
    tl.store(out + offsets, tile, inside)
    if i + j == 0:
        _store_pivot(tile, pivots, 0, size, TILE)


@compile_kernel
def eliminate_tile(
    matrix, out, scale, pivots, failed, step, size, LIMIT: tl.constexpr, TILE: tl.constexpr
):
    """Eliminate the nodes of tile `step`. The last step tests the diagonal and applies `scale`."""
    i, j = tl.program_id(0), tl.program_id(1)
    row, column = _get_tile_indices(i, j, TILE)
    inside, first = (row < size) & (column < size), step * TILE
    tile = tl.where((i == step) | (j == step), 0, tl.load(matrix + row * size + column, inside, 0))
    outer, offsets = 0, tl.arange(0, CHUNK)
    while outer < TILE:  # tile += matrix[i, step] @ pivot @ matrix[step, j]
        product, inner = tl.zeros((TILE, CHUNK), tl.float64), 0
        while inner < TILE:
            node = first + inner + offsets
            left = _load_factor(matrix, row, node[None, :], i == step, size)
            pivot = tl.load(pivots + node[:, None] * TILE + outer + offsets[None, :])
            product, inner = tl.dot(left, pivot, product, out_dtype=tl.float64), inner + CHUNK
        right = _load_factor(matrix, first + outer + offsets[:, None], column, j == step, size)
        tile, outer = tl.dot(product, right, tile, out_dtype=tl.float64), outer + CHUNK
    if step == tl.num_programs(0) - 1:
        tl.store(failed + row + 0 * column, ~(tile <= LIMIT), inside & (row == column))
        tile *= _load_scales(scale, row, column, size)
    tl.store(out + row * size + column, tile, inside)
    if (i == step + 1) & (j == step + 1):
        _store_pivot(tile, pivots, step + 1, size, TILE)

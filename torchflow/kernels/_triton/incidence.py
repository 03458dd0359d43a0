# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""`kernels.incidence` in Triton. A program takes ROWS of the `size` edges in (2, size) `ends`."""

import triton
import triton.language as tl
from torch import Tensor

from torchflow.kernels._triton import launch
from torchflow.kernels._triton.products import compile_kernel
from torchflow.kernels.sparse_types import BoundKernel, chain_kernels

TILE = 512  # elements that a program reads at a time
MAX_COLUMNS = 32  # of a tile


def bind_incidence(edges: Tensor, x: Tensor, out: Tensor) -> BoundKernel:
    return _bind_by_edges(subtract_endpoints, edges, x, out, k=x.shape[1:].numel())


def bind_incidence_transpose(edges: Tensor, flow: Tensor, out: Tensor) -> BoundKernel:
    add = _bind_by_edges(add_outflows, edges, flow, None, out, k=out.shape[1:].numel())
    return chain_kernels([out.zero_, add])


def sum_signed_flows(
    edges: Tensor, magnitude: Tensor, sign_bits: Tensor, shape: tuple[int, int]
) -> Tensor:
    out, inputs = magnitude.new_zeros(shape), map(Tensor.contiguous, (magnitude, sign_bits))
    _bind_by_edges(add_outflows, edges, *inputs, out, k=shape[1])()
    return out


def compute_relaxed_squares(pairs: Tensor, gains: Tensor, x: Tensor, y: Tensor) -> Tensor:
    out, inputs = x.new_empty(pairs.shape[1]), map(Tensor.contiguous, (gains, x, y))
    _bind_by_edges(sum_relaxed_squares, pairs, *inputs, out, k=x.shape[1])()
    return out


def _bind_by_edges(kernel, edges: Tensor, *arguments: Tensor | None, k: int) -> BoundKernel:
    size, columns = edges.shape[1], min(MAX_COLUMNS, triton.next_power_of_2(max(k, 1)))
    rows = TILE // columns
    grid = (triton.cdiv(size, rows),)
    return launch.bind_kernel(
        kernel, grid, edges.contiguous(), *arguments, size, k, ROWS=rows, COLUMNS=columns
    )


@triton.jit
def _load_edges(ends, size, k, ROWS: tl.constexpr):
    """Return the program's edges as a column, and the offsets of their endpoints' rows."""
    edge = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    tail = tl.load(ends + edge, edge < size, 0).to(tl.int64)
    head = tl.load(ends + size + edge, edge < size, 0).to(tl.int64)
    return edge, tail * k, head * k


@compile_kernel
def subtract_endpoints(ends, x, out, size, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    edge, tail, head = _load_edges(ends, size, k, ROWS)
    first = 0
    while first < k:
        column = (first + tl.arange(0, COLUMNS))[None, :]
        inside = (edge < size) & (column < k)
        difference = tl.load(x + tail + column, inside, 0) - tl.load(x + head + column, inside, 0)
        tl.store(out + edge * k + column, difference, inside)
        first += COLUMNS


@compile_kernel
def add_outflows(ends, flow, sign_bits, out, size, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """out += Bᵀ flow, in any order. With `sign_bits`, `flow` is one magnitude for each edge."""
    edge, tail, head = _load_edges(ends, size, k, ROWS)
    first = 0
    while first < k:
        column = (first + tl.arange(0, COLUMNS))[None, :]
        inside = (edge < size) & (column < k)
        if sign_bits is None:
            amount = tl.load(flow + edge * k + column, inside, 0)
        else:
            magnitude = tl.load(flow + edge, edge < size, 0)
            is_negated = (tl.load(sign_bits + edge, edge < size, 0) >> column) & 1
            amount = tl.where(is_negated != 0, -magnitude, magnitude)
        tl.atomic_add(out + tail + column, amount, inside, sem="relaxed")
        tl.atomic_add(out + head + column, -amount, inside, sem="relaxed")
        first += COLUMNS


@compile_kernel
def sum_relaxed_squares(ends, gains, x, y, out, size, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    edge, tail, head = _load_edges(ends, size, k, ROWS)
    tail_gain = tl.load(gains + edge, edge < size, 0)
    head_gain = tl.load(gains + size + edge, edge < size, 0)
    total, first = tl.zeros((ROWS, COLUMNS), x.dtype.element_ty), 0
    while first < k:
        column = (first + tl.arange(0, COLUMNS))[None, :]
        inside = (edge < size) & (column < k)
        difference = tl.load(x + tail + column, inside, 0) - tl.load(x + head + column, inside, 0)
        difference -= tail_gain * tl.load(y + tail + column, inside, 0)
        difference += head_gain * tl.load(y + head + column, inside, 0)
        total += difference * difference
        first += COLUMNS
    tl.store(out + edge, tl.sum(total, 1)[:, None], edge < size)

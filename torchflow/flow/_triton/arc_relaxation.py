# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Bellman and Ford's relaxation of every arc and source in one kernel.

Distances are the bits of non-negative floats, which order as integers do. They only decrease, by
atomic minima, so every order of the updates ends at the same fixed point.
"""

import torch
import triton
import triton.language as tl

from torchflow.flow.arc_relaxation import SearchState
from torchflow.kernels import BoundKernel
from torchflow.kernels._triton import launch
from torchflow.kernels._triton.products import get_tile

TILE, MAX_COLUMNS = 512, 32
INFINITY_BITS = tl.constexpr(0x7FF0000000000000)


@triton.jit(do_not_specialize=["size"])
def relax_arcs(
    tail, head, length, distance, parent_arc, changed, size, k,
    SELECT_PARENTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Lower `distance` over the `size` arcs, or `parent_arc` to the arcs that attain it."""
    arc, column, _offsets, inside = get_tile(tl.program_id(0), size, k, ROWS, COLUMNS)
    first = tl.load(tail + arc, arc < size, 0)[:, None] * k + column[None, :]
    second = tl.load(head + arc, arc < size, 0)[:, None] * k + column[None, :]
    start, current = tl.load(distance + first, inside, 0), tl.load(distance + second, inside, 0)
    end = start.to(tl.float64, bitcast=True) + tl.load(length + arc, arc < size, 0)[:, None]
    candidate = tl.maximum(end.to(tl.int64, bitcast=True), start + 1)
    if SELECT_PARENTS:
        is_tight = inside & (candidate == current) & (candidate < INFINITY_BITS)
        arcs = tl.broadcast_to(arc.to(tl.int32)[:, None], (ROWS, COLUMNS))
        tl.atomic_min(parent_arc + second, arcs, is_tight, sem="relaxed")
    else:
        is_shorter = inside & (candidate < current)
        tl.atomic_min(distance + second, candidate, is_shorter, sem="relaxed")
        tl.store(changed + 0 * second, 1, is_shorter)  # every writer stores the same value


def bind_relaxation(state: SearchState) -> BoundKernel:
    return _bind_arcs(state, select_parents=False)


def bind_parent_selection(state: SearchState) -> BoundKernel:
    return _bind_arcs(state, select_parents=True)


def _bind_arcs(state: SearchState, *, select_parents: bool) -> BoundKernel:
    size, k = len(state.tail), state.distance.shape[1]
    columns = min(MAX_COLUMNS, triton.next_power_of_2(k))
    grid = triton.cdiv(size, TILE // columns), triton.cdiv(k, columns)
    arcs = state.tail, state.head, state.length
    outputs = state.distance.view(torch.int64), state.parent_arc, state.changed
    constants = {"SELECT_PARENTS": select_parents, "ROWS": TILE // columns, "COLUMNS": columns}
    return launch.bind_kernel(relax_arcs, grid, *arcs, *outputs, size, k, **constants)

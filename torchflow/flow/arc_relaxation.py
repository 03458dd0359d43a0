"""The steps of Bellman and Ford's search in plain torch, with a column for each source."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchflow.kernels import BoundKernel


@dataclass(frozen=True, eq=False)
class SearchState:
    """The buffers of a search. Arc a goes from `tail[a]` to `head[a]`."""

    tail: Tensor
    head: Tensor
    length: Tensor  # (arcs,) float64, from 0 to inf
    distance: Tensor  # (n, sources) float64
    parent_arc: Tensor  # (n, sources) int32; the number of arcs at a source or an unreached node
    changed: Tensor  # (1,) int32


def bind_relaxation(state: SearchState) -> BoundKernel:
    """Lower `distance` over every arc, and set `changed` to 1 if any entry decreases."""
    index = state.head[:, None].expand(-1, state.distance.shape[1])

    def relax_arcs() -> None:
        previous = state.distance.clone()
        state.distance.scatter_reduce_(0, index, _extend_distances(state), "amin")
        state.changed.bitwise_or_((state.distance < previous).any())

    return relax_arcs


def bind_parent_selection(state: SearchState) -> BoundKernel:
    """Lower `parent_arc` to the first arc that attains each finite distance."""
    index = state.head[:, None].expand(-1, state.distance.shape[1])
    arcs = torch.arange(len(index), dtype=torch.int32, device=index.device)[:, None]

    def select_parents() -> None:
        candidate = _extend_distances(state)
        is_tight = (candidate == state.distance[state.head]) & (candidate < math.inf)
        state.parent_arc.scatter_reduce_(0, index, arcs.where(is_tight, len(arcs)), "amin")

    return select_parents


def _extend_distances(state: SearchState) -> Tensor:
    """Return the (arcs, sources) distances through each arc.

    Each arc adds at least one unit in the last place, so that the tight arcs have no cycle.
    """
    start = state.distance.index_select(0, state.tail)
    end = start + state.length[:, None]
    return end.maximum(start.nextafter(start.new_full((), math.inf)))

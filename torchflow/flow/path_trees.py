"""Shortest-path trees of many sources at once, with a column for each, on any device."""

import math
import sys

import torch
from torch import Tensor

from torchflow.dispatch import Target
from torchflow.flow import arc_relaxation
from torchflow.kernels import Backend, chain_kernels

SWEEPS_PER_CHECK = 16  # of Bellman and Ford's relaxation, between two host synchronisations


class PathTrees:
    """Finds the shortest paths from each of `sources` over the arcs from `tail` to `head`."""

    def __init__(
        self, tail: Tensor, head: Tensor, num_nodes: int, sources: Tensor, backend: Backend
    ) -> None:
        shape = num_nodes, len(sources)
        self._state = state = arc_relaxation.SearchState(
            tail,
            head,
            tail.new_empty(len(tail), dtype=torch.float64),
            tail.new_empty(shape, dtype=torch.float64),
            tail.new_empty(shape, dtype=torch.int32),
            tail.new_empty(1, dtype=torch.int32),
        )
        self._sources = sources[None]
        self._parent_node = torch.cat((tail, tail.new_zeros(1)))
        self._check_count = self._doubling_count = 1  # the previous call's predict the next one's
        steps = arc_relaxation
        if backend.target is Target.TRITON:
            from torchflow.flow._triton import arc_relaxation as steps  # type: ignore[no-redef]
        relax = steps.bind_relaxation(state)
        self._select_parents = steps.bind_parent_selection(state)
        sweeps = [relax] * min(SWEEPS_PER_CHECK - 1, num_nodes - 1)
        self._relax = backend.capture_graph(
            chain_kernels([*sweeps, state.changed.zero_, relax]), tail.device
        )

    def compute_distances(self, length: Tensor, nodes: Tensor, columns: Tensor) -> Tensor:
        """Grow the trees for the arcs' `length`. Return the distances of `nodes` in `columns`."""
        state = self._state
        state.length.copy_(length)
        state.distance.fill_(math.inf).scatter_(0, self._sources, 0.0)
        self._check_count = max(1, self._check_count - 1)
        for _ in range(self._check_count):
            self._relax()
        while state.changed:
            self._relax()
            self._check_count += 1
        distance = state.distance[nodes, columns]
        return distance.masked_fill_(distance < sys.float_info.min, 0)  # paths of length 0

    def trace_paths(self, nodes: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return the arc count of each reached node's path in its column, and all their arcs."""
        state, no_arc = self._state, len(self._state.tail)
        state.parent_arc.fill_(no_arc)
        self._select_parents()
        ancestor = self._parent_node[state.parent_arc].where(
            state.parent_arc < no_arc, self._sources
        )
        path, columns = nodes[:, None], columns[:, None]
        # Pointer jumping: each step doubles the known part of every path.
        doubling_count = 0
        while (
            doubling_count < self._doubling_count
            or (path[:, -1:] != self._sources[0, columns]).any()
        ):
            path = torch.cat((path, ancestor[path, columns]), 1)
            ancestor = ancestor.gather(0, ancestor)
            doubling_count += 1
        self._doubling_count = doubling_count
        arcs = state.parent_arc[path, columns]
        is_arc = arcs < no_arc
        return is_arc.sum(1), arcs[is_arc]

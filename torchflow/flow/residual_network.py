"""Routes excess to deficits in an integer residual graph, by push-relabel with global relabelling.

Terminals are not part of the graph: their arcs start saturated, as excesses and deficits. A batch
is a disjoint union. Each round searches backwards from the deficits, and then sweeps as often as
the farthest excess needs, so at least the nearest excess reaches a deficit.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.dispatch import Target
from torchflow.flow import push_relabel_steps
from torchflow.flow.push_relabel_steps import (
    ACTIVE_COUNT,
    EXCESS_COUNT,
    FRONTIER_COUNT,
    MAX_ACTIVE_LABEL,
    NUM_COUNTS,
    STEPS_PER_CALL,
    UNREACHED,
    State,
    Steps,
)
from torchflow.graph.batch import GraphBatch

DEPTH_GROWTH = 4 / 3  # the expected depth of a search, over that of the one before


class StepLimitError(Exception):
    """Push-relabel used up its `remaining_steps`, and another method should take over."""


class ResidualNetwork:
    """The residual graph of `batch`. The caller fills `residual` and `excess`.

    Attributes:
        residual: (m, 2) int64 capacities along and against each edge.
        excess: (n,) int64. Its magnitude plus the capacities at a node must stay below 2^63.
        remaining_steps: the search levels and sweeps that may run before `StepLimitError`.
    """

    def __init__(self, batch: GraphBatch) -> None:
        edges, pattern, num_nodes = batch.edges, batch.pattern, batch.num_nodes
        self.residual, self.excess = edges.new_empty(edges.shape[1], 2), edges.new_empty(num_nodes)
        self.remaining_steps = math.inf
        heads, edge = _alternate_rows(pattern)
        is_backward = heads == edges[0].int().index_select(0, edge)
        label, frontier, active = edges.new_empty((3, 2, num_nodes), dtype=torch.int32)
        self._state = State(
            pattern.indptr,
            heads,
            edge.mul_(2).add_(is_backward),
            self.residual.view(-1),
            self.excess,
            edges.new_zeros(2, num_nodes),
            label,
            frontier,
            active,
            edges.new_zeros(NUM_COUNTS, dtype=torch.int32),
        )
        backend = kernels.select_backend(edges.device, edges.numel())
        steps = _bind_steps(self._state, backend.target)
        self._steps = steps._replace(
            search_levels=backend.capture_graph(steps.search_levels, edges.device),
            sweep_nodes=backend.capture_graph(steps.sweep_nodes, edges.device),
        )

    def push_excess(self) -> bool:
        """Push excess to the deficits that it can reach. Return whether no excess remains."""
        return self._run_rounds(is_search_needed=False)

    def pull_excess(self) -> bool:
        """Let the deficits draw on the excess that reaches them. Return whether none remains."""
        with self._transpose_network():
            return self._run_rounds(is_search_needed=False)

    def find_min_cut(self) -> Tensor:
        """Pull excess, and return the mask of the nodes that the rest of it can reach.

        That is the smallest source side of any minimum cut.
        """
        with self._transpose_network():
            self._run_rounds(is_search_needed=True)
        return self._state.label[0] < UNREACHED

    def is_shallow(self, max_depth: int) -> bool:
        """Return whether a search from the deficits ends, or finds all excess, in `max_depth`."""
        self._steps.start_search()
        self._repeat_steps(self._steps.search_levels, max_depth // STEPS_PER_CALL)
        self._steps.start_sweeps()
        counts = self._state.counts.tolist()
        return not counts[FRONTIER_COUNT] or counts[ACTIVE_COUNT] == counts[EXCESS_COUNT]

    @contextmanager
    def _transpose_network(self) -> Iterator[None]:
        """Within this, every arc is reversed, and the excesses and deficits are exchanged."""
        self._state.arcs.bitwise_xor_(1)
        self.excess.neg_()
        try:
            yield
        finally:  # the network is used again after a `StepLimitError`
            self._state.arcs.bitwise_xor_(1)
            self.excess.neg_()

    def _run_rounds(self, is_search_needed: bool) -> bool:
        """Return whether all excess was absorbed. `is_search_needed` completes the last search."""
        call_count = 1
        while True:
            counts = self._search_from_deficits(call_count, is_search_needed)
            if not counts[ACTIVE_COUNT]:
                return not counts[EXCESS_COUNT]
            call_count = 1 + counts[MAX_ACTIVE_LABEL] // STEPS_PER_CALL
            self._repeat_steps(self._steps.sweep_nodes, call_count)
            call_count = math.ceil(DEPTH_GROWTH * call_count)

    def _search_from_deficits(self, call_count: int, is_search_needed: bool) -> list[int]:
        """Label nodes until every excess has a label, or no more can. Return `State.counts`."""
        self._steps.start_search()
        total_count = 0
        while True:
            self._repeat_steps(self._steps.search_levels, call_count)
            self._steps.start_sweeps()
            counts = self._state.counts.tolist()
            is_last = not counts[EXCESS_COUNT]
            is_sufficient = counts[ACTIVE_COUNT] == counts[EXCESS_COUNT]
            if not counts[FRONTIER_COUNT] or (is_sufficient and not (is_last and is_search_needed)):
                return counts
            call_count = total_count = total_count + call_count  # doubles the depth

    def _repeat_steps(self, steps: kernels.BoundKernel, call_count: int) -> None:
        self.remaining_steps -= call_count * STEPS_PER_CALL
        if self.remaining_steps < 0:
            raise StepLimitError
        for _ in range(call_count):
            steps()


def _alternate_rows(pattern: kernels.SparsityPattern) -> tuple[Tensor, Tensor]:
    """Return the head and the edge of each entry, with every second row reversed.

    A node pushes along its first arcs first. With one order in all rows, excess would drift across
    a grid, away from the deficits: rounding a flow on 3M edges then takes five times the steps.
    """
    rows = pattern.with_values(pattern.edge).rows.int()
    entries = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    mirrored = (pattern.indptr[:-1] + pattern.indptr[1:] - 1).index_select(0, rows).sub_(entries)
    entries = torch.where(rows.bitwise_and(1).bool(), mirrored, entries)
    return pattern.indices.index_select(0, entries), pattern.edge.index_select(0, entries)


def _bind_steps(state: State, target: Target) -> Steps:
    if target is Target.TRITON:
        from torchflow.flow._triton import push_relabel as triton_steps

        return triton_steps.bind_steps(state)
    if target is Target.CPU_COMPILED:
        from torchflow.flow._numba import push_relabel as numba_steps

        return numba_steps.bind_steps(state)
    return push_relabel_steps.bind_steps(state)

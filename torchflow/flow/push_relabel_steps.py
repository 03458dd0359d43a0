"""The primitives of synchronous push-relabel, in plain torch. These are their specification.

A *search* labels each node with its residual distance to a deficit, one level in each step. In a
*sweep*, every active node pushes along its admissible arcs, those to the next lower label, and is
relabelled if excess remains. A sweep reads only the labels and excesses from before it, so its
result does not depend on the order of the nodes.

A step reads the first row of each double buffer, and writes the second, and the next step swaps
them. Queues are in no particular order.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchflow.kernels import BoundKernel

UNREACHED = 2**30  # the label of a node with no known residual path to a deficit
STEPS_PER_CALL = 24  # a multiple of 6, which returns every rotating buffer to its first row
# Indices into `State.counts`. A queue has three counters, so that a step can clear one.
FRONTIER_COUNT, ACTIVE_COUNT, EXCESS_COUNT, MAX_ACTIVE_LABEL, NUM_COUNTS = 0, 3, 6, 7, 8


class State(NamedTuple):
    """A residual graph in CSR form, and the buffers of the steps. Amounts are int64."""

    indptr: Tensor
    heads: Tensor
    arcs: Tensor  # each entry's index into `residual`; the opposite of arc a is a ^ 1
    residual: Tensor  # (2m,)
    excess: Tensor  # (n,) without `incoming`; a deficit is negative
    incoming: Tensor  # (2, n) the excess that each node received, or kept, in the last sweep
    label: Tensor  # (2, n)
    frontier: Tensor  # (2, n) the search's queue
    active: Tensor  # (2, n) the sweeps' queue: the nodes with `incoming`
    counts: Tensor


class Steps(NamedTuple):
    """The primitives, bound to one `State`."""

    start_search: BoundKernel
    search_levels: BoundKernel
    start_sweeps: BoundKernel
    sweep_nodes: BoundKernel


def bind_steps(state: State) -> Steps:
    """Return the plain torch versions of the primitives."""
    return Steps(
        lambda: start_search(state),
        lambda: search_levels(state),
        lambda: start_sweeps(state),
        lambda: sweep_nodes(state),
    )


def start_search(state: State) -> None:
    """Move `incoming` to `excess`, and make the deficits the frontier, with label 0."""
    is_deficit = state.excess.add_(state.incoming[0]) < 0
    state.incoming[0] = 0
    state.label[0].fill_(UNREACHED).masked_fill_(is_deficit, 0)
    _store_queue(state, state.frontier, FRONTIER_COUNT, is_deficit.nonzero()[:, 0])


def search_levels(state: State) -> None:
    """Label the next `STEPS_PER_CALL` levels."""
    nodes, label = state.frontier[0, : int(state.counts[FRONTIER_COUNT])], state.label[0]
    for _ in range(STEPS_PER_CALL):
        if not len(nodes):
            break
        _, _, heads, arcs = _list_arcs(state, nodes)
        level = label[nodes[:1]] + 1
        nodes = heads[(label[heads] == UNREACHED) & (state.residual[arcs ^ 1] > 0)].unique()
        label[nodes] = level
    _store_queue(state, state.frontier, FRONTIER_COUNT, nodes)


def start_sweeps(state: State) -> None:
    """Queue the labelled nodes with excess, and count them. The search may still continue."""
    has_excess, label = state.excess > 0, state.label[1].copy_(state.label[0])
    nodes = (has_excess & (label < UNREACHED)).nonzero()[:, 0]
    _store_queue(state, state.active, ACTIVE_COUNT, nodes)
    state.counts[EXCESS_COUNT] = has_excess.count_nonzero()
    state.counts[MAX_ACTIVE_LABEL] = label[nodes].max() if len(nodes) else 0


def sweep_nodes(state: State) -> None:
    """Run `STEPS_PER_CALL` sweeps."""
    nodes = state.active[0, : int(state.counts[ACTIVE_COUNT])]
    for _ in range(STEPS_PER_CALL):
        if not len(nodes):
            break
        nodes = _discharge_nodes(state, nodes)
    state.label[1] = state.label[0]
    _store_queue(state, state.active, ACTIVE_COUNT, nodes)


def _discharge_nodes(state: State, nodes: Tensor) -> Tensor:
    """Run one sweep on the first rows of the buffers, in place. Return the next queue."""
    excess, incoming, label = state.excess, state.incoming[0], state.label[0]
    excess[nodes] += incoming[nodes]
    incoming.index_fill_(0, nodes.long(), 0)
    nodes = nodes[(excess[nodes] > 0) & (label[nodes] < UNREACHED)]
    row, row_start, heads, arcs = _list_arcs(state, nodes)
    available, residual = excess[nodes], state.residual[arcs]
    head_label = label[heads]
    rise = head_label - label[nodes][row]

    capacity = residual * (rise == -1)
    earlier = capacity.cumsum(0) - capacity  # may wrap around, but its differences are exact
    amount = (available[row] - (earlier - earlier[row_start])).clamp_(min=0).minimum(capacity)
    state.residual.index_add_(0, arcs, -amount).index_add_(0, arcs ^ 1, amount)
    remaining = available.index_add(0, row, -amount)
    excess.index_fill_(0, nodes.long(), 0)
    incoming.index_add_(0, heads, amount).index_add_(0, nodes, remaining)

    # A neighbour on the next higher label may push here in this sweep, which opens that arc.
    is_open = ((residual > 0) & (rise >= 0)) | (rise == 1)
    lowest = torch.full_like(nodes, UNREACHED - 1, dtype=label.dtype)
    lowest.scatter_reduce_(0, row, head_label.masked_fill_(~is_open, UNREACHED), "amin")
    label[nodes] = torch.where(remaining > 0, lowest + 1, label[nodes])
    return torch.cat((heads[amount > 0], nodes[remaining > 0])).unique()


def _list_arcs(state: State, nodes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """List the arcs out of `nodes`: each one's row, that row's first position, head and index."""
    start = state.indptr[nodes]
    degree = (state.indptr[nodes + 1] - start).long()
    row = torch.repeat_interleave(degree)
    row_start = (degree.cumsum(0) - degree)[row]
    entries = start[row] + torch.arange(len(row), device=row.device) - row_start
    return row, row_start, state.heads[entries], state.arcs[entries]


def _store_queue(state: State, queue: Tensor, counter: int, nodes: Tensor) -> None:
    queue[0, : len(nodes)] = nodes
    state.counts[counter].fill_(len(nodes))

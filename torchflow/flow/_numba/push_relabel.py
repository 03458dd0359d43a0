"""The CPU versions of the primitives in `flow/push_relabel_steps.py`."""

from functools import partial

import numpy as np

from torchflow.flow.push_relabel_steps import (
    ACTIVE_COUNT,
    FRONTIER_COUNT,
    STEPS_PER_CALL,
    UNREACHED,
    State,
    Steps,
    start_search,
    start_sweeps,
)
from torchflow.jit.compilation import compile_serial

type Arrays = tuple[np.ndarray, ...]  # the fields of a `State`


def bind_steps(state: State) -> Steps:
    arrays = tuple(each.numpy() for each in state)
    return Steps(
        partial(start_search, state),
        partial(_search_levels, arrays),
        partial(start_sweeps, state),
        partial(_sweep_nodes, arrays),
    )


@compile_serial
def _search_levels(arrays: Arrays) -> None:
    indptr, heads, arcs, residual, _, _, labels, frontier, _, counts = arrays
    label, count = labels[0], counts[FRONTIER_COUNT]
    for step in range(STEPS_PER_CALL):
        nodes, next_nodes, count = frontier[step % 2, :count], frontier[1 - step % 2], 0
        for node in nodes:
            for entry in range(indptr[node], indptr[node + 1]):
                head = heads[entry]
                if label[head] == UNREACHED and residual[arcs[entry] ^ 1] > 0:
                    label[head], next_nodes[count] = label[node] + 1, head
                    count += 1
    counts[FRONTIER_COUNT] = count


@compile_serial
def _sweep_nodes(arrays: Arrays) -> None:
    indptr, heads, arcs, residual, excess, incoming, labels, _, active, counts = arrays
    count = counts[ACTIVE_COUNT]
    for step in range(STEPS_PER_CALL):
        old, new = step % 2, 1 - step % 2
        nodes, next_nodes, count = active[old, :count], active[new], 0
        label, received = labels[old], incoming[new]
        for node in nodes:
            remaining, own_label = excess[node] + incoming[old, node], label[node]
            excess[node], incoming[old, node], labels[new, node] = remaining, 0, own_label
            if remaining <= 0 or own_label == UNREACHED:
                continue
            excess[node], lowest = 0, UNREACHED - 1
            for entry in range(indptr[node], indptr[node + 1]):
                head, arc = heads[entry], arcs[entry]
                if label[head] == own_label - 1 and residual[arc] > 0:
                    amount = min(remaining, residual[arc])
                    residual[arc] -= amount
                    residual[arc ^ 1] += amount
                    if received[head] == 0:
                        next_nodes[count] = head
                        count += 1
                    received[head] += amount
                    remaining -= amount
                    if remaining == 0:
                        break
                elif residual[arc] > 0 or label[head] == own_label + 1:
                    lowest = min(lowest, label[head])
            if remaining > 0:
                if received[node] == 0:
                    next_nodes[count] = node
                    count += 1
                received[node] += remaining
                labels[new, node] = lowest + 1
    counts[ACTIVE_COUNT] = count

"""Binds the Triton versions of the primitives in `flow/push_relabel_steps.py`."""

import triton
from torch import Tensor

from torchflow.flow._triton import push_relabel_kernels as kernels
from torchflow.flow.push_relabel_steps import (
    ACTIVE_COUNT,
    EXCESS_COUNT,
    FRONTIER_COUNT,
    MAX_ACTIVE_LABEL,
    STEPS_PER_CALL,
    State,
    Steps,
)
from torchflow.kernels import BoundKernel, chain_kernels
from torchflow.kernels._triton import launch

BLOCK = 1024  # nodes in a program that starts a queue
ROWS = 128  # queued nodes in a tile; one for each thread
MAX_PROGRAMS = 528  # of a step; most queues are short, and idle programs take time too
MAX_REGISTERS = 192  # without a limit, the compiler spills a few to reach a higher occupancy
PERIOD = 6  # steps after which two buffers and three counters repeat


def bind_steps(state: State) -> Steps:
    max_degree = int(state.indptr.diff().max()) if len(state.heads) else 0
    return Steps(
        bind_search_start(state),
        bind_search_levels(state, max_degree),
        bind_sweep_start(state),
        bind_sweeps(state, max_degree),
    )


def bind_search_start(state: State) -> BoundKernel:
    size, counts = len(state.excess), state.counts[FRONTIER_COUNT:ACTIVE_COUNT]
    buffers = state.excess, state.incoming[0], state.label[0], state.frontier[0], counts
    grid = (triton.cdiv(size, BLOCK),)
    return chain_kernels(
        [counts.zero_, launch.bind_kernel(kernels.start_search, grid, *buffers, size, BLOCK=BLOCK)]
    )


def bind_sweep_start(state: State) -> BoundKernel:
    size = len(state.excess)
    counts = [state.counts[index:] for index in (ACTIVE_COUNT, EXCESS_COUNT, MAX_ACTIVE_LABEL)]
    arguments = state.excess, *state.label, state.active[0], *counts, size
    grid = (triton.cdiv(size, BLOCK),)
    return chain_kernels(
        [counts[0].zero_, launch.bind_kernel(kernels.start_sweeps, grid, *arguments, BLOCK=BLOCK)]
    )


def bind_search_levels(state: State, max_degree: int) -> BoundKernel:
    counts = state.counts[FRONTIER_COUNT : FRONTIER_COUNT + 3]
    return _bind_periodic(
        kernels.search_level, state, max_degree, state.label[0], [state.frontier, counts]
    )


def bind_sweeps(state: State, max_degree: int) -> BoundKernel:
    counts = state.counts[ACTIVE_COUNT : ACTIVE_COUNT + 3]
    rotating = [state.incoming, state.label, state.active, counts]
    return _bind_periodic(kernels.discharge_nodes, state, max_degree, state.excess, rotating)


def _bind_periodic(
    kernel: object, state: State, max_degree: int, fixed: Tensor, rotating: list[Tensor]
) -> BoundKernel:
    """Bind `STEPS_PER_CALL` launches. Each rotates the rows of the `rotating` buffers by one."""
    graph = state.indptr, state.heads, state.arcs, state.residual
    grid = (min(MAX_PROGRAMS, 1 + len(state.heads) // (4 * ROWS)),)
    has_hubs = max_degree > kernels.HUB_DEGREE.value
    width = 4 if max_degree <= 4 or has_hubs else 8  # the hubs' code needs registers too
    constants = {"ROWS": ROWS, "WIDTH": width, "HAS_HUBS": has_hubs, "maxnreg": MAX_REGISTERS}
    buffers, period = [each.unbind() for each in rotating], []
    for step in range(PERIOD):
        rows = (each[(step + i) % len(each)] for each in buffers for i in range(len(each)))
        period.append(launch.bind_kernel(kernel, grid, *graph, fixed, *rows, **constants))
    return chain_kernels(period * (STEPS_PER_CALL // PERIOD))

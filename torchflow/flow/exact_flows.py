"""Runs the exact solvers and the flow verification on the CPU, with columns in parallel."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchflow import kernels
from torchflow.dispatch import MIN_JIT_ELEMENTS, Target, select_target
from torchflow.flow import dinic
from torchflow.flow._numba import flow_verification, mincut, pseudoflow, series_reduction
from torchflow.flow._numba.flow_verification import FlowCheckResult
from torchflow.flow._numba.mincut import SINK, SOURCE, FlowArrays, Workspace
from torchflow.graph.tensors import allocate_tensor
from torchflow.jit.thread_pool import run_interruptibly
from torchflow.jit.tiered_jit import TieredFunction, parallel_for

EDGE_COST = 30  # the cost of an edge, in entries of a sparse product
MIN_INTERRUPTIBLE_EDGES = 100_000  # a smaller graph is solved too quickly for Ctrl-C

_solvers = {
    dtype: TieredFunction(mincut.solve_problems, pseudoflow, series_reduction)
    for dtype in (np.float64, np.int64)
}
_verify_flow = TieredFunction(flow_verification.verify_flow)


class FlowTensors(NamedTuple):
    """(2, m) `edges`, (m, k) capacities, (n, k) terminal data, and each node's graph or None."""

    edges: Tensor
    forward: Tensor
    backward: Tensor
    source: Tensor
    sink: Tensor
    batch: Tensor | None
    num_graphs: int

    @property
    def element_count(self) -> int:
        """The size of the job, for `select_target`."""
        return 2 * self.forward.numel() + self.source.numel()


def solve_exact_flows(
    tensors: FlowTensors, operation_count: int = 0
) -> tuple[Tensor, Tensor, bool]:
    """Return the (m, k) flows, the (n, k) smallest minimum cuts, and whether all are bounded.

    The tensors are on the CPU, and sorted by graph. `operation_count` is the size of an enclosing
    job, which counts towards JIT compilation.
    """
    edges, batch, element_count = tensors.edges, tensors.batch, tensors.element_count
    target = select_target(edges.device, element_count, detached=True)
    if element_count < MIN_JIT_ELEMENTS and target is not Target.CPU_COMPILED:
        return _solve_with_dinic(tensors)  # on Python lists, which are fastest at this size
    (n, columns), m = tensors.source.shape, edges.shape[1]
    node_start, edge_start = np.array([0, n]), np.array([0, m])
    if batch is not None:
        graphs, graph_index = np.arange(tensors.num_graphs + 1), batch.numpy()[edges[0].numpy()]
        node_start = batch.numpy().searchsorted(graphs)
        edge_start = graph_index.searchsorted(graphs)
        edges = edges - torch.from_numpy(node_start[graph_index])
    dtype = np.float64 if tensors.forward.is_floating_point() else np.int64
    flow = torch.from_numpy(np.empty((columns, m), dtype).T)
    side = torch.from_numpy(np.empty((columns, n), bool).T)
    arrays = _to_flow_arrays(tensors._replace(edges=edges), flow, side)
    solver = _solvers[dtype].select_implementation(max(operation_count, 2 * m * columns))
    solve = partial(solver, arrays, node_start, edge_start)
    return flow, side, all(run_problems(solve, node_start, edge_start, columns))


def run_problems(
    solve: Callable[[Workspace, int, int], Any],
    node_start: np.ndarray,
    edge_start: np.ndarray,
    columns: int,
) -> list[Any]:
    """Return `solve(workspace, start, stop)` for ranges that cover each graph of each column."""
    cancel_flag, m = np.zeros(1, bool), int(edge_start[-1])
    create_workspace = partial(
        _allocate_workspace, np.diff(node_start).max(), np.diff(edge_start).max(), cancel_flag
    )
    job_count, cost = columns * (len(node_start) - 1), EDGE_COST * m * columns
    run = partial(parallel_for, solve, create_workspace, job_count, cost)
    return run_interruptibly(run, cancel_flag) if m > MIN_INTERRUPTIBLE_EDGES else run()


def move_to_cpu(tensors: FlowTensors) -> FlowTensors:
    edges, forward, backward, source, sink, batch, num_graphs = tensors
    capacities = [forward.cpu()] * 2 if backward is forward else [forward.cpu(), backward.cpu()]
    by_node = source.cpu(), sink.cpu(), None if batch is None else batch.cpu()
    return FlowTensors(edges.cpu(), capacities[0], capacities[1], *by_node, num_graphs)


def sort_by_graph(tensors: FlowTensors) -> tuple[FlowTensors, Tensor, Tensor]:
    """Return the batch `tensors` sorted by graph, and the new index of each node and edge."""
    edges, forward, backward, source, sink, batch, num_graphs = tensors
    assert batch is not None
    node_order, edge_order = batch.argsort(stable=True), batch[edges[0]].argsort(stable=True)
    node_index = node_order.argsort()
    by_edge = node_index[edges[:, edge_order]], forward[edge_order], backward[edge_order]
    by_node = source[node_order], sink[node_order], batch[node_order]
    return FlowTensors(*by_edge, *by_node, num_graphs), node_index, edge_order.argsort()


def _solve_with_dinic(tensors: FlowTensors) -> tuple[Tensor, Tensor, bool]:
    (n, columns), (u, v) = tensors.source.shape, tensors.edges.tolist()
    dtype = np.float64 if tensors.forward.is_floating_point() else np.int64
    flow, side, is_bounded = np.empty((columns, len(u)), dtype), np.empty((columns, n), bool), True
    roles = cycle(_encode_roles(tensors).tolist())
    for column, capacities in enumerate(
        zip(tensors.forward.T.tolist(), tensors.backward.T.tolist(), strict=True)
    ):
        solution = dinic.solve_max_flow(u, v, *capacities, next(roles))
        if solution is None:
            is_bounded = False
        else:
            flow[column], side[column] = solution
    return torch.from_numpy(flow.T), torch.from_numpy(side.T), is_bounded


def verify_flow(
    tensors: FlowTensors, flow: Tensor, side: Tensor, *, interpret: bool = False
) -> Tensor:
    """Return the (graphs, k, 6) fields of `FlowCheckResult`. `interpret` bypasses the JIT."""
    (n, columns), arrays = side.shape, _to_flow_arrays(tensors, flow, side)
    batch = tensors.batch
    graph_index = np.empty(0, np.int64) if batch is None else batch.contiguous().numpy()
    out = np.zeros((tensors.num_graphs, columns, len(FlowCheckResult._fields)))
    operation_count = 2 * flow.numel()
    run = (
        _verify_flow.run_interpreted
        if interpret
        else _verify_flow.select_implementation(operation_count)
    )
    parallel_for(
        partial(run, arrays, graph_index, out), partial(np.empty, n), columns, operation_count
    )
    return torch.from_numpy(out)


def to_column_major(values: Tensor) -> Tensor:
    """Return the (rows, k) `values` with each column contiguous."""
    if values.T.is_contiguous() or values.stride(1) == 0:
        return values
    backend = kernels.select_backend(values.device, values.numel())
    return backend.allocate_buffer(values.T.shape, values.dtype, values.device).copy_(values.T).T


def _to_flow_arrays(tensors: FlowTensors, flow: Tensor, side: Tensor) -> FlowArrays:
    u, v = tensors.edges.contiguous().numpy().view(np.uint64)
    forward, is_undirected = flatten_columns(tensors.forward), tensors.backward is tensors.forward
    backward = forward if is_undirected else flatten_columns(tensors.backward)
    outputs = flatten_columns(flow), flatten_columns(side)
    return FlowArrays(u, v, forward, backward, _encode_roles(tensors).ravel(), *outputs)


def _encode_roles(tensors: FlowTensors) -> np.ndarray:
    """Return the (k, n) node roles, or (1, n) if all columns share their terminals."""
    shape = -1, len(tensors.source)
    source, sink = (
        flatten_columns(mask).view(np.uint8).reshape(shape)
        for mask in (tensors.source, tensors.sink)
    )
    return SOURCE * source + SINK * sink


def flatten_columns(values: Tensor, dtype: torch.dtype | None = None) -> np.ndarray:
    """Return the columns concatenated, or one if they share memory. Floats default to float64."""
    dtype = dtype or (torch.float64 if values.is_floating_point() else values.dtype)
    columns = values.T[:1] if values.stride(1) == 0 else values.T
    if columns.dtype != dtype:
        columns = allocate_tensor(columns.shape, dtype, values.device).copy_(columns)
    return columns.numpy(force=True).ravel()


def _allocate_workspace(nodes: int, edges: int, cancel_flag: np.ndarray) -> Workspace:
    # Two allocations, since NumPy asks for huge pages only for large ones.
    uint32_buffer = np.empty(11 * (nodes + 3) + 5 * edges, np.uint32)
    int64_buffer = np.empty(3 * nodes + 2 * edges, np.int64)
    slot, head, mate, by_node = (
        uint32_buffer[:edges],
        *np.split(uint32_buffer[edges:], [2 * edges, 4 * edges]),
    )
    first, *forest = by_node.reshape(11, -1)
    arcs = pseudoflow.Arcs(first, head, mate, int64_buffer[: 2 * edges])
    return Workspace(
        arcs,
        pseudoflow.Forest._make([*forest, cancel_flag]),
        slot,
        *int64_buffer[2 * edges :].reshape(3, -1),
    )

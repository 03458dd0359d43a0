"""The two methods of `solve_graph_cut`: augmenting paths on the CPU, and push-relabel anywhere.

With s and t the terminal capacities, every flow within the edges' capacities proves that no
labelling has an energy below Σ min(s, t + outflow). So neither method needs a conserved flow.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchflow.flow import exact_flows
from torchflow.flow._numba import boykov_kolmogorov, graph_cut, mincut, pseudoflow
from torchflow.flow.exact_flows import FlowTensors
from torchflow.flow.problem import NetworkProblem
from torchflow.flow.quantization import Quantizer, sum_by_problem
from torchflow.flow.residual_network import ResidualNetwork
from torchflow.graph.batch import GraphBatch
from torchflow.jit.tiered_jit import TieredFunction
from torchflow.kernels.incidence import apply_incidence_transpose

_find_graph_starts = TieredFunction(graph_cut.find_graph_starts)
_solvers = {
    dtype: TieredFunction(graph_cut.solve_cuts, boykov_kolmogorov, mincut, pseudoflow)
    for dtype in (torch.float32, torch.float64)
}


class CutMeasures(NamedTuple):
    """The float64 measurements of each problem's cut and flow, in the order of `GraphBatch`."""

    energy: Tensor
    cut: Tensor  # the energy, less Σ min(s, t), which every labelling pays
    slack: Tensor  # the energy, less the flow's lower bound; inf if the flow exceeds a capacity


def solve_cuts_on_cpu(problem: NetworkProblem) -> tuple[Tensor, CutMeasures]:
    """Return the (n, k) smallest optimal source sides, and their measurements."""
    tensors, node_index = exact_flows.move_to_cpu(problem.tensors), None
    starts = _get_graph_starts(tensors)
    if starts is None:
        tensors, node_index, _ = exact_flows.sort_by_graph(tensors)
        starts = _get_graph_starts(tensors)
    assert starts is not None
    capacities, (n, columns) = tensors[1:5], tensors.source.shape
    is_narrow = all(each.is_floating_point() and each.itemsize <= 4 for each in capacities)
    dtype = torch.float32 if is_narrow else torch.float64
    forward, source, sink = (
        exact_flows.flatten_columns(each, dtype) for each in (tensors.forward, *capacities[2:])
    )
    backward = exact_flows.flatten_columns(tensors.backward, dtype) if problem.directed else forward
    side, out = np.empty((columns, n), bool), np.zeros((3, columns * tensors.num_graphs))
    u, v = tensors.edges.contiguous().numpy()
    arrays = graph_cut.CutArrays(u, v, forward, backward, source, sink, side.reshape(-1))
    solver = _solvers[dtype].select_implementation(tensors.element_count)
    exact_flows.run_problems(partial(solver, arrays, *starts, out), starts[0], starts[1], columns)

    device, sides = problem.graph.device, torch.from_numpy(side.T)
    sides = sides if node_index is None else sides[node_index]
    return sides.to(device), CutMeasures(*torch.from_numpy(out).to(device))


def _get_graph_starts(tensors: FlowTensors) -> np.ndarray | None:
    """Return the (2, graphs + 1) offsets of the nodes and edges, or None if they are unsorted."""
    if tensors.batch is None:
        return np.array([[0, len(tensors.source)], [0, tensors.edges.shape[1]]])
    starts = np.empty((2, tensors.num_graphs + 1), np.int64)
    batch, u = tensors.batch.contiguous().numpy(), tensors.edges[0].contiguous().numpy()
    is_sorted = _find_graph_starts.select_implementation(len(batch) + len(u))(batch, u, *starts)
    return starts if is_sorted else None


def solve_cuts_by_push_relabel(
    problem: NetworkProblem, max_steps: float = math.inf
) -> tuple[Tensor, CutMeasures]:
    """Return what `solve_cuts_on_cpu` does. After `max_steps`, raise `StepLimitError`."""
    batch = problem.batch
    forward, source, sink = (
        batch.stack(each).double() for each in (problem.forward, problem.source, problem.sink)
    )
    backward = batch.stack(problem.backward).double() if problem.directed else forward
    difference, max_capacity = source - sink, forward.maximum(backward)
    flow_bound = _bound_flow(batch, forward, backward, difference)
    network = ResidualNetwork(batch)
    network.remaining_steps = max_steps
    while True:
        quantizer = Quantizer.from_flow_bound(
            batch, flow_bound, max_capacity, torch.ones_like(difference), is_integral=False
        )
        capacities = quantizer.quantize_edges(forward, backward, batch.edge_problems)
        torch.stack(capacities, 1, out=network.residual)
        network.excess.copy_(quantizer.quantize_values(difference, batch.node_problems))
        side = network.find_min_cut()

        units = capacities[0] - network.residual[:, 0]
        outflow = apply_incidence_transpose(batch.edges, units, batch.num_nodes)
        flow = quantizer.dequantize_values(units, batch.edge_problems, torch.float64)
        outflow = quantizer.dequantize_values(outflow, batch.node_problems, torch.float64)
        measures = _measure_cuts(batch, (forward, backward, source, sink), side, flow, outflow)
        is_approximate = measures.slack > mincut.TOLERANCE * measures.cut
        if not quantizer.is_improvable(is_approximate, measures.cut):
            return side.view(batch.num_copies, batch.graph.num_nodes).T, measures
        flow_bound = flow_bound.minimum(measures.cut)


def _bound_flow(batch: GraphBatch, forward: Tensor, backward: Tensor, difference: Tensor) -> Tensor:
    """Return for each problem an upper bound on any finite flow."""
    finite = forward.nan_to_num(posinf=0.0).maximum(backward.nan_to_num(posinf=0.0))
    edge_total, finite_total = sum_by_problem(
        batch.edge_problems, forward.maximum(backward), finite
    )
    supply, demand, terminal_total = sum_by_problem(
        batch.node_problems,
        difference.clamp(min=0),
        difference.clamp(max=0).neg_(),
        difference.abs().nan_to_num_(posinf=0.0),
    )
    return torch.stack((supply, demand, edge_total, finite_total + terminal_total)).amin(0)


def _measure_cuts(
    batch: GraphBatch, capacities: tuple[Tensor, ...], side: Tensor, flow: Tensor, outflow: Tensor
) -> CutMeasures:
    forward, backward, source, sink = capacities
    tail_side, head_side = side[batch.edges]
    is_uncut = tail_side == head_side
    capacity = torch.where(tail_side, forward, backward).masked_fill_(is_uncut, 0)
    unused = (capacity - torch.where(tail_side, flow, -flow)).masked_fill_(is_uncut, 0)
    unused.masked_fill_((flow > forward) | (flow < -backward), math.inf)
    edge_cut, edge_slack = sum_by_problem(batch.edge_problems, capacity, unused)
    regret = torch.where(side, sink - source, source - sink)
    node_slack = (regret + torch.where(side, outflow, -outflow)).clamp_(min=0)
    node_sums = sum_by_problem(
        batch.node_problems, torch.where(side, sink, source), regret.clamp_(min=0), node_slack
    )
    return CutMeasures(*node_sums + torch.stack((edge_cut, edge_cut, edge_slack)))

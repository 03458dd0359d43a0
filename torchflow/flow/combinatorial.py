"""Exact maximum flows by the pseudoflow algorithm, which is sequential and runs on the CPU."""

from torch import Tensor

from torchflow.flow.exact_flows import move_to_cpu, solve_exact_flows, sort_by_graph
from torchflow.flow.problem import MaxFlowProblem, create_unbounded_error


def solve_combinatorial(problem: MaxFlowProblem) -> tuple[Tensor, Tensor]:
    """Return the (m, k) int64 or float64 flows, and the (n, k) smallest minimum cuts."""
    tensors, node_index, edge_index = move_to_cpu(problem.tensors), None, None
    batch, tails = tensors.batch, tensors.edges[0]
    if batch is not None and ((batch.diff() < 0).any() or (batch[tails].diff() < 0).any()):
        tensors, node_index, edge_index = sort_by_graph(tensors)
    flow, side, is_bounded = solve_exact_flows(tensors)
    if not is_bounded:
        raise create_unbounded_error()
    if node_index is not None:
        flow, side = flow[edge_index], side[node_index]
    return flow.to(problem.graph.device), side.to(problem.graph.device)

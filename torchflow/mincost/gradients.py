"""Derivatives of the optimum, from its optimality conditions.

Each function adds to a constant result a term that is zero, but has the result's derivatives.
"""

import torch
from torch import Tensor

from torchflow.electrical import solve
from torchflow.graph import Graph
from torchflow.kernels.incidence import apply_incidence, apply_incidence_transpose
from torchflow.mincost.problem import ProblemBatch, ProblemData

ADJOINT_RTOL = 1e-10


def attach_gradients(
    problems: ProblemBatch, flow: Tensor, potential: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the zero term of each problem's value, and the differentiable float64 `flow`."""
    batch, regularization = problems.batch, problems.regularization
    flow, potential = flow.double(), potential.double()
    constant = ProblemData(*(each.detach().double() for each in problems.data))
    change = ProblemData(*(_isolate_derivative(each.double()) for each in problems.data))
    force = apply_incidence(batch.edges, potential) - constant.cost - regularization * flow
    at_upper = force > regularization * (constant.capacity - flow) if regularization else force > 0
    at_lower = (
        force <= regularization * (constant.lower_bound - flow) if regularization else force < 0
    )
    bound_change = change.capacity * at_upper + change.lower_bound * at_lower
    result = flow
    if regularization:
        # On the other arcs, regularization * flow is the drop in potential minus the cost.
        conductance = (~(at_lower | at_upper)).double() / regularization
        flow_change = bound_change - conductance * change.cost
        excess = change.supply - apply_incidence_transpose(batch.edges, flow_change, len(potential))
        tails, heads = batch.edges
        graph = Graph.from_edges(tails, heads, conductance, num_nodes=len(potential))
        potential_change = solve(graph, excess, rtol=ADJOINT_RTOL)
        drop_change = apply_incidence(batch.edges, potential_change)
        flow_change = flow_change + conductance * drop_change
        # The midpoint rule is exact for a quadratic, so second derivatives are right too.
        result, flow = flow + flow_change, flow + flow_change / 2
        potential = potential + potential_change / 2
        force = force + (drop_change - change.cost - regularization * flow_change) / 2
    arc_terms = change.cost * flow - force * bound_change
    node_terms = change.supply * potential
    return batch.edge_problems.sum(arc_terms) + batch.node_problems.sum(node_terms), result


def _isolate_derivative(values: Tensor) -> Tensor:
    """Return zeros that have the derivatives of the finite `values`."""
    return torch.where(values.isfinite(), values - values.detach(), 0.0)

"""The result of `solve_min_cost_flow`, recomputed from the flow and potentials of any method."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchflow.certificate import compute_relative_gap
from torchflow.errors import InputError
from torchflow.flow.certificate import format_bounds
from torchflow.kernels import Segments
from torchflow.kernels.incidence import apply_incidence
from torchflow.mincost.network import MAX_INTEGER_FLOW, MAX_PATH_COST, Network, Solution
from torchflow.mincost.problem import ProblemBatch

# Of the total magnitude of the terms of the objective, a difference that is only rounding.
OBJECTIVE_TOLERANCE = 1e-12
# Of the largest potential, a negative reduced cost that may be only rounding.
REDUCED_COST_TOLERANCE = 1e-11


@dataclass(frozen=True, eq=False)
class MinCostFlow:
    """A feasible flow and node potentials. The least cost lies between `bound` and `value`.

    `value`, `bound` and `gap` are float64: scalars, with an axis for the graphs of a batch and then
    one for k columns.

    Attributes:
        value: the cost of `flow`, including the regularization term.
        bound: the lower bound that `potential` proves.
        gap: (value - bound) / max(|value|, |bound|).
        flow: (m,) or (m, k), within the bounds. Integer data give integer values: in float64, or
            in int64 if one exceeds 2^53. Floating arguments give their dtype.
        potential: (n,) or (n, k), the marginal cost of supply at each node, with minimum 0. It is
            float64, or int64 as for `flow`. An arc's reduced cost is its cost minus the potential
            of its tail plus that of its head.
        rounds: the number of interior-point rounds; 0 if the combinatorial method found the flow.
        exact: the optimum as a Python int, if all data are integers and there is no
            regularization; otherwise None. For a batch, nested lists in the shape of `value`.
    """

    value: Tensor
    bound: Tensor
    gap: Tensor
    flow: Tensor
    potential: Tensor
    rounds: int
    exact: Any

    def __repr__(self) -> str:
        exact = f", exact={self.exact}" if isinstance(self.exact, int) else ""
        return f"MinCostFlow({format_bounds(self.value, self.bound, self.gap)}{exact})"


def certify_solution(problems: ProblemBatch, network: Network, solution: Solution) -> MinCostFlow:
    """Return the stacked result. A problem whose flow is not conserved has the value `inf`."""
    data, arcs, nodes = problems.data, problems.batch.edge_problems, network.node_problems
    flow = network.restore_flow(solution.flow)
    exact: list[Any] = [None] * arcs.size
    if flow.is_floating_point():
        network = network.to_floating()
        if network.base_flow is not None:  # adding it may have missed a bound by rounding
            for limit in (data.lower_bound.double(), data.capacity.double()):
                flow = torch.where((flow - limit).abs() <= 2**-51 * flow.abs(), limit, flow)
        value = compute_cost(data.cost, flow, arcs, network.regularization)
        bound = value - compute_suboptimality(network, solution)
    elif is_exactly_optimal(network, solution):
        exact = _compute_exact_costs(data.cost.long(), flow, arcs)
        bound = value = network.rounding_error.new_tensor([float(each) for each in exact])
    else:
        raise InputError(
            f"the optimum needs a flow of {MAX_INTEGER_FLOW:.2g} on an arc, or a cost beyond "
            f"{MAX_PATH_COST:.2g} divided by the number of nodes; scale the data down, or pass "
            "cost as floats"
        )
    value = value.masked_fill(network.find_infeasible_problems(solution.flow), torch.inf)
    if solution.rounds == 0:  # the exact method leaves excess only if no flow exists
        bound = torch.where(value.isinf(), value, bound)
    potential = solution.potential + nodes.broadcast(nodes.max(-solution.potential))
    gap = compute_relative_gap(value, bound)
    return MinCostFlow(value, bound, gap, flow, potential, solution.rounds, exact)


def compute_base_cost(problems: ProblemBatch, network: Network) -> Tensor:
    """Return the amount by which each problem's objective exceeds that of `network`."""
    if network.base_flow is None:
        return torch.zeros_like(network.rounding_error)
    arcs = problems.batch.edge_problems
    return compute_cost(problems.data.cost, network.base_flow, arcs, network.regularization)


def is_exactly_optimal(network: Network, solution: Solution) -> bool:
    """Return whether an int64 solution is within the bounds and satisfies complementarity."""
    flow, difference = solution.flow, apply_incidence(network.edges, solution.potential)
    may_increase = (flow < network.capacity) & (network.cost < difference)
    may_decrease = (flow > 0) & (network.cost > difference)
    return not (may_increase | may_decrease | (flow < 0) | (flow > network.capacity)).any()


def compute_suboptimality(network: Network, solution: Solution) -> Tensor:
    """Return each problem's value minus its bound, for a feasible float64 solution.

    That is the sum of what each arc would save by itself at its reduced cost. Unlike the difference
    of the two totals, it has no cancellation.
    """
    flow, arcs, regularization = solution.flow, network.arc_problems, network.regularization
    reduced_cost = network.compute_reduced_costs(solution.potential)
    if regularization:
        optimum = (reduced_cost / -regularization).clamp_(min=0).minimum(network.capacity)
        savings = (flow - optimum) * (reduced_cost + regularization / 2 * (flow + optimum))
    else:
        noise = REDUCED_COST_TOLERANCE * network.node_problems.max(solution.potential.abs())
        limit = torch.where(
            reduced_cost < -arcs.broadcast(noise),
            arcs.broadcast(network.compute_flow_bound()),
            arcs.broadcast(arcs.max(flow)),
        )
        optimum = network.capacity.minimum(limit.maximum(flow)).masked_fill_(reduced_cost >= 0, 0)
        savings = (flow - optimum) * reduced_cost
    total = arcs.sum(savings)
    magnitude = arcs.sum(flow * (network.cost.abs() + regularization * flow))
    return total.masked_fill_(total <= OBJECTIVE_TOLERANCE * magnitude, 0)


def compute_cost(cost: Tensor, flow: Tensor, arcs: Segments, regularization: float) -> Tensor:
    """Return each problem's objective in float64."""
    cost, flow = cost.double(), flow.double()
    return arcs.sum(flow * (cost + regularization / 2 * flow if regularization else cost))


def _compute_exact_costs(cost: Tensor, flow: Tensor, arcs: Segments) -> list[int]:
    """Return each problem's objective for int64 data, even if it exceeds 64 bits."""
    if float((cost.double() * flow).abs_().sum()) < 2**62:
        return arcs.sum(cost * flow).tolist()
    used = flow.nonzero()[:, 0]
    totals = [0] * arcs.size
    terms = map(operator.mul, cost[used].tolist(), flow[used].tolist())
    for problem, term in zip(arcs.select(used).label.tolist(), terms, strict=True):
        totals[problem] += term
    return totals

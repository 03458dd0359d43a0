"""The standard form that the solvers take, in which each flow lies between 0 and a capacity."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.graph.tensors import find_first_row
from torchflow.kernels import Segments
from torchflow.kernels.incidence import apply_incidence, apply_incidence_transpose
from torchflow.mincost.problem import ProblemBatch, ProblemData, describe_problem

UNLIMITED = 2**62  # an infinite int64 capacity
MAX_INTEGER_FLOW = 2**61
MAX_PATH_COST = 2**60  # the largest cost times the number of nodes
# A floating flow's excess may add up to these fractions of the supplies and of the flows.
SUPPLY_TOLERANCE, FLOW_TOLERANCE = 1e-9, 1e-11


class Solution(NamedTuple):
    """A flow and potentials of a `Network`, both int64 or both float64."""

    flow: Tensor
    potential: Tensor
    rounds: int = 0


@dataclass(frozen=True, eq=False)
class Network:
    """The change from a base flow, which is the point of each arc's bounds that is nearest to 0.

    The arcs are the problem's, followed by an opposite one for each whose flow can decrease. A loop
    has its optimal flow as its base flow, and capacity 0, unless it makes the problem unbounded.

    Attributes:
        supply, cost, capacity: all int64 if the data are integers, or else all float64.
        rounding_error: the total excess that rounding of the data explains, for each problem.
        base_flow: None if it is zero.
        reversed_arcs: the indices of the arcs that have an opposite one, or None.
    """

    edges: Tensor
    supply: Tensor
    cost: Tensor
    capacity: Tensor
    node_problems: Segments
    arc_problems: Segments
    rounding_error: Tensor
    regularization: float = 0.0
    base_flow: Tensor | None = None
    reversed_arcs: Tensor | None = None

    @classmethod
    def from_problems(cls, problems: ProblemBatch) -> Self:
        """Convert `problems`, whose data are detached."""
        batch, data, regularization = problems.batch, problems.data, problems.regularization
        edges, node_problems, arc_problems = batch.edges, batch.node_problems, batch.edge_problems
        rounding = problems.rounding
        if not regularization and _is_integral(data, batch.graph.num_nodes):
            bounds = map(_convert_bounds_to_integers, data[2:])
            data, rounding = ProblemData(data.supply.long(), data.cost.long(), *bounds), 0.0
        else:
            data = ProblemData(*(values.double() for values in data))
        supply, cost, capacity, lower_bound = data
        magnitude = node_problems.sum(supply.double().abs())
        base_flow = reversed_arcs = None
        is_loop = edges[0] == edges[1]
        has_loops, has_lower_bounds = torch.stack((is_loop.any(), lower_bound.any())).tolist()
        if has_loops and not has_lower_bounds and not (is_loop & (cost < 0)).any():
            capacity = capacity.masked_fill(is_loop, 0)
        elif has_loops or has_lower_bounds:
            base_flow = _find_base_flow(data, is_loop, regularization)
            is_unbounded = is_loop & (base_flow.abs() >= get_infinity(base_flow))
            base_flow, is_loop = base_flow.masked_fill_(is_unbounded, 0), is_loop & ~is_unbounded
            magnitude += arc_problems.sum(base_flow.double().abs().masked_fill_(is_loop, 0))
            supply = supply - apply_incidence_transpose(
                edges, base_flow.masked_fill(is_loop, 0), len(supply)
            )
            cost = cost + regularization * base_flow if regularization else cost
            reversed_arcs = ((lower_bound < base_flow) & ~is_loop).nonzero()[:, 0]
            forward = _subtract_bounds(capacity, base_flow).masked_fill_(is_loop, 0)
            backward = _subtract_bounds(-lower_bound, -base_flow)[reversed_arcs]
            edges = torch.cat((edges, edges[:, reversed_arcs].flip(0)), 1)
            cost, capacity = torch.cat((cost, -cost[reversed_arcs])), torch.cat((forward, backward))
            arc_problems = node_problems.select(edges[0])
        limit = math.inf if supply.is_floating_point() else MAX_INTEGER_FLOW
        if (magnitude >= limit).any():
            prefix = describe_problem(problems.batch, find_first_row(magnitude >= limit))
            raise InputError(
                f"{prefix}the magnitudes of supply and lower_bound add up to {limit:.3g} or more; "
                "scale them down"
            )
        arrays = edges, supply, cost, capacity, node_problems, arc_problems
        return cls(*arrays, rounding * magnitude, regularization, base_flow, reversed_arcs)

    @property
    def is_integral(self) -> bool:
        return not self.cost.is_floating_point()

    def to_floating(self) -> Self:
        """Return this network with float64 data."""
        if not self.is_integral:
            return self
        return replace(
            self,
            supply=self.supply.double(),
            cost=self.cost.double(),
            capacity=self.capacity.double().masked_fill_(self.capacity >= UNLIMITED, math.inf),
        )

    def without_costs(self) -> Self:
        """Return the linear problem with the same feasible flows, all of which cost 0."""
        capacity = self.capacity.masked_fill(self.edges[0] == self.edges[1], 0)
        return replace(
            self, cost=torch.zeros_like(self.cost), capacity=capacity, regularization=0.0
        )

    def compute_excess(self, flow: Tensor) -> Tensor:
        """Return each node's supply minus its net outflow."""
        return self.supply - apply_incidence_transpose(self.edges, flow, len(self.supply))

    def find_infeasible_problems(self, flow: Tensor) -> Tensor:
        """Return the mask of the problems in which `flow` leaves more excess than rounding."""
        excess = self.node_problems.sum(self.compute_excess(flow).abs())
        if self.is_integral:
            return excess != 0
        return ~(excess <= self.compute_tolerance() + FLOW_TOLERANCE * self.arc_problems.sum(flow))

    def compute_tolerance(self) -> Tensor:
        """Return the imbalance that each problem's supplies may have."""
        if self.is_integral:
            return self.rounding_error
        return self.rounding_error + SUPPLY_TOLERANCE * self.node_problems.sum(self.supply.abs())

    def compute_reduced_costs(self, potential: Tensor) -> Tensor:
        return self.cost - apply_incidence(self.edges, potential)

    def compute_flow_bound(self) -> Tensor:
        """Return for each bounded problem a float64 that no arc's flow reaches in some optimum.

        That optimum is paths from the supplies, and cycles that each have an arc of negative cost
        and an arc of finite capacity.
        """
        bound = self.node_problems.sum(self.supply.double().clamp(min=0))
        is_negative = self.cost < 0
        if is_negative.any():
            capacity, problems = self.to_floating().capacity, self.arc_problems
            if self.regularization:
                alternative = problems.sum(self.cost.clamp(max=0).square()).sqrt()
                alternative /= self.regularization
            else:
                alternative = problems.sum(capacity.nan_to_num(posinf=0.0))
            bound += problems.sum(capacity.masked_fill(~is_negative, 0)).minimum(alternative)
        return torch.where(bound > 0, 2 * bound, 1.0).clamp_(max=torch.finfo(bound.dtype).max / 4)

    def estimate_flow_scale(self) -> Tensor:
        """Return each floating problem's total supply, or else its smallest positive capacity."""
        total_supply = self.node_problems.sum(self.supply.abs()) / 2
        capacity = self.capacity.masked_fill(self.capacity == 0, math.inf)
        min_capacity = -self.arc_problems.max(capacity.neg_())
        return torch.where(
            total_supply > 0, total_supply, min_capacity.masked_fill_(min_capacity == 0, 1)
        )

    def restore_flow(self, flow: Tensor) -> Tensor:
        """Return the flow on the problem's arcs."""
        if self.base_flow is None or self.reversed_arcs is None:
            return flow
        forward, backward = flow.split([len(self.base_flow), len(self.reversed_arcs)])
        return forward.index_add(0, self.reversed_arcs, backward, alpha=-1) + self.base_flow


def get_infinity(like: Tensor) -> float:
    return math.inf if like.is_floating_point() else UNLIMITED


def balance_supply(supply: Tensor, components: Segments) -> Tensor:
    """Scale down the supplies or the demands of each component, so that their totals are equal."""
    parts = supply.clamp(min=0), supply.clamp(max=0).neg_()
    totals = [components.sum(each) for each in parts]
    factors = ((torch.minimum(*totals) / each).nan_to_num_(0.0) for each in totals)
    sources, sinks = map(torch.mul, parts, map(components.broadcast, factors))
    return sources.sub_(sinks)


def _is_integral(data: ProblemData, node_count: int) -> bool:
    """Return whether the floating values are integers, and not just too large for a fraction."""
    checks = []
    for name, values in data._asdict().items():
        if values.is_floating_point() and len(values):
            limit = 2 / torch.finfo(values.dtype).eps
            limit = min(limit, MAX_PATH_COST / (node_count + 1)) if name == "cost" else limit
            if name == "capacity":  # a large one stands for infinity
                limit = UNLIMITED
            finite = values.nan_to_num(posinf=0.0, neginf=0.0)
            checks.append((finite.abs().amax().double() <= limit) & ~finite.frac().any())
    return not checks or bool(torch.stack(checks).all())


def _convert_bounds_to_integers(values: Tensor) -> Tensor:
    values = values.double() if values.is_floating_point() else values
    return values.clamp(-UNLIMITED, UNLIMITED).long()


def _find_base_flow(data: ProblemData, is_loop: Tensor, regularization: float) -> Tensor:
    """Return the optimal flow on each loop, which may be infinite, and the base flow elsewhere."""
    infinity = get_infinity(data.cost)
    if regularization:
        optimum = -data.cost / regularization
    else:
        optimum = torch.zeros_like(data.cost).masked_fill_(data.cost < 0, infinity)
        optimum.masked_fill_(data.cost > 0, -infinity)
    return optimum.masked_fill_(~is_loop, 0).clamp_(data.lower_bound, data.capacity)


def _subtract_bounds(upper: Tensor, lower: Tensor) -> Tensor:
    """Return `upper - lower` for a finite `lower`, without overflow."""
    infinity = get_infinity(upper)
    return (upper - lower).masked_fill_(upper >= infinity, infinity)

"""The interior-point method: scales a network, follows its central path, and finishes the flow."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.graph.components import label_components
from torchflow.kernels import Segments
from torchflow.mincost.central_path import CentralPath
from torchflow.mincost.network import Network, Solution, balance_supply
from torchflow.mincost.rounding import repair_solution, reroute_excess, round_solution
from torchflow.progress import estimate_progress

MAX_ROUNDS = 300
FLOW_LIMIT_GROWTH = 1e6
INTEGER_GAP = 1e-7  # at which the rounding of an integer problem is first tried
REGULARIZED_GAP = 1e-13  # a regularized flow's error is up to the square root of its gap
TRIAL_STEPS, FINAL_STEPS = 3, 100  # of `round_solution`

type Reporter = Callable[[int, float, Tensor, Tensor], None]


def solve_interior_point(
    network: Network, base_cost: Tensor, eps: float, report_round: Reporter
) -> tuple[Solution, bool]:
    """Return a solution, and whether it is feasible, and exact or within `eps`, in every problem.

    `base_cost` is added to each objective. `report_round` receives the number of rounds, the
    completed fraction, and estimates of the lower and upper bounds.
    """
    floating, arcs = network.to_floating(), network.arc_problems
    flow_limit = flow_bound = floating.compute_flow_bound()
    if (network.cost < 0).any():  # a huge capacity may then inflate the bound
        flow_limit = (FLOW_LIMIT_GROWTH * floating.estimate_flow_scale()).minimum(flow_bound)
    while True:
        scaled = ScaledNetwork(floating, flow_limit)
        solution, is_finished = _follow_path(network, scaled, base_cost, eps, report_round)
        is_limited = (2 * arcs.max(solution.flow) > flow_limit) & (flow_limit < flow_bound)
        if is_finished or not is_limited.any():
            return solution, is_finished
        grown_limit = (FLOW_LIMIT_GROWTH * flow_limit).minimum(flow_bound)
        flow_limit = torch.where(is_limited, grown_limit, flow_limit)


def _follow_path(
    network: Network, scaled: "ScaledNetwork", base_cost: Tensor, eps: float, report_round: Reporter
) -> tuple[Solution, bool]:
    target = INTEGER_GAP if network.is_integral else eps / 2
    target = REGULARIZED_GAP if network.regularization else target
    with scaled.backend.reuse_buffers():
        path = CentralPath(scaled.network, scaled.regularization, scaled.backend)
        unit = scaled.flow_unit * scaled.cost_unit
        base_objective = base_cost / unit
        for rounds in range(1, MAX_ROUNDS + 1):
            path.run_round()
            inputs = path.gap, path.objective, base_objective, unit, path.step_fraction
            errors, *bounds = scaled.backend.apply_elementwise(_estimate_bounds, *inputs)
            error = max(errors.tolist(), default=0.0)
            report_round(rounds, min(estimate_progress(error, target), 0.99), *bounds)
            is_last = rounds == MAX_ROUNDS or not error > 0
            if error > target and not is_last:
                continue
            solution = scaled.restore_solution(path.flow, path.potential, rounds)
            if network.is_integral:
                steps = FINAL_STEPS if is_last else TRIAL_STEPS
                solution, is_finished = round_solution(network, solution, steps)
            else:
                conductance = scaled.flow_unit / scaled.cost_unit
                solution, is_finished = repair_solution(
                    network, solution, conductance, base_cost, eps
                )
                if is_last and not is_finished:
                    solution = reroute_excess(network, solution)
                    solution, is_finished = repair_solution(
                        network, solution, conductance, base_cost, eps
                    )
            if is_finished or is_last:
                break
    return solution, is_finished


def _estimate_bounds(
    gap: Tensor, objective: Tensor, base_objective: Tensor, unit: Tensor, step_fraction: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the relative gap, which is 0 if a problem has stopped, and both bounds in `unit`."""
    value = objective + base_objective
    magnitude = value.abs().minimum(objective.abs())  # a base cost must not loosen the flow
    return torch.where(step_fraction > 0, gap / magnitude, 0.0), (value - gap) * unit, value * unit


class ScaledNetwork:
    """A float64 network without its arcs of capacity 0, balanced, and in each problem's units.

    Capacities are clamped to `flow_limit`, which is 2 flow units.
    """

    def __init__(self, original: Network, flow_limit: Tensor) -> None:
        self._original, nodes = original, original.node_problems
        self.backend = kernels.select_backend(original.cost.device, original.edges.numel())
        self._kept_arcs = kept = (original.capacity > 0).nonzero()[:, 0]
        edges, arcs = original.edges.index_select(1, kept), original.arc_problems.select(kept)
        cost, capacity = original.cost[kept], original.capacity[kept]
        arc_count = arcs.count_items().clamp(min=1).double()
        self.flow_unit = flow_limit / 2
        typical_cost = arcs.sum(cost.abs()) / arc_count
        typical_cost += original.regularization * self.flow_unit / arc_count.sqrt()
        self.cost_unit = torch.where(typical_cost > 0, typical_cost, 1.0)
        self.regularization = original.regularization * self.flow_unit / self.cost_unit

        label = label_components(self.backend.build_pattern(edges, len(original.supply)), capacity)
        components = Segments(label, int(label.max()) + 1 if len(label) else 0)
        supply = balance_supply(original.supply, components)
        self.network = replace(
            original,
            edges=edges,
            arc_problems=arcs,
            supply=supply.div_(nodes.broadcast(self.flow_unit)),
            cost=cost.div_(arcs.broadcast(self.cost_unit)),
            capacity=capacity.div_(arcs.broadcast(self.flow_unit)).clamp_(max=2),
            rounding_error=original.rounding_error / self.flow_unit,
        )

    def restore_solution(self, flow: Tensor, potential: Tensor, rounds: int) -> Solution:
        """Return the solution on the original arcs and in their units."""
        original, nodes = self._original, self._original.node_problems
        flow = flow * self.network.arc_problems.broadcast(self.flow_unit)
        flow = torch.zeros_like(original.cost).index_copy_(0, self._kept_arcs, flow)
        potential = potential + nodes.broadcast(nodes.max(-potential))
        potential *= nodes.broadcast(self.cost_unit)
        return Solution(flow.clamp_(max=original.capacity), potential, rounds)

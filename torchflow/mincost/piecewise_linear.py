"""Regularized flows by a sequence of linear problems, for which the exact method cannot stall.

Each step replaces an arc's quadratic cost by its secants between breakpoints around the current
flow. Secants overestimate it, so the cost never rises. The breakpoints' spacing shrinks once the
optimum lies within them (the proximity scaling of Hochbaum and Shanthikumar, 1990).
"""

from dataclasses import replace

import torch
from torch import Tensor

from torchflow.mincost.certificate import compute_suboptimality
from torchflow.mincost.combinatorial import solve_combinatorial
from torchflow.mincost.network import Network, Solution

BREAKPOINTS = 0.0, 1 / 64, 1 / 16, 1 / 4, 1.0  # on each side of the flow, in radii
RADIUS_REDUCTION = 8.0
MIN_RADIUS = 2.0**-60  # times the largest flow
MAX_STEPS = 1000  # more than the radius needs to cross the range of float64


def solve_piecewise_linear(network: Network, flow: Tensor) -> Solution:
    """Return the optimum of the regularized `network`, starting from the feasible `flow`."""
    arcs, nodes = network.arc_problems, network.node_problems
    radius = network.compute_flow_bound()
    best, min_error = Solution(flow, torch.zeros_like(network.supply)), torch.inf * radius
    for _ in range(MAX_STEPS):
        change, potential = _solve_secant_problem(network, flow, arcs.broadcast(radius))
        flow = (flow + change).clamp_(min=0).minimum(network.capacity)
        error = compute_suboptimality(network, Solution(flow, potential))
        is_better, min_error = error < min_error, min_error.fmin(error)
        best = Solution(
            torch.where(arcs.broadcast(is_better), flow, best.flow),
            torch.where(nodes.broadcast(is_better), potential, best.potential),
        )
        if ((min_error == 0) | (radius <= MIN_RADIUS * arcs.max(flow))).all():
            break
        is_within_radius = arcs.max(change.abs()) < 0.99 * radius
        radius = torch.where(is_within_radius, radius / RADIUS_REDUCTION, radius)
    return best


def _solve_secant_problem(network: Network, flow: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    """Return the best circulation of at most `radius` on each arc, and its potentials."""
    room = torch.stack((network.capacity - flow, flow))  # along and against each arc
    points = (flow.new_tensor(BREAKPOINTS)[:, None, None] * radius).minimum(room)
    width = points.diff(dim=0)
    segment, is_reversed, arc = index = width.nonzero().unbind(1)
    sign, midpoint = 1 - 2 * is_reversed, (points[index] + points[segment + 1, *index[1:]]) / 2
    edges = network.edges[:, arc]
    linear = replace(
        network.without_costs(),
        edges=torch.where(sign > 0, edges, edges.flip(0)),
        supply=torch.zeros_like(network.supply),
        cost=sign * (network.cost[arc] + network.regularization * (flow[arc] + sign * midpoint)),
        capacity=width[index],
        arc_problems=network.arc_problems.select(arc),
    )
    amount, potential, _ = solve_combinatorial(linear)
    return torch.zeros_like(flow).index_add_(0, arc, sign * amount), potential

"""Turns an interior point into a feasible solution: exact for integers, or else within a gap."""

import torch
from torch import Tensor

from torchflow.flow import max_flow
from torchflow.flow.repair import route_on_forest
from torchflow.graph import Graph
from torchflow.mincost.certificate import compute_cost, compute_suboptimality
from torchflow.mincost.network import UNLIMITED, Network, Solution


def repair_solution(
    network: Network, approximation: Solution, conductance: Tensor, base_cost: Tensor, eps: float
) -> tuple[Solution, bool]:
    """Return a conserved float64 solution, and whether every problem's gap is within `eps`.

    The excess is routed on a spanning forest of the arcs that are furthest from their bounds. One
    attempt first moves to a bound each arc that reaches it under `conductance` times its reduced
    cost. That gives a regularized flow its exact zeros, and an optimum of 0 its proof.
    """
    nodes, arcs, regularization = (
        network.node_problems,
        network.arc_problems,
        network.regularization,
    )
    best, is_finished = approximation, torch.zeros_like(base_cost, dtype=torch.bool)
    for uses_bounds in (True, False) if regularization else (False, True):
        flow, potential, rounds = approximation
        if uses_bounds:
            reduced_cost = network.compute_reduced_costs(potential) + regularization * flow
            shifted = flow - reduced_cost * arcs.broadcast(conductance)
            flow = torch.where(shifted < network.capacity, flow, network.capacity)
            flow.masked_fill_(shifted <= 0, 0)
        slack = flow.minimum(network.capacity - flow)
        edges = network.edges * (slack > 0) if uses_bounds else network.edges
        flow = flow + route_on_forest(edges, slack, network.compute_excess(flow))
        flow.clamp_(min=0).clamp_(max=network.capacity)
        value = compute_cost(network.cost, flow, arcs, regularization)
        if uses_bounds:
            is_free = (value == 0) & (arcs.max(-network.cost) <= 0)
            potential = potential.masked_fill(nodes.broadcast(is_free), 0)
        is_accepted = ~(is_finished | network.find_infeasible_problems(flow))
        best = Solution(
            torch.where(arcs.broadcast(is_accepted), flow, best.flow),
            torch.where(nodes.broadcast(is_accepted), potential, best.potential),
            rounds,
        )
        error = compute_suboptimality(network, Solution(flow, potential))
        is_finished |= is_accepted & (error <= 0.99 * eps * (value + base_cost).abs())
        if is_finished.all():
            return best, True
    return best, False


def reroute_excess(network: Network, solution: Solution) -> Solution:
    """Return the float64 `solution` with its excess routed by a maximum flow, at any cost."""
    flow, excess = solution.flow, network.compute_excess(solution.flow)
    if not excess.isfinite().all():
        return solution
    limit = network.arc_problems.broadcast(network.node_problems.sum(excess.abs()))
    forward, backward = (network.capacity - flow).minimum(limit), flow.minimum(limit)
    flow = flow + _route_excess(network.edges, forward, backward, excess)[0]
    return solution._replace(flow=flow.clamp_(min=0).clamp_(max=network.capacity))


def round_solution(
    network: Network, approximation: Solution, max_steps: int
) -> tuple[Solution, bool]:
    """Return an optimal int64 solution and True, if `max_steps` maximum flows find one.

    The rounded potentials fix each arc of non-zero reduced cost at a bound, and a maximum flow
    routes the excess over the others. If some is left, the potentials behind the minimum cut rise
    until another arc becomes free. This is the primal-dual method of Ford and Fulkerson.
    """
    nodes, arcs = network.node_problems, network.arc_problems
    if not (approximation.potential < UNLIMITED // 2).all():  # the method diverged
        return approximation, False
    limit = network.compute_flow_bound().clamp(max=UNLIMITED // 2).long()
    capacity = network.capacity.minimum(arcs.broadcast(limit))
    flow, potential = (each.round().long() for each in approximation[:2])
    flow = flow.minimum(capacity)
    for _ in range(max_steps):
        reduced_cost = network.compute_reduced_costs(potential)
        flow = torch.where(reduced_cost == 0, flow, capacity * (reduced_cost < 0))
        free = (reduced_cost == 0).nonzero()[:, 0]
        change, side = _route_excess(
            network.edges[:, free],
            (capacity - flow)[free],
            flow[free],
            network.compute_excess(flow),
        )
        flow.index_add_(0, free, change)
        if not side.any():
            return Solution(flow, potential, approximation.rounds), True
        tail_side, head_side = side[network.edges]
        leaves_cut = torch.where(tail_side, flow < capacity, flow > 0) & (tail_side != head_side)
        distance = reduced_cost.abs().masked_fill_(~leaves_cut, UNLIMITED)
        step = -arcs.max(-distance)
        potential += side * nodes.broadcast(step.masked_fill_(step == UNLIMITED, 0))
    return approximation, False


def _route_excess(
    edges: Tensor, forward: Tensor, backward: Tensor, excess: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a flow that cancels most `excess`, and the mask of the nodes that the rest reaches."""
    source, sink = len(excess), len(excess) + 1
    nodes = excess.nonzero()[:, 0]
    amount = excess[nodes]
    tails = torch.cat((edges[0], nodes.masked_fill(amount > 0, source)))
    heads = torch.cat((edges[1], nodes.masked_fill(amount < 0, sink)))
    graph = Graph.from_edges(tails, heads, torch.cat((forward, amount.abs())), num_nodes=sink + 1)
    reverse_capacity = torch.cat((backward, torch.zeros_like(amount)))
    result = max_flow(
        graph, source, sink, reverse_capacity=reverse_capacity, method="combinatorial"
    )
    return result.flow[: len(forward)].to(excess.dtype), result.source_side[:source]

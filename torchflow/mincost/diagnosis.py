"""The errors of problems that have no optimum, each with its proof."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.graph.tensors import find_first_row
from torchflow.mincost.combinatorial import solve_combinatorial
from torchflow.mincost.network import Network, get_infinity
from torchflow.mincost.problem import ProblemBatch, describe_problem

MAX_LISTED_NODES = 10
CYCLE_TOLERANCE = 1e-12  # of the magnitudes of a cycle's costs, a total that is only rounding


class InfeasibleError(InputError):
    """Raised if no flow meets the supplies."""


class UnboundedError(InputError):
    """Raised if a cycle of negative cost has infinite capacity."""


def require_balanced(problems: ProblemBatch, network: Network) -> None:
    """Raise `InfeasibleError` unless each problem's supplies add up to zero."""
    total = network.node_problems.sum(network.supply)
    is_unbalanced = total.abs() > network.compute_tolerance()
    if is_unbalanced.any():
        index = find_first_row(is_unbalanced)
        raise InfeasibleError(
            f"{describe_problem(problems.batch, index)}supply adds up to "
            f"{_format_number(total[index])}; it must add up to 0, with demands as negative values"
        )


def require_bounded(problems: ProblemBatch, network: Network) -> None:
    """Raise `UnboundedError` if a feasible problem has a negative cycle of infinite capacity."""
    is_unlimited = network.capacity >= get_infinity(network.capacity)
    if network.regularization or not (is_unlimited & (network.cost < 0)).any():
        return
    # Such a cycle is part of the cheapest circulation with unit capacities on those arcs.
    cost, is_loop = network.cost, network.edges[0] == network.edges[1]
    unit_network = replace(
        network,
        supply=torch.zeros_like(network.supply),
        cost=cost if network.is_integral else cost + CYCLE_TOLERANCE * cost.abs(),
        capacity=(is_unlimited & ~is_loop).to(cost.dtype),
    )
    flow = solve_combinatorial(unit_network).flow
    used = torch.where(is_loop, is_unlimited, flow > 0.5).nonzero()[:, 0]
    (tails, heads), costs = network.edges[:, used].tolist(), unit_network.cost[used].tolist()
    for cycle in _decompose_into_cycles(tails, heads):
        if sum(costs[arc] for arc in cycle) < 0:
            require_feasible(problems, network, solve_combinatorial(network.without_costs()).flow)
            nodes = [tails[arc] for arc in cycle]
            prefix = describe_problem(problems.batch, int(network.node_problems.label[nodes[0]]))
            raise UnboundedError(
                f"{prefix}the cost is unbounded: the cycle "
                f"{_format_nodes(problems, [*nodes, nodes[0]], ' -> ')} has infinite capacity and "
                f"costs {_format_number(cost[used[cycle]].sum())}; give one of its arcs a finite "
                "capacity"
            )


def require_feasible(problems: ProblemBatch, network: Network, flow: Tensor) -> None:
    """Raise `InfeasibleError` if `flow`, which routes as much supply as can be, leaves some."""
    is_infeasible = network.find_infeasible_problems(flow)
    if not is_infeasible.any():
        return
    from scipy.sparse import coo_array, csgraph

    index = find_first_row(is_infeasible)
    is_member = network.node_problems.label == index
    excess = network.compute_excess(flow).masked_fill_(~is_member, 0)
    edges, size = network.edges, len(excess)
    residual = torch.cat((edges[:, flow < network.capacity], edges[:, flow > 0].flip(0)), 1).cpu()
    matrix = coo_array((np.ones(residual.shape[1]), residual.numpy()), (size, size)).tocsr()
    nodes = sorted(csgraph.breadth_first_order(matrix, int(excess.argmax()), True, False).tolist())
    supply, stranded = problems.data.supply.detach()[nodes].to(excess.dtype), excess[nodes].sum()
    raise InfeasibleError(
        f"{describe_problem(problems.batch, index)}the problem is infeasible: the nodes "
        f"{{{_format_nodes(problems, nodes, ', ')}}} supply {_format_number(supply.sum())}, but "
        f"the bounds of their arcs allow a net outflow of at most "
        f"{_format_number(supply.sum() - stranded)}"
    )


def _decompose_into_cycles(tails: list[int], heads: list[int]) -> Iterator[list[int]]:
    """Yield the arc indices of simple cycles that partition an Eulerian set of arcs."""
    unused: dict[int, list[int]] = {}
    for arc, tail in enumerate(tails):
        unused.setdefault(tail, []).append(arc)
    for node in unused:
        path: list[int] = []
        position = {node: 0}
        while unused[node]:
            path.append(unused[node].pop())
            node = heads[path[-1]]
            if node in position:
                cycle, path = path[position[node] :], path[: position[node]]
                for _, arc in pairwise(cycle):
                    del position[tails[arc]]
                yield cycle
            position[node] = len(path)


def _format_nodes(problems: ProblemBatch, nodes: list[int], separator: str) -> str:
    graph = problems.batch.graph
    labels = [repr(graph.labels[node % graph.num_nodes]) for node in nodes[:MAX_LISTED_NODES]]
    remainder = len(nodes) - len(labels)
    return separator.join(labels + [f"({remainder} more)"] * (remainder > 0))


def _format_number(value: Tensor) -> str:
    number = value.item()
    return f"{number:.10g}" if isinstance(number, float) and math.isfinite(number) else str(number)

"""The exact method: int64 solvers on the CPU, with the problems of a batch in parallel.

Floating data are clamped to a limit and rounded to multiples of a power of two. A problem is solved
again if its limit on the flows was too low, or that on the costs so high that accuracy was lost.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchflow.jit.thread_pool import run_interruptibly
from torchflow.jit.tiered_jit import TieredFunction, parallel_for
from torchflow.kernels import Segments
from torchflow.mincost._numba import cost_scaling, driver, network_simplex, residual_graph
from torchflow.mincost.certificate import compute_suboptimality
from torchflow.mincost.network import MAX_INTEGER_FLOW, MAX_PATH_COST, Network, Solution

ARC_COST = 100  # the cost of an arc, in entries of a sparse product
MIN_INTERRUPTIBLE_ARCS = 30_000  # a smaller problem is solved too quickly for Ctrl-C
# Cost scaling is the faster method on large sparse networks.
MIN_SCALING_NODES, MAX_SCALING_DEGREE = 20_000, 100
FLOW_BITS = 54
FLOW_LIMIT_GROWTH = 256.0
MAX_SOLVES = 300  # more than the limits need to cross the range of float64

_solver = TieredFunction(driver.solve_instances, cost_scaling, network_simplex, residual_graph)


def solve_combinatorial(network: Network) -> Solution:
    """Solve a bounded, linear problem. If it is infeasible, as much supply as can be is routed."""
    if not network.is_integral:
        return _solve_floating(network)
    limit = network.compute_flow_bound().clamp(max=MAX_INTEGER_FLOW).long()
    max_cost = _get_max_cost(network)
    capacity = network.capacity.minimum(network.arc_problems.broadcast(limit))
    return _solve_integers(
        network, network.supply, network.cost.clamp(-max_cost, max_cost), capacity
    )


def _get_max_cost(network: Network) -> int:
    return MAX_PATH_COST // (max(network.node_problems.count_items().tolist(), default=0) + 1)


def _solve_floating(network: Network) -> Solution:
    nodes, arcs = network.node_problems, network.arc_problems
    flow_bound = network.compute_flow_bound()
    flow_limit = FLOW_LIMIT_GROWTH * network.estimate_flow_scale()
    flow_limit, cost_limit = flow_limit.minimum(flow_bound), arcs.max(network.cost.abs())
    for _ in range(MAX_SOLVES):
        solution, is_limited, potential_error = _solve_quantized(network, flow_limit, cost_limit)
        needs_more_flow = is_limited & (flow_limit < flow_bound)
        # An arc whose cost exceeds the range of the optimal potentials is at a bound in any case.
        sufficient_cost = 4 * (nodes.max(solution.potential) + potential_error)
        needs_finer_costs = ~needs_more_flow & (16 * sufficient_cost < cost_limit)
        if needs_finer_costs.any():
            needs_finer_costs &= compute_suboptimality(network, solution) > 0
        if not (needs_more_flow | needs_finer_costs).any():
            break
        grown_limit = (FLOW_LIMIT_GROWTH * flow_limit).minimum(flow_bound)
        flow_limit = torch.where(needs_more_flow, grown_limit, flow_limit)
        cost_limit = torch.where(needs_finer_costs, sufficient_cost, cost_limit)
    return solution


def _solve_quantized(
    network: Network, flow_limit: Tensor, cost_limit: Tensor
) -> tuple[Solution, Tensor, Tensor]:
    """Return the solution, whether `flow_limit` binds, and a bound on the potentials' error."""
    nodes, arcs = network.node_problems, network.arc_problems
    max_capacity = arcs.max(network.capacity).maximum(nodes.sum(network.supply.abs()))
    flow_unit = _compute_unit(flow_limit.minimum(max_capacity), FLOW_BITS)
    cost_unit = _compute_unit(cost_limit, _get_max_cost(network).bit_length() - 1)
    limited = network.capacity.minimum(arcs.broadcast(flow_limit))
    capacity = (limited / arcs.broadcast(flow_unit)).round_().long()
    # Rounding toward zero keeps the reduced costs of the arcs of positive cost non-negative.
    cost = network.cost.clamp(-arcs.broadcast(cost_limit), arcs.broadcast(cost_limit))
    cost = cost.div_(arcs.broadcast(cost_unit)).long()
    supply = (network.supply / nodes.broadcast(flow_unit)).round_().long()
    flow, potential, _ = _solve_integers(network, supply, cost, capacity)
    is_saturated = (flow == capacity) & (flow > 0)
    is_limited = is_saturated & (limited < network.capacity)
    if is_limited.any():
        is_limited &= replace(network, cost=cost).compute_reduced_costs(potential) < 0
    solution = Solution(
        torch.where(is_saturated, limited, flow * arcs.broadcast(flow_unit)),
        potential * nodes.broadcast(cost_unit),
    )
    return solution, arcs.sum(is_limited.long()) > 0, cost_unit * nodes.count_items()


def _compute_unit(limit: Tensor, bit_count: int) -> Tensor:
    """Return the power of two in units of which `limit` has `bit_count` bits."""
    return (limit.frexp().exponent - bit_count).clamp(min=-1074).double().exp2()


def _solve_integers(network: Network, supply: Tensor, cost: Tensor, capacity: Tensor) -> Solution:
    nodes, arcs, edges = network.node_problems, network.arc_problems, network.edges
    node_counts, arc_counts = (each.count_items().cpu().numpy() for each in (nodes, arcs))
    node_order, arc_order = _sort_by_problem(nodes), _sort_by_problem(arcs)
    if nodes.size > 1:
        edges = nodes.rank_items()[edges]
    flow, potential = np.zeros(len(cost), np.int64), np.zeros(len(supply), np.int64)
    tail, head = edges[:, arc_order].int().contiguous().numpy(force=True).view(np.uint32)
    tensors = cost[arc_order], capacity[arc_order], supply[node_order]
    arrays = [each.contiguous().numpy(force=True) for each in tensors]
    batch = residual_graph.Instance._make([tail, head, *arrays, flow, potential])
    uses_scaling = (node_counts >= MIN_SCALING_NODES) & (
        arc_counts <= MAX_SCALING_DEGREE * node_counts
    )
    starts = (np.concatenate([[0], counts.cumsum()]) for counts in (node_counts, arc_counts))
    solve = partial(_solver.select_implementation(4 * len(cost)), batch, *starts, uses_scaling)
    cancel_flag = np.zeros(1, bool)
    sizes = int(node_counts.max(initial=0)), int(arc_counts.max(initial=0))
    create_workspace = partial(_allocate_workspace, *sizes, cancel_flag)
    run = partial(parallel_for, solve, create_workspace, nodes.size, ARC_COST * len(cost))
    if len(cost) >= MIN_INTERRUPTIBLE_ARCS:
        run_interruptibly(run, cancel_flag)
    else:
        run()
    return Solution(
        _restore_order(flow, arc_order, cost.device),
        _restore_order(potential, node_order, cost.device),
    )


def _sort_by_problem(problems: Segments) -> Tensor | slice:
    label = problems.label
    is_sorted = problems.size == 1 or bool((label[1:] >= label[:-1]).all())
    return slice(None) if is_sorted else label.argsort(stable=True)


def _restore_order(values: np.ndarray, order: Tensor | slice, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values).to(device)
    return tensor if isinstance(order, slice) else tensor.index_copy(0, order, tensor)


def _allocate_workspace(nodes: int, arcs: int, cancel_flag: np.ndarray) -> driver.Workspace:
    """Return the arrays of both methods. Those that are not used never occupy memory."""

    def allocate_arrays(count: int, size: int, dtype: type = np.uint32) -> list[np.ndarray]:
        return list(np.empty((count, size), dtype))

    size = max(nodes + 1, cost_scaling.MAX_PATH_LENGTH)
    return driver.Workspace(
        residual_graph.ResidualGraph(
            *allocate_arrays(1, size),
            *allocate_arrays(3, 2 * arcs),
            *allocate_arrays(2, 2 * arcs, np.int64),
        ),
        residual_graph.SearchTree(*allocate_arrays(5, size)),
        cost_scaling.NodeState(*allocate_arrays(2, size, np.int64), *allocate_arrays(4, size)),
        network_simplex.PricedArcs(
            *allocate_arrays(3, arcs),
            *allocate_arrays(1, arcs, np.int64),
            *allocate_arrays(1, arcs, np.int8),
        ),
        network_simplex.SpanningTree(
            *allocate_arrays(6, size), *allocate_arrays(3, size, np.int64)
        ),
        cancel_flag,
    )

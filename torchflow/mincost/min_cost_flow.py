"""The entry point of the minimum-cost flow methods."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchflow.dispatch import select_target
from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError, InputError
from torchflow.flow import Round
from torchflow.mincost import diagnosis
from torchflow.mincost.certificate import MinCostFlow, certify_solution, compute_base_cost
from torchflow.mincost.combinatorial import solve_combinatorial
from torchflow.mincost.gradients import attach_gradients
from torchflow.mincost.interior_point import solve_interior_point
from torchflow.mincost.network import Network, Solution
from torchflow.mincost.piecewise_linear import solve_piecewise_linear
from torchflow.mincost.problem import ProblemBatch
from torchflow.torch_compat import is_autograd_active
from torchflow.validation import check_choice, check_tolerance

Method = Literal["auto", "combinatorial", "electrical"]
Callback = Callable[[Round], object]
MIN_EPS = 1e-9
MIN_ACCELERATOR_ELEMENTS = 200_000  # arcs * columns; below this, "auto" runs on the CPU


@entry_point
def solve_min_cost_flow(
    arcs: Any,
    supply: Any = None,
    cost: Any = None,
    *,
    capacity: Any = None,
    lower_bound: Any = None,
    regularization: float = 0.0,
    eps: float = 1e-6,
    method: Method = "auto",
    callback: Callback | None = None,
) -> MinCostFlow:
    """Compute the cheapest flow that meets `supply`, and potentials that prove it within `eps`.

    The flow minimizes Σ cost · flow + regularization / 2 · Σ flow². Its cost is differentiable in
    `supply`, `cost`, `capacity` and `lower_bound`, and with `regularization` so is the flow itself.
    Arguments with k columns give k problems, and so do the graphs of a batch.

    Args:
        arcs: a (2, m) edge index, a sparse matrix, a PyG graph, a directed NetworkX graph, or a
            `Graph`, each of whose edges is an arc from `edges[0]` to `edges[1]`. Parallel arcs stay
            separate. A `MinCostProblem` also supplies the defaults of the next four arguments.
        supply: the (n,) or (n, k) net outflow of each node, so that a demand is negative, or a
            dictionary by node. It must add up to 0, apart from rounding.
        cost: the (m,) or (m, k) cost of a unit of flow, of any sign. This and the next two may also
            be a number, or the name of a NetworkX edge attribute.
        capacity: (m,) or (m, k) upper bounds; `inf` is allowed. The default is the weights of
            `arcs`, or NetworkX's "capacity" attribute, or `inf` if it has none.
        lower_bound: (m,) or (m, k) lower bounds, 0 by default. A negative one, or `-inf`, allows
            flow against the arc, at minus its cost.
        regularization: a number >= 0. Default 0.
        eps: the largest relative gap, from 1e-9 to below 1. Default 1e-6. Without `regularization`,
            integer data are solved exactly.
        method: "combinatorial" is the network simplex method or cost scaling, exact and on the CPU.
            "electrical" is an interior-point method whose steps are electrical flows. "auto"
            (default) takes the first, but tries the second before it for a large problem on a GPU.
            `regularization` needs the second. If that stalls, the first one finishes.
        callback: called with a `Round` after each round.

    Returns:
        A `MinCostFlow`.

    Raises:
        InputError: also if a problem is infeasible or unbounded. The message names the total
            supply, a set of nodes whose supply cannot leave, or a cycle of negative cost.
        ConvergenceError: if float64 cannot resolve the gap, for data of extremely different sizes.

    >>> solve_min_cost_flow([[0, 1, 0], [1, 2, 2]], [4, 0, -4], [1, 1, 5], capacity=3).exact
    11
    """
    problems = ProblemBatch.from_input(arcs, supply, cost, capacity, lower_bound, regularization)
    return solve_problems(problems, eps, method, callback)


def solve_problems(
    problems: ProblemBatch,
    eps: float,
    method: Method,
    callback: Callback | None,
    *,
    allow_infeasible: bool = False,
) -> MinCostFlow:
    """Solve and certify `problems`. With `allow_infeasible`, an infeasible one has value `inf`."""
    check_choice(method, "method", Method)
    eps = check_tolerance(eps, "eps", MIN_EPS)
    if problems.regularization and method == "combinatorial":
        raise InputError('regularization needs method="electrical" or "auto", got "combinatorial"')

    def solve_detached(detached: ProblemBatch) -> MinCostFlow:
        return _solve_stacked(detached, eps, method, callback, allow_infeasible)

    result = problems.call_detached(solve_detached)
    if is_autograd_active(*problems.data):
        zero, flow = attach_gradients(problems, result.flow, result.potential)
        zero = zero.masked_fill(result.value.isinf(), 0)
        result = replace(result, value=result.value + zero, bound=result.bound + zero, flow=flow)
    return _restore_layout(problems, result)


def _solve_stacked(
    problems: ProblemBatch,
    eps: float,
    method: Method,
    callback: Callback | None,
    allow_infeasible: bool,
) -> MinCostFlow:
    """Return the result on the stacked arcs and nodes, with one row of values for each problem."""
    network = Network.from_problems(problems)
    if not allow_infeasible:
        diagnosis.require_balanced(problems, network)
        diagnosis.require_bounded(problems, network)

    def report_round(step: int, fraction: float, lower: Tensor, upper: Tensor) -> None:
        if callback:
            callback(Round(step, fraction, *map(problems.batch.unstack_problems, (lower, upper))))

    is_finished, solution = False, None
    if (
        method == "electrical"
        or problems.regularization
        or _should_use_accelerator(network, method)
    ):
        base_cost = compute_base_cost(problems, network)
        solution, is_finished = solve_interior_point(network, base_cost, eps, report_round)
    if solution is None or not is_finished:
        solution = _solve_exactly(problems, network, allow_infeasible)
    result = certify_solution(problems, network, solution)
    report_round(result.rounds, 1.0, result.bound, result.value)
    if not (result.gap <= eps).all():
        best = _restore_layout(problems, result)
        raise ConvergenceError(
            f"did not reach a feasible flow with a gap of {eps:g}: {best}; increase eps, or "
            "narrow the range of magnitudes in cost and capacity",
            best,
        )
    return result


def _solve_exactly(problems: ProblemBatch, network: Network, allow_infeasible: bool) -> Solution:
    """Solve by the combinatorial method, which alone can tell whether a problem is infeasible."""
    solution = solve_combinatorial(network.without_costs() if network.regularization else network)
    if not allow_infeasible:
        diagnosis.require_feasible(problems, network, solution.flow)
    return solve_piecewise_linear(network, solution.flow) if network.regularization else solution


def _should_use_accelerator(network: Network, method: Method) -> bool:
    element_count = len(network.cost)
    return (
        method == "auto"
        and element_count >= MIN_ACCELERATOR_ELEMENTS
        and not select_target(network.cost.device, element_count, detached=True).is_cpu
    )


def _restore_layout(problems: ProblemBatch, result: MinCostFlow) -> MinCostFlow:
    """Give the fields of a stacked result the caller's axes and dtype."""
    batch = problems.batch
    exact = np.array(result.exact, object).reshape(batch.num_copies, batch.graph.num_graphs).T
    value, bound, gap = map(batch.unstack_problems, (result.value, result.bound, result.gap))
    columns = () if batch.num_columns is None else (batch.num_columns,)
    return MinCostFlow(
        value,
        bound,
        gap,
        batch.unstack(_cast_values(result.flow, problems.dtype)).view(
            batch.graph.num_edges, *columns
        ),
        batch.unstack(_cast_values(result.potential, None)).view(batch.graph.num_nodes, *columns),
        result.rounds,
        exact.reshape(tuple(value.shape)).tolist(),
    )


def _cast_values(values: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Cast to `dtype`, or else to float64 unless integers would be rounded."""
    if dtype is None and not values.is_floating_point() and (values.abs() > 2**53).any():
        return values
    return values.to(dtype or torch.float64)

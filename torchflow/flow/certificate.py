"""The result of `max_flow`, recomputed from the flow and the cut of any method."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchflow.dispatch import MIN_JIT_ELEMENTS, Target, select_target
from torchflow.errors import ConvergenceError
from torchflow.flow import exact_flows
from torchflow.flow._numba.flow_verification import FlowCheckResult
from torchflow.flow.problem import MaxFlowProblem, NetworkProblem, create_unbounded_error
from torchflow.graph.tensors import allocate_tensor
from torchflow.kernels.incidence import apply_incidence_transpose
from torchflow.progress import Progress
from torchflow.torch_compat import is_autograd_active


@dataclass(frozen=True)
class Round(Progress):
    """The state after one round, which a flow function passes to its `callback`.

    Attributes:
        lower, upper: the best bounds so far on each optimum, in the shape of `MaxFlow.value`.
        weights: for "mwu" and "paths", the oracle's edge weights, in the shape of `MaxFlow.flow`.
        width: for those methods, the largest congestion of the oracle's flow, shaped as `lower`.
    """

    lower: Tensor
    upper: Tensor
    weights: Tensor | None = None
    width: Tensor | None = None


@dataclass(frozen=True, eq=False)
class MaxFlow:
    """A feasible flow and a cut. The optimum lies between `value` and `bound`.

    `value`, `bound` and `gap` are float64: scalars, with an axis for the graphs of a batch and then
    one for k problems.

    Attributes:
        value: the net flow from the source to the sink.
        bound: the capacity of the edges that leave `source_side`.
        gap: (bound - value) / bound.
        flow: (m,) or (m, k), within the capacities. Apart from rounding to their floating dtype,
            its imbalances sum to at most 1e-9 of `value`. Integer capacities give float64, with
            integer values under an exact method, or int64 if one exceeds 2^53.
        source_side: the (n,) or (n, k) boolean mask of the cut.
        rounds: the number of reweighting rounds; 0 for "combinatorial" and "push_relabel".
        exact: the optimum as a Python int, if the capacities are integers and the gap proves it;
            otherwise None. For a batch, nested lists in the shape of `value`.
    """

    value: Tensor
    bound: Tensor
    gap: Tensor
    flow: Tensor
    source_side: Tensor
    rounds: int
    exact: Any

    def __repr__(self) -> str:
        exact = f", exact={self.exact}" if isinstance(self.exact, int) else ""
        return f"MaxFlow({format_bounds(self.value, self.bound, self.gap)}{exact})"


def format_bounds(value: Tensor, bound: Tensor, gap: Tensor) -> str:
    if value.ndim:
        max_gap = max(gap.flatten().tolist(), default=0)
        return f"problems={tuple(value.shape)}, largest_gap={max_gap:.1e}"
    return f"value={value.item():.10g}, bound={bound.item():.10g}, gap={gap.item():.1e}"


def certify_flow(
    problem: MaxFlowProblem,
    flow: Tensor,
    side: Tensor,
    rounds: int,
    eps: float,
    *,
    is_rounded: bool = False,
) -> MaxFlow:
    """Check the (m, k) `flow` and the (n, k) `side`, and raise unless they are within `eps`.

    `is_rounded` says that `flow` is an exactly conserved flow, rounded to its dtype.
    """
    graph_input, graph = problem.graph_input, problem.graph
    rows = [
        [FlowCheckResult(*check) for check in row]
        for row in verify_flow(problem, flow, side).tolist()
    ]
    checks = [check for row in rows for check in row]
    if any(check.value == math.inf for check in checks):
        raise create_unbounded_error()
    is_feasible = all(check.is_feasible(is_rounded) for check in checks)
    exact: list[Any] = [[check.exact if is_feasible else None for check in row] for row in rows]
    shape = [graph.num_graphs] * (graph.batch is not None) + [side.shape[1]] * problem.batched
    statistics = [(check.value, check.bound, check.gap) for check in checks]
    table = torch.tensor(statistics, dtype=torch.float64, device=graph.device).view(*shape, 3)
    value, bound, gap = map(torch.clone, table.unbind(-1))

    dtype = graph_input.get_result_dtype() if graph_input.floating else torch.float64
    is_large = any(check.bound > 2**40 for check in checks)  # float64 sums may be inexact
    if is_large and is_feasible and not flow.is_floating_point():
        exact = _compute_exact_values(problem, flow, side)
        dtype = torch.int64 if (flow.abs() > 2**53).any() else dtype
    if not problem.batched:
        flow, side, exact = flow.squeeze(1), side.squeeze(1), [row[0] for row in exact]
    flow, optimum = _cast_flow(flow, dtype), exact[0] if graph.batch is None else exact
    result = MaxFlow(value, bound, gap, flow, side, rounds, optimum)
    if not (is_feasible and all(check.gap <= eps for check in checks)):
        requirement = f"a gap of {eps:g}" if is_feasible else "a feasible flow"
        raise ConvergenceError(
            f"did not reach {requirement} in {rounds} rounds: {result}; increase eps, or use "
            'method="combinatorial"',
            result,
        )
    return result


def attach_gradients(problem: MaxFlowProblem, result: MaxFlow) -> MaxFlow:
    """Return `result` with the subgradient of `value` and `bound`: 1 on each edge of the cut."""
    if not is_autograd_active(problem.forward, problem.backward):
        return result
    side = result.source_side.view(problem.source.shape)
    capacity = compute_cut_capacity(problem, side).view(result.value.shape)
    zero = (capacity - capacity.detach()).nan_to_num(0.0)
    return replace(result, value=result.value + zero, bound=result.bound + zero)


def verify_flow(problem: MaxFlowProblem, flow: Tensor, side: Tensor) -> Tensor:
    """Return the (graphs, k, 6) fields of `FlowCheckResult`. `flow` is int64 or float64."""
    tensors = problem.tensors
    target = select_target(flow.device, 2 * flow.numel())
    if target is Target.CPU_COMPILED:
        return exact_flows.verify_flow(tensors, flow, side)
    if target is Target.CPU_INTERPRETED and tensors.element_count < MIN_JIT_ELEMENTS:
        return exact_flows.verify_flow(tensors, flow, side, interpret=True)
    graph, forward, backward = problem.graph, problem.forward, problem.backward
    outflow = apply_incidence_transpose(graph.edges, flow.double(), graph.num_nodes)
    excess = outflow.masked_fill(problem.source | problem.sink, 0).abs()
    is_within_capacity = ((flow <= forward) & (-flow <= backward)).all(0)
    separates = ((side >= problem.source) & ~(side & problem.sink)).all(0)
    fields = {
        "bound": compute_cut_capacity(problem, side),
        "outflow": problem.node_graphs.sum(outflow * problem.source),
        "total_excess": problem.node_graphs.sum(excess),
        "max_excess": problem.node_graphs.max(excess),
        "is_valid": is_within_capacity & separates,
        "is_integral": problem.has_integer_capacities,
    }
    return torch.stack(
        torch.broadcast_tensors(*(fields[name] for name in FlowCheckResult._fields)), -1
    )


def _find_cut_edges(problem: NetworkProblem, side: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the edges in any cut, their signs (1 leaving, -1 entering), and their capacities."""
    tails, heads = side[problem.graph.edges]
    cut = (tails != heads).any(1).nonzero()[:, 0]
    sign = tails[cut].long() - heads[cut].long()
    capacity = torch.where(sign > 0, problem.forward[cut], problem.backward[cut])
    return cut, sign, capacity.masked_fill(sign == 0, 0)


def compute_cut_capacity(problem: NetworkProblem, side: Tensor) -> Tensor:
    """Return the (graphs, k) capacities of the edges that leave `side`, differentiably."""
    cut, _, capacity = _find_cut_edges(problem, side)
    return problem.node_graphs.select(problem.graph.edges[0, cut]).sum(capacity.double())


def _cast_flow(flow: Tensor, dtype: torch.dtype) -> Tensor:
    if flow.dtype == dtype or flow.numel() < 2**20:
        return flow.to(dtype)
    return allocate_tensor(flow.t().shape, dtype, flow.device).t().copy_(flow)


def _compute_exact_values(
    problem: MaxFlowProblem, flow: Tensor, side: Tensor
) -> list[list[int | None]]:
    """Return the capacities of the cuts that an exactly conserved int64 flow saturates."""
    graph, (cut, sign, capacity) = problem.graph, _find_cut_edges(problem, side)
    is_unbalanced = (apply_incidence_transpose(graph.edges, flow, graph.num_nodes) != 0) & ~(
        problem.source | problem.sink
    )
    high, low, slack = (  # in two 32-bit halves, whose sums cannot overflow
        problem.node_graphs.select(graph.edges[0, cut]).sum(part.long())
        for part in (capacity >> 32, capacity & (2**32 - 1), sign * flow[cut] != capacity)
    )
    rows = torch.stack(
        (high, low, slack + problem.node_graphs.sum(is_unbalanced.long())), -1
    ).tolist()
    return [[None if violations else (hi << 32) + lo for hi, lo, violations in row] for row in rows]

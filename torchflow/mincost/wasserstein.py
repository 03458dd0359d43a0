"""The earth mover's distance on a graph, as a minimum-cost flow without capacities."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchflow.electrical.laplacian_operator import get_column_count
from torchflow.entry_point import entry_point
from torchflow.errors import InputError
from torchflow.graph import GraphInput
from torchflow.graph.arguments import check_node_data
from torchflow.graph.batch import GraphBatch
from torchflow.graph.components import label_components
from torchflow.graph.tensors import find_first_row
from torchflow.kernels import Segments, select_backend
from torchflow.mincost.min_cost_flow import Callback, Method, solve_problems
from torchflow.mincost.network import balance_supply
from torchflow.mincost.problem import (
    DOUBLE_ROUNDING,
    ProblemBatch,
    ProblemData,
    describe_problem,
    estimate_single_rounding,
)
from torchflow.torch_compat import call_detached


@entry_point
def compute_wasserstein_distance(
    g: Any,
    p: Any,
    q: Any,
    *,
    weight: Any = None,
    eps: float = 1e-6,
    method: Method = "auto",
    callback: Callback | None = None,
) -> Tensor:
    """Return W₁, the least total of mass times distance that moves `p` to `q` along the edges.

    It is differentiable in `p`, `q` and the lengths. Time and memory depend on the number of edges,
    and no matrix of distances is formed.

    Args:
        g: a `Graph`, or any input that converts to one. Arcs are directed.
        p, q: the (n,) or (n, k) non-negative mass of each node. In each graph and column their
            totals must be equal, apart from the rounding of float32.
        weight: (m,) or (m, k) lengths, by default the graph's weights. A length of 0 is free, and
            the shortest of parallel edges counts.
        eps, method, callback: as in `solve_min_cost_flow`.

    Returns:
        A scalar, with an axis for the graphs of a batch and then one for k columns. It is `inf`,
        with zero gradients, where some mass has no path to its destination.

    >>> compute_wasserstein_distance(Graph.from_edges([0, 1], [1, 2], [2, 3]), [1, 0, 0], [0, 0, 1])
    tensor(5., dtype=torch.float64)
    """
    graph_input = GraphInput.from_input(g, weight, directed=True)
    masses = {"p": _check_mass(graph_input, p, "p"), "q": _check_mass(graph_input, q, "q")}
    graph, length = graph_input.graph, graph_input.weight
    if graph_input.reverse is None:
        length = torch.cat((length, length))
        edges = torch.cat((graph.edges, graph.edges.flip(0)), 1)
        graph = graph.with_fields(edges=edges, weight=edges.new_ones(1).expand(len(length)))
    batch = GraphBatch(graph, get_column_count(weight=length, **masses))
    is_floating = any(each.is_floating_point() for each in masses.values())
    tolerance = estimate_single_rounding(*masses.values()) if is_floating else 0.0
    supply, is_separated = _compute_supply(graph_input, batch, tolerance, *masses.values())
    # Only one-way arcs can leave a rounding error of the balanced supply without a path.
    rounding = DOUBLE_ROUNDING if graph_input.reverse is None else tolerance
    length = batch.stack(length)
    bounds = (supply.new_full((1,), bound).expand(len(length)) for bound in (math.inf, 0))
    problems = ProblemBatch(batch, ProblemData(supply, length, *bounds), rounding)
    distance = solve_problems(problems, eps, method, callback, allow_infeasible=True).value
    distance = distance.masked_fill(batch.unstack_problems(is_separated), math.inf)
    return distance.to(graph_input.get_result_dtype(p, q))


def _check_mass(graph_input: GraphInput, value: Any, name: str) -> Tensor:
    mass = check_node_data(graph_input, value, name)
    if (mass < 0).any():
        raise InputError(f"{name} is negative in row {find_first_row(mass < 0)}; mass must be >= 0")
    return mass


def _compute_supply(
    graph_input: GraphInput, batch: GraphBatch, tolerance: float, p: Tensor, q: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the stacked `p - q`, balanced in each component, and which problems cannot be.

    Those get no supply. Elsewhere `q` is scaled to the total of `p`, so that rounding is no error.
    """
    graph, problems = graph_input.graph, batch.node_problems
    p, q = batch.stack(p).double(), batch.stack(q).double()

    def find_unequal_totals(segments: Segments) -> tuple[Tensor, Tensor, Tensor]:
        p_total, q_total = segments.sum(p), segments.sum(q)
        return (p_total - q_total).abs() > tolerance * (p_total + q_total), p_total, q_total

    is_unequal, *totals = find_unequal_totals(problems)
    if is_unequal.any():
        index = find_first_row(is_unequal)
        p_sum, q_sum = (total[index].item() for total in totals)
        raise InputError(
            f"{describe_problem(batch, index)}p adds up to {p_sum:.10g} and q to {q_sum:.10g}; "
            "divide each by its sum"
        )
    label = call_detached(partial(_label_components, graph.num_nodes), graph.edges)
    count = int(label.max()) + 1 if len(label) else 0
    copy_index = torch.arange(batch.num_copies, device=label.device)[:, None]
    components = Segments((label + count * copy_index).flatten(), count * batch.num_copies)
    is_unequal, p_total, q_total = find_unequal_totals(components)
    is_separated = problems.sum(components.broadcast(is_unequal).long()) > 0
    ratio = torch.where(q_total > 0, p_total, 1.0) / torch.where(q_total > 0, q_total, 1.0)
    supply = p - q * components.broadcast(ratio)
    # If `p` is close to `q`, the rounding error of their difference is large beside it.
    supply = balance_supply(supply.detach(), components) + (supply - supply.detach())
    return supply.masked_fill(problems.broadcast(is_separated), 0), is_separated


def _label_components(node_count: int, edges: Tensor) -> Tensor:
    pattern = select_backend(edges.device, edges.numel()).build_pattern(edges, node_count)
    return label_components(pattern, torch.ones_like(edges[0]))

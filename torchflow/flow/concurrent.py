"""The largest factor by which many demands can be routed at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from torchflow.certificate import compute_relative_gap
from torchflow.electrical.laplacian_operator import as_block, get_column_count
from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError, InputError
from torchflow.flow.certificate import Round, format_bounds
from torchflow.flow.congestion import solve_concurrent_flow
from torchflow.graph import Graph, GraphInput
from torchflow.graph.arguments import check_node_indices
from torchflow.graph.batch import GraphBatch
from torchflow.graph.tensors import find_first_row
from torchflow.progress import estimate_progress
from torchflow.torch_compat import call_detached
from torchflow.validation import check_tolerance

MIN_EPS = 1e-5
MAX_FLOW_ENTRIES = 2**29


@dataclass(frozen=True, eq=False)
class ConcurrentFlow:
    """A flow that routes `value` times every demand, and dual lengths that prove `bound`.

    `value`, `bound` and `gap` are shaped as in `MaxFlow`. For k problems the flow and the lengths
    have a last axis of k.

    Attributes:
        value: the factor that `flow` attains.
        bound: Σ capacity · length / Σ demand · distance under `lengths`.
        gap: (bound - value) / bound.
        flow: (m, s). Column j carries the demands that start at `sources[j]`. On each edge the
            absolute values sum to at most the capacity, or that of their direction.
        sources: the (s,) indices of the distinct sources, in ascending order.
        lengths: (m,) float64, scaled so that Σ demand · distance is 1 unless `bound` is 0.
        reverse_lengths: the lengths against the edges in a directed problem, and otherwise None.
        rounds: the largest number of reweighting rounds of any problem.
    """

    value: Tensor
    bound: Tensor
    gap: Tensor
    flow: Tensor
    sources: Tensor
    lengths: Tensor
    reverse_lengths: Tensor | None
    rounds: int

    def __repr__(self) -> str:
        return f"ConcurrentFlow({format_bounds(self.value, self.bound, self.gap)})"


@entry_point
def concurrent_flow(
    g: Any,
    sources: Any,
    sinks: Any,
    demands: Any = 1,
    *,
    weight: Any = None,
    reverse_capacity: Any = None,
    eps: float = 0.01,
    callback: Callable[[Round], object] | None = None,
) -> ConcurrentFlow:
    """Maximize λ such that λ `demands[i]` flows from `sources[i]` to `sinks[i]`, for all i at once.

    `value` and `bound` have the gradient of `bound` at fixed lengths, in the capacities and the
    demands.

    Args:
        g: a `Graph`, or anything that one of its constructors takes. Arcs are directed, and no flow
            passes through `g.zones`. Each graph of a batch is a separate problem.
        sources, sinks: (p,) nodes, or one for all pairs. A pair of equal nodes is ignored.
        demands: a scalar (default 1), (p,) or (p, k), finite and at least 0.
        weight: (m,) or (m, k) capacities; by default the graph's weights.
        reverse_capacity: (m,) or (m, k) capacities against the edges; by default undirected.
        eps: the largest relative gap, from 1e-5 to below 1; by default 0.01.
        callback: called after each round with a `Round` for the problem being solved.

    Returns:
        A `ConcurrentFlow`.

    Raises:
        InputError: also if λ is unbounded, or `flow` would have more than 2^29 entries.
        ConvergenceError: if the gap is not reached.

    >>> path = Graph.from_edges([0, 1], [1, 2], [6, 6])
    >>> round(float(concurrent_flow(path, [0, 1], [2, 2], [1, 2]).value), 9)
    2.0
    """
    eps = check_tolerance(eps, "eps", MIN_EPS)
    graph_input = GraphInput.from_input(
        g, weight, capacities=True, directed=True, reverse_capacity=reverse_capacity
    )
    graph = graph_input.graph
    (pairs, demand) = _check_commodities(graph_input, sources, sinks, demands)
    capacities = (
        [graph_input.weight]
        if graph_input.reverse is None
        else [graph_input.weight, graph_input.reverse]
    )
    columns = get_column_count(
        weight=capacities[0], reverse_capacity=capacities[-1], demands=demand
    )
    num_columns = 1 if columns is None else columns
    capacity = torch.stack(
        [as_block(each.double()).expand(-1, num_columns) for each in capacities], 1
    )
    demand, unique_sources = as_block(demand.double()).expand(-1, num_columns), pairs[0].unique()
    if graph.num_edges * len(unique_sources) * num_columns > MAX_FLOW_ENTRIES:
        raise InputError(
            f"flow would have {graph.num_edges} * {len(unique_sources) * num_columns} entries "
            f"(edges * sources), more than {MAX_FLOW_ENTRIES}; merge nearby sources"
        )
    solve = partial(_solve_problems, graph, eps, callback)
    flow, length, distance, value, rounds = call_detached(
        solve, graph.edges, pairs, capacity, demand
    )
    graphs = GraphBatch(graph).node_problems
    edge_volume = (capacity.masked_fill(length == 0, 0) * length).sum(1)
    volume = graphs.select(graph.edges[0]).sum(edge_volume)
    bound = volume / graphs.select(pairs[0]).sum(demand * distance)
    value = value.minimum(bound.detach())
    gap, value = compute_relative_gap(value, bound.detach()), value + (bound - bound.detach())
    if columns is None:
        value, bound, gap, flow, length = (x[..., 0] for x in (value, bound, gap, flow, length))
    if graph.batch is None:
        value, bound, gap = value[0], bound[0], gap[0]
    flow = flow.to(graph_input.get_result_dtype(demands))
    reverse = None if graph_input.reverse is None else length[:, 1]
    result = ConcurrentFlow(value, bound, gap, flow, unique_sources, length[:, 0], reverse, rounds)
    if not (gap <= eps).all():
        raise ConvergenceError(
            f"did not reach a gap of {eps:g} in {rounds} rounds: {result}; increase eps", result
        )
    return result


def _check_commodities(
    graph_input: GraphInput, sources: Any, sinks: Any, demands: Any
) -> tuple[Tensor, Tensor]:
    """Return the (2, p) pairs in the order of their sources, and their demands."""
    endpoints = [
        check_node_indices(graph_input, *each) for each in ((sources, "sources"), (sinks, "sinks"))
    ]
    if not all(each.ndim for each in endpoints):
        endpoints = torch.broadcast_tensors(*endpoints)
    source_nodes, sink_nodes = torch.atleast_1d(endpoints)
    demand = graph_input.convert_argument(demands, "demands")
    demand = demand.expand(len(source_nodes)) if demand.ndim == 0 else demand
    if not source_nodes.shape == sink_nodes.shape == demand.shape[:1] or demand.ndim > 2:
        shapes = ", ".join(str(tuple(each.shape)) for each in (source_nodes, sink_nodes, demand))
        raise InputError(
            f"sources, sinks and demands have shapes {shapes}; each needs one row for each pair"
        )
    is_invalid = (demand < 0) | ~demand.isfinite()
    if is_invalid.any():
        raise InputError(
            f"demands is negative, NaN or infinite in row {find_first_row(is_invalid)}; to "
            "reverse a demand, swap its source and its sink"
        )
    graphs = GraphBatch(graph_input.graph).node_problems
    spans_graphs = graphs.select(source_nodes).label != graphs.select(sink_nodes).label
    if spans_graphs.any():
        raise InputError(
            f"pair {find_first_row(spans_graphs)} has its source and sink in different graphs"
        )
    order = source_nodes.argsort(stable=True)
    return torch.stack((source_nodes, sink_nodes))[:, order], demand[order]


def _solve_problems(
    graph: Graph, eps: float, callback: Callable[[Round], object] | None, *tensors: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
    """Return flows (m, s, k), lengths (m, directions, k), distances (p, k), values and rounds."""
    segments = [GraphBatch(graph).node_problems.select(endpoints[0]) for endpoints in tensors[:2]]
    edges, pairs, capacity, demand = tensors
    unique_sources, num_columns = pairs[0].unique(), demand.shape[1]
    flow = demand.new_zeros(num_columns, len(unique_sources), len(capacity)).permute(2, 1, 0)
    length, distance = torch.zeros_like(capacity), torch.zeros_like(demand)
    value = demand.new_zeros(graph.num_graphs, num_columns)
    rounds = [0] * (graph.num_graphs * num_columns)
    edge_groups, pair_groups = (
        each.label.argsort(stable=True).split(each.count_items().tolist()) for each in segments
    )

    def report_bounds(index: int, lower: float, upper: float) -> None:
        rounds[index] += 1
        if callback:
            fraction = (index + estimate_progress(1 - lower / upper, eps)) / len(rounds)
            callback(Round(sum(rounds), fraction, *demand.new_tensor([lower, upper])))

    for index, (graph_index, column) in enumerate(
        product(range(graph.num_graphs), range(num_columns))
    ):
        edge_ids, pair_ids = edge_groups[graph_index], pair_groups[graph_index]
        pair_ids = pair_ids[
            (demand[pair_ids, column] > 0) & (pairs[0, pair_ids] != pairs[1, pair_ids])
        ]
        if not len(pair_ids):
            raise InputError(
                "the concurrent flow is unbounded: every problem needs a positive demand between "
                "two different nodes"
            )
        arguments = (
            edges[:, edge_ids],
            pairs[:, pair_ids],
            capacity[edge_ids, :, column],
            demand[pair_ids, column],
        )
        solution = solve_concurrent_flow(
            *arguments, graph.zones, eps, partial(report_bounds, index)
        )
        source_index = torch.searchsorted(unique_sources, pairs[0, pair_ids].unique())
        flow[edge_ids[:, None], source_index, column] = solution.flow
        value[graph_index, column] = solution.value
        length[edge_ids, :, column], distance[pair_ids, column] = solution.length, solution.distance
    return flow, length, distance, value, max(rounds, default=0)

"""The arguments of `solve_min_cost_flow`, checked and joined into one disjoint graph."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchflow.electrical.laplacian_operator import get_column_count
from torchflow.errors import InputError
from torchflow.graph import FlowProblem, Graph, GraphInput, converters
from torchflow.graph.arguments import check_node_data
from torchflow.graph.batch import GraphBatch
from torchflow.graph.graph_input import list_float_dtypes
from torchflow.graph.min_cost_problem import MinCostProblem
from torchflow.graph.tensors import CPU, as_tensor, convert_weight, find_first_row
from torchflow.torch_compat import call_detached
from torchflow.validation import check_real

DOUBLE_ROUNDING, SINGLE_ROUNDING = 1e-12, 1e-6  # the relative error of a long sum


class ProblemData(NamedTuple):
    """The numbers of all problems, stacked as by `GraphBatch.stack`: floating or int64."""

    supply: Tensor
    cost: Tensor
    capacity: Tensor
    lower_bound: Tensor


@dataclass(frozen=True, eq=False)
class ProblemBatch:
    """A problem for each column of the arguments, on each graph of a batch.

    Attributes:
        data: differentiable in the caller's tensors.
        rounding: the relative error of a sum of floating supplies and bounds.
        dtype: that of a floating result, or None if no argument is floating.
    """

    batch: GraphBatch
    data: ProblemData
    rounding: float
    regularization: float = 0.0
    dtype: torch.dtype | None = None

    @classmethod
    def from_input(
        cls, arcs: Any, supply: Any, cost: Any, capacity: Any, lower_bound: Any, regularization: Any
    ) -> Self:
        if isinstance(arcs, MinCostProblem):
            supply = arcs.supply if supply is None else supply
            cost = arcs.cost if cost is None else cost
            lower_bound = arcs.lower_bound if lower_bound is None else lower_bound
            arcs = arcs.graph
        if supply is None or cost is None:
            raise InputError("supply and cost are required unless arcs is a MinCostProblem")
        if isinstance(regularization, Tensor) and regularization.requires_grad:
            raise InputError(
                "regularization gets no gradient; pass 1, and divide cost by the tensor instead"
            )
        regularization = check_real(regularization, "regularization", 0)
        graph_input = _convert_arcs(arcs, supply)
        graph = graph_input.graph
        if capacity is None:
            capacity = graph.weight if graph.weighted else math.inf
        given = {"cost": cost, "capacity": capacity, "lower_bound": lower_bound}
        values = {"supply": _convert_supply(graph_input, supply)}
        for name, value in given.items():
            values[name] = _convert_arc_data(arcs, graph, 0 if value is None else value, name)
        _check_values(graph, values["cost"], values["capacity"], values["lower_bound"])
        batch = GraphBatch(graph, get_column_count(**values))
        data = ProblemData(*map(batch.stack, values.values()))
        if graph.zones is not None:
            is_closed = batch.stack(graph.zones) & (data.supply == 0)
            is_blocked = is_closed[batch.edges].any(0)
            capacity = torch.where(is_blocked, data.lower_bound.clamp(min=0), data.capacity)
            data = data._replace(capacity=capacity)
        floating = list_float_dtypes(supply, *given.values())
        dtype = graph_input.get_result_dtype(supply, *given.values()) if floating else None
        amounts = data.supply, data.capacity, data.lower_bound
        is_double = all(each.element_size() == 8 for each in amounts)
        rounding = DOUBLE_ROUNDING if is_double else estimate_single_rounding(*amounts)
        return cls(batch, data, rounding, regularization, dtype)

    def call_detached[Result](self, function: Callable[[Self], Result]) -> Result:
        """Return `function` of a copy whose tensors no mode of autograd tracks."""
        graph, num_columns = self.batch.graph, self.batch.num_columns

        def rebuild_and_call(edges: Tensor, graph_index: Tensor, *data: Tensor) -> Result:
            plain = graph.with_fields(edges=edges, batch=graph_index if is_batch else None)
            return function(
                replace(self, batch=GraphBatch(plain, num_columns), data=ProblemData(*data))
            )

        is_batch = graph.batch is not None
        graph_index = graph.edges if graph.batch is None else graph.batch
        return call_detached(rebuild_and_call, graph.edges, graph_index, *self.data)


def estimate_single_rounding(*tensors: Tensor) -> float:
    """Return the relative error of a sum in float32, or in a coarser dtype of `tensors`."""
    spacings = (torch.finfo(each.dtype).eps for each in tensors if each.is_floating_point())
    return SINGLE_ROUNDING + max(spacings, default=0.0)


def describe_problem(batch: GraphBatch, index: int) -> str:
    """Return the prefix of an error message that names problem `index`, if there are many."""
    column, graph = divmod(index, batch.graph.num_graphs)
    names = [f"graph {graph}"] * (batch.graph.batch is not None)
    names += [f"column {column}"] * (batch.num_columns is not None)
    return f"in {', '.join(names)}, " if names else ""


def _convert_arcs(arcs: Any, supply: Any) -> GraphInput:
    """Return the structure of `arcs`. An edge index has a node for each row of `supply`."""
    if isinstance(arcs, FlowProblem):
        raise InputError("a FlowProblem has no costs; pass its arcs as a Graph or an edge index")
    if converters.is_networkx(arcs):
        if not arcs.is_directed():
            raise InputError("arcs is an undirected NetworkX graph; pass arcs.to_directed()")
        has_capacity = any("capacity" in data for _, _, data in arcs.edges(data=True))
        edge_list = converters.convert_networkx_to_edges(arcs, "capacity" if has_capacity else None)
        graph = Graph.from_edge_list(edge_list)
        return GraphInput(graph, graph.weight, by_label=True)
    graph = GraphInput.from_input(arcs, capacities=True, directed=True, check_values=False).graph
    if isinstance(arcs, list | tuple) or getattr(arcs, "shape", None) == graph.edges.shape:
        row_count = len(supply) if isinstance(supply, list | tuple) else 0
        row_count = next(iter(getattr(supply, "shape", ())), row_count)
        if graph.batch is None and row_count > graph.num_nodes:
            graph = graph.with_fields(num_nodes=row_count, labels=range(row_count))
    return GraphInput(graph, graph.weight)


def _convert_supply(graph_input: GraphInput, supply: Any) -> Tensor:
    if isinstance(supply, Mapping):
        nodes = graph_input.resolve_nodes([[node] for node in supply], "supply").flatten()
        amounts = graph_input.convert_argument(list(supply.values()), "supply")
        zeros = amounts.new_zeros(graph_input.graph.num_nodes, *amounts.shape[1:])
        supply = zeros.index_copy(0, nodes, amounts)
    supply = check_node_data(graph_input, supply, "supply")
    return supply if supply.is_floating_point() else supply.long()


def _convert_arc_data(arcs: Any, graph: Graph, value: Any, name: str) -> Tensor:
    """Return the argument `name` as (m,) or (m, k). It may name a NetworkX edge attribute."""
    if isinstance(value, str) and converters.is_networkx(arcs):
        rows = [data for _, _, data in arcs.edges(data=True)]
        if rows and not any(value in data for data in rows):
            raise InputError(f"{name} is {value!r}, but no edge has that attribute")
        default = math.inf if name == "capacity" else 0  # as in NetworkX
        value = as_tensor([data.get(value, default) for data in rows], name, CPU)
    return convert_weight(value, name, graph.device, graph.num_edges, allow_columns=True)


def _check_values(graph: Graph, cost: Tensor, capacity: Tensor, lower_bound: Tensor) -> None:
    get_column_count(cost=cost, capacity=capacity, lower_bound=lower_bound)
    if capacity.ndim != lower_bound.ndim:
        capacity, lower_bound = (x if x.ndim == 2 else x[:, None] for x in (capacity, lower_bound))
    conditions = {
        "cost must be finite": cost.isfinite(),
        "capacity must be at least lower_bound, which is 0 by default": capacity >= lower_bound,
    }
    if capacity.is_floating_point() and lower_bound.is_floating_point():
        is_finite = (lower_bound < math.inf) & (capacity > -math.inf)
        conditions["lower_bound must not be inf, nor capacity -inf"] = is_finite
    are_valid = torch.stack([mask.all() for mask in conditions.values()]).tolist()
    for (requirement, mask), is_valid in zip(conditions.items(), are_valid, strict=True):
        if not is_valid:
            row = find_first_row(~mask)
            tail, head = graph.get_endpoint_labels(row)
            raise InputError(f"{requirement}, but is not on arc {row}, {tail!r} -> {head!r}")

"""The checked input of a flow or cut function, in the one form that every method takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from torchflow.electrical.laplacian_operator import get_column_count
from torchflow.errors import InputError
from torchflow.flow.exact_flows import FlowTensors, to_column_major
from torchflow.graph import FlowProblem, Graph, GraphInput
from torchflow.graph.batch import GraphBatch
from torchflow.graph.components import label_components
from torchflow.graph.tensors import find_first_row
from torchflow.kernels import Segments
from torchflow.torch_compat import call_detached, is_transform_active


@dataclass(frozen=True, eq=False)
class NetworkProblem:
    """A flow problem for each of k columns, on each graph of a batch.

    Attributes:
        forward, backward: (m, k) capacities along and against each edge, floating or int64.
        source, sink: (n, k) data of the terminals, which each subclass defines.
        batched: whether the arguments have a column axis, which the results then have too.
    """

    graph_input: GraphInput
    forward: Tensor
    backward: Tensor
    source: Tensor
    sink: Tensor
    batched: bool

    def call_detached[Result](self, function: Callable[[Self], Result]) -> Result:
        """Return `function` of a copy of this problem that no mode of autograd tracks."""

        def call_function(edges: Tensor, nodes: Tensor, *columns: Tensor) -> Result:
            graph, (forward, backward, source, sink) = self.graph, columns
            batch = None if graph.batch is None else nodes
            if edges is not graph.edges or batch is not graph.batch:  # made within torch.func
                graph = graph.with_fields(edges=edges, batch=batch)
            graph_input = replace(self.graph_input, graph=graph)
            backward = backward if self.directed else forward
            return function(type(self)(graph_input, forward, backward, source, sink, self.batched))

        edges, *columns, batch, _ = self.tensors
        if not any(each.requires_grad for each in columns) and not is_transform_active(*columns):
            return function(self)
        with torch.no_grad():
            return call_detached(call_function, edges, edges if batch is None else batch, *columns)

    @property
    def graph(self) -> Graph:
        return self.graph_input.graph

    @property
    def directed(self) -> bool:
        return self.graph_input.reverse is not None

    @property
    def tensors(self) -> FlowTensors:
        """The tensors alone, for the kernels."""
        graph = self.graph
        by_column = self.forward, self.backward, self.source, self.sink
        return FlowTensors(graph.edges, *by_column, graph.batch, graph.num_graphs)

    @cached_property
    def batch(self) -> GraphBatch:
        """One copy of the graph for each column."""
        return GraphBatch(self.graph, self.source.shape[1] if self.batched else None)

    @cached_property
    def node_graphs(self) -> Segments:
        """The graph of each node, which reduces (n, k) values to (graphs, k)."""
        return GraphBatch(self.graph).node_problems


class MaxFlowProblem(NetworkProblem):
    """The checked input of `max_flow`. `source` and `sink` are disjoint masks."""

    @cached_property
    def has_integer_capacities(self) -> Tensor:
        """The (k,) mask of the columns whose capacities are all integers or infinite."""
        mask = self.source.new_ones(self.source.shape[1])
        if self.forward.is_floating_point():
            for capacity in (self.forward, self.backward)[: 1 + self.directed]:
                mask &= (capacity == capacity.floor()).all(0)
        return mask

    @classmethod
    def from_input(cls, g: Any, source: Any, sink: Any, weight: Any, reverse_capacity: Any) -> Self:
        if isinstance(g, FlowProblem):
            source, sink = g.source if source is None else source, g.sink if sink is None else sink
        if source is None or sink is None:
            raise InputError("source and sink are required unless g is a FlowProblem")
        graph_input = GraphInput.from_input(
            g, weight, capacities=True, directed=True, reverse_capacity=reverse_capacity
        )
        forward = graph_input.weight
        backward = forward if graph_input.reverse is None else graph_input.reverse
        if forward.dtype != backward.dtype:
            forward, backward = forward.double(), backward.double()
        arguments = {
            "weight": forward,
            "reverse_capacity": backward,
            "source": _to_terminal_mask(graph_input, source, "source"),
            "sink": _to_terminal_mask(graph_input, sink, "sink"),
        }
        columns = get_column_count(**arguments)
        forward, source, sink = (
            expand_columns(arguments[name], columns) for name in ("weight", "source", "sink")
        )
        backward = forward if graph_input.reverse is None else expand_columns(backward, columns)
        if (source & sink).count_nonzero():
            node = graph_input.graph.labels[find_first_row(source & sink)]
            raise InputError(f"node {node!r} is both a source and a sink; they must differ")
        if graph_input.graph.zones is not None:
            is_closed = graph_input.graph.zones[:, None] & ~(source | sink)
            blocked = is_closed[graph_input.graph.edges].any(0)
            forward = forward.masked_fill(blocked, 0)
            backward = forward if graph_input.reverse is None else backward.masked_fill(blocked, 0)
        return cls(graph_input, forward, backward, source, sink, columns is not None)


def expand_columns(values: Tensor, columns: int | None) -> Tensor:
    """Return (rows,) or (rows, columns) `values` as contiguous columns; one if that is None."""
    if values.ndim == 2:
        return to_column_major(values)
    return values[:, None] if columns in (None, 1) else values[:, None].expand(-1, columns)


def create_unbounded_error() -> InputError:
    return InputError(
        "the flow is unbounded, or beyond float64: a path of infinite or huge capacities leads "
        "from a source to a sink; give one of its edges a smaller capacity"
    )


def require_bounded(problem: MaxFlowProblem) -> None:
    """Raise if edges of infinite capacity join a source to a sink in an undirected problem."""
    is_infinite, batch = problem.forward.isinf(), problem.batch
    if not is_infinite.any():
        return
    component = label_components(batch.pattern, batch.stack(is_infinite))
    sources, sinks = (component[batch.stack(mask)] for mask in (problem.source, problem.sink))
    if torch.isin(sources, sinks).any():
        raise create_unbounded_error()


def _to_terminal_mask(graph_input: GraphInput, value: Any, name: str) -> Tensor:
    """Return a mask of shape (n,), or (n, k) for k problems."""
    graph, is_set = graph_input.graph, isinstance(value, set | frozenset)
    if type(value) is int and not graph_input.by_label and 0 <= value < graph.num_nodes:
        return torch.arange(graph.num_nodes, device=graph.device) == value  # the fast path
    resolved = graph_input.resolve_nodes(value, name)
    if resolved.dtype == torch.bool:
        if resolved.ndim not in (1, 2) or len(resolved) != graph.num_nodes:
            raise InputError(
                f"the mask {name} has shape {tuple(resolved.shape)}; it needs one row per node, "
                f"({graph.num_nodes},) or ({graph.num_nodes}, k)"
            )
        mask = resolved
    else:
        nodes = resolved
        if nodes.ndim > 1:
            raise InputError(
                f"{name} must be a node, a set, a boolean mask, or one node per problem"
            )
        if is_set or nodes.ndim == 0 or _has_one_node_per_graph(graph, nodes):
            mask = nodes.new_zeros(graph.num_nodes, dtype=torch.bool).index_fill_(0, nodes, True)
        else:
            mask = nodes.new_zeros(len(nodes), graph.num_nodes, dtype=torch.bool)
            mask = mask.scatter_(1, nodes[:, None], True).T
    if not (len(mask) and mask.view(torch.uint8).amax(0).all()):  # `any` is not vectorised
        raise InputError(f"{name} contains no node; every problem needs at least one")
    return mask


def _has_one_node_per_graph(graph: Graph, nodes: Tensor) -> bool:
    if graph.batch is None:
        return False
    return torch.equal(graph.batch[nodes], torch.arange(graph.num_graphs, device=graph.device))

"""Conversion of the caller's graphs and weights to a `CsrBatch`, and of results back."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from torchflow.cuts.csr_batch import CsrBatch
from torchflow.errors import InputError
from torchflow.graph import GraphInput
from torchflow.graph.batch import GraphBatch
from torchflow.graph.tensors import find_first_row
from torchflow.kernels import Segments, select_backend

MEAN_CUT_COUNT = 4  # the average number of cuts that a search refines together


@dataclass(frozen=True, eq=False)
class CutInput:
    """The checked input, as a `batch` with one graph for each problem of `layout`.

    Attributes:
        weight_scale: (graphs,) the power of two by which each graph's weights were divided.
        node_order: the index in `layout` of each node of `batch`, or None if they are equal.
    """

    graph_input: GraphInput
    layout: GraphBatch
    batch: CsrBatch
    weight_scale: Tensor
    node_order: Tensor | None

    @classmethod
    def from_input(cls, g: Any, weight: Any, *, signed: bool = False) -> Self:
        graph_input = GraphInput.from_input(g, weight, signed=signed)
        graph, weight = graph_input.graph, graph_input.weight.detach().double()
        layout = GraphBatch(graph, weight.shape[1] if weight.ndim == 2 else None)
        if not layout.num_copies:
            raise InputError("weight has no columns; pass (m,) weights, or (m, k) with k >= 1")
        element_count = MEAN_CUT_COUNT * (layout.edges.numel() + layout.num_nodes)
        backend = select_backend(graph.device, element_count)
        edges, values, label = layout.edges, layout.stack(weight), layout.node_problems.label
        node_order = None
        if graph.batch is not None and (label.diff() < 0).any():
            label, node_order = label.sort(stable=True)
            edges = node_order.argsort()[edges]
        if not values.all():
            edges, values = edges[:, values != 0], values[values != 0]
        is_unchanged = edges is graph.edges
        pattern = graph.pattern if is_unchanged else backend.build_pattern(edges, len(label))
        values, graphs = (
            backend.gather_values(values, pattern.edge),
            Segments(label, layout.num_problems),
        )
        batch = CsrBatch(pattern.with_values(values), graphs, element_count)
        degree = (batch.with_values(values.abs()) if signed else batch).degree
        scale = _get_power_of_two_scale(graphs.max(degree))
        values /= scale if len(scale) == 1 else scale[label][batch.adjacency.rows]
        return cls(graph_input, layout, batch.with_values(values), scale, node_order)

    def convert_node_weight(self, node_weight: Any) -> tuple[Tensor, Tensor]:
        """Check the (n,) `node_weight`, and return its `normalize_weights` on `batch`."""
        n = self.layout.graph.num_nodes
        weight = self.graph_input.convert_argument(node_weight, "node_weight")
        if weight.shape != (n,):
            raise InputError(f"node_weight must have shape ({n},), got {tuple(weight.shape)}")
        if not (is_valid := weight.isfinite() & (weight >= 0)).all():
            node = find_first_row(~is_valid)
            raise InputError(
                f"node_weight must be finite and >= 0, got {weight[node].item()} at node {node}"
            )
        weight = self.layout.stack(weight.detach().double())
        weight = weight if self.node_order is None else weight[self.node_order]
        if (is_zero := self.batch.graphs.sum(weight) == 0).any():
            name = self.describe_graph(find_first_row(is_zero))
            raise InputError(f"node_weight is 0 on all nodes of {name}")
        return normalize_weights(weight, self.batch.graphs)

    def describe_graph(self, index: int) -> str:
        """Return the name of graph `index` of `batch` for an error message."""
        column, index = divmod(index, self.layout.graph.num_graphs)
        name = "the graph" if self.layout.graph.batch is None else f"graph {index}"
        return name if self.layout.num_columns is None else f"{name} in column {column}"

    def restore_node_values(self, values: Tensor) -> Tensor:
        """Return a copy of the node data of `batch` in the caller's order, (n, ...[, k])."""
        if self.node_order is not None:
            values = torch.empty_like(values).index_copy_(0, self.node_order, values)
        return self.layout.unstack(values).clone(memory_format=torch.contiguous_format)

    def restore_graph_values(self, values: Tensor) -> Tensor:
        """Return a copy of the (graphs,) `values`, with only the axes of the caller's input."""
        return self.layout.unstack_problems(values.clone())

    def compute_cut_weight(self, labels: Tensor) -> Tensor:
        """Return each graph's float64 weight of edges between different `labels` of the caller."""
        graph = self.layout.graph
        u, v = (labels.index_select(0, endpoint) for endpoint in graph.edges)
        weight = self.graph_input.weight.double().where(u != v, 0.0)
        cut = weight.sum(0) if graph.batch is None else GraphBatch(graph).edge_problems.sum(weight)
        return check_finite(cut, "the cut")


def normalize_weights(weight: Tensor, graphs: Segments) -> tuple[Tensor, Tensor]:
    """Return the node `weight` divided by a power of two for each graph, and those powers."""
    scale = _get_power_of_two_scale(graphs.max(weight))
    return weight / graphs.broadcast(scale), scale


def _get_power_of_two_scale(maxima: Tensor) -> Tensor:
    """Return powers of two near `maxima`, or 1/2 for 0. Division by them is exact."""
    if not _is_finite(maxima):
        raise InputError("a weighted degree is too large for float64; rescale the weights")
    return (maxima.frexp().exponent - 1).double().exp2()


def check_finite(values: Tensor, name: str) -> Tensor:
    """Return the result `values`, or raise `InputError` if it has overflowed."""
    if not _is_finite(values):
        raise InputError(f"{name} is too large for float64; rescale the weights")
    return values


def _is_finite(values: Tensor) -> bool:
    return math.isfinite(values.item()) if values.numel() == 1 else bool(values.isfinite().all())


def format_result(result: Any, *fields: str) -> str:
    """Return the `repr` of `result`, in which a batched field shows only its shape."""
    values = {name: getattr(result, name).detach() for name in fields}
    items = (
        f"{name}={f'<{tuple(value.shape)}>' if value.ndim else f'{value.item():.8g}'}"
        for name, value in values.items()
    )
    return f"{type(result).__name__}({', '.join(items)})"

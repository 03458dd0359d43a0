"""Conversion of the caller's graph to pencils, each with components of a similar size."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.graph import Graph, GraphInput
from torchflow.graph.arcs import ArcToEdgeMap
from torchflow.graph.batch import GraphBatch
from torchflow.graph.components import label_components
from torchflow.kernels import Segments
from torchflow.linalg.dense_batches import SizeBuckets
from torchflow.sparsifiers.dense import DensePencil
from torchflow.sparsifiers.forest import create_graph, select_edges
from torchflow.sparsifiers.iterative import MIN_WEIGHT_RATIO, IterativePencil
from torchflow.sparsifiers.pencil import Pencil

MAX_DENSE_NODES = 400  # components of up to this size are dense matrices,
MAX_ILL_CONDITIONED_NODES = 2048  # or up to this size if their bottleneck is < MIN_WEIGHT_RATIO,
MIN_DENSE_WEIGHT_RATIO = 1e-100  # but never if it is below this
MIN_SCALED_WEIGHT = 1e-200  # so lighter edges may be clamped to this


class PencilBatch(NamedTuple):
    """A pencil, and the indices of its edges and components in the `SimplifiedGraph`."""

    pencil: Pencil
    edges: Tensor | slice
    components: Tensor


class SimplifiedGraph:
    """A graph without self-loops, parallel edges and zero weights, and its components.

    `weight` has k columns. The first is the graph, and the others are to be compared with it.

    Attributes:
        edge_ids: (m,) the first input edge of each edge.
        total_weight: (m,) the float64 sums of the first column over parallel edges.
        weight: (m, k) the sums of all columns, divided by the component's largest `total_weight`.
        edges: each edge's component.
        external_edges: the input edges that join two components. They are not among the m.
        rank: for each component, the number of edges in a spanning tree.
        graphs: each component's graph in the batch.
        is_layered: whether `_split_layers` had to split some component.
    """

    def __init__(self, graph: Graph, weight: Tensor, max_dense_nodes: int | None = None) -> None:
        max_dense_nodes = max_dense_nodes or MAX_DENSE_NODES
        edge_ids, simple, weight = _merge_parallel_edges(graph, weight.detach().double())
        label, origin = simple.components(), torch.arange(graph.num_nodes, device=graph.device)
        needs_dense, sizes = _find_ill_conditioned(simple, label), label.bincount()[label]
        is_dense = (sizes <= max_dense_nodes) | (needs_dense & (sizes <= MAX_ILL_CONDITIONED_NODES))
        if needs_dense.any():
            is_dense &= ~_find_ill_conditioned(simple, label, MIN_DENSE_WEIGHT_RATIO)
        self.is_layered = bool((needs_dense & ~is_dense).any())
        if self.is_layered:
            simple, origin = _split_layers(simple, needs_dense & ~is_dense)
            label = simple.components()
            is_dense = is_dense[origin] | (label.bincount()[label] <= max_dense_nodes)

        self.edge_ids, self.external_edges = edge_ids, edge_ids[:0]
        if weight.shape[1] > 1:
            is_internal = label[simple.edges[0]] == label[simple.edges[1]]
            self.edge_ids, self.external_edges = edge_ids[is_internal], edge_ids[~is_internal]
            simple, weight = select_edges(simple, is_internal.nonzero()[:, 0]), weight[is_internal]

        self.rank, self.total_weight = label.bincount() - 1, weight[:, 0]
        self._nodes = nodes = Segments(label, len(self.rank))
        self.edges = edges = nodes.select(simple.edges[0])
        self.weight = _scale_weights(weight, edges.broadcast(edges.max(self.total_weight)))
        graph_index = GraphBatch(graph).node_problems.label[origin]
        self.graphs = Segments(nodes.max(graph_index), graph.num_graphs)
        self._is_dense = nodes.max(is_dense.long()) > 0
        self._graph = _replace_weight(simple, self.weight[:, 0])

    def iterate_pencils(self, mask: Tensor) -> Iterator[PencilBatch]:
        """Yield the components in `mask`, building one pencil at a time."""
        graph, mask = self._graph, mask & (self.rank > 0)
        if (mask & ~self._is_dense).any():
            yield self._create_iterative_pencil(mask & ~self._is_dense)
        if len(dense_nodes := self._nodes.broadcast(mask & self._is_dense).nonzero()[:, 0]):
            buckets = SizeBuckets(self._nodes, dense_nodes)
            for stack, (index, edges) in zip(buckets, buckets.split(graph.edges), strict=True):
                padded = create_graph(edges, graph.weight[index], stack.size)
                yield PencilBatch(DensePencil(padded, stack.sizes - 1), index, stack.parts)

    def _create_iterative_pencil(self, mask: Tensor) -> PencilBatch:
        graph, label, components = self._graph, self._nodes.label, mask.nonzero()[:, 0]
        if mask.all():
            return PencilBatch(IterativePencil(graph, label, self.rank), slice(None), components)
        node_mask, index = mask[label], self.edges.broadcast(mask).nonzero()[:, 0]
        graph, label = select_edges(graph, index), (mask.cumsum(0) - 1)[label[node_mask]]
        graph = create_graph((node_mask.cumsum(0) - 1)[graph.edges], graph.weight, len(label))
        return PencilBatch(IterativePencil(graph, label, self.rank[components]), index, components)


def convert_input(g: Any, weight: Any) -> tuple[GraphInput, Graph]:
    """Return the checked input, and its graph with this call's weights: a copy for each column."""
    graph_input = GraphInput.from_input(g, weight)
    graph, weight = graph_input.graph, graph_input.weight.detach()
    if weight.ndim == 1:
        return graph_input, _replace_weight(graph, weight)
    if graph.batch is not None or not weight.shape[1]:
        raise InputError("a weight of shape (m, k) needs a single graph, and k >= 1")
    batch = GraphBatch(graph, weight.shape[1])
    copies = create_graph(batch.edges, batch.stack(weight), batch.num_nodes)
    (label, k), dtype = batch.node_problems, graph.default_dtype
    return graph_input, replace(copies, default_dtype=dtype, batch=label, num_graphs=k)


def _replace_weight(graph: Graph, weight: Tensor) -> Graph:
    """Return `graph` with `weight`, keeping its sparsity pattern if that has been built."""
    result = replace(graph, weight=weight.contiguous(), weighted=True)
    if "pattern" in vars(graph):
        vars(result)["pattern"] = graph.pattern
    return result


def _merge_parallel_edges(graph: Graph, weight: Tensor) -> tuple[Tensor, Graph, Tensor]:
    """Return the first edge, the graph and the summed weights of the distinct, weighted pairs."""
    ids = ((graph.edges[0] != graph.edges[1]) & weight.any(1)).nonzero()[:, 0]
    if len(ids) < len(weight):
        graph, weight = select_edges(graph, ids), weight[ids]
    pairing = ArcToEdgeMap.from_arcs(graph)
    if (num_edges := pairing.edges.shape[1]) == len(ids):
        return ids, _replace_weight(graph, weight[:, 0]), weight
    first, weight = ids.new_zeros(num_edges), pairing.sum_by_direction(weight).sum(0)
    first.scatter_reduce_(0, pairing.slot.long() % num_edges, ids, "amin", include_self=False)
    return first, create_graph(pairing.edges, weight[:, 0].contiguous(), graph.num_nodes), weight


def _scale_weights(weight: Tensor, scale: Tensor) -> Tensor:
    """Return `weight / scale`. Raises on overflow, and keeps positive weights positive."""
    scaled = weight / scale[:, None]
    if not len(scaled):
        return scaled
    low, high = scaled.aminmax()
    if not high < 1 / MIN_DENSE_WEIGHT_RATIO:
        raise InputError("the weights' sums or ratios are too large for float64; rescale them")
    if low >= MIN_SCALED_WEIGHT:
        return scaled
    return scaled.clamp_min(MIN_SCALED_WEIGHT) * (weight > 0)


def _label_heavy_components(graph: Graph, weight: Tensor, label: Tensor, ratio: float) -> Tensor:
    """Label the components without the edges below `ratio` times the heaviest of their `label`."""
    edges = Segments(label, len(label)).select(graph.edges[0])
    return label_components(graph.pattern, weight > ratio * edges.broadcast(edges.max(weight)))


def _find_ill_conditioned(graph: Graph, label: Tensor, ratio: float = MIN_WEIGHT_RATIO) -> Tensor:
    """Return the node mask of the components whose bottleneck is below `ratio` of their maximum."""
    weight = graph.weight
    if not len(weight) or weight.min() > ratio * weight.max():
        return torch.zeros_like(label, dtype=torch.bool)
    heavy_label = _label_heavy_components(graph, weight, label, ratio)
    return heavy_label.bincount()[heavy_label] < label.bincount()[label]


def _split_layers(graph: Graph, node_mask: Tensor) -> tuple[Graph, Tensor]:
    """Move the bottleneck edges of the components in `node_mask` onto copies of their endpoints.

    L is the sum of the layers' Laplacians, so bounds that hold for each layer hold for it. For a
    bridge they are tight. Returns the new graph, and the node of which each node is a copy.
    """
    n, layer = graph.num_nodes, torch.zeros_like(graph.edges[0])
    is_pending = node_mask[graph.edges[0]]
    while (weight := graph.weight * is_pending).any():
        label = label_components(graph.pattern, weight)
        u, v = _label_heavy_components(graph, weight, label, MIN_WEIGHT_RATIO)[graph.edges]
        is_pending &= u != v
        layer += is_pending
    nodes, edges = (graph.edges + n * layer).unique(return_inverse=True)
    return create_graph(edges, graph.weight, len(nodes)), nodes % n

"""Conversion to torch-sparse. Every function accepts its `SparseTensor` as a graph."""

from typing import Any

import torch
from torch import Tensor
from torch_sparse import SparseTensor

from torchflow.errors import InputError
from torchflow.graph.graph_input import as_graph
from torchflow.graph.tensors import as_tensor, broadcast_rows


def to_sparse_tensor(g: Any, values: Any = None, *, flow: bool = False) -> SparseTensor:
    """Convert a graph's adjacency matrix, or a sparse tensor of torch, with gradients.

    Args:
        g: any input that converts to a `Graph`, or a result such as `diffusion_matrix`'s.
        values: (m,) or (m, k) entries, one for each edge of `g` as a `Graph`, such as
            `effective_resistance(g)`. Those of parallel edges add. Default None: the weights.
        flow: whether an entry against its edge's direction is negated. Default False.

    Returns:
        An (n, n) `SparseTensor`.
    """
    if values is None and isinstance(g, Tensor) and g.is_sparse:
        return SparseTensor.from_edge_index(g.coalesce().indices(), g.coalesce().values(), g.shape)
    graph = as_graph(g)
    values = graph.weight if values is None else as_tensor(values, "values", graph.device)
    if values.shape[:1] != (graph.num_edges,):
        raise InputError(f"values needs one row for each of the graph's {graph.num_edges} edges")
    indexed_graph = graph.with_weight(torch.arange(graph.num_edges, device=graph.device))
    arcs, edge = indexed_graph.to_edge_index()
    entries = values[edge]
    if flow:
        entries = entries * broadcast_rows(2 * (arcs[0] == graph.edges[0, edge]) - 1, entries)
    return SparseTensor.from_edge_index(arcs, entries, (graph.num_nodes,) * 2).coalesce()

"""Checks of the node data and node indices that the algorithms take."""

import math
from typing import Any

from torch import Tensor

from torchflow.errors import InputError
from torchflow.graph import GraphInput
from torchflow.graph.tensors import as_nodes, find_first_row
from torchflow.torch_compat import reduce_vmap_by_maximum


def check_node_data(
    graph_input: GraphInput, value: Any, name: str, row_count: int | None = None
) -> Tensor:
    """Return `value`, which must be finite and (row_count,) or (row_count, k); by default n."""
    row_count = graph_input.graph.num_nodes if row_count is None else row_count
    values = graph_input.convert_argument(value, name)
    if values.ndim not in (1, 2) or len(values) != row_count:
        is_edge_index = graph_input.arc_map is not None and row_count == graph_input.graph.num_nodes
        hint = "; Graph.from_edge_index takes num_nodes, if the last nodes are isolated"
        if graph_input.reverse is not None and not graph_input.by_label:
            is_edge_index = row_count == graph_input.graph.num_nodes
            hint = "; if the last nodes are isolated, pass a sparse matrix or a Data with num_nodes"
        raise InputError(
            f"{name} has shape {tuple(values.shape)}; it needs one row per node, "
            f"({row_count},) or ({row_count}, k){hint if is_edge_index else ''}"
        )
    if values.is_floating_point() and not math.isfinite(reduce_vmap_by_maximum(values.sum())):
        is_nonfinite = ~reduce_vmap_by_maximum(values).isfinite()
        if is_nonfinite.any():
            raise InputError(f"{name} is NaN or infinite in row {find_first_row(is_nonfinite)}")
    return values


def check_node_indices(graph_input: GraphInput, value: Any, name: str) -> Tensor:
    """Return the node argument `name`, of any shape, as int64 indices. A mask is an error."""
    return as_nodes(graph_input.resolve_nodes(value, name), name, graph_input.graph.device)


def require_single_weight_column(graph_input: GraphInput) -> GraphInput:
    """Return `graph_input`, whose weight must have shape (m,)."""
    if graph_input.weight.ndim != 1:
        raise InputError("weight must have shape (m,) here; join copies with Graph.from_graphs")
    return graph_input

"""Units that keep extreme weights within float64, and the conversion of results from them."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.errors import InputError
from torchflow.graph import GraphInput
from torchflow.graph.tensors import broadcast_rows
from torchflow.linalg.scaling import compute_component_units, compute_positive_range
from torchflow.torch_compat import call_detached, reduce_vmap_by_maximum

SAFE_RANGE = 1e-50, 1e50  # of weights that need no scaling; it includes every float32


def normalize_weights(graph_input: GraphInput) -> tuple[GraphInput, Tensor]:
    """Return `graph_input` with extreme weights divided by a power of two for each component.

    The second result is each node's unit, (n,) or (n, k) like the weights.
    """
    weight, size = graph_input.weight, graph_input.graph.num_nodes
    if weight.dtype == torch.float64:
        min_weight, max_weight = call_detached(compute_positive_range, weight)
        if min_weight < SAFE_RANGE[0] or max_weight > SAFE_RANGE[1]:
            return _scale_components(graph_input)
    return graph_input, weight.new_ones((size, *weight.shape[1:]), dtype=torch.float64)


def create_normalized_operator(g: Any, weight: Any) -> tuple[GraphInput, LaplacianOperator, Tensor]:
    """Return the input after `normalize_weights`, its operator, and each node's unit."""
    graph_input, unit = normalize_weights(GraphInput.from_input(g, weight))
    return graph_input, LaplacianOperator(graph_input.graph, graph_input.weight), unit


def _scale_components(graph_input: GraphInput) -> tuple[GraphInput, Tensor]:
    operator = LaplacianOperator(graph_input.graph, graph_input.weight)
    u, v = graph_input.graph.edges
    units = compute_component_units(operator.adjacency, operator.shift, operator.components)
    unit = operator.batch.unstack(operator.components.broadcast(units))
    weight = graph_input.weight.masked_fill(broadcast_rows(u == v, graph_input.weight), 0)
    scaled = weight / unit[u]
    underflows = (scaled == 0) & (weight > 0)  # which must not disconnect a component
    return replace(graph_input, weight=scaled.masked_fill(underflows, math.ulp(0))), unit


def cast_result(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Return the float64 `values` as `dtype`, or raise `InputError` if one of them overflows."""
    result = values.to(dtype)
    if is_finite(result):
        return result
    hint = "rescale the inputs" if dtype == torch.float64 else "pass float64 inputs"
    raise InputError(f"{name} overflows {str(dtype).removeprefix('torch.')}; {hint}")


def is_finite(values: Tensor) -> bool:
    """Return whether all `values` are finite. A sum decides the usual case in one pass."""
    if math.isfinite(reduce_vmap_by_maximum(values.sum())):
        return True
    return bool(reduce_vmap_by_maximum(values).isfinite().all())

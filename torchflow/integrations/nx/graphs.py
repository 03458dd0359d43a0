"""NetworkX graphs as `Graph`s, with NetworkX's defaults and its order of the nodes."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.graph import Graph


def reject_if(condition: Any, description: str) -> None:
    """Raise `NotImplementedError` if `condition` holds, so that NetworkX tries another backend."""
    if condition:
        raise NotImplementedError(f"the torchflow backend does not support {description}")


def read_graph(
    graph: Any, attribute: Hashable | None, default: float = 1
) -> tuple[Graph, list[Any]]:
    """Return the graph, on the CPU and in the order of `graph.edges`, and its edge `attribute`."""
    reject_if(callable(attribute), "a function as the weight")
    indices = {node: i for i, node in enumerate(graph)}
    edges = list(graph.edges(data=True))
    endpoints = [np.fromiter((indices[edge[end]] for edge in edges), np.int64) for end in (0, 1)]
    values = [default if attribute is None else edge[2].get(attribute, default) for edge in edges]
    return replace(Graph.from_edges(*endpoints, num_nodes=len(indices)), labels=list(graph)), values


def set_weights(g: Graph, weights: Any) -> Graph:
    """Return `g` with float64 `weights`, on CUDA if it is available."""
    weights = np.asarray(weights, float)
    reject_if(not (np.isfinite(weights) & (weights >= 0)).all(), "negative or infinite weights")
    return g.with_weight(weights).to("cuda" if torch.cuda.is_available() else "cpu")


def get_node_indices(g: Graph, nodes: Iterable[Hashable]) -> Tensor:
    indices = {node: i for i, node in enumerate(g.labels)}
    return g.edges.new_tensor([indices[node] for node in nodes])


def to_node_dict(g: Graph, values: Tensor) -> dict[Hashable, Any]:
    return dict(zip(g.labels, values.tolist(), strict=True))

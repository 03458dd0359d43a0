"""The result of every format's reader, and the helpers that the formats share."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.graph.arcs import merge_opposite_arcs
from torchflow.graph.edge_list import EdgeList
from torchflow.graph.min_cost_problem import MinCostProblem
from torchflow.graph.tensors import CPU, as_tensor
from torchflow.io.lines import Lines

Weights = Literal["conductance", "resistance", "ignore"]
Kind = Literal["arcs", "mirrored", "matrix", "triangle", "capacities", "edges"]


@dataclass(frozen=True)
class ParsedGraph:
    """The rows of a file, before its weights are interpreted and its arcs are merged.

    Attributes:
        arcs: one arc for each row.
        line_numbers: of the rows, in a text file.
        kind: "arcs" are merged by the default rules. "mirrored" arcs must all have opposites.
            "matrix" and "triangle" are the entries of a general and of a symmetric matrix.
            "capacities" are directed. "edges" need no merging.
        weights: the default meaning of the weights.
        terminals: the sources and sinks of a flow problem.
        reverse: the reverse capacities of "edges".
        directed: whether the format or the header declares "arcs" to be directed.
        node_weight, num_zones, min_cost_problem: as in `GraphFile`.
    """

    arcs: EdgeList
    line_numbers: np.ndarray | range | None = None
    kind: Kind = "arcs"
    weights: Weights = "conductance"
    terminals: tuple[set[int], set[int]] | None = None
    reverse: torch.Tensor | None = None
    directed: bool = False
    node_weight: np.ndarray | None = None
    num_zones: int = 0
    min_cost_problem: MinCostProblem | None = None


def create_edge_list(
    endpoints: Any, weight: np.ndarray | None, labels: Sequence[Hashable]
) -> EdgeList:
    """Return the edge list with the (2, m) node indices `endpoints`."""
    return replace(EdgeList.from_arrays(np.asarray(endpoints), weight, len(labels)), labels=labels)


def parse_arcs(body: Lines, num_nodes: int, width: int, prefix_size: int = 0) -> EdgeList:
    """Parse lines of `width` words: a prefix, two 1-based nodes and an optional weight."""
    tail, head, *rest = body.split_columns(" ", width)[prefix_size:]
    weight = rest[0].parse_numbers("weight") if rest else None
    endpoints = [tail.parse_nodes(num_nodes), head.parse_nodes(num_nodes)]
    return create_edge_list(endpoints, weight, range(1, num_nodes + 1))


def merge_parallel_edges(g: Graph) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the endpoints and weights of the edges of `g`, with parallel edges summed."""
    weight = g.weight.detach()
    weight = weight.double() if weight.is_floating_point() else weight
    edge_list = replace(EdgeList.from_edge_list(g), weight=weight)
    edge_list = merge_opposite_arcs(EdgeList.from_edge_list(edge_list, "cpu"), "sum")
    u, v = edge_list.edges.numpy()
    return u, v, edge_list.weight.numpy()


def check_node_weight(value: Any, num_nodes: int) -> np.ndarray:
    """Return node weights of shape (num_nodes,) or (num_nodes, k) as an (n, k) array."""
    value = value.cpu() if isinstance(value, torch.Tensor) else value
    weight = as_tensor(value, "node_weight", CPU)
    if weight.ndim not in (1, 2) or len(weight) != num_nodes or not weight.numel():
        raise InputError(
            f"node_weight must have shape ({num_nodes},) or ({num_nodes}, k), "
            f"got {tuple(weight.shape)}"
        )
    weight = weight.double() if weight.is_floating_point() else weight.long()
    return weight.reshape(num_nodes, -1).numpy(force=True)

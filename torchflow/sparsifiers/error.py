"""The spectral distance between the Laplacians of two graphs."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError, InputError
from torchflow.graph import Graph
from torchflow.graph.batch import GraphBatch
from torchflow.sparsifiers.iterative import MIN_WEIGHT_RATIO
from torchflow.sparsifiers.preprocessing import SimplifiedGraph, convert_input
from torchflow.validation import create_generator


@entry_point
@torch.no_grad()
def spectral_error(g: Any, h: Any, *, weight: Any = None, seed: int = 0) -> Tensor:
    """Compute an upper bound on the least eps with (1 - eps) L_g ⪯ L_h ⪯ (1 + eps) L_g.

    Args:
        g: a `Graph`, or anything that one of its constructors takes.
        h: any graph on the same nodes, which are matched by label if both have labels.
        weight: (m,), or (m, k) for a batch of k copies of `g`. The default is the weights of `g`.
        seed: of the Lanczos start vectors; 0 by default.

    Returns:
        A float64 scalar, or an entry for each graph of a batch. It is at least 1 if `h` splits a
        component of `g`, and `inf` if it joins two.

    >>> triangle = Graph.from_edges([0, 1, 2], [1, 2, 0])
    >>> round(spectral_error(triangle, Graph.from_edges([0, 1], [1, 2])).item(), 6)
    0.666667
    """
    graph, other = convert_input(g, weight)[1], convert_input(h, None)[1]
    edges = torch.cat((graph.edges, _align_edges(other, graph)), 1)
    weights = torch.block_diag(graph.weight.double()[:, None], other.weight.double()[:, None])
    simplified = SimplifiedGraph(replace(graph, edges=edges, weight=weights[:, 0]), weights)
    if simplified.is_layered and len(simplified.external_edges):
        raise ConvergenceError(
            f"g is connected only through edges with weight < {MIN_WEIGHT_RATIO:g} * max(weight), "
            f"and h has {len(simplified.external_edges)} edges between other components; call "
            "spectral_error on each component separately"
        )
    generator = create_generator(seed, graph.device)
    errors = weights.new_zeros(len(simplified.rank))
    for pencil, index, components in simplified.iterate_pencils(simplified.rank > 0):
        errors[components] = pencil.bound_error(simplified.weight[index, 1], generator)
    error = simplified.graphs.max(errors)
    error[GraphBatch(graph).node_problems.label[edges[0, simplified.external_edges]]] = math.inf
    return error[0] if graph.batch is None else error


def _align_edges(h: Graph, g: Graph) -> Tensor:
    """Return the edges of `h` in the node indices of `g`."""
    if h.device != g.device:
        raise InputError(f"g is on {g.device} and h on {h.device}; move one with .to(device)")
    if h.num_nodes != g.num_nodes:
        raise InputError(
            f"g has {g.num_nodes} nodes and h has {h.num_nodes}; they need the same nodes, so "
            "build both with num_nodes="
        )
    if h.labels is g.labels or range(g.num_nodes) in (g.labels, h.labels):
        return h.edges
    index = {label: i for i, label in enumerate(g.labels)}
    try:
        return torch.tensor([index[label] for label in h.labels], device=g.device)[h.edges]
    except KeyError as label:
        raise InputError(
            f"h has the node {label}, which g lacks; they need the same nodes"
        ) from None

"""PageRank and the Fiedler pair. `nstart`, `seed` and `method` are ignored."""

from collections.abc import Hashable, Mapping
from itertools import chain
from typing import Any

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from torchflow import diffusion
from torchflow.diffusion.directed import Arcs
from torchflow.diffusion.walks import compute_pagerank
from torchflow.graph import Graph, GraphInput
from torchflow.integrations.nx.graphs import read_graph, reject_if, set_weights

METHODS = ("tracemin", "tracemin_pcg", "tracemin_lu", "lanczos", "lobpcg")
MAX_DIRECTED_ALPHA = 1 - 1e-6
NodeWeights = Mapping[Hashable, float] | None


def pagerank(
    G: Any,
    alpha: float = 0.85,
    personalization: NodeWeights = None,
    max_iter: int = 100,
    tol: float = 1e-6,
    nstart: NodeWeights = None,
    weight: Any = "weight",
    dangling: NodeWeights = None,
) -> dict[Hashable, float]:
    reject_if(not 0 <= alpha < 1, "an alpha outside [0, 1)")
    reject_if(G.is_directed() and alpha > MAX_DIRECTED_ALPHA, "such an alpha on a directed graph")
    if not len(G):
        return {}
    arcs = _read_arcs(G, weight)
    node_weights = [personalization] if dangling is None else [personalization, dangling]
    starts = torch.stack([_create_distribution(G, each, arcs) for each in node_weights], 1)
    if max_iter < 1:
        raise nx.PowerIterationFailedConvergence(max_iter)
    # Without the mass of the dangling nodes. That restarts from the last distribution.
    rtol = max(min(tol, 1e-8) * (1 - alpha) / 4, 1e-15)
    graph_input = GraphInput.from_input(arcs, directed=True)
    ranks = compute_pagerank(graph_input, starts, 1 - alpha, "random_walk", rtol, drops_mass=True)
    rank = ranks[:, 0] + (1 - ranks[:, 0].sum()) * ranks[:, -1] / ranks[:, -1].sum()
    return dict(zip(G, rank.tolist(), strict=True))


def algebraic_connectivity(
    G: Any,
    weight: Any = "weight",
    normalized: bool = False,
    tol: float = 1e-8,
    method: str = "tracemin_pcg",
    seed: Any = None,
) -> float:
    g = _read_without_loops(G, weight)
    if g.components().any():
        return 0.0
    return _compute_fiedler_pair(g, normalized, tol, method).values[1].item()


def fiedler_vector(
    G: Any,
    weight: Any = "weight",
    normalized: bool = False,
    tol: float = 1e-8,
    method: str = "tracemin_pcg",
    seed: Any = None,
) -> np.ndarray:
    g = _read_without_loops(G, weight)
    if g.components().any():
        raise nx.NetworkXError("graph is not connected.")
    if g.num_nodes == 2:
        return np.array([1.0, -1.0])
    vector = _compute_fiedler_pair(g, normalized, tol, method).vectors[:, 1].numpy(force=True)
    return vector * (-1 if vector[0] > 0 else 1)  # `spectral_bisection` lists the first node first


def _read_arcs(graph: Any, attribute: Hashable | None) -> Arcs:
    """Return the arcs, on CUDA if it is available. An undirected edge gives two."""
    reject_if(callable(attribute), "a function as the weight")
    indices = {node: i for i, node in enumerate(graph)}
    neighbors = [row for _, row in graph.adjacency()]
    tails = np.fromiter((indices[node] for node, _ in graph.adjacency()), np.int64)
    tails = tails.repeat(np.fromiter(map(len, neighbors), np.int64))
    heads = np.fromiter(map(indices.__getitem__, chain.from_iterable(neighbors)), np.int64)
    arcs = np.stack((tails, heads))
    attributes = [data for row in neighbors for data in row.values()]
    if graph.is_multigraph():
        arcs = arcs.repeat(np.fromiter(map(len, attributes), np.int64), 1)
        attributes = [data for parallel in attributes for data in parallel.values()]
    weights = np.array([data.get(attribute, 1) for data in attributes], float)
    reject_if(not (np.isfinite(weights) & (weights >= 0)).all(), "negative or infinite weights")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return Arcs(torch.tensor(arcs, device=device), torch.tensor(weights, device=device), len(graph))


def _create_distribution(graph: Any, weights: NodeWeights, arcs: Arcs) -> Tensor:
    values = np.ones(len(graph)) if weights is None else [weights.get(node, 0) for node in graph]
    distribution = torch.tensor(values, dtype=torch.float64, device=arcs.edge_index.device)
    if not distribution.sum():
        raise ZeroDivisionError("the personalization or dangling weights sum to 0")
    return distribution / distribution.sum()


def _read_without_loops(graph: Any, weight: Any) -> Graph:
    if len(graph) < 2:
        raise nx.NetworkXError("graph has less than two nodes.")
    g, values = read_graph(graph, weight)
    return set_weights(g, np.abs(np.asarray(values, float)) * (g.edges[0] != g.edges[1]).numpy())


def _compute_fiedler_pair(
    g: Graph, normalized: bool, tol: float, method: str
) -> diffusion.Eigenpairs:
    if method not in METHODS and g.num_nodes > 2:
        raise nx.NetworkXError(f"unknown method {method!r}.")
    return diffusion.lowest_eigenpairs(
        g, 2, normalization="symmetric" if normalized else None, rtol=np.clip(tol, 1e-8, 1e-2)
    )

"""Two-dimensional coordinates for the nodes of a graph."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.graph.graph_input import GraphInput
from torchflow.validation import check_seed

MAX_EDGES = 2_000_000  # or nodes; more take minutes to draw, and fill every pixel
PIVOT_COUNT = 32
MAX_REFINED_NODES = 600  # a larger component skips stress majorization
MAX_EMBEDDED_COMPONENTS = 500  # further, smaller components are drawn as circles


def layout(g: Any, *, seed: int = 0) -> Tensor:
    """Compute node coordinates whose distances approximate the hop distances, on the CPU.

    Each component is embedded by pivot MDS (Brandes and Pich), and a small one is refined by stress
    majorization. Components are arranged in rows, the largest first. Weights are ignored.

    Args:
        g: a graph, directed or not, with at most 2,000,000 nodes and as many edges.
        seed: the seed of the first pivot and the jitter; 0 by default.

    Returns:
        The (n, 2) float64 positions, on the device of the graph.
    """
    from scipy.sparse import csgraph, csr_array

    graph, seed = check_size(convert_graph(g)), check_seed(seed) % 2**64
    n, (u, v) = graph.num_nodes, graph.edges.numpy(force=True)
    if not n:
        return torch.empty(0, 2, dtype=torch.float64, device=graph.device)
    adjacency = csr_array((np.ones(len(u)), (u, v)), shape=(n, n))
    label = csgraph.connected_components(adjacency, directed=False)[1]
    sizes = np.bincount(label)
    order, sizes = np.lexsort((label, -sizes[label])), np.sort(sizes)[::-1]
    adjacency, rng = (adjacency + adjacency.T)[order][:, order], np.random.default_rng(seed)

    starts, component_index = sizes.cumsum() - sizes, np.repeat(np.arange(len(sizes)), sizes)
    circle = np.exp(2j * np.pi * (np.arange(n) - starts[component_index]) / sizes[component_index])
    points = np.column_stack([circle.real, circle.imag])
    for start, size in zip(starts[:MAX_EMBEDDED_COMPONENTS], sizes, strict=False):
        if size > 3:
            block = slice(start, start + size)
            points[block] = _embed_component(adjacency[block, block], rng)
    positions = np.empty_like(points)
    positions[order] = _pack_components(points, starts, sizes, component_index)
    return torch.from_numpy(positions).to(graph.device)


def convert_graph(g: Any) -> GraphInput:
    """Convert `g` with one edge for each of its arcs, as `max_flow` does, symmetric or not."""
    return GraphInput.from_input(g, capacities=True, directed=True, signed=True)


def check_size(graph_input: GraphInput) -> Graph:
    g, arcs_per_edge = graph_input.graph, 1 if graph_input.reverse is None else 2
    if max(g.num_edges / arcs_per_edge, g.num_nodes) > MAX_EDGES:
        raise InputError(
            f"the graph has {g.num_nodes} nodes and {g.num_edges} edges, but a plot supports at "
            f"most {MAX_EDGES} of each; plot a subgraph"
        )
    return g


def _embed_component(adjacency: Any, rng: np.random.Generator) -> np.ndarray:
    """Return the coordinates of one connected component."""
    from scipy.sparse.csgraph import dijkstra

    n = adjacency.shape[0]
    hops, nearest = np.empty((min(n, PIVOT_COUNT), n)), rng.random(n) + n
    for row in hops:  # each pivot is the node farthest from the previous pivots
        row[:] = dijkstra(adjacency, indices=nearest.argmax(), unweighted=True)
        nearest = np.minimum(nearest, row)
    centered = hops**2 - (hops**2).mean(0)
    centered -= centered.mean(1, keepdims=True)
    eigenvalues, axes = np.linalg.eigh(centered @ centered.T)
    points = centered.T @ axes[:, :-3:-1] / eigenvalues[:-3:-1].clip(1e-6 * eigenvalues[-1]) ** 0.25
    points *= hops.max() / np.ptp(points, axis=0).max()
    points += rng.normal(scale=0.1, size=points.shape)  # separates nodes with equal distances
    return (
        _minimize_stress(points, dijkstra(adjacency, unweighted=True))
        if n <= MAX_REFINED_NODES
        else points
    )


def _minimize_stress(points: np.ndarray, hops: np.ndarray) -> np.ndarray:
    """Decrease Σ (distance / hops - 1)² over all pairs."""
    from scipy.spatial.distance import cdist

    np.fill_diagonal(hops, np.inf)
    inverse = np.linalg.inv(np.diag((hops**-2).sum(1)) - hops**-2 + 1 / len(hops))
    for _ in range(min(20 + len(hops), 100)):
        weights = 1 / (hops * cdist(points, points).clip(1e-9))
        points = inverse @ (weights.sum(1)[:, None] * points - weights @ points)
    return points @ np.linalg.eigh(points.T @ points)[1][:, ::-1]  # principal axis horizontal


def _pack_components(
    points: np.ndarray, starts: np.ndarray, sizes: np.ndarray, component_index: np.ndarray
) -> np.ndarray:
    """Scale each component to an area proportional to its size, and pack them in rows."""
    low = np.minimum.reduceat(points, starts)
    extent = np.maximum.reduceat(points, starts) - low
    scale = np.sqrt(sizes) / extent.max(1).clip(1e-9)
    boxes = extent * scale[:, None] + 1.5
    width = max(boxes[0, 0], 1.2 * np.sqrt(boxes.prod(1).sum()))
    corners, x, y, height = [], 0.0, 0.0, 0.0
    for box_width, box_height in boxes.tolist():
        if x + box_width > width:
            x, y, height = 0.0, y - height, 0.0
        corners.append((x, y - box_height))
        x, height = x + box_width, max(height, box_height)
    return (points - low[component_index]) * scale[component_index, None] + np.array(corners)[
        component_index
    ]

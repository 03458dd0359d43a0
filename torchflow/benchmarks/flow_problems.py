"""Seeded minimum-cut problems as plain arrays, with integer capacities for every baseline."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.spatial import KDTree

from torchflow import Graph
from torchflow.graph import generators

_mesh, _road, _power_law = map(cache, (generators.mesh, generators.road, generators.power_law))


@dataclass(frozen=True)
class Arrays:
    """Edges `u`-`v` between the masks `source` and `sink`. `backward` is None if undirected."""

    u: np.ndarray
    v: np.ndarray
    forward: np.ndarray
    backward: np.ndarray | None
    source: np.ndarray
    sink: np.ndarray

    @property
    def reverse(self) -> np.ndarray:
        return self.forward if self.backward is None else self.backward


def _create_problem(g: Graph, capacity: np.ndarray, count: int) -> Arrays:
    """From the first `count` nodes to the last."""
    node = np.arange(g.num_nodes)
    return Arrays(*g.edges.numpy(), capacity, None, node < count, node >= g.num_nodes - count)


def _sample_capacities(g: Graph, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(1, 101, g.num_edges)


def create_grid(*shape: int, seed: int = 0) -> Arrays:
    """From one face to the opposite one."""
    g = Graph.from_grid(shape)
    return _create_problem(g, _sample_capacities(g, seed), g.num_nodes // shape[0])


def create_mesh(size: int, seed: int = 0) -> Arrays:
    """From the left edge of a triangulated square to the right."""
    g = _mesh(size)
    return _create_problem(g, _sample_capacities(g, seed), size // 50)


def create_road(size: int, seed: int = 0) -> Arrays:
    """From the junctions of the northern edge to those of the southern."""
    g, node, side = _road(size), np.arange(size), int((size // 4) ** 0.5)
    sink = (node >= side * (side - 1)) & (node < side * side)
    return Arrays(*g.edges.numpy(), _sample_capacities(g, seed), None, node < side, sink)


def create_power_law(size: int, seed: int = 0) -> Arrays:
    """Between two random sets, each of 1% of the nodes."""
    g, rank = _power_law(size), np.random.default_rng(seed).permutation(size)
    source, sink = rank <= size // 100, rank >= size - 1 - size // 100
    return Arrays(*g.edges.numpy(), _sample_capacities(g, seed), None, source, sink)


def create_point_cloud(size: int, seed: int = 0) -> Arrays:
    """Across a cube of points in random order, each with edges to its 6 nearest neighbours."""
    points = np.random.default_rng(0).random((size, 3))
    g = Graph.from_edges(
        np.arange(size).repeat(6), KDTree(points).query(points, range(2, 8))[1].ravel()
    )
    rank = points[:, 0].argsort().argsort()
    source, sink = rank <= size // 20, rank >= size - 1 - size // 20
    return Arrays(*g.edges.numpy(), _sample_capacities(g, seed), None, source, sink)


def create_genrmf(side: int, count: int, seed: int = 0) -> Arrays:
    g, source, sink, backward = generators.genrmf(side, count, high=1000, seed=seed)
    node = np.arange(g.num_nodes)
    return Arrays(
        *g.edges.numpy(), g.weight.numpy(), backward.numpy(), node == source, node == sink
    )


def create_segmentation(side: int, seed: int = 0) -> Arrays:
    """From a stroke in the middle of an image to its frame."""
    g = generators.image(side, side, seed=seed)
    y, x = abs(np.indices((side, side)).reshape(2, -1) / (side - 1) - 0.5)
    capacity = (1000 * g.weight).ceil().long().numpy()
    return Arrays(*g.edges.numpy(), capacity, None, (y < 0.01) & (x < 0.2), np.maximum(x, y) > 0.49)


def create_noisy_images(count: int, side: int, noise: float = 1.0, seed: int = 0) -> np.ndarray:
    """Return (count, side, side) smooth regions of ±1/2, with normal noise of deviation `noise`."""
    y, x = np.indices((side, side)) / side
    is_foreground = np.sin(9 * x + 4 * y * y + np.arange(count)[:, None, None]) * np.cos(7 * y) > 0
    return np.random.default_rng(seed).normal(np.where(is_foreground, 0.5, -0.5), noise)


def create_denoising(side: int, seed: int = 0) -> Arrays:
    """Binary denoising: each pixel has an edge to the source or sink, by its noisy value."""
    g, size = generators.image(side, side, seed=seed), side * side
    observation = create_noisy_images(1, side, seed=seed).ravel()
    # Both terminal edges of every pixel are listed, so that all seeds share one graph.
    u, v, pixel = *g.edges.numpy(), np.arange(size)
    terminal_capacity = 50 * np.r_[observation.clip(min=0), (-observation).clip(min=0)]
    capacity = np.ceil(np.r_[100 * g.weight.numpy(), terminal_capacity]).astype(np.int64)
    u, v = np.r_[u, np.full(size, size), pixel], np.r_[v, pixel, np.full(size, size + 1)]
    node = np.arange(size + 2)
    return Arrays(u, v, capacity, None, node == size, node == size + 1)


def _get_side_length(edges: int, per_node: int, axes: int) -> int:
    return max(6, round((edges / per_node) ** (1 / axes)))


def _create_long_genrmf(edges: int, seed: int = 0) -> Arrays:
    side = max(2, round((edges / 24) ** (1 / 3)))
    return create_genrmf(side, 8 * side, seed)


def _create_wide_genrmf(edges: int, seed: int = 0) -> Arrays:
    count = max(2, round((edges / 108) ** (1 / 3)))
    return create_genrmf(6 * count, count, seed)


# Each takes an approximate edge count and a seed.
PROBLEMS: dict[str, Callable[..., Arrays]] = {
    "2d-grid": lambda m, seed=0: create_grid(*[_get_side_length(m, 2, 2)] * 2, seed=seed),
    "3d-grid": lambda m, seed=0: create_grid(*[_get_side_length(m, 3, 3)] * 3, seed=seed),
    "scribbles": lambda m, seed=0: create_segmentation(_get_side_length(m, 2, 2) | 1, seed),
    "per-pixel": lambda m, seed=0: create_denoising(_get_side_length(m, 4, 2), seed),
    "genrmf-long": _create_long_genrmf,
    "genrmf-wide": _create_wide_genrmf,
    "mesh": lambda m, seed=0: create_mesh(max(50, m // 3), seed),
    "road": lambda m, seed=0: create_road(m * 8 // 9, seed),
    "power-law": lambda m, seed=0: create_power_law(max(20, m // 5), seed),
    # Held out: no parameter was tuned on it.
    "point-cloud": lambda m, seed=0: create_point_cloud(max(20, m // 6), seed),
}

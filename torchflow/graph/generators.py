"""Seeded families of graphs, for tests and benchmarks.

Numbers are drawn on the CPU, so a seed gives the same graph on every device. Weights are float64
unless they are integers.
"""

import math
from typing import Any, Literal

import numpy as np
import torch

from torchflow.errors import InputError
from torchflow.graph.core import Graph
from torchflow.graph.flow_problem import FlowProblem
from torchflow.graph.tensors import Device
from torchflow.validation import MAX_COUNT, check_count, check_positive, check_seed

MAX_SIZE = 2**31 - 1  # the kernels index nodes and edges by int32


def grid(
    *shape: int,
    weights: Literal["uniform", "anisotropic", "contrast", "integer"] = "uniform",
    spread: float | None = None,
    seed: int = 0,
    device: Device = None,
) -> Graph:
    """Generate a 2D or 3D grid.

    Args:
        shape: the two or three side lengths.
        weights: "uniform" (default) is all 1. "anisotropic" is 1 along the last axis and 1 / spread
            across it. "contrast" is log-uniform from 1 to spread, and "integer" uniform on
            1..spread.
        spread: the ratio of the largest to the smallest weight; by default 1000, 1e6 and 100 for
            the last three. It is an error with "uniform".
        seed: the random seed; by default 0.
        device: the graph's device; by default the CPU.
    """
    shape = tuple(_check_size(size, "shape", 0) for size in shape)
    if weights == "uniform" and spread is not None:
        raise InputError(f'spread={spread!r} needs weights other than "uniform"')
    spread = None if spread is None else check_positive(spread, "spread")
    g, rng = Graph.from_grid(shape), _create_rng(seed)
    if weights == "anisotropic":
        u, v = g.edges.numpy()
        g = g.with_weight(np.where(u // shape[-1] == v // shape[-1], 1.0, 1 / (spread or 1e3)))
    elif weights == "contrast":
        g = g.with_weight((spread or 1e6) ** rng.random(g.num_edges))
    elif weights == "integer":
        largest = check_count(int(spread or 100), "spread", 1)
        g = g.with_weight(rng.integers(1, largest, g.num_edges, endpoint=True))
    elif weights != "uniform":
        raise InputError(
            f'weights is {weights!r}; use "uniform", "anisotropic", "contrast" or "integer"'
        )
    return g.to(device)


def image(
    height: int, width: int, *, neighbors: int = 4, seed: int = 0, device: Device = None
) -> Graph:
    """Generate the intensity graph of a synthetic photograph with objects, texture and noise.

    Args:
        height, width: the size in pixels.
        neighbors: 4 (default) or 8.
        seed: the random seed; by default 0.
        device: the graph's device; by default the CPU.
    """
    height, width = _check_size(height, "height", 1), _check_size(width, "width", 1)
    rng = _create_rng(seed)

    def sample_smooth_noise(resolution: int) -> Any:
        coarse = torch.from_numpy(rng.standard_normal((1, 1, resolution, resolution)))
        return torch.nn.functional.interpolate(coarse, (height, width), mode="bicubic")[
            0, 0
        ].numpy()

    pixels = 0.1 * sample_smooth_noise(3) + 0.01 * rng.standard_normal((height, width))
    for resolution in (4, 8, 16, 32, 64):
        objects = sample_smooth_noise(resolution) + 0.2 * sample_smooth_noise(4 * resolution) > 1
        texture = rng.uniform(0, 0.05) * sample_smooth_noise(max(2, min(height, width) // 3))
        pixels += objects * (rng.choice([-1, 1]) * rng.uniform(0.15, 0.5) + texture)
    return Graph.from_grid(pixels, neighbors=neighbors, device=device)


def mesh(num_nodes: int, *, seed: int = 0, device: Device = None) -> Graph:
    """Generate the Delaunay triangulation of random points in a square; m ≈ 3n.

    Args:
        num_nodes: n, at least 3. Nodes are numbered strip by strip.
        seed: the random seed; by default 0.
        device: the graph's device; by default the CPU.
    """
    from scipy.spatial import Delaunay

    num_nodes = _check_size(num_nodes, "num_nodes", 3)
    points = _create_rng(seed).random((num_nodes, 2))
    strip = np.floor(points[:, 0] * math.sqrt(num_nodes) / 4)
    start, v = Delaunay(points[np.argsort(strip + points[:, 1])]).vertex_neighbor_vertices
    u = np.repeat(np.arange(num_nodes), np.diff(start))
    return Graph.from_edges(u[u < v], v[u < v], num_nodes=num_nodes, device=device)


def road(num_nodes: int, *, seed: int = 0, device: Device = None) -> Graph:
    """Generate a connected planar network, mostly chains, weighted by 1 / length; m ≈ 1.13n.

    Args:
        num_nodes: n, at least 4.
        seed: the random seed; by default 0.
        device: the graph's device; by default the CPU.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import minimum_spanning_tree

    num_nodes = _check_size(num_nodes, "num_nodes", 4)
    rng = _create_rng(seed)
    side = max(2, math.isqrt(num_nodes // 4))
    junctions = side * side
    u, v = Graph.from_grid((side, side)).edges.numpy()
    rank = 1 + rng.random(len(u))
    ends = u.astype(np.int32), v.astype(np.int32)  # as older SciPy needs
    tree = minimum_spanning_tree(coo_array((rank, ends), shape=(junctions, junctions)))
    is_kept = (rank < 1.75) | np.isin(rank, tree.data)
    u, v = u[is_kept], v[is_kept]

    # Subdivide each edge into a chain with a random fraction of the remaining nodes.
    chain_sizes = rng.multinomial(num_nodes - junctions, rng.dirichlet(np.full(len(u), 0.7)))
    last = np.cumsum(chain_sizes + 1) - 1
    head = junctions + np.arange(last[-1] + 1) - np.repeat(np.arange(len(u)), chain_sizes + 1)
    tail = head - 1
    tail[last - chain_sizes], head[last] = u, v
    length = rng.lognormal(0, 1, len(head))
    return Graph.from_edges(tail, head, 1 / length, num_nodes=num_nodes, device=device)


def knn(
    num_nodes: int, k: int = 10, *, dim: int = 3, seed: int = 0, device: Device = None
) -> Graph:
    """Generate the nearest-neighbour graph of Gaussian points; m ≈ 0.6kn.

    An edge of length d has weight exp(-d² / (r r')), where r and r' are the distances from its
    endpoints to their k-th neighbours.

    Args:
        num_nodes: n, at least 2.
        k: the number of neighbours; by default 10.
        dim: the dimension of the points; by default 3.
        seed: the random seed; by default 0.
        device: the graph's device; by default the CPU.
    """
    from scipy.spatial import KDTree

    num_nodes, dim = _check_size(num_nodes, "num_nodes", 2), _check_size(dim, "dim", 1)
    k = check_count(k, "k", 1, num_nodes - 1)
    points = _create_rng(seed).standard_normal((num_nodes, dim))
    tree = KDTree(points)
    query_order = tree.indices  # queries in the tree's own order stay in cache
    distance, v = tree.query(points[query_order], range(2, k + 2), workers=torch.get_num_threads())
    radius = np.empty(num_nodes)
    radius[query_order] = distance[:, -1]
    weight = np.exp(-(distance**2) / (radius[query_order, None] * radius[v]))
    arcs = np.array([np.repeat(query_order, k), v.ravel()])
    return Graph.from_edge_index(arcs, weight.ravel(), symmetrize="max", device=device)


def power_law(num_nodes: int, links: int = 5, *, seed: int = 0, device: Device = None) -> Graph:
    """Generate a preferential-attachment graph; m ≈ links · n.

    Args:
        num_nodes: n, at least 2.
        links: the number of earlier nodes that each node samples by degree; by default 5.
        seed: the random seed; by default 0.
        device: the graph's device; by default the CPU.
    """
    num_nodes, links = _check_size(num_nodes, "num_nodes", 2), _check_size(links, "links", 1)
    rng = _create_rng(seed)
    u = np.repeat(np.arange(1, num_nodes), links)
    # Sampling by degree takes a random endpoint of a random earlier edge, recursively.
    earlier = (rng.random(len(u)) * (u - 1) * links).astype(np.int64)
    v = np.where(u == 1, 0, np.where(rng.random(len(u)) < 0.5, u[earlier], -1))
    pending = np.flatnonzero(v < 0)
    while len(pending):
        v[pending] = v[earlier[pending]]
        pending = pending[v[pending] < 0]
    v = np.sort(v.reshape(-1, links)).ravel()
    is_distinct = (np.diff(u, prepend=0) != 0) | (np.diff(v, prepend=-1) != 0)
    return Graph.from_edges(u[is_distinct], v[is_distinct], num_nodes=num_nodes, device=device)


def tree(num_nodes: int, *, seed: int = 0, device: Device = None) -> Graph:
    """Generate a random recursive tree: each node's parent is a uniformly chosen earlier node.

    Args:
        num_nodes: n, at least 1.
        seed: the random seed; by default 0.
        device: the graph's device; by default the CPU.
    """
    num_nodes = _check_size(num_nodes, "num_nodes", 1)
    child = np.arange(1, num_nodes)
    parent = _create_rng(seed).integers(child)
    return Graph.from_edges(parent, child, num_nodes=num_nodes, device=device)


def path(num_nodes: int, *, device: Device = None) -> Graph:
    """Generate the path 0, 1, ..., n - 1.

    Args:
        num_nodes: n, at least 1.
        device: the graph's device; by default the CPU.
    """
    num_nodes = _check_size(num_nodes, "num_nodes", 1)
    node = np.arange(num_nodes)
    return Graph.from_edges(node[:-1], node[1:], num_nodes=num_nodes, device=device)


def genrmf(
    side: int, frames: int, *, low: int = 1, high: int = 100, seed: int = 0, device: Device = None
) -> FlowProblem:
    """Generate Goldfarb and Grigoriadis's directed flow problem, from the first node to the last.

    Args:
        side: the side of each frame, a square grid with capacity high · side² both ways.
        frames: the number of frames. A random permutation of arcs joins each to the next.
        low, high: the range of those arcs' integer capacities; by default 1 and 100.
        seed: the random seed; by default 0.
        device: the graph's device; by default the CPU.
    """
    side = _check_size(side, "side", 1)
    frames = _check_size(frames, "frames", 2 if side == 1 else 1)
    high = check_count(high, "high", 0, MAX_COUNT // side**2)
    low = check_count(low, "low", 0, high)
    rng = _create_rng(seed)
    node = np.arange(frames * side * side).reshape(frames, -1)
    frame_edges = node[:, Graph.from_grid((side, side)).edges.numpy()].swapaxes(0, 1).reshape(2, -1)
    layer_edges = np.array([node[:-1].ravel(), rng.permuted(node[1:], axis=1).ravel()])
    frame_capacity = np.full(frame_edges.shape[1], high * side * side)
    layer_capacity = rng.integers(low, high, layer_edges.shape[1], endpoint=True)
    u, v = np.concatenate([frame_edges, layer_edges], axis=1)
    g = Graph.from_edges(
        u, v, np.concatenate([frame_capacity, layer_capacity]), num_nodes=node.size, device=device
    )
    reverse = torch.from_numpy(np.concatenate([frame_capacity, 0 * layer_capacity])).to(g.device)
    return FlowProblem(g, 0, node.size - 1, reverse)


def _check_size(value: Any, name: str, minimum: int) -> int:
    return check_count(value, name, minimum, MAX_SIZE)


def _create_rng(seed: Any) -> np.random.Generator:
    return np.random.default_rng(check_seed(seed) % 2**64)

"""Generated minimum-cost flow problems with integer data, by family and number of arcs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph
from scipy.spatial import Delaunay

from torchflow.graph import generators


class Problem(NamedTuple):
    arcs: np.ndarray
    supply: np.ndarray
    cost: np.ndarray
    capacity: np.ndarray


def _choose_terminals(rng: np.random.Generator, node_count: int, count: int, amount: int) -> tuple:
    """Return `count` random sources, as many sinks, and the supplies of `amount` at each."""
    sources, sinks = rng.permutation(node_count)[: 2 * count].reshape(2, count)
    supply = np.zeros(node_count, np.int64)
    supply[sources], supply[sinks] = amount, -amount
    return sources, sinks, supply


def _list_both_directions(edges: np.ndarray) -> np.ndarray:
    return np.concatenate([edges, edges[::-1]], 1)


def generate_netgen(arc_count: int, rng: np.random.Generator) -> Problem:
    """As NETGEN-8: random arcs, and a costly chain from each of √n sources to its sink."""
    node_count = arc_count // 8
    sources, sinks, supply = _choose_terminals(rng, node_count, math.isqrt(node_count), 1000)
    groups = np.array_split(rng.permutation(np.flatnonzero(supply == 0)), len(sources))
    chains = [np.r_[s, group, t] for s, group, t in zip(sources, groups, sinks, strict=True)]
    skeleton = np.concatenate([[chain[:-1], chain[1:]] for chain in chains], 1)
    random_count = arc_count - skeleton.shape[1]
    arcs = np.concatenate([skeleton, rng.integers(0, node_count, (2, random_count))], 1)
    cost = np.r_[np.full(skeleton.shape[1], 10_000), rng.integers(1, 10_001, random_count)]
    capacity = np.r_[np.full(skeleton.shape[1], 1000), rng.integers(1, 1001, random_count)]
    order = arcs[0].argsort(kind="stable")
    return Problem(arcs[:, order], supply, cost[order], capacity[order])


def generate_grid(arc_count: int, rng: np.random.Generator) -> Problem:
    """A square grid with random costs and capacities, from its first column to its last."""
    side = math.isqrt(arc_count // 4)
    index = np.arange(side * side).reshape(side, side)
    pairs = (index[:, :-1], index[:, 1:]), (index[:-1], index[1:])
    arcs = _list_both_directions(np.concatenate([[u.ravel(), v.ravel()] for u, v in pairs], 1))
    supply = np.zeros(side * side, np.int64)
    supply[index[:, 0]], supply[index[:, -1]] = 200, -200
    cost, capacity = rng.integers(1, 10_001, arcs.shape[1]), rng.integers(200, 1001, arcs.shape[1])
    return Problem(arcs, supply, cost, capacity)


def generate_road(arc_count: int, rng: np.random.Generator) -> Problem:
    """A planar graph of mean degree 3 with lengths as costs, and √n / 10 sources."""
    node_count = arc_count // 3
    points = rng.random((node_count, 2))
    points = points[np.lexsort((points[:, 0], (points[:, 1] * node_count**0.5 / 4).astype(int)))]
    indptr, neighbors = Delaunay(points).vertex_neighbor_vertices
    edges = np.array([np.repeat(np.arange(node_count), np.diff(indptr)), neighbors])
    edges = edges[:, edges[0] < edges[1]]
    length = np.linalg.norm(points[edges[0]] - points[edges[1]], axis=1)
    tree = csgraph.minimum_spanning_tree(coo_array((length, edges), (node_count,) * 2)).tocoo()
    others = edges[:, rng.permutation(edges.shape[1])[: node_count // 2]]
    arcs = _list_both_directions(np.concatenate([np.array(tree.coords), others], 1))
    length = np.linalg.norm(points[arcs[0]] - points[arcs[1]], axis=1)
    cost = 1 + (1000 * node_count**0.5 * length).astype(np.int64)
    supply = _choose_terminals(rng, node_count, max(1, math.isqrt(node_count) // 10), 20)[2]
    return Problem(arcs.astype(np.int64), supply, cost, rng.choice([40, 60, 80, 100], len(cost)))


def generate_transport(arc_count: int, rng: np.random.Generator) -> Problem:
    """A complete bipartite graph on random points, with their distances as costs."""
    side = math.isqrt(arc_count)
    arcs = np.indices((side, side)).reshape(2, -1) + np.array([[0], [side]])
    points, amounts = rng.random((2 * side, 2)), rng.integers(1, 1001, side)
    cost = (10_000 * np.linalg.norm(points[arcs[0]] - points[arcs[1]], axis=1)).astype(np.int64)
    supply = np.r_[amounts, -rng.permutation(amounts)]
    return Problem(arcs, supply, cost, np.full(len(cost), 1000))


def generate_assignment(arc_count: int, rng: np.random.Generator) -> Problem:
    """A bipartite graph of degree 20 that contains a perfect matching, with random costs."""
    side = arc_count // 20
    heads = rng.integers(0, side, (side, 20))
    heads[:, 0] = rng.permutation(side)
    arcs = np.array([np.repeat(np.arange(side), 20), side + heads.ravel()])
    cost = rng.integers(1, 10_001, arcs.shape[1])
    return Problem(arcs, np.repeat([1, -1], side), cost, np.ones_like(cost))


def generate_random(arc_count: int, rng: np.random.Generator) -> Problem:
    """Any density, with negative costs, loops and parallel arcs. Some have no feasible flow."""
    node_count = int(rng.integers(2, arc_count // 3))
    arc_count = int(rng.integers(1, 2 * arc_count))
    arcs, capacity = rng.integers(0, node_count, (2, arc_count)), rng.integers(0, 50, arc_count)
    flow = rng.integers(0, capacity + rng.choice([1, 1, 5]))
    outflow, inflow = (np.bincount(nodes, flow, node_count).astype(np.int64) for nodes in arcs)
    cost = rng.integers(rng.choice([0, -1000]), rng.choice([3, 1000]), arc_count)
    return Problem(arcs, outflow - inflow, cost, capacity)


def generate_images(side: int) -> np.ndarray:
    """Return two (side, side) distributions, each of five Gaussian peaks over some noise."""
    rng, axis = np.random.default_rng(0), np.linspace(0, 1, side)
    rows, columns = np.exp(-(((axis - rng.random((2, 2, 5, 1))) / 0.15) ** 2))
    images = np.einsum("ikr,ikc->irc", rows, columns) + 0.05 * rng.random((2, side, side))
    return images / images.sum((1, 2), keepdims=True)


def generate_power_law(arc_count: int, rng: np.random.Generator) -> Problem:
    """A preferential-attachment graph with random costs and capacities, and √n sources."""
    node_count = max(8, arc_count // 10)
    arcs = _list_both_directions(generators.power_law(node_count).edges.numpy())
    supply = _choose_terminals(rng, node_count, math.isqrt(node_count), 40)[2]
    cost, capacity = rng.integers(1, 1001, arcs.shape[1]), rng.integers(40, 201, arcs.shape[1])
    return Problem(arcs, supply, cost, capacity)


FAMILIES: dict[str, Callable[[int, np.random.Generator], Problem]] = {
    "netgen": generate_netgen,
    "grid": generate_grid,
    "road": generate_road,
    "transport": generate_transport,
    "assignment": generate_assignment,
    "power-law": generate_power_law,  # held out: no parameter was tuned on it
}

"""Seeded concurrent-flow problems with up to 100 sources, and the check of an answer."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

import torchflow as tf
from torchflow.benchmarks import PublicFile, require_condition
from torchflow.benchmarks.families import FAMILIES


class Commodities(NamedTuple):
    """An undirected network without parallel edges, and its demands."""

    u: np.ndarray
    v: np.ndarray
    capacity: np.ndarray
    sources: np.ndarray
    sinks: np.ndarray
    demands: np.ndarray

    @property
    def incidence(self) -> sparse.csr_array:
        """The (n, m) incidence matrix."""
        edge, signs = np.tile(np.arange(len(self.u)), 2), np.repeat([1.0, -1.0], len(self.u))
        return sparse.csr_array((signs, (np.r_[self.u, self.v], edge)))

    @property
    def supplies(self) -> np.ndarray:
        """(n, sources): what each source's commodity puts into each node."""
        column = np.unique(self.sources, return_inverse=True)[1]
        entries = np.r_[self.demands, -self.demands]
        index = np.r_[self.sources, self.sinks], np.tile(column, 2)
        shape = self.incidence.shape[0], column.max() + 1
        return sparse.coo_array((entries, index), shape).toarray()


def verify_certificate(
    p: Commodities, value: float, flow: np.ndarray, lengths: np.ndarray
) -> float:
    """Check that `flow` attains `value`, and return the bound that `lengths` prove."""
    error = abs(p.incidence @ flow - value * p.supplies).max()
    require_condition(error <= 1e-9 * value * p.demands.sum(), "the flow does not meet the demands")
    require_condition((abs(flow).sum(1) <= p.capacity).all(), "the flow exceeds a capacity")
    origins, row = np.unique(p.sources, return_inverse=True)
    network = sparse.csr_array((lengths, (p.u, p.v)), (p.incidence.shape[0],) * 2)
    distance = csgraph.dijkstra(network, directed=False, indices=origins)[row, p.sinks]
    return float(p.capacity @ lengths / (p.demands @ distance))


def _generate_network(
    family: str, sinks: int, high: int, edges: int, sources: int = 100
) -> Commodities:
    """Capacities from `high` / 10 to `high`, and demands from each source to `sinks` nodes.

    The edges at the sources have 20 times the capacity, so that the bottleneck is elsewhere.
    """
    g, rng = FAMILIES[family](edges), np.random.default_rng(0)
    count = min(sources, math.isqrt(4 * g.num_nodes))
    sinks, zones = min(sinks, count), rng.permutation(g.num_nodes)
    others = np.ravel([rng.choice(zones[count:], sinks, replace=False) for _ in range(count)])
    (u, v), near = g.edges.numpy(), np.isin(np.arange(g.num_nodes), zones[:count])
    capacity = rng.integers(1 + high // 10, high + 1, len(u)) * np.where(near[u] | near[v], 20, 1)
    demands = rng.uniform(1, 10, len(others))
    return Commodities(u, v, capacity, zones[:count].repeat(sinks), others, demands)


def _read_tntp(network: Path) -> Commodities:
    trips = tf.read_trips(network.with_name(network.name.replace("_net", "_trips")))
    return Commodities(*(each.numpy() for each in (*tf.read(network).to_edges(), *trips)))


NETWORKS: dict[str, Callable[[int], Commodities]] = {
    "grid": partial(_generate_network, "grid", 100, 100),
    "unit-grid": partial(_generate_network, "grid", 10, 1),
    "road": partial(_generate_network, "road", 100, 100),
    "road, 4 sources": partial(_generate_network, "road", 100, 100, sources=4),
    "power-law": partial(_generate_network, "power-law", 100, 100),
    "SiouxFalls": PublicFile("tntp/SiouxFalls_net.tntp", _read_tntp),
    "Anaheim": PublicFile("tntp/Anaheim_net.tntp", _read_tntp),
}

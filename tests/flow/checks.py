"""Checks of flow certificates and reference optima that do not use the library."""

import math
from fractions import Fraction

import networkx as nx
import numpy as np
import torch
from scipy import sparse
from scipy.optimize import linprog


def make_random_problem(seed, num_nodes, kind, directed):
    """Return edges, both capacities and terminal masks, with loops, parallel edges and zeros."""
    rng = np.random.default_rng(seed)
    count = int(num_nodes * rng.uniform(0.8, 4))
    edges = rng.integers(num_nodes, size=(2, count))
    capacity = {
        "unit": lambda: np.ones((2, count), dtype=int),
        "integer": lambda: rng.integers(0, 30, (2, count)),
        "float": lambda: rng.random((2, count)),
        "wide": lambda: 10 ** rng.uniform(-12, 12, (2, count)),
        "huge": lambda: rng.choice([0, 1, 7, 2**62], (2, count)),
        "infinite": lambda: rng.choice([0, 0.5, 3, 7, math.inf], (2, count)),
    }[kind]()
    backward = np.where(rng.random(count) < 0.2, capacity[1], 0) if directed else capacity[0]
    order, count = rng.permutation(num_nodes), rng.integers(1, 2 + num_nodes // 8)
    source, sink = (
        np.isin(np.arange(num_nodes), terminals) for terminals in (order[:count], order[-count:])
    )
    return edges, capacity[0], backward, source, sink


def compute_max_flow(edges, forward, backward, source, sink):
    """Return the maximum flow by NetworkX, in exact fractions."""
    graph = nx.DiGraph()
    graph.add_edges_from(("s", node) for node in source.nonzero()[0].tolist())
    graph.add_edges_from((node, "t") for node in sink.nonzero()[0].tolist())
    arcs = zip(*np.c_[edges, edges[::-1]].tolist(), np.r_[forward, backward].tolist(), strict=True)
    infinite_capacity = 10**400
    for u, v, capacity in arcs:
        previous = graph.get_edge_data(u, v, {"capacity": 0})["capacity"]
        graph.add_edge(
            u,
            v,
            capacity=previous + (infinite_capacity if capacity == math.inf else Fraction(capacity)),
        )
    value = nx.maximum_flow_value(graph, "s", "t")
    return math.inf if value >= infinite_capacity else value


def assert_certified(result, edges, forward, backward, source, sink, eps=1e-6):
    edges, forward, backward, source, sink, flow, side = (
        np.asarray(torch.as_tensor(each).cpu())
        for each in (edges, forward, backward, source, sink, result.flow, result.source_side)
    )
    value, bound = float(result.value), float(result.bound)
    assert ((-backward <= flow) & (flow <= forward)).all()
    outflow = np.bincount(edges[0], flow, len(side)) - np.bincount(edges[1], flow, len(side))
    assert abs(outflow[~source & ~sink]).sum() <= 1e-9 * value
    assert math.isclose(outflow[source].sum(), value, rel_tol=1e-9)
    assert side[source].all() and not side[sink].any()
    tail, head = side[edges]
    cut = forward[tail & ~head].sum(dtype=float) + backward[head & ~tail].sum(dtype=float)
    assert math.isclose(cut, bound, rel_tol=1e-12)
    assert (1 - eps) * bound <= value <= bound
    assert math.isclose(float(result.gap), (bound - value) / (bound or 1), abs_tol=1e-15)


def build_incidence(edges, num_nodes):
    matrix = np.zeros((num_nodes, edges.shape[1]))
    np.add.at(matrix, (edges[0], np.arange(edges.shape[1])), 1)
    np.add.at(matrix, (edges[1], np.arange(edges.shape[1])), -1)
    return matrix


def solve_concurrent_lp(edges, forward, backward, demands, num_zones=0):
    """Solve the linear program for (n, k) `demands`. `backward` is None if undirected."""
    (num_nodes, count), m = demands.shape, edges.shape[1]
    arcs = sparse.csr_array(build_incidence(np.c_[edges, edges[::-1]], num_nodes))
    balance = sparse.hstack([sparse.kron(sparse.eye(count), arcs), -demands.T.reshape(-1, 1)])
    capacity = forward if backward is None else np.r_[forward, backward]
    load = sparse.hstack([sparse.eye(len(capacity))] * (2 * m * count // len(capacity)))
    finite = np.isfinite(capacity)
    load = sparse.hstack([load, np.zeros((len(capacity), 1))]).tocsr()[finite]
    cost = np.r_[np.zeros(2 * m * count), -1]
    tail = edges.ravel()  # only a zone's own commodity may leave it
    upper = np.where((tail < num_zones) & (demands.T[:, tail] <= 0), 0, np.inf)
    bounds = np.c_[np.zeros(len(cost)), np.r_[upper.ravel(), np.inf]]
    solution = linprog(cost, load, capacity[finite], balance, np.zeros(num_nodes * count), bounds)
    return -solution.fun if solution.success else math.inf

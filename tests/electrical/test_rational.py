"""Seeded small graphs with weight ratios up to 1e18, against exact rational arithmetic.

TORCHFLOW_RATIONAL_CASES sets the number of cases. `pytest -s` prints the outcomes.
"""

import os
from collections import Counter
from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest

import torchflow as tf
from tests.electrical.rational import RationalGraph
from torchflow import kernels
from torchflow.kernels.cuda_backend import CudaBackend

CASE_COUNT = int(os.environ.get("TORCHFLOW_RATIONAL_CASES", 240))
MAX_GUARANTEED_WEIGHT_RATIO = 1e12
TOLERANCE = 1e-7


class Case:
    """A connected graph of 2 to 12 nodes, and right-hand sides that cancel within its clusters."""

    def __init__(self, seed, device):
        self.rng = rng = np.random.default_rng(seed)
        self.size = size = int(rng.integers(2, 13))
        self.weight_ratio = 10.0 ** rng.choice([3, 6, 8, 9, 10, 11, 12, 12, 14, 15, 16, 17, 18])
        self.cluster = np.sort(rng.integers(rng.integers(2, 5), size=size))
        tree = [(rng.integers(max(0, node - 2), node), node) for node in range(1, size)]
        extra = rng.integers(size, size=(rng.integers(3 * size), 2))
        extra = [(u, v) for u, v in extra if u != v]
        u, v = np.array(tree + extra).T
        exponent = rng.choice(
            [self.cluster[u] != self.cluster[v], rng.random(len(u)) < 0.5, rng.random(len(u))]
        )
        weight = self.weight_ratio**-exponent * rng.uniform(0.1, 1, len(u)) ** rng.choice([0, 1])
        self.scale = rng.choice([1, 1, 1e-9, 3e7, 1e-200, 1e250])
        weight = np.maximum(weight, 1 / self.weight_ratio) * self.scale
        order = rng.permutation(size)
        u, v, self.cluster = order[u], order[v], self.cluster[order.argsort()]
        self.g = tf.Graph.from_edges(u, v, weight, device=device)
        self.exact = RationalGraph(size, zip(u.tolist(), v.tolist(), weight.tolist(), strict=True))

    def draw_demand(self):
        """Return a dipole, or noise that is centred on each cluster or on the whole graph."""
        rng, kind = self.rng, self.rng.integers(3)
        if kind == 0:
            return rng.permutation([1.0, -1.0] + [0.0] * (self.size - 2))
        label, b = self.cluster * (kind == 1), rng.normal(size=self.size)
        return b - (np.bincount(label, b) / np.bincount(label).clip(1))[label]


def compute_error(actual, expected, *, entrywise=False, floor=0):
    """Return the largest error, relative to each entry or else to the largest one."""
    actual, expected = [Fraction(value) for value in actual.flatten().tolist()], list(expected)
    largest = max(floor, *map(abs, expected)) or 1
    errors = [
        abs(a - e) / (e if entrywise else largest) for a, e in zip(actual, expected, strict=True)
    ]
    return float(min(max(errors), 10**100))


def check_solve(case):
    b = case.draw_demand() + case.rng.choice([0, 0, 0.1, 1e6])
    return compute_error(tf.solve(case.g, b), case.exact.solve(b))


def check_shifted_solver(case):
    b, mask = case.draw_demand(), case.rng.random(case.size) < case.rng.choice([0.3, 1])
    shift = mask * case.scale / case.weight_ratio ** case.rng.choice([1, case.rng.random()])
    x = tf.LaplacianSolver(case.g, shift=shift).solve(b).x
    return compute_error(x, case.exact.solve(b, shift))


def check_harmonic(case):
    nodes = case.rng.permutation(case.size)[: case.rng.integers(1, 4)].tolist()
    values = case.rng.normal(size=len(nodes))
    expected = case.exact.solve_harmonic(dict(zip(nodes, map(Fraction, values), strict=True)))
    return compute_error(tf.harmonic(case.g, nodes, values), expected)


def check_electrical_flow(case):
    demand = case.draw_demand()
    result, potential = tf.electrical_flow(case.g, demand), case.exact.solve(demand)
    energy = sum(Fraction(b) * x for b, x in zip(demand, potential, strict=True))
    return max(
        compute_error(result.potential, potential),
        compute_error(result.flow, case.exact.compute_flow(potential)),
        compute_error(result.energy, [energy]),
    )


def check_current_map(case):
    demand = case.draw_demand()
    flow = case.exact.compute_flow(case.exact.solve(demand))
    return compute_error(
        tf.current_map(case.g, demand), case.exact.compute_throughput(flow, demand)
    )


def check_resistance(case):
    pairs = [None, list(combinations(range(case.size), 2)), [(0, 1)]][case.rng.integers(3)]
    expected = [case.exact.compute_resistance(u, v) for u, v, *_ in pairs or case.exact.edges]
    return compute_error(tf.effective_resistance(case.g, pairs), expected, entrywise=True)


def check_closeness_and_total(case):
    farness = case.exact.compute_farness()
    return max(
        compute_error(tf.total_resistance(case.g), [sum(farness) / 2]),
        compute_error(tf.current_flow_closeness(case.g), [1 / f for f in farness], entrywise=True),
    )


def check_betweenness(case):
    nodes = tf.current_flow_betweenness(case.g, normalized=False)
    edges = tf.edge_current_flow_betweenness(case.g, normalized=False)
    return max(
        compute_error(nodes, case.exact.compute_betweenness(), floor=1),
        compute_error(edges, case.exact.compute_edge_betweenness(), entrywise=True),
    )


CHECKS = [
    check_solve,
    check_shifted_solver,
    check_harmonic,
    check_electrical_flow,
    check_current_map,
    check_resistance,
    check_closeness_and_total,
    check_betweenness,
]
METHODS = ["default", "superlu", "compiled", "compiled multigrid", "cuda", "cuda multigrid"]


def create_backend(method, device, monkeypatch):
    """Return a backend that takes `method` even on a tiny graph."""
    if method not in ("default", "cuda"):
        monkeypatch.setattr("torchflow.electrical.component_batches.MAX_DENSE_NODES", 0)
        monkeypatch.setattr("torchflow.electrical.resistance.MAX_SINGLE_INVERSE_NODES", 0)
    if method.startswith("cuda"):
        backend = CudaBackend()
    else:
        backend = kernels.select_backend(device, 2**40 if method.startswith("compiled") else 0)
    if method == "superlu" or method.endswith("multigrid"):
        monkeypatch.setattr(backend, "dense_size", 1 if method == "superlu" else 3)
    if method == "compiled multigrid":
        monkeypatch.setattr("torchflow.linalg.direct._numba.cholesky.FIXED_OVERHEAD", 0)
        monkeypatch.setattr("torchflow.linalg.direct._numba.cholesky.BFS_LIMITS", (0.6, 150.0))
    return backend


@pytest.mark.parametrize("method", METHODS)
def test_results_match_rational_arithmetic(device, monkeypatch, method):
    outcomes, failures = Counter(), []
    with kernels.override_backend(create_backend(method, device, monkeypatch)):
        for seed in range(METHODS.index(method), CASE_COUNT, len(METHODS)):
            case, check = Case(seed, device), CHECKS[seed // len(METHODS) % len(CHECKS)]
            try:
                error = check(case)
                outcome = "correct" if error <= TOLERANCE else "wrong"
            except tf.ConvergenceError:
                outcome, error = "raised", None
            outcomes[outcome] += 1
            is_guaranteed = case.weight_ratio <= MAX_GUARANTEED_WEIGHT_RATIO
            if outcome == "wrong" or (outcome == "raised" and is_guaranteed):
                failures.append((seed, check.__name__, f"{case.weight_ratio:.0e}", error))
    print(method, dict(outcomes))
    assert not failures

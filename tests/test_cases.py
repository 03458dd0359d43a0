"""Small inputs on which other libraries go wrong, and Circuitscape's published answers."""

import json
import math

import numpy as np
import pytest
import torch

import torchflow as tf
from tests.sparsifiers.cases import compute_high_precision_eps


def build_graph(case, device):
    u, v, weight = zip(*case["edges"], strict=True)
    weight = np.array(weight, dtype=case["query"].get("dtype"))
    return tf.Graph.from_edges(u, v, weight, num_nodes=case["num_nodes"], device=device)


@pytest.fixture
def load_cases(data, device):
    def load(job):
        all_cases = json.loads((data.parent / "cases.json").read_text())
        selected = [
            (build_graph(c, device), c["query"], c["expected"])
            for c in all_cases
            if c["job"] == job
        ]
        assert selected
        return selected

    return load


@pytest.mark.parametrize("method", ["auto", "electrical"])
def test_max_flow_cases(load_cases, method):
    for g, query, expected in load_cases("max_flow"):
        result = tf.max_flow(g, query["source"], query["sink"], method=method)
        assert float(result.value) == pytest.approx(expected["value"], rel=1e-6)
        assert float(result.bound) == pytest.approx(expected["value"], rel=1e-15)
        assert result.source_side.nonzero()[:, 0].tolist() in expected["source_sides"]


def test_resistance_cases(load_cases):
    for g, query, expected in load_cases("resistance"):
        resistance = tf.effective_resistance(g, query["pairs"])
        assert resistance.dtype == g.weight.dtype
        tolerance = 1e-7 if resistance.dtype == torch.float32 else 1e-12
        values = [float(value) for value in expected["resistance"]]
        assert resistance.tolist() == pytest.approx(values, rel=tolerance)


def test_separator_cases(load_cases):
    for g, query, expected in load_cases("separator"):
        result = tf.balanced_separator(g, query["balance"])
        assert float(result.value) == pytest.approx(expected["optimal_cut"], rel=1e-12)
        assert result.side.nonzero()[:, 0].tolist() in expected["optimal_sides"]
        assert float(result.bound) == pytest.approx(expected["optimal_cut"], rel=1e-9)


def test_solve_cases(load_cases):
    for g, query, expected in load_cases("solve"):
        if "b" in query:
            x = tf.solve(g, query["b"])
        else:
            x = tf.harmonic(g, *zip(*query["boundary"], strict=True))
        assert x.tolist() == pytest.approx(expected["x"], rel=1e-9, abs=1e-16)


def test_diffusion_cases(load_cases):
    for g, query, expected in load_cases("heat"):
        x = tf.heat_kernel(g, query["x0"], query["times"])
        np.testing.assert_allclose(x.cpu(), expected["x"], rtol=0, atol=1e-8)
    for g, query, expected in load_cases("pagerank"):
        x = tf.pagerank(g, np.eye(g.num_nodes)[query["seed"]], restart=query["restart"])
        np.testing.assert_allclose(x.cpu(), expected["x"], rtol=0, atol=1e-8)


def test_circuitscape_raster(data, device):
    directory = data / "circuitscape" / "sgVerify4"
    cells, points = (
        np.loadtxt(directory / f"{name}.asc", skiprows=6) for name in ("cellmap", "points")
    )
    g = tf.Graph.from_grid(cells, mask=cells > 0, values="resistance", device=device)
    table, ids = np.loadtxt(directory / "sgVerify4_resistances.out"), points[cells > 0].tolist()
    is_on_cell = np.isin(table[0], ids)
    focal = [ids.index(label) for label in table[0, is_on_cell]]
    resistance = tf.effective_resistance(g, [(u, v) for u in focal for v in focal])
    expected = table[np.ix_(is_on_cell, is_on_cell)].ravel()
    assert len(focal) == 6
    np.testing.assert_allclose(resistance.cpu(), expected, rtol=1e-8)


@pytest.mark.parametrize("method", ["auto", "sampling", "barrier"])
def test_sparsify_cases(load_cases, method):
    for g, query, expected in load_cases("sparsify"):
        result = tf.sparsify(g, eps=query["eps"], method=method)
        assert len(result.graph.components().unique()) == expected["num_components"]
        assert all(edge in result.graph.edges.T.tolist() for edge in expected["must_keep"])
        allowed = expected["generalized_eigenvalues_within"][1] - 1
        assert compute_high_precision_eps(g, result.graph) <= result.eps <= allowed


@pytest.mark.parametrize("name", ["sgNetworkVerify1", "sgNetworkVerify2"])
def test_circuitscape_resistances_and_voltages(data, device, name):
    stem = data / "circuitscape" / name / name
    g = tf.read(f"{stem}_graph_conductances.txt", device=device)
    table = np.loadtxt(f"{stem}_resistances.out")
    focal = [g.labels.index(int(label)) for label in table[0, 1:]]
    resistance = tf.effective_resistance(g, [(u, v) for u in focal for v in focal])
    expected = np.where(table[1:, 1:] < 0, math.inf, table[1:, 1:])
    np.testing.assert_allclose(resistance.cpu(), expected.ravel(), rtol=1e-8)

    # The published voltages come from an iterative solve, and are accurate to six decimals.
    labels, voltages = np.loadtxt(f"{stem}_voltages_0_1.txt").T
    potential = tf.electrical_flow(g, [-1, 1] + [0] * (g.num_nodes - 2)).potential
    nodes = [g.labels.index(int(label)) for label in labels]
    np.testing.assert_allclose((potential - potential[0])[nodes].cpu(), voltages, atol=1e-6)

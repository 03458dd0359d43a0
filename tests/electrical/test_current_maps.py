import math
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchflow as tf
from torchflow.electrical import current_maps
from torchflow.graph import generators


def compute_dense_maps(edges, weight, size, pairs):
    """Return (n, p) currents from the pseudoinverse, and 0 for a disconnected pair."""
    incidence = np.eye(size)[edges[0]] - np.eye(size)[edges[1]]
    demand = np.array([np.eye(size)[u] - np.eye(size)[v] for u, v in pairs]).T
    potential = np.linalg.pinv(incidence.T * weight @ incidence, 1e-10) @ demand
    flow = weight[:, None] * incidence @ potential
    is_connected = abs(incidence.T @ flow - demand).max(0) < 1e-6
    return (abs(incidence).T @ abs(flow) + abs(demand)) / 2 * is_connected


@pytest.fixture
def small_blocks(monkeypatch):
    for name, value in {"BLOCK_WIDTH": 2, "MIN_BLOCK_ELEMENTS": 0}.items():
        monkeypatch.setattr(current_maps, name, value)
    monkeypatch.setattr(current_maps, "MAX_STORED_ELEMENTS", 60)


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize("shape", [(), (2,)])
@settings(max_examples=5)
@given(seed=st.integers(0, 10**6))
def test_reduced_maps_match_dense_algebra(device, small_blocks, reduce, shape, seed):
    rng, size = np.random.default_rng(seed), 12
    edges, nodes = rng.integers(size, size=(2, 14)), rng.integers(size, size=9)
    weight, pairs = rng.choice([0, 0.5, 1, 7], (14, *shape)), list(combinations(nodes, 2))
    maps = [compute_dense_maps(edges, each, size, pairs) for each in weight.reshape(14, -1).T]
    expected = getattr(np, reduce)(maps, 2).T.reshape(size, *shape)
    g = tf.Graph.from_edges(*edges, num_nodes=size, device=device)
    for options in ({"focal_nodes": nodes}, {"pairs": pairs}):
        reports = []
        actual = tf.current_map(g, weight=weight, reduce=reduce, callback=reports.append, **options)
        np.testing.assert_allclose(actual.cpu(), expected, atol=1e-7)
        assert reports[-1].fraction == 1


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_columns_of_demands_are_reduced(device, small_blocks, reduce):
    g = generators.grid(3, 3, weights="integer", device=device)
    demand = torch.eye(9, 5, dtype=torch.float64, device=device).cumsum(1)
    demand = demand - demand.flip(0)
    expected = getattr(np, reduce)(tf.current_map(g, demand).cpu().numpy(), 1)
    for each, weight in [(demand, None), (demand.to_sparse(), None), (demand, [[1e-14] * 5])]:
        weight = weight and g.weight[:, None] * demand.new_tensor(weight)
        actual = tf.current_map(g, each, weight=weight, reduce=reduce)
        np.testing.assert_allclose(actual.cpu(), expected, atol=1e-7)


@pytest.mark.parametrize("options", [{"focal_nodes": []}, {"focal_nodes": [1]}, {"pairs": []}])
def test_no_pairs_give_no_current(device, options):
    g = generators.path(3, device=device)
    assert tf.current_map(g, reduce="max", **options).tolist() == [0, 0, 0]


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_gradient_matches_finite_differences(device, small_blocks, reduce):
    g = generators.grid(3, 3, device=device)
    weight = torch.linspace(1, 3, g.num_edges, dtype=torch.float64, device=device).sqrt()

    def compute_total(weight):
        options = {"focal_nodes": [0, 5, 7], "reduce": reduce, "rtol": 1e-12}
        return tf.current_map(g, weight=weight, **options).square().sum()

    step = 1e-6 * weight.cos()
    expected = compute_total(weight + step) - compute_total(weight - step)
    actual = 2 * torch.func.grad(compute_total)(weight) @ step
    assert float(actual) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "one of demand"),
        ({"demand": [1, 0, -1], "focal_nodes": [0, 1]}, "one of demand"),
        ({"focal_nodes": [0, 1], "reduce": "mean"}, "reduce"),
        ({"focal_nodes": [0, 3]}, "focal_nodes"),
        ({"focal_nodes": [[0, 1]]}, "focal_nodes"),
        ({"pairs": [0, 1, 2]}, "pairs"),
        ({"demand": [1, 0, math.nan], "reduce": "sum"}, "demand"),
        ({"demand": [1, 0, 0], "reduce": "sum"}, "demand"),
    ],
)
def test_bad_input(device, options, message):
    with pytest.raises(tf.InputError, match=message):
        tf.current_map(generators.path(3, device=device), **options)


def assert_matches_file(g, values, path, atol):
    """Compare with the rows `node value` or `node node value` of one of Circuitscape's outputs."""
    table = np.loadtxt(path, ndmin=2)
    keys = [{label} for label in g.labels]
    if table.shape[1] == 3:
        keys = [keys[u] | keys[v] for u, v in g.edges.T.tolist()]
    actual = [float(values[keys.index(set(row[:-1]))]) for row in table]
    np.testing.assert_allclose(actual, table[:, -1], atol=atol)


@pytest.mark.parametrize("name", ["sgNetworkVerify1", "sgNetworkVerify2"])
def test_circuitscape_pairwise_currents(data, device, name):
    stem = data / "circuitscape" / name / name
    g = tf.read(f"{stem}_graph_conductances.txt", device=device)
    focal = [g.labels.index(label) for label in np.loadtxt(f"{stem}_focal_nodes.txt")]
    component, identity = g.components(), np.eye(g.num_nodes)
    pairs = [(u, v) for u, v in combinations(focal, 2) if component[u] == component[v]]
    flow = tf.electrical_flow(g, np.array([identity[u] - identity[v] for u, v in pairs]).T).flow
    for suffix, values in {
        "node_currents_cum": tf.current_map(g, focal_nodes=focal, reduce="sum"),
        "node_currents_0_1": tf.current_map(g, pairs=[(0, 1)]),
        "branch_currents_cum": flow.abs().sum(1),
        "branch_currents_0_1": flow[:, pairs.index((0, 1))].abs(),
    }.items():
        assert_matches_file(g, values, f"{stem}_{suffix}.txt", atol=1e-5)


@pytest.mark.parametrize("name", ["mgNetworkVerify1", "mgNetworkVerify2"])
def test_circuitscape_grounded_currents(data, device, name):
    """The ground is one more node, which is contracted with the nodes at resistance 0 from it."""
    stem = data / "circuitscape" / name / name
    g = tf.read(f"{stem}_graph_resistances.txt", weights="resistance", device=device)
    nodes, resistance = np.loadtxt(f"{stem}_grounds_resistances.txt", ndmin=2).T
    size, (u, v, weight) = g.num_nodes, (each.cpu() for each in g.to_edges())
    with np.errstate(divide="ignore"):
        edges = np.r_[u, nodes], np.r_[v, [size] * len(nodes)], np.r_[weight, 1 / resistance]
    is_grounded = np.isin(range(size + 1), [size, *nodes[resistance == 0]])
    circuit, node_map = tf.Graph.from_edges(*edges, device=device).contract_nodes(is_grounded)
    demand = np.eye(size)[node_map[0]] - np.eye(size)[0]
    result = tf.electrical_flow(circuit, demand)
    finite = tf.Graph.from_edges(*edges[:2], np.nan_to_num(edges[2], posinf=0), device=device)
    for suffix, values in {
        "voltages": (result.potential - result.potential[0])[node_map],
        "branch_currents": result.flow.abs(),
        "node_currents": tf.current_map(finite, finite.incidence().T @ result.flow),
    }.items():
        assert_matches_file(g, values, f"{stem}_{suffix}.txt", atol=1e-8)


def test_circuitscape_polygons(data, device):
    directory = data / "circuitscape" / "sgVerify14"
    cells, points, polygons = (
        np.loadtxt(directory / f"{name}.asc", skiprows=6)
        for name in ("cellmap", "points", "polygons")
    )
    g = tf.Graph.from_grid(cells, mask=cells > 0, neighbors=8, values="conductance", device=device)
    circuit, node_map = g.contract_nodes(polygons)
    focal = g.to_grid(node_map).cpu().numpy()[points > 0]
    resistance = tf.effective_resistance(circuit, [(u, v) for u in focal for v in focal])
    expected = np.loadtxt(directory / "sgVerify14_resistances.out")[1:, 1:]
    np.testing.assert_allclose(resistance.cpu(), expected.ravel(), rtol=1e-8)

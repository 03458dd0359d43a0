"""Each method of computing resistances, and the functions derived from them."""

import itertools

import networkx as nx
import numpy as np
import pytest
import scipy.sparse.csgraph
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchflow as tf
from tests.graphs import build_dense_adjacency, build_dense_laplacian, make_edge_case_graph
from torchflow.graph import generators


@pytest.fixture
def force_solves(monkeypatch):
    """Treat every component as too large to invert."""
    monkeypatch.setattr("torchflow.electrical.component_batches.MAX_DENSE_NODES", 0)
    monkeypatch.setattr("torchflow.electrical.resistance.MAX_SINGLE_INVERSE_NODES", 0)
    monkeypatch.setattr("torchflow.electrical.resistance.get_graph_tensors", lambda *_: None)


@pytest.fixture(params=["dense", "solves"])
def method(request):
    if request.param == "solves":
        request.getfixturevalue("force_solves")


def compute_all_resistances(g):
    inverse, label = (
        np.linalg.pinv(build_dense_laplacian(g), 1e-11, True),
        g.components().cpu().numpy(),
    )
    diagonal = inverse.diagonal()
    return np.where(label[:, None] == label, diagonal[:, None] + diagonal - 2 * inverse, np.inf)


def create_connected_graph(size, device, seed=0):
    """Return edge-case edges added to a weighted ring."""
    g, ring = make_edge_case_graph(seed, size, device), torch.arange(size, device=device)
    edges = torch.cat((g.edges, torch.stack((ring, ring.roll(1)))), 1)
    return tf.Graph.from_edges(*edges, torch.cat((g.weight, 0.2 + ring % 3)))


@pytest.mark.parametrize("seed", range(3))
def test_resistances_and_sums_on_mixed_batch(device, method, seed):
    graphs = [make_edge_case_graph(seed, size, device) for size in (1, 5, 90, 12)]
    g = tf.Graph.from_graphs([*graphs, create_connected_graph(7, device)])
    dense = compute_all_resistances(g)
    expected = dense[tuple(g.edges.cpu())]
    np.testing.assert_allclose(tf.effective_resistance(g).cpu(), expected, rtol=1e-8, atol=1e-12)
    farness = np.where(dense < np.inf, dense, 0).sum(1)
    closeness = 1 / np.where(farness > 1e-12, farness, np.inf)
    np.testing.assert_allclose(tf.current_flow_closeness(g).cpu(), closeness, rtol=1e-8)
    totals = [compute_all_resistances(each).sum() / 2 for each in g.to_graphs()]
    np.testing.assert_allclose(tf.total_resistance(g).cpu(), totals, rtol=1e-8)


def test_small_graphs_are_padded_separately(backend, device, monkeypatch):
    shapes, factor = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda x: shapes.append(x.shape) or factor(x))
    g = tf.Graph.from_graphs([generators.path(size) for size in [4, 5] * 50 + [300]], device=device)
    assert tf.effective_resistance(g).tolist() == pytest.approx([1] * g.num_edges)
    assert sum(map(np.prod, shapes)) <= 300**2 + 100 * 5**2


def test_mini_batch_on_each_backend(backend, device, monkeypatch):
    monkeypatch.setattr("torchflow.electrical._numba.resistances.INTERRUPT_CHECK_INTERVAL", 100)
    sizes = [*range(1, 25), 400, 30]
    g = tf.Graph.from_graphs([make_edge_case_graph(size, size, device) for size in sizes])
    g = tf.Graph.from_graphs([g, generators.grid(17, 17, device=device)])
    expected = compute_all_resistances(g)[tuple(g.edges.cpu())]
    np.testing.assert_allclose(tf.effective_resistance(g).cpu(), expected, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("spread", [1e5, 1e12, 1e20])
def test_leverage_at_large_weight_ratios(backend, device, spread):
    """Leverage scores are 1 on a tree, and sum to n - 1 on any connected graph."""
    g = generators.grid(6, 6, weights="contrast", spread=spread, device=device)
    assert float(tf.effective_resistance(g) @ g.weight) == pytest.approx(35, rel=1e-8)
    g = generators.tree(40, device=device)
    weight = spread ** torch.linspace(0, 7, 39, dtype=torch.float64, device=device).frac()
    assert (tf.effective_resistance(g, weight=weight) * weight - 1).abs().max() < 1e-8


def test_betweenness_agrees_with_networkx(device, method):
    graph = nx.karate_club_graph()
    g = tf.Graph.from_graphs([tf.Graph.from_networkx(graph, device=device)] * 2)
    nodes = nx.current_flow_betweenness_centrality(graph, weight="weight")
    expected = [nodes[node] for node in graph] * 2
    np.testing.assert_allclose(tf.current_flow_betweenness(g).cpu(), expected, atol=1e-9)
    edges = nx.edge_current_flow_betweenness_centrality(graph, False, "weight")
    expected = [2 * (edges.get((u, v)) or edges[v, u]) for u, v in graph.edges] * 2
    np.testing.assert_allclose(
        tf.edge_current_flow_betweenness(g, normalized=False).cpu(), expected
    )


def test_current_map_values(device):
    g = tf.Graph.from_edges([0, 0, 1], [2, 1, 2], [1.0, 2.0, 2.0], num_nodes=4, device=device)
    assert tf.current_map(g, [2, 0, -2, 0]).tolist() == pytest.approx([2, 1, 2, 0])


def test_eps_bounds_relative_errors(device, force_solves):
    g = generators.knn(900, 6, device=device)
    steps = []
    estimate = tf.effective_resistance(g, eps=0.45, callback=steps.append).cpu().numpy()
    error = np.abs(estimate / compute_all_resistances(g)[tuple(g.edges.cpu())] - 1)
    assert 1e-3 < error.max() <= 0.45 and steps[-1].fraction == 1


def test_projection_variance_and_bias(backend, device, force_solves):
    g = create_connected_graph(120, device)
    dense, pairs = compute_all_resistances(g), torch.cat((g.edges, g.edges.roll(1)), 1)
    exact = dense[tuple(pairs.cpu())]
    is_nonzero = exact > 1e-12
    samples = [tf.effective_resistance(g, pairs, projections=32, seed=seed) for seed in range(12)]
    samples = torch.stack(samples).cpu().numpy()
    errors = samples[:, is_nonzero] / exact[is_nonzero] - 1
    assert not samples[:, ~is_nonzero].any() and abs(errors.mean()) < 0.02
    assert 0.01 < errors.std() < np.sqrt(2 / 32) / 2  # the local part is not sampled
    assert np.abs(errors.mean(0)).max() < 4 * np.sqrt(2 / 32 / 12)
    edges = tf.effective_resistance(g, weight=g.weight.clone().requires_grad_(), projections=32)
    np.testing.assert_allclose(edges.detach().cpu(), samples[0, : g.num_edges], rtol=1e-9)
    closeness = tf.current_flow_closeness(g, projections=96).cpu().numpy() * dense.sum(1)
    assert 1e-3 < np.abs(closeness - 1).max() < 0.2
    assert float(tf.total_resistance(g, projections=96)) == pytest.approx(dense.sum() / 2, 0.05)


def test_embedding_distances_estimate_resistances(device):
    g = create_connected_graph(30, device)
    z = tf.resistance_embedding(g, 1000)
    np.testing.assert_allclose(
        torch.cdist(z, z).square().cpu(), compute_all_resistances(g), 0.25, 1e-9
    )
    assert not z.equal(tf.resistance_embedding(g, 1000, seed=1))


def test_shortcuts_match_brute_force(device, method):
    g = create_connected_graph(9, device)
    edges, weight = g.edges.T.tolist(), g.weight.tolist()

    def compute_total_with(pair):
        return compute_all_resistances(
            tf.Graph.from_edges(*np.array([*edges, pair]).T, [*weight, 2])
        ).sum()

    for selected in tf.resistance_shortcuts(g, 3, new_weight=2).T.tolist():
        absent = [p for p in map(list, itertools.combinations(range(9), 2)) if p not in edges]
        assert selected == min((p for p in absent if p[::-1] not in edges), key=compute_total_with)
        edges, weight = [*edges, selected], [*weight, 2]
    assert len(edges) == g.num_edges + 3


def test_shortcuts_respect_graphs_and_cliques(device):
    g = tf.Graph.from_graphs([generators.path(size) for size in (3, 1, 2, 600)], device=device)
    endpoints = tf.resistance_shortcuts(g, 2)
    assert (
        g.batch[endpoints].tolist() == [[0, 3, 3]] * 2 and endpoints[1, 1] - endpoints[0, 1] > 400
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 1.5}, "eps .* got 1.5"),
        ({"eps": 0.1, "projections": 4}, "only one"),
        ({"projections": 0}, "projections .* got 0"),
        ({"pairs": [(0, 1, 2)]}, "pairs must be"),
        ({"pairs": [(0, 3)]}, "0 to 2"),
    ],
)
def test_invalid_input_raises(device, options, message):
    with pytest.raises(tf.InputError, match=message):
        tf.effective_resistance(generators.path(3, device=device), **options)


@given(st.integers(0, 10**6), st.sampled_from([3, 12, 60, 500]))
def test_resistances_match_pseudoinverse(device, seed, size):
    g = make_edge_case_graph(seed, size, device)
    u, v = pairs = np.random.default_rng(seed).integers(size, size=(2, 7))
    inverse = np.linalg.pinv(build_dense_laplacian(g), 1e-11, True)
    _, label = scipy.sparse.csgraph.connected_components(build_dense_adjacency(g))
    expected = np.where(
        label[u] == label[v], inverse[u, u] + inverse[v, v] - 2 * inverse[u, v], np.inf
    )
    np.testing.assert_allclose(tf.effective_resistance(g, pairs).cpu(), expected, rtol=1e-7)


def test_resistances_of_edges_agree_with_networkx(device):
    graph = nx.karate_club_graph()
    expected = nx.resistance_distance(graph, weight="weight", invert_weight=False)
    actual = tf.effective_resistance(tf.Graph.from_networkx(graph, device=device))
    np.testing.assert_allclose(actual.cpu(), [expected[u][v] for u, v in graph.edges])


def test_pair_layouts(device):
    g = generators.path(5, device=device)
    assert tf.effective_resistance(g, [(0, 4), (1, 2)]).tolist() == pytest.approx([4, 1])
    endpoints = torch.tensor([[0, 4], [1, 2]], device=device)
    assert tf.effective_resistance(g, endpoints).tolist() == pytest.approx([1, 2])
    assert tf.effective_resistance(g, []).shape == (0,)
    both = tf.effective_resistance(g, [(0, 4)], weight=[[2, 1], [2, 0], [2, 1], [2, 1]])
    assert both[0].tolist() == pytest.approx([2, np.inf])

import numpy as np
import pytest
import torch

import torchflow as tf
from tests.graphs import make_edge_case_graph
from tests.sparsifiers.cases import (
    assert_tight,
    compute_baseline_eps,
    compute_exact_eps,
    compute_high_precision_eps,
    compute_spectrum,
    make_barbell,
    make_complete_graph,
)
from torchflow.graph import generators

METHODS = pytest.mark.parametrize("method", ["auto", "sampling", "barrier"])
FAMILIES = {
    "complete": lambda device: make_complete_graph(70, device),
    "barbell": lambda device: make_barbell(40, device),
    "knn": lambda device: generators.knn(100, 40, device=device),
}


def assert_valid_sparsifier(g, result):
    assert torch.equal(result.graph.edges, g.edges[:, result.edge_ids])
    assert (result.edge_ids.diff() > 0).all() and (result.weight > 0).all()
    assert torch.equal(result.graph.components(), g.components())
    assert_tight(result.eps, compute_exact_eps(g, result.graph))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("eps", [0.3, 0.5])
def test_auto_halves_baseline_edge_count(device, family, eps):
    g = FAMILIES[family](device)
    result = tf.sparsify(g, eps=eps)
    assert_valid_sparsifier(g, result)
    assert result.eps <= eps < compute_baseline_eps(g, 2 * result.graph.num_edges)


@pytest.mark.parametrize("method", ["auto", "sampling"])
@pytest.mark.parametrize("seed", range(4))
def test_budget_and_measured_eps(device, pencil, method, seed):
    g, budget = generators.knn(60, 20, seed=seed, device=device), 59 * (1 + 2 * seed)
    result = tf.sparsify(g, num_edges=budget, method=method, seed=seed)
    assert_valid_sparsifier(g, result)
    assert 0.95 * budget <= result.graph.num_edges <= budget
    assert result.eps < 1


def test_sampling_matches_baseline(device):
    g = make_complete_graph(70, device)
    actual = [tf.sparsify(g, num_edges=900, method="sampling", seed=s).eps.item() for s in range(8)]
    expected = [compute_baseline_eps(g, 900, seed) for seed in range(8)]
    assert np.mean(actual) == pytest.approx(np.mean(expected), rel=0.12)


def test_large_graph_bounds_from_reversed_pencil(device, monkeypatch):
    monkeypatch.setattr("torchflow.sparsifiers.iterative.LARGE_EDGE_COUNT", 1000)
    g = generators.knn(450, 60, device=device)
    for budget in (900, 4000):
        assert_valid_sparsifier(g, tf.sparsify(g, num_edges=budget))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("density", [1.1, 2, 4, 12])
def test_barrier_condition_number_bound(device, family, density):
    g = FAMILIES[family](device)
    result = tf.sparsify(g, num_edges=int(density * (g.num_nodes - 1)), method="barrier")
    assert_valid_sparsifier(g, result)
    low, *_, high = compute_spectrum(g, result.graph)
    assert result.graph.num_edges <= density * (g.num_nodes - 1)
    assert high / low <= ((density**0.5 + 1) / (density**0.5 - 1)) ** 2


def test_barrier_is_deterministic(device):
    g = make_complete_graph(40, device)
    first, second = (tf.sparsify(g, eps=0.6, method="barrier", seed=seed) for seed in (1, 2))
    assert_valid_sparsifier(g, first)
    assert first.eps <= 0.6 and first.graph.num_edges <= 9 * 39
    assert torch.equal(first.edge_ids, second.edge_ids)


@METHODS
@pytest.mark.parametrize("seed", range(3))
def test_edge_case_graphs(device, method, seed):
    g = tf.Graph.from_graphs(
        [make_edge_case_graph(seed, 40, device), make_complete_graph(15, device)]
    )
    g = tf.Graph.from_edges(*g.to_edges(), num_nodes=57)
    before = g.edges.clone(), g.weight.clone()
    result = tf.sparsify(g, eps=0.6, method=method, seed=seed)
    assert_valid_sparsifier(g, result)
    assert result.eps <= 0.6
    assert torch.equal(g.edges, before[0]) and torch.equal(g.weight, before[1])


@METHODS
@pytest.mark.parametrize("bridge_weight", [1e-12, 1e-40, 1e-320])
def test_light_bridge_is_kept(device, pencil, method, bridge_weight):
    g = make_barbell(7, device, bridge_weight)
    result = tf.sparsify(g, num_edges=29, method=method)
    assert result.edge_ids[-1] == g.num_edges - 1
    assert_tight(result.eps, compute_high_precision_eps(g, result.graph))


@METHODS
def test_extreme_weight_ratio(device, method):
    g = make_complete_graph(12, device, spread=20)
    result = tf.sparsify(g, eps=0.2, method=method)
    assert result.graph.num_edges <= 30 and result.eps <= 0.2
    assert_tight(result.eps, compute_high_precision_eps(g, result.graph))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_underflowing_gaussian_weights(device, pencil, dtype):
    u, v = torch.triu_indices(40, 40, 1, device=device)
    g = tf.Graph.from_edges(u, v, (-0.5 * (u - v).square()).to(dtype).exp())
    for budget in (60, 500):
        assert_valid_sparsifier(g, tf.sparsify(g, num_edges=budget))


@METHODS
def test_batch_budgets_and_errors(device, pencil, method):
    graphs = [
        make_complete_graph(20, device),
        generators.path(1, device=device),
        make_barbell(8, device),
    ]
    result = tf.sparsify(tf.Graph.from_graphs(graphs), num_edges=[80, 0, 30], method=method)
    parts = result.graph.to_graphs()
    for g, part, eps, budget in zip(graphs, parts, result.eps, (80, 0, 30), strict=True):
        assert part.num_edges <= budget
        assert_tight(eps, compute_exact_eps(g, part))


def test_weight_columns(device, pencil):
    graphs = [make_complete_graph(16, device, seed=seed) for seed in range(2)]
    result = tf.sparsify(graphs[0], eps=0.6, weight=torch.stack([g.weight for g in graphs]).T)
    assert (result.eps <= 0.6).all()
    for g, part, eps in zip(graphs, result.graph.to_graphs(), result.eps, strict=True):
        assert_tight(eps, compute_exact_eps(g, part))


def test_edge_index_keeps_both_arcs(device):
    g = make_complete_graph(20, device)
    arcs, weight = g.to_edge_index()
    order = torch.tensor(np.random.default_rng(0).permutation(len(weight)), device=device)
    result = tf.sparsify(arcs[:, order], num_edges=70, weight=weight[order])
    kept = tf.Graph.from_edge_index(arcs[:, order][:, result.edge_ids], result.weight)
    assert len(result.edge_ids) == 2 * result.graph.num_edges <= 140
    assert_tight(result.eps, compute_exact_eps(g, kept))


@pytest.mark.parametrize(
    "dtype", [torch.int32, torch.bfloat16, torch.float16, torch.float32, torch.float64]
)
def test_eps_includes_weight_roundoff(device, dtype):
    g = make_complete_graph(20, device, spread=0.5)
    g = tf.Graph.from_edges(*g.edges, (10 * g.weight).to(dtype))
    result = tf.sparsify(g, eps=0.1)
    assert result.weight.dtype == g.float_dtype and result.eps <= 0.1
    wide = (each.with_weight(each.weight.double()) for each in (g, result.graph))
    assert_tight(result.eps, compute_exact_eps(*wide))


@METHODS
@pytest.mark.parametrize("scale", [2.0**-47, 2.0**47])
def test_invariance_to_scale_and_parallel_edges(device, method, scale):
    g = make_complete_graph(15, device)
    halves = tf.Graph.from_edges(*g.edges.repeat(1, 2), g.weight.repeat(2) * scale / 2)
    expected, result = (tf.sparsify(each, num_edges=50, method=method) for each in (g, halves))
    assert torch.equal(result.edge_ids, expected.edge_ids)
    torch.testing.assert_close(result.weight / scale, expected.weight)


@METHODS
@pytest.mark.parametrize("options", [{"eps": 0.5}, {"num_edges": 10}])
def test_forests_are_unchanged(device, method, options):
    empty = [tf.Graph.from_edges([], [], num_nodes=n, device=device) for n in (0, 1, 3)]
    for g in (*empty, generators.tree(9, device=device)):
        result = tf.sparsify(g, method=method, **options)
        assert result.eps == 0 == tf.spectral_error(g, result.graph)
        assert torch.equal(result.graph.edges, g.edges) and torch.equal(result.weight, g.weight)


def test_seed_is_reproducible_and_local(device):
    g, state = make_complete_graph(25, device), torch.get_rng_state()
    first, repeated, other = (tf.sparsify(g, num_edges=150, seed=s).edge_ids for s in (1, 1, 2))
    assert torch.equal(first, repeated) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@METHODS
def test_progress_is_monotonic(device, method):
    updates = []
    tf.sparsify(make_complete_graph(25, device), eps=0.5, method=method, callback=updates.append)
    fractions = [each.fraction for each in updates]
    assert len(updates) > 2 and fractions == sorted(fractions) and fractions[-1] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either eps or num_edges"),
        ({"eps": 0.5, "num_edges": 9}, "either eps or num_edges"),
        ({"eps": 1}, "between 0 and 1"),
        ({"eps": float("nan")}, "between 0 and 1"),
        ({"num_edges": 4}, "too small for a spanning forest, which has 5"),
        ({"num_edges": 7.5}, "must be an integer"),
        ({"num_edges": "x"}, "num_edges must be an integer, got 'x'"),
        ({"num_edges": -1}, "num_edges must be an integer of at least 0"),
        ({"num_edges": [7, 7]}, "must be an integer"),
        ({"eps": 0.5, "method": "best"}, "choose from auto"),
        ({"eps": 0.5, "seed": 0.5}, "seed"),
        ({"eps": 0.5, "weight": -1}, "negative"),
    ],
)
def test_bad_input(device, options, message):
    with pytest.raises(tf.InputError, match=message):
        tf.sparsify(make_complete_graph(6, device), **options)


def test_barrier_rejects_large_component(device):
    with pytest.raises(tf.InputError, match="up to 4096 nodes"):
        tf.sparsify(generators.grid(2, 2049, device=device), eps=0.5, method="barrier")

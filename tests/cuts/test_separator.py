import math
import pickle
from functools import partial

import networkx as nx
import numpy as np
import pytest
import scipy.linalg
import torch

import torchflow as tf
from tests.cuts.checks import (
    compute_cut_weight,
    enumerate_cuts,
    make_disjoint_union,
    make_problem,
    permute_graph,
)
from tests.graphs import build_dense_adjacency, build_dense_laplacian, make_edge_case_graph
from torchflow import kernels
from torchflow.cuts.bound import compute_lower_bound
from torchflow.cuts.spectral import find_spectral_cuts
from torchflow.graph import generators

WALKS = "heat", "lazy", "pagerank"


def compute_fiedler_bound(g, min_weight, node_weight=None):
    node_weight = np.ones(g.num_nodes) if node_weight is None else node_weight
    second = scipy.linalg.eigvalsh(build_dense_laplacian(g), np.diag(node_weight))[1]
    return second * min_weight * (1 - min_weight / node_weight.sum())


def count_smaller_side(side):
    return min(int(side.sum()), int((~side).sum()))


@pytest.mark.parametrize("objective", ["cut", "conductance"])
@pytest.mark.parametrize("seed", range(24))
def test_matches_brute_force(device, objective, seed):
    rng = np.random.default_rng(seed)
    n, balance = int(rng.integers(4, 18)), rng.choice([0.1, 0.3, 0.45, 0.485])
    g = make_edge_case_graph(seed, n, device)
    g = (
        tf.Graph.from_edges(*rng.integers(n, size=(2, 4 * n)), num_nodes=n, device=device)
        if seed % 2
        else g
    )
    custom_weight = rng.exponential(size=n) ** 2 * (rng.random(n) > 0.1) if seed % 3 == 0 else None
    volume = build_dense_adjacency(g).sum(1)
    node_weight = (
        custom_weight
        if custom_weight is not None
        else volume
        if objective == "conductance"
        else np.ones(n)
    )
    min_weight = (
        max(1, math.floor(balance * n)) if (node_weight == 1).all() else balance * node_weight.sum()
    )
    sides, weights = enumerate_cuts(g)
    smaller_weight = np.minimum(sides @ node_weight, ~sides @ node_weight)
    is_feasible = smaller_weight >= min_weight * (1 - 1e-12)
    options = {"node_weight": custom_weight, "objective": objective, "walk": WALKS[seed // 3 % 3]}
    if not is_feasible.any():
        with pytest.raises(tf.InputError, match="each side of the graph must have"):
            tf.balanced_separator(g, balance, **options)
        return
    costs = weights / (smaller_weight.clip(1e-300) if objective == "conductance" else 1)
    result = tf.balanced_separator(g, balance, **options)
    side = result.side.cpu().numpy()
    cut_index = side @ 2 ** np.arange(n)
    assert is_feasible[cut_index]
    assert float(result.value) == pytest.approx(costs[cut_index], rel=1e-12)
    unclamped = float(result._compute_bound())
    assert unclamped <= costs[is_feasible].min() * (1 + 1e-12)
    assert float(result.bound) == min(unclamped, float(result.value))
    assert float(result.value) <= costs[is_feasible].min() * (1 + 1e-12 if n <= 14 else 1.5)
    if weights[cut_index]:
        expected = weights[cut_index] / min(volume @ side, volume @ ~side)
        assert float(result.conductance) == pytest.approx(expected, rel=1e-12)
    if objective == "cut" and node_weight.all():
        assert float(result.bound) >= compute_fiedler_bound(g, min_weight, node_weight) - 1e-9


@pytest.mark.parametrize("effort", ["fast", "strong"])
def test_grid_cut_is_optimal(device, backend, effort):
    g = permute_graph(generators.grid(40, 20, device=device))
    result = tf.balanced_separator(g, effort=effort)
    assert float(result.value) == compute_cut_weight(g, result.side) == 20
    assert count_smaller_side(result.side) >= 388


@pytest.mark.parametrize("seed", range(4))
def test_edge_case_graphs_are_bisected_exactly(device, backend, seed):
    g = make_edge_case_graph(seed, 301, device)
    result = tf.balanced_separator(g, 0.5)
    assert count_smaller_side(result.side) == 150
    assert float(result.value) == pytest.approx(compute_cut_weight(g, result.side))


def make_barbell_with_leaves(clique, num_leaves, device):
    """Return two cliques joined by a weight of 3, with leaves attached by light edges."""
    graph = nx.disjoint_union(nx.complete_graph(clique), nx.complete_graph(clique))
    graph.add_edges_from((i, clique + i) for i in range(3))
    for i in range(num_leaves):
        graph.add_edge(7 * i % (2 * clique), 2 * clique + i, weight=1e-3 * (i + 1))
    return tf.Graph.from_networkx(graph, device=device)


@pytest.mark.parametrize("walk", WALKS)
@pytest.mark.parametrize("clique", [16, 130])
def test_cut_and_bound_ignore_light_leaves(device, walk, clique):
    g = make_barbell_with_leaves(clique, 6, device)
    fiedler = np.linalg.eigh(build_dense_laplacian(g))[1][:, 1]
    assert np.square(fiedler[2 * clique :]).sum() > 0.9
    result = tf.balanced_separator(g, 0.4, walk=walk)
    assert float(result.value) == 3
    assert (
        3 >= float(result._compute_bound()) > 10 * compute_fiedler_bound(g, int(0.4 * g.num_nodes))
    )


@pytest.mark.parametrize("walk", WALKS)
def test_spectral_cuts_ignore_light_leaves(device, walk):
    problem, scale = make_problem(make_barbell_with_leaves(16, 6, device), 0.39)
    side = find_spectral_cuts(problem, walk, torch.Generator(device).manual_seed(0), num_rounds=12)
    assert float(problem.evaluate_cuts(side).cost.min() * scale) < 3.1


def test_sparse_bound_is_tight_on_hypercube(device):
    g = tf.Graph.from_networkx(
        nx.convert_node_labels_to_integers(nx.hypercube_graph(9)), device=device
    )
    result = tf.balanced_separator(g, 0.5)
    assert "bound" not in repr(result)
    assert float(result.value) == 256
    assert 256 * (1 - 1e-6) <= float(result.bound) <= float(result._compute_bound()) <= 256
    assert float(result.gap) < 1e-6


@pytest.mark.parametrize("shape", [(12, 6), (24, 12)], ids=["dense", "sparse"])
def test_bound_is_valid_for_suboptimal_cut(device, shape):
    g, optimum = generators.grid(*shape, device=device), shape[1]
    problem, scale = make_problem(g, 0.5)
    generator = torch.Generator(device).manual_seed(0)
    bound = compute_lower_bound(problem, 5 * optimum / scale, "heat", generator) * scale
    assert 0.1 * optimum < float(bound) <= optimum


@pytest.mark.parametrize("scale", [2.0**1021, 2.0**-1060])
def test_conductance_at_extreme_scales(device, scale):
    g = generators.grid(6, 2, device=device)
    result = tf.balanced_separator(g, weight=g.weight.double() * scale, objective="conductance")
    assert float(result.value) == float(result.conductance) == 2 / 16


@pytest.mark.parametrize(
    "function", [tf.balanced_separator, tf.max_cut, partial(tf.partition, k=2)]
)
def test_overflowing_cut_raises(device, function):
    g = generators.grid(8, 8, device=device)
    with pytest.raises(tf.InputError, match="too large for float64"):
        function(g, weight=g.weight.double() * 4e307)


def test_bound_is_positive_with_small_components(device):
    g = make_disjoint_union(
        generators.grid(18, 16, device=device), *[generators.path(2, device=device)] * 20
    )
    result = tf.balanced_separator(g)
    assert 1 < float(result.bound) < 16


def test_components_are_packed(device, backend):
    sizes = [61, 47, 43, 37, 31, 29, 23, 19, 17, 13]
    g = make_disjoint_union(*(generators.mesh(n, device=device) for n in sizes))
    result = tf.balanced_separator(g, 0.5)
    assert count_smaller_side(result.side) == 160
    assert float(result.value) == float(result.bound) == float(result.gap) == 0


def test_few_heavy_nodes_are_packed(device, backend):
    g = generators.grid(10, 10, device=device)
    node_weight = np.zeros(100)
    heavy = np.random.default_rng(0).permutation(100)[:9]
    node_weight[heavy] = 971, 853, 701, 593, 499, 383, 307, 211, 105
    node_weight /= 8  # integer weights would count as bisected
    sides = (np.arange(512)[:, None] >> np.arange(9)) & 1
    closest = (sides @ node_weight[node_weight > 0])[
        sides @ node_weight[node_weight > 0] <= node_weight.sum() / 2
    ].max()
    side = (
        tf.balanced_separator(g, closest / node_weight.sum(), node_weight=node_weight)
        .side.cpu()
        .numpy()
    )
    assert min(node_weight @ side, node_weight @ ~side) == closest
    with pytest.raises(tf.InputError, match="no set of nodes sums to"):
        tf.balanced_separator(g, (closest + 1 / 32) / node_weight.sum(), node_weight=node_weight)


@pytest.mark.parametrize("scale", [1e-14, 1e14, 1e-200, 1e200])
def test_scale_invariance(device, scale):
    g = generators.grid(12, 6, device=device)
    g = g.with_weight(g.weight.double())
    reference = tf.balanced_separator(g, node_weight=np.ones(72))
    scaled = tf.balanced_separator(g, weight=g.weight * scale, node_weight=np.full(72, 1 / scale))
    assert float(scaled.value) / scale == pytest.approx(float(reference.value)) == 6
    assert float(scaled.bound) / scale == pytest.approx(float(reference.bound), rel=0.02)


def test_extreme_weight_ratio(device, backend):
    weight = np.full(199, 1e20)
    weight[[97, 99, 101]] = 3, 2, 1
    result = tf.balanced_separator(generators.path(200, device=device), weight=weight)
    assert float(result.value) == 1


def test_batches_match_single_calls(device, backend):
    graphs = [generators.grid(*shape, device=device) for shape in [(2, 1), (16, 6), (4, 3), (8, 4)]]
    batch = tf.Graph.from_graphs(graphs)
    weight = batch.weight.double()[:, None] * torch.tensor([1, 1e9], device=device)
    result = tf.balanced_separator(batch, 0.5, weight=weight)
    assert result.side.shape == (batch.num_nodes, 2)
    assert result.value.tolist() == [[x, x * 1e9] for x in (1, 6, 3, 4)]
    singles = torch.stack([tf.balanced_separator(g, 0.5).bound for g in graphs])
    torch.testing.assert_close(result.bound[:, 1] / 1e9, singles, rtol=0.03, atol=0)


def test_interleaved_batch(device):
    rows = {"edges": torch.tensor([[0, 2, 4, 1], [2, 4, 6, 3]], device=device), "num_nodes": 7}
    batch = torch.tensor([0, 1, 0, 1, 0, 1, 0], device=device)
    weight = torch.tensor([5.0, 2.0, 5.0, 1.0], device=device)
    g = tf.Graph(**rows, weight=weight, labels=range(7), batch=batch, num_graphs=2)
    result = tf.balanced_separator(g, 0.5)
    assert result.value.tolist() == [2, 0]
    assert result.side.tolist() == [True, True, True, True, False, False, False]


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.bfloat16, torch.float32])
def test_dtypes_and_strides(device, dtype):
    g = generators.grid(6, 4, device=device)
    weight = torch.ones(g.num_edges, 2, device=device).to(dtype)[:, 0]
    result = tf.balanced_separator(g, weight=weight, node_weight=weight[:24])
    assert (result.value.dtype, result.side.dtype) == (torch.float64, torch.bool)
    assert float(result.value) == 4
    assert (weight == 1).all()


def test_gradient_and_pickling(device):
    g = generators.mesh(50, device=device)
    weight = g.weight.double().requires_grad_()
    result = tf.balanced_separator(g, weight=weight)
    result.value.backward()
    assert torch.equal(weight.grad > 0, result.side[g.edges[0]] != result.side[g.edges[1]])
    reference = tf.balanced_separator(g)
    assert pickle.loads(pickle.dumps(reference)).bound == reference.bound == result.bound


def test_seeds_and_progress(device, backend):
    g, state, fractions = generators.mesh(300, device=device), torch.get_rng_state(), []
    first = tf.balanced_separator(
        g, seed=3, callback=lambda progress: fractions.append(progress.fraction)
    )
    assert torch.equal(first.side, tf.balanced_separator(g, seed=3).side)
    assert torch.equal(state, torch.get_rng_state())
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


@pytest.mark.parametrize("objective", ["cut", "conductance"])
@pytest.mark.parametrize("n", [2, 5, 101])
def test_graphs_without_edges(device, backend, objective, n):
    g = tf.Graph.from_edges([], [], num_nodes=n, device=device)
    result = tf.balanced_separator(g, 0.5, objective=objective)
    assert count_smaller_side(result.side) == n // 2
    assert float(result.value) == float(result.conductance) == float(result.bound) == 0


def test_zero_balance_finds_single_node(device, backend):
    grid = generators.grid(20, 20, device=device)
    weight = torch.where((grid.edges == 210).any(0), 0.01, 1.0).double()
    assert float(tf.balanced_separator(grid, 0, weight=weight).value) == pytest.approx(0.04)


def test_odd_total_node_weight(device):
    g = generators.path(5, device=device)
    assert tf.balanced_separator(g, 0.5, node_weight=[5, 1, 1, 1, 1]).side.sum() == 1
    assert count_smaller_side(tf.balanced_separator(g, 0.5, node_weight=[0.3] * 5).side) == 2


def test_star_graph(device, backend):
    result = tf.balanced_separator(tf.Graph.from_networkx(nx.star_graph(999), device=device))
    assert float(result.value) == 485


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"balance": 0.6}, "0 to 0.5"),
        ({"balance": math.nan}, "0 to 0.5"),
        ({"objective": "ratio"}, "choose from cut, conductance"),
        ({"effort": "eco"}, "choose from fast, strong"),
        ({"walk": "unknown"}, "choose from heat"),
        ({"seed": 0.5}, "seed"),
        ({"weight": [1, -1, 1]}, "negative"),
        ({"node_weight": [1, 1]}, r"shape \(4,\)"),
        ({"node_weight": [1, -1, 1, 1]}, "at node 1"),
        ({"node_weight": [0, 0, 0, 0]}, "0 on all"),
        ({"node_weight": [1, 7, 1, 1]}, "one node has 70.0000% of it; decrease balance to 0.3"),
    ],
)
def test_bad_input(device, options, message):
    with pytest.raises(tf.InputError, match=message):
        tf.balanced_separator(generators.path(4, device=device), **options)


@pytest.mark.parametrize("n", [0, 1])
def test_too_few_nodes(device, n):
    with pytest.raises(tf.InputError, match="fewer than two nodes"):
        tf.balanced_separator(tf.Graph.from_edges([], [], num_nodes=n, device=device))


@pytest.mark.parametrize(("name", "best"), [("3elt", 87), ("data", 181), ("uk", 18)])
def test_cut_is_near_best_known(data, device, name, best):
    g = tf.read(data / "walshaw" / f"{name}.graph", device=device)
    result = tf.balanced_separator(g, 0.475, effort="strong")
    assert count_smaller_side(result.side) >= int(0.475 * g.num_nodes)
    assert compute_cut_weight(g, result.side) <= 1.06 * best


def test_accelerator_bound_matches_cpu_bound(device):
    g = make_disjoint_union(generators.grid(30, 15), *[generators.path(2)] * 10)
    expected = tf.balanced_separator(g).bound
    with kernels.override_backend(kernels.Backend()):
        actual = tf.balanced_separator(g.to(device)).bound
    assert float(actual) == pytest.approx(float(expected), rel=0.15)


def test_conductance_has_gradient_if_first_read_without_one(device):
    g = generators.grid(6, 2, device=device)
    weight = g.weight.double().requires_grad_()
    result = tf.balanced_separator(g, weight=weight)
    with torch.no_grad():
        assert float(result.conductance) == 2 / 16
    assert torch.autograd.grad(result.conductance, weight)[0].sum() == 2 / 16

import math

import networkx as nx
import numpy as np
import pytest
import torch

import torchflow as tf
from tests.cuts.checks import compute_cut_weight, enumerate_cuts, make_disjoint_union, permute_graph
from tests.graphs import make_edge_case_graph, make_random_tensor
from torchflow.cuts import sphere_step
from torchflow.graph import generators
from torchflow.linalg.eigenvalue_bounds import iterate_eigenvalue_intervals

METHODS = {"low_rank": 1e-3, "multiplicative": 2e-2}


def make_signed_graph(seed, size, device):
    g = make_edge_case_graph(seed, size, device)
    return g.with_weight(
        g.weight * (make_random_tensor(device, g.num_edges, seed=seed) + seed % 3 - 1)
    )


def make_cycle(n, device):
    return tf.Graph.from_networkx(nx.cycle_graph(n), device=device)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(9))
def test_matches_brute_force(device, method, seed):
    g = make_signed_graph(seed, 6 + seed, device)
    result = tf.max_cut(g, method=method)
    best = enumerate_cuts(g)[1].max()
    assert float(result.value) == pytest.approx(compute_cut_weight(g, result.side)) == best
    vectors = result.embedding
    torch.testing.assert_close(
        vectors.norm(dim=1), torch.ones_like(vectors[:, 0]), rtol=1e-6, atol=0
    )
    relaxed = float(g.weight @ (1 - (vectors[g.edges[0]] * vectors[g.edges[1]]).sum(1)) / 2)
    assert float(result.relaxed) == pytest.approx(relaxed, abs=1e-5)
    atol = METHODS[method] * max(relaxed, float(g.weight.abs().sum()) / 100)
    assert max(best, relaxed) - 1e-5 <= float(result.bound) <= relaxed + atol + 1e-5


@pytest.mark.parametrize(("method", "eps"), [*METHODS.items(), ("low_rank", 1e-6)])
def test_bound_matches_odd_cycle_relaxation(device, backend, method, eps):
    result = tf.max_cut(permute_graph(make_cycle(7, device)), method=method, eps=eps)
    optimum = 3.5 * (1 + math.cos(math.pi / 7))
    assert optimum <= float(result.bound) <= optimum * (1 + eps)
    assert float(result.value) == 6
    assert float(result.gap) == pytest.approx(1 - 6 / float(result.bound))


def test_forest_cut_is_optimal(device, backend):
    g = make_disjoint_union(
        generators.path(700, device=device), generators.tree(300, device=device)
    )
    weight = make_random_tensor(device, g.num_edges)
    result = tf.max_cut(g, weight=weight, sweeps=1)
    assert torch.equal(result.side[g.edges[0]] != result.side[g.edges[1]], weight > 0)
    assert float(result.gap) < 1e-12


def test_annealing_improves_rounding(device, backend):
    g = generators.power_law(300, device=device)
    rounded, annealed = tf.max_cut(g, sweeps=0), tf.max_cut(g)
    assert 0.878 * rounded.bound < rounded.value < 0.995 * annealed.value
    spins = 2 * annealed.side.double() - 1
    adjacency = g.adjacency().double().to_dense().fill_diagonal_(0)
    assert (spins * (adjacency @ spins) <= 0).all()


def test_simultaneous_flips_settle_on_a_complete_graph(device, backend):
    g = tf.Graph.from_edges(*torch.combinations(torch.arange(40)).T, device=device)
    assert float(tf.max_cut(g, sweeps=20).value) == 400


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("size", "rank"), [(1, 3), (70, 32), (9, 200)])
def test_triton_sphere_step_matches_definition(device, size, rank, dtype):
    compiled = pytest.importorskip("torchflow.cuts._triton.sphere_step")
    results = []
    for module in (sphere_step, compiled):
        blocks = [make_random_tensor(device, size, rank, seed=seed).to(dtype) for seed in range(3)]
        blocks[2][-1] = blocks[1][-1]  # a row of norm 0
        module.bind_sphere_step(*blocks, blocks[0].new_tensor([0, 1.7])[1])()
        results.append(blocks[:2])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("scale", [1e-14, 1e14, 1e-200])
def test_scale_invariance(device, scale):
    g = make_signed_graph(1, 30, device)
    reference, scaled = tf.max_cut(g), tf.max_cut(g, weight=g.weight * scale)
    assert float(scaled.value) / scale == pytest.approx(float(reference.value))
    assert float(scaled.bound) / scale == pytest.approx(float(reference.bound), rel=1e-3)


def test_batches_match_single_calls(device, backend):
    graphs = [
        make_signed_graph(2, 12, device),
        tf.Graph.from_edges([], [], device=device),
        make_cycle(5, device),
    ]
    batch = tf.Graph.from_graphs(graphs)
    result = tf.max_cut(batch, weight=torch.stack([batch.weight, -1e6 * batch.weight], 1))
    assert result.embedding.shape[::2] == result.side.shape == (17, 2)
    for index, g in enumerate(graphs):
        for column, factor in enumerate([1, -1e6]):
            single = tf.max_cut(g, weight=factor * g.weight)
            assert float(result.value[index, column]) == pytest.approx(float(single.value))
            assert float(result.bound[index, column]) == pytest.approx(
                float(single.bound), rel=2e-3
            )


@pytest.mark.parametrize("n", [0, 1, 3])
def test_graphs_without_edges(device, n):
    result = tf.max_cut(tf.Graph.from_edges([], [], num_nodes=n, device=device))
    assert result.side.shape == (n,)
    assert float(result.value) == float(result.bound) == float(result.gap) == 0


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32])
def test_signed_arc_dtypes(device, dtype):
    arcs = torch.tensor([[0, 1, 1, 2, 2, 0], [1, 0, 2, 1, 0, 2]], device=device)
    weight = torch.tensor([2, 2, 3, 3, -1, -1], device=device).to(dtype)
    before = weight.clone()
    result = tf.max_cut(arcs, weight=weight)
    assert float(result.value) == float(result.bound) == 5
    assert result.embedding.dtype == (dtype if dtype.is_floating_point else torch.float32)
    assert torch.equal(weight, before)


def test_convergence_error_has_valid_bound(device, monkeypatch):
    g = generators.mesh(200, device=device)
    relaxed = tf.max_cut(g, sweeps=0).relaxed
    monkeypatch.setattr("torchflow.cuts.relaxation.MAX_STEPS", 1)
    with pytest.raises(tf.ConvergenceError) as caught:
        tf.max_cut(g, eps=1e-6, sweeps=0)
    assert relaxed <= caught.value.best.bound <= 1.05 * relaxed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 0}, "eps"),
        ({"eps": 1e-4, "method": "multiplicative"}, "between 0.01 and 1"),
        ({"method": "sdp"}, "choose from"),
        ({"sweeps": -1}, "sweeps"),
        ({"weight": [1, -math.inf, 1]}, "infinite"),
        ({"weight": [1, math.nan, 1]}, "NaN"),
    ],
)
def test_bad_input(device, options, message):
    with pytest.raises(tf.InputError, match=message):
        tf.max_cut(make_cycle(3, device), **options)


@pytest.mark.parametrize("seed", range(5))
def test_intervals_contain_unconverged_eigenvalue(device, seed):
    values = torch.tensor(np.r_[np.linspace(-1, 1, 3000), 1.01], device=device)[:, None]
    start = make_random_tensor(device, 3001, 1, seed=seed)
    start[-1] = 1e-6
    intervals = list(iterate_eigenvalue_intervals(values.mul, start, failure=1e-9, max_steps=250))
    assert all(low - 1e-12 <= 1.01 <= high for low, high in intervals)
    assert intervals[5][0] < 1 < intervals[-1][1] < 1.01 + 1e-6


@pytest.mark.parametrize(
    ("name", "best", "optimum"), [("G11", 564, 629.1647), ("G14", 3064, 3191.5668)]
)
def test_gset(data, device, backend, name, best, optimum):
    g = tf.read(data / "gset" / f"{name}.txt", device=device)
    result = tf.max_cut(g, sweeps=400)
    assert compute_cut_weight(g, result.side) >= 0.985 * best
    assert optimum <= float(result.bound) <= 1.001 * optimum

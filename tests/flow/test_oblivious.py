import math

import networkx as nx
import numpy as np
import pytest
import torch

import torchflow as tf
from tests.flow.checks import build_incidence, solve_concurrent_lp
from tests.graphs import make_edge_case_graph, make_random_tensor
from torchflow import kernels
from torchflow.flow import edge_loads, lagged_multigrid, oblivious
from torchflow.graph import generators


def compute_congestion_matrix(routing, g):
    """Return the congestion of edge e under a demand of capacity[f] across f, and the demands."""
    capacity = g.weight.cpu().numpy().astype(float)
    demands = build_incidence(g.edges.cpu().numpy(), g.num_nodes) * capacity
    flow = routing(demands).cpu().numpy()
    np.testing.assert_allclose(
        build_incidence(g.edges.cpu().numpy(), g.num_nodes) @ flow, demands, atol=1e-7
    )
    assert not flow[capacity == 0].any()
    return flow / np.where(capacity > 0, capacity, 1)[:, None], demands


@pytest.mark.parametrize("seed", range(4))
def test_ratio_is_tight_upper_bound(device, seed):
    g = make_edge_case_graph(seed, 20, device)
    routing, edges, capacity = (
        tf.oblivious_routing(g),
        g.edges.cpu().numpy(),
        g.weight.cpu().numpy(),
    )
    matrix, demands = compute_congestion_matrix(routing, g)

    def ratio(mixture):
        optimal_congestion = 1 / solve_concurrent_lp(edges, capacity, None, demands @ mixture)
        return abs(matrix @ mixture).sum(1).max() / optimal_congestion

    worst = np.sign(matrix[abs(matrix).sum(1).argmax()])
    assert routing.exact and ratio(worst[:, None]) == pytest.approx(float(routing.ratio), rel=1e-6)
    assert (
        ratio(np.random.default_rng(seed).normal(size=(len(capacity), 3))) <= routing.ratio + 1e-6
    )


def test_reweighting_reduces_competitive_ratio(device):
    chains = 2 + np.arange(90).reshape(10, 9)
    u, v = np.c_[np.zeros(10), chains].ravel(), np.c_[chains, np.ones(10)].ravel()
    g = tf.Graph.from_edges(np.r_[0, u], np.r_[1, v], device=device)
    assert float(tf.oblivious_routing(g, rounds=0).ratio) == pytest.approx(5.5)
    assert tf.oblivious_routing(g).ratio < 2.8


def test_estimated_ratio_is_close_lower_bound(device, monkeypatch):
    monkeypatch.setattr(oblivious, "MAX_EDGES_EXACT_LOADS", 0)
    monkeypatch.setattr(edge_loads, "MAX_BLOCK_ELEMENTS", 0)
    g = generators.grid(12, 12, weights="integer", device=device)
    estimated, measured = (tf.oblivious_routing(g, exact=exact) for exact in (False, True))
    ratio = abs(compute_congestion_matrix(estimated, g)[0]).sum(1).max()
    assert not estimated.exact and "estimated" in repr(estimated) and measured.exact
    assert 0.9 * ratio <= estimated.ratio <= ratio * (1 + 1e-6)
    assert float(measured.ratio) == pytest.approx(ratio, rel=1e-6)
    assert ratio < 0.7 * tf.oblivious_routing(g, rounds=0).ratio


@pytest.mark.parametrize("max_rate", [lagged_multigrid.MAX_RATE, 0.01])
def test_lagged_multigrid_gives_the_same_routing(device, monkeypatch, max_rate):
    """At the smaller `max_rate` its first solve fails, and the general solver takes over."""
    monkeypatch.setattr(oblivious, "MAX_EDGES_EXACT_LOADS", 0)
    monkeypatch.setattr(lagged_multigrid, "MAX_RATE", max_rate)
    g, backend, results = generators.mesh(60, device=device), kernels.Backend(), []
    solve = lagged_multigrid.LaggedMultigrid.solve_system

    def record_solve(*arguments, **options):
        results.append(solve(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(lagged_multigrid.LaggedMultigrid, "solve_system", record_solve)
    backend.dense_size = 10
    with kernels.override_backend(backend):
        expected = tf.oblivious_routing(g, rounds=3, exact=False)
        backend.fuses_elementwise = True
        actual = tf.oblivious_routing(g, rounds=3, exact=False)
    assert {each is not None for each in results} == {max_rate > 0.5}
    torch.testing.assert_close(actual.conductance, expected.conductance, rtol=0.1, atol=0)
    ratio = abs(compute_congestion_matrix(actual, g)[0]).sum(1).max()
    assert 0.9 * ratio <= actual.ratio <= ratio * (1 + 1e-6)


def test_first_round_is_kept_where_it_is_better(device, monkeypatch):
    """All edges of a hypercube have equal loads, so the noise of a sketch only does harm."""
    monkeypatch.setattr(oblivious, "MAX_EDGES_EXACT_LOADS", 0)
    cube = tf.Graph.from_networkx(nx.hypercube_graph(4), device=device)
    g = tf.Graph.from_graphs([cube, generators.grid(6, 6, weights="integer", device=device)])
    routing, initial = (tf.oblivious_routing(g, rounds=rounds, exact=False) for rounds in (8, 0))
    assert routing.conductance[:32].equal(cube.weight)
    assert float(routing.ratio[0]) == pytest.approx(float(initial.ratio[0]))
    assert routing.ratio[1] < initial.ratio[1]


def test_batch_matches_single_routings(device):
    g = generators.grid(4, 4, weights="integer", device=device)
    batch = tf.Graph.from_graphs(
        [g, generators.path(3, device=device), generators.path(1, device=device)]
    )
    scales = torch.tensor([1e-14, 1e14], dtype=torch.float64, device=device)
    single, routing = (
        tf.oblivious_routing(g),
        tf.oblivious_routing(batch, weight=batch.weight[:, None] * scales),
    )
    expected = [[float(single.ratio)] * 2, [1, 1], [1, 1]]
    np.testing.assert_allclose(routing.ratio.cpu(), expected, rtol=1e-6)
    demand = torch.zeros(20, dtype=torch.float64, device=device)
    demand[0], demand[15] = 1, -1
    torch.testing.assert_close((routing @ demand)[:24], single(demand[:16])[:, None].expand(-1, 2))


def test_linearity_and_gradient(device):
    routing, x = (
        tf.oblivious_routing(generators.grid(3, 3, device=device)),
        make_random_tensor(device, 9, 2),
    )
    demand = x - x.mean(0)
    torch.testing.assert_close(routing(demand.sum(1)), routing(demand).sum(1))
    assert routing(demand.float()).dtype == torch.float32
    assert torch.autograd.gradcheck(lambda x: routing(x - x.mean(0)), x.requires_grad_())


def test_graph_without_edges(device):
    routing = tf.oblivious_routing(generators.path(1, device=device))
    assert routing.ratio == 1 and routing([0.0]).shape == (0,)


def test_bad_input(device):
    g = generators.path(3, device=device)
    with pytest.raises(tf.InputError, match="finite"):
        tf.oblivious_routing(g, weight=[1, math.inf])
    with pytest.raises(tf.InputError, match="symmetrize"):
        tf.oblivious_routing(g.edges)
    with pytest.raises(tf.InputError, match="sums to 1"):
        tf.oblivious_routing(g)([1, 0, 0])

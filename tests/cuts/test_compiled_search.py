"""The compiled search on the CPU: its costs, its flows, and its independence of the threads."""

import numpy as np
import pytest
import torch

import torchflow as tf
from tests.cuts.checks import compute_cut_weight, make_disjoint_union, make_problem
from tests.graphs import make_edge_case_graph
from torchflow import kernels
from torchflow.cuts import compiled_search, multilevel
from torchflow.graph import generators


@pytest.fixture(autouse=True)
def use_compiled_kernels(force_multithreading):
    with kernels.override_backend(kernels.select_backend(torch.device("cpu"), 2**40)):
        yield


def search_cuts(problem, effort="fast", walk="heat"):
    num_searches, config = multilevel.COMPILED_CONFIGS[effort]
    generator = torch.Generator().manual_seed(0)
    return compiled_search.search_cuts(problem, config, num_searches, walk, generator)


@pytest.mark.parametrize("seed", range(12))
def test_costs_and_connectivity_match_reference(seed):
    n = [2, 31, 33, 400][seed % 4]
    g = make_edge_case_graph(seed, n, "cpu") if seed % 3 else generators.mesh(n + 1)
    problem, scale = make_problem(g, 0.3)
    walk = ["heat", "lazy", "pagerank"][seed // 4]
    cuts, is_connected = search_cuts(problem, ["fast", "strong"][seed // 6], walk)
    expected = [compute_cut_weight(g, column) for column in cuts.side.T]
    np.testing.assert_allclose(cuts.cost[0] * scale, expected, rtol=1e-7)
    assert (cuts.side.sum(0) / g.num_nodes - 0.5).abs().max() <= 0.2
    assert is_connected == (g.components().max() == 0)


def test_small_component_is_detected():
    g = make_disjoint_union(generators.mesh(3000), generators.path(1))
    assert not search_cuts(make_problem(g, 0.45)[0])[1]


@pytest.mark.parametrize("seed", range(4))
def test_flow_finds_light_cut_that_moves_miss(seed):
    """Each row of the grid has one light edge, in a column far from the starting cut."""
    g, column = generators.grid(12, 60), torch.arange(720) % 60
    light_column = [24, 25, 34, 35][seed]
    ends = column[g.edges]
    is_light = (ends.amin(0) == light_column) & (ends.amax(0) == light_column + 1)
    problem, scale = make_problem(g.with_weight(torch.where(is_light, 0.5, 1.0)), 0.3)
    costs = []
    for bands in ((), ((8, 0.0),)):
        config = compiled_search.JobConfig(bands=bands, max_moves=10)
        cuts = compiled_search.improve_cuts(
            problem, column[:, None] < 30, config, torch.Generator()
        )
        costs.append(float(cuts.cost * scale))
    assert costs == [12, 6]


def test_result_is_independent_of_scheduling(monkeypatch):
    g = tf.Graph.from_graphs([generators.mesh(n) for n in (900, 40, 300, 3, 500)])
    expected = tf.balanced_separator(g).side
    monkeypatch.setattr(compiled_search, "MIN_INTERRUPTIBLE_ENTRIES", 0)  # on the thread pool
    assert tf.balanced_separator(g).side.equal(expected)
    monkeypatch.setattr("torchflow.jit.thread_pool.get_num_threads", lambda: 1)
    assert tf.balanced_separator(g).side.equal(expected)


@pytest.mark.parametrize("effort", ["fast", "strong"])
def test_large_graph_is_coarsened_before_the_jobs(monkeypatch, effort):
    monkeypatch.setattr(multilevel, "MAX_JOB_ENTRIES", 1000)
    monkeypatch.setattr(multilevel, "LARGE_ENTRY_COUNT", 400)
    assert float(tf.balanced_separator(generators.grid(60, 20), effort=effort).value) == 20

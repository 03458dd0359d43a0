"""Synchronous refinement: its costs against a reference, and its kernels against torch."""

import networkx as nx
import numpy as np
import pytest
import torch

import torchflow as tf
from tests.cuts.checks import compute_cut_weight, make_problem
from tests.graphs import make_edge_case_graph
from torchflow import kernels
from torchflow.cuts import move_step, synchronous_refinement
from torchflow.cuts.csr_batch import NUM_SHARDS
from torchflow.cuts.cut_input import CutInput
from torchflow.graph import generators


@pytest.mark.parametrize(("num_columns", "has_band"), [(1, True), (5, False)])
def test_kernels_match_definition(device, monkeypatch, num_columns, has_band):
    moves = pytest.importorskip("torchflow.cuts._triton.moves")
    monkeypatch.setattr(synchronous_refinement, "MIN_BAND_NODES", 0 if has_band else 10**6)
    monkeypatch.setattr(moves, "NODES_PER_SHARD", 16)
    other = nx.empty_graph(3) if has_band else nx.wheel_graph(70)  # empty rows, or a hub
    graphs = [generators.grid(30, 2, device=device), tf.Graph.from_networkx(other, device=device)]
    g = tf.Graph.from_graphs([each.with_weight(each.weight.double()) for each in graphs])
    generator = torch.Generator(device).manual_seed(0)
    node_weight = torch.randint(4, (g.num_nodes,), generator=generator, device=device).double() + 1
    problem, _ = make_problem(g, 0.45, node_weight, is_ratio_cut=not has_band)
    index = problem.local_index[:, None]
    side = index % 60 < 29 + 4 * torch.arange(num_columns, device=device)
    actual, expected = (
        synchronous_refinement.create_move_state(problem, side, 4, generator.manual_seed(1))
        for _ in range(2)
    )
    assert actual.is_movable.all() != has_band
    steps = moves.bind_move_step(problem, actual), move_step.bind_move_step(problem, expected)
    for _ in range(4):
        kernels.chain_kernels(steps)()
        assert actual.side.equal(expected.side) and actual.best_side.equal(expected.best_side)
        torch.testing.assert_close(actual.best_cost, expected.best_cost)
    assert not actual.side.bool().equal(side)


@pytest.mark.parametrize("seed", range(4))
def test_cost_is_that_of_the_returned_cut(device, monkeypatch, seed):
    monkeypatch.setattr(synchronous_refinement, "MIN_BAND_NODES", 0)
    g = (
        make_edge_case_graph(seed, 120, device)
        if seed % 2
        else generators.grid(40, 3, device=device)
    )
    problem, scale = make_problem(g, 0.5 if seed < 2 else 0.4)
    side = torch.arange(120, device=device)[:, None] < torch.tensor([60, 63, 120], device=device)
    generator = torch.Generator(device).manual_seed(seed)
    cuts = synchronous_refinement.refine_synchronously(problem, side, generator)
    assert (cuts.cost <= problem.evaluate_cuts(side).cost * (1 + 1e-12)).all()
    expected = [compute_cut_weight(g, column) for column in cuts.side.T]
    np.testing.assert_allclose((cuts.cost[0] * scale).cpu(), expected)
    assert (cuts.side.sum(0) - 60).abs().max() <= (0 if seed < 2 else 12)


def test_sharded_reductions(device):
    sizes = [3, 30 * NUM_SHARDS]
    g = tf.Graph.from_graphs([generators.path(n, device=device) for n in sizes])
    with kernels.override_backend(kernels.Backend()):
        graphs = CutInput.from_input(g, None).batch.graphs
    values = -torch.arange(2 * g.num_nodes, device=device).view(-1, 2) - 1
    assert type(graphs) is not kernels.Segments
    assert graphs.sum(values).equal(torch.stack([each.sum(0) for each in values.split(sizes)]))
    assert graphs.max(values).equal(values[[0, 3]])

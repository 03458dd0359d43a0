"""The implementations of the exact method: Dinic, and pseudoflow interpreted or compiled."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchflow as tf
from tests.flow.checks import assert_certified, make_random_problem
from torchflow import kernels
from torchflow.flow import exact_flows
from torchflow.graph import generators
from torchflow.jit.tiered_jit import TieredFunction

COMPILED = kernels.select_backend(torch.device("cpu"), 2**40)


def solve_exactly(*arguments, **options):
    return tf.max_flow(*arguments, method="combinatorial", **options)


def run_all_implementations(monkeypatch, *arguments, **options):
    def try_solve():
        try:
            return solve_exactly(*arguments, **options)
        except tf.InputError:
            return None

    results = [try_solve()]
    with monkeypatch.context() as patch:
        patch.setattr(exact_flows, "MIN_JIT_ELEMENTS", 0)
        patch.setattr(TieredFunction, "select_implementation", lambda self, _: self.run_interpreted)
        results.append(try_solve())
    with kernels.override_backend(
        COMPILED if arguments[0].device.type == "cpu" else kernels.Backend()
    ):
        return [*results, try_solve()]


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("kind", ["unit", "integer", "float", "wide", "huge", "infinite"])
@given(seed=st.integers(0, 10**6), size=st.sampled_from([2, 5, 12, 40, 90]))
def test_implementations_agree(device, monkeypatch, kind, directed, seed, size):
    edges, forward, backward, source, sink = problem = make_random_problem(
        seed, size, kind, directed
    )
    g = tf.Graph.from_edges(*edges, forward, num_nodes=size, device=device)
    first, *others = run_all_implementations(
        monkeypatch, g, source, sink, reverse_capacity=backward if directed else None
    )
    for result in others:
        assert (result is None) == (first is None)
        if first is not None:
            assert_certified(result, *problem, 1e-9)
            assert math.isclose(result.bound, first.bound, rel_tol=1e-11)
        if kind in ("unit", "integer"):
            assert torch.equal(result.source_side, first.source_side)
            assert not result.flow.frac().any() and result.exact == first.exact


def test_series_reduction(device, monkeypatch):
    road, rng = generators.road(200, device=device), np.random.default_rng(0)
    ring = torch.arange(5, device=device)
    g = tf.Graph.from_edges(*torch.cat((road.edges, 200 + torch.stack((ring, ring.roll(1)))), 1))
    forward, backward = rng.integers(1, 9, (2, g.num_edges))
    source, sink = np.arange(205) < 7, (np.arange(205) >= 42) & (np.arange(205) < 49)
    for result in run_all_implementations(
        monkeypatch, g, source, sink, weight=forward, reverse_capacity=backward
    ):
        assert_certified(result, g.edges, forward, backward, source, sink, 0)


def test_parallel_batch_matches_single_problems(backend, device, monkeypatch):
    graphs = [
        generators.grid(side, 9, weights="integer", seed=side, device=device) for side in (3, 9, 1)
    ]
    batch, weight = tf.Graph.from_graphs(graphs), torch.arange(1, 8, device=device)
    weight = (batch.weight[:, None] * weight % 17).long()
    parts = weight.split([g.num_edges for g in graphs])
    expected = [
        [solve_exactly(g, 0, 8, weight=w).exact for w in part.T]
        for g, part in zip(graphs, parts, strict=True)
    ]
    before = weight.clone()
    assert solve_exactly(batch, [0, 27, 108], [8, 35, 116], weight=weight).exact == expected
    assert torch.equal(weight, before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int8])
def test_value_is_invariant_under_permutation(device, monkeypatch, dtype):
    g, generator = (
        generators.grid(6, 6, weights="integer", device=device),
        torch.Generator().manual_seed(0),
    )
    label, order = (torch.randperm(size, generator=generator).to(device) for size in (36, 120))
    u, v = label[torch.cat((g.edges, g.edges.flip(0)), 1)[:, order]]
    other = tf.Graph.from_edges(u, v, g.weight.repeat(2)[order].to(dtype))
    for result in run_all_implementations(monkeypatch, other, label[0], label[35]):
        assert result.exact == 2 * solve_exactly(g, 0, 35).exact


def test_large_integers_are_exact(device, monkeypatch):
    g = tf.Graph.from_edges([0, 1, 0], [1, 2, 2], [2**60 + 1, 2**61, 2**62 + 2], device=device)
    for result in run_all_implementations(monkeypatch, g, 0, 2):
        assert result.exact == 2**62 + 2**60 + 3 and result.flow.dtype == torch.int64


def test_gradient_under_torch_func(device):
    g = generators.path(4, device=device)
    weight = torch.tensor([[3.0, 1], [2, 2], [4, 3]], device=device)
    gradient = torch.func.grad(lambda w: solve_exactly(g, 0, 3, weight=w).value.sum())(weight)
    assert gradient.tolist() == [[0, 1], [1, 0], [0, 0]]


def test_small_graphs_never_compile(device, monkeypatch):
    monkeypatch.setattr(TieredFunction, "_compiled", None)
    monkeypatch.setattr(
        exact_flows,
        "_solvers",
        {kind: TieredFunction(exact_flows.mincut.solve_problems) for kind in exact_flows._solvers},
    )
    for side in (7, 30):
        assert solve_exactly(generators.grid(side, side, device=device), 0, side).exact == 2


def test_value_overflow_raises(device, monkeypatch):
    g = generators.grid(3, 3, device=device)
    assert run_all_implementations(monkeypatch, g, 0, 8, weight=1e308) == [None] * 3

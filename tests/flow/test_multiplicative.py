import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchflow as tf
from tests.flow.checks import assert_certified, compute_max_flow, make_random_problem
from torchflow.flow import max_flow_dispatch
from torchflow.graph import generators

DEFAULT_EPS = {"mwu": 0.01, "paths": 0.1}
pytestmark = pytest.mark.parametrize("method", DEFAULT_EPS)


def make_grid_problem(side, device):
    g = generators.grid(side, side, weights="integer", device=device)
    return g, set(range(side)), set(range(side * side - side, side * side))


@pytest.mark.parametrize("kind", ["unit", "integer", "float", "wide", "huge", "infinite"])
@settings(max_examples=10)
@given(seed=st.integers(0, 10**6), size=st.sampled_from([2, 5, 12, 30]), reduce_width=st.booleans())
def test_random_problems_against_networkx(device, method, kind, seed, size, reduce_width):
    edges, capacity, _, source, sink = problem = make_random_problem(seed, size, kind, False)
    g, expected = (
        tf.Graph.from_edges(*edges, capacity, num_nodes=size, device=device),
        compute_max_flow(*problem),
    )
    if expected == math.inf:
        with pytest.raises(tf.InputError, match="unbounded"):
            tf.max_flow(g, source, sink, method=method)
        return
    result = tf.max_flow(g, source, sink, method=method, reduce_width=reduce_width)
    assert_certified(result, *problem, DEFAULT_EPS[method])
    assert float(result.value) <= expected * (1 + 1e-8) and expected <= float(result.bound) * (
        1 + 1e-12
    )


def test_batch_reaches_gap(device, method):
    g = generators.grid(5, 5, weights="integer", device=device)
    batch = tf.Graph.from_graphs([g, generators.path(3, device=device), g])
    scales = torch.tensor([1e-14, 0, 1e14], dtype=torch.float64, device=device)
    terminals, weight = ([0, 25, 30], [24, 27, 50]), batch.weight[:, None] * scales
    result = tf.max_flow(batch, *terminals, weight=weight, method=method)
    expected = tf.max_flow(batch, *terminals).bound[:, None] * scales
    assert (result.value <= expected * (1 + 1e-9)).all()
    assert (result.value >= expected * (1 - DEFAULT_EPS[method])).all()


def test_callback_reports_weights_width_and_bounds(device, method):
    (g, *terminals), reports = make_grid_problem(6, device), []
    result = tf.max_flow(g, *terminals, method=method, callback=reports.append)
    expected = tf.max_flow(g, *terminals).exact
    assert [each.step for each in reports] == list(range(1, result.rounds + 1))
    for each in reports:
        assert each.lower <= expected * (1 + 1e-9) and expected <= each.upper
        assert each.weights.shape == g.weight.shape and each.width >= 0.99
        assert float(each.weights.sum()) == pytest.approx(1 + DEFAULT_EPS[method])
    side = result.source_side[g.edges]
    assert (
        reports[-1].weights[side[0] != side[1]].sum() > reports[0].weights[side[0] != side[1]].sum()
    )


def test_round_count_is_bounded(device, method):
    g, *terminals = make_grid_problem(30 if method == "mwu" else 10, device)
    result = tf.max_flow(g, *terminals, method=method, eps=0.05)
    assert result.gap <= 0.05 and result.rounds <= {"mwu": 20, "paths": 600}[method]
    if method == "paths":
        assert (
            tf.max_flow(g, *terminals, method=method, eps=0.05, reduce_width=False).rounds
            > result.rounds
        )


def test_input_and_convergence_errors(device, method, monkeypatch):
    g, *terminals = make_grid_problem(6, device)
    with pytest.raises(tf.InputError, match="undirected"):
        tf.max_flow(g, *terminals, method=method, reverse_capacity=0)
    with pytest.raises(tf.InputError, match=r"between 0\.001 and 1"):
        tf.max_flow(g, *terminals, method=method, eps=1e-6)
    monkeypatch.setattr(max_flow_dispatch.ORACLES[method], "max_rounds", 2)
    with pytest.raises(tf.ConvergenceError) as failure:
        tf.max_flow(g, *terminals, method=method)
    assert 0 < failure.value.best.value < tf.max_flow(g, *terminals).exact

"""Push-relabel, its kernels, and the choices of "auto" on an accelerator."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchflow as tf
from tests.flow.checks import assert_certified, compute_max_flow, make_random_problem
from torchflow import kernels
from torchflow.benchmarks.families import create_grid_flow_problem
from torchflow.flow import max_flow_dispatch, push_relabel_steps
from torchflow.flow.certificate import certify_flow
from torchflow.flow.problem import MaxFlowProblem
from torchflow.flow.push_relabel import PushRelabel
from torchflow.flow.push_relabel_steps import ACTIVE_COUNT, FRONTIER_COUNT
from torchflow.flow.residual_network import ResidualNetwork, StepLimitError
from torchflow.graph import generators
from torchflow.graph.batch import GraphBatch

KINDS = ["unit", "integer", "float", "wide", "huge", "infinite"]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(seed=st.integers(0, 10**6), size=st.sampled_from([2, 5, 12, 30]))
def test_random_problems_against_networkx(device, kind, seed, size):
    edges, forward, backward, source, sink = problem = make_random_problem(
        seed, size, kind, directed=seed % 2
    )
    g = tf.Graph.from_edges(*edges, forward, num_nodes=size, device=device)
    arguments, reverse = (g, source, sink), backward if seed % 2 else None
    expected = compute_max_flow(*problem)
    if expected == math.inf:
        with pytest.raises(tf.InputError, match="unbounded"):
            tf.max_flow(*arguments, reverse_capacity=reverse, method="push_relabel")
        return
    result = tf.max_flow(*arguments, reverse_capacity=reverse, method="push_relabel")
    assert_certified(result, *problem, 1e-11)
    assert float(result.bound) == pytest.approx(float(expected), rel=1e-11, abs=0)
    assert result.exact in (None, expected)
    if kind in ("unit", "integer"):
        reference = tf.max_flow(*arguments, reverse_capacity=reverse, method="combinatorial")
        assert result.source_side.equal(reference.source_side)
        assert (result.exact, result.gap) == (expected, 0) and not result.flow.frac().any()


def test_each_problem_of_a_batch_has_its_own_units(device):
    g = generators.grid(5, 5, weights="integer", device=device)
    batch, scale = tf.Graph.from_graphs([g, g]), g.weight.new_tensor([1, 0, 7]).double()
    weight = torch.cat((1e-14 * g.weight[:, None].double(), 1e14 * g.weight[:, None].double()))
    result = tf.max_flow(batch, [0, 25], [24, 49], weight=weight * scale, method="push_relabel")
    expected = tf.max_flow(g, 0, 24).exact * torch.stack((1e-14 * scale, 1e14 * scale))
    torch.testing.assert_close(result.value, expected, rtol=1e-12, atol=0)


def test_large_integers_are_exact(device):
    g = tf.Graph.from_edges([0, 1, 2, 0], [1, 2, 3, 3], [2**62, 2**58 + 1, 2**62, 2**62 + 2])
    assert tf.max_flow(g.to(device), 0, 3, method="push_relabel").exact == 2**62 + 2**58 + 3


@pytest.mark.parametrize("kind", ["integer", "float"])
@settings(max_examples=8)
@given(seed=st.integers(0, 10**6))
def test_any_start_gives_a_maximum_flow(device, kind, seed):
    edges, forward, backward, source, sink = arrays = make_random_problem(seed, 14, kind, True)
    g = tf.Graph.from_edges(*edges, forward, num_nodes=14, device=device)
    problem = MaxFlowProblem.from_input(g, source, sink, None, backward)
    rng = np.random.default_rng(seed)
    flow, side = rng.normal(0, 10, g.num_edges), (source | (rng.random(14) < 0.5)) & ~sink
    start = torch.tensor(flow, device=device)[:, None], torch.tensor(side, device=device)[:, None]
    solution = PushRelabel(problem).compute_flow(start)
    assert_certified(certify_flow(problem, *solution, 0, 1e-11, is_rounded=True), *arrays, 1e-11)


def test_solver_is_reusable_after_a_stall(device):
    g, source, sink = create_grid_flow_problem(6, 6, device=device)
    problem = MaxFlowProblem.from_input(g, source, sink, None, 0)
    solver = PushRelabel(problem)
    with pytest.raises(StepLimitError):
        solver.compute_flow(max_steps=2 * push_relabel_steps.STEPS_PER_CALL)
    result = certify_flow(problem, *solver.compute_flow(), 0, 0)
    assert_certified(result, g.edges, g.weight, 0 * g.weight, source, sink, 0)


def create_network_with_hubs(device):
    """A path, a hub of 600 arcs, one of 40, a loop and an isolated node."""
    path = torch.arange(39)
    u = torch.cat((path, torch.zeros(600).long(), torch.full((40,), 9), torch.tensor([5])))
    v = torch.cat((path + 1, 30 + torch.arange(600) % 150, torch.arange(40), torch.tensor([5])))
    return tf.Graph.from_edges(u, v, num_nodes=181, device=device)


@pytest.mark.parametrize("implementation", ["_numba", "_triton"])
@pytest.mark.parametrize("has_hubs", [False, True])
def test_steps_match_their_definition(device, monkeypatch, implementation, has_hubs):
    module = pytest.importorskip(f"torchflow.flow.{implementation}.push_relabel")
    if implementation == "_numba":
        device = torch.device("cpu")
    elif device.type == "cpu":  # the interpreter is slow
        monkeypatch.setattr(module, "MAX_PROGRAMS", 1)
        monkeypatch.setattr(module, "STEPS_PER_CALL", module.PERIOD)
        monkeypatch.setattr(push_relabel_steps, "STEPS_PER_CALL", module.PERIOD)
    g = create_network_with_hubs(device) if has_hubs else generators.grid(17, 19, device=device)
    with kernels.override_backend(kernels.Backend()):
        expected = ResidualNetwork(GraphBatch(g))._state
    generator = torch.Generator().manual_seed(0)
    for values, low, high in ((expected.residual, 0, 4), (expected.excess, -6, 9)):
        values.copy_(torch.randint(low, high, values.shape, generator=generator) << 40)
    expected.excess[0] = 500 << 40
    actual = push_relabel_steps.State(*(each.clone() for each in expected))
    steps = zip(module.bind_steps(actual), push_relabel_steps.bind_steps(expected), strict=True)
    for step, definition in list(steps) * (1 if device.type == "cpu" else 3):
        step()
        definition()
        assert actual.residual.equal(expected.residual) and actual.excess.equal(expected.excess)
        assert actual.incoming.equal(expected.incoming)
        assert actual.label[0].equal(expected.label[0])
        for name, counter in (("frontier", FRONTIER_COUNT), ("active", ACTIVE_COUNT)):
            queues = (getattr(each, name)[0, : each.counts[counter]] for each in (actual, expected))
            assert torch.equal(*(queue.sort().values for queue in queues))
        assert actual.counts[-2:].equal(expected.counts[-2:])
    assert expected.counts[-1] > 0


@pytest.fixture
def solve_by_auto(device, monkeypatch):
    """Return a function that solves as on an accelerator, and lists the methods that it called."""
    for name in ("MIN_PUSH_RELABEL_ELEMENTS", "MIN_ELECTRICAL_ELEMENTS"):
        monkeypatch.setattr(max_flow_dispatch, name, 0)
    calls = []

    def record_calls(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (calls.append(name), function(*a, **k))[1])

    record_calls(PushRelabel, "compute_flow")
    record_calls(max_flow_dispatch, "solve_interior_point")
    record_calls(max_flow_dispatch, "solve_combinatorial")

    def solve(depth, scale=1):
        g, source, sink = create_grid_flow_problem(depth, 4, device=device)
        g = g.with_weight(g.weight.double() * scale)
        backend = (
            kernels.Backend() if device.type == "cpu" else kernels.select_backend(device, 2**40)
        )
        with kernels.override_backend(backend):
            result = tf.max_flow(g, source, sink)
        assert_certified(result, g.edges, g.weight, g.weight, source, sink)
        if scale == 1:
            assert result.gap == 0 and result.exact == result.bound and not result.flow.frac().any()
        return calls

    return solve


def test_auto_takes_push_relabel_if_shallow(solve_by_auto):
    assert solve_by_auto(10) == ["compute_flow"]


def test_auto_finishes_deep_integer_problems_exactly(solve_by_auto):
    assert solve_by_auto(90) == ["solve_interior_point", "compute_flow"]


def test_auto_keeps_a_certified_float_flow(solve_by_auto):
    assert solve_by_auto(90, 0.1) == ["solve_interior_point"]


@pytest.mark.parametrize("scale", [1, 0.1])
def test_auto_continues_from_a_stalled_electrical_method(solve_by_auto, monkeypatch, scale):
    monkeypatch.setattr("torchflow.flow.interior_point.MAX_ROUNDS", 1)
    assert solve_by_auto(80, scale) == ["solve_interior_point", "compute_flow"]


def test_auto_falls_back_to_the_cpu(solve_by_auto, monkeypatch):
    monkeypatch.setattr(max_flow_dispatch, "MAX_AUTO_STEPS", 0)
    assert solve_by_auto(10) == [
        "compute_flow",
        "solve_interior_point",
        "compute_flow",
        "solve_combinatorial",
    ]

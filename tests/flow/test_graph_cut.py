import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchflow as tf
from tests.flow.checks import make_random_problem
from torchflow import kernels
from torchflow.flow import graph_cut, graph_cut_methods, max_flow_dispatch
from torchflow.jit.tiered_jit import TieredFunction


@pytest.fixture(params=["combinatorial", "push_relabel"], scope="module")
def method(request):
    return request.param


def compute_energies(edges, forward, backward, source, sink, sides):
    """Return the energy of each row of `sides`."""
    tail, head = sides[:, edges[0]], sides[:, edges[1]]
    terms = np.where(sides, sink, source), np.where(tail > head, forward, 0)
    return np.hstack((*terms, np.where(tail < head, backward, 0))).sum(1, dtype=float)


def create_noisy_images(count, side):
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, side)] * 2, indexing="ij")
    noise = torch.randn(count, side, side, generator=torch.Generator().manual_seed(0))
    return torch.where(torch.hypot(x, y) < 0.6, 0.5, -0.5) + 0.5 * noise


@pytest.mark.parametrize("kind", ["integer", "float", "wide", "huge", "infinite"])
@settings(max_examples=15)
@given(seed=st.integers(0, 10**6), size=st.sampled_from([2, 5, 9]))
def test_random_problems_against_enumeration(device, method, kind, seed, size):
    edges, forward, backward, *_ = make_random_problem(seed, size, kind, directed=seed % 2)
    rng = np.random.default_rng(seed)
    source, sink = rng.choice(forward, (2, size))
    sink = np.where(np.isinf(source) & np.isinf(sink), 1, sink)
    source = source if kind in ("wide", "huge") else source - rng.integers(0, 9, size)
    sides = (np.arange(2**size)[:, None] >> np.arange(size)) % 2 == 1
    energies = compute_energies(edges, forward, backward, source, sink, sides)
    g = tf.Graph.from_edges(*edges, forward, num_nodes=size, device=device)
    options = {"reverse_capacity": backward if seed % 2 else None, "method": method}
    if energies.min() == math.inf:
        with pytest.raises(tf.InputError, match="energy is infinite"):
            tf.solve_graph_cut(g, source, sink, **options)
        return
    result = tf.solve_graph_cut(g, source, sink, **options)
    side = result.source_side.cpu().numpy()
    expected = pytest.approx(energies.min(), rel=1e-11, abs=0)
    assert result.value.item() == expected and result.bound.item() == expected
    assert energies[side @ 2 ** np.arange(size)] == expected and result.gap == 0
    if kind == "integer":
        assert (side == sides[energies == energies.min()].all(0)).all()


def test_feature_cases(data, device, method):
    cases = json.loads((data.parent / "feature_cases.json").read_text())
    cases = [case for case in cases if case["call"] == "solve_graph_cut"]
    assert cases
    for case in cases:
        values, expected = case["input"], case["expected"]
        u, v, values["weight"] = zip(*values["edges"], strict=True)
        g = tf.Graph.from_edges(u, v, num_nodes=values["num_nodes"], device=device)
        names = "source_capacity", "sink_capacity", "weight"
        inputs = {n: torch.tensor(values[n], device=device, requires_grad=True) for n in names}
        result = tf.solve_graph_cut(g, **inputs, method=method)
        arrays = np.array([u, v]), *(values[name] for name in ("weight", "weight", *names[:2]))
        attained = compute_energies(*arrays, result.source_side.cpu().numpy()[None])
        assert result.value == result.bound == attained.item() == expected["value"]
        side = result.source_side.tolist()
        assert side == expected.get("source_side", side)
        result.value.backward()
        for gradient in expected.get("gradients", []):
            assert inputs[gradient["wrt"]].grad.tolist() == gradient["value"]


def test_batches_match_single_problems(device, method):
    images = create_noisy_images(3, 7).to(device)
    scale = torch.tensor([1e-14, 1, 1e14], device=device)[:, None]
    g = tf.Graph.from_grid(images, batch_axis=0)
    source = (images.flatten(1) * scale).flatten()
    weight = (g.weight.view(3, -1) * scale).view(-1, 1) * scale.new_tensor([0.1, 1])
    result = tf.solve_graph_cut(g, source, 0, weight=weight, method=method)
    assert result.value.shape == (3, 2) and result.value.dtype == torch.float64
    for index, column in np.ndindex(3, 2):
        single = tf.solve_graph_cut(
            tf.Graph.from_grid(images[index]),
            source.view(3, -1)[index],
            0,
            weight=weight.view(3, -1, 2)[index, :, column],
        )
        assert result.value[index, column].item() == pytest.approx(single.value.item(), abs=0)
        assert g.to_grid(result.source_side)[index, ..., column].flatten().equal(single.source_side)


def test_interleaved_and_empty_graphs(device, method):
    g = tf.Graph.from_edges([1, 0], [3, 2], [5, 1], device=device)
    g = g.with_fields(batch=g.edges.new_tensor([2, 0, 2, 0]), num_graphs=3)
    result = tf.solve_graph_cut(g, [4, 3, 0, 0], [0, 0, 4, 2], method=method)
    assert result.value.tolist() == [2, 0, 1]
    assert result.source_side.tolist() == [True, True, False, True]
    for size in (0, 2):
        g = tf.Graph.from_edges([], [], num_nodes=size, device=device)
        assert tf.solve_graph_cut(g, -1, 2, method=method).value == -size


@pytest.mark.parametrize("hard_capacity", [1e9, 1e30, math.inf])
def test_hard_constraints_cost_no_accuracy(device, method, hard_capacity):
    image = create_noisy_images(1, 10)[0].double().to(device)
    g, source, sink = tf.Graph.from_grid(image), image.flatten().clone(), -image.flatten()
    source[:20], sink[-20:] = 1e3, 1e3
    expected = tf.solve_graph_cut(g, source, sink)
    source[:20], sink[-20:] = hard_capacity, hard_capacity
    result = tf.solve_graph_cut(g, source, sink, method=method)
    assert result.source_side.equal(expected.source_side) and result.gap == 0


def test_gap_is_zero_if_the_energy_cancels(device, method):
    image = create_noisy_images(1, 8)[0].double().to(device)
    g = tf.Graph.from_grid(image)
    result = tf.solve_graph_cut(g, 0.4 + image.flatten(), 0, weight=30 * g.weight, method=method)
    assert result.source_side.all() and result.value == result.bound == result.gap == 0


@pytest.mark.parametrize("work_limit_factor", [0, 8])
def test_cpu_method_matches_max_flow(monkeypatch, work_limit_factor):
    # Interpreted, so that the limit takes effect; 0 hands over to pseudoflow at once.
    monkeypatch.setattr(
        TieredFunction, "select_implementation", lambda self, _: self.run_interpreted
    )
    monkeypatch.setattr(graph_cut_methods.graph_cut, "WORK_LIMIT_FACTOR", work_limit_factor)
    image = (10 * create_noisy_images(1, 24)[0]).round().flatten()
    g, n = tf.Graph.from_grid((24, 24), neighbors=8), 24 * 24
    result = tf.solve_graph_cut(g, image.clamp(min=0), (-image).clamp(min=0), weight=3)
    edges = torch.cat((g.edges, torch.stack((torch.arange(n), n + (image < 0)))), 1)
    weight = torch.cat((3 * g.weight, image.abs()))
    expected = tf.max_flow(tf.Graph.from_edges(*edges, weight), n, n + 1)
    assert result.value == expected.exact and result.source_side.equal(expected.source_side[:n])


def test_compiled_methods_agree(device, force_multithreading):
    images = create_noisy_images(4, 48).double().to(device)
    g = tf.Graph.from_grid(images, batch_axis=0)
    first, second = (
        tf.solve_graph_cut(g, images.flatten(), 0, method=method)
        for method in ("combinatorial", "push_relabel")
    )
    assert first.source_side.equal(second.source_side)
    torch.testing.assert_close(first.value, second.bound, rtol=1e-12, atol=0)


def test_auto_falls_back_to_the_cpu(device, monkeypatch):
    monkeypatch.setattr(max_flow_dispatch, "MIN_PUSH_RELABEL_ELEMENTS", 0)
    monkeypatch.setattr(graph_cut, "MAX_AUTO_STEPS", 0)
    with kernels.override_backend(kernels.Backend()):
        result = tf.solve_graph_cut(tf.Graph.from_edges([0], [1], device=device), [3, -4], 0)
    assert result.value == -3


def test_gradients_match_finite_differences(device, method):
    images = create_noisy_images(2, 3).double().to(device).requires_grad_()

    def compute_energy(images):
        g = tf.Graph.from_grid(images, batch_axis=0, values=lambda a, b: 0.2 * (a - b).cos() ** 2)
        result = tf.solve_graph_cut(g, images.flatten(), images.flatten() ** 2, method=method)
        return result.value[0] + 2 * result.bound[1]

    assert torch.autograd.gradcheck(compute_energy, images, fast_mode=True, check_forward_ad=True)
    expected = torch.autograd.grad(compute_energy(images), images)[0]
    torch.testing.assert_close(torch.func.grad(compute_energy)(images.detach()), expected)


def test_arcs_are_directed(device, method):
    arcs = torch.tensor([[0, 1], [1, 0]], device=device)
    weight = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    result = tf.solve_graph_cut(arcs, [9, 0], [0, 9], weight=weight, method=method)
    result.value.backward()
    assert result.value == 1 and weight.grad.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": [1, -1]}, "weight is negative"),
        ({"weight": [1, math.nan]}, "weight is NaN"),
        ({"reverse_capacity": [1, -1]}, "reverse_capacity is negative"),
        ({"source_capacity": [0, math.nan, 0]}, "source_capacity is NaN or -inf at node 1"),
        ({"sink_capacity": [0, 0, -math.inf]}, "sink_capacity is NaN or -inf at node 2"),
        ({"source_capacity": math.inf, "sink_capacity": [math.inf, 0, 0]}, "both inf at node 0"),
        ({"source_capacity": [1, 2]}, "source_capacity has shape"),
        ({"sink_capacity": np.ones((3, 1, 1))}, "sink_capacity has shape"),
        ({"sink_capacity": np.ones((3, 2)), "weight": np.ones((2, 3))}, "sink_capacity.shape"),
        ({"sink_capacity": "high"}, "sink_capacity must be"),
        ({"method": "electrical"}, "method"),
    ],
)
def test_bad_input(device, options, message):
    g = tf.Graph.from_edges([0, 1], [1, 2], device=device)
    with pytest.raises(tf.InputError, match=message):
        tf.solve_graph_cut(g, **{"source_capacity": 1, "sink_capacity": 0, **options})

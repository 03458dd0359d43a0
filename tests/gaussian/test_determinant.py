import json
import math
from fractions import Fraction

import networkx as nx
import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import torchflow as tf
from tests.graphs import build_dense_laplacian, make_edge_case_graph, make_random_tensor
from torchflow.gaussian import determinant, estimate_log_determinant
from torchflow.graph import generators


def limit_dense_size(monkeypatch, size):
    monkeypatch.setattr(determinant, "DENSE_LIMITS", {})
    monkeypatch.setattr(determinant, "DEVICE_DENSE_LIMITS", (size, 2**12))


@pytest.fixture(params=["cholesky", "elimination", "sparse"])
def exact_method(request, monkeypatch):
    """Run the test with each exact method, whatever its input."""
    if request.param == "elimination":
        monkeypatch.setattr("torchflow.gaussian.dense.MAX_CONDITION", 0)
    elif request.param == "sparse":
        limit_dense_size(monkeypatch, 1)
        monkeypatch.setattr(determinant, "MIN_EPS", 1)
    return request.param


@pytest.fixture
def force_estimate(monkeypatch):
    limit_dense_size(monkeypatch, 8)
    monkeypatch.setattr(determinant, "evaluate_by_factorization", lambda *_, **__: None)


def make_shift(g, seed):
    """Return shifts that are 0 on most nodes, and on some whole components."""
    return (make_random_tensor(g.device, g.num_nodes, seed=seed) - 1).clamp_min(0)


def compute_expected(g, shift):
    """Return the value and the gradients, from dense eigenvalues and the pseudo-inverse."""
    matrix, (u, v) = build_dense_laplacian(g, shift), g.edges.cpu().numpy()
    values, inverse = np.linalg.eigvalsh(matrix), np.linalg.pinv(matrix, 1e-12, hermitian=True)
    label = g.components().cpu().numpy()
    is_grounded = (np.bincount(label, shift.cpu().numpy()) > 0)[label]
    is_smooth = (label[u] == label[v]) | (is_grounded[u] & is_grounded[v])
    resistance = (inverse[u, u] + inverse[v, v] - 2 * inverse[u, v]) * is_smooth
    return np.log(values[values > 1e-10]).sum(), resistance, inverse.diagonal() * is_grounded


def compute_actual(g, shift, **options):
    inputs = [each.double().clone().requires_grad_() for each in (g.weight, shift)]
    result = estimate_log_determinant(g, weight=inputs[0], shift=inputs[1], **options)
    return result, *(each.cpu().numpy() for each in torch.autograd.grad(result.value, inputs))


def assert_exact(g, shift):
    (result, *gradients), (value, *expected) = compute_actual(g, shift), compute_expected(g, shift)
    assert result.value.item() == pytest.approx(value, rel=1e-11, abs=1e-9) and result.error == 0
    for actual_gradient, expected_gradient in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(actual_gradient, expected_gradient, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("seed", range(6))
def test_matches_dense_algebra(device, exact_method, seed):
    g = make_edge_case_graph(seed, 20 + 15 * seed, device)
    assert_exact(g, make_shift(g, seed) * (seed > 0))


@pytest.mark.parametrize("exact_method", ["sparse"], indirect=True)
def test_parallel_factorization_with_wide_panels(device, exact_method, force_multithreading):
    g = generators.grid(9, 9, 9, weights="integer", device=device)
    assert_exact(g, make_shift(g, 0))


@pytest.mark.parametrize("exact_method", ["sparse"], indirect=True)
def test_large_tree_is_exact(device, exact_method):
    g = generators.tree(50_000, device=device)
    g = g.with_weight(make_random_tensor(device, g.num_edges).exp())
    result, gradient, _ = compute_actual(g, g.weight.new_zeros(g.num_nodes))
    assert result.value.item() == pytest.approx(math.log(50_000) + g.weight.log().sum().item())
    np.testing.assert_allclose(gradient, 1 / g.weight.cpu(), rtol=1e-9)


def test_extreme_weight_ratio(device, exact_method):
    """A cycle has one spanning tree for each edge, which rationals count exactly."""
    g = tf.Graph.from_networkx(nx.cycle_graph(12), device=device)
    g = g.with_weight(10 ** (20 * make_random_tensor(device, 12)))
    weights = [Fraction(each) for each in g.weight.tolist()]
    total = sum(1 / each for each in weights)
    result, gradient, _ = compute_actual(g, g.weight.new_zeros(12))
    expected = math.log(12 * total) + g.weight.log().sum().item()
    assert result.value.item() == pytest.approx(expected, rel=1e-13)
    resistances = [float((1 - 1 / each / total) / each) for each in weights]
    np.testing.assert_allclose(gradient, resistances, rtol=1e-12)


@pytest.mark.parametrize("scale", [1e-300, 1e-14, 1e14, 1e300])
def test_scaling_adds_rank_times_log(device, exact_method, scale):
    g = make_edge_case_graph(1, 30, device)
    rank = 30 - len(g.components().unique())
    expected = tf.compute_log_determinant(g) + rank * math.log(scale)
    torch.testing.assert_close(tf.compute_log_determinant(g, weight=scale * g.weight), expected)


def test_underflowing_bridge_raises(device, exact_method):
    g = tf.Graph.from_edges([0, 1], [1, 2], [1e200, 1e-200], device=device)
    with pytest.raises(tf.InputError, match="range of float64"):
        tf.compute_log_determinant(g)


def test_feature_cases(data, device, exact_method):
    cases = json.loads((data.parent / "feature_cases.json").read_text())
    cases = [case for case in cases if case["call"] == "compute_log_determinant"]
    assert cases
    for case in cases:
        inputs = case["input"]
        u, v, weight = zip(*inputs["edges"], strict=True)
        g = tf.Graph.from_edges(u, v, weight, num_nodes=inputs["num_nodes"], device=device)
        actual = tf.compute_log_determinant(g, shift=inputs.get("shift"))
        assert actual.item() == pytest.approx(case["expected"]["result"], rel=1e-13)


def test_gradcheck(device, exact_method):
    g = tf.Graph.from_graphs(
        [generators.grid(2, 3, device=device), generators.path(2, device=device)]
    )
    weight = make_random_tensor(device, g.num_edges, 2).exp().requires_grad_()
    shift = make_random_tensor(device, g.num_nodes).exp().requires_grad_()

    def compute_value(weight, shift=None):
        return tf.compute_log_determinant(g, weight=weight, shift=shift)

    options = {"check_forward_ad": True, "fast_mode": True, "nondet_tol": 1e-12}
    assert gradcheck(compute_value, (weight, shift), **options)
    assert gradcheck(compute_value, (weight,), **options)
    expected = torch.autograd.functional.jacobian(compute_value, weight)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(compute_value)(weight.detach()), expected)
    if exact_method != "sparse":
        assert gradgradcheck(compute_value, (weight, shift), fast_mode=True, nondet_tol=1e-12)
        return
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        with pytest.raises(tf.InputError, match="no second derivatives"):
            transform(transform(compute_value))(weight.detach())


def test_batches_and_columns(device, monkeypatch):
    limit_dense_size(monkeypatch, 30)
    monkeypatch.setattr("torchflow.gaussian.dense.MAX_SAVED_ENTRIES", 0)
    graphs = [generators.path(size, device=device) for size in (30, 1, 29, 30, 2, 40)]
    batch = tf.Graph.from_graphs(graphs)
    shift = make_random_tensor(device, batch.num_nodes, 2).exp().requires_grad_()
    actual = tf.compute_log_determinant(batch, shift=shift, eps=1e-9)
    expected = torch.stack(
        [
            (g.laplacian().to_dense() + part.T.diag_embed()).logdet()
            for g, part in zip(graphs, shift.split([g.num_nodes for g in graphs]), strict=True)
        ]
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), shift) for each in (actual, expected))
    )


def test_edge_index_and_dtype(device):
    arcs, weight = generators.grid(3, 3, device=device).to_edge_index()
    weight = weight.float().requires_grad_()
    value = tf.compute_log_determinant(arcs, weight=weight)
    assert value.dtype == torch.float32 and value.item() == pytest.approx(math.log(9 * 192))
    assert (torch.autograd.grad(value, weight)[0] @ weight).item() == pytest.approx(8)


@pytest.mark.parametrize("num_nodes", [0, 3])
def test_graph_without_edges(device, num_nodes):
    g = tf.Graph.from_edges([], [], num_nodes=num_nodes, device=device)
    assert tf.compute_log_determinant(g) == 0
    assert tf.compute_log_determinant(g, shift=math.e).item() == pytest.approx(num_nodes)


ESTIMATED_GRAPHS = {
    "grid": lambda device: generators.grid(14, 14, weights="integer", device=device),
    "edge cases": lambda device: make_edge_case_graph(0, 200, device),
    "components": lambda device: tf.Graph.from_edges(
        *tf.Graph.from_graphs([generators.knn(size, 6) for size in (150, 100)]).edges.to(device)
    ),
}


@pytest.mark.parametrize("name", ESTIMATED_GRAPHS)
@pytest.mark.parametrize("shift_scale", [0, 1])
def test_estimate_is_within_its_error(device, force_estimate, name, shift_scale):
    g = ESTIMATED_GRAPHS[name](device)
    shift = shift_scale * make_shift(g, 0)
    value, *expected = compute_expected(g, shift)
    result, *gradients = compute_actual(g, shift, eps=1e-2, projections=128)
    assert 0 < abs(result.value.item() - value) <= result.error <= 1e-2 * g.num_nodes
    for actual_gradient, expected_gradient in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(actual_gradient, expected_gradient, rtol=0.5, atol=1e-12)
    assert gradients[0].sum() == pytest.approx(expected[0].sum(), rel=0.02)  # no bias


def test_unreachable_eps_raises(device, force_estimate):
    with pytest.raises(tf.ConvergenceError, match="does not reach eps=1e-05"):
        tf.compute_log_determinant(generators.grid(5, 5, device=device), eps=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shift": -1}, "shift is negative"),
        ({"shift": [1, 2]}, "shift"),
        ({"weight": math.nan}, "NaN"),
        ({"eps": 0}, "eps"),
        ({"projections": 0}, "projections"),
        ({"seed": "x"}, "seed"),
    ],
)
def test_bad_input(device, options, message):
    with pytest.raises(tf.InputError, match=message):
        tf.compute_log_determinant(generators.path(3, device=device), **options)


def test_estimate_stops_at_work_limit(device, force_estimate, monkeypatch):
    monkeypatch.setattr("torchflow.gaussian.quadrature.MAX_WORK", 10_000)
    updates = []
    with pytest.raises(tf.ConvergenceError, match="increase eps"):
        tf.compute_log_determinant(generators.grid(5, 5, device=device), callback=updates.append)
    assert len(updates) == 1

"""Initial guesses, and the buffers and aggregates that later solves reuse."""

import math

import networkx as nx
import numpy as np
import pytest
import torch

import torchflow as tf
from tests.graphs import build_dense_laplacian, make_random_tensor
from torchflow.graph import generators

NUM_NODES = 625


@pytest.fixture
def g(device):
    grid = generators.grid(25, 25, device=device)
    return grid.with_weight(make_random_tensor(device, grid.num_edges).div(2).exp())


def assert_solves(x, g, b, shift=None):
    """Compare with a dense solve, in which the projector onto the null space is added to L."""
    label, b = g.components().cpu().numpy(), b.cpu().numpy()
    is_grounded = np.bincount(label, 0 * label if shift is None else shift.cpu().numpy()) > 0
    projector = (label[:, None] == label) * (~is_grounded / np.bincount(label))[label]
    expected = np.linalg.solve(build_dense_laplacian(g, shift) + projector, b - projector @ b)
    assert np.linalg.norm(x.cpu().numpy() - expected) <= 1e-6 * np.linalg.norm(expected)


def test_close_guess_reduces_iterations(backend, device):
    g = generators.grid(50, 50, device=device)
    solver, b = tf.LaplacianSolver(g), make_random_tensor(device, 2500)
    cold = solver.solve(b)
    warm = solver.solve(b, x0=cold.x + 1e-6 * make_random_tensor(device, 2500, seed=1))
    assert warm.iterations < cold.iterations and warm.residual <= 1e-8
    assert (warm.x - cold.x).norm() <= 1e-6 * cold.x.norm()


@pytest.mark.parametrize("scale", [1, 1e12, 1e300])
def test_inaccurate_guess_keeps_accuracy(backend, g, device, scale):
    b, x0 = (
        make_random_tensor(device, NUM_NODES, 3),
        scale * make_random_tensor(device, NUM_NODES, 3, seed=1),
    )
    b[:, 1], x0[:, 2] = 0, scale  # a zero right-hand side, and a guess in the null space
    original = x0.clone()
    x = tf.solve(g, b, x0=x0)
    assert_solves(x, g, b)
    assert x0.equal(original) and not x[:, 1].any()


def test_guess_with_wrong_offset_across_bridge(backend, g, device):
    """The guess has a negligible residual, but an error as large as the solution."""
    bridge = g.edges.new_tensor([[0], [NUM_NODES]])
    edges = torch.cat((g.edges, g.edges + NUM_NODES, bridge), 1)
    joined = tf.Graph.from_edges(*edges, torch.cat((g.weight, g.weight, g.weight[:1] * 1e-11)))
    b = g.weight.new_zeros(2 * NUM_NODES)
    b[5], b[99] = 1, -1
    expected = tf.solve(joined, b)
    x0 = expected + (torch.arange(2 * NUM_NODES, device=device) < NUM_NODES)
    assert (tf.solve(joined, b, x0=x0) - expected).norm() <= 1e-6 * expected.norm()


@pytest.mark.parametrize(
    "x0", [0.0, [0, 0], [[0], [0], [0]], [0, math.nan, 0], [math.inf] * 3, "x"]
)
def test_invalid_guess_raises(device, x0):
    g = generators.path(3, device=device)
    with pytest.raises(tf.InputError, match="x0"):
        tf.solve(g, [1, 0, -1], x0=x0)
    with pytest.raises(tf.InputError, match="x0"):
        tf.LaplacianSolver(g).solve([1, 0, -1], x0=x0)


def test_guess_for_weight_columns(backend, g, device):
    weight, b = (
        make_random_tensor(device, g.num_edges, 2).exp(),
        make_random_tensor(device, NUM_NODES),
    )
    solver = tf.LaplacianSolver(g, weight=weight)
    cold = solver.solve(b)
    warm = solver.solve(b, x0=cold.x * (1 + 1e-6))
    assert warm.iterations < cold.iterations
    for column in range(2):
        assert_solves(warm.x[:, column], g.with_weight(weight[:, column]), b)
    with pytest.raises(tf.InputError, match="x0 must have the shape"):
        solver.solve(b, x0=b)


def test_guess_does_not_affect_gradients(device):
    g = generators.grid(3, 3, device=device)
    weight, b, x0 = (make_random_tensor(device, size).exp().requires_grad_() for size in (12, 9, 9))
    actual, expected = (
        torch.autograd.grad(x.square().sum(), (weight, b, x0), allow_unused=True)
        for x in (tf.solve(g, b, weight=weight, x0=x0), tf.solve(g, b, weight=weight))
    )
    torch.testing.assert_close(actual, expected)
    jacobian = torch.func.jacfwd(lambda b: tf.solve(g, b, x0=x0.detach()))(b.detach())
    np.testing.assert_allclose(
        jacobian.cpu(), np.linalg.pinv(build_dense_laplacian(g), 1e-10), atol=1e-7
    )


def test_results_do_not_alias_solver_buffers(backend, g, device):
    solver = tf.LaplacianSolver(g)
    blocks = [
        make_random_tensor(device, NUM_NODES, k, seed=seed)
        for seed, k in enumerate((1, 1, 3, 3, 1))
    ]
    for b, solution in [(b, solver.solve(b)) for b in blocks]:
        assert_solves(solution.x, g, b)


def test_solver_is_correct_after_weight_changes(backend, g, device):
    b, perturbation = (
        make_random_tensor(device, NUM_NODES),
        make_random_tensor(device, g.num_edges, seed=1),
    )
    solver = tf.LaplacianSolver(g)
    similar, dissimilar = g.weight * 3 ** perturbation.tanh(), g.weight * 8**perturbation
    # Each of these disconnects the grid, at a different row.
    split = [g.weight * ((g.edges[0] < node) == (g.edges[1] < node)) for node in (100, 400)]
    for weight in similar, 1e9 * g.weight, dissimilar, *split, 2 * split[1], g.weight:
        solver.update(weight)
        assert_solves(solver.solve(b).x, g.with_weight(weight), b)


def test_solve_is_correct_after_shift_changes(backend, g, device):
    b, masks = make_random_tensor(device, NUM_NODES), torch.eye(NUM_NODES, device=device).double()
    for shift in None, masks[0], 3 * masks[0], masks[9], 1e-3 * masks[9], 1 + masks[0], None:
        assert_solves(tf.solve(g, b, shift=shift), g, b, shift)


def test_only_similar_weights_reuse_components(backend, g, device, monkeypatch):
    b, calls, label_components = make_random_tensor(device, NUM_NODES), [], backend.label_components
    tf.solve(g, b)
    monkeypatch.setattr(
        backend, "label_components", lambda matrix: calls.append(1) or label_components(matrix)
    )
    tf.solve(g, b, weight=g.weight * 3 ** make_random_tensor(device, g.num_edges, seed=1).tanh())
    assert not calls
    tf.solve(g, b, weight=g.weight * 8 ** make_random_tensor(device, g.num_edges, seed=1))
    assert calls


def test_deterministic_mode_ignores_earlier_calls(backend, g, device):
    b, weight = (
        make_random_tensor(device, NUM_NODES),
        g.weight * 3 ** make_random_tensor(device, g.num_edges, seed=1).tanh(),
    )
    tf.solve(g, b)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        expected = tf.solve(tf.Graph.from_edges(*g.edges.clone(), weight), b)
        assert tf.solve(g, b, weight=weight).equal(expected)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("small", [1e-6, 1e-11, 1e-20, 1e-170])
def test_guess_leaves_no_error_across_weak_edge(backend, device, small):
    g = tf.Graph.from_edges([0, 1, 2], [1, 2, 3], [1, small, 1], device=device)
    x = tf.solve(g, [1, -1, -1, 1], x0=[6, 5, 0, 1])
    assert x.tolist() == pytest.approx([0.5, -0.5, -0.5, 0.5], abs=1e-7)


def test_solver_follows_edited_networkx_graph():
    graph = nx.path_graph(3)
    solver = tf.LaplacianSolver(graph)
    graph[0][1]["weight"] = 4
    x = solver.solve([1, -1, 0]).x
    assert float(x[0] - x[1]) == pytest.approx(0.25)

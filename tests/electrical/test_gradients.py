"""Derivatives of the electrical functions and the diffusions, in every mode of autograd."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import torchflow as tf
from tests.graphs import build_dense_laplacian, make_edge_case_graph, make_random_tensor
from torchflow.graph import generators

STRICT_TOLERANCE = {"rtol": 1e-13}
CALLS = {
    "solve": lambda g, b: tf.solve(g, b, **STRICT_TOLERANCE),
    "shift": lambda g, b: tf.solve(g, b, shift=b.exp(), **STRICT_TOLERANCE),
    "weight-columns": lambda g, b: tf.solve(
        g, b, weight=g.weight[:, None] * b[:2].exp(), **STRICT_TOLERANCE
    ),
    "harmonic": lambda g, b: tf.harmonic(g, [0, 3], b[:2], **STRICT_TOLERANCE),
    "flow": lambda g, b: tf.electrical_flow(g, b[0] * b.new_tensor([1, 0, 0, -1, 2, -2, 0])).flow,
    "pairs": lambda g, b: b[0] * tf.effective_resistance(g, [(0, 3), (4, 5)]),
    "edges": lambda g, b: b[0] * tf.effective_resistance(g),
    "closeness": lambda g, b: b * tf.current_flow_closeness(g),
    "embedding": lambda g, b: b[0] * tf.resistance_embedding(g, 2, **STRICT_TOLERANCE),
    "heat": lambda g, b: tf.heat_kernel(g, b, b[:2].exp(), **STRICT_TOLERANCE),
    "heat-symmetric": lambda g, b: tf.heat_kernel(
        g, b, 2, normalization="symmetric", **STRICT_TOLERANCE
    ),
    "pagerank": lambda g, b: tf.pagerank(g, b, restart=0.7 + b[0] / 10, **STRICT_TOLERANCE),
    "pagerank-by-solve": lambda g, b: tf.pagerank(
        g, b, restart=b[0].exp() / 1e3, **STRICT_TOLERANCE
    ),
    "lazy_walk": lambda g, b: tf.lazy_walk(g, b, 3),
    "matrix": lambda g, b: tf.diffusion_matrix(g, 2, t=b[0].exp(), **STRICT_TOLERANCE).values(),
}


def create_problem(name, device):
    """Return a call and its inputs, on a graph with a loop, parallel edges and three components."""
    g = tf.Graph.from_edges(
        [0, 1, 2, 2, 4, 1, 3], [1, 2, 0, 3, 5, 1, 2], num_nodes=7, device=device
    )
    inputs = (
        make_random_tensor(device, 7, seed=1).exp().requires_grad_(),
        make_random_tensor(device, 7).requires_grad_(),
    )
    return lambda weight, b: CALLS[name](g.with_weight(weight), b), inputs


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(device, name):
    call, inputs = create_problem(name, device)
    options = {"fast_mode": True, "nondet_tol": 1e-10}
    forward = name != "matrix"  # torch has no forward mode for sparse tensors
    assert gradcheck(call, inputs, check_forward_ad=forward, **options)
    assert gradgradcheck(call, inputs, **options)


@pytest.mark.parametrize("name", ["solve", "harmonic", "edges", "heat", "pagerank", "lazy_walk"])
def test_torch_func_agrees_with_autograd(device, name):
    call, (weight, b) = create_problem(name, device)
    weight, b = weight.detach(), b.detach()

    def loss(weight):
        return call(weight, b).square().sum()

    gradient = torch.autograd.functional.jacobian(loss, weight)
    torch.testing.assert_close(torch.func.grad(loss)(weight), gradient)
    _, hessian_product = torch.autograd.functional.vhp(loss, weight, b)
    torch.testing.assert_close(
        torch.func.jvp(torch.func.grad(loss), (weight,), (b,))[1], hessian_product
    )
    if name in ("solve", "edges", "lazy_walk"):
        for hessian in (torch.func.hessian(loss), torch.func.jacfwd(torch.func.jacfwd(loss))):
            torch.testing.assert_close(hessian(weight) @ b, hessian_product)
    jacobian = torch.autograd.functional.jacobian(lambda b: call(weight, b), b)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(call, 1)(weight, b), jacobian)
    with pytest.raises((tf.InputError, RuntimeError), match="vmap"):
        torch.vmap(loss)(weight.expand(2, -1))


def test_nested_forward_mode_in_node_values(device):
    call, inputs = create_problem("lazy_walk", device)
    weight, b = (tensor.detach() for tensor in inputs)

    def loss(b):
        return call(weight, b).square().sum()

    expected = torch.autograd.functional.hessian(loss, b)
    torch.testing.assert_close(torch.func.jacfwd(torch.func.jacfwd(loss))(b), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda g, x: tf.heat_kernel(g, x, 1e7, weight=g.weight * x.new_tensor([1, 1e-7, 1])),
        lambda g, x: tf.heat_kernel(g, x, g.weight[0] - g.weight[0].detach() + 1e-4),
        lambda g, x: tf.lazy_walk(g, x, 101, weight=g.weight * x.new_tensor([1, 1e-2, 1])),
    ],
    ids=["long-time", "short-time", "many-steps"],
)
def test_derivatives_at_extreme_parameters(device, call):
    g, weight = generators.path(4, device=device), make_random_tensor(device, 3).exp()
    x, direction = make_random_tensor(device, 4), make_random_tensor(device, 3, seed=2)

    def loss(weight):
        return call(g.with_weight(weight), x).square().sum()

    gradient = torch.autograd.functional.jacobian(loss, weight) @ direction
    torch.testing.assert_close(gradient, torch.func.jvp(loss, (weight,), (direction,))[1])


def test_large_input_gradients_match_dense(backend, device):
    g, x = (
        generators.grid(21, 21, weights="integer", device=device),
        make_random_tensor(device, 441, 3),
    )
    weight, t = g.weight.double().requires_grad_(), x.new_tensor(1e-3, requires_grad=True)
    dense = g.with_weight(weight).laplacian().to_dense()
    actual_results = tf.solve(g, x, weight=weight, shift=t), tf.heat_kernel(g, x, t, weight=weight)
    shifted = dense + t * torch.eye(441, device=device)
    dense_results = torch.linalg.solve(shifted, x), torch.matrix_exp(-t * dense) @ x
    for results in zip(actual_results, dense_results, strict=True):
        losses = [each.square().sum() for each in results]
        actual, expected = (torch.autograd.grad(y, (weight, t), retain_graph=True) for y in losses)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-7)


def test_backward_reuses_setup_and_saves_no_iterates(device, monkeypatch):
    g, saved = generators.grid(25, 25, device=device), []
    weight = g.weight.clone().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        x = tf.solve(g, make_random_tensor(device, 625, 2), weight=weight)
    monkeypatch.setattr("torchflow.linalg.system.build_levels", pytest.fail)
    x.square().sum().backward()
    assert sum(each.shape == x.shape for each in saved) == 1 and weight.grad.any()


def test_sketch_gradient_estimates_exact_gradient(device, monkeypatch):
    g = generators.grid(15, 15, device=device)
    weight = make_random_tensor(device, g.num_edges).div(3).exp().requires_grad_()
    (exact,) = torch.autograd.grad(tf.effective_resistance(g, weight=weight).sum(), weight)
    monkeypatch.setattr("torchflow.electrical.component_batches.MAX_DENSE_NODES", 0)
    estimate = tf.effective_resistance(g, weight=weight, projections=96).sum()
    assert 0 < (torch.autograd.grad(estimate, weight)[0] - exact).norm() < 0.1 * exact.norm()


def test_solver_copies_during_training(device):
    g, b = make_edge_case_graph(2, 30, device), make_random_tensor(device, 30)
    weight = torch.nn.Parameter(g.weight + 1)
    solver = tf.LaplacianSolver(g, weight=weight, shift=0.5)
    for _ in range(3):
        dense = build_dense_laplacian(g.with_weight(weight.detach()), b.new_tensor(0.5))
        expected = torch.linalg.solve(torch.tensor(dense, device=device), b)
        solvers = [
            solver,
            solver,
            solver,
            copy.deepcopy(solver),
            pickle.loads(pickle.dumps(solver)),
        ]
        with ThreadPoolExecutor(4) as pool:
            solutions = list(pool.map(lambda each: each.solve(b).x, solvers))
        torch.testing.assert_close(solutions, [expected] * 5)
        weight.data *= torch.autograd.grad(solutions[0].square().sum(), weight)[0].tanh().exp()


def compute_loss(edges, weight, x):
    g = tf.Graph.from_edges(*edges, weight.exp())
    x = tf.pagerank(g, tf.heat_kernel(g, tf.solve(g, 2 * x), 1.0))
    x = tf.harmonic(g, [0, 1], tf.lazy_walk(g, x, 2)[:2])
    return x.square().sum() + tf.effective_resistance(g).sum()


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
def test_under_compile_and_autocast(device):
    g, x = generators.grid(3, 3, device=device), make_random_tensor(device, 9).float()
    weight = make_random_tensor(device, 12).float().requires_grad_()

    def step(function):
        loss = function(g.edges, weight, x)
        return loss, torch.autograd.grad(loss, weight)

    expected = step(compute_loss)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(step(compute_loss), expected)
    torch.testing.assert_close(step(torch.compile(compute_loss, backend="aot_eager")), expected)


def compute_potentials(side):
    g = generators.grid(side, side)
    return tf.heat_kernel(g, tf.solve(g, make_random_tensor("cpu", side**2)), 1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_in_forked_data_loader_workers(force_multithreading):
    expected = [compute_potentials(side) for side in (4, 70)]  # the parent's pool is running
    loader = torch.utils.data.DataLoader(
        [4, 70],
        None,
        collate_fn=compute_potentials,
        num_workers=1,
        timeout=60,
        multiprocessing_context="fork",
    )
    torch.testing.assert_close(list(loader), expected)

"""Derivatives of eigenpairs, on the direct, the per-component and the iterative path."""

import networkx as nx
import pytest
import torch
from torch.autograd import gradcheck

import torchflow as tf
from tests.graphs import make_random_tensor
from torchflow.graph import generators


@pytest.fixture(params=["small", "components", "iterative"])
def eigensolver_path(request, monkeypatch):
    if request.param != "small":
        monkeypatch.setattr("torchflow.diffusion.eigenpairs.get_graph_tensors", lambda *_: None)
    if request.param == "iterative":
        monkeypatch.setattr("torchflow.diffusion.eigensolver.MAX_DENSE_NODES", 0)
        monkeypatch.setattr("torchflow.diffusion.eigensolver.DENSE_NODES_PER_COLUMN", 0)
        monkeypatch.setattr("torchflow.diffusion.eigensolver.MAX_SHARED_SIZE", 0)
    return request.param


def compute_projector_loss(vectors):
    """Return a function of the subspace alone, which has no symmetry."""
    left, right = make_random_tensor(vectors.device, 2, len(vectors), seed=5)
    return (left @ vectors) @ (right @ vectors)


@pytest.mark.parametrize(
    ("normalization", "skip_null_space"),
    [(None, True), ("symmetric", False), ("random_walk", True)],
)
def test_gradcheck(device, eigensolver_path, normalization, skip_null_space):
    # A loop, parallel edges, three components, and a graph with fewer than k pairs
    first = tf.Graph.from_edges([0, 1, 2, 2, 4, 1, 3], [1, 2, 0, 3, 5, 1, 2], num_nodes=7)
    g = tf.Graph.from_graphs([first, generators.path(2), generators.path(9)], device=device)
    weight = make_random_tensor(device, g.num_edges, seed=1).exp().requires_grad_()
    options = {"normalization": normalization, "skip_null_space": skip_null_space, "rtol": 1e-11}

    def compute(weight):
        pairs = tf.lowest_eigenpairs(g, 3 if skip_null_space else 4, weight=weight, **options)
        return pairs.values.nan_to_num(posinf=0.0), pairs.vectors

    assert gradcheck(compute, weight, fast_mode=True, check_forward_ad=True, nondet_tol=1e-8)


def test_gradient_at_repeated_eigenvalue(device, eigensolver_path):
    g = tf.Graph.from_networkx(nx.cycle_graph(8), device=device)
    order = torch.tensor([0, 2, 3, 4, 5, 6, 7, 1], device=device)  # of the edges around the cycle
    weight = torch.ones(8, dtype=torch.float64, device=device, requires_grad=True)
    pairs = tf.lowest_eigenpairs(g, 2, weight=weight, skip_null_space=True)
    assert pairs.values.tolist() == pytest.approx([0.585786437627] * 2)
    (gradient,) = torch.autograd.grad(pairs.values.sum(), weight, retain_graph=True)
    assert gradient.tolist() == pytest.approx([0.146446609407] * 8)
    (gradient,) = torch.autograd.grad(pairs.vectors[0].square().sum(), weight)
    a, b = 0.0587087392638, 0.0145145654396
    assert gradient[order].tolist() == pytest.approx([-a, -b, a, b, b, a, -b, -a], abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradient_of_a_partial_eigenspace(device, eigensolver_path, dtype):
    """The lowest positive eigenvalue of this spider has multiplicity 7, and k is 2."""
    legs = [(0, i) for i in range(1, 9)] + [(i, i + 8) for i in range(1, 9)]
    g = tf.Graph.from_edges(*zip(*legs, strict=True), device=device)
    weight = 1 + torch.finfo(dtype).eps * torch.arange(16, device=device).to(dtype) / 8
    pairs = tf.lowest_eigenpairs(g, 2, weight=weight.requires_grad_(), skip_null_space=True)
    direction = make_random_tensor(device, 17, 2)
    (actual,) = torch.autograd.grad((pairs.vectors * direction).sum(), weight)

    incidence, eye = g.incidence().to_dense(), torch.eye(17, dtype=torch.float64, device=device)
    shifted = incidence.T @ incidence - pairs.values[0].item() * eye
    adjoint = torch.linalg.pinv(shifted, atol=1e-4, hermitian=True) @ direction
    expected = -((incidence @ adjoint) * (incidence @ pairs.vectors.detach().double())).sum(1)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("k", [2, 3])
def test_large_graph_gradient_matches_finite_differences(device, k):
    g = generators.grid(21, 21, device=device)  # its two lowest positive eigenvalues are equal
    weight = g.weight.double().requires_grad_()
    direction = make_random_tensor(device, g.num_edges)
    pairs = tf.lowest_eigenpairs(g, k, weight=weight, skip_null_space=True)
    (gradient,) = torch.autograd.grad(compute_projector_loss(pairs.vectors), weight)
    losses = []
    for step in (1e-4, -1e-4):
        laplacian = g.with_weight(weight.detach() + step * direction).laplacian().to_dense()
        losses.append(compute_projector_loss(torch.linalg.eigh(laplacian)[1][:, 1 : k + 1]))
    assert float(gradient @ direction) == pytest.approx(float(losses[0] - losses[1]) / 2e-4, 1e-4)


def test_arcs_share_the_gradient_and_a_cut_edge_has_none(device, eigensolver_path):
    g = tf.Graph.from_edges([0, 1, 2, 3, 1], [1, 2, 3, 4, 1], [1.0, 2, 0, 3, 1], device=device)
    weight = g.weight.clone().requires_grad_()
    arcs, arc_weight = g.with_weight(weight).to_edge_index()
    data = type("Data", (), {"edge_index": arcs, "edge_weight": arc_weight, "num_nodes": 5})
    gradients = []
    for each in (g.with_weight(weight), data):
        pairs = tf.lowest_eigenpairs(each, 2, normalization="symmetric", skip_null_space=True)
        loss = pairs.values.sum() + compute_projector_loss(pairs.vectors)
        gradients += torch.autograd.grad(loss, weight)
    torch.testing.assert_close(*gradients)
    assert gradients[0][2] == 0 and gradients[0][4] != 0


def test_torch_func_and_second_derivatives(device):
    g, weight = generators.path(5, device=device), make_random_tensor(device, 4).exp()

    def compute(weight):
        pairs = tf.lowest_eigenpairs(g, 2, weight=weight, normalization="random_walk")
        return torch.cat((pairs.values, pairs.vectors.flatten()))

    jacobian = torch.autograd.functional.jacobian(compute, weight)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(compute)(weight), jacobian)
        with pytest.raises(tf.InputError, match="first derivatives only"):
            transform(transform(lambda weight: compute(weight)[1]))(weight)
    with pytest.raises(tf.InputError, match="first derivatives only"):
        torch.autograd.functional.hessian(lambda weight: compute(weight)[1], weight)

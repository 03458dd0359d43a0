import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

import torchflow as tf
from torchflow.graph import generators

METHODS = ["combinatorial", "electrical"]


def solve_dense_transport(g, p, q):
    n = g.num_nodes
    distance = np.where(np.eye(n), 0, np.inf)
    np.minimum.at(distance, tuple(g.edges.numpy()), g.weight.numpy())
    distance = np.minimum(distance, distance.T)
    for node in range(n):
        distance = np.minimum(distance, distance[:, [node]] + distance[[node]])
    marginals = np.r_[np.kron(np.eye(n), np.ones(n)), np.kron(np.ones(n), np.eye(n))]
    return linprog(distance.ravel(), A_eq=marginals, b_eq=np.r_[p, q]).fun


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=6)
@given(seed=st.integers(0, 10**6))
def test_dense_transport_agrees(method, device, seed):
    rng = np.random.default_rng(seed)
    edges = np.c_[[np.arange(7), np.arange(1, 8)], rng.integers(0, 8, (2, 12))]
    g = tf.Graph.from_edges(*edges, rng.random(19) * (rng.random(19) < 0.9))
    p, q = rng.dirichlet(np.ones(8)), rng.dirichlet(np.ones(8), 2).T
    actual = tf.compute_wasserstein_distance(g.to(device), p, q, method=method)
    np.testing.assert_allclose(actual.cpu(), [solve_dense_transport(g, p, x) for x in q.T], 1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_float32_mass_and_components(method, device):
    g = tf.Graph.from_edges([0, 1, 2, 0, 4], [1, 2, 3, 3, 5], device=device)
    length = torch.tensor([1.5, 2, 0.5, 0.75, 1], device=device)
    p = torch.tensor([1 / 3, 1 / 3, 0, 1 / 3, 0, 0], device=device, requires_grad=True)
    q = torch.tensor([[0, 1 / 6, 5 / 6, 0, 0, 0], [0, 0.999, 0, 0, 0, 0.001], p.tolist()]).T
    distance = tf.compute_wasserstein_distance(g, p, q.to(device), weight=length, method=method)
    assert distance.dtype == torch.float32
    assert distance.tolist() == pytest.approx([11 / 12, math.inf, 0], rel=2e-6)
    assert not torch.autograd.grad(distance[1], p)[0].any()


@pytest.mark.parametrize("method", METHODS)
def test_arcs_are_directed(method):
    p = torch.tensor([[1.0, 0], [0, 1]])
    distance = tf.compute_wasserstein_distance([[0], [1]], p, 1 - p, weight=[0.5], method=method)
    assert distance.tolist() == pytest.approx([0.5, math.inf])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_masses_that_differ_by_rounding(method, dtype, device):
    p = torch.rand(9, 8, generator=torch.Generator().manual_seed(0), dtype=dtype).to(device)
    g = generators.grid(3, 3, device=device)
    distance = tf.compute_wasserstein_distance(g, p, p * 0.1 * 10, method=method)
    assert (distance < 100 * torch.finfo(dtype).eps).all()
    p, q = (p.new_tensor(each) for each in ([0.1, 0.2, 0.7], [0, 0.3, 0.7]))
    one_way = torch.tensor([[0, 1], [1, 2]], device=device)
    distances = [
        tf.compute_wasserstein_distance(x, p, q, method=method)
        for x in (one_way, one_way.new_tensor([[0, 2], [1, 1]]))
    ]
    assert [each.item() for each in distances] == pytest.approx([0.1, 0.1], rel=1e-5)


def test_batch_of_graphs(device):
    g = tf.Graph.from_graphs([generators.path(n, device=device) for n in (2, 4)])
    distance = tf.compute_wasserstein_distance(g, [1, 0, 2, 0, 0, 0], [0, 1, 0, 0, 0, 2])
    assert distance.tolist() == [1, 6]


def test_gradients(device):
    g, generator = generators.grid(2, 3, device=device), torch.Generator().manual_seed(0)
    shapes = (6, 2), (6,), (g.num_edges,)
    inputs = [torch.rand(each, generator=generator).double().to(device) for each in shapes]

    def compute_distance(p, q, length):
        return tf.compute_wasserstein_distance(g, p.softmax(0), q.softmax(0), weight=length)

    assert torch.autograd.gradcheck(compute_distance, [each.requires_grad_() for each in inputs])
    expected = torch.autograd.grad(compute_distance(*inputs).sum(), inputs[0])[0]
    actual = torch.func.grad(lambda p: compute_distance(p, *inputs[1:]).sum())(inputs[0])
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("p", "weight", "message"),
    [
        ([2, 0], None, "p adds up to 2 and q to 1"),
        ([2, -1], None, "p is negative in row 1"),
        ([1, 0], [-1], "weight is negative"),
        ([1], None, "p has shape"),
    ],
)
def test_errors(p, weight, message):
    with pytest.raises(tf.InputError, match=message):
        tf.compute_wasserstein_distance(generators.path(2), p, [0, 1], weight=weight)

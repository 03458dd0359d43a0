"""Extreme weights change only the units of a result."""

import math
from functools import partial

import pytest
import torch

import torchflow as tf
from tests.graphs import make_random_tensor
from torchflow.graph import generators

SCALES = [2.0**1023, 2.0**600, 2.0**-600, 2.0**-1063]
WALKS = {
    "pagerank": partial(tf.pagerank, restart=[0.15, 1e-7, 0]),
    "symmetric": partial(tf.pagerank, normalization="symmetric"),
    "heat": partial(tf.heat_kernel, t=[1, 1e7, math.inf], normalization="random_walk"),
    "lazy": partial(tf.lazy_walk, steps=300),
    "matrix": lambda g, x, weight: tf.diffusion_matrix(g, 6, weight=weight).to_dense(),
}


def create_grid(device, *shape):
    """Return a grid whose weights of 1 and 1/2 stay exact at every scale."""
    g = generators.grid(*shape, device=device)
    return g.with_weight(1 - (make_random_tensor(device, g.num_edges) > 0).double() / 2)


@pytest.mark.parametrize("name", WALKS)
def test_normalized_walks_are_scale_invariant(device, name):
    part = create_grid(device, 2, 3)
    g = tf.Graph.from_graphs([part] * len(SCALES))
    walk = partial(WALKS[name], g, make_random_tensor(device, g.num_nodes))
    expected = walk(weight=g.weight)
    weights = [g.weight * scale for scale in SCALES]
    weights += [
        torch.cat([part.weight * scale for scale in SCALES]),
        (g.weight * 2.0**-133).float(),
    ]
    for weight in weights:
        torch.testing.assert_close(walk(weight=weight).double(), expected, rtol=0, atol=1e-6)


def test_unnormalized_walks_scale_with_the_weights(device):
    g, x = create_grid(device, 2, 3), make_random_tensor(device, 6)
    for scale in SCALES[:3]:
        actual = tf.heat_kernel(g, x, 1 / scale, weight=g.weight * scale)
        torch.testing.assert_close(actual, tf.heat_kernel(g, x, 1))
    for scale in SCALES:
        expected = x if scale < 1 else x.mean().expand(6)
        for walk in partial(tf.heat_kernel, t=1), partial(tf.pagerank, normalization=None):
            torch.testing.assert_close(walk(g, x, weight=g.weight * scale), expected)


def test_gradients_scale_inversely(device):
    g, x, gradients = create_grid(device, 2, 3), make_random_tensor(device, 6), []
    for scale in 1, 2.0**600:
        weight = (g.weight * scale).requires_grad_()
        gradients.append(
            torch.autograd.grad(tf.pagerank(g, x, weight=weight)[0], weight)[0] * scale
        )
    torch.testing.assert_close(*gradients)


def test_pagerank_across_subnormal_edge(device):
    g = tf.Graph.from_edges([0, 1], [1, 2], [1e-320, 1.0], device=device)
    assert tf.pagerank(g, [1, 0, 0], restart=0.5).tolist() == pytest.approx([1 / 2, 1 / 3, 1 / 6])
    with pytest.raises(tf.InputError, match="differ by a factor"):
        tf.pagerank(g, [1, 0, 0], weight=[1e-320, 1e308])


@pytest.mark.parametrize("normalization", [None, "random_walk"])
@pytest.mark.parametrize("shape", [(2, 3), (21, 20)], ids=["dense", "iterative"])
def test_eigenpairs_scale_with_the_weights(device, shape, normalization):
    g = create_grid(device, *shape)
    solve = partial(tf.lowest_eigenpairs, g, 2, normalization=normalization)
    expected = solve()
    for scale in SCALES[:3]:
        actual = solve(weight=g.weight * scale)
        torch.testing.assert_close(actual.values / (1 if normalization else scale), expected.values)
        vectors = actual.vectors * (math.sqrt(scale) if normalization else 1)
        torch.testing.assert_close(vectors.abs(), expected.vectors.abs(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_overflowing_eigenvalue_raises(device, dtype):
    weight = torch.full((1,), torch.finfo(dtype).max, dtype=dtype, device=device)
    with pytest.raises(tf.InputError, match="too large"):
        tf.lowest_eigenpairs(generators.path(2, device=device), 2, weight=weight)

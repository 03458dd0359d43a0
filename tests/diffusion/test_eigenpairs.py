import math
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings

import torchflow as tf
from benchmarks.gpu.counting import use_cuda_path
from tests.diffusion.test_walks import (
    create_dense_normalized_laplacian,
    normalizations,
    seeds,
    sizes,
)
from tests.graphs import make_edge_case_graph
from torchflow.graph import generators


def assert_eigenpairs(g, values, vectors, normalization):
    matrix = create_dense_normalized_laplacian(g, normalization and "symmetric")
    values, vectors = values.cpu().numpy(), vectors.cpu().numpy()
    if normalization == "random_walk":
        degree = g.to_scipy().sum(1)
        vectors = vectors * np.sqrt(np.where(degree > 0, degree, 1))[:, None]
    expected = scipy.linalg.eigvalsh(matrix)[: len(values)]
    np.testing.assert_allclose(values, expected, rtol=1e-8, atol=1e-12)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=1e-9)
    np.testing.assert_allclose(matrix @ vectors, vectors * values, atol=1e-5)


@settings(max_examples=15)
@given(seeds, sizes, normalizations)
def test_eigenpairs_per_graph_of_batch(device, seed, size, normalization):
    graphs = [make_edge_case_graph(seed + i, each, device) for i, each in enumerate((size, 2, 20))]
    batch = tf.Graph.from_graphs(graphs)
    result = tf.lowest_eigenpairs(batch, 8, normalization=normalization)
    for i, g in enumerate(graphs):
        k = min(8, g.num_nodes)
        assert_eigenpairs(
            g, result.values[i, :k], result.vectors[batch.batch == i, :k], normalization
        )
        assert result.values[i, k:].isinf().all() and not result.vectors[batch.batch == i, k:].any()


@pytest.mark.parametrize("normalization", [None, "random_walk"])
@pytest.mark.parametrize("family", ["grid", "power_law"])
def test_lobpcg_finds_repeated_eigenvalues(device, family, normalization):
    g = generators.grid(22, 22) if family == "grid" else generators.power_law(450, 2)
    result = tf.lowest_eigenpairs(g.to(device), 5, normalization=normalization)
    assert_eigenpairs(g, result.values, result.vectors, normalization)


@pytest.mark.parametrize("scale", [1e-14, 1e14])
def test_tiny_eigenvalue_relative_accuracy(device, scale):
    g = tf.Graph.from_edges([0, 1, 2], [1, 2, 3], [scale, 1e-13 * scale, scale], device=device)
    assert float(tf.lowest_eigenpairs(g, 2).values[1]) == pytest.approx(1e-13 * scale, 1e-6, 0)
    path = generators.path(1500, device=device)
    value = float(tf.lowest_eigenpairs(path, 2, weight=scale).values[1])
    assert value == pytest.approx(scale * 4 * math.sin(math.pi / 3000) ** 2, 1e-9, 0)


def test_convergence_error_has_best_pairs(device, monkeypatch):
    monkeypatch.setattr("torchflow.diffusion.eigensolver.MAX_ITERATIONS", 1)
    monkeypatch.setattr("torchflow.diffusion.eigensolver.MAX_SHARED_SIZE", 0)
    with pytest.raises(tf.ConvergenceError) as failure:
        tf.lowest_eigenpairs(generators.grid(21, 21, device=device), 2)
    assert failure.value.best.residual[1] > 1e-6


def test_clustered_eigenvalues_converge(device):
    n = 3000  # a wheel, whose eigenvalues 1 + 4 sin²(πj / n) have relative gaps of 4e-6
    rim = torch.arange(n, device=device)
    g = tf.Graph.from_edges(rim.repeat(2), torch.cat((rim.roll(1), torch.full_like(rim, n))))
    values = tf.lowest_eigenpairs(g, 2, weight=g.weight.double()).values
    assert float(values[1]) == pytest.approx(1 + 4 * math.sin(math.pi / n) ** 2, rel=1e-7)


def test_skip_null_space_of_every_component(device):
    weight = [1, 2, 0.5, 0.5, 3]
    g = tf.Graph.from_edges([0, 1, 3, 4, 5], [1, 2, 4, 5, 6], weight, num_nodes=8, device=device)
    pairs = tf.lowest_eigenpairs(g, 9, skip_null_space=True)
    expected = [0.349937686246, 1.26794919243, 1.36374928419]
    assert pairs.values[:3].tolist() == pytest.approx(expected, rel=1e-10)
    assert pairs.values[5:].isinf().all() and not pairs.vectors[:, 5:].any()


@pytest.mark.parametrize("normalization", [None, "random_walk"])
def test_canonical_basis_of_large_graphs(device, monkeypatch, normalization):
    """The grid's k-th eigenvalue is double, and the star's has a multiplicity of 449."""
    star = tf.Graph.from_edges([0] * 450, range(1, 451), device=device)
    solve = partial(tf.lowest_eigenpairs, k=1, normalization=normalization, skip_null_space=True)
    graphs = generators.grid(21, 21, device=device), star
    actual = [solve(g, seed=1).vectors.double() for g in graphs]
    monkeypatch.setattr("torchflow.diffusion.eigensolver.MAX_DENSE_NODES", 500)
    expected = solve(tf.Graph.from_graphs(graphs)).vectors.double()
    torch.testing.assert_close(torch.cat(actual), expected, rtol=0, atol=1e-5)


def test_lobpcg_on_the_cuda_path(device):
    """Two components share the iteration. The Triton kernels run through their definitions."""
    pytest.importorskip("triton")
    import_module("benchmarks.gpu.cases")  # which registers those
    graphs = generators.mesh(410, device=device), generators.grid(21, 22, device=device)
    batch = tf.Graph.from_graphs([g.with_weight(g.weight.double()) for g in graphs])
    with use_cuda_path(device.type):
        result = tf.lowest_eigenpairs(batch, 3, normalization="random_walk")
    for index, g in enumerate(batch.to_graphs()):
        vectors = result.vectors[batch.batch == index]
        assert_eigenpairs(g, result.values[index], vectors, "random_walk")

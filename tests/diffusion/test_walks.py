"""The three diffusions against dense algebra."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchflow as tf
from tests.graphs import (
    build_dense_laplacian,
    make_edge_case_graph,
    make_random_tensor,
    solve_exactly,
)
from torchflow.graph import generators

seeds, sizes = st.integers(0, 10**6), st.sampled_from([3, 12, 60])
normalizations = st.sampled_from([None, "symmetric", "random_walk"])


def create_dense_normalized_laplacian(g, normalization):
    mass = np.asarray(g.to_scipy().sum(1))
    mass[mass == 0] = 1
    scale = {None: 1, "symmetric": np.sqrt(np.outer(mass, mass)), "random_walk": mass}
    return build_dense_laplacian(g) / scale[normalization]


def assert_within(actual, expected, x, normalization, rtol):
    order = 1 if normalization == "random_walk" else 2
    error = np.linalg.norm(actual.cpu().numpy() - expected, order, axis=-2)
    assert (error <= rtol * np.linalg.norm(x.cpu(), order, axis=0)).all()


@given(seeds, sizes, normalizations, st.sampled_from([1e-3, 1e-8]))
def test_heat_kernel_tolerance(device, seed, size, normalization, rtol):
    g, x, times = (
        make_edge_case_graph(seed, size, device),
        make_random_tensor(device, size, 3),
        [30, 0, 0.01, 1],
    )
    matrix = create_dense_normalized_laplacian(g, normalization)
    expected = [scipy.linalg.expm(-t * matrix) @ x.cpu().numpy() for t in times]
    actual = tf.heat_kernel(g, x, times, normalization=normalization, rtol=rtol)
    assert_within(actual, expected, x, normalization, rtol)


@given(seeds, sizes, normalizations, st.sampled_from([1e-3, 1e-8]))
def test_pagerank_tolerance(device, seed, size, normalization, rtol):
    g, x, restarts = (
        make_edge_case_graph(seed, size, device),
        make_random_tensor(device, size, 3),
        [1e-6, 0.15, 1, 0.9],
    )
    matrix = create_dense_normalized_laplacian(g, normalization)
    expected = [np.linalg.solve(r * np.eye(size) + (1 - r) * matrix, r * x.cpu()) for r in restarts]
    actual = tf.pagerank(g, x, restart=restarts, normalization=normalization, rtol=rtol)
    assert_within(actual, expected, x, normalization, rtol)


@given(seeds, sizes, st.sampled_from([0, 1, 2, 7, 5000, 10**6]))
def test_lazy_walk_matches_matrix_power(device, seed, size, steps):
    g, x = make_edge_case_graph(seed, size, device), make_random_tensor(device, size, 2)
    step = np.eye(size) - create_dense_normalized_laplacian(g, "random_walk") / 2
    expected = np.linalg.matrix_power(step, steps) @ x.cpu().numpy()
    assert_within(tf.lazy_walk(g, x, steps), expected, x, "random_walk", 1e-8)


@pytest.mark.parametrize("columns", [1, 19])
def test_backends_and_column_counts(backend, device, columns):
    g, x = make_edge_case_graph(1, 300, device), make_random_tensor(device, 300, columns)
    matrix, dense = create_dense_normalized_laplacian(g, "random_walk"), x.cpu().numpy()
    heat = [scipy.linalg.expm(-t * matrix) @ dense for t in (1, 4)]
    actual = tf.heat_kernel(g, x, [1, 4], normalization="random_walk")
    assert_within(actual, heat, x, "random_walk", 1e-8)
    rank = np.linalg.solve(0.15 * np.eye(300) + 0.85 * matrix, 0.15 * dense)
    assert_within(tf.pagerank(g, x), rank, x, "random_walk", 1e-8)
    walk = np.linalg.matrix_power(np.eye(300) - matrix / 2, 4) @ dense
    assert_within(tf.lazy_walk(g, x, 4), walk, x, "random_walk", 1e-14)


@pytest.mark.parametrize("normalization", [None, "random_walk"])
def test_long_times_across_small_bridge(device, normalization):
    """Two pairs of nodes exchange mass at a rate equal to the weight of their bridge."""
    g = tf.Graph.from_edges([0, 1, 2], [1, 2, 3], [1, 1e-12, 1], device=device)
    times = np.array([1e3, 3e11, 1e12, 1e14, 1e200, math.inf])
    x = tf.heat_kernel(g, [1, 0, 0, 0], times, normalization=normalization)
    np.testing.assert_allclose(x[:, 3].cpu(), -np.expm1(-1e-12 * times) / 4, rtol=0, atol=1e-8)
    np.testing.assert_allclose(x.sum(1).cpu(), 1, rtol=1e-10)


@settings(max_examples=10)
@given(seeds, st.sampled_from([1e4, 1e12, 1e30]), st.sampled_from([1e-9, 0.15]))
def test_pagerank_at_large_weight_ratios(device, seed, spread, restart):
    g = generators.grid(6, 6, weights="contrast", spread=spread, seed=seed, device=device)
    degree, x = g.adjacency().sum(1).to_dense(), make_random_tensor(device, 36, seed=seed).abs()
    rate = restart / (1 - restart)
    expected = degree.cpu().numpy() * solve_exactly(g, rate * degree, rate * x)
    actual = tf.pagerank(g, x, restart=restart)
    assert_within(actual[:, None], expected[:, None], x[:, None], "random_walk", 1e-8)


def test_walks_at_large_degree_ratio(device):
    g = tf.Graph.from_edges([0, 1, 2], [1, 2, 3], [1e-30, 1e-10, 1], device=device)
    x, matrix = (
        torch.eye(4, dtype=torch.float64, device=device),
        create_dense_normalized_laplacian(g, "random_walk"),
    )
    heat = tf.heat_kernel(g, x, 3, normalization="random_walk")
    assert_within(heat, scipy.linalg.expm(-3 * matrix), x, "random_walk", 1e-8)
    walk = np.linalg.matrix_power(np.eye(4) - matrix / 2, 150)
    assert_within(tf.lazy_walk(g, x, 150), walk, x, "random_walk", 1e-8)


def test_mass_conservation_and_non_negativity(device):
    g = generators.path(200, device=device)
    x = (torch.arange(200, device=device) == 0).double()
    for result in (tf.heat_kernel(g, x, 9), tf.pagerank(g, x), tf.lazy_walk(g, x, 300)):
        assert result.min() >= 0 and float(result.sum()) == pytest.approx(1, abs=1e-8)
    degree = g.edges.flatten().bincount()
    torch.testing.assert_close(tf.pagerank(g, x, restart=0), degree.double() / degree.sum())


def test_progress_is_monotonic(device):
    fractions, g = [], generators.grid(5, 5, device=device)
    tf.heat_kernel(
        g,
        make_random_tensor(device, 25),
        [1, 1e9],
        callback=lambda step: fractions.append(step.fraction),
    )
    assert fractions == sorted(fractions) and fractions[-1] == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: tf.heat_kernel(g, [1, 0], -1), "t must be"),
        (lambda g: tf.heat_kernel(g, [1, 0], math.nan), "t must be"),
        (lambda g: tf.heat_kernel(g, [1, 0, 0], 1), "one row per node"),
        (lambda g: tf.heat_kernel(g, [1, math.inf], 1), "infinite"),
        (lambda g: tf.heat_kernel(g, [1, 0], 1, normalization="sym"), "symmetric"),
        (lambda g: tf.pagerank(g, [1, 0], restart=1.5), "restart must be"),
        (lambda g: tf.pagerank(g, [1, 0], rtol=0), "rtol"),
        (lambda g: tf.lazy_walk(g, [1, 0], 1.5), "steps"),
        (lambda g: tf.diffusion_matrix(g, 1, t=1, restart=0.5), "not both"),
        (lambda g: tf.diffusion_matrix(g, 1, t=[1, 2]), "one time"),
        (lambda g: tf.diffusion_matrix(g, 0), "k must be"),
        (lambda g: tf.lowest_eigenpairs(g, 3), "only 2 nodes"),
        (lambda g: tf.lowest_eigenpairs(g, 1, weight=[[1, 2]]), r"shape \(m,\)"),
    ],
)
def test_invalid_input_raises(device, call, message):
    with pytest.raises(tf.InputError, match=message):
        call(generators.path(2, device=device))


@settings(max_examples=10)
@given(seeds, st.sampled_from([{"t": 2.0}, {"restart": 0.3}]), st.sampled_from([1, 4, 50]))
def test_diffusion_matrix_keeps_top_entries(device, seed, walk, k):
    g = tf.Graph.from_graphs([make_edge_case_graph(seed, size, device) for size in (3, 30, 1, 9)])
    matrix, identity = create_dense_normalized_laplacian(g, "random_walk"), np.eye(43)
    rank = 0.3 * np.linalg.inv(0.3 * identity + 0.7 * matrix)
    dense = scipy.linalg.expm(-2 * matrix) if "t" in walk else rank
    result = tf.diffusion_matrix(g, k, **walk)
    rows, columns = result.indices()
    assert g.batch[rows].equal(g.batch[columns]) and columns.bincount().max() <= k
    np.testing.assert_allclose(result.values().cpu(), dense[rows.cpu(), columns.cpu()], atol=1e-8)
    top_values = np.sort(result.to_dense().cpu(), 0)[-k:]
    np.testing.assert_allclose(top_values, np.sort(dense, 0)[-k:], atol=1e-8)

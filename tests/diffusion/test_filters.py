"""Spectral filters and parameters for each column, against dense algebra."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import torchflow as tf
from tests.graphs import make_edge_case_graph, make_random_tensor
from torchflow.graph import generators

NORMALIZATIONS = [None, "symmetric", "random_walk", "row_stochastic"]
FILTERS = [
    lambda value: 1 / (1 + value),
    lambda value: torch.stack((value.square(), (-value).exp()), 1),
    lambda value: (value - 0.7).abs(),
    lambda value: torch.stack((value < 0.83, value > 0.31), 1),
]
CHECK_OPTIONS = {"fast_mode": True, "nondet_tol": 1e-10}


def apply_dense_filter(g, x, function, normalization=None):
    degree = g.adjacency().to_dense().sum(1)
    scale = degree.where(degree > 0, 1).sqrt()[:, None] ** bool(normalization)
    values, vectors = torch.linalg.eigh(g.laplacian().to_dense() / scale / scale.T)
    scale = scale ** {"random_walk": 1, "row_stochastic": -1}.get(normalization, 0)
    responses = function(values.clamp(min=0)).reshape(len(x), -1)
    return scale * (vectors @ (responses * (vectors.T @ (x / scale))))


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.sampled_from(NORMALIZATIONS), st.sampled_from(FILTERS))
def test_filters_match_dense(device, seed, normalization, function):
    g = tf.Graph.from_graphs([make_edge_case_graph(seed, size, device) for size in (3, 20, 1, 9)])
    x = make_random_tensor(device, 33, 2)
    actual = tf.apply_spectral_filter(g, x, function, normalization=normalization, rtol=1e-12)
    torch.testing.assert_close(actual, apply_dense_filter(g, x, function, normalization))


@pytest.mark.parametrize("is_smooth", [True, False])
def test_derivatives_at_repeated_eigenvalues(device, is_smooth):
    nodes = torch.arange(6, device=device)
    g, x = tf.Graph.from_edges(nodes, nodes.roll(1), num_nodes=7), make_random_tensor(device, 7, 2)
    activation = torch.tanh if is_smooth else torch.relu

    def call(weight, x, offset):
        return tf.apply_spectral_filter(
            g,
            x,
            lambda value: activation(value[:, None] - offset).square(),
            weight=weight,
            rtol=1e-13,
        )

    inputs = [each.requires_grad_() for each in (x.new_ones(6), x, x.new_tensor([0.5, 2.2]))]
    assert gradcheck(call, inputs, check_forward_ad=is_smooth, **CHECK_OPTIONS)
    expected = torch.autograd.grad(call(*inputs).square().sum(), inputs)
    actual = torch.func.grad(lambda *each: call(*each).square().sum(), (0, 1, 2))(*inputs)
    torch.testing.assert_close(actual, expected)
    if is_smooth:
        assert gradgradcheck(call, inputs, **CHECK_OPTIONS)
    else:
        with pytest.raises(tf.InputError, match="second derivatives"):
            gradgradcheck(call, inputs, **CHECK_OPTIONS)


def test_gradient_of_narrow_bands_with_zero_gains(device):
    g, x = generators.grid(4, 5, device=device), make_random_tensor(device, 20, 1)
    g, gains = g.with_weight(g.weight.double()), x.new_zeros(9, requires_grad=True)
    centers = torch.linspace(0, 2, 9).to(x)

    def function(value):
        return (-200 * (value[:, None] - centers).square()).exp() @ gains

    results = (
        tf.apply_spectral_filter(g, x, function, normalization="symmetric"),
        apply_dense_filter(g, x, function, "symmetric"),
    )
    torch.testing.assert_close(*(torch.autograd.grad(each, gains, x) for each in results))


@pytest.mark.parametrize("activation", [torch.nn.SiLU, torch.nn.ReLU])
def test_float32_network_trains(device, activation):
    torch.manual_seed(0)
    layers = torch.nn.Linear(1, 8), activation(), torch.nn.Linear(8, 3)
    network, g = torch.nn.Sequential(*layers).to(device), generators.grid(3, 4, device=device)
    g, x = g.with_weight(g.weight.float()), make_random_tensor(device, 12, 3).float()
    results = [
        apply(g, x, lambda value: network(value[:, None].float()))
        for apply in (tf.apply_spectral_filter, apply_dense_filter)
    ]
    gradients = [torch.autograd.grad(each, list(network.parameters()), x) for each in results]
    torch.testing.assert_close(*zip(results, gradients, strict=True), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("weight_columns", [False, True])
@pytest.mark.parametrize("normalization", [None, "row_stochastic"])
def test_parameters_for_each_column(device, weight_columns, normalization):
    g, x = make_edge_case_graph(1, 12, device), make_random_tensor(device, 12, 3)
    weight = g.weight[:, None] * make_random_tensor(device, g.num_edges, 3).exp() ** weight_columns
    options = {"weight": weight if weight_columns else None, "normalization": normalization}
    times, restarts = [[1e9, 0.5, math.inf], [0, 3, 1]], [[0.2, 1e-7, 1], [0, 0.5, 0.9]]
    heat, rank = (
        tf.heat_kernel(g, x, times, **options),
        tf.pagerank(g, x, restart=restarts, **options),
    )
    decays = x.new_tensor(times[1])
    filtered = tf.apply_spectral_filter(g, x, lambda v: (-v[:, None] * decays).exp(), **options)
    torch.testing.assert_close(filtered, heat[1])
    for j in range(3):
        options["weight"], column = weight[:, j], x[:, j]
        expected = tf.heat_kernel(g, column, [row[j] for row in times], **options)
        torch.testing.assert_close(heat[..., j], expected)
        expected = tf.pagerank(g, column, restart=[row[j] for row in restarts], **options)
        torch.testing.assert_close(rank[..., j], expected)


def test_gradients_of_times_for_each_column(device):
    g, x = make_edge_case_graph(1, 8, device), make_random_tensor(device, 8, 2)
    times = x.new_tensor([[0.1, 2.0]], requires_grad=True)
    assert gradcheck(lambda t: tf.heat_kernel(g, x, t, rtol=1e-13), times, **CHECK_OPTIONS)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (2.0, "callable"),
        (torch.sum, "one row for each"),
        (torch.reciprocal, "not finite"),
        (lambda value: value[:, None].expand(-1, 3), "columns differ"),
    ],
)
def test_invalid_function_raises(device, function, message):
    with pytest.raises(tf.InputError, match=message):
        tf.apply_spectral_filter(generators.path(2, device=device), [[1, 0], [0, 1]], function)


def test_jump_on_a_large_graph_raises(device):
    g = generators.path(5000, device=device)
    with pytest.raises(tf.ConvergenceError, match="smooth function"):
        tf.apply_spectral_filter(g, make_random_tensor(device, 5000), lambda value: value < 1)

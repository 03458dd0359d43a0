"""Return probabilities by each method, against dense powers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import torchflow as tf
from tests.diffusion.directed_graphs import create_dense_walk, make_arcs
from tests.graphs import make_edge_case_graph, make_random_tensor
from torchflow import kernels
from torchflow.diffusion.directed import Arcs
from torchflow.graph import generators


@pytest.fixture(params=["dense", "whole graphs", "balls", "compiled"])
def method(request, device, monkeypatch, force_multithreading):
    if request.param != "dense":
        monkeypatch.setattr("torchflow.diffusion.return_probabilities.MAX_DENSE_WORK", -1)
    limits = {"MAX_BLOCK_ELEMENTS": 200, "MAX_MASK_ELEMENTS": 1500, "GROUP_SIZE": 5}
    limits["MAX_WHOLE_GRAPH_NODES"] = 0 if request.param == "balls" else 100
    for name, value in limits.items():
        monkeypatch.setattr(f"torchflow.diffusion.neighborhoods.{name}", value)
    is_compiled = request.param == "compiled"
    with kernels.override_backend(
        kernels.select_backend(device, 2**40) if is_compiled else kernels.Backend()
    ):
        yield


def compute_dense_diagonals(matrix, num_steps):
    return torch.stack([matrix.matrix_power(j + 1).diagonal() for j in range(num_steps)], 1)


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.sampled_from([1, 9, 50]), st.sampled_from([1, 2, 5, 8]))
def test_arcs_match_dense_powers(method, device, seed, size, num_steps):
    arcs, weight = make_arcs(seed, size, device)
    weight.requires_grad_()
    actual = tf.compute_return_probabilities(arcs, num_steps, weight=weight)
    expected = compute_dense_diagonals(create_dense_walk(arcs, weight, size)[0], num_steps)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0)
    direction = make_random_tensor(device, size, num_steps)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, weight, direction) for each in (actual, expected))
    )


def test_batches_weight_columns_and_scales(method, device):
    parts = [make_edge_case_graph(1, size, device) for size in (3, 40, 1)]
    g = tf.Graph.from_graphs([*parts, generators.path(30, device=device)])
    matrix, is_isolated = create_dense_walk(*g.to_edge_index(), g.num_nodes)
    expected = compute_dense_diagonals(matrix + is_isolated.diag(), 7)
    torch.testing.assert_close(tf.compute_return_probabilities(g, 7), expected)
    scales = g.weight.new_tensor([1e-14, 1.7e308]) / g.weight.max().clamp(min=1)
    columns = tf.compute_return_probabilities(g, 7, weight=g.weight[:, None] * scales)
    torch.testing.assert_close(columns, expected[..., None].expand(-1, -1, 2))
    empty = tf.Graph.from_edges(*g.edges[:, :0], num_nodes=0)
    assert tf.compute_return_probabilities(empty, 3).shape == (0, 3)


def test_derivatives_in_every_mode(method, device):
    arcs, weight = make_arcs(2, 6, device)
    inputs, options = weight.sqrt().requires_grad_(), {"fast_mode": True, "nondet_tol": 1e-10}

    def call(weight):
        return tf.compute_return_probabilities(arcs, 4, weight=weight)

    assert gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True, **options)
    assert gradgradcheck(call, inputs, **options)
    expected = torch.autograd.functional.jacobian(call, weight)
    torch.testing.assert_close(torch.func.jacrev(call)(weight), expected)


def test_one_unweighted_pyg_graph(device):
    arcs = make_arcs(3, 9, device)[0]
    matrix = create_dense_walk(arcs, torch.ones_like(arcs[0]).float(), 10)[0]
    actual = tf.compute_return_probabilities(Arcs(arcs, None, 10), 5)
    torch.testing.assert_close(actual, compute_dense_diagonals(matrix, 5))
    for invalid in (Arcs(arcs, None, 8), Arcs(arcs - 9, None, 10)):
        with pytest.raises(tf.InputError, match="indices from 0"):
            tf.compute_return_probabilities(invalid, 5)


def test_small_weights_and_parallel_edges(device):
    weight = [0.125, 0.25, 0.0625, 0.25, 0.03125]
    g = tf.Graph.from_edges([0, 1, 0, 0, 2], [1, 2, 2, 1, 3], weight, device=device)
    expected = [0.0, 0.54025974026, 0.124675324675, 0.451408331928]
    assert tf.compute_return_probabilities(g, 4)[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("num_steps", [0, 2.0, 10**7])
def test_invalid_step_count_raises(device, num_steps):
    with pytest.raises(tf.InputError, match="num_steps"):
        tf.compute_return_probabilities(generators.path(2, device=device), num_steps)

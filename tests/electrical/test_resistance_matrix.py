"""Padded resistance matrices, and the direct path of edge resistances for small graphs."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import torchflow as tf
from tests.electrical.test_resistance import compute_all_resistances
from tests.graphs import make_edge_case_graph, make_random_tensor
from torchflow.graph import generators

FORCED_LIMITS = {
    "small": [],
    "components": ["linalg.small_graphs.MAX_WIDTH"],
    "elimination": ["linalg.small_graphs.MAX_WIDTH", "linalg.dense_batches.MAX_CONDITION"],
    "solves": ["linalg.small_graphs.MAX_WIDTH", "electrical.component_batches.MAX_DENSE_NODES"],
}


@pytest.fixture(params=FORCED_LIMITS)
def method(request, monkeypatch):
    for name in FORCED_LIMITS[request.param]:
        monkeypatch.setattr(f"torchflow.{name}", 0)


@settings(max_examples=4)
@given(seed=st.integers(0, 1000))
def test_matrices_match_pseudoinverse(device, method, seed):
    graphs = [make_edge_case_graph(seed, size, device) for size in (7, 1, 14)]
    matrices = tf.compute_resistance_matrix(tf.Graph.from_graphs(graphs), fill_value=math.nan)
    expected = np.full((3, 14, 14), math.nan)
    for matrix, g in zip(expected, graphs, strict=True):
        matrix[: g.num_nodes, : g.num_nodes] = compute_all_resistances(g)
    np.testing.assert_allclose(matrices.cpu(), expected, rtol=1e-8, atol=1e-11)


def test_matrix_derivatives(device, method):
    first = tf.Graph.from_edges([0, 1, 2, 2, 4, 1, 3], [1, 2, 0, 3, 5, 1, 2], num_nodes=7)
    g = tf.Graph.from_graphs([first, generators.path(3)], device=device)
    weight = make_random_tensor(device, g.num_edges).exp().requires_grad_()

    def compute(weight):
        return tf.compute_resistance_matrix(g, weight=weight).nan_to_num(posinf=0.0)

    assert gradcheck(compute, weight, fast_mode=True, check_forward_ad=True, nondet_tol=1e-10)
    assert gradgradcheck(compute, weight, fast_mode=True, nondet_tol=1e-10)


@pytest.mark.parametrize("scale", [1e-200, 1e-14, 1e14])
def test_matrix_with_weight_columns_and_a_weak_bridge(device, scale):
    weight = scale * torch.tensor([[1, 1], [1e-15, 2], [4, 4]], dtype=torch.float64, device=device)
    g = generators.path(4, device=device)
    matrices = tf.compute_resistance_matrix(g, weight=weight)
    assert matrices.shape == (1, 4, 4, 2)
    torch.testing.assert_close(matrices[0].diagonal(1).T, 1 / weight, rtol=1e-9, atol=0)
    single = tf.compute_resistance_matrix(g, weight=weight[:, 0])
    torch.testing.assert_close(single, matrices[..., 0], rtol=1e-9, atol=0)


def test_matrix_limits():
    with pytest.raises(tf.InputError, match="40000 x 40000"):
        tf.compute_resistance_matrix(tf.Graph.from_edges([0], [1], num_nodes=40_000))
    with pytest.raises(tf.InputError, match="fill_value"):
        tf.compute_resistance_matrix(generators.path(2), fill_value="0")


@pytest.mark.parametrize(
    "function",
    [tf.effective_resistance, tf.compute_resistance_matrix, lambda g: tf.lowest_eigenpairs(g, 1)],
)
@pytest.mark.parametrize(
    ("arcs", "weight", "message"),
    [
        ([[0, 1, 1], [1, 0, 2]], [1, 1, 1], "has no opposite"),
        ([[0, 1, 1, 2], [1, 0, 2, 1]], [1, 1.001, 1, 1], "disagree"),
        ([[0, 1, 1, 2], [1, 0, 2, 1]], [1, 1, -1, -1], "negative"),
        ([[0, 1, 1, 2], [1, 0, 2, 1]], [1, 1, math.nan, math.nan], "NaN"),
        ([[0, 1, 1, 3], [1, 0, 3, 1]], [1, 1, 1, 1], "num_nodes"),
        ([[0, 1, 1, -1], [1, 0, -1, 1]], [1, 1, 1, 1], "negative node"),
    ],
)
def test_invalid_arcs_raise_on_the_direct_path(device, function, arcs, weight, message):
    arcs, weight = torch.tensor(arcs, device=device), torch.tensor(weight, device=device)
    with pytest.raises(tf.InputError, match=message):
        function(SimpleNamespace(edge_index=arcs, edge_weight=weight, num_nodes=3))

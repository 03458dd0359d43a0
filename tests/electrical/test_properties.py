"""Invariances of all electrical and diffusion functions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchflow as tf
from tests.graphs import make_edge_case_graph, make_random_tensor


class Function(NamedTuple):
    call: Callable  # of a graph, (n,) or (n, k) node data, and options
    rows: str  # "node", "edge", "split" (among parallel edges), "flow" (signed split) or "graph"
    power: int | None  # of the weights' scale in the result


def center_components(g, x):
    label = g.components()
    mean = torch.zeros_like(x, dtype=torch.float64).index_add(0, label, x.double())[label]
    return x - (mean.movedim(0, -1) / label.bincount()[label]).movedim(-1, 0).to(x.dtype)


def call_harmonic(g, x, **options):
    fixed = (x if x.ndim == 1 else x[:, 0]) > 0.5
    return tf.harmonic(g, fixed, x[fixed], **options)


def wrap_demand_function(function):
    return lambda g, x, **options: function(g, center_components(g, x.double()), **options)


def wrap_graph_function(function):
    return lambda g, _, **options: function(g, **options)


FUNCTIONS = {
    "solve": Function(tf.solve, "node", -1),
    "LaplacianSolver": Function(
        lambda g, x, **o: tf.LaplacianSolver(g, **o).solve(x).x, "node", -1
    ),
    "harmonic": Function(call_harmonic, "node", 0),
    "flow": Function(
        wrap_demand_function(lambda *a, **o: tf.electrical_flow(*a, **o).flow), "flow", 0
    ),
    "energy": Function(
        wrap_demand_function(lambda *a, **o: tf.electrical_flow(*a, **o).energy), "graph", -1
    ),
    "current_map": Function(wrap_demand_function(tf.current_map), "node", 0),
    "resistance": Function(wrap_graph_function(tf.effective_resistance), "edge", -1),
    "total": Function(wrap_graph_function(tf.total_resistance), "graph", -1),
    "closeness": Function(wrap_graph_function(tf.current_flow_closeness), "node", 1),
    "betweenness": Function(wrap_graph_function(tf.current_flow_betweenness), "node", 0),
    "edge_betweenness": Function(wrap_graph_function(tf.edge_current_flow_betweenness), "split", 0),
    "heat": Function(lambda g, x, **o: tf.heat_kernel(g, x, 0.7, **o), "node", None),
    "symmetric": Function(
        lambda g, x, **o: tf.heat_kernel(g, x, 3, normalization="symmetric", **o), "node", 0
    ),
    "pagerank": Function(tf.pagerank, "node", 0),
    "lazy_walk": Function(lambda g, x, **o: tf.lazy_walk(g, x, 5, **o), "node", 0),
}
parametrize_functions = pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)
seeds = st.integers(0, 10**6)


def assert_close(actual, expected):
    scale = float(expected.nan_to_num(posinf=0).abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7 * scale + 1e-14)


@parametrize_functions
@settings(max_examples=4)
@given(seeds, st.sampled_from([1e-14, 1e14]))
def test_invariance_to_permutation_splitting_and_scale(device, f, seed, scale):
    g, x, rng = (
        make_edge_case_graph(seed, 14, device),
        make_random_tensor(device, 14),
        np.random.default_rng(seed),
    )
    permutation = torch.tensor(rng.permutation(14), device=device)
    origin = torch.tensor(rng.permutation(2 * g.num_edges) // 2, device=device)
    flipped = make_random_tensor(device, len(origin), seed=seed) > 0
    edges = permutation[g.edges[:, origin]]
    scale = 1 if f.power is None else scale
    weight = scale * g.weight[origin] / 2
    other = tf.Graph.from_edges(*edges.where(~flipped, edges.flip(0)), weight, num_nodes=14)
    actual, expected = (
        f.call(other, x[permutation.argsort()]) / scale ** (f.power or 0),
        f.call(g, x),
    )
    if f.rows == "node":
        actual = actual[permutation]
    elif f.rows != "graph":
        factor = {"edge": 1, "split": 0.5, "flow": 0.5 - flipped.double()}[f.rows]
        expected = factor * expected[origin]
    assert_close(actual, expected)


@parametrize_functions
@settings(max_examples=2)
@given(seeds)
def test_batches_equal_single_calls(device, f, seed):
    graphs = [make_edge_case_graph(seed + size, size, device) for size in (9, 1, 2, 25)]
    batch, x = tf.Graph.from_graphs(graphs), make_random_tensor(device, 37)
    parts = [f.call(*each) for each in zip(graphs, x.split([9, 1, 2, 25]), strict=True)]
    assert_close(f.call(batch, x), torch.hstack(parts))

    weights = batch.weight[:, None] * make_random_tensor(device, batch.num_edges, 3).exp()
    columns = [f.call(batch, x, weight=weight) for weight in weights.T]
    assert_close(f.call(batch, x, weight=weights), torch.stack(columns, -1))


@parametrize_functions
@pytest.mark.parametrize("size", [0, 1, 3])
def test_graphs_without_edges(device, f, size):
    g, x = (
        tf.Graph.from_edges([], [], num_nodes=size, device=device),
        make_random_tensor(device, size),
    )
    weight = g.weight.clone().requires_grad_()
    result = f.call(g, x, weight=weight)
    assert result.shape == {"node": (size,), "graph": ()}.get(f.rows, (0,))
    assert not result.isnan().any() and result.requires_grad


@parametrize_functions
def test_dtypes_strides_and_input_immutability(device, f):
    g, x = make_edge_case_graph(3, 10, device), make_random_tensor(device, 10).mul(4).round()
    weight = g.weight.ceil()
    expected = f.call(g, x, weight=weight)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int16):
        given = [each.to(dtype).repeat_interleave(2)[::2] for each in (x, weight)]
        result = f.call(g, given[0], weight=given[1])
        assert result.dtype in (dtype, torch.float64) and result.is_floating_point()
        tolerance = max(1e-9, torch.finfo(result.dtype).eps)
        torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=1e-7)
        assert given[0].double().equal(x) and given[1].double().equal(weight)


@parametrize_functions
def test_in_place_weight_changes(device, f):
    g, x = make_edge_case_graph(5, 10, device), make_random_tensor(device, 10)
    f.call(g, x)
    g.weight.data.mul_(make_random_tensor(device, g.num_edges).exp())[0] = 0
    assert_close(f.call(g, x), f.call(tf.Graph.from_edges(*g.to_edges(), num_nodes=10), x))

"""Values against exact arithmetic, extreme scales, conservation, and long, thin networks."""

import math
import os
from fractions import Fraction

import numpy as np
import pytest
import torch

import torchflow as tf
from tests.flow.checks import assert_certified, compute_max_flow, make_random_problem
from torchflow.graph import generators

NUM_RATIONAL_CASES = int(os.environ.get("TORCHFLOW_CASES", 100))
METHODS = ["combinatorial", "push_relabel", "electrical", "mwu", "paths"]


@pytest.mark.parametrize("method", ["auto", "electrical"])
def test_value_matches_rational_arithmetic(device, method):
    for seed in range(NUM_RATIONAL_CASES):
        rng, directed = np.random.default_rng(seed), bool(seed % 2)
        size, log_weight_ratio = int(rng.integers(2, 13)), rng.choice([3, 9, 12, 15, 18])
        edges, forward, backward, source, sink = make_random_problem(seed, size, "float", directed)
        # Log-uniform or two-level capacities, as floats or integers.
        exponent = rng.random((2, len(forward)))
        scale = 10 ** (log_weight_ratio * (exponent.round() if seed % 3 == 0 else exponent))
        capacity = np.array([forward, backward]) * scale
        forward, backward = np.ceil(capacity).astype(np.int64) if seed % 5 < 2 else capacity
        problem = edges, forward, backward if directed else forward, source, sink
        g = tf.Graph.from_edges(*edges, forward, num_nodes=size, device=device)
        reverse = backward if directed else None
        result = tf.max_flow(g, source, sink, reverse_capacity=reverse, method=method)
        expected, tolerance = compute_max_flow(*problem), 1e-11 if method == "auto" else 1e-6
        assert abs(Fraction(result.value.item()) - expected) <= tolerance * expected, seed
        assert result.value.item() <= expected * (1 + 1e-9), seed
        assert result.bound.item() >= expected * (1 - 1e-14), seed
        assert result.exact in (None, expected), seed
        if result.bound < 2**53:  # the checker adds in float64
            assert_certified(result, *problem)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("scale", "dtype"),
    [
        (1e-300, torch.float64),
        (1e307, torch.float64),
        (1e-40, torch.float32),
        (1e37, torch.float32),
    ],
)
def test_extreme_scales(device, method, scale, dtype):
    weight = torch.tensor([3, 2, 4, 9, 9], dtype=dtype, device=device) * scale
    g = tf.Graph.from_edges([0, 1, 0, 2, 2], [1, 2, 2, 3, 3], weight)
    result, expected = tf.max_flow(g, 0, 3, method=method), weight[1:3].double().sum().item()
    assert result.bound.item() == expected and result.flow.isfinite().all()
    assert expected * (1 - result.gap.item() - 1e-12) <= result.value.item() <= expected


@pytest.mark.parametrize("method", METHODS)
def test_largest_capacities(device, method):
    g = tf.Graph.from_edges([0, 1, 2], [1, 2, 3], [1.5e308, 1e308, 1.5e308], device=device)
    assert tf.max_flow(g, 0, 3, method=method).bound == 1e308
    with pytest.raises(tf.InputError, match="beyond float64"):
        tf.max_flow(g, {0, 2}, 1, method=method)


@pytest.mark.parametrize(
    ("capacity", "demand"), [(1e-300, 1), (1e308, 1), (1, 1e-300), (1e308, 1e308), (1e-300, 1e-300)]
)
def test_concurrent_flow_extreme_scales(device, capacity, demand):
    g = tf.Graph.from_edges([0, 1], [1, 2], [capacity] * 2, device=device)
    result = tf.concurrent_flow(g, [0, 1], 2, demand)
    assert result.value.item() == pytest.approx(capacity / demand / 2, rel=1e-9, abs=0)
    assert result.flow.sum(1).tolist() == pytest.approx([capacity / 2, capacity], rel=1e-9, abs=0)


@pytest.mark.parametrize(("capacity", "demand"), [(1e300, 1e-300), (1e-300, 1e300)])
def test_concurrent_flow_beyond_float64_raises(capacity, demand):
    with pytest.raises(tf.InputError, match="range of float64"):
        tf.concurrent_flow(tf.Graph.from_edges([0], [1], [capacity]), 0, 1, demand)


@pytest.mark.parametrize("scale", [1e-300, 1e308, np.float32(1e-40)])
def test_oblivious_routing_extreme_scales(device, scale):
    g = tf.Graph.from_edges([0, 1, 2], [1, 2, 0], np.full(3, scale), device=device)
    routing = tf.oblivious_routing(g)
    assert routing.ratio.item() == pytest.approx(4 / 3)
    assert routing([3, -3, 0]).tolist() == pytest.approx([2, -1, -1])


def make_grid_problem(height, width, seed, device):
    """Return a grid with random integer capacities, and masks of its first and last columns."""
    g = generators.grid(height, width, weights="integer", seed=seed, device=device)
    column = torch.arange(g.num_nodes, device=device) % width
    return g, column == 0, column == width - 1


@pytest.mark.parametrize(("method", "shape"), [("electrical", (450, 380)), ("mwu", (45, 38))])
def test_flow_attains_value(device, method, shape):
    g, source, sink = make_grid_problem(*shape, 0, device)
    result = tf.max_flow(g, source, sink, method=method, eps=0.05 if method == "mwu" else None)
    assert_certified(result, g.edges, g.weight, g.weight, source, sink, 0.05)


@pytest.mark.parametrize("reverse", [None, 0])
def test_electrical_converges_on_long_path(device, reverse):
    g = generators.path(100_000, device=device)
    result = tf.max_flow(g, 0, 99_999, reverse_capacity=reverse, method="electrical")
    assert result.exact == 1 and result.rounds <= 20


@pytest.mark.parametrize(("seed", "eps"), [(0, 1e-6), (1, 1e-6), (2, 1e-10)])
def test_electrical_converges_on_thin_directed_grid(device, seed, eps):
    g, source, sink = make_grid_problem(5, 3000, seed, device)
    result = tf.max_flow(g, source, sink, reverse_capacity=0, eps=eps, method="electrical")
    assert_certified(result, g.edges, g.weight, 0 * g.weight, source, sink, eps)
    assert result.rounds <= 25


@pytest.mark.parametrize(
    ("function", "arguments", "name", "value"),
    [
        (tf.max_flow, (0, 2), "eps", "x"),
        (tf.max_flow, (0, 2), "eps", math.nan),
        (tf.max_flow, (0, 2), "method", ["auto"]),
        (tf.concurrent_flow, (0, 2), "eps", "x"),
        (tf.oblivious_routing, (), "rounds", 10**20),
        (tf.oblivious_routing, (), "seed", 0.5),
        (tf.oblivious_routing, (), "exact", "no"),
    ],
)
def test_invalid_scalar_arguments(function, arguments, name, value):
    with pytest.raises(tf.InputError, match=name):
        function(generators.path(3), *arguments, **{name: value})

import math

import networkx as nx
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchflow as tf
from tests.flow.checks import assert_certified, compute_max_flow, make_random_problem
from torchflow.flow import interior_point
from torchflow.graph import generators


@pytest.fixture(params=["combinatorial", "electrical"], scope="module")
def method(request):
    return request.param


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("kind", ["unit", "integer", "float", "wide", "huge", "infinite"])
@given(seed=st.integers(0, 10**6), size=st.sampled_from([2, 5, 12, 40]))
def test_random_problems_against_networkx(device, method, kind, directed, seed, size):
    edges, forward, backward, source, sink = problem = make_random_problem(
        seed, size, kind, directed
    )
    g = tf.Graph.from_edges(*edges, forward, num_nodes=size, device=device)
    options = {"reverse_capacity": backward if directed else None, "method": method}
    expected = compute_max_flow(*problem)
    if expected == math.inf:
        with pytest.raises(tf.InputError, match="unbounded"):
            tf.max_flow(g, source, sink, **options)
        return
    result = tf.max_flow(g, source, sink, **options)
    assert_certified(result, *problem)
    assert float(result.value) <= expected * (1 + 1e-8) and expected <= float(result.bound) * (
        1 + 1e-12
    )
    assert result.exact in (None, expected)
    if kind in ("unit", "integer"):
        assert result.exact == expected


@pytest.mark.parametrize("eps", [0.5, 1e-2, 1e-6, 1e-10])
@pytest.mark.parametrize("family", ["grid", "frames"])
def test_round_count_is_bounded(backend, device, family, eps):
    if family == "frames":
        g, _, _, backward = generators.genrmf(8, 12, device=device)
    else:
        g, backward = generators.grid(30, 30, weights="integer", device=device), None
    nodes = torch.arange(g.num_nodes, device=device)
    source, sink = nodes < 30, nodes >= g.num_nodes - 30
    result = tf.max_flow(g, source, sink, reverse_capacity=backward, eps=eps, method="electrical")
    assert_certified(
        result, g.edges, g.weight, g.weight if backward is None else backward, source, sink, eps
    )
    assert result.rounds <= (20 if eps >= 1e-6 else 30)


@pytest.mark.parametrize(
    ("name", "directed", "undirected"),
    [
        ("ak-4102.max.gz", 8207, 8207),
        ("genrmf_max_flow.dat", 13, 13),
        ("random_max_flow7.dat.gz", 124, 400),
        ("random_max_flow5.dat", 0, 0),
        ("mesh_60x60.dmx", 5462, 5623),
    ],
)
def test_dimacs_reference_values(device, data, method, name, directed, undirected):
    g, source, sink, backward = tf.read_flow_problem(data / "maxflow" / name, device=device)
    result = tf.max_flow(g, source, sink, reverse_capacity=backward, method=method)
    assert result.exact == directed and result.rounds <= 20
    result = tf.max_flow(
        tf.read(data / "maxflow" / name, device=device), source, sink, method=method
    )
    assert result.exact == undirected and result.rounds <= 20


@pytest.mark.parametrize("scale", [1e-200, 1e-14, 1e14, 1e200])
def test_scale_invariance(device, method, scale):
    g = generators.grid(6, 6, weights="integer", device=device)
    scaled = tf.max_flow(g, 0, 35, weight=g.weight.double() * scale, method=method)
    assert float(scaled.bound) / scale == pytest.approx(tf.max_flow(g, 0, 35).exact)


def test_largest_float_capacity(device, method):
    g = tf.Graph.from_edges(
        [0, 1, 1, 2], [1, 2, 2, 3], [1e308, 1e-30, 2e-30, 1.7e308], device=device
    )
    assert float(tf.max_flow(g, 0, 3, method=method).value) == pytest.approx(3e-30, rel=1e-6, abs=0)


def test_batch_matches_single_problems(device, method):
    g = generators.grid(7, 7, weights="integer", device=device)
    weight = g.weight[:, None] * torch.tensor([1, 0, 1e9], dtype=torch.float64, device=device)
    sources = torch.tensor([0, 5, 24], device=device)
    result = tf.max_flow(g, sources, 48, weight=weight, method=method)
    singles = [tf.max_flow(g, sources[j], 48, weight=weight[:, j], method=method) for j in range(3)]
    assert result.bound.tolist() == [float(single.bound) for single in singles]
    assert result.flow.shape == weight.shape and result.source_side.shape == (49, 3)

    batch = tf.Graph.from_graphs([g, generators.path(3, device=device), g])
    result = tf.max_flow(batch, [0, 49, 76], [48, 51, 100], method=method)
    assert result.exact == [singles[0].exact, 1, tf.max_flow(g, 24, 48).exact]


def test_gradient_is_cut_indicator(device, method):
    weight = torch.tensor([3.0, 2.0, 4.0], device=device, requires_grad=True)
    g = tf.Graph.from_edges([0, 1, 0], [1, 2, 2], device=device)
    result = tf.max_flow(g, 0, 2, weight=weight, method=method)
    assert (result.value.dtype, result.flow.dtype) == (torch.float64, torch.float32)
    result.value.backward()
    assert weight.grad.tolist() == [0, 1, 1]


def test_directed_input_stays_directed(method):
    arcs, capacity = [[0, 1, 2], [1, 2, 0]], [3, 2, 9]
    digraph = nx.DiGraph()
    digraph.add_weighted_edges_from(zip(*arcs, capacity, strict=True), "capacity")
    matrix = scipy.sparse.csr_array((capacity, tuple(arcs)))
    assert tf.max_flow(digraph, 0, 2, method=method).exact == 2
    assert tf.max_flow(matrix, 0, 2, method=method).exact == 2
    assert tf.max_flow(torch.tensor(arcs), 0, 2, weight=capacity, method=method).exact == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sink": 0}, "both a source and a sink"),
        ({"sink": 3}, "indices 0 to 2"),
        ({"source": set()}, "contains no node"),
        ({"source": np.array([True, False])}, "one row per node"),
        ({"weight": [1, -1]}, "negative"),
        ({"eps": 0}, "eps"),
        ({"method": "magic"}, "method"),
        ({"reduce_width": False}, "reduce_width=False needs"),
        ({"reduce_width": False, "method": "electrical"}, "reduce_width=False needs"),
        ({"reduce_width": "no", "method": "mwu"}, "reduce_width must be"),
    ],
)
def test_bad_input(device, options, message):
    with pytest.raises(tf.InputError, match=message):
        tf.max_flow(generators.path(3, device=device), **{"source": 0, "sink": 2, **options})


def test_callback_bounds_and_convergence_error(device, monkeypatch):
    g, reports = generators.grid(9, 9, weights="integer", device=device), []
    terminals = set(range(9)), set(range(72, 81))
    expected = tf.max_flow(g, *terminals, callback=reports.append, method="electrical").exact
    assert (
        all(each.lower <= expected <= each.upper for each in reports) and reports[-1].fraction == 1
    )
    monkeypatch.setattr(interior_point, "MAX_ROUNDS", 1)
    with pytest.raises(tf.ConvergenceError) as failure:
        tf.max_flow(g, *terminals, method="electrical")
    assert failure.value.best.value < expected <= failure.value.best.bound

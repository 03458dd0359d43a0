import math

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csgraph

import torchflow as tf
from tests.flow.checks import build_incidence, make_random_problem, solve_concurrent_lp
from torchflow.flow import congestion
from torchflow.graph import generators


def build_supply_matrix(size, sources, sinks, demands):
    column = np.unique(sources, return_inverse=True)[1]
    matrix = np.zeros((size, column.max() + 1))
    np.add.at(matrix, (sources, column), demands)
    np.add.at(matrix, (sinks, column), -demands)
    return matrix


def assert_certified(result, g, backward, sources, sinks, demands, eps=0.01):
    """Verify `result` from its flow and its lengths alone."""
    edges, forward, flow, forward_length = (
        each.cpu().numpy() for each in (g.edges, g.weight, result.flow, result.lengths)
    )
    value, bound, commodities = (
        float(result.value),
        float(result.bound),
        build_supply_matrix(g.num_nodes, sources, sinks, demands),
    )
    assert result.sources.tolist() == np.unique(sources).tolist()
    error = build_incidence(edges, g.num_nodes) @ flow - value * commodities
    assert abs(error).max() <= 1e-9 * value * demands.sum()
    if backward is None:
        assert (abs(flow).sum(1) <= forward).all()
        reverse_length, volume = (
            forward_length,
            forward[forward_length > 0] @ forward_length[forward_length > 0],
        )
    else:
        assert (flow.clip(min=0).sum(1) <= forward).all()
        assert (-flow.clip(max=0).sum(1) <= backward).all()
        reverse_length = result.reverse_lengths.cpu().numpy()
        volume = (
            forward[forward_length > 0] @ forward_length[forward_length > 0]
            + backward[reverse_length > 0] @ reverse_length[reverse_length > 0]
        )
    lengths = np.full((g.num_nodes,) * 2, np.inf)
    np.minimum.at(lengths, tuple(np.c_[edges, edges[::-1]]), np.r_[forward_length, reverse_length])
    distance = csgraph.dijkstra(csgraph.csgraph_from_dense(lengths, null_value=np.inf))
    has_demand = demands > 0
    assert bound == pytest.approx(
        volume / (demands[has_demand] @ distance[sources, sinks][has_demand]), 1e-9, 0
    )
    assert (1 - eps) * bound <= value <= bound


def make_commodities(size, count, seed=0):
    rng = np.random.default_rng(seed)
    sources = rng.integers(size, size=count)
    return sources, (sources + rng.integers(1, size, count)) % size, rng.uniform(0.1, 2, count)


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("kind", ["unit", "integer", "float", "wide", "huge", "infinite"])
@settings(max_examples=6)
@given(seed=st.integers(0, 10**6), size=st.sampled_from([2, 5, 12]))
def test_random_problems_against_linear_programming(backend, device, kind, directed, seed, size):
    edges, forward, backward, *_ = make_random_problem(seed, size, kind, False)
    backward = np.roll(backward, 1) if directed else None
    g, commodities = (
        tf.Graph.from_edges(*edges, forward, num_nodes=size, device=device),
        make_commodities(size, 4, seed),
    )
    optimum = None
    if kind not in ("wide", "huge"):  # which are beyond the tolerances of the program's solver
        optimum = solve_concurrent_lp(
            edges, forward, backward, build_supply_matrix(size, *commodities)
        )
    if optimum == math.inf:
        with pytest.raises(tf.InputError, match="unbounded"):
            tf.concurrent_flow(g, *commodities, reverse_capacity=backward)
        return
    result = tf.concurrent_flow(g, *commodities, reverse_capacity=backward)
    assert_certified(result, g, backward, *commodities)
    assert optimum is None or result.value - 1e-7 <= optimum <= result.bound + 1e-7


@pytest.mark.parametrize("eps", [0.3, 1e-2, 1e-4])
def test_round_count_is_bounded(backend, device, eps):
    g, commodities = (
        generators.grid(7, 7, weights="integer", device=device),
        make_commodities(49, 30),
    )
    result = tf.concurrent_flow(g, *commodities, eps=eps)
    assert_certified(result, g, None, *commodities, eps)
    assert result.rounds <= 100


@pytest.mark.parametrize(
    ("name", "pairs", "directed", "undirected"),
    [("SiouxFalls", 528, 0.52330079, 0.52393432), ("Anaheim", 1406, 0.52932614, 0.61896349)],
)
def test_tntp_reference_values(device, data, name, pairs, directed, undirected):
    file = tf.io.load(data / "tntp" / f"{name}_net.tntp", device=device)
    commodities = tf.read_trips(data / "tntp" / f"{name}_trips.tntp", device=device)
    assert len(commodities.demands) == pairs
    for (g, backward), optimum in ((file.directed, directed), ((file.graph, None), undirected)):
        result = tf.concurrent_flow(g, *commodities, reverse_capacity=backward)
        assert result.value - 1e-8 <= optimum <= result.bound + 1e-8 and result.gap <= 0.01


def test_batch_matches_single_problems(backend, device):
    g, (sources, sinks, demands) = (
        generators.grid(4, 4, weights="integer", device=device),
        make_commodities(16, 6),
    )
    single = tf.concurrent_flow(g, sources, sinks, demands)
    batch = tf.Graph.from_graphs([g, generators.path(3, device=device)])
    scales = torch.tensor([2.0**-50, 1, 2.0**50], dtype=torch.float64, device=device)
    commodities = np.r_[18, sources], np.r_[16, sinks], np.r_[0.5, demands]
    result = tf.concurrent_flow(batch, *commodities, weight=batch.weight[:, None] * scales)
    expected = torch.stack((single.value, single.value.new_tensor(2)))[:, None] * scales
    torch.testing.assert_close(result.value, expected, atol=0, rtol=1e-9)
    torch.testing.assert_close(result.flow[:24, :-1, 1], single.flow)
    assert result.lengths.shape == (26, 3)


def test_negative_zero_capacity_connects_nothing(backend, device):
    g = tf.Graph.from_edges([0, 0], [1, 1], [-0.0, 2.0], device=device)
    assert float(tf.concurrent_flow(g, 0, 1).value) == pytest.approx(2)


def test_networkx_and_edge_index_input(device):
    ring = nx.DiGraph([(0, 1), (1, 2), (2, 0)])
    assert float(tf.concurrent_flow(ring, [0, 1], [2, 0]).value) == pytest.approx(0.5)
    arcs = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]], device=device)
    result = tf.concurrent_flow(arcs, 0, 2, weight=torch.tensor([3.0, 3, 2, 2], device=device))
    assert result.flow[:, 0].tolist() == [2, 0, 2, 0] and result.flow.dtype == torch.float32
    assert result.lengths.shape == (4,)


def test_gradient_matches_dual_lengths(backend, device):
    g = generators.path(3, device=device)
    weight, demands = (
        torch.tensor(x, device=device, requires_grad=True) for x in ([9.0, 6], [1.0, 2])
    )

    def value(weight, demands):
        return tf.concurrent_flow(g, [0, 1], [2, 2], demands, weight=weight, eps=1e-4).value

    value(weight, demands).backward()
    assert weight.grad.tolist() == pytest.approx([0, 1 / 3], abs=1e-3)
    assert demands.grad.tolist() == pytest.approx([-2 / 3, -2 / 3], abs=1e-3)
    assert torch.equal(torch.func.grad(value)(weight, demands), weight.grad)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sinks": [2]}, "one row for each pair"),
        ({"sinks": [2, 3]}, "indices 0 to 2"),
        ({"demands": [1, -1]}, "negative"),
        ({"demands": [1, math.nan]}, "NaN"),
        ({"demands": 0}, "unbounded"),
        ({"sinks": [0, 1]}, "unbounded"),
        ({"sources": [], "sinks": []}, "unbounded"),
        ({"eps": 1e-9}, "eps"),
    ],
)
def test_bad_input(device, options, message):
    with pytest.raises(tf.InputError, match=message):
        tf.concurrent_flow(
            generators.path(3, device=device), **{"sources": [0, 1], "sinks": [2, 2], **options}
        )


def test_callback_bounds_and_convergence_error(device, monkeypatch):
    g, commodities, reports = (
        generators.grid(6, 6, weights="integer", device=device),
        make_commodities(36, 9),
        [],
    )
    result = tf.concurrent_flow(g, *commodities, callback=reports.append)
    assert all(each.lower <= result.bound and result.value <= each.upper for each in reports)
    assert reports[-1].fraction == 1 and len(reports) == result.rounds
    monkeypatch.setattr(congestion, "MAX_ROUNDS", 1)
    with pytest.raises(tf.ConvergenceError) as failure:
        tf.concurrent_flow(g, *commodities)
    assert_certified(failure.value.best, g, None, *commodities, eps=1)


TRIPS = """<NUMBER OF ZONES> 3
<TOTAL OD FLOW> 16.5

Origin 1
1 : 4; 2:1.5;
 3 : 0;
Origin \t3
1 : 11;"""


def test_read_trips_keeps_positive_demands(tmp_path):
    (tmp_path / "trips.tntp").write_text(TRIPS)
    trips = tf.read_trips(tmp_path / "trips.tntp")
    assert [each.tolist() for each in trips] == [[0, 2], [1, 0], [1.5, 11]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1 : 11;", "", "truncated"),
        ("1 : 11;", "1 :", "line 8: expected entries"),
        ("2:1.5", "4:1.5", "line 5: the node '4'"),
        ("2:1.5", "2:x", "line 5: the demand 'x'"),
        ("3 : 0", "3 : -1", "line 6: .* negative"),
        ("Origin 1\n", "", "pass the _trips file"),
    ],
)
def test_malformed_trips(tmp_path, old, new, message):
    (tmp_path / "trips.tntp").write_text(TRIPS.replace(old, new))
    with pytest.raises(tf.InputError, match=message):
        tf.read_trips(tmp_path / "trips.tntp")

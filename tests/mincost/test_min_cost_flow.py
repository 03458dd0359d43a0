import math
import re

import networkx as nx
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchflow as tf
from tests.mincost import checks
from tests.mincost.checks import check_certificate, generate_problem, solve_on_device
from torchflow.benchmarks.min_cost_problems import FAMILIES
from torchflow.mincost import combinatorial

METHODS = ["combinatorial", "electrical"]
SEEDS = st.integers(0, 10**6)
TRIANGLE = {"arcs": [[0, 1, 0], [1, 2, 2]], "supply": [4, 0, -4], "cost": [1, 1, 5]}


def compare_with_linear_program(problem, device, is_integral, **options):
    status, optimum = checks.solve_linear_program(problem)
    if status:
        cause = "unbounded" if status == checks.UNBOUNDED else "infeasible"
        with pytest.raises(tf.InputError, match=cause):
            solve_on_device(problem, device, **options)
        return
    result = solve_on_device(problem, device, **options)
    check_certificate(problem, result)
    assert result.value.item() == pytest.approx(optimum, rel=1e-6, abs=1e-9)
    if is_integral:
        assert result.exact == round(optimum) and not result.flow.frac().any()


@pytest.mark.parametrize("min_scaling_nodes", [0, math.inf], ids=["cost scaling", "simplex"])
@settings(max_examples=40)
@given(seed=SEEDS, is_integral=st.booleans(), is_feasible=st.booleans())
def test_exact_methods(min_scaling_nodes, device, monkeypatch, seed, is_integral, is_feasible):
    monkeypatch.setattr(combinatorial, "MIN_SCALING_NODES", min_scaling_nodes)
    problem = generate_problem(seed, is_integral=is_integral, is_feasible=is_feasible)
    compare_with_linear_program(problem, device, is_integral)


@settings(max_examples=12)
@given(seed=SEEDS, is_integral=st.booleans(), is_feasible=st.booleans())
def test_interior_point(device, seed, is_integral, is_feasible):
    problem = generate_problem(seed, is_integral=is_integral, is_feasible=is_feasible)
    compare_with_linear_program(problem, device, is_integral, method="electrical")


@settings(max_examples=6)
@given(seed=SEEDS, regularization=st.sampled_from([1e-6, 0.1, 50]))
def test_regularized_flow(device, seed, regularization):
    problem = generate_problem(seed, is_integral=seed % 2)
    result = solve_on_device(problem, device, regularization=regularization)
    check_certificate(problem, result, regularization)
    assert result.exact is None


@pytest.mark.parametrize("family", FAMILIES)
def test_compiled_methods_agree(family, device, monkeypatch):
    problem = FAMILIES[family](5000, np.random.default_rng(0))._asdict()
    simplex = solve_on_device(problem, device)
    monkeypatch.setattr(combinatorial, "MIN_SCALING_NODES", 0)
    assert solve_on_device(problem, device).exact == simplex.exact
    (tails, heads), potential = problem["arcs"], simplex.potential.numpy(force=True)
    reduced_cost = problem["cost"] - potential[tails] + potential[heads]
    bound = problem["supply"] @ potential + problem["capacity"] @ reduced_cost.clip(max=0)
    assert bound == simplex.exact


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("name", "optimum"),
    [
        ("netgen_8_08a", 142274536),
        ("netgen_8_13a", 1184953451),
        ("AURV19V6", -61593077684),
        ("transport_40x30", 42667),
        ("circulation_100_0_10", -352582),
    ],
)
def test_public_files(name, optimum, method, data, device):
    problem = tf.read_min_cost_problem(data / "mincost" / f"{name}.min.gz", device=device)
    assert tf.solve_min_cost_flow(problem, method=method).exact == optimum


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounded_supplies_and_tight_cut(method, dtype, device):
    arcs = torch.tensor([[0, 1, 0, 2, 3, 2, 3, 1], [2, 2, 1, 4, 4, 3, 2, 4]], device=device)
    supply, cost, capacity = (
        torch.tensor(values, dtype=dtype, device=device)
        for values in (
            [0.1, 0.2, 0.0, 0.4, -0.7],
            [0.7, 0.3, 0.1, 1.1, 0.9, 0.6, 0.35, 2.3],
            [0.3, 0.3, 0.1, 0.3, 0.4, 0.2, 0.2, 0.0],
        )
    )
    result = tf.solve_min_cost_flow(arcs, supply, cost, capacity=capacity, method=method)
    assert result.value.item() == pytest.approx(0.79, rel=2e-6)
    assert (result.flow.dtype, result.value.dtype, result.exact) == (dtype, torch.float64, None)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("cost_unit", "flow_unit"), [(1e14, 1e-14), (1e-14, 1e14), (1e-99, 1e-99)])
def test_units(method, cost_unit, flow_unit, device):
    problem = generate_problem(5, is_integral=False)
    units = {"arcs": 1, "cost": cost_unit}
    scaled = {name: values * units.get(name, flow_unit) for name, values in problem.items()}
    value = solve_on_device(scaled, device, method=method).value.item() / cost_unit / flow_unit
    assert value == pytest.approx(checks.solve_linear_program(problem)[1], rel=1e-6)


def test_unused_extremes_lose_no_accuracy():
    """The penalty is 1e30 times the other costs, and the capacities 1e30 times the supply."""
    arcs, cost = [[0, 0, 0, 1], [1, 1, 1, 0]], [0.3, -0.1, 1e30, 0.7]
    result = tf.solve_min_cost_flow(arcs, [0.7, -0.7], cost, capacity=1e30)
    assert result.flow.tolist() == pytest.approx([0, 0.7, 0, 0], abs=1e-12) and result.gap == 0


@pytest.mark.parametrize("method", METHODS)
def test_circulation_far_above_supply(method):
    result = tf.solve_min_cost_flow(
        [[0, 1], [1, 0]], [0.5, -0.5], [1, -2], capacity=[math.inf, 1e9], method=method
    )
    assert result.flow.tolist() == pytest.approx([1e9 + 0.5, 1e9], rel=1e-6)
    assert result.flow[0] - result.flow[1] == pytest.approx(0.5, rel=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_zero_optimum(method):
    arcs, cost = [[0, 1, 0], [1, 2, 2]], [0, 0, 0.5]
    result = tf.solve_min_cost_flow(arcs, [0.1, 0.2, -0.3], cost, method=method)
    assert (result.value, result.bound, result.gap) == (0, 0, 0)


@pytest.mark.parametrize("regularization", [0, 0.01])
def test_long_path(regularization, device):
    tails = torch.arange(9000, device=device)
    arcs = torch.stack((torch.cat((tails, tails + 1)), torch.cat((tails + 1, tails))))
    options = {"regularization": regularization, "method": "electrical"}
    result = tf.solve_min_cost_flow(arcs, {0: 2, 9000: -2}, 0.7, **options)
    assert result.value.item() == pytest.approx(9000 * (1.4 + 2 * regularization), rel=1e-6)


def test_totals_beyond_64_bits():
    amount, cost = 2**59 + 1, 2**55 + 1
    result = tf.solve_min_cost_flow([[0, 1], [1, 2]], [amount, 0, -amount], cost)
    assert result.exact == 2 * amount * cost and result.flow.tolist() == [amount] * 2
    unused = tf.solve_min_cost_flow(**TRIANGLE | {"cost": [1, 1, 2**63 - 1]}, capacity=2**63 - 1)
    assert unused.exact == 8


@pytest.mark.parametrize(
    "changes",
    [
        {"supply": [2**62, 0, -(2**62)]},
        {"cost": [2**62, 2**62, 2**62 + 1]},
        {"arcs": [[0, 1, 2], [1, 2, 0]], "cost": -1, "capacity": 2**62 - 1},
    ],
)
def test_overflow_is_refused(changes):
    with pytest.raises(tf.InputError, match="scale"):
        tf.solve_min_cost_flow(**TRIANGLE | changes)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"supply": [4, 0, -1]}, "supply adds up to 3;"),
        ({"supply": [[4, 4], [0, 0], [-4, -4.5]]}, "in column 1, supply adds up to -0.5;"),
        ({"capacity": [9, 1, 2]}, "nodes {0, 1} supply 4, but the bounds of their arcs allow"),
        ({"supply": [4, 0, -4, 1, -1]}, "nodes {3} supply 1,"),
        ({"lower_bound": [5, 0, 0]}, "nodes {1, 2} supply -4,"),
        ({"arcs": [[0, 1, 2], [1, 2, 1]], "cost": [1, 1, -3]}, "infinite capacity and costs -2;"),
        ({"arcs": [[0, 1, 1], [1, 2, 1]], "cost": [1, 1, -3]}, "the cycle 1 -> 1 has"),
        ({"capacity": [1, -1, 1]}, "capacity must be at least lower_bound"),
        ({"capacity": math.nan}, "capacity must be at least lower_bound"),
        ({"lower_bound": math.inf}, "lower_bound must not be inf"),
        ({"cost": [1, math.inf, 1]}, "cost must be finite, but is not on arc 1, 1 -> 2"),
        ({"cost": [1, 2]}, "cost has shape (2,)"),
        ({"cost": None}, "supply and cost are required"),
        ({"supply": [4, -4]}, "supply has shape (2,)"),
        ({"cost": np.ones((3, 2)), "capacity": np.ones((3, 4))}, "numbers of columns differ"),
        ({"regularization": -1}, "regularization must be"),
        ({"eps": 0}, "eps must be"),
        ({"arcs": nx.path_graph(3)}, "to_directed"),
    ],
)
def test_errors(changes, message, method):
    with pytest.raises(tf.InputError, match=re.escape(message)):
        tf.solve_min_cost_flow(**TRIANGLE | changes, method=method)


def test_zero_cycle_of_rounded_costs_is_bounded():
    result = tf.solve_min_cost_flow([[0, 1, 2], [1, 2, 0]], [1, -1, 0], [0.3, -0.1, -0.2])
    assert result.value.item() == pytest.approx(0.3)


def test_input_types():
    network = nx.DiGraph()
    network.add_edge("a", "b", price=1, capacity=3)
    network.add_edge("a", "c", price=5)
    network.add_edge("b", "c", price=1)
    assert tf.solve_min_cost_flow(network, {"a": 4, "c": -4}, "price").exact == 11
    matrix = scipy.sparse.csr_array([[0, 3, 9], [0, 0, 9], [0, 0, 0]])
    assert tf.solve_min_cost_flow(matrix, [4, 0, -4], [1, 5, 1]).exact == 11
    assert tf.solve_min_cost_flow(matrix, [4, 0, -4], [1, 5, 1], capacity=math.inf).exact == 8
    g = tf.Graph.from_edges(*TRIANGLE["arcs"])
    assert tf.solve_min_cost_flow(g, [4, 0, -4], [1, 1, 5]).exact == 8
    zoned = g.with_fields(zones=torch.tensor([True, True, False]))
    assert tf.solve_min_cost_flow(zoned, [4, 0, -4], [1, 1, 5]).exact == 20


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("is_integral", [True, False])
def test_batches(method, is_integral, device, force_multithreading):
    problems = [generate_problem(seed, is_integral=is_integral) for seed in range(12)]
    problems = [each for each in problems if not checks.solve_linear_program(each)[0]]
    g = tf.Graph.from_graphs(
        [tf.Graph.from_edges(*each["arcs"], num_nodes=len(each["supply"])) for each in problems]
    )
    order = torch.randperm(g.num_edges, generator=torch.Generator().manual_seed(0))
    joined = {name: np.concatenate([each[name] for each in problems], -1) for name in problems[0]}
    data = {name: joined[name][order] for name in ("cost", "capacity", "lower_bound")}
    data["cost"] = data["cost"][:, None] * [1, 1000]
    shuffled = g.with_fields(edges=g.edges[:, order]).to(device)
    result = tf.solve_min_cost_flow(shuffled, joined["supply"], **data, method=method)
    expected = np.outer([checks.solve_linear_program(each)[1] for each in problems], [1, 1000])
    np.testing.assert_allclose(result.value.cpu(), expected, 1e-6, 1e-9)
    assert result.flow.shape == (g.num_edges, 2) and result.potential.shape == (g.num_nodes, 2)
    assert not is_integral or result.exact == expected.round().tolist()


@pytest.mark.parametrize("method", METHODS)
def test_empty_problems(method):
    no_arcs = torch.zeros(2, 0, dtype=torch.int64)
    assert tf.solve_min_cost_flow(no_arcs, [], [], method=method).value == 0
    assert tf.solve_min_cost_flow(no_arcs, [0, 0], [], method=method).exact == 0
    no_columns = TRIANGLE | {"supply": torch.zeros(3, 0)}
    assert tf.solve_min_cost_flow(**no_columns, method=method).flow.shape == (3, 0)


def test_progress_is_reported():
    rounds = []
    result = tf.solve_min_cost_flow(**TRIANGLE, method="electrical", callback=rounds.append)
    assert len(rounds) > result.rounds > 1 and (rounds[-1].fraction, rounds[-1].upper) == (1, 8)


@settings(max_examples=6)
@given(seed=SEEDS, regularization=st.sampled_from([0, 1e-6, 0.1, 50]))
def test_stalled_interior_point_falls_back(device, monkeypatch, seed, regularization):
    monkeypatch.setattr("torchflow.mincost.interior_point.MAX_ROUNDS", 1)
    problem = generate_problem(seed, is_integral=False)
    if regularization:
        result = solve_on_device(problem, device, regularization=regularization)
        check_certificate(problem, result, regularization)
    else:
        compare_with_linear_program(problem, device, False, method="electrical")


@pytest.mark.parametrize("regularization", [0, 1e-4])
def test_data_of_sixty_orders_of_magnitude(device, regularization):
    rng, n = np.random.default_rng(1), 20
    arcs = rng.integers(0, n, (2, 4 * n))
    cost, capacity = 10 ** rng.uniform(-30, 30, (2, 4 * n))
    problem = {"arcs": arcs, "cost": cost, "capacity": capacity, "lower_bound": 0 * cost}
    flow = np.minimum(capacity * rng.random(4 * n), 1)
    problem["supply"] = np.bincount(arcs[0], flow, n) - np.bincount(arcs[1], flow, n)
    result = solve_on_device(problem, device, regularization=regularization, method="electrical")
    check_certificate(problem, result, regularization)
    assert result.value <= cost @ flow + regularization / 2 * flow @ flow


def test_regularized_fallback_solves_columns(monkeypatch):
    problem = TRIANGLE | {"cost": [[1.5, 1], [1, 1], [2.6, 9]], "regularization": 0.5}
    expected = tf.solve_min_cost_flow(**problem)
    monkeypatch.setattr("torchflow.mincost.interior_point.MAX_ROUNDS", 1)
    result = tf.solve_min_cost_flow(**problem)
    assert result.rounds == 0
    torch.testing.assert_close(result.flow, expected.flow, rtol=0, atol=1e-5)

import math

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.mincost.checks import UNBOUNDED, generate_problem, solve_linear_program


def create_network(problem):
    network = nx.MultiDiGraph()
    network.add_nodes_from((f"v{i}", {"need": -int(b)}) for i, b in enumerate(problem["supply"]))
    columns = *problem["arcs"], problem["cost"], problem["capacity"]
    for u, v, cost, capacity in zip(*columns, strict=True):
        bound = {} if capacity == math.inf else {"capacity": int(capacity)}
        network.add_edge(f"v{u}", f"v{v}", weight=int(cost), **bound)
    return network


@given(seed=st.integers(0, 10**6))
def test_multigraphs(seed):
    problem = generate_problem(seed, is_integral=True)
    problem |= {"lower_bound": 0 * problem["cost"], "capacity": abs(problem["capacity"])}
    network, (status, optimum) = create_network(problem), solve_linear_program(problem)
    if status:
        with pytest.raises(nx.NetworkXUnbounded if status == UNBOUNDED else nx.NetworkXUnfeasible):
            nx.min_cost_flow(network, "need", backend="torchflow")
        return
    value, flow = nx.network_simplex(network, "need", backend="torchflow")
    assert type(value) is int and value == round(optimum)
    assert value == sum(flow[u][v][k] * c for u, v, k, c in network.edges(keys=True, data="weight"))


@pytest.mark.parametrize("unit", [1, 0.5])
def test_results_match_networkx(unit):
    network = nx.DiGraph()
    network.add_nodes_from([("a", {"demand": -4}), ("isolated", {}), ("c", {"demand": 4})])
    network.add_edges_from([("a", "b", {"capacity": 3}), ("b", "c"), ("a", "c", {"weight": unit})])
    for function in (nx.min_cost_flow, nx.min_cost_flow_cost, nx.network_simplex):
        assert repr(function(network, backend="torchflow")) == repr(function(network))


@pytest.mark.parametrize(
    ("network", "error"),
    [
        (nx.path_graph(2), nx.NetworkXNotImplemented),
        (nx.DiGraph(), nx.NetworkXError),
        (nx.DiGraph([(0, 1, {"weight": math.inf})]), nx.NetworkXError),
        (nx.DiGraph([(0, 1, {"capacity": -1})]), nx.NetworkXUnfeasible),
    ],
)
def test_errors_match_networkx(network, error):
    for backend in ("networkx", "torchflow"):
        with pytest.raises(error):
            nx.min_cost_flow_cost(network, backend=backend)

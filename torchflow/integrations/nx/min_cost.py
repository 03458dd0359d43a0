"""Minimum-cost flows, by the exact method on the CPU."""

import math
from numbers import Integral
from typing import Any

import networkx as nx
import numpy as np

from torchflow.errors import InputError
from torchflow.integrations.nx.graphs import read_graph, reject_if
from torchflow.mincost import solve_min_cost_flow
from torchflow.mincost.diagnosis import InfeasibleError, UnboundedError
from torchflow.mincost.network import MAX_INTEGER_FLOW

EPS = 1e-9


def min_cost_flow(
    G: Any, demand: Any = "demand", capacity: Any = "capacity", weight: Any = "weight"
) -> dict:
    return network_simplex(G, demand, capacity, weight)[1]


def min_cost_flow_cost(
    G: Any, demand: Any = "demand", capacity: Any = "capacity", weight: Any = "weight"
) -> float:
    return _solve_problem(G, demand, capacity, weight)[0]


def network_simplex(
    G: Any, demand: Any = "demand", capacity: Any = "capacity", weight: Any = "weight"
) -> tuple[float, dict]:
    value, flows = _solve_problem(G, demand, capacity, weight)
    flow_dict: dict[Any, Any] = {node: {} for node in G}
    if G.is_multigraph():
        for (tail, head, key), flow in zip(G.edges(keys=True), flows, strict=True):
            flow_dict[tail].setdefault(head, {})[key] = flow
    else:
        for (tail, head), flow in zip(G.edges, flows, strict=True):
            flow_dict[tail][head] = flow
    return value, flow_dict


def _solve_problem(G: Any, demand: Any, capacity: Any, weight: Any) -> tuple[float, list[float]]:
    """Return the least cost and the flow on each of `G.edges`, as ints where the data are."""
    if not G.is_directed():
        raise nx.NetworkXNotImplemented("not implemented for undirected type")
    if not len(G):
        raise nx.NetworkXError("graph has no nodes")
    g, costs = read_graph(G, weight, 0)
    capacities = [data.get(capacity, math.inf) for _, _, data in G.edges(data=True)]
    supplies = [-data.get(demand, 0) for _, data in G.nodes(data=True)]
    # Each message starts as NetworkX's own does, since programs match those.
    for node, supply in zip(G, supplies, strict=True):
        if abs(supply) == math.inf:
            raise nx.NetworkXError(f"node {node!r} has infinite demand")
    for edge, cost, edge_capacity in zip(G.edges, costs, capacities, strict=True):
        if abs(cost) == math.inf:
            raise nx.NetworkXError(f"edge {edge!r} has infinite weight")
        if edge_capacity < 0:
            raise nx.NetworkXUnfeasible(f"edge {edge!r} has negative capacity")
    amounts = supplies + [value for value in capacities if value != math.inf]
    has_integer_flow = all(isinstance(value, Integral) for value in amounts)
    is_integral = has_integer_flow and all(isinstance(value, Integral) for value in costs)
    # Beside infinite capacities, finite ones are float64.
    limit = 2**53 if len(amounts) < len(supplies) + len(capacities) else MAX_INTEGER_FLOW
    reject_if(has_integer_flow and any(abs(value) > limit for value in amounts), "huge integers")
    reject_if(is_integral and any(abs(value) >= 2**63 for value in costs), "huge integers")
    try:
        result = solve_min_cost_flow(
            g, *map(_to_array, (supplies, costs)), capacity=_to_array(capacities), eps=EPS
        )
    except InfeasibleError as error:
        reason = (
            "total node demand is not zero"
            if sum(supplies)
            else "no flow satisfies all node demands"
        )
        raise nx.NetworkXUnfeasible(f"{reason}: {error}") from None
    except UnboundedError as error:
        reason = "negative cycle with infinite capacity found"
        raise nx.NetworkXUnbounded(f"{reason}: {error}") from None
    except InputError as error:
        raise NotImplementedError(str(error)) from None
    flows = result.flow.tolist()
    value = result.exact if is_integral else result.value.item()
    return value, list(map(round, flows)) if has_integer_flow else flows


def _to_array(values: list[Any]) -> np.ndarray:
    return np.array(values, np.int64 if all(isinstance(x, Integral) for x in values) else float)

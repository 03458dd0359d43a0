"""Resistances and current-flow centralities. NetworkX's `dtype` and `solver` are ignored."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

import networkx as nx
import torch
from torch import Tensor

from torchflow import electrical
from torchflow.graph import Graph
from torchflow.integrations.nx.graphs import (
    get_node_indices,
    read_graph,
    reject_if,
    set_weights,
    to_node_dict,
)
from torchflow.kernels.incidence import apply_incidence

Nodes = Iterable[Hashable]


def resistance_distance(
    G: Any, nodeA: Any = None, nodeB: Any = None, weight: Any = None, invert_weight: bool = True
) -> Any:
    _require_nodes(G)
    if not _is_connected(G):
        raise nx.NetworkXError("Graph G must be strongly connected.")
    for name, node in {"A": nodeA, "B": nodeB}.items():
        if node is not None and node not in G:
            raise nx.NetworkXError(f"Node {name} is not in graph G.")
    g = _read_conductances(G, weight, invert_weight)
    endpoints = get_node_indices(g, [node for node in (nodeA, nodeB) if node is not None])
    all_nodes = torch.arange(g.num_nodes, device=g.device)
    if len(endpoints) == 2:
        pairs = endpoints[:, None]
    else:
        pairs = torch.cartesian_prod(endpoints if len(endpoints) else all_nodes, all_nodes).T
    resistance = electrical.effective_resistance(g, pairs)
    if len(endpoints) == 2:
        return resistance.item()
    rows = [to_node_dict(g, row) for row in resistance.view(-1, g.num_nodes)]
    return rows[0] if len(endpoints) else dict(zip(g.labels, rows, strict=True))


def effective_graph_resistance(G: Any, weight: Any = None, invert_weight: bool = True) -> float:
    _require_nodes(G)
    if not _is_connected(G):
        return float("inf")
    return electrical.total_resistance(_read_conductances(G, weight, invert_weight)).item()


def current_flow_closeness_centrality(
    G: Any, weight: Any = None, dtype: Any = float, solver: str = "lu"
) -> dict[Hashable, float]:
    if len(G) <= 1:
        return dict.fromkeys(G, 1.0)
    g = _read_connected_graph(G, weight)
    return to_node_dict(g, electrical.current_flow_closeness(g))


def current_flow_betweenness_centrality(
    G: Any, normalized: bool = True, weight: Any = None, dtype: Any = float, solver: str = "full"
) -> dict[Hashable, float]:
    g, scale = _read_simple_graph(G, weight, normalized)
    reject_if(normalized and len(G) == 1, "a normalised betweenness on one node")
    return to_node_dict(g, 2 * scale * electrical.current_flow_betweenness(g, normalized=False))


def edge_current_flow_betweenness_centrality(
    G: Any, normalized: bool = True, weight: Any = None, dtype: Any = float, solver: str = "full"
) -> dict[Hashable, float]:
    g, scale = _read_simple_graph(G, weight, normalized)
    return _to_edge_dict(G, scale * electrical.edge_current_flow_betweenness(g, normalized=False))


def current_flow_betweenness_centrality_subset(
    G: Any,
    sources: Nodes,
    targets: Nodes,
    normalized: bool = True,
    weight: Any = None,
    dtype: Any = float,
    solver: str = "lu",
) -> dict[Hashable, float]:
    g, scale = _read_simple_graph(G, weight, normalized)
    reject_if(normalized and len(G) == 1, "a normalised betweenness on one node")
    reject_if(len(G) == 2, "a subset betweenness on two nodes")
    currents = _sum_edge_currents(g, sources, targets).repeat(2)
    throughput = currents.new_zeros(g.num_nodes).index_add_(0, g.edges.flatten(), currents)
    return to_node_dict(g, scale * throughput / 2 + 1 / (2 - g.num_nodes))


def edge_current_flow_betweenness_centrality_subset(
    G: Any,
    sources: Nodes,
    targets: Nodes,
    normalized: bool = True,
    weight: Any = None,
    dtype: Any = float,
    solver: str = "lu",
) -> dict[Hashable, float]:
    g, scale = _read_simple_graph(G, weight, normalized)
    return _to_edge_dict(G, scale * _sum_edge_currents(g, sources, targets) / 2)


def _require_nodes(graph: Any) -> None:
    if not len(graph):
        raise nx.NetworkXError("Graph G must contain at least one node.")


def _read_conductances(graph: Any, weight: Any, invert: bool) -> Graph:
    g, values = read_graph(graph, weight)
    reject_if(not all(0 < value < math.inf for value in values), "weights outside (0, inf)")
    return set_weights(g, [1 / value for value in values] if invert else values)


def _read_connected_graph(graph: Any, weight: Any) -> Graph:
    if not _is_connected(graph):
        raise nx.NetworkXError("Graph not connected.")
    return _read_conductances(graph, weight, invert=False)


def _is_connected(graph: Any) -> bool:
    return nx.is_connected(graph, backend="networkx")


def _read_simple_graph(graph: Any, weight: Any, normalized: bool) -> tuple[Graph, float]:
    """Return the graph for a betweenness, and NetworkX's normalization factor."""
    # NetworkX counts a current on each loop, and ignores the weights of a multigraph's edges.
    reject_if(graph.is_multigraph() or nx.number_of_selfloops(graph), "loops or multigraphs here")
    g, n = _read_connected_graph(graph, weight), len(graph)
    reject_if(normalized and n == 2, "a normalised betweenness on two nodes")
    return g, 1 / ((n - 1) * (n - 2) if normalized and n > 2 else 2)


def _sum_edge_currents(g: Graph, sources: Nodes, targets: Nodes) -> Tensor:
    """Return each edge's absolute current, summed over all (source, target) unit currents."""
    source_nodes, target_nodes = get_node_indices(g, sources), get_node_indices(g, targets)
    nodes, column = torch.cat((source_nodes, target_nodes)).unique(return_inverse=True)
    inflow = (torch.arange(g.num_nodes, device=g.device)[:, None] == nodes).double()
    differences = apply_incidence(g.edges, electrical.solve(g, inflow, rtol=1e-10))
    total = torch.zeros_like(g.weight)
    target_differences = differences[:, column[len(source_nodes) :]]
    for source in column[: len(source_nodes)].tolist():
        total += (differences[:, source, None] - target_differences).abs().sum(1)
    return g.weight * total


def _to_edge_dict(graph: Any, values: Tensor) -> dict[Hashable, float]:
    """Key `values` by edge, with the two nodes in reverse Cuthill-McKee order as in NetworkX."""
    rank = {node: i for i, node in enumerate(nx.utils.reverse_cuthill_mckee_ordering(graph))}
    keys = ((u, v) if rank[u] <= rank[v] else (v, u) for u, v in graph.edges())
    return dict(zip(keys, values.tolist(), strict=True))

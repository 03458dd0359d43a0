"""Connectivity: subgraphs, spanning forests and bottleneck weights."""

import torch
from torch import Tensor

from torchflow.graph import Graph
from torchflow.graph.components import label_components

INDEX_RANGE = 2**32  # a key has its cost above these bits, and its edge within them
MAX_KEY = 2**63 - INDEX_RANGE


def create_graph(edges: Tensor, weight: Tensor, num_nodes: int) -> Graph:
    """Return the graph of the (2, m) `edges` without validating them."""
    return Graph(edges.contiguous(), weight, num_nodes, range(num_nodes))


def select_edges(graph: Graph, index: Tensor, weight: Tensor | None = None) -> Graph:
    """Return the subgraph of the edges `index`, with their entries of `weight` if given."""
    weight = graph.weight if weight is None else weight
    edges = torch.stack([endpoint[index] for endpoint in graph.edges])
    return create_graph(edges, weight[index], graph.num_nodes)


def count_components(graph: Graph, mask: Tensor | None = None) -> int:
    """Return the number of components of a non-empty graph, on the edges in `mask` if given."""
    return int(label_components(graph.pattern, graph.weight if mask is None else mask).max()) + 1


def find_bottleneck(graph: Graph, num_components: int) -> float:
    """Return a weight w such that the edges of at least w connect all `num_components`.

    It is within a factor 100 of the largest such w, for weights up to about 1.
    """
    min_weight, floor = float(graph.weight.min()), 1e-2
    while floor > min_weight and count_components(graph, graph.weight >= floor) > num_components:
        floor /= 100
    return max(floor, min_weight)


def find_min_forest(graph: Graph, cost: Tensor) -> Tensor:
    """Return the (m,) mask of a minimum spanning forest of a loop-free graph (Borůvka).

    `cost` is float64, or float32 and non-negative. The lowest index breaks ties.
    """
    m, edges, size = len(cost), graph.edges, graph.num_nodes
    index = torch.arange(m, device=cost.device)
    if cost.dtype == torch.float32:  # its bits have the order of its values
        key = index.add(cost.view(torch.int32), alpha=INDEX_RANGE)
    else:
        key = torch.empty_like(index).scatter_(0, cost.argsort(stable=True), index * INDEX_RANGE)
        key += index
    in_forest = cost.new_zeros(m + 1, dtype=torch.bool)  # the last entry is for nodes with no edge
    label = nodes = torch.arange(size, device=cost.device)
    while len(key):
        best_key = torch.full_like(nodes, MAX_KEY + m)
        for endpoint in edges:
            best_key.scatter_reduce_(0, endpoint, key, "amin")
        best = best_key.remainder_(INDEX_RANGE)
        in_forest.index_fill_(0, best, True)
        parent = label[graph.edges[:, best.clamp(max=m - 1)]].sum(0).sub_(nodes)
        root = _find_roots(torch.where(best < m, parent, nodes), nodes)
        label, edges = root[label], root[edges]
        external = (edges[0] != edges[1]).nonzero()[:, 0]
        key, edges = key[external], edges[:, external]
    return in_forest[:m]


def _find_roots(parent: Tensor, nodes: Tensor) -> Tensor:
    """Return each node's root, where every tree ends in a loop or in a cycle of two nodes."""
    root = torch.where(parent[parent] == nodes, parent.minimum(nodes), parent)
    while True:
        root = root[root]
        previous = root[root]
        if (root := previous[previous]).equal(previous):
            return root

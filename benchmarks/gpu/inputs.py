"""Generated inputs on a device, in float64."""

from functools import cache

import torch
from torch import Tensor

import torchflow as tf
from torchflow.benchmarks.families import FAMILIES
from torchflow.graph import generators

EDGES_PER_MOLECULE = 40


def create_molecules(edge_count: int) -> tf.Graph:
    """Return a batch of planar graphs of 10 to 24 nodes."""
    shapes = [generators.mesh(num_nodes) for num_nodes in range(10, 25)]
    graph_count = max(2, edge_count // EDGES_PER_MOLECULE)
    return tf.Graph.from_graphs([shapes[index % len(shapes)] for index in range(graph_count)])


@cache
def _generate_graph(family: str, edge_count: int) -> tf.Graph:
    return (FAMILIES | {"molecules": create_molecules})[family](edge_count)


def create_graph(family: str, edge_count: int, device: str) -> tf.Graph:
    g = _generate_graph(family, edge_count)
    return g.with_weight(g.weight.double()).to(device)


def create_demand(g: tf.Graph, column_count: int) -> Tensor:
    """Return an (n, `column_count`) normal block whose columns sum to 0 on each component."""
    b = torch.randn(g.num_nodes, column_count, dtype=torch.float64, device=g.device)
    label = g.components()
    sizes = label.bincount()[:, None]
    return b - (b.new_zeros(len(sizes), column_count).index_add_(0, label, b) / sizes)[label]

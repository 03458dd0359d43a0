from functools import partial

import networkx as nx
import pytest
import torch

from torchflow import InputError
from torchflow.graph import generators

FAMILIES = {  # each has 900 nodes, and this many edges per node
    "contrast": (partial(generators.grid, 30, 30, weights="contrast"), 1.93),
    "integer": (partial(generators.grid, 9, 10, 10, weights="integer"), 2.69),
    "image": (partial(generators.image, 30, 30), 1.93),
    "mesh": (partial(generators.mesh, 900), 3),
    "road": (partial(generators.road, 900), 1.13),
    "knn": (partial(generators.knn, 900), 6.3),
    "power_law": (partial(generators.power_law, 900), 4.9),
    "tree": (partial(generators.tree, 900), 1),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_families_are_simple_connected_and_seeded(device, family):
    make, density = FAMILIES[family]
    g = make(device=device)
    graph = g.to_networkx()
    assert (g.num_nodes, g.device) == (900, device)
    assert g.num_edges == pytest.approx(900 * density, rel=0.05)
    assert nx.is_connected(graph) and not graph.is_multigraph()
    assert nx.number_of_selfloops(graph) == 0 and g.weight.min() > 0
    assert (make().to_scipy() != g.to_scipy()).nnz == 0
    assert (make(seed=1).to_scipy() != g.to_scipy()).nnz > 0
    if family in ("mesh", "road"):
        assert nx.is_planar(graph)


def test_weights_have_the_requested_spread():
    weight = generators.grid(40, 40, weights="contrast", spread=1e12).weight
    assert 1e11 < weight.max() / weight.min() <= 1e12
    anisotropic = generators.grid(2, 2, weights="anisotropic", spread=4)
    assert anisotropic.weight.tolist() == [1, 0.25, 0.25, 1]


def test_power_law_and_path_degrees():
    assert generators.power_law(5000).edges.flatten().bincount().max() > 150
    assert generators.path(3).edges.tolist() == [[0, 1], [1, 2]]


def test_genrmf_flow_equals_minimum_layer(device):
    g, source, sink, reverse = generators.genrmf(3, 4, device=device)
    network = nx.DiGraph()
    for u, v, along, against in torch.vstack([g.edges, g.weight, reverse]).T.tolist():
        network.add_edges_from([(u, v, {"capacity": along}), (v, u, {"capacity": against})])
    layers = g.weight[reverse == 0].view(3, 9).sum(1)
    assert nx.maximum_flow_value(network, source, sink) == layers.min()


def test_uniform_grid_rejects_spread():
    with pytest.raises(InputError, match="spread=4 needs"):
        generators.grid(2, 2, spread=4)


@pytest.mark.parametrize(
    ("generate", "name"),
    [
        (lambda: generators.path(10**20), "num_nodes"),
        (lambda: generators.tree(5, seed=0.5), "seed"),
        (lambda: generators.knn(9, k=2.5), "k"),
        (lambda: generators.grid(2, 2, weights="contrast", spread="x"), "spread"),
        (lambda: generators.genrmf(2, 2, low=5, high=4), "low"),
    ],
)
def test_invalid_scalar_arguments(generate, name):
    with pytest.raises(InputError, match=f"{name} must be"):
        generate()

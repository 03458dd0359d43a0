import networkx as nx
import pytest
import torch

from tests.graphs import make_random_tensor
from torchflow.graph import Graph, generators
from torchflow.sparsifiers.forest import find_min_forest


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("decimals", [0, 6])
def test_min_forest_matches_networkx(device, dtype, decimals):
    parts = [generators.knn(80, 5, device=device), generators.path(200, device=device)]
    g = Graph.from_edges(*Graph.from_graphs(parts).edges, num_nodes=283)
    cost = make_random_tensor(device, g.num_edges).abs().round(decimals=decimals).to(dtype)
    cost[-199:] = torch.arange(199, device=device)  # one tree of depth 199
    reference = nx.Graph()
    reference.add_weighted_edges_from(zip(*g.edges.tolist(), cost.tolist(), strict=True))
    expected = nx.minimum_spanning_tree(reference)
    mask = find_min_forest(g, cost)
    assert int(mask.sum()) == expected.number_of_edges()
    assert float(cost[mask].double().sum()) == pytest.approx(expected.size("weight"))
    assert g.with_weight(mask.double()).components().equal(g.components())

"""Routing on a maximum spanning forest, against NetworkX's forest."""

import networkx as nx
import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchflow.flow.repair import route_on_forest


@given(seed=st.integers(0, 10**6), size=st.sampled_from([0, 1, 5, 60]), density=st.integers(0, 3))
def test_excess_is_routed_on_maximum_forest(backend, device, seed, size, density):
    rng = np.random.default_rng(seed)
    edges = rng.integers(0, size + 2, (2, density * size))  # the last two nodes are grounded
    weight, excess = 2.0 ** rng.integers(-3, 3, edges.shape[1]), rng.normal(size=size + 2)
    g = nx.MultiGraph()
    g.add_nodes_from(range(size + 1))
    g.add_weighted_edges_from(zip(*edges.clip(max=size), weight, strict=True))
    for component in map(list, nx.connected_components(g)):
        excess[component] -= excess[component].mean()

    inputs = (torch.as_tensor(each, device=device) for each in (edges, weight, excess[:size]))
    flow = route_on_forest(*inputs).cpu().numpy()
    outflow = np.bincount(edges[0], flow, size + 2) - np.bincount(edges[1], flow, size + 2)
    np.testing.assert_allclose(outflow[:size], excess[:size], atol=1e-12)
    assert weight[flow != 0].sum() == nx.maximum_spanning_tree(g).size("weight")


def test_deep_tree_gives_prefix_sums(backend, device):
    nodes = torch.arange(1001, device=device)
    ones = torch.ones(1000, dtype=torch.float64, device=device)
    flow = route_on_forest(torch.stack((nodes[:-1], nodes[1:])), ones, ones)
    assert torch.equal(flow, ones.cumsum(0))

import numpy as np
import pytest
import torch
from scipy.sparse import csgraph

from torchflow.flow.shortest_paths import ShortestPaths
from torchflow.graph import generators
from torchflow.kernels.incidence import apply_incidence_transpose


@pytest.mark.parametrize("version", ["__call__", "run_bellman_ford"])
def test_distances_match_scipy(device, version):
    g = generators.grid(12, 12, weights="integer", device=device)
    length, terminals = g.weight.double(), torch.tensor([[3], [130]], device=device)
    distance, flow = getattr(ShortestPaths(g.edges, 144, *terminals), version)(length)
    expected = csgraph.dijkstra(g.to_scipy(), indices=3)
    near = expected <= expected[130]
    assert np.array_equal(distance.cpu().numpy()[near], expected[near])
    assert flow.abs() @ length == expected[130]
    outflow = apply_incidence_transpose(g.edges, flow, 144)
    assert outflow[3] == 1 and outflow[130] == -1 and outflow.count_nonzero() == 2

import math

import numpy as np
import pytest
import torch
from scipy.sparse import csgraph

from torchflow import kernels
from torchflow.flow.path_trees import PathTrees


@pytest.mark.parametrize("source_count", [1, 3, 35])
@pytest.mark.parametrize("use_triton", [False, True])
def test_trees_match_scipy(device, use_triton, source_count):
    """The arcs include loops, parallel ones, a hub, and cycles of length 0."""
    backend = kernels.Backend()
    if use_triton:
        backend = pytest.importorskip("torchflow.kernels._triton.backend").TritonBackend()
    rng, size = np.random.default_rng(source_count), 12
    tail, head = np.c_[rng.integers(size - 1, size=(2, 24)), [range(6), [7] * 6]]
    length = rng.choice([0, 0, 1e-30, 0.5, 1, 3, math.inf], len(tail))
    sources = rng.integers(size, size=source_count)
    dense = np.full((size, size), np.inf)
    np.minimum.at(dense, (tail, head), length)
    expected = csgraph.dijkstra(csgraph.csgraph_from_dense(dense, np.inf), indices=sources).T

    def convert(*arrays):
        return [torch.tensor(each, device=device) for each in arrays]

    trees = PathTrees(*convert(tail, head), size, *convert(sources), backend)
    distance = trees.compute_distances(*convert(length, *np.indices(expected.shape)))
    np.testing.assert_allclose(distance.cpu(), expected, rtol=1e-14)
    nodes, columns = np.isfinite(expected).nonzero()
    counts, arcs = trees.trace_paths(*convert(nodes, columns))
    for node, column, path in zip(nodes, columns, arcs.split(counts.tolist()), strict=True):
        path = path.cpu().numpy()
        assert [node, *tail[path]] == [*head[path], sources[column]]
        assert length[path].sum() == pytest.approx(expected[node, column], rel=1e-14, abs=0)

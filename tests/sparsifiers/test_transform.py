import pytest
import torch

import torchflow as tf
from tests.sparsifiers.cases import assert_tight, compute_exact_eps, make_complete_graph

Sparsify = pytest.importorskip("torchflow.integrations.pyg", exc_type=ImportError).Sparsify
geometric = pytest.importorskip("torch_geometric.data")


def make_data(size, device):
    data = make_complete_graph(size, device).to_pyg()
    data.x = torch.ones(size, 3, device=device)
    data.edge_attr = data.edge_index.T.double()
    return data


def assert_valid_sparsifier(before, after):
    assert torch.equal(after.edge_attr, after.edge_index.T.double())
    assert torch.equal(after.x, before.x)
    assert_tight(after.spectral_eps, compute_exact_eps(*map(tf.Graph.from_pyg, (before, after))))


def test_edge_attributes_are_subset(device):
    data = make_data(20, device)
    data.edge_names = [tuple(arc) for arc in data.edge_index.T.tolist()]
    sparse = Sparsify(eps=0.5)(data)
    assert_valid_sparsifier(data, sparse)
    assert sparse.edge_names == [tuple(arc) for arc in sparse.edge_index.T.tolist()]
    assert sparse.num_edges < 200 < data.num_edges and sparse.spectral_eps <= 0.5


def test_batch_to_data_list(device):
    samples = [make_data(size, device) for size in (15, 4, 20)]
    batch = geometric.Batch.from_data_list(samples)
    parts = Sparsify(num_edges=50)(batch).to_data_list()
    assert [part.num_edges for part in parts] == [100, 12, 100]
    for before, after, untouched in zip(samples, parts, batch.to_data_list(), strict=True):
        assert_valid_sparsifier(before, after)
        assert torch.equal(untouched.edge_index, before.edge_index)

"""The encoding transforms, against PyG's own and whatever else is in a graph's batch."""

import runpy
from pathlib import Path

import networkx as nx
import pytest
import torch

import torchflow as tf
from torchflow.graph import generators

pyg = pytest.importorskip("torchflow.integrations.pyg", exc_type=ImportError)

from torch_geometric import transforms  # noqa: E402
from torch_geometric.data import Batch, Data  # noqa: E402
from torch_geometric.utils import to_dense_batch  # noqa: E402


def convert_to_data(graph, device):
    g = graph if isinstance(graph, tf.Graph) else tf.Graph.from_networkx(graph)
    return Data(torch.ones(g.num_nodes, 2), g.to_edge_index()[0]).to(device)


@pytest.fixture
def graphs(device):
    """Return graphs with symmetries, equal components, isolated nodes and fewer than k nodes."""
    fragments = nx.disjoint_union_all([nx.path_graph(4), nx.empty_graph(1), nx.path_graph(4)])
    shapes = nx.cycle_graph(6), nx.empty_graph(1), fragments, nx.star_graph(5), nx.path_graph(2)
    return [convert_to_data(each, device) for each in (*shapes, nx.petersen_graph())]


@pytest.mark.parametrize(
    "transform",
    [
        pyg.AddLaplacianEigenvectorPE(3, values_attr_name="eigenvalues"),
        pyg.AddLaplacianEigenvectorPE(12, None, normalization=None),
        pyg.AddRandomWalkPE(4),
        pyg.AddResistanceMatrix(130, fill_value=-1),
        pyg.ResistanceRewiring(3),
    ],
    ids=["eigenvectors", "appended", "walks", "resistances", "rewiring"],
)
@pytest.mark.parametrize("other_size", [9, 130])  # which takes the batch off the direct path
def test_result_does_not_depend_on_the_batch(device, graphs, transform, other_size):
    other = convert_to_data(generators.path(other_size), device)
    batch = transform(Batch.from_data_list([other, *graphs]))
    expected = [transform(data) for data in graphs]
    for actual, data in zip(batch.to_data_list()[1:], expected, strict=True):
        torch.testing.assert_close(actual.to_dict(), data.to_dict())
    assert Batch.from_data_list(expected).num_graphs == len(graphs)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_encodings_agree_with_pyg(device):
    data = convert_to_data(generators.mesh(20), "cpu")
    for name, attribute in (
        ("AddLaplacianEigenvectorPE", "laplacian_eigenvector_pe"),
        ("AddRandomWalkPE", "random_walk_pe"),
    ):
        expected = getattr(transforms, name)(5)(data)[attribute]
        actual = getattr(pyg, name)(5)(data.clone().to(device))[attribute].cpu()
        signs = (actual * expected).sum(0).sign().where(expected.any(0), 1)
        torch.testing.assert_close(actual, expected * signs, rtol=0, atol=1e-5)


def test_integer_features_do_not_truncate_the_encoding(graphs):
    data = graphs[0]
    data.x = torch.arange(6, device=data.x.device)
    x = pyg.AddRandomWalkPE(2, attr_name=None)(data).x
    assert x.tolist() == [[node, 0, 0.5] for node in range(6)]


@pytest.mark.parametrize("fill_value", [0, torch.inf])
def test_resistance_matrix_follows_to_dense_batch(graphs, fill_value):
    batch = Batch.from_data_list(graphs)
    transform = pyg.AddResistanceMatrix(fill_value=fill_value, disconnected_value=-1)
    matrices, is_node = transform(batch).resistance_matrix, to_dense_batch(batch.x, batch.batch)[1]
    assert (matrices[~(is_node[:, None] & is_node[:, :, None])] == fill_value).all()
    assert matrices[2, 1, :9].tolist() == pytest.approx([1, 0, 1, 2, -1, -1, -1, -1, -1])
    with pytest.raises(tf.InputError, match="max_num_nodes is 9, but a graph has 10"):
        pyg.AddResistanceMatrix(9)(batch)


def test_example_learns_mutag(data, monkeypatch):
    path = Path(__file__).parents[2] / "examples" / "mutag_encodings.py"
    monkeypatch.setattr("sys.argv", [str(path), str(data / "tu" / "MUTAG"), "--epochs", "10"])
    result = runpy.run_path(str(path))
    assert result["accuracy"] > result["majority"]

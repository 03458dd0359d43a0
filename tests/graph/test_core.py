import copy
import math
import pickle
from fractions import Fraction
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchflow import Graph, InputError

edge_lists = st.lists(
    st.tuples(st.integers(0, 6), st.integers(0, 6), st.integers(0, 9)), max_size=20
)


def build_graph(triples, device, num_nodes=8):
    u, v, w = np.array(triples, dtype=np.int64).reshape(-1, 3).T
    return Graph.from_edges(u, v, w / 4, num_nodes=num_nodes, device=device)


def to_dense_adjacency(g):
    return g.adjacency().to_dense().cpu().numpy()


@given(edge_lists)
def test_matrices_match_networkx(device, triples):
    reference = nx.MultiGraph()
    reference.add_nodes_from(range(8))
    reference.add_weighted_edges_from((u, v, w / 4) for u, v, w in triples)
    g = build_graph(triples, device)
    laplacian = nx.laplacian_matrix(reference).toarray()
    incidence = g.incidence().to_dense()
    np.testing.assert_array_equal(to_dense_adjacency(g), nx.to_numpy_array(reference))
    np.testing.assert_array_equal(g.laplacian().to_dense().cpu(), laplacian)
    np.testing.assert_array_equal((incidence.T * g.weight @ incidence).cpu(), laplacian)


@given(edge_lists)
def test_conversions_round_trip(device, triples):
    g = build_graph(triples, device)
    with torch.device("meta"):
        copies = [
            Graph.from_edges(*g.to_edges(), num_nodes=8),
            Graph.from_edge_index(*g.to_edge_index(), num_nodes=8),
            Graph.from_scipy(g.to_scipy()),
            Graph.from_scipy(sp.coo_matrix(g.to_scipy())),
            Graph.from_sparse(g.to_sparse()),
            Graph.from_sparse(to_dense_adjacency(g)),
            Graph.from_networkx(g.to_networkx()),
            Graph.from_graphs([g, g]).to_graphs()[1],
        ]
    for other in [*copies, pickle.loads(pickle.dumps(g)), copy.deepcopy(g)]:
        np.testing.assert_array_equal(to_dense_adjacency(other), to_dense_adjacency(g))


@given(edge_lists)
def test_components_match_scipy(device, triples):
    g = build_graph(triples, device)
    labels = g.components().cpu().numpy()
    expected = sp.csgraph.connected_components(to_dense_adjacency(g))[1]
    np.testing.assert_array_equal(labels[:, None] == labels, expected[:, None] == expected)
    assert "pattern" not in vars(copy.deepcopy(g))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_torch_csr_is_accepted(device):
    matrix = torch.tensor([[0, 2.0], [2, 1]], device=device)
    g = Graph.from_sparse(matrix.to_sparse_csr())
    assert g.adjacency().to_dense().equal(matrix)


def test_incidence_sign(device):
    g = Graph.from_edges([2], [0], device=device)
    assert g.incidence().to_dense().tolist() == [[-1, 0, 1]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_laplacian_splits_into_graph_and_shift(device, dtype):
    rng = np.random.default_rng(0)
    upper = sp.triu(sp.random_array((40, 40), density=0.2, rng=rng, dtype=dtype), 1)
    expected = np.where(np.arange(40) % 4 == 0, 0.5, 0).astype(dtype)
    matrix = sp.csgraph.laplacian(upper + upper.T) + sp.diags_array(expected)
    g, shift = Graph.from_laplacian(matrix.tocsr(), device=device)
    np.testing.assert_allclose(shift.cpu(), expected, rtol=1e-4)  # so the zeros are exact
    np.testing.assert_array_equal(to_dense_adjacency(g), (upper + upper.T).toarray())
    np.testing.assert_allclose(g.to_laplacian(shift).to_dense().cpu(), matrix.toarray(), rtol=1e-5)
    with pytest.raises(InputError, match="positive"):
        Graph.from_laplacian(-matrix)


def test_networkx_labels_and_attributes():
    graph = nx.MultiGraph([("a", (1, 2), {"weight": 2}), ("a", (1, 2), {"capacity": 5})])
    graph.add_node(frozenset())
    g = Graph.from_networkx(graph)
    assert g.labels == ["a", (1, 2), frozenset()]
    assert g.weight.tolist() == [2, 1]
    assert Graph.from_networkx(graph, "capacity").weight.tolist() == [math.inf, 5]
    assert Graph.from_networkx(nx.Graph([(9, 4), (4, 7)])).labels == [4, 7, 9]
    with pytest.raises(InputError, match="no edge has the attribute 'length'"):
        Graph.from_networkx(graph, "length")


def test_from_pyg_keeps_batch_and_ignores_edge_attr(device):
    data = SimpleNamespace(
        edge_index=torch.tensor([[0, 1, 2, 3], [1, 0, 3, 2]], device=device),
        edge_attr=torch.full((4,), 7.0, device=device),
        batch=torch.tensor([0, 0, 1, 1, 1], device=device),
        num_nodes=5,
    )
    g = Graph.from_pyg(data)
    assert g.weight.tolist() == [1, 1]
    assert [part.num_nodes for part in g.to_graphs()] == [2, 3]


def test_from_graphs_promotes_weights_and_sets_batch(device):
    unweighted = Graph.from_edges([0], [1], num_nodes=3)
    batch = Graph.from_graphs([unweighted, Graph.from_edges([1], [0], [2**60 + 1])], device=device)
    assert batch.edges.tolist() == [[0, 4], [1, 3]]
    assert batch.weight.tolist() == [1, 2**60 + 1]
    assert (batch.batch.tolist(), batch.num_graphs) == ([0, 0, 0, 1, 1], 2)


def test_unusual_arrays_convert_exactly():
    read_only = np.array([0.1, 0.2], dtype=">f8")[::-1]
    read_only.flags.writeable = False
    g = Graph.from_edges(np.array([0, 1], np.uint32), range(1, 3), read_only)
    assert g.weight.tolist() == [0.2, 0.1]
    assert Graph.from_edges([0.0], [1.0], [Fraction(1, 3)]).weight.tolist() == [1 / 3]
    assert Graph.from_edges([], []).num_nodes == 0


def test_weights_may_change_in_place(device):
    g = Graph.from_edges([0, 1], [1, 2], [1.0, 1.0], device=device)
    assert g.components().unique().numel() == 1
    g.weight[0] = 0
    assert g.components().unique().numel() == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], [1]), "one entry per edge"),
        (([0], [-1]), "negative node"),
        (([0.5], [1]), "integers"),
        (([math.inf], [1]), "integers"),
        ((["a"], ["b"]), "array of numbers"),
        (([0], [1], [math.nan]), "NaN at row 0"),
        (([0], [1], [1j]), "complex"),
        (([0], [1], [1, 2]), "one row per edge"),
        (([0], [3]), "at least 4"),
    ],
)
def test_invalid_edges_raise(arguments, message):
    with pytest.raises(InputError, match=message):
        Graph.from_edges(*arguments, num_nodes=3)

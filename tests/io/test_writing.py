import math
from collections import Counter

import networkx as nx
import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchflow import Graph, InputError, read, read_flow_problem, write
from torchflow.graph import generators

NAMES = [
    "g.csv",
    "g.tsv.bz2",
    "g.txt",
    "g.graph.gz",
    "g.mtx",
    "g.gr",
    "g.gset",
    "g.npz",
    "g.npz.xz",
]
nodes = st.integers(0, 3)
weights = st.sampled_from(
    [st.integers(-2, 2**60), st.integers(1, 3), st.floats(-9, 1e30), st.just(math.inf)]
)
edges = weights.flatmap(lambda w: st.lists(st.tuples(nodes, nodes, w), max_size=7))
texts = st.text(" \t\n,;|\"'#%=-.{}01aé", max_size=3) | st.sampled_from(["source", "target"])


def sum_edge_weights(g, names):
    total = Counter()
    for (u, v), weight in zip(g.edges.T.tolist(), g.weight.tolist(), strict=True):
        total[frozenset((names[u], names[v]))] += weight
    return dict(total)


@pytest.mark.parametrize("name", NAMES)
@given(rows=edges, isolated=st.booleans())
def test_write_round_trips_or_raises(tmp_path, device, name, rows, isolated):
    u, v, w = ([row[i] for row in rows] for i in range(3))
    g = Graph.from_edges(u, v, w, num_nodes=4 + isolated, device=device)
    path = tmp_path / name
    path.write_bytes(b"old")
    try:
        write(g, path)
    except InputError:
        assert "npz" not in name
        assert [p.read_bytes() for p in tmp_path.iterdir()] == [b"old"]
        return
    restored, expected = read(path), sum_edge_weights(g, range(5))
    assert restored.num_nodes == g.num_nodes
    exact = name != "g.gr" and not g.weight.is_floating_point()  # float sums depend on order
    assert sum_edge_weights(restored, range(5)) == (
        expected if exact else pytest.approx(expected, rel=1e-14)
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("weights", ["uniform", "integer"])
def test_grid_round_trips(tmp_path, name, weights):
    g = generators.grid(3, 4, weights=weights)
    write(g, tmp_path / name)
    with torch.device("meta"):
        restored = read(tmp_path / name)
    np.testing.assert_allclose(restored.to_scipy().toarray(), g.to_scipy().toarray(), rtol=1e-15)


@pytest.mark.parametrize("name", ["g.csv", "g.tsv", "g.txt"])
@settings(max_examples=100)
@given(labels=st.lists(texts, min_size=3, max_size=3, unique=True), weighted=st.booleans())
def test_special_labels_round_trip_or_raise(tmp_path, name, labels, weighted):
    graph = nx.path_graph(labels)
    nx.set_edge_attributes(graph, 2, "weight" if weighted else "other")
    try:
        write(graph, tmp_path / name)
    except InputError as error:
        assert "labels" in str(error)
        return
    restored = read(tmp_path / name)
    assert sum_edge_weights(restored, list(map(str, restored.labels))) == sum_edge_weights(
        Graph.from_networkx(graph), labels
    )


def test_write_escapes_formulas(tmp_path):
    write(nx.Graph([("=SUM(A1)", "'+1")]), tmp_path / "g.csv")
    assert (tmp_path / "g.csv").read_text() == 'source,target\n"\'=SUM(A1)","\'\'+1"\n'
    assert read(tmp_path / "g.csv").labels == ["=SUM(A1)", "'+1"]


def test_archive_preserves_all_fields(tmp_path, device):
    labelled = Graph.from_networkx(nx.MultiGraph([((0, "a"), 2**70), (2**70, (0, "a"))]))
    image = Graph.from_grid(torch.eye(2), mask=[[1, 1], [0, 1]], device=device)
    zoned = image.with_fields(zones=torch.arange(3, device=device) < 1)
    for g in (labelled, image, Graph.from_graphs([image, image]), zoned):
        write(g, tmp_path / "g.npz")
        restored = read(tmp_path / "g.npz", device=g.device)
        assert (restored.labels, restored.num_graphs) == (g.labels, g.num_graphs)
        for field in ("edges", "weight", "batch", "grid", "zones"):
            torch.testing.assert_close(getattr(restored, field), getattr(g, field), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["p.max", "p.npz"])
def test_flow_problem_round_trips(tmp_path, name):
    problem = generators.genrmf(2, 3)
    write(problem, tmp_path / name)
    restored = read_flow_problem(tmp_path / name)
    assert (restored.source, restored.sink) == (0, 11)
    assert restored.graph.edges.equal(problem.graph.edges)
    assert restored.graph.weight.equal(problem.graph.weight)
    assert restored.reverse_capacity.equal(problem.reverse_capacity)


def test_scipy_and_networkx_read_output(tmp_path):
    g = generators.road(50)
    write(g, tmp_path / "g.mtx")
    write(g, tmp_path / "g.txt")
    assert (scipy.io.mmread(tmp_path / "g.mtx", spmatrix=False) != g.to_scipy()).nnz == 0
    graph = nx.read_weighted_edgelist(tmp_path / "g.txt", nodetype=int)
    assert nx.utils.graphs_equal(graph, g.to_networkx())


@pytest.mark.parametrize(
    ("name", "message"),
    [("g.graphml", "no writable format"), ("g.max", "terminals"), ("no/g.csv", "does not exist")],
)
def test_write_rejects_invalid_path(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        write(generators.path(2), tmp_path / name)
    assert not list(tmp_path.iterdir())

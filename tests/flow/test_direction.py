"""Arcs are directed whatever their values, and a NetworkX graph's nodes are its labels."""

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
import torch

import torchflow as tf
from tests.flow.checks import assert_certified
from tests.optional import require_pyg
from torchflow.graph import generators

TWO_WAY_PATH = [[0, 1, 1, 2], [1, 0, 2, 1]]


def make_arc_input(form, arcs, capacity):
    """Return `g` and `weight` for the row-major `arcs`."""
    size = int(arcs.max()) + 1
    if form == "edge_index":
        return arcs, capacity
    if form == "torch":
        return capacity.new_zeros(size, size).index_put(tuple(arcs), capacity).to_sparse(), None
    if form == "pyg":
        data = require_pyg().data
        return data.Data(edge_index=arcs, edge_weight=capacity, num_nodes=size), None
    matrix = sp.csr_array((capacity.numpy(force=True), tuple(arcs.numpy(force=True))))
    if form == "scipy":
        return matrix, None
    return nx.from_scipy_sparse_array(matrix, create_using=nx.DiGraph), None


@pytest.mark.parametrize("form", ["edge_index", "torch", "pyg", "scipy", "networkx"])
@pytest.mark.parametrize("reverse", [1_000_008, 1_000_000, 999_999])
def test_nearly_symmetric_arcs_are_directed(device, form, reverse):
    arcs = torch.tensor([[0, 1], [1, 0]], device=device)
    g, weight = make_arc_input(form, arcs, arcs.new_tensor([1_000_000, reverse]))
    result = tf.max_flow(g, 0, 1, weight=weight)
    assert result.exact == 1_000_000 and result.flow.tolist() == [1_000_000, 0]
    assert tf.max_flow(g, 1, 0, weight=weight).exact == reverse


@pytest.mark.parametrize("form", ["edge_index", "torch", "pyg"])
@pytest.mark.parametrize("method", ["combinatorial", "electrical", "mwu", "paths"])
def test_gradient_is_per_arc(device, form, method):
    capacity = torch.tensor([1.0, 1, 2, 2], device=device, requires_grad=True)
    g, weight = make_arc_input(form, torch.tensor(TWO_WAY_PATH, device=device), capacity)
    tf.max_flow(g, 0, 2, weight=weight, method=method).value.backward()
    assert capacity.grad.tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("reverse", [1.001, 1 + 1e-7, 1.0])
def test_concurrent_flow_is_continuous_at_symmetry(device, reverse):
    arcs = torch.tensor(TWO_WAY_PATH, device=device)
    result = tf.concurrent_flow(arcs, [0, 2], [2, 0], weight=[1, reverse, 2, 2])
    assert float(result.value) == pytest.approx(1)
    assert result.flow.shape == (4, 2) and (result.flow >= 0).all()


@pytest.mark.parametrize("method", ["mwu", "paths"])
def test_undirected_methods_accept_only_symmetric_arcs(device, method):
    # 0 -> 1 is listed twice, and 2 -> 2 is a loop.
    arcs = torch.tensor([[0, 1, 2, 1, 0, 2, 2, 0], [1, 0, 1, 2, 1, 2, 0, 2]], device=device)
    capacity, rounds = np.array([1.0, 3, 5, 5, 2, 9, 4, 4]), []
    result = tf.max_flow(arcs, 2, 0, weight=capacity, method=method, callback=rounds.append)
    assert_certified(
        result, arcs, capacity, 0 * capacity, np.arange(3) == 2, np.arange(3) == 0, 0.1
    )
    assert result.bound == 7 and rounds[0].weights.shape == (8,)
    capacity[1] += 1e-9
    with pytest.raises(tf.InputError, match=r"3\.0 from 0 to 1 and 3\.000000001 in reverse"):
        tf.max_flow(arcs, 2, 0, weight=capacity, method=method)


def test_max_flow_accepts_flow_problem(device, data):
    problem = tf.read_flow_problem(data / "maxflow" / "random_max_flow7.dat.gz", device=device)
    assert tf.max_flow(problem).exact == 124


def test_arguments_override_flow_problem(device):
    problem = generators.genrmf(2, 3, device=device)
    g, source, sink, reverse = problem
    expected = tf.max_flow(g, source, sink, reverse_capacity=reverse).exact
    assert tf.max_flow(problem).exact == expected > 0
    assert tf.max_flow(problem, sink, source).exact == 0
    assert tf.max_flow(problem, weight=2 * g.weight).exact == 2 * expected
    with pytest.raises(tf.InputError, match="source and sink are required"):
        tf.max_flow(g)


@pytest.mark.parametrize(
    "labels", [[1, 2, 3, 4, 5], [4, 3, 2, 1, 0], list("vwxyz"), [(0, i) for i in range(5)]]
)
def test_networkx_nodes_are_labels(labels):
    graph = nx.Graph()
    graph.add_weighted_edges_from(zip(labels, labels[1:], [1, 2, 4, 8], strict=False))
    first, second, third, fourth, _ = labels
    assert tf.max_flow(graph, second, third).exact == 2
    assert tf.max_flow(graph, [first, third], fourth).exact == [1, 4]
    assert tf.max_flow(graph, {first, third}, fourth).exact == 4
    mask = np.array([label == third for label in tf.Graph.from_networkx(graph).labels])
    assert tf.max_flow(graph, mask, fourth).exact == 4
    assert float(tf.concurrent_flow(graph, [second], third).value) == pytest.approx(2)
    resistance = tf.effective_resistance(graph, [(second, third), (third, fourth)])
    assert resistance.tolist() == pytest.approx([0.5, 0.25])


def test_networkx_labels_in_tensors_and_unknown_labels():
    graph = nx.DiGraph([(10, 20, {"capacity": 3}), (20, 30, {"capacity": 5})])
    assert tf.max_flow(graph, torch.tensor([10, 20]), np.int64(30)).exact == [3, 5]
    with pytest.raises(tf.InputError, match="source contains 0, which is not a node"):
        tf.max_flow(graph, 0, 30)

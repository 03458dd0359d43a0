"""A graph's weights follow in-place updates of the tensors that it was built from."""

import copy
import pickle

import pytest
import torch

import torchflow as tf
from tests.optional import require_pyg
from torchflow import Graph


def make_arcs(like):
    return torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]], device=like.device)


def build_from_pyg(weight):
    data = require_pyg().data
    arcs = make_arcs(weight)
    batch = arcs.new_zeros(3)
    return Graph.from_pyg(data.Data(edge_index=arcs, edge_weight=weight, batch=batch, num_nodes=3))


def build_from_arcs(weight):
    return Graph.from_edge_index(make_arcs(weight), weight)


ARC_WEIGHTS, MATRIX = [1.0, 1, 4, 4], [[0.0, 1, 0], [1, 0, 4], [0, 4, 0]]
BUILDERS = {
    "edge_index": (ARC_WEIGHTS, build_from_arcs),
    "symmetrize": (ARC_WEIGHTS, lambda w: Graph.from_edge_index(make_arcs(w), w, symmetrize="sum")),
    "pyg": (ARC_WEIGHTS, build_from_pyg),
    "dense": (MATRIX, Graph.from_sparse),
    "sparse": (MATRIX, Graph.from_sparse),
    "scalar": (3.0, lambda w: Graph.from_edges(*make_arcs(w), w)),
    "with_weight": (3.0, lambda w: Graph.from_edges(*make_arcs(w)).with_weight(w)),
    "union": (ARC_WEIGHTS, lambda w: Graph.from_graphs([build_from_arcs(w)] * 2)),
    "grid": ([[1.0, 2, 3]], lambda w: Graph.from_grid(w, values="conductance")),
}


def make_source(name, device):
    source = torch.tensor(BUILDERS[name][0], dtype=torch.float64, device=device)
    return source.to_sparse() if name == "sparse" else source


def compute_resistance(g):
    return tf.effective_resistance(g, [(0, 2)]).sum()


@pytest.mark.parametrize("name", BUILDERS)
def test_weights_follow_parameter(device, name):
    parameter, build = torch.nn.Parameter(make_source(name, device)), BUILDERS[name][1]
    g = build(parameter)
    before = compute_resistance(g)
    (first_gradient,) = torch.autograd.grad(before, parameter)
    with torch.no_grad():
        parameter.mul_(2)
    after = compute_resistance(g)
    (second_gradient,) = torch.autograd.grad(after, parameter)
    torch.testing.assert_close(after, before / 2)
    torch.testing.assert_close(second_gradient.to_dense(), first_gradient.to_dense() / 4)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("inference", [False, True])
def test_weights_follow_constant_tensor(device, name, inference):
    with torch.inference_mode(inference):
        source = make_source(name, device)
        g = BUILDERS[name][1](source)
        before = g.weight.clone()
        source.mul_(2)
        assert g.weight.equal(2 * before)


def test_updates_that_bypass_autograd(device):
    parameter = torch.nn.Parameter(torch.tensor(ARC_WEIGHTS, device=device))
    with torch.no_grad():
        (g,) = Graph.from_graphs([build_from_arcs(parameter)]).to_graphs()
    parameter.data.mul_(3)
    assert g.weight.tolist() == [3, 12] and g.weight.requires_grad


def test_constant_weights_can_be_trained_directly(device):
    g = build_from_arcs(torch.tensor(ARC_WEIGHTS, device=device))
    g.weight.mul_(2).requires_grad_()
    compute_resistance(g).backward()
    assert g.weight.grad.tolist() == pytest.approx([-1 / 4, -1 / 64])
    assert copy.deepcopy(g).weight.tolist() == [2, 8]


def test_grid_follows_parameters_of_values_function(device):
    scale = torch.ones((), device=device, requires_grad=True)
    g = Graph.from_grid(torch.ones(1, 2, device=device), values=lambda a, b: scale * (a + b))
    scale.data.mul_(2)
    assert g.weight.tolist() == [4]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("name", ["edge_index", "dense", "union", "grid"])
def test_copy_follows_copied_parameter(device, clone, name):
    parameter = torch.nn.Parameter(make_source(name, device))
    g = BUILDERS[name][1](parameter)
    copied_graph, copied_parameter = clone((g, parameter))
    copied_parameter.data.mul_(2)
    assert copied_graph.weight.equal(2 * g.weight)


def test_invalid_updates_raise(device):
    weight, matrix = make_source("edge_index", device), make_source("dense", device)
    from_arcs, from_matrix = build_from_arcs(weight), Graph.from_sparse(matrix)
    weight[0] = matrix[0, 2] = 9
    with pytest.raises(tf.InputError, match="opposite arcs disagree"):
        compute_resistance(from_arcs)
    with pytest.raises(tf.InputError, match="sparsity pattern has changed"):
        compute_resistance(from_matrix)

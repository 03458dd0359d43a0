"""An optional job, since torch-sparse is slow to build: see docs/integrations.md."""

import pytest
import torch

import torchflow as tf
from tests.graphs import make_edge_case_graph, make_random_tensor

SparseTensor = pytest.importorskip("torch_sparse").SparseTensor
from torchflow.integrations.torch_sparse import to_sparse_tensor  # noqa: E402


def test_round_trip_with_gradients(device):
    g, b = make_edge_case_graph(0, 30, device), make_random_tensor(device, 30)
    g.weight.add_(1).requires_grad_()
    matrix = to_sparse_tensor(g)
    assert isinstance(matrix, SparseTensor)
    torch.testing.assert_close(matrix.to_dense(), g.adjacency().to_dense())
    torch.testing.assert_close(to_sparse_tensor(matrix).to_dense(), matrix.to_dense())
    losses = [tf.pagerank(each, tf.solve(each, b)).square().sum() for each in (matrix, g)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, g.weight) for loss in losses))


def test_edge_results_become_entries(device):
    arcs = torch.tensor([[2, 1, 1, 0], [1, 2, 0, 1]], device=device)
    matrix = SparseTensor.from_edge_index(arcs, sparse_sizes=(4, 4))
    resistance = to_sparse_tensor(matrix, tf.effective_resistance(matrix))
    torch.testing.assert_close(resistance.to_dense(), matrix.to_dense())
    demand = arcs.new_tensor([1.0, 0, -1, 0])
    flow = to_sparse_tensor(matrix, tf.electrical_flow(matrix, demand).flow, flow=True)
    torch.testing.assert_close(flow.sum(1), demand.float())
    with pytest.raises(tf.InputError, match="2 edges"):
        to_sparse_tensor(matrix, [1, 2, 3])


def test_directed_matrix_keeps_direction(device):
    dense = torch.tensor([[0, 3.0, 1], [0, 0, 2], [5, 0, 0]], device=device)
    matrix = SparseTensor.from_dense(dense)
    assert tf.max_flow(matrix, 0, 2).exact == 3
    with pytest.raises(tf.InputError, match="symmetrize"):
        tf.effective_resistance(matrix)
    diffused = tf.diffusion_matrix(tf.Graph.from_sparse(matrix, symmetrize="sum"), 2)
    torch.testing.assert_close(to_sparse_tensor(diffused) @ dense, diffused @ dense)

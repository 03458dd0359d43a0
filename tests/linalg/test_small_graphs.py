"""The Numba and Triton kernels for small graphs equal their torch definitions."""

import networkx as nx
import pytest
import torch

import torchflow as tf
from benchmarks.gpu.counting import use_cuda_path
from tests.graphs import make_edge_case_graph, make_random_tensor
from torchflow.dispatch import Target
from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.linalg import small_matrices
from torchflow.linalg.small_constants import WeightStatus
from torchflow.linalg.small_eigenpairs import DenseLaplacians
from torchflow.linalg.small_graphs import SmallGraphs, get_graph_tensors


@pytest.fixture
def triton_target():
    pytest.importorskip("triton")
    return Target.TRITON


def create_batch(device, max_size):
    """Return graphs with repeated eigenvalues, equal components, loops and zero weights."""
    shapes = nx.disjoint_union(nx.path_graph(2), nx.path_graph(2)), nx.empty_graph(1)
    graphs = [tf.Graph.from_networkx(each, device=device) for each in shapes]
    graphs.append(tf.Graph.from_networkx(nx.cycle_graph(4), device=device))
    graphs.append(make_edge_case_graph(3, max_size, device))
    return SmallGraphs.from_tensors(get_graph_tensors(tf.Graph.from_graphs(graphs), None))


@pytest.mark.parametrize("has_shift", [False, True])
def test_triton_inverses_and_labels(device, triton_target, has_shift):
    graphs = create_batch(device, 18 if has_shift else 11)
    adjacency = graphs.build_adjacency()[0]
    shift = graphs.pad(0.5 * (graphs.rank % 7 == 1).double()) if has_shift else None
    torch.testing.assert_close(
        small_matrices.invert_laplacians(adjacency, graphs.sizes, shift, triton_target),
        small_matrices.invert_laplacians(adjacency, graphs.sizes, shift),
        rtol=1e-11,
        atol=1e-11,
    )
    label = small_matrices.label_components(adjacency, graphs.sizes, triton_target)
    assert label.equal(small_matrices.label_components(adjacency, graphs.sizes))


@pytest.mark.parametrize(("is_normalized", "skip_null_space"), [(False, False), (True, True)])
@pytest.mark.parametrize("kernel", ["numba", "triton"])
def test_eigenpair_kernels(device, request, kernel, is_normalized, skip_null_space):
    if kernel == "numba":
        graphs, target = create_batch("cpu", 50), Target.CPU_COMPILED
    else:
        graphs = create_batch(device, 5 if device.type == "cpu" else 31 + 70 * is_normalized)
        target = request.getfixturevalue("triton_target")
    adjacency = graphs.build_adjacency(has_loops=True)[0]
    inputs = (
        adjacency,
        small_matrices.label_components(adjacency, graphs.sizes),
        graphs.sizes,
        is_normalized,
    )
    actual, expected = (
        DenseLaplacians(*inputs, each).compute_eigenpairs(graphs.width - 1, skip_null_space)
        for each in (target, Target.TENSOR_OPS)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    ("edges", "weight", "batch", "status"),
    [
        ([[0, 3], [1, 2]], [1, 2], [0, 0, 2, 2, 2], WeightStatus.POSITIVE),
        ([[0, 3], [1, 2]], [1, 0], [0, 0, 2, 2, 2], WeightStatus.ZERO),
        ([[0, 3], [1, 2]], [1, -1], [0, 0, 2, 2, 2], WeightStatus.UNSUPPORTED),
        ([[0, 3], [1, 2]], [0, torch.nan], [0, 0, 2, 2, 2], WeightStatus.UNSUPPORTED),
        ([[0, 3], [1, 2]], [0, 1e-40], [0, 0, 2, 2, 2], WeightStatus.UNSUPPORTED),
        ([[0, 3], [1, 5]], [1, 1], [0, 0, 2, 2, 2], WeightStatus.UNSUPPORTED),
        ([[0, 3], [-1, 2]], [1, 1], [0, 0, 2, 2, 2], WeightStatus.UNSUPPORTED),
        ([[0, 3], [2, 2]], [1, 1], [0, 0, 2, 2, 2], WeightStatus.UNSUPPORTED),
        ([[0, 3], [1, 2]], [1, 1], [0, 0, 2, 2, 1], WeightStatus.UNSUPPORTED),
        ([[0, 3], [1, 2]], [1, 1], [0, 0, 2, 2, 3], WeightStatus.UNSUPPORTED),
    ],
)
def test_batches_are_checked(device, triton_target, edges, weight, batch, status):
    edges, batch = torch.tensor(edges, device=device), torch.tensor(batch, device=device)
    weight = torch.tensor(weight, dtype=torch.float64, device=device)
    for target in (triton_target, Target.TENSOR_OPS):
        rank, sizes, width, actual = small_matrices.rank_nodes(edges, weight, batch, 5, 3, target)
        assert actual is status
        if status is not WeightStatus.UNSUPPORTED:
            assert (rank.tolist(), sizes.tolist(), width) == ([0, 1, 0, 1, 2], [2, 0, 3], 3)


@pytest.mark.parametrize("contrast", [1, 1e13])
def test_solves_on_small_graphs(device, triton_target, contrast):
    """Dense inverses give the CPU's result, or leave it to the sparse solver."""
    g = tf.Graph.from_graphs([make_edge_case_graph(size, size, "cpu") for size in (1, 9, 6)])
    weight = (g.weight / contrast ** (torch.arange(g.num_edges) % 2).double()).requires_grad_()
    b, shift = make_random_tensor("cpu", 16, 2), (torch.arange(16) == 12).double()
    expected = tf.solve(g, b, weight=weight, shift=shift)
    with use_cuda_path(device.type):
        operator = LaplacianOperator(g.to(device), weight.to(device), shift.to(device))
        actual = operator.solve(b.to(device), 1e-8).x.cpu()
        gradient = torch.autograd.grad(actual, weight, b)
    assert (operator.setups.system is not None) == (contrast > 1)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-8)
    if contrast == 1:
        torch.testing.assert_close(gradient, torch.autograd.grad(expected, weight, b))

"""The incidence products of each backend, against the dense incidence matrix."""

import pytest
import torch

from tests.graphs import make_edge_case_graph, make_random_tensor
from torchflow import kernels
from torchflow.kernels import incidence


@pytest.fixture(params=["torch", "compiled", "interpreted Triton"])
def g(request, device, force_multithreading):
    backend = kernels.select_backend(device, 2**40)
    if request.param == "torch":
        backend = kernels.Backend()
    elif request.param == "interpreted Triton":
        backend = pytest.importorskip("torchflow.kernels._triton.backend").TritonBackend()
    graph = make_edge_case_graph(3, 100, device)
    with kernels.override_backend(backend):
        yield graph


@pytest.mark.parametrize("columns", [(), (1,), (5,), (37,)])
def test_incidence_products(g, columns):
    matrix = g.incidence().double().to_dense()
    x = make_random_tensor(g.device, g.num_nodes, *columns)
    flow = make_random_tensor(g.device, 2 * g.num_edges, *columns)[::2]
    difference = incidence.apply_incidence(g.edges, x)
    outflow = incidence.apply_incidence_transpose(g.edges, flow, g.num_nodes)
    torch.testing.assert_close(difference, matrix @ x)
    torch.testing.assert_close(outflow, matrix.T @ flow)

    bound_kernels = [
        incidence.bind_incidence(g.edges, x, difference),
        incidence.bind_incidence_transpose(g.edges, difference, outflow),
    ]
    x.square_()
    kernels.chain_kernels(bound_kernels)()
    torch.testing.assert_close(outflow, matrix.T @ (matrix @ x))


@pytest.mark.parametrize("width", [1, 37])
def test_sketch_products(g, width):
    matrix, (u, v) = g.incidence().double().to_dense(), g.edges
    x, y = make_random_tensor(g.device, 2, g.num_nodes, width)
    gains = make_random_tensor(g.device, 2, g.num_edges)
    difference = matrix @ x - gains[0, :, None] * y[u] + gains[1, :, None] * y[v]
    squares = incidence.compute_relaxed_squares(g.edges, gains, x, y)
    torch.testing.assert_close(squares, difference.square().sum(1))

    is_negated = difference < 0
    sign_bits = (is_negated.long() << torch.arange(width, device=g.device)).sum(1)
    outflow = incidence.sum_signed_flows(g.edges, gains[0], sign_bits, x.shape)
    torch.testing.assert_close(outflow, matrix.T @ (gains[0, :, None] * (1 - 2 * is_negated)))

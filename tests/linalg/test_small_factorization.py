"""The direct path for one small graph on the CPU, against dense algebra."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchflow as tf
from torchflow.graph import generators
from torchflow.linalg.host_solver import HostSolver
from torchflow.linalg.small_factorization import SmallFactorization


def factorize_graph(g, shift=None):
    shift = torch.zeros(g.num_nodes).double() if shift is None else shift
    return HostSolver.from_method(SmallFactorization, g.edges, g.weight.double(), shift)


@given(st.integers(0, 2**31), st.sampled_from([2, 9, 60, 300]), st.booleans())
def test_solution_matches_pseudoinverse(seed, size, is_shifted):
    generator = torch.Generator().manual_seed(seed)
    extra = torch.randint(size, (2, 2 * size), generator=generator)  # with loops and repeats
    edges = torch.cat((generators.path(size).edges, extra), 1)
    weight = torch.rand(edges.shape[1], generator=generator).double() + 0.01
    g = tf.Graph.from_edges(*edges, weight * 1e14 ** (seed % 3 - 1))
    shift = is_shifted * g.weight[:size] * (torch.arange(size) % 5 == 0)
    b = torch.randn(size, 3, generator=generator).double() * torch.tensor([1, 0, 1e-9])
    solution = factorize_graph(g, shift).solve_block(b, 1e-8)
    matrix = g.laplacian().to_dense() + shift.diag()
    expected = torch.linalg.pinv(matrix, rtol=1e-12, hermitian=True) @ b
    assert ((solution.x - expected).norm(dim=0) <= 1e-9 * expected.norm(dim=0)).all()
    assert (solution.residual <= 1e-8).all()


@pytest.mark.parametrize("size", [6, 400])
@pytest.mark.parametrize("shift", [0.0, 1.0])
def test_disconnected_graph_matches_pseudoinverse(size, shift):
    g = generators.path(size)
    is_kept = ~torch.isin(torch.arange(size - 1), torch.tensor([1, 2]))  # node 2 is isolated
    g, shifts = g.with_weight(g.weight.double() * is_kept), torch.zeros(size).double()
    shifts[0] = shift
    b = torch.randn(size, 2, generator=torch.Generator().manual_seed(0)).double()
    matrix = g.laplacian(shifts).to_dense()
    expected = torch.linalg.pinv(matrix, rtol=1e-12, hermitian=True) @ b
    torch.testing.assert_close(factorize_graph(g, shifts).solve_block(b, 1e-6).x, expected)


def test_unproved_solve_falls_back():
    g = tf.Graph.from_edges([0, 1, 2], [1, 2, 3], [1, 1e-11, 1])
    b = torch.tensor([[1.0], [-1], [1], [-1]]).double()
    assert factorize_graph(g).solve_block(b, 1e-8) is None
    torch.testing.assert_close(tf.solve(g, b)[:, 0], torch.tensor([1.0, 0, 0, -1]).double())


def test_fallback_uses_the_weights_of_its_setup():
    g = generators.path(3)
    first, second = torch.ones(2, 2, dtype=torch.float64)
    solver = tf.LaplacianSolver(g, weight=first)
    solver.update(second)
    first.fill_(5)
    x = solver.solve(torch.tensor([1.0, 0, -1]).double(), rtol=0).x
    torch.testing.assert_close(x, torch.tensor([1.0, 0, -1]).double())

"""Elimination and direct solves on each backend, against dense algebra."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchflow as tf
from tests.graphs import (
    build_dense_laplacian,
    make_edge_case_graph,
    make_random_tensor,
    solve_exactly,
)
from torchflow import kernels
from torchflow.graph import generators
from torchflow.kernels import Csr, Laplacian
from torchflow.linalg.direct.selection import create_direct_solver, create_nested_dissection_solver
from torchflow.linalg.elimination import eliminate_low_degree_nodes


def make_laplacian(g, shift):
    pattern = g.pattern
    values = g.weight.double()[pattern.edge]
    return Laplacian(Csr(pattern.indptr, pattern.indices, values, g.num_nodes), shift)


@pytest.mark.parametrize("compiled", [False, True])
@given(seed=st.integers(0, 10**6), size=st.sampled_from([1, 3, 20, 150]), shifted=st.booleans())
def test_elimination_with_direct_solver(device, compiled, seed, size, shifted):
    backend = kernels.select_backend(device, 2**40) if compiled else kernels.Backend()
    g = make_edge_case_graph(seed, size, device)
    shift = make_random_tensor(device, size, seed=seed).sub(1).clamp(min=0) * shifted
    dense = torch.tensor(build_dense_laplacian(g, shift), device=device)
    b = dense @ make_random_tensor(device, size, 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "dense_size", 0)
        elimination = eliminate_low_degree_nodes(make_laplacian(g, shift), backend)
    buffers = elimination.bind_buffers(4, backend)
    buffers.b.copy_(b)
    buffers.substitute_forward()
    create_direct_solver(elimination.core, backend).bind_solve(
        buffers.core_b.clone(), buffers.core_x, backend
    )()
    buffers.substitute_backward()
    torch.testing.assert_close(dense @ buffers.x, b, atol=1e-9, rtol=0)


def test_cholesky_with_extreme_weight_ratio():
    g = generators.grid(8, 100, weights="contrast", spread=1e30)
    shift, b = torch.zeros(800, dtype=torch.float64), make_random_tensor("cpu", 800).abs()
    shift[350] = 1
    with kernels.override_backend(kernels.select_backend(g.device, 2**40)):
        solver = tf.LaplacianSolver(g, shift=shift)
        np.testing.assert_allclose(solver.solve(b).x, solve_exactly(g, shift, b), rtol=1e-9)
    assert "levels=800," in repr(solver)


@pytest.mark.parametrize("spread", [1, 1e4, 1e20])
def test_superlu_rejects_ill_conditioned_matrix(spread):
    g = generators.grid(25, 25, weights="contrast", spread=spread)
    shift, b = torch.zeros(625, dtype=torch.float64), make_random_tensor("cpu", 625).abs()
    shift[0] = 1
    solver = pickle.loads(pickle.dumps(tf.LaplacianSolver(g, shift=shift)))
    np.testing.assert_allclose(solver.solve(b).x, solve_exactly(g, shift, b), rtol=1e-7)
    assert ("levels=625," in repr(solver)) == (spread < 1e20)


@given(st.integers(0, 10**6), st.sampled_from([1, 45, 300]))
def test_nested_dissection_solution(seed, size):
    parts = [make_edge_case_graph(seed, size, "cpu"), generators.mesh(size + 9, seed=seed)]
    g, backend = tf.Graph.from_graphs(parts), kernels.select_backend(torch.device("cpu"), 2**40)
    shift = make_random_tensor("cpu", g.num_nodes, seed=seed).sub(2.5).clamp(min=0)
    dense = torch.tensor(build_dense_laplacian(g, shift))
    b = dense @ make_random_tensor("cpu", g.num_nodes, 4)
    x = b.clone()
    create_nested_dissection_solver(make_laplacian(g, shift), backend).bind_solve(x, x, backend)()
    torch.testing.assert_close(dense @ x, b, atol=1e-9, rtol=0)


def test_planar_graph_factorized_after_break_even(monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    g = generators.grid(120, 120)
    solver, b = tf.LaplacianSolver(g), make_random_tensor("cpu", g.num_nodes, 10)
    first, second = solver.solve(b), solver.solve(b)
    assert first.iterations > 5 and second.iterations == 1
    torch.testing.assert_close(first.x, second.x, atol=1e-5, rtol=0)


@pytest.mark.parametrize("create_solver", [create_direct_solver, create_nested_dissection_solver])
def test_high_fill_in_rejected(device, create_solver):
    for g in generators.grid(40, 40, 40), generators.power_law(20_000):
        matrix = make_laplacian(g.to(device), torch.zeros(g.num_nodes, device=device).double())
        assert create_solver(matrix, kernels.select_backend(device, 2**40)) is None


@pytest.mark.parametrize("create_solver", [create_direct_solver, create_nested_dissection_solver])
@pytest.mark.parametrize("thread_count", [2, 5])
def test_parallel_cholesky_solution(monkeypatch, create_solver, thread_count):
    graphs = [generators.mesh(30 + 7 * seed, seed=seed) for seed in range(20)]
    g, backend = tf.Graph.from_graphs(graphs), kernels.select_backend(torch.device("cpu"), 2**40)
    shift, b = (
        make_random_tensor("cpu", g.num_nodes).abs(),
        make_random_tensor("cpu", g.num_nodes, 4),
    )
    monkeypatch.setattr("torchflow.linalg.direct.cholesky.INTERRUPT_CHECK_INTERVAL", 3000)
    monkeypatch.setattr("torchflow.kernels._numba.launch.get_thread_count", lambda *_: thread_count)
    solver, x = create_solver(make_laplacian(g, shift), backend), torch.empty_like(b)
    solver.bind_solve(b, x, backend)()
    (ranges, (is_deferred, _)), _ = solver.phases
    assert len(ranges) == thread_count
    assert is_deferred.any()
    np.testing.assert_allclose(x, np.linalg.solve(build_dense_laplacian(g, shift), b), atol=1e-11)

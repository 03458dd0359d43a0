"""A sequence of reweighted solves against dense solves, and the flow methods built on it."""

from contextlib import nullcontext

import pytest
import torch

import torchflow as tf
from benchmarks.gpu.counting import use_cuda_path
from torchflow import kernels
from torchflow.benchmarks.families import create_grid_flow_problem
from torchflow.flow.reweighted_solver import ReweightedSolver
from torchflow.graph import generators

GRAPHS = {
    "grid": lambda: generators.grid(12, 12),
    "road": lambda: generators.road(400),  # low-degree nodes are eliminated
    "edgeless": lambda: generators.path(1),
}


@pytest.mark.parametrize("family", GRAPHS)
@pytest.mark.parametrize("is_cuda_path", [False, True])
def test_each_update_is_solved(device, force_multithreading, family, is_cuda_path):
    g, generator = GRAPHS[family]().to(device), torch.Generator(device).manual_seed(0)
    size = max(1, g.num_nodes - 3)  # the other nodes are grounded
    incidence = g.incidence().double().to_dense()[:, :size]
    problems = kernels.Segments(g.edges.new_zeros(size), 1)
    if is_cuda_path:
        pytest.importorskip("triton")
    with use_cuda_path(device.type) if is_cuda_path else nullcontext():
        backend = kernels.select_backend(device, 2**40)
        if is_cuda_path:
            backend.dense_size = 40
        solver = ReweightedSolver(g.edges, problems, backend)
        for spread in (0.1, 0.1, 3.0):  # only the last update needs new aggregates
            solver.conductance.log_normal_(0, spread, generator=generator)
            solver.shift.uniform_(0, 1e-3, generator=generator)
            solver.rhs.normal_(generator=generator)
            solver.update_matrix()
            iterations, has_converged = solver.solve_system(solver.x.new_full((1,), 1e-6), 100)
            matrix = incidence.T @ (solver.conductance[:, None] * incidence) + solver.shift.diag()
            assert has_converged and iterations <= 45
            assert (matrix @ solver.x - solver.rhs).abs().sum() <= 1.01e-6


def test_mwu_keeps_its_rate_through_a_long_transient(device):
    problem = create_grid_flow_problem(255, 255, device=device)
    result = tf.max_flow(*problem, method="mwu", eps=0.1)
    assert result.gap <= 0.1 and result.rounds <= 40


@pytest.mark.parametrize(("method", "eps"), [("electrical", 1e-6), ("mwu", 0.05)])
def test_batched_flows_on_cuda_path(device, method, eps):
    pytest.importorskip("triton")
    g, source, sink = create_grid_flow_problem(6, 6, device=device)
    weight = torch.stack((g.weight, g.weight.flip(0)), 1)
    expected = tf.max_flow(g, source, sink, weight=weight, method="combinatorial").value
    with use_cuda_path(device.type):
        result = tf.max_flow(g, source, sink, weight=weight, method=method, eps=eps)
    torch.testing.assert_close(result.value, expected, rtol=eps, atol=0)

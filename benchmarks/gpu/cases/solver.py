"""Laplacian solves, and CuPy's Jacobi CG on the same systems."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import torchflow as tf
from benchmarks.gpu.checks import (
    RTOL,
    check_residual,
)
from benchmarks.gpu.inputs import create_demand, create_graph
from benchmarks.gpu.registry import CASES
from benchmarks.gpu.runner import Case, Job, Record
from torchflow.benchmarks import require_condition

MAX_CUPY_ITERATIONS = 50_000


def create_solve(family: str, edge_count: int, device: str) -> Job:
    """Time conversion, setup and one solve, from edge tensors."""
    g = create_graph(family, edge_count, device)
    b = create_demand(g, 1)
    return Job(lambda: tf.solve(g.to_edges(), b, rtol=RTOL), lambda x: check_residual(g, x, b))


def create_repeated_solve(column_count: int, edge_count: int, device: str) -> Job:
    """Time a solve on a solver that has solved before."""
    g = create_graph("grid", edge_count, device)
    b, solver = create_demand(g, column_count), tf.LaplacianSolver(g)
    for _ in range(3):
        solver.solve(create_demand(g, column_count), rtol=RTOL)

    def check_result(solution: Any) -> Record:
        check_residual(g, solution.x, b)
        return {"iterations": solution.iterations}

    return Job(lambda: solver.solve(b, rtol=RTOL), check_result)


def create_update(edge_count: int, device: str) -> Job:
    """Time new weights, each within 10% of the graph's own, and one solve."""
    g = create_graph("mesh", edge_count, device)
    b, solver = create_demand(g, 1), tf.LaplacianSolver(g)

    def update_and_solve() -> tuple[Tensor, Tensor]:
        weight = g.weight * torch.empty_like(g.weight).uniform_(0.9, 1.1)
        solver.update(weight)
        return weight, solver.solve(b, rtol=RTOL).x

    return Job(update_and_solve, lambda pair: check_residual(g.with_weight(pair[0]), pair[1], b))


def create_solve_with_backward(edge_count: int, device: str) -> Job:
    g = create_graph("mesh", edge_count, device)
    b, weight = create_demand(g, 16), g.weight.clone().requires_grad_()

    def compute_gradient() -> tuple[Tensor, Tensor]:
        x = tf.solve(g, b, weight=weight)
        return x.detach(), torch.autograd.grad((x * b).sum(), weight)[0]

    def check_result(pair: tuple[Tensor, Tensor]) -> None:
        x, gradient = pair
        check_residual(g, x, b)
        expected = -(g.incidence() @ x).square().sum(1)
        require_condition(
            bool((gradient - expected).norm() <= 1e-6 * expected.norm()), "wrong gradient"
        )

    return Job(compute_gradient, check_result)


def create_cupy_solve(family: str, edge_count: int, device: str) -> Job:
    """Time CuPy from a CSR matrix that is already on the device, so its conversion is free."""
    import cupy
    from cupyx.scipy import sparse
    from cupyx.scipy.sparse.linalg import cg

    g = create_graph(family, edge_count, device)
    b, laplacian = create_demand(g, 1), g.laplacian()
    entries, indices = cupy.asarray(laplacian.values()), cupy.asarray(laplacian.indices().int())
    matrix = sparse.coo_matrix((entries, tuple(indices)), shape=tuple(laplacian.shape)).tocsr()
    options = {"rtol": RTOL, "maxiter": MAX_CUPY_ITERATIONS}

    def solve_system() -> Any:
        jacobi = sparse.diags(1 / matrix.diagonal(), format="csr")
        return cg(matrix, cupy.asarray(b[:, 0]), M=jacobi, **options)[0]

    return Job(
        solve_system, lambda x: check_residual(g, torch.from_dlpack(x).to(device)[:, None], b)
    )


EDGE_COUNTS = {
    "grid": 8_000_000,
    "power-law": 10_000_000,
    "mesh": 1_000_000,
    "3d-grid": 10_000_000,
    "road": 1_000_000,
}
CASES |= {
    **{
        f"{name}, {family}": Case(partial(create_job, family), edge_count)
        for family, edge_count in EDGE_COUNTS.items()
        for name, create_job in (("solve", create_solve), ("CuPy Jacobi CG", create_cupy_solve))
    },
    "solve, small mesh": Case(partial(create_solve, "mesh"), 10_000),
    "solve, 16 columns with backward": Case(create_solve_with_backward, 100_000),
    "LaplacianSolver, 1 column": Case(partial(create_repeated_solve, 1), 500_000),
    "LaplacianSolver, 64 columns": Case(partial(create_repeated_solve, 64), 500_000),
    "LaplacianSolver, large grid": Case(partial(create_repeated_solve, 1), 8_000_000),
    "LaplacianSolver, update": Case(create_update, 1_000_000),
}

"""Iterations on a sparse matrix, written once for SciPy, `torch.sparse` and CuPy."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse, special

from torchflow.benchmarks.task import Task
from torchflow.jit.thread_pool import map_in_threads

type Iteration = Callable[[Any, Any], Any]  # of a CSR matrix and a dense block, in one library
type Plan = tuple[Iteration, sparse.csr_array, np.ndarray]
MAX_CG_ITERATIONS = 50_000


def register_libraries(task: Task, method: str, create_plan: Callable[[Any], Plan]) -> None:
    """Register the plan of each problem as a baseline in each library. Planning is timed too."""
    task.register(f"SciPy {method}")(lambda problem: run_in_scipy(*create_plan(problem)))
    task.register(f"torch.sparse {method}", package="torch")(
        lambda problem, device: run_in_torch(*create_plan(problem), device)
    )
    task.register(f"CuPy {method}", needs_gpu=True)(
        lambda problem: run_in_cupy(*create_plan(problem))
    )


def run_in_scipy(iterate: Iteration, matrix: sparse.csr_array, x: np.ndarray) -> np.ndarray:
    """Each thread takes a range of the columns, since SciPy's products release the GIL."""
    if x.ndim == 1:
        return iterate(matrix, x)
    blocks = np.array_split(x, min(x.shape[1], torch.get_num_threads()), 1)
    return np.hstack(map_in_threads(partial(iterate, matrix), [(each.copy(),) for each in blocks]))


def run_in_torch(
    iterate: Iteration, matrix: sparse.csr_array, x: np.ndarray, device: str
) -> np.ndarray:
    arrays = matrix.indptr.astype("i4"), matrix.indices.astype("i4"), matrix.data, x
    indptr, indices, values, block = (torch.from_numpy(each).to(device) for each in arrays)
    with warnings.catch_warnings(action="ignore"):  # that CSR tensors are in beta
        operator = torch.sparse_csr_tensor(indptr, indices, values, matrix.shape)
    return iterate(operator, block).numpy(force=True)


def run_in_cupy(iterate: Iteration, matrix: sparse.csr_array, x: np.ndarray) -> np.ndarray:
    import cupy
    from cupyx.scipy.sparse import csr_matrix

    return iterate(csr_matrix(matrix), cupy.asarray(x, order="F")).get()  # as cuSPARSE needs


def solve_by_cupy_cg(matrix: sparse.csr_array, b: np.ndarray, rtol: float) -> np.ndarray:
    """Solve each column by CuPy's conjugate gradients, with the Jacobi preconditioner."""
    import cupy
    from cupyx.scipy.sparse import diags
    from cupyx.scipy.sparse.linalg import cg

    def solve_columns(operator: Any, block: Any) -> Any:
        diagonal = operator.diagonal()
        jacobi = diags(1 / cupy.where(diagonal > 0, diagonal, 1), format="csr")
        solve = partial(cg, operator, M=jacobi, rtol=rtol, maxiter=MAX_CG_ITERATIONS)
        return cupy.stack([solve(column)[0] for column in block.T], 1)

    return run_in_cupy(solve_columns, matrix, b)


def plan_heat_kernel(laplacian: sparse.csr_array, x: np.ndarray, t: float, rtol: float) -> Plan:
    """Return Chebyshev's expansion of exp(-tL) x, cut where its tail is below `rtol`."""
    degree = laplacian.diagonal()
    radius = (degree - laplacian @ degree / (2 * degree)).max()  # half of Merris's bound
    orders = np.arange(int(8 * np.sqrt(t * radius)) + 30)
    series = special.ive(orders, t * radius) * np.where(orders, 2, 1)
    coefficients = series[: max(2, (series[::-1].cumsum() > rtol).sum())].tolist()

    def sum_series(doubled_matrix: Any, block: Any) -> Any:
        previous, term = block, doubled_matrix @ block / 2
        total = coefficients[0] * previous + coefficients[1] * term
        for coefficient in coefficients[2:]:
            product = doubled_matrix @ term
            product -= previous
            previous, term = term, product
            total += coefficient * term
        return total

    return sum_series, (2 * sparse.eye_array(len(x)) - 2 / radius * laplacian).tocsr(), x

"""Laplacian systems, against every solver that Python can call."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import isqrt
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import cg, splu

import torchflow as tf
from torchflow.benchmarks import PublicFile, Task, families, map_on_cores, require_condition
from torchflow.benchmarks.families import FAMILIES
from torchflow.benchmarks.matrix_baselines import solve_by_cupy_cg
from torchflow.graph import generators

RTOL = 1e-8


class System(NamedTuple):
    matrix: sparse.csr_array
    b: np.ndarray  # (n, k), with zero sum on each component


class Solution(NamedTuple):
    x: np.ndarray
    iterations: int | None = None


def create_laplacian(g: tf.Graph) -> sparse.csr_array:
    adjacency = g.to_scipy().astype(float)
    matrix = (sparse.diags_array(adjacency.sum(1)) - adjacency).tocsr()
    return sparse.csr_array((matrix.data, matrix.indices.astype("i4"), matrix.indptr.astype("i4")))


def create_system(source: Callable[[Any], tf.Graph], columns: int, argument: Any) -> System:
    matrix = create_laplacian(source(argument))
    _, label = connected_components(matrix, directed=False)
    b = np.random.default_rng(0).normal(size=(len(label), columns))
    members = sparse.csr_array((np.ones(len(label)), (label, np.arange(len(label)))))
    return System(matrix, b - (members @ b / np.bincount(label)[:, None])[label])


def bind_system(source: Callable[[int], tf.Graph], columns: int) -> Callable[[int], System]:
    if isinstance(source, PublicFile):
        return replace(source, load=partial(create_system, source.load, columns))
    return partial(create_system, source, columns)


def check_answer(problem: System, answer: Solution | np.ndarray) -> dict[str, float] | None:
    """The true residual is within RTOL, or at the floor that rounding x to float64 sets."""
    answer = answer if isinstance(answer, Solution) else Solution(np.asarray(answer))
    require_condition(answer.x.shape == problem.b.shape, f"x must have the shape {problem.b.shape}")
    (matrix, b), norms = problem, partial(np.linalg.norm, axis=0)
    floor = 4 * np.finfo(float).eps * norms(matrix.diagonal()[:, None] * answer.x)
    residual = norms(b - matrix @ answer.x) / norms(b)
    allowed = np.clip(floor / norms(b), 1.05 * RTOL, 1e-3)
    require_condition((residual <= allowed).all(), f"the residual is {residual.max():.1e}")
    return {"iterations": answer.iterations} if answer.iterations else None


def solve_torchflow(problem: System, device: str) -> Solution:
    g, shift = tf.Graph.from_laplacian(problem.matrix, device=device)
    b = torch.from_numpy(problem.b).to(device)
    solution = tf.LaplacianSolver(g, shift=shift).solve(b, rtol=RTOL)
    return Solution(solution.x.cpu().numpy(), solution.iterations)


def solve_once(problem: System, device: str) -> Solution:
    """Call the function, which unlike a solver keeps no setup and counts no iterations."""
    g, shift = tf.Graph.from_laplacian(problem.matrix, device=device)
    x = tf.solve(g, torch.from_numpy(problem.b).to(device), shift=shift, rtol=RTOL)
    return Solution(x.cpu().numpy())


def solve_by_columns(solve: Callable[[np.ndarray], np.ndarray], block: np.ndarray) -> Solution:
    return Solution(np.array(map_on_cores(solve, list(np.ascontiguousarray(block.T)))).T)


def solve_preconditioned(problem: System, preconditioner: Any) -> Solution:
    return solve_by_columns(
        lambda b: cg(problem.matrix, b, rtol=RTOL, M=preconditioner)[0], problem.b
    )


def solve_apxchol(problem: System) -> Solution:
    from apxchol import factorize

    factor = factorize(problem.matrix.T, keep_factor=False)  # it reads CSC
    columns = np.ascontiguousarray(problem.b.T)  # one at a time, since it has its own threads
    return Solution(np.array([factor.solve(b, rtol=RTOL).x for b in columns]).T)


def ground_components(laplacian: sparse.csr_array) -> sparse.csc_matrix:
    """Ground one node of each component, which makes the matrix definite and keeps a solution."""
    _, label = connected_components(laplacian, connection="strong")
    node = np.empty(label.max() + 1, int)
    node[label] = np.arange(len(label))
    matrix = sparse.csc_matrix(laplacian.T, copy=True)
    if not matrix.diagonal()[node].all():
        return matrix + sparse.csc_matrix((np.ones(len(node)), (node, node)), matrix.shape)
    matrix[node, node] *= 2
    return matrix


def solve_superlu(problem: System) -> Solution:
    return Solution(splu(ground_components(problem.matrix)).solve(problem.b))


def solve_cholmod(problem: System) -> Solution:
    from sksparse.cholmod import cholesky

    solve = cholesky(ground_components(problem.matrix))
    x = solve(problem.b)
    residual = problem.b - problem.matrix @ x
    accurate = (np.linalg.norm(residual, axis=0) <= RTOL * np.linalg.norm(problem.b, axis=0)).all()
    if accurate:
        return Solution(x)
    x -= x.mean(0)  # reduces the rounding error
    return Solution(x + solve(problem.b - problem.matrix @ x))


def solve_jacobi_cg(problem: System) -> Solution:
    diagonal = problem.matrix.diagonal()
    return solve_preconditioned(
        problem, sparse.diags_array(1 / np.where(diagonal > 0, diagonal, 1))
    )


def solve_approx_chol(problem: System) -> Solution:
    from approx_chol import factorize

    return solve_preconditioned(problem, factorize(problem.matrix))


def solve_pyamg(method: str, problem: System) -> Solution:
    """Ground the matrix first, since CG stalls with a hierarchy of the singular one."""
    import pyamg

    grounded = System(sparse.csr_array(ground_components(problem.matrix).T), problem.b)
    hierarchy = getattr(pyamg, method)(grounded.matrix)
    return solve_preconditioned(grounded, hierarchy.aspreconditioner())


def solve_cupy(problem: System) -> Any:
    return solve_by_cupy_cg(problem.matrix, problem.b, RTOL)


GRAPHS = FAMILIES | {
    "luxembourg": PublicFile("road/luxembourg.osm.graph.gz", tf.read),
    "copter2": PublicFile("metis/copter2.graph.gz", tf.read),
    "email-Enron": PublicFile("snap/email-Enron.txt.gz", tf.read),
}


def list_public_files(*paths: str) -> dict[str, PublicFile]:
    return {path.split("/")[1].split(".")[0]: PublicFile(path, tf.read) for path in paths}


OTHERS = {
    "uneven-cliques": families.create_weighted_cliques,
    "small-world": families.create_small_world,
    "image, 8 neighbours": lambda m: generators.image(*[isqrt(m // 4)] * 2, neighbors=8, seed=2),
    "3d-contrast": lambda m: generators.grid(*[round((m / 3) ** (1 / 3))] * 3, weights="contrast"),
} | list_public_files(
    *(f"walshaw/{name}.graph.gz" for name in ("bcsstk33", "finan512", "fe_body", "t60k")),
    *(f"walshaw/{name}.graph.gz" for name in ("wing_nodal", "memplus", "4elt")),
    "snap/facebook_combined.txt.gz",
    "metis/PGPgiantcompo.graph.gz",
)
# Do not tune on these. The files are all the other meshes and networks of 10,000 edges or more.
HELD_OUT = {
    "tetrahedra": families.create_tetrahedral_mesh,
    "geometric": families.create_geometric_graph,
    "block-model": families.create_block_model,
    "honeycomb": families.create_honeycomb,
} | list_public_files(
    *(f"walshaw/{name}" for name in ("data.graph", "3elt.graph", "crack.graph.gz")),
    *("walshaw/fe_sphere.graph.gz", "metis/hep-th.graph", "snap/ca-GrQc.txt.gz"),
)


def create_solver_task(
    summary: str,
    columns: int,
    edges: list[int],
    graphs: Mapping[str, Any] = GRAPHS,
    solve: Callable[[System, str], Solution] = solve_torchflow,
) -> Task:
    task = Task(
        summary,
        inputs={name: bind_system(family, columns) for name, family in graphs.items()},
        size=lambda problem: sparse.triu(problem.matrix, 1).nnz,
        check=check_answer,
        edges=edges,
        covers=["Graph", "solve" if solve is solve_once else "LaplacianSolver"],
        read=partial(create_system, tf.read, columns),
        timeout=2.5 if columns == 1 else 6.0,
    )
    task.register("torchflow")(solve)
    task.register("apxchol")(solve_apxchol)
    task.register("CHOLMOD", package="scikit-sparse")(solve_cholmod)
    task.register("SuperLU", package="scipy")(solve_superlu)
    task.register("Jacobi CG", package="scipy")(solve_jacobi_cg)
    task.register("approx-chol")(solve_approx_chol)
    task.register("PyAMG RS")(partial(solve_pyamg, "ruge_stuben_solver"))
    task.register("PyAMG SA")(partial(solve_pyamg, "smoothed_aggregation_solver"))
    task.register("CuPy Jacobi CG", needs_gpu=True)(solve_cupy)
    return task


single = create_solver_task("Setup and one solve to 1e-8, from a SciPy Laplacian.", 1, [1_000_000])
block = create_solver_task("Setup and 32 solves to 1e-8, from a SciPy Laplacian.", 32, [300_000])
others = create_solver_task(
    "`single` on further graphs, most of them public.", 1, [1_000_000], OTHERS
)
small = create_solver_task(
    "`single` on smaller graphs.",
    1,
    [100, 10_000, 100_000],
    {name: FAMILIES[name] for name in ("mesh", "3d-grid", "road", "power-law")},
    solve_once,
)
held_out = create_solver_task(
    "`single` on ten graphs that were added after all tuning.", 1, [500_000], HELD_OUT, solve_once
)

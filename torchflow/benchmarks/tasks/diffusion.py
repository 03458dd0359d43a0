"""The heat kernel, PageRank, the lazy walk, diffusion matrices and the lowest eigenpairs."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import eigsh, expm_multiply

import torchflow as tf
from torchflow.benchmarks import PublicFile, Task, require_condition
from torchflow.benchmarks.families import FAMILIES
from torchflow.benchmarks.files import read_connected_graph
from torchflow.benchmarks.matrix_baselines import (
    Plan,
    plan_heat_kernel,
    register_libraries,
    run_in_scipy,
)
from torchflow.benchmarks.task import run_command
from torchflow.benchmarks.tasks.solver import create_laplacian

RTOL, RESTART, STEPS, TOP_K, PAIRS = 1e-8, 0.15, 50, 16, 8
FILES = {
    "copter2": "metis/copter2.graph.gz",
    "email-Enron": "snap/email-Enron.txt.gz",
    "facebook": "snap/facebook_combined.txt.gz",
    "luxembourg": "road/luxembourg.osm.graph.gz",
    "t60k": "walshaw/t60k.graph.gz",
    "wing_nodal": "walshaw/wing_nodal.graph.gz",
}


class DiffusionProblem(NamedTuple):
    adjacency: sparse.csr_array
    x: np.ndarray
    expected: np.ndarray  # SciPy's answer for the first column
    steps: int  # that a power iteration takes to come within RTOL of that


def create_walk_matrix(adjacency: sparse.csr_array) -> sparse.csr_array:
    return (adjacency @ sparse.diags_array(1 / adjacency.sum(0))).tocsr()


def convert_to_laplacian(adjacency: sparse.csr_array) -> sparse.csr_array:
    return (sparse.diags_array(adjacency.sum(1)) - adjacency).tocsr()


def run_scipy_heat(t: float, adjacency: sparse.csr_array, x: np.ndarray) -> np.ndarray:
    return run_in_scipy(expm_multiply, -t * convert_to_laplacian(adjacency), x)


def plan_power_iteration(adjacency: sparse.csr_array, x: np.ndarray, steps: int) -> Plan:
    def run_steps(matrix: Any, block: Any) -> Any:
        seeds = torch.where(block != 0) if isinstance(block, torch.Tensor) else block.nonzero()
        restart = RESTART * block[seeds]
        for _ in range(steps):
            block = matrix @ block
            block[seeds] += restart
        return block

    return run_steps, (1 - RESTART) * create_walk_matrix(adjacency), x


def run_power_iteration(adjacency: sparse.csr_array, x: np.ndarray) -> np.ndarray:
    return run_in_scipy(*plan_power_iteration(adjacency, x, 170))


def count_required_steps(adjacency: sparse.csr_array, seed: np.ndarray, limit: np.ndarray) -> int:
    matrix, x, steps = (1 - RESTART) * create_walk_matrix(adjacency), seed, 0
    while np.abs(x - limit).sum() > RTOL:
        x, steps = matrix @ x + RESTART * seed, steps + 1
    return steps


def plan_lazy_walk(adjacency: sparse.csr_array, x: np.ndarray) -> Plan:
    def run_steps(matrix: Any, block: Any) -> Any:
        for _ in range(STEPS):
            block = matrix @ block
        return block

    return run_steps, (create_walk_matrix(adjacency) + sparse.eye_array(len(x))) / 2, x


def create_diffusion_task(
    summary: str,
    diffusion_function: Any,
    reference: Any,
    columns: int,
    graphs: list[str],
    covers: str,
) -> Task:
    """From single nodes. The first column is checked by `reference`, and all for their mass."""

    def create_problem(source: Callable[[Any], tf.Graph], argument: Any) -> DiffusionProblem:
        adjacency = source(argument).to_scipy().astype(float)
        x = np.zeros((adjacency.shape[0], columns))
        x[np.random.default_rng(0).integers(len(x), size=columns), np.arange(columns)] = 1
        expected = reference(adjacency, x[:, 0])
        steps = (
            count_required_steps(adjacency, x[:, 0], expected)
            if reference is run_power_iteration
            else 0
        )
        return DiffusionProblem(adjacency, x, expected, steps)

    def check_answer(problem: DiffusionProblem, actual: np.ndarray) -> dict[str, float]:
        norm = 2 if covers == "heat_kernel" else 1
        error = float(np.linalg.norm(actual[:, 0] - problem.expected, norm))
        require_condition(
            error <= RTOL and np.allclose(actual.sum(0), 1), f"the error is {error:.1e}"
        )
        return {"error": error}

    def run_diffusion(problem: DiffusionProblem, device: str) -> np.ndarray:
        g = tf.Graph.from_scipy(problem.adjacency, device=device)
        return diffusion_function(g, torch.from_numpy(problem.x).to(device)).numpy(force=True)

    inputs: dict[str, Any] = {
        name: PublicFile(FILES[name], partial(create_problem, read_connected_graph))
        if name in FILES
        else partial(create_problem, FAMILIES[name])
        for name in graphs
    }
    task = Task(
        summary,
        inputs,
        size=lambda problem: problem.adjacency.nnz // 2,
        check=check_answer,
        edges=[300_000],
        covers=[covers],
        timeout=6,
        read=partial(create_problem, read_connected_graph),
    )
    task.register("torchflow")(run_diffusion)
    return task


def create_heat_task(t: float) -> Task:
    task = create_diffusion_task(
        f"exp(-{t:g} L) on 16 columns, to 1e-8.",
        partial(tf.heat_kernel, t=t),
        partial(run_scipy_heat, t),
        16,
        ["grid", "mesh", "t60k", "wing_nodal"],
        "heat_kernel",
    )
    register_libraries(
        task,
        "Chebyshev",
        lambda p: plan_heat_kernel(convert_to_laplacian(p.adjacency), p.x, t, RTOL),
    )
    return task


heat_1, heat_20 = create_heat_task(1), create_heat_task(20)
heat_1.register("SciPy expm_multiply")(lambda p: run_scipy_heat(1, p.adjacency, p.x))

pagerank = create_diffusion_task(
    "PageRank from 64 seeds, to 1e-8 in the 1-norm. The baselines are told the step count.",
    tf.pagerank,
    run_power_iteration,
    64,
    ["grid", "power-law", "copter2", "email-Enron", "facebook", "luxembourg"],
    "pagerank",
)
register_libraries(
    pagerank, "power iteration", lambda p: plan_power_iteration(p.adjacency, p.x, p.steps)
)

walk = create_diffusion_task(
    "50 steps of the lazy walk on 16 columns.",
    partial(tf.lazy_walk, steps=STEPS),
    lambda adjacency, x: run_in_scipy(*plan_lazy_walk(adjacency, x)),
    16,
    ["mesh", "wing_nodal"],
    "lazy_walk",
)
register_libraries(walk, "products", lambda p: plan_lazy_walk(p.adjacency, p.x))


def check_largest(g: tf.Graph, answer: tuple[torch.Tensor, torch.Tensor]) -> None:
    (_, columns), values = answer
    exact = run_power_iteration(g.to_scipy().astype(float), np.eye(1, g.num_nodes)[0])
    kept = values[columns == 0].sort().values.numpy()
    require_condition(
        np.allclose(kept, np.sort(exact)[-TOP_K:], atol=1e-5), "not the largest entries"
    )


matrix = Task(
    "The 16 largest PageRank values from every node, to 1e-5.",
    inputs={"mesh": FAMILIES["mesh"]},
    size=lambda g: g.num_edges,
    check=check_largest,
    edges=[100, 12_000],
    covers=["diffusion_matrix", "DiffusionRewiring"],
)


@matrix.register("torchflow")
def run_diffusion_matrix(g: tf.Graph, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    result = tf.diffusion_matrix(g.to(device), TOP_K, rtol=1e-5).cpu()
    return result.indices(), result.values()


@matrix.register("torchflow, transform")
def run_transform(g: tf.Graph) -> tuple[torch.Tensor, torch.Tensor]:
    from torchflow.integrations.pyg import DiffusionRewiring

    result = DiffusionRewiring(TOP_K)(g.to_pyg())
    return result.edge_index, result.edge_weight


@matrix.register("PyG GDC", package="torch-geometric")
def run_gdc(g: tf.Graph) -> tuple[torch.Tensor, torch.Tensor]:
    from torch_geometric.data import Data
    from torch_geometric.transforms import GDC

    options = {"method": "ppr", "alpha": RESTART}, {"method": "topk", "k": TOP_K, "dim": 0}
    data = Data(edge_index=g.to_edge_index()[0], num_nodes=g.num_nodes)
    result = GDC(None, "col", None, *options)(data)
    return result.edge_index, result.edge_attr


def check_pairs(problem: sparse.csr_array, answer: tuple[np.ndarray, np.ndarray]) -> None:
    values, vectors = answer
    residual = np.linalg.norm(problem @ vectors - vectors * values, axis=0)
    require_condition(
        (residual <= 1e-3 * values.max()).all() and values.min() < 1e-9, "not eigenpairs"
    )
    require_condition(np.allclose(vectors.T @ vectors, np.eye(PAIRS), atol=1e-6), "not orthonormal")


eigenpairs = Task(
    "The 8 lowest eigenpairs, from a SciPy Laplacian.",
    inputs={
        name: lambda edges, name=name: create_laplacian(FAMILIES[name](edges))
        for name in ("mesh", "3d-grid")
    },
    size=lambda problem: sparse.triu(problem, 1).nnz,
    check=check_pairs,
    edges=[100_000],
    covers=["lowest_eigenpairs"],
    read=lambda path: create_laplacian(read_connected_graph(path)),
)


@eigenpairs.register("torchflow")
def run_lowest_eigenpairs(problem: sparse.csr_array, device: str) -> tuple[np.ndarray, np.ndarray]:
    result = tf.lowest_eigenpairs(tf.Graph.from_laplacian(problem, device=device)[0], PAIRS)
    return result.values.numpy(force=True), result.vectors.numpy(force=True)


eigenpairs.register("SciPy shift-invert")(
    lambda problem: eigsh(problem, PAIRS, sigma=-1e-5, tol=1e-6)
)


def check_top(g: tf.Graph, value: float) -> None:
    start = np.full(g.num_nodes, 1 / g.num_nodes)
    require_condition(
        np.isclose(value, run_power_iteration(g.to_scipy().astype(float), start).max()), "wrong"
    )


diffuse = Task(
    "`torchflow diffuse FILE --top 1`, from writing the file to the end of the process.",
    inputs={"power-law": FAMILIES["power-law"]},
    size=lambda g: g.num_edges,
    check=check_top,
    edges=[100, 1_000_000],
    covers=["diffuse"],
)


@diffuse.register("torchflow")
def run_cli(g: tf.Graph, device: str) -> float:
    with tempfile.TemporaryDirectory() as directory:
        tf.write(g, path := Path(directory, "graph.npz"))
        return run_command("diffuse", path, "--top", 1, "--device", device)["rows"][0]["value"]

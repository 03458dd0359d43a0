"""Balanced cuts and partitions against METIS and KaHIP, and MaxCut against SCS.

Every implementation starts from a SciPy CSR matrix, the native format of the partitioners.
"""

import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array, diags_array

import torchflow as tf
from torchflow.benchmarks import PublicFile, Task, require_condition
from torchflow.benchmarks.families import FAMILIES
from torchflow.benchmarks.task import UnavailableError, run_command
from torchflow.graph import generators

BALANCE, PARTS = 0.475, 32
WALSHAW = (
    "add20.graph data.graph 3elt.graph uk.graph bcsstk33.graph.gz crack.graph.gz "
    "wing_nodal.graph.gz 4elt.graph.gz fe_sphere.graph.gz memplus.graph.gz fe_body.graph.gz "
    "t60k.graph.gz finan512.graph.gz"
)
MEDIUM_WALSHAW = "data 3elt crack wing_nodal 4elt fe_sphere memplus t60k"
NETWORKS = (
    "snap/facebook_combined.txt.gz snap/email-Enron.txt.gz snap/ca-GrQc.txt.gz citation/cora.cites "
    "metis/PGPgiantcompo.graph.gz metis/hep-th.graph road/luxembourg.osm.graph.gz road/rome99.gr"
)
GSET = "G1.txt.gz G11.txt G14.txt G22.txt.gz G48.txt G55.txt"


def to_unweighted_matrix(g: tf.Graph) -> csr_array:
    matrix = g.to_scipy().astype(np.float64)
    return ((matrix - diags_array(matrix.diagonal())) != 0).astype(np.float64)


def read_unweighted(path: Path) -> csr_array:
    return to_unweighted_matrix(tf.read(path, weights="ignore", symmetrize="max"))


def list_file_inputs(
    names: str, directory: str = "", load: Callable = read_unweighted
) -> dict[str, Any]:
    return {Path(x).name.split(".")[0]: PublicFile(directory + x, load) for x in names.split()}


def list_generated_inputs(*names: str) -> dict[str, Any]:
    return {name: lambda m, name=name: to_unweighted_matrix(FAMILIES[name](m)) for name in names}


def count_edges(matrix: csr_array) -> int:
    return matrix.nnz // 2


def compute_cut_weight(matrix: csr_array, labels: np.ndarray) -> float:
    entries = matrix.tocoo()
    return entries.data @ (labels[entries.row] != labels[entries.col]) / 2


def check_parts(k: int, imbalance: float, matrix: csr_array, labels: Any) -> dict[str, float]:
    labels, n = np.asarray(labels, np.int64), matrix.shape[0]
    sizes = np.bincount(labels)
    require_condition(len(labels) == n and len(sizes) == k, f"not {k} parts of all the nodes")
    require_condition(sizes.max() <= (1 + imbalance) * math.ceil(n / k) + 1, "a part is too large")
    return {"cut": compute_cut_weight(matrix, labels)}


def run_separator(matrix: csr_array, device: str, effort: Any) -> np.ndarray:
    g = tf.Graph.from_scipy(matrix, device=device)
    return tf.balanced_separator(g, BALANCE, effort=effort).side.cpu().numpy()


def run_metis(matrix: csr_array, k: int, permille: int, recursive: bool) -> Any:
    import pymetis

    adjacency = pymetis.CSRAdjacency(matrix.indptr, matrix.indices)
    options = pymetis.Options(ufactor=permille)
    return np.asarray(pymetis.part_graph(k, adjacency, recursive=recursive, options=options)[1])


def run_kahip_strong(matrix: csr_array) -> Any:
    import kahip

    rows = matrix.indptr.tolist(), [1] * matrix.nnz, matrix.indices.tolist()
    return kahip.kaffpa([1] * matrix.shape[0], *rows, 2, 0.05, True, 0, 2)[1]


def create_bisection_task(
    description: str, inputs: dict[str, Any], effort: str, size: int = 30_000
) -> Task:
    task = Task(
        f'Bisection of {description} at 5% imbalance, with effort="{effort}".',
        inputs=inputs,
        size=count_edges,
        check=partial(check_parts, 2, 0.05),
        edges=[size],
        read=read_unweighted,
        covers=["balanced_separator"],
    )
    task.register("torchflow")(partial(run_separator, effort=effort))
    if effort == "strong":
        task.register("KaHIP strong")(run_kahip_strong)
        return task
    for name, recursive in (("METIS recursive", True), ("METIS k-way", False)):
        baseline = partial(run_metis, k=2, permille=50, recursive=recursive)
        task.register(name, package="pymetis")(baseline)
    return task


_meshes = list_generated_inputs("mesh") | list_file_inputs(WALSHAW, "walshaw/")
_networks = list_generated_inputs("power-law") | list_file_inputs(NETWORKS)
fast = create_bisection_task("Walshaw's graphs", _meshes, "fast")
fast_networks = create_bisection_task("social and road graphs", _networks, "fast")
medium = create_bisection_task(
    "graphs of 10k to 100k edges",
    {name: _meshes[name] for name in MEDIUM_WALSHAW.split()}
    # Held out: no parameter was tuned on them.
    | list_generated_inputs("shuffled", "hubs-on-grid")
    | {"knn-2d": lambda m: to_unweighted_matrix(generators.knn(max(12, m // 5), 8, dim=2))},
    "fast",
    50_000,
)
strong = create_bisection_task("Walshaw's graphs", _meshes, "strong")
strong_networks = create_bisection_task("social and road graphs", _networks, "strong")
large = create_bisection_task(
    "large graphs",
    list_generated_inputs("mesh", "3d-grid", "road", "knn", "power-law"),
    "fast",
    1_000_000,
)


def check_bound(matrix: csr_array, answer: tuple[np.ndarray, float]) -> dict[str, float]:
    weight = check_parts(2, 0.05, matrix, answer[0])["cut"]
    require_condition(0 <= answer[1] <= weight, "the bound exceeds the cut")
    return {"cut": weight, "bound": answer[1]}


bound = Task(
    "A bisection at 5% imbalance, and its lower bound.",
    inputs=_networks | _meshes,
    size=count_edges,
    check=check_bound,
    read=read_unweighted,
    edges=[30_000],
    covers=["balanced_separator"],
)


@bound.register("torchflow")
def run_with_bound(matrix: csr_array, device: str) -> tuple[np.ndarray, float]:
    result = tf.balanced_separator(tf.Graph.from_scipy(matrix, device=device), BALANCE)
    return result.side.cpu().numpy(), float(result.bound)


parts = Task(
    f"{PARTS} parts at 3% imbalance.",
    inputs=list_generated_inputs("mesh", "road", "knn", "power-law"),
    size=count_edges,
    check=partial(check_parts, PARTS, 0.03),
    edges=[200_000],
    covers=["partition"],
    read=read_unweighted,
)
parts.register("torchflow")(
    lambda matrix, device: tf.partition(
        tf.Graph.from_scipy(matrix, device=device), PARTS
    ).labels.cpu()
)
parts.register("METIS k-way", package="pymetis")(
    partial(run_metis, k=PARTS, permille=30, recursive=False)
)


def check_max_cut(matrix: csr_array, answer: tuple[np.ndarray, float]) -> dict[str, float]:
    weight = compute_cut_weight(matrix, answer[0])
    require_condition(weight <= answer[1] * (1 + 1e-3), "the cut exceeds the bound")
    return {"cut": weight, "bound": answer[1]}


max_cut = Task(
    "A large cut, and the bound of the semidefinite relaxation.",
    inputs=list_generated_inputs("power-law")
    | list_file_inputs(GSET, "gset/", lambda path: tf.read(path).to_scipy()),
    size=count_edges,
    check=check_max_cut,
    edges=[1_000_000],
    timeout=15,
    covers=["max_cut"],
    read=lambda path: tf.read(path).to_scipy(),
)


@max_cut.register("torchflow")
def run_max_cut(matrix: csr_array, device: str) -> tuple[np.ndarray, float]:
    result = tf.max_cut(tf.Graph.from_scipy(matrix, device=device))
    return result.side.cpu().numpy(), float(result.bound)


@max_cut.register("CVXPY with SCS", package="scs")
def run_scs(matrix: csr_array) -> tuple[np.ndarray, float]:
    import cvxpy

    if matrix.shape[0] > 1000:
        raise UnavailableError("the dense matrix is too large")
    gram = cvxpy.Variable(matrix.shape, PSD=True)
    relaxed = (matrix.sum() - cvxpy.sum(cvxpy.multiply(matrix, gram))) / 4
    problem = cvxpy.Problem(cvxpy.Maximize(relaxed), [cvxpy.diag(gram) == 1])
    problem.solve(solver="SCS", eps=1e-3)
    values, vectors = np.linalg.eigh(gram.value)
    normals = np.random.default_rng(0).normal(size=(len(values), 32))
    sides = (vectors * np.sqrt(values.clip(0))) @ normals > 0
    return max(sides.T, key=partial(compute_cut_weight, matrix)), float(problem.value)


def check_file(
    problem: tuple[tf.Graph, list], answer: tuple[np.ndarray, float]
) -> dict[str, float]:
    require_condition(
        compute_cut_weight(to_unweighted_matrix(problem[0]), answer[0]) == answer[1],
        "the file has another cut",
    )
    return {"cut": answer[1]}


def _bind_mesh_command(*arguments: object) -> Callable[[int], tuple[tf.Graph, list]]:
    return lambda m: (
        tf.Graph.from_scipy(to_unweighted_matrix(FAMILIES["mesh"](m))),
        list(arguments),
    )


commands = Task(
    "The commands on a mesh, from writing its METIS file to reading the partition file.",
    inputs={
        "separate --no-bound": _bind_mesh_command("separate", "--no-bound"),
        "partition -k 32": _bind_mesh_command("partition", "-k", PARTS),
        "maxcut": _bind_mesh_command("maxcut"),
    },
    size=lambda problem: problem[0].num_edges,
    check=check_file,
    edges=[30_000],
    covers=["separate", "partition", "maxcut"],
)


@commands.register("torchflow")
def run_cli(problem: tuple[tf.Graph, list], device: str) -> tuple[np.ndarray, float]:
    with tempfile.TemporaryDirectory() as directory:
        graph, output_path = Path(directory, "mesh.graph"), Path(directory, "mesh.part")
        tf.write(problem[0], graph)
        value = run_command(*problem[1], graph, "--out", output_path, "--device", device)["value"]
        return np.loadtxt(output_path), value

"""Spectral sparsifiers: their size at a given quality, and the accuracy of the eps they report."""

import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, eigsh, splu

import torchflow as tf
from torchflow import Graph
from torchflow.benchmarks import PublicFile, Task, require_condition, run_command
from torchflow.benchmarks.files import read_connected_graph
from torchflow.benchmarks.tasks.solver import create_laplacian
from torchflow.graph import generators

DENSE_SIZE = 1000  # the check uses dense eigenvalues up to this node count, and ARPACK beyond
BISECTIONS = 7
PROJECTIONS = 200
DENSITY = 4  # the d of the barrier method's theorem
EDGES_PER_NODE = 12


def create_complete(edges: int) -> Graph:
    u, v = np.triu_indices(round(math.sqrt(2 * edges)), 1)
    return Graph.from_edges(u, v, np.random.default_rng(1).lognormal(size=len(u)))


def create_barbell(edges: int) -> Graph:
    u, v = np.triu_indices(size := round(math.sqrt(edges)), 1)
    return Graph.from_edges(np.r_[u, u + size, 0], np.r_[v, v + size, size])


def create_dense_knn(edges: int) -> Graph:
    return generators.knn(max(40, edges // 56), min(100, edges // 20), seed=1)


GENERATED = {"complete": create_complete, "barbell": create_barbell, "knn": create_dense_knn}
PUBLIC = {"facebook": "snap/facebook_combined.txt.gz", "bcsstk33": "walshaw/bcsstk33.graph.gz"}


class Pencil:
    """The eigenvalues of other Laplacians against that of a connected graph, by SciPy alone."""

    def __init__(self, g: Graph) -> None:
        self.matrix = create_laplacian(g)[1:, 1:].tocsc()
        self.solve = splu(self.matrix, "MMD_AT_PLUS_A", options={"SymmetricMode": True}).solve

    def compute_extreme_eigenvalues(self, h: Graph, tolerance: float = 1e-4) -> tuple[float, float]:
        other, shape = create_laplacian(h)[1:, 1:], self.matrix.shape
        if len(self.matrix.indptr) <= DENSE_SIZE:
            values = linalg.eigvalsh(other.toarray(), self.matrix.toarray())
        else:  # the shift keeps a relative tolerance meaningful near 0
            options = {"Minv": LinearOperator(shape, self.solve), "v0": np.ones(shape[0])}
            shifted = other + self.matrix
            values = eigsh(shifted, 2, self.matrix, which="BE", tol=tolerance, **options)[0] - 1
        return values.min(), values.max()

    def compute_eps(self, h: Graph) -> float:
        low, high = self.compute_extreme_eigenvalues(h)
        return max(1 - low, high - 1)


class SparsifyProblem(NamedTuple):
    graph: Graph
    eps: float


class Answer(NamedTuple):
    graph: Graph
    eps: float | None = None  # as reported


def to_answer(result: tf.sparsifiers.Sparsifier) -> Answer:
    return Answer(result.graph.to("cpu"), float(result.eps))


def verify_eps(g: Graph, actual: Answer) -> float:
    eps = Pencil(g).compute_eps(actual.graph)
    if actual.eps is not None:
        require_condition(
            eps - 1e-10 <= actual.eps <= 1.1 * eps + 1e-10, f"eps is {eps}, not {actual.eps}"
        )
    return eps


def check_eps(problem: SparsifyProblem, actual: Answer) -> dict[str, float]:
    require_condition(
        verify_eps(problem.graph, actual) <= problem.eps * (1.02 if actual.eps is None else 1),
        "eps is too high",
    )
    return {"edges": actual.graph.num_edges}


def list_problems(eps: float) -> dict[str, Callable[[int], SparsifyProblem]]:
    def create_problem(create_graph: Callable[..., Graph], source: object) -> SparsifyProblem:
        return SparsifyProblem(create_graph(source), eps)

    inputs = {name: partial(create_problem, family) for name, family in GENERATED.items()}
    inputs |= {
        name: PublicFile(path, partial(create_problem, tf.read)) for name, path in PUBLIC.items()
    }
    return {f"{name}-{eps}": create_graph for name, create_graph in inputs.items()}


to_eps = Task(
    "The fewest edges for a measured eps of 0.3 or 0.5.",
    inputs=list_problems(0.5) | list_problems(0.3),
    size=lambda problem: problem.graph.num_edges,
    check=check_eps,
    read=lambda path: SparsifyProblem(read_connected_graph(path), 0.5),
    edges=[100_000],
    covers=["sparsify"],
)


@to_eps.register("torchflow")
def run_torchflow(problem: SparsifyProblem, device: str) -> Answer:
    return to_answer(tf.sparsify(problem.graph.to(device), eps=problem.eps))


def select_weighted_edges(g: Graph, weight: np.ndarray) -> Graph:
    kept = weight.nonzero()[0]
    return Graph.from_edges(*g.edges[:, kept], weight[kept], num_nodes=g.num_nodes)


def bisect_edge_count(
    problem: SparsifyProblem, pencil: Pencil, compute_weights: Callable[[int], np.ndarray]
) -> Answer:
    """The smallest `compute_weights(edge_count)` that meets eps at its best scale."""
    best, failed, passed = problem.graph, problem.graph.num_nodes - 2, problem.graph.num_edges
    for _ in range(BISECTIONS):
        size = round(math.sqrt(failed * passed))
        h = select_weighted_edges(problem.graph, compute_weights(size))
        low, high = pencil.compute_extreme_eigenvalues(h, 1e-3)
        if high - low <= problem.eps * (high + low):
            best, passed = h.with_weight(h.weight * 2 / (high + low)), size
        else:
            failed = size
    return Answer(best)


def create_sampler(g: Graph, pencil: Pencil) -> Callable[[int], np.ndarray]:
    """Return Spielman and Srivastava's draws with replacement, by sketched resistances."""
    rng, ends, weight = np.random.default_rng(0), g.edges.numpy(), g.weight.double().numpy()
    entries = np.r_[weight**0.5, -(weight**0.5)], (np.tile(range(len(weight)), 2), ends.ravel())
    incidence = sparse.csr_array(entries)[:, 1:]
    rate = np.zeros(len(weight))
    for _ in range(PROJECTIONS // 20):
        currents = incidence.T @ rng.choice([-1.0, 1.0], (len(weight), 20))
        rate += np.square(incidence @ pencil.solve(currents)).sum(1)
    first_draw = rng.exponential(1 / rate)

    def compute_weights(size: int) -> np.ndarray:
        end = np.partition(first_draw, size - 1)[size - 1]
        draws = (first_draw <= end) + rng.poisson(rate * (end - first_draw).clip(0))
        return weight * draws / (rate * end)

    return compute_weights


@to_eps.register("textbook with a search, in SciPy", package="scipy")
def run_textbook_search(problem: SparsifyProblem) -> Answer:
    pencil = Pencil(problem.graph)
    return bisect_edge_count(problem, pencil, create_sampler(problem.graph, pencil))


def get_edge_budget(g: Graph) -> int:
    return min(EDGES_PER_NODE * g.num_nodes, (g.num_edges + g.num_nodes) // 2)


def check_edge_budget(g: Graph, h: Graph) -> dict[str, float]:
    require_condition(h.num_edges <= get_edge_budget(g), "it has too many edges")
    low, high = Pencil(g).compute_extreme_eigenvalues(h, 1e-3)
    return {"eps at the best scale": min(1, (high - low) / (high + low))}


to_size = Task(
    f"At most {EDGES_PER_NODE} edges a node, and half of those beyond a spanning tree. No baseline "
    "searches or measures eps; torchflow's time includes its measurement.",
    inputs=GENERATED | {name: PublicFile(path, tf.read) for name, path in PUBLIC.items()},
    size=lambda g: g.num_edges,
    check=check_edge_budget,
    read=read_connected_graph,
    edges=[100_000],
)


def run_to_size(method: str, g: Graph, device: str) -> Graph:
    return tf.sparsify(g.to(device), num_edges=get_edge_budget(g), method=method).graph.to("cpu")


to_size.register("torchflow")(partial(run_to_size, "auto"))
to_size.register("torchflow, sampling")(partial(run_to_size, "sampling"))
to_size.register("textbook, in SciPy", package="scipy")(
    lambda g: select_weighted_edges(g, create_sampler(g, Pencil(g))(get_edge_budget(g)))
)


@to_size.register("NetworKit, local degree")
def run_local_degree(g: Graph) -> Graph:
    import networkit

    networkit.setNumberOfThreads(torch.get_num_threads())
    network = networkit.Graph(g.num_nodes, edgesIndexed=True)
    network.addEdges(tuple(g.edges.numpy()))  # in order, so that an edge's id is its index
    score = networkit.sparsification.LocalDegreeScore(network).run().scores()
    rank = np.argsort(np.negative(score), kind="stable").argsort()
    return select_weighted_edges(g, g.weight.double().numpy() * (rank < get_edge_budget(g)))


def check_theorem(g: Graph, actual: Answer) -> dict[str, float]:
    eps, root = verify_eps(g, actual), math.sqrt(DENSITY)
    require_condition(
        actual.graph.num_edges <= DENSITY * (g.num_nodes - 1), "it has too many edges"
    )
    require_condition(
        eps <= 2 * root / (DENSITY + 1), "its condition number is above the theorem's"
    )
    return {"condition": (1 + eps) / (1 - eps)}


barrier = Task(
    f"{DENSITY} (n - 1) edges, for which the theorem allows a condition number of 9.",
    inputs=GENERATED,
    size=lambda g: g.num_edges,
    check=check_theorem,
    edges=[50_000],
)


def run_method(method: str, g: Graph, device: str) -> Answer:
    return to_answer(
        tf.sparsify(g.to(device), num_edges=DENSITY * (g.num_nodes - 1), method=method)
    )


barrier.register("torchflow, barrier")(partial(run_method, "barrier"))
barrier.register("torchflow, auto")(partial(run_method, "auto"))


def check_large(g: Graph, timed_answer: tuple[Answer, float]) -> dict[str, float]:
    """No factorization fits, so the degrees and one solution test the bound."""
    (h, eps), seconds = timed_answer
    require_condition(h.num_edges <= EDGES_PER_NODE * g.num_nodes, "it has too many edges")
    b, solver = np.random.default_rng(0).normal(size=g.num_nodes), tf.LaplacianSolver(g)
    x, start = solver.solve(b).x.numpy(), time.perf_counter()
    solver.solve(b)
    solves = seconds / (time.perf_counter() - start)
    before, after = (
        np.r_[each.diagonal(), x @ (each @ x)] for each in map(create_laplacian, (g, h))
    )
    assert eps is not None
    require_condition(
        abs(after / before - 1).max() <= eps + 1e-10, "a quadratic form is outside eps"
    )
    return {"eps": eps, "solves": solves}


large = Task(
    f"{EDGES_PER_NODE} edges a node, with the time also in solves that are already set up.",
    inputs=GENERATED,
    size=lambda g: g.num_edges,
    check=check_large,
    edges=[1_000_000],
)


@large.register("torchflow")
def run_with_edge_budget(g: Graph, device: str) -> tuple[Answer, float]:
    start, g = time.perf_counter(), Graph.from_edges(*g.to_edges(), device=device)
    actual = to_answer(tf.sparsify(g, num_edges=EDGES_PER_NODE * g.num_nodes))
    return actual, time.perf_counter() - start


def create_perturbed_pair(
    create_graph: Callable[..., Graph], source: object
) -> tuple[Graph, Graph]:
    """A graph, and one with random halves and three halves of its weights."""
    g = create_graph(source)
    factor = np.random.default_rng(0).choice([0.5, 1.5], g.num_edges)
    return g, g.with_weight(g.weight * torch.from_numpy(factor))


def check_error(pair: tuple[Graph, Graph], eps: float) -> None:
    verify_eps(pair[0], Answer(pair[1], eps * 1.01))  # ARPACK's estimate is a little low


error = Task(
    "The spectral error between two graphs.",
    inputs={"knn": partial(create_perturbed_pair, create_dense_knn)}
    | {
        name: PublicFile(path, partial(create_perturbed_pair, tf.read))
        for name, path in PUBLIC.items()
    },
    size=lambda pair: pair[0].num_edges,
    check=check_error,
    edges=[300_000],
    covers=["spectral_error"],
)


@error.register("torchflow")
def run_spectral_error(pair: tuple[Graph, Graph], device: str) -> float:
    return float(tf.spectral_error(*(g.to(device) for g in pair)))


@error.register("SciPy, ARPACK")
def run_arpack(pair: tuple[Graph, Graph]) -> float:
    low, high = Pencil(pair[0]).compute_extreme_eigenvalues(pair[1], 1e-3)
    return max(1 - low, high - 1)


interfaces = Task(
    "An eps of 0.5, through the PyG transform and in a new process through the command line.",
    inputs={"complete": list_problems(0.5)["complete-0.5"]},
    size=to_eps.size,
    check=check_eps,
    edges=[20_000],
    covers=["Sparsify", "torchflow sparsify"],
)
interfaces.register("torchflow")(run_torchflow)


@interfaces.register("torchflow, PyG")
def run_transform(problem: SparsifyProblem, device: str) -> Answer:
    from torchflow.integrations.pyg import Sparsify

    data = Sparsify(eps=problem.eps)(problem.graph.to(device).to_pyg())
    return Answer(Graph.from_pyg(data, device="cpu"), float(data.spectral_eps))


@interfaces.register("torchflow, command")
def run_cli(problem: SparsifyProblem, device: str) -> Answer:
    with tempfile.TemporaryDirectory() as directory:
        dense, output_path = Path(directory, "dense.npz"), Path(directory, "sparse.npz")
        tf.write(problem.graph, dense)
        summary = run_command(
            "sparsify", dense, "--eps", problem.eps, "--out", output_path, "--device", device
        )
        return Answer(tf.read(output_path), summary["eps"])

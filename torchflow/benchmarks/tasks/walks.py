"""Directed PageRank, return probabilities, spectral filters and the gradients of diffusions."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import expm_multiply
from torch import Tensor

import torchflow as tf
from torchflow.benchmarks import PublicFile, Task, require_condition
from torchflow.benchmarks.families import FAMILIES
from torchflow.benchmarks.matrix_baselines import Plan, plan_heat_kernel, register_libraries
from torchflow.benchmarks.tasks.solver import create_laplacian

RTOL, RESTART, WALK_LENGTH = 1e-8, 0.15, 16


class Digraph(NamedTuple):
    """One graph in each library's own form, and its PageRank."""

    matrix: sparse.coo_array
    graph: Any
    expected: np.ndarray
    steps: int  # that a power iteration takes to come within RTOL of that


def create_damped_walk(matrix: sparse.coo_array) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the matrix of the power method, and its uniform start."""
    size, degree = matrix.shape[0], matrix.sum(1)
    walk = (sparse.diags_array((1 - RESTART) / np.where(degree, degree, 1)) @ matrix).T.tocsr()
    return walk, np.full(size, 1 / size)


def iterate_power_method(walk: Any, x: Any) -> Iterator[Any]:
    while True:
        x = walk @ x
        x += (1 - x.sum()) / len(x)
        yield x


def plan_power_method(matrix: sparse.coo_array, steps: int) -> Plan:
    def run_steps(walk: Any, x: Any) -> Any:
        return next(islice(iterate_power_method(walk, x), steps, None))

    return run_steps, *create_damped_walk(matrix)


def create_digraph(source: Callable[[Any], tf.Graph], argument: Any) -> Digraph:
    """Give each edge a random direction and weight."""
    g, generator = source(argument), np.random.default_rng(0)
    arcs = generator.permuted(g.edges.numpy(), axis=0)
    matrix = sparse.coo_array((generator.uniform(0.1, 1, g.num_edges), arcs), (g.num_nodes,) * 2)
    matrix.sum_duplicates()
    iterate, walk, start = plan_power_method(matrix, 200)
    expected = iterate(walk, start)
    errors = (np.abs(x - expected).sum() for x in iterate_power_method(walk, start))
    steps = next(step for step, error in enumerate(errors) if error <= RTOL)
    return Digraph(matrix, nx.DiGraph(matrix), expected, steps)


def check_rank(problem: Digraph, rank: np.ndarray) -> dict[str, float]:
    error = float(np.abs(rank - problem.expected).sum())
    require_condition(error <= RTOL, f"the error is {error:.1e}")
    return {"error": error}


directed = Task(
    "PageRank of a weighted directed graph with dangling nodes, to 1e-8 in the 1-norm. The power "
    "iterations are told the step count.",
    inputs={name: partial(create_digraph, FAMILIES[name]) for name in ("power-law", "mesh")}
    | {"copter2": PublicFile("metis/copter2.graph.gz", partial(create_digraph, tf.read))},
    size=lambda problem: problem.matrix.nnz,
    check=check_rank,
    edges=[1_000_000],
    covers=["pagerank"],
    read=partial(create_digraph, tf.read),
)


@directed.register("torchflow")
def run_directed(problem: Digraph, device: str) -> np.ndarray:
    matrix, size = problem.matrix, len(problem.expected)
    arcs = torch.tensor(np.array(matrix.coords), device=device)
    start = torch.full((size,), 1 / size, dtype=torch.float64, device=device)
    return tf.pagerank(arcs, start, weight=matrix.data).numpy(force=True)


def run_networkx(backend: str, problem: Digraph) -> np.ndarray:
    tolerance = RTOL * RESTART / len(problem.expected)  # NetworkX multiplies it by the node count
    rank = nx.pagerank(problem.graph, max_iter=1000, tol=tolerance, backend=backend)
    return np.fromiter(rank.values(), float)


directed.register("torchflow, NetworkX backend")(partial(run_networkx, "torchflow"))
directed.register("NetworkX", package="networkx")(partial(run_networkx, "networkx"))
register_libraries(directed, "power iteration", lambda p: plan_power_method(p.matrix, p.steps))


@directed.register("cuGraph", tolerances=[1e-8, 1e-9, 1e-10, 1e-12], needs_gpu=True)
def run_cugraph(problem: Digraph, tolerance: float = RTOL) -> np.ndarray:
    import cudf
    import cugraph

    tails, heads = (each.astype("i4") for each in problem.matrix.coords)
    arcs = cudf.DataFrame({"source": tails, "destination": heads, "weight": problem.matrix.data})
    graph = cugraph.Graph(directed=True)
    nodes = cudf.Series(np.arange(len(problem.expected), dtype="i4"))
    graph.from_cudf_edgelist(arcs, weight="weight", store_transposed=True, vertices=nodes)
    rank = cugraph.pagerank(graph, alpha=1 - RESTART, max_iter=1000, tol=tolerance)
    return rank.sort_values("vertex")["pagerank"].to_numpy()


def check_return_probabilities(g: tf.Graph, probabilities: np.ndarray) -> None:
    adjacency, x = g.to_scipy().astype(float), np.eye(1, g.num_nodes, g.num_nodes // 2)[0]
    for actual in probabilities[g.num_nodes // 2]:
        x = adjacency @ (x / adjacency.sum(0))
        require_condition(abs(actual - x[g.num_nodes // 2]) < 1e-6, "a wrong probability")


returns = Task(
    "The return probabilities of 1 to 16 steps at every node of one graph.",
    inputs={"mesh": FAMILIES["mesh"]},
    size=lambda g: g.num_edges,
    check=check_return_probabilities,
    edges=[30_000],
    covers=["compute_return_probabilities"],
)
returns.register("torchflow")(
    lambda g, device: tf.compute_return_probabilities(g.to(device), WALK_LENGTH).numpy(force=True)
)


@returns.register("PyG AddRandomWalkPE", package="torch-geometric")
def run_pyg_encoding(g: tf.Graph) -> np.ndarray:
    from torch_geometric.transforms import AddRandomWalkPE

    data = g.to_pyg()
    del data.edge_weight
    return AddRandomWalkPE(WALK_LENGTH)(data).random_walk_pe.numpy()


class Signal(NamedTuple):
    graph: tf.Graph
    x: Tensor


def create_signal(family: str, column_count: int, edge_count: int) -> Signal:
    g = FAMILIES[family](edge_count)
    x = np.random.default_rng(0).uniform(size=(g.num_nodes, column_count))
    return Signal(g.with_weight(g.weight.double()), torch.from_numpy(x))


def run_scipy_wavelet(problem: Signal) -> np.ndarray:
    laplacian = create_laplacian(problem.graph)
    return laplacian @ expm_multiply(-laplacian, problem.x.numpy())


def check_wavelet(problem: Signal, actual: np.ndarray) -> None:
    first = Signal(problem.graph, problem.x[:, :1])
    error = np.linalg.norm(actual[:, :1] - run_scipy_wavelet(first))
    require_condition(error <= RTOL * float(first.x.norm()), f"the error is {error:.1e}")


wavelet = Task(
    "The band-pass filter L exp(-L) on 16 columns, to 1e-8.",
    inputs={"mesh": partial(create_signal, "mesh", 16)},
    size=lambda problem: problem.graph.num_edges,
    check=check_wavelet,
    edges=[300_000],
    covers=["apply_spectral_filter"],
)
wavelet.register("torchflow")(
    lambda problem, device: tf.apply_spectral_filter(
        problem.graph.to(device), problem.x.to(device), lambda value: value * (-value).exp()
    ).numpy(force=True)
)


def plan_wavelet(problem: Signal) -> Plan:
    laplacian = create_laplacian(problem.graph)
    return plan_heat_kernel(laplacian, laplacian @ problem.x.numpy(), 1, RTOL / 4)


register_libraries(wavelet, "Chebyshev", plan_wavelet)


def run_diffusion(
    diffuse: Callable[..., Tensor], with_backward: bool, problem: Signal, device: str
) -> list[Tensor]:
    g, x = problem.graph.to(device), problem.x.detach().to(device).requires_grad_(with_backward)
    weight = g.weight.detach().requires_grad_(with_backward)
    result = diffuse(g, x, weight=weight)
    gradients = torch.autograd.grad(result, (x, weight), x.detach()) if with_backward else ()
    return [each.detach().cpu() for each in (result, *gradients)]


def check_diffusion(problem: Signal, answer: list[Tensor]) -> None:
    result, *gradients = answer
    require_condition(torch.allclose(result.sum(0), problem.x.sum(0)), "mass is not conserved")
    if gradients:
        products = [(each * problem.x).sum() for each in (result, gradients[0])]
        require_condition(torch.allclose(*products), "a wrong adjoint")
        moments = gradients[1] * problem.graph.weight  # scaling all weights changes nothing
        require_condition(moments.sum().abs() < 1e-6 * moments.abs().sum(), "a wrong gradient")


def create_backward_task(name: str, diffuse: Callable[..., Tensor]) -> Task:
    task = Task(
        f"`{name}` with the gradients of x and the weights, against its forward pass alone.",
        inputs={
            f"{family}, {count} columns": partial(create_signal, family, count)
            for family, count in (("mesh", 64), ("power-law", 64), ("mesh", 512))
        },
        size=lambda problem: problem.graph.num_edges,
        check=check_diffusion,
        edges=[50_000],
        covers=[name],
    )
    task.register("torchflow, forward only")(partial(run_diffusion, diffuse, False))
    task.register("torchflow, with backward")(partial(run_diffusion, diffuse, True))
    return task


heat_backward = create_backward_task(
    "heat_kernel", partial(tf.heat_kernel, t=3.0, normalization="random_walk")
)
lazy_walk_backward = create_backward_task("lazy_walk", partial(tf.lazy_walk, steps=20))
pagerank_backward = create_backward_task("pagerank", tf.pagerank)

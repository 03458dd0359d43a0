"""Effective resistances, exact and sketched, and the centralities built on them."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import torch
from torch import Tensor

import torchflow as tf
from torchflow.benchmarks import PublicFile, Task, require_condition
from torchflow.benchmarks.families import FAMILIES
from torchflow.benchmarks.files import select_largest_component
from torchflow.benchmarks.tasks.solver import create_laplacian
from torchflow.io import tu

RMS_ERROR = 0.1


def compute_dense_resistances(g: tf.Graph) -> np.ndarray:
    inverse = np.linalg.pinv(create_laplacian(g).toarray(), 1e-10, hermitian=True)
    return inverse.diagonal()[:, None] + inverse.diagonal() - 2 * inverse


# Mini-batches


class Molecules(NamedTuple):
    batch: Any  # of PyG
    exact: np.ndarray


def generate_molecules(edges: int, min_atoms: int = 10, max_atoms: int = 38) -> list[Any]:
    """Return branched chains with three rings each: by default, 25 bonds on average."""
    import_module("torchflow.integrations.pyg")  # raises ImportError wherever PyG cannot run
    from torch_geometric.data import Data

    rng, graphs = np.random.default_rng(0), []
    graph_count = max(2, round(edges / ((min_atoms + max_atoms) / 2 + 1)))
    for size in rng.integers(min_atoms, max_atoms + 1, graph_count):
        atom, closing = np.arange(1, size), rng.choice(np.arange(5, size), 3, replace=False)
        parent = (atom - rng.choice([1, 1, 2, 3], size - 1)).clip(0)
        u, v = np.r_[atom, closing], np.r_[parent, closing - 5]
        arcs = torch.from_numpy(np.stack((np.r_[u, v], np.r_[v, u])))
        graphs.append(Data(edge_index=arcs, num_nodes=int(size)))
    return graphs


def read_molecules(directory: Path) -> list[Any]:
    """Return the graphs of a TU data set."""
    import_module("torchflow.integrations.pyg")
    from torch_geometric.data import Data

    graphs = tu.read_graphs(
        directory / f"{directory.name}_A.txt", *directory.glob("*_indicator.txt")
    )
    return [Data(edge_index=g.to_edge_index()[0], num_nodes=g.num_nodes) for g in graphs]


def list_molecule_inputs(convert: Callable[[list[Any]], Any]) -> dict[str, Callable[[int], Any]]:
    """Return the inputs of a task whose problems `convert` makes from lists of PyG graphs."""
    return {
        "molecules": lambda edges: convert(generate_molecules(edges)),
        "large-molecules": lambda edges: convert(generate_molecules(edges // 4, 40, 99)),
        "MUTAG": PublicFile("tu/MUTAG", lambda directory: convert(read_molecules(directory))),
    }


def create_molecules(graphs: list[Any]) -> Molecules:
    exact = [
        compute_dense_resistances(tf.Graph.from_pyg(data))[tuple(data.edge_index)]
        for data in graphs
    ]
    batch = import_module("torch_geometric.data").Batch.from_data_list(graphs)
    return Molecules(batch, np.concatenate(exact))


batches = Task(
    "All edge resistances of a PyG batch of molecule-sized graphs, to 1e-3.",
    inputs=list_molecule_inputs(create_molecules),
    size=lambda problem: problem.batch.num_edges // 2,
    check=lambda problem, actual: require_condition(
        np.allclose(actual, problem.exact, 1e-3), "inaccurate"
    ),
    edges=[1600, 12_800, 102_400],
    covers=["effective_resistance", "AddResistanceFeatures"],
)


@batches.register("torchflow")
def run_on_batch(problem: Molecules, device: str) -> np.ndarray:
    batch = problem.batch if device == "cpu" else problem.batch.clone().to(device)
    return tf.effective_resistance(batch).numpy(force=True)


@batches.register("torchflow, transform")
def run_transform(problem: Molecules) -> np.ndarray:
    from torchflow.integrations.pyg import AddResistanceFeatures

    return AddResistanceFeatures()(problem.batch).edge_resistance.numpy()


@batches.register("padded pinv", package="torch")
def run_padded_pinv(problem: Molecules) -> np.ndarray:
    """Use float32 and `hermitian=True`, the fastest configuration."""
    from torch_geometric.utils import to_dense_adj

    arcs, batch, first = problem.batch.edge_index, problem.batch.batch, problem.batch.ptr
    adjacency, graph = to_dense_adj(arcs, batch), batch[arcs[0]]
    inverse = torch.linalg.pinv(adjacency.sum(2).diag_embed() - adjacency, hermitian=True)
    u, v = arcs - first[graph]
    return (inverse[graph, u, u] + inverse[graph, v, v] - 2 * inverse[graph, u, v]).numpy()


# Large graphs


class Sampled(NamedTuple):
    edges: Tensor
    sample: np.ndarray
    exact: np.ndarray


def sample_resistances(source: Callable[[Any], tf.Graph], argument: Any) -> Sampled:
    """The largest component, as NetworKit needs, and some resistances that SciPy verifies."""
    edges = select_largest_component(source(argument)).edges
    g = tf.Graph.from_edges(*edges)
    column = np.arange(128 if g.num_nodes < 1e6 else 16)
    sample = np.random.default_rng(0).integers(g.num_edges, size=len(column))
    b, (u, v) = np.zeros((g.num_nodes, len(column))), edges.numpy()[:, sample]
    b[u, column], b[v, column] = 1, -1
    x = tf.solve(g, b, rtol=1e-6).numpy()
    require_condition(
        np.abs(create_laplacian(g) @ x - b).max() < 1e-5, "the reference is inaccurate"
    )
    return Sampled(edges, sample, (x * b).sum(0))


def check_sketch(problem: Sampled, actual: np.ndarray) -> dict[str, float]:
    error = float(np.sqrt(np.mean((actual[problem.sample] / problem.exact - 1) ** 2)))
    require_condition(error <= RMS_ERROR, f"the relative error is {error:.2g}")
    return {"error": error}


def run_networkit(problem: Sampled, run: Callable[[Any, Any], Any]) -> np.ndarray:
    import networkit as nk

    nk.setNumberOfThreads(torch.get_num_threads())
    nk.setSeed(0, True)
    g = nk.Graph(int(problem.edges.max()) + 1, edgesIndexed=True)
    for u, v in problem.edges.T.tolist():
        g.addEdge(u, v)
    return np.array(run(nk.centrality, g).scores())


sketch = Task(
    "All edge resistances, to a root-mean-square relative error of 10% on sampled edges.",
    inputs={
        "mesh": partial(sample_resistances, FAMILIES["mesh"]),
        "copter2": PublicFile("metis/copter2.graph.gz", partial(sample_resistances, tf.read)),
        "email-Enron": PublicFile("snap/email-Enron.txt.gz", partial(sample_resistances, tf.read)),
    },
    size=lambda problem: problem.edges.shape[1],
    check=check_sketch,
    read=partial(sample_resistances, tf.read),
    edges=[300_000],
    timeout=15,
    covers=["effective_resistance"],
)


@sketch.register("torchflow")
def run_sketch(problem: Sampled, device: str) -> np.ndarray:
    g = tf.Graph.from_edges(*problem.edges, device=device)
    return tf.effective_resistance(g, projections=16).numpy(force=True)


@sketch.register("NetworKit trees", tolerances=[0.2, 0.15, 0.12, 0.1, 0.08])
def run_networkit_trees(problem: Sampled, tolerance: float = 0.2) -> np.ndarray:
    return run_networkit(problem, lambda module, g: module.ApproxSpanningEdge(g, tolerance).run())


@sketch.register("NetworKit projections", tolerances=[0.27, 0.24, 0.2, 0.15, 0.1])
def run_networkit_projections(problem: Sampled, tolerance: float = 0.27) -> np.ndarray:
    def run_centrality(module: Any, g: Any) -> Any:
        centrality = module.SpanningEdgeCentrality(g, tolerance)
        centrality.runParallelApproximation()
        return centrality

    return run_networkit(problem, run_centrality)


# NetworkX graphs


def create_small_world(edges: int) -> nx.Graph:
    return nx.connected_watts_strogatz_graph(edges // 2, 4, 0.3, seed=1)


def check_pair(graph: nx.Graph, actual: float) -> None:
    require_condition(
        np.isclose(actual, compute_dense_resistances(tf.Graph.from_networkx(graph))[0, 9]),
        "inaccurate",
    )


pair = Task(
    "The resistance between two nodes of a NetworkX graph.",
    inputs={"small-world": create_small_world},
    size=nx.Graph.number_of_edges,
    check=check_pair,
    edges=[100, 3000],
    covers=["effective_resistance"],
)
pair.register("torchflow")(lambda graph: tf.effective_resistance(graph, [(0, 9)]).item())
pair.register("torchflow, backend")(lambda g: nx.resistance_distance(g, 0, 9, backend="torchflow"))
pair.register("NetworkX")(lambda graph: nx.resistance_distance(graph, 0, 9))


def compute_centralities(backend: str, graph: nx.Graph) -> list[Any]:
    return [
        nx.effective_graph_resistance(graph, backend=backend),
        nx.current_flow_closeness_centrality(graph, backend=backend),
        nx.current_flow_betweenness_centrality(graph, False, backend=backend),
        nx.edge_current_flow_betweenness_centrality(graph, False, backend=backend),
    ]


def check_centralities(graph: nx.Graph, answer: list[Any]) -> None:
    """Against dense algebra; betweenness at node 0 and its edges."""
    total, closeness, nodes, edges = answer
    resistance = compute_dense_resistances(tf.Graph.from_networkx(graph))
    require_condition(np.isclose(total, resistance.sum() / 2), "a wrong total")
    require_condition(
        np.allclose([closeness[u] for u in graph], 1 / resistance.sum(1)), "a wrong closeness"
    )
    total_current = 0.0
    for v in graph[0]:
        potential_difference = (resistance[v] - resistance[0]) / 2
        current = np.abs(potential_difference[:, None] - potential_difference).sum() / 2
        require_condition(
            np.isclose(2 * (edges.get((0, v)) or edges[v, 0]), current), "a wrong current"
        )
        total_current += current
    require_condition(
        np.isclose(nodes[0], (total_current - len(graph) + 1) / 2), "a wrong betweenness"
    )


centrality = Task(
    "Total resistance, and current-flow closeness and betweenness, of a NetworkX graph.",
    inputs={"small-world": create_small_world},
    size=nx.Graph.number_of_edges,
    check=check_centralities,
    edges=[100, 2000],
    covers=[
        "total_resistance",
        "current_flow_closeness",
        "current_flow_betweenness",
        "edge_current_flow_betweenness",
    ],
)
centrality.register("torchflow, backend")(partial(compute_centralities, "torchflow"))
centrality.register("NetworkX")(partial(compute_centralities, "networkx"))


def check_features(g: tf.Graph, answer: list[Tensor]) -> None:
    z, currents, shortcuts = answer
    u, v = g.edges
    foster = (z[u] - z[v]).square().sum(1) @ g.weight.double() / (g.num_nodes - 1)
    require_condition(abs(foster - 1) < 0.1, "the embedded edges do not add up to n - 1")
    require_condition(
        currents.max() <= 1 + 1e-6 and currents[[0, -1]].min() >= 1 - 1e-6, "wrong currents"
    )
    existing = g.to_scipy()[tuple(shortcuts.numpy())]
    require_condition(len(existing) == 4 and not existing.any(), "not four new edges")


features = Task(
    "A resistance embedding of width 32, a current map and four shortcuts.",
    inputs={"mesh": FAMILIES["mesh"]},
    size=lambda g: g.num_edges,
    check=check_features,
    edges=[100, 30_000],
    covers=[
        "resistance_embedding",
        "current_map",
        "resistance_shortcuts",
    ],
)


@features.register("torchflow")
def compute_features(g: tf.Graph, device: str) -> list[Tensor]:
    g = g.to(device)
    demand = g.weight.new_zeros(g.num_nodes)
    demand[0], demand[-1] = 1, -1
    actual = (
        tf.resistance_embedding(g, 32),
        tf.current_map(g, demand),
        tf.resistance_shortcuts(g, 4),
    )
    return [each.cpu() for each in actual]


def check_rewired(g: tf.Graph, new_arcs: Tensor) -> None:
    existing = g.to_scipy()[tuple(new_arcs.numpy())]
    require_condition(
        new_arcs.unique(dim=1).shape[1] == 8 and not existing.any(), "not four new edges"
    )


rewiring = Task(
    "Four shortcuts added to a PyG graph.",
    inputs={"mesh": FAMILIES["mesh"]},
    size=lambda g: g.num_edges,
    check=check_rewired,
    edges=[100, 30_000],
    covers=["ResistanceRewiring"],
)


@rewiring.register("torchflow")
def run_rewiring(g: tf.Graph, device: str) -> Tensor:
    from torchflow.integrations.pyg import ResistanceRewiring

    data = ResistanceRewiring(4)(g.to(device).to_pyg())
    return data.edge_index[:, data.edge_is_new].cpu()

"""Positional and structural encodings of molecule-sized graphs, against PyG and NumPy."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from torchflow.benchmarks import Task, map_on_cores, require_condition
from torchflow.benchmarks.tasks.resistances import list_molecule_inputs

NUM_VECTORS, WALK_LENGTH = 8, 16
NUM_CHECKED_GRAPHS = 20


class Dataset(NamedTuple):
    graphs: list[Any]  # PyG's `Data`
    batch: Any


def create_dataset(graphs: list[Any]) -> Dataset:
    return Dataset(graphs, import_module("torch_geometric.data").Batch.from_data_list(graphs))


def create_task(
    summary: str, is_correct: Callable, covers: list[str], excluded_input: str = ""
) -> Task:
    """Return a task whose answer is a list of blocks, which concatenate to one row per item."""

    def check_answer(dataset: Dataset, blocks: list[np.ndarray]) -> None:
        rows = np.concatenate(blocks)
        for data in dataset.graphs[:NUM_CHECKED_GRAPHS]:
            is_accurate, row_count = is_correct(data, rows)
            require_condition(is_accurate, "inaccurate")
            rows = rows[row_count:]

    inputs = list_molecule_inputs(create_dataset)
    return Task(
        summary,
        inputs={name: each for name, each in inputs.items() if name != excluded_input},
        size=lambda dataset: dataset.batch.num_edges // 2,
        check=check_answer,
        edges=[250_000],
        covers=covers,
    )


def register_transform(task: Task, name: str, attribute: str, *arguments: Any) -> None:
    """Register the torchflow transform `name`, on the whole batch and graph by graph."""

    def create_transform() -> Any:
        return getattr(import_module("torchflow.integrations.pyg"), name)(*arguments)

    @task.register("torchflow")
    def transform_batch(dataset: Dataset, device: str) -> list[np.ndarray]:
        batch = dataset.batch if device == "cpu" else dataset.batch.clone().to(device)
        return [create_transform()(batch)[attribute].numpy(force=True)]

    task.register("torchflow, one by one")(
        lambda dataset: [
            data[attribute].numpy() for data in map(create_transform(), dataset.graphs)
        ]
    )


def register_pyg(task: Task, name: str, attribute: str, *arguments: Any, **options: Any) -> None:
    def create_function() -> Callable[[Any], np.ndarray]:
        transform_class = getattr(import_module("torch_geometric.transforms"), name)
        transform = transform_class(*arguments, **options)
        return lambda data: transform(data)[attribute].numpy()

    register_loop(task, "PyG", create_function, "torch_geometric")


def register_loop(
    task: Task, name: str, create_function: Callable[[], Callable], package: str = "numpy"
) -> None:
    """Register a baseline that takes one graph at a time: in a loop, and on every core."""
    task.register(name, package=package)(
        lambda dataset: list(map(create_function(), dataset.graphs))
    )
    task.register(f"{name}, all cores", package=package)(
        lambda dataset: map_on_cores(create_function(), dataset.graphs)
    )


def build_adjacency(data: Any) -> np.ndarray:
    size, (u, v) = data.num_nodes, data.edge_index.numpy()
    return np.bincount(u * size + v, minlength=size**2).reshape(size, size).astype(float)


def compute_resistance_matrix(data: Any) -> np.ndarray:
    adjacency = build_adjacency(data)
    inverse = np.linalg.pinv(np.diag(adjacency.sum(1)) - adjacency, 1e-10, hermitian=True)
    return inverse.diagonal()[:, None] + inverse.diagonal() - 2 * inverse


def check_eigenvectors(data: Any, rows: np.ndarray) -> tuple[bool, int]:
    adjacency, vectors = build_adjacency(data), rows[: data.num_nodes]
    scale = adjacency.sum(1) ** -0.5
    laplacian = np.eye(len(scale)) - scale[:, None] * adjacency * scale
    values = np.diag(np.linalg.eigvalsh(laplacian)[1 : NUM_VECTORS + 1])
    return np.allclose(vectors.T @ laplacian @ vectors, values, atol=1e-5), len(vectors)


eigenvectors = create_task(
    "The 8 lowest eigenvectors after the null space. PyG runs with `is_undirected=True`.",
    check_eigenvectors,
    ["AddLaplacianEigenvectorPE"],
)
EIGENVECTOR_ARGUMENTS = "AddLaplacianEigenvectorPE", "laplacian_eigenvector_pe", NUM_VECTORS
register_transform(eigenvectors, *EIGENVECTOR_ARGUMENTS)
register_pyg(eigenvectors, *EIGENVECTOR_ARGUMENTS, is_undirected=True)


def check_return_probabilities(data: Any, rows: np.ndarray) -> tuple[bool, int]:
    walk = build_adjacency(data) / build_adjacency(data).sum(0)
    powers = [np.linalg.matrix_power(walk, step + 1).diagonal() for step in range(WALK_LENGTH)]
    return np.allclose(rows[: len(walk)].T, powers, atol=1e-5), len(walk)


random_walks = create_task(
    "The return probabilities of 16 steps.", check_return_probabilities, ["AddRandomWalkPE"]
)
register_transform(random_walks, "AddRandomWalkPE", "random_walk_pe", WALK_LENGTH)
register_pyg(random_walks, "AddRandomWalkPE", "random_walk_pe", WALK_LENGTH)


def compute_edge_resistances(data: Any) -> np.ndarray:
    return compute_resistance_matrix(data)[tuple(data.edge_index.numpy())]


def check_edge_resistances(data: Any, rows: np.ndarray) -> tuple[bool, int]:
    expected = compute_edge_resistances(data)
    return np.allclose(rows[: len(expected)], expected), len(expected)


edge_resistances = create_task(
    "The resistance of each arc. NumPy's `pinv` runs with `hermitian=True`.",
    check_edge_resistances,
    ["AddResistanceFeatures"],
)
register_transform(edge_resistances, "AddResistanceFeatures", "edge_resistance")
register_loop(edge_resistances, "NumPy pinv", lambda: compute_edge_resistances)


def check_resistance_matrix(data: Any, rows: np.ndarray) -> tuple[bool, int]:
    size = data.num_nodes
    return np.allclose(rows[0, :size, :size], compute_resistance_matrix(data)), 1


MAX_NODES = 38
resistance_matrices = create_task(
    "The resistances between all nodes of each graph, padded to 38 nodes.",
    check_resistance_matrix,
    ["AddResistanceMatrix", "compute_resistance_matrix"],
    excluded_input="large-molecules",
)
register_transform(resistance_matrices, "AddResistanceMatrix", "resistance_matrix", MAX_NODES)


def compute_padded_matrix(data: Any) -> np.ndarray:
    matrix = np.zeros((1, MAX_NODES, MAX_NODES), np.float32)
    matrix[0, : data.num_nodes, : data.num_nodes] = compute_resistance_matrix(data)
    return matrix


register_loop(resistance_matrices, "NumPy pinv", lambda: compute_padded_matrix)

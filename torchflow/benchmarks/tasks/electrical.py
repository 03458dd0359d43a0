"""Functions that need a few solves, from edge arrays. `solver` has the baselines."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import splu

import torchflow as tf
from torchflow.benchmarks import Task, require_condition
from torchflow.benchmarks.families import FAMILIES
from torchflow.benchmarks.files import read_connected_graph
from torchflow.benchmarks.tasks.solver import create_laplacian

PAIRS = 4
FOCAL_NODES = 24


def create_task(
    summary: str, compute_result: Callable[[tf.Graph], Any], check: Any, covers: str
) -> Task:
    inputs = {name: FAMILIES[name] for name in ("mesh", "power-law")}
    task = Task(
        summary,
        inputs,
        lambda g: g.num_edges,
        check,
        [100, 1_000_000],
        covers=[covers],
        read=read_connected_graph,
    )

    @task.register("torchflow")
    def run_torchflow(g: tf.Graph, device: str) -> np.ndarray:
        graph = tf.Graph.from_edges(*g.edges, g.weight.double(), device=device)
        return compute_result(graph).numpy(force=True)

    return task


def create_demands(g: tf.Graph, count: int) -> torch.Tensor:
    """Column j sends a unit from node j to the j-th from the end."""
    b = torch.eye(g.num_nodes, count, dtype=torch.float64, device=g.device)
    return b - b.flip(0)


def check_flow(g: tf.Graph, flow: np.ndarray) -> None:
    leaving, entering = (np.bincount(end, flow, g.num_nodes) for end in g.edges.numpy())
    require_condition(
        np.allclose(leaving - entering, create_demands(g, 1)[:, 0], atol=1e-7), "not conserved"
    )


def check_harmonic(g: tf.Graph, x: np.ndarray) -> None:
    require_condition(x[0] == 1 and x[-1] == 0, "the boundary values changed")
    require_condition(np.abs(create_laplacian(g) @ x)[1:-1].max() <= 1e-6, "not harmonic")


def check_pairs(g: tf.Graph, resistance: np.ndarray) -> None:
    b = create_demands(g, PAIRS).numpy()
    x = tf.solve(g, b).numpy()
    require_condition(
        np.abs(create_laplacian(g) @ x - b).max() <= 1e-7, "the reference is inaccurate"
    )
    require_condition(np.allclose(resistance, (x * b).sum(0), rtol=1e-6), "inaccurate")


flow = create_task(
    "A unit electrical flow from the first node to the last.",
    lambda g: tf.electrical_flow(g, create_demands(g, 1)[:, 0]).flow,
    check_flow,
    "electrical_flow",
)
harmonic = create_task(
    "The harmonic function that is 1 on the first node and 0 on the last.",
    lambda g: tf.harmonic(g, [0, g.num_nodes - 1], [1, 0]),
    check_harmonic,
    "harmonic",
)
pairs = create_task(
    f"The exact resistances of {PAIRS} pairs.",
    lambda g: tf.effective_resistance(g, [(j, g.num_nodes - 1 - j) for j in range(PAIRS)]),
    check_pairs,
    "effective_resistance",
)


def list_focal_nodes(g: tf.Graph) -> np.ndarray:
    return np.random.default_rng(0).permutation(g.num_nodes)[:FOCAL_NODES]


def compute_map_by_superlu(g: tf.Graph) -> np.ndarray:
    """One factorization, one solve for each focal node, and the currents of each pair."""
    nodes, (u, v), weight = list_focal_nodes(g), g.edges.numpy(), g.weight.double().numpy()
    factor = splu(create_laplacian(g).tocsc()[1:, 1:], "MMD_AT_PLUS_A", diag_pivot_thresh=0)
    demand = (np.arange(g.num_nodes)[:, None] == nodes).astype(float)
    potential = np.pad(factor.solve(demand[1:]), ((1, 0), (0, 0))).T
    flows = np.ascontiguousarray(weight * (potential[:, u] - potential[:, v]))
    total = sum(abs(first - second) for first, second in combinations(flows, 2))
    through_edges = np.bincount(u, total, g.num_nodes) + np.bincount(v, total, g.num_nodes)
    return (through_edges + (len(nodes) - 1) * demand.sum(1)) / 2


def check_map(g: tf.Graph, current: np.ndarray) -> None:
    require_condition(np.allclose(current, compute_map_by_superlu(g), atol=1e-5), "inaccurate")


cumulative_map = Task(
    f"The current through each cell of a raster, summed over all pairs of {FOCAL_NODES} cells.",
    inputs={name: FAMILIES[name] for name in ("grid", "image")},
    size=lambda g: g.num_edges,
    check=check_map,
    edges=[500_000],
    covers=["current_map"],
)
cumulative_map.register("SciPy SuperLU", package="scipy")(compute_map_by_superlu)


@cumulative_map.register("torchflow")
def compute_map(g: tf.Graph, device: str) -> np.ndarray:
    graph = tf.Graph.from_edges(*g.edges, g.weight.double(), device=device)
    return tf.current_map(graph, focal_nodes=list_focal_nodes(g)).numpy(force=True)

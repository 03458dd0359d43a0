"""Minimum-cost flows against OR-Tools, and the earth mover's distance against POT."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

import torchflow as tf
from torchflow.benchmarks import Task, require_condition
from torchflow.benchmarks.files import read_min_cost_arrays
from torchflow.benchmarks.min_cost_problems import (
    FAMILIES,
    Problem,
    generate_images,
    generate_random,
)
from torchflow.benchmarks.task import run_command
from torchflow.mincost import MinCostProblem


class SolvedProblems(NamedTuple):
    problems: list[Problem]
    optima: list[int | None]  # None for an infeasible problem


def solve_problem(p: Problem, device: str = "cpu", **options: Any) -> Any:
    arcs, supply, cost, capacity = (torch.as_tensor(each, device=device) for each in p)
    return tf.solve_min_cost_flow(arcs, supply, cost, capacity=capacity, **options)


def prove_optimum(p: Problem) -> int | None:
    """Return the lower bound that torchflow's potentials prove, computed without it."""
    try:
        potential = solve_problem(p).potential.long().numpy()
    except tf.InputError:
        return None
    reduced_cost = p.cost - potential[p.arcs[0]] + potential[p.arcs[1]]
    return int(p.supply @ potential + p.capacity @ reduced_cost.clip(max=0))


def create_problems(generate: Any, count: int, edges: int) -> SolvedProblems:
    problems = [generate(edges, np.random.default_rng(seed)) for seed in range(count)]
    return SolvedProblems(problems, list(map(prove_optimum, problems)))


def check_flows(solved: SolvedProblems, flows: list[np.ndarray | None]) -> None:
    for p, optimum, flow in zip(*solved, flows, strict=True):
        require_condition((flow is None) == (optimum is None), "the feasibility differs")
        if flow is not None:
            outflow, inflow = (np.bincount(nodes, flow, len(p.supply)) for nodes in p.arcs)
            require_condition((outflow - inflow == p.supply).all(), "the flow is not conserved")
            require_condition(((flow >= 0) & (flow <= p.capacity)).all(), "a bound is violated")
            require_condition(p.cost @ flow.astype(np.int64) == optimum, "the cost is not optimal")


def run_torchflow(solved: SolvedProblems, device: str, **options: Any) -> list[np.ndarray | None]:
    def find_flow(p: Problem) -> np.ndarray | None:
        try:
            return solve_problem(p, device, **options).flow.cpu().numpy()
        except tf.InputError:
            return None

    return list(map(find_flow, solved.problems))


def run_or_tools(solved: SolvedProblems) -> list[np.ndarray | None]:
    from ortools.graph.python.min_cost_flow import SimpleMinCostFlow

    def find_flow(p: Problem) -> np.ndarray | None:
        solver = SimpleMinCostFlow()
        arcs = solver.add_arcs_with_capacity_and_unit_cost(*p.arcs, p.capacity, p.cost)
        solver.set_nodes_supplies(np.arange(len(p.supply)), p.supply)
        return solver.flows(arcs) if solver.solve() == solver.OPTIMAL else None

    return list(map(find_flow, solved.problems))


def create_flow_task(summary: str, families: dict, count: int, **fields: Any) -> Task:
    task = Task(
        summary,
        inputs={name: partial(create_problems, each, count) for name, each in families.items()},
        size=lambda solved: sum(len(p.cost) for p in solved.problems),
        check=check_flows,
        **fields,
    )
    task.register("torchflow")(run_torchflow)
    task.register("OR-Tools", package="ortools")(run_or_tools)
    return task


flow = create_flow_task(
    "One exact minimum-cost flow, from arrays.",
    FAMILIES,
    1,
    edges=[10_000, 100_000, 1_000_000],
    timeout=10,
    covers=["solve_min_cost_flow"],
    read=lambda path: create_problems(lambda *_: read_min_cost_arrays(path), 1, 0),
)


def create_random_problems(edges: int) -> SolvedProblems:
    return create_problems(generate_random, max(1, edges // 200), 200)


agreement = Task(
    "Random problems of up to 400 arcs, one by one, with negative costs, loops and no solution.",
    inputs={"random": create_random_problems},
    size=flow.size,
    check=check_flows,
    edges=[100_000],
    quick_edges=600,
    implementations=dict(flow.implementations),
)
agreement.register("torchflow, electrical")(partial(run_torchflow, method="electrical"))

command = Task(
    "Write a DIMACS min file and solve it, in this process or in a new one.",
    inputs={"netgen": partial(create_problems, FAMILIES["netgen"], 1)},
    size=flow.size,
    check=lambda solved, value: require_condition([value] == solved.optima, "the cost differs"),
    edges=[100_000],
    covers=["mincost", "read_min_cost_problem"],
)


def solve_through_file(solve: Callable[[Path], int], solved: SolvedProblems) -> int:
    arcs, supply, cost, capacity = map(torch.as_tensor, solved.problems[0])
    with TemporaryDirectory() as directory:
        path = Path(directory, "problem.min")
        tf.write(MinCostProblem(tf.Graph.from_edges(*arcs, capacity), supply, cost), path)
        return solve(path)


@command.register("torchflow")
def run_reader(solved: SolvedProblems, device: str) -> int:
    read = partial(tf.read_min_cost_problem, device=device)
    return solve_through_file(lambda path: tf.solve_min_cost_flow(read(path)).exact, solved)


@command.register("torchflow mincost")
def run_mincost_command(solved: SolvedProblems, device: str) -> int:
    run = partial(run_command, "mincost", "--device", device)
    return solve_through_file(lambda path: run(path)["value"], solved)


def check_distance(images: np.ndarray, distance: float) -> dict[str, float]:
    expected = compute_distance(images, "cpu", method="electrical", eps=1e-7)
    require_condition(math.isclose(distance, expected, rel_tol=1e-6), "the distance differs")
    return {"distance": distance}


wasserstein = Task(
    "W₁ between two square images under the Manhattan distance, from the pixels.",
    inputs={"images": lambda edges: generate_images(max(2, math.isqrt(edges // 2)))},
    size=lambda images: 2 * images[0].size,
    check=check_distance,
    edges=[2 * 64**2, 2 * 128**2],
    covers=["compute_wasserstein_distance"],
)


@wasserstein.register("torchflow")
def compute_distance(images: np.ndarray, device: str, **options: Any) -> float:
    g = tf.Graph.from_grid(torch.ones(images.shape[1:], dtype=torch.float64, device=device))
    return tf.compute_wasserstein_distance(g, *images.reshape(2, -1), **options).item()


@wasserstein.register("POT emd2", package="pot")
def run_pot(images: np.ndarray) -> float:
    import ot

    pixels = np.argwhere(np.ones(images.shape[1:])).astype(float)
    distances = ot.dist(pixels, pixels, "cityblock")
    return float(ot.emd2(*images.reshape(2, -1), distances, numItermax=10**9))

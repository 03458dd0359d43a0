"""Minimum-cost flows and Wasserstein distances by the interior-point method."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import torchflow as tf
from benchmarks.gpu.checks import check_gap, require_close
from benchmarks.gpu.registry import CASES
from benchmarks.gpu.runner import Case, Job, Record
from torchflow.benchmarks import require_condition
from torchflow.benchmarks.min_cost_problems import FAMILIES, generate_images


def create_min_cost_flow(family: str, unit: float, edge_count: int, device: str) -> Job:
    problem = FAMILIES[family](edge_count, np.random.default_rng(0))
    arcs, supply, cost, capacity = (torch.as_tensor(each, device=device) for each in problem)
    cost = cost.double() * unit

    def check_result(result: Any) -> Record:
        outflow = torch.zeros_like(result.potential).index_add_(0, arcs[0], result.flow)
        require_close(outflow.index_add_(0, arcs[1], -result.flow), supply.double(), 1e-6)
        is_within_bounds = (result.flow >= 0) & (result.flow <= capacity)
        require_condition(bool(is_within_bounds.all()), "a bound is violated")
        return check_gap(result, 1e-6) | {"rounds": result.rounds}

    solve = partial(tf.solve_min_cost_flow, capacity=capacity, method="electrical")
    return Job(lambda: solve(arcs, supply, cost), check_result)


def create_wasserstein(edge_count: int, device: str) -> Job:
    """Moving an image by one pixel along its rows costs 1."""
    side = max(2, math.isqrt(edge_count // 2))
    image = torch.as_tensor(generate_images(side)[0], device=device)
    p, q = (torch.nn.functional.pad(image, padding) for padding in ((0, 1), (1, 0)))
    g = tf.Graph.from_grid(torch.ones_like(p))

    def check_result(distance: torch.Tensor) -> Record:
        require_close(distance, torch.ones_like(distance), 1e-6)
        return {}

    compute = partial(tf.compute_wasserstein_distance, method="electrical")
    return Job(lambda: compute(g, p.flatten(), q.flatten()), check_result)


def create_reading(_: int, device: str) -> Job:
    path = Path(__file__).parents[3] / "datasets/depots.min"
    return Job(
        partial(tf.read_min_cost_problem, path, device=device),
        lambda problem: require_close(problem.supply.abs().sum(), 320),
    )


CASES["read_min_cost_problem"] = Case(create_reading, 178)
CASES["solve_min_cost_flow"] = Case(partial(create_min_cost_flow, "grid", 1e-3), 3_000_000)
CASES["solve_min_cost_flow, integers"] = Case(partial(create_min_cost_flow, "netgen", 1), 1_000_000)
CASES["compute_wasserstein_distance"] = Case(create_wasserstein, 2 * 512**2)

"""Random minimum-cost flow problems, and checks that use no solver code of the library."""

import numpy as np
import torch
from scipy.optimize import linprog

import torchflow as tf

INFEASIBLE, UNBOUNDED = 2, 3  # linprog's statuses


def generate_problem(seed, *, is_integral, is_feasible=True, max_nodes=12):
    """Return keyword arguments with loops, parallel arcs, tight cuts and every kind of bound."""
    rng = np.random.default_rng(seed)
    n = rng.integers(1, max_nodes + 1)
    m = rng.integers(0, 5 * n)

    def draw(low, high, size=m):
        return 1.0 * rng.integers(low, high, size) if is_integral else rng.uniform(low, high, size)

    arcs = rng.integers(0, n, (2, m))
    lower_bound = draw(-4, 4) * (rng.random(m) < rng.choice([0, 0.3]))
    capacity = lower_bound + draw(0, 9) * (rng.random(m) < 0.9)
    flow = (lower_bound + draw(-3, 9)).clip(lower_bound, capacity)
    supply = flow @ (np.eye(n)[arcs[0]] - np.eye(n)[arcs[1]])
    if not is_feasible:
        np.add.at(supply, rng.integers(0, n, 2), draw(0, 9, 1) * [1, -1])
    capacity[rng.random(m) < rng.choice([0, 0.2, 1])] = np.inf
    lower_bound[rng.random(m) < rng.choice([0, 0, 0.05])] = -np.inf
    cost = draw(rng.choice([0, 0, -1, -9]), 10) * (rng.random(m) < rng.choice([0.5, 1]))
    names = "arcs", "supply", "cost", "capacity", "lower_bound"
    return dict(zip(names, (arcs, supply, cost, capacity, lower_bound), strict=True))


def solve_on_device(problem, device, **options):
    tensors = {name: torch.as_tensor(values, device=device) for name, values in problem.items()}
    return tf.solve_min_cost_flow(**tensors, **options)


def build_incidence(problem):
    identity = np.eye(len(problem["supply"]))
    return identity[problem["arcs"][0]] - identity[problem["arcs"][1]]


def solve_linear_program(problem):
    """Return the status and the optimum from HiGHS. A spare variable makes no program empty."""
    matrix = np.c_[build_incidence(problem).T, np.zeros(len(problem["supply"]))]
    bounds = [*zip(problem["lower_bound"], problem["capacity"], strict=True), (0, 0)]
    options = {"A_eq": matrix, "b_eq": problem["supply"], "bounds": bounds}
    if linprog(np.zeros(len(bounds)), **options).status == INFEASIBLE:
        return INFEASIBLE, None
    result = linprog(np.r_[problem["cost"], 0], **options)
    return (UNBOUNDED, None) if result.status else (0, result.fun)


def check_certificate(problem, result, regularization=0.0, rtol=1e-9):
    """Check the flow's feasibility, and recompute the value and the bound."""
    flow, potential = result.flow.double().numpy(force=True), result.potential.numpy(force=True)
    incidence, lower, upper = build_incidence(problem), problem["lower_bound"], problem["capacity"]
    assert (lower <= flow).all() and (flow <= upper).all()
    flow_scale = abs(flow).sum() + abs(problem["supply"]).sum()
    assert abs(incidence.T @ flow - problem["supply"]).sum() <= 10 * rtol * flow_scale
    value = problem["cost"] @ flow + regularization / 2 * flow @ flow
    reduced_cost = problem["cost"] - incidence @ potential
    cost_scale = abs(problem["cost"]).max(initial=0) + potential.max()
    if regularization:
        best = (-reduced_cost / regularization).clip(lower, upper)
    else:
        best = np.where(reduced_cost < 0, upper, lower)
        best = np.where(np.isinf(best) & (abs(reduced_cost) <= 1e-6 * cost_scale), flow, best)
    bound = problem["supply"] @ potential + (reduced_cost + regularization / 2 * best) @ best
    np.testing.assert_allclose(result.value.item(), value, 0, rtol * cost_scale * flow_scale)
    np.testing.assert_allclose(
        result.bound.item(), bound, 1e-6, 10 * rtol * cost_scale * flow_scale
    )
    assert result.gap <= 1e-6

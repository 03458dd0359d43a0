"""New weights on the same graph, against a new setup."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

import torchflow as tf
from torchflow import kernels
from torchflow.benchmarks import Task
from torchflow.benchmarks.families import FAMILIES
from torchflow.benchmarks.tasks.solver import check_answer, create_system
from torchflow.linalg.workspace import Workspace


@dataclass
class Reweighting:
    """A graph, and two weightings within 10% of its own, which the runs take in turn."""

    g: tf.Graph
    weights: list[Tensor]

    @cached_property
    def solver(self) -> tf.LaplacianSolver:
        return tf.LaplacianSolver(self.g)

    def take_weight(self) -> Tensor:
        self.weights.reverse()
        return self.weights[0]


def create_reweighting(source: Callable[[Any], tf.Graph], argument: Any) -> Reweighting:
    g, generator = source(argument), torch.Generator().manual_seed(0)
    factors = 0.9 + 0.2 * torch.rand(2, g.num_edges, dtype=torch.float64, generator=generator)
    return Reweighting(g, [g.weight * factor for factor in factors])


def complete_setup(solver: tf.LaplacianSolver) -> tf.LaplacianSolver:
    """Do the work that a setup defers to the next solve: the buffers and the products' layouts."""
    assert solver._setup is not None
    system = solver._setup[0].system
    backend = kernels.select_backend(system.unit.device, system.matrix.adjacency.num_entries)
    Workspace(system, 1, backend).get_pass(system, system.strategy)
    return solver


def check_solver(problem: Reweighting, answer: tuple[Tensor, Any]) -> None:
    weight, solver = answer
    system = create_system(problem.g.with_weight, 1, weight)
    check_answer(system, solver.solve(system.b).x.numpy())


update = Task(
    "A solver for weights that changed by up to 10%, with the work deferred to its next solve.",
    inputs={
        name: partial(create_reweighting, FAMILIES[name])
        for name in ("grid", "mesh", "3d-grid", "knn", "road", "power-law")
    },
    size=lambda problem: problem.g.num_edges,
    check=check_solver,
    covers=["LaplacianSolver"],
    read=partial(create_reweighting, tf.read),
)


@update.register("torchflow")
def run_update(problem: Reweighting) -> tuple[Tensor, Any]:
    problem.solver.update(weight := problem.take_weight())
    return weight, complete_setup(problem.solver)


@update.register("torchflow, new setup")
def run_new_setup(problem: Reweighting) -> tuple[Tensor, Any]:
    weight = problem.take_weight()
    return weight, complete_setup(tf.LaplacianSolver(tf.Graph.from_edges(*problem.g.edges, weight)))

"""How the time and the memory per edge grow, for each function that is meant for large graphs.

Each input reuses the problem, the call and the check of another task.
"""

from functools import partial
from typing import Any, NamedTuple

from torchflow.benchmarks import Task
from torchflow.benchmarks.task import find_tasks

SOURCES = {
    "solve, grid": ("solver.single", "grid"),
    "solve, mesh": ("solver.single", "mesh"),
    "solve, road": ("solver.single", "road"),
    "solve, power-law": ("solver.single", "power-law"),
    "electrical_flow": ("electrical.flow", "mesh"),
    "harmonic": ("electrical.harmonic", "mesh"),
    "effective_resistance, pairs": ("electrical.pairs", "mesh"),
    "effective_resistance, sketch": ("resistances.sketch", "mesh"),
    "max_flow, 3d-grid": ("flow.single", "3d-grid"),
    "max_flow, per-pixel": ("flow.single", "per-pixel"),
    "max_flow, electrical": ("interior_point.flow", "3d-grid"),
    "heat_kernel": ("diffusion.heat_1", "mesh"),
    "pagerank": ("diffusion.pagerank", "power-law"),
    "lazy_walk": ("diffusion.walk", "mesh"),
    "lowest_eigenpairs": ("diffusion.eigenpairs", "3d-grid"),
    "concurrent_flow": ("routing.concurrent", "road, 4 sources"),
    "oblivious_routing": ("routing.oblivious", "mesh"),
    "sparsify": ("sparsify.large", "knn"),
    "balanced_separator": ("cuts.large", "mesh"),
    "partition": ("cuts.parts", "mesh"),
    "max_cut": ("cuts.max_cut", "power-law"),
    "covering_lp": ("covering.to_one_percent", "random"),
}


class DelegatedProblem(NamedTuple):
    name: str
    problem: Any

    @property
    def task(self) -> Task:
        return find_tasks(self.name)[self.name]


def create_problem(name: str, label: str, edges: int) -> DelegatedProblem:
    return DelegatedProblem(name, find_tasks(name)[name].inputs[label](edges))


def check_answer(delegated: DelegatedProblem, answer: Any) -> None:
    delegated.task.check(delegated.problem, answer)


per_edge = Task(
    "The functions for large graphs, at 1M and 10M edges.",
    inputs={label: partial(create_problem, *source) for label, source in SOURCES.items()},
    size=lambda delegated: delegated.task.size(delegated.problem),
    check=check_answer,
    edges=[1_000_000, 10_000_000],
)


@per_edge.register("torchflow")
def run_torchflow(delegated: DelegatedProblem, device: str) -> Any:
    return delegated.task.implementations["torchflow"].bind_device(device)(delegated.problem)

"""The cases by name. Importing `benchmarks.gpu.cases` registers them all."""

from collections.abc import Callable
from functools import partial

import torchflow as tf
from benchmarks.gpu.inputs import create_graph
from benchmarks.gpu.runner import Case, Job

CASES: dict[str, Case] = {}


def register_case(name: str, family: str, edge_count: int) -> Callable:
    """Add a function from a graph of `family` to a `Job`, as the case `name`."""

    def add_case(create_job: Callable[[tf.Graph], Job]) -> Callable[[tf.Graph], Job]:
        CASES[name] = Case(partial(_create_job_on_graph, create_job, family), edge_count)
        return create_job

    return add_case


def _create_job_on_graph(create_job: Callable, family: str, edge_count: int, device: str) -> Job:
    return create_job(create_graph(family, edge_count, device))

"""Maximum flow by electrical flows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torchflow as tf
from benchmarks.gpu.checks import check_gap, require_close
from benchmarks.gpu.counting import register_definition
from benchmarks.gpu.registry import CASES
from benchmarks.gpu.runner import Case, Job, Record
from torchflow import kernels
from torchflow.benchmarks import require_condition
from torchflow.benchmarks.families import create_grid_flow_problem
from torchflow.flow import sweep_cut
from torchflow.kernels import incidence


def call_definition(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a primitive's dispatcher so that it selects the torch definition."""
    with kernels.override_backend(kernels.Backend()):
        return function(*arguments, **options)


for function in (
    incidence.bind_incidence,
    incidence.bind_incidence_transpose,
    incidence.compute_relaxed_squares,
    incidence.sum_signed_flows,
):
    launcher = f"torchflow.kernels._triton.incidence.{function.__name__}"
    register_definition(launcher, partial(call_definition, function))
register_definition("torchflow.flow._triton.sweep_cut.bind_sweep", sweep_cut.bind_sweep)


def create_max_flow(method: str, max_gap: float, edge_count: int, device: str) -> Job:
    side = int((edge_count / 2) ** 0.5)
    g, source, sink = create_grid_flow_problem(side, side, device=device)

    def check_result(result: Any) -> Record:
        outflow = g.incidence().double().T @ result.flow.double()
        require_close(outflow[source].sum(), result.value, 1e-5)
        require_condition(bool((result.flow.abs() <= g.weight).all()), "a capacity is exceeded")
        return check_gap(result, max_gap)

    return Job(
        lambda: tf.max_flow(g.to_edges(), source, sink, method=method, eps=max_gap), check_result
    )


CASES["max_flow, electrical"] = Case(partial(create_max_flow, "electrical", 1e-6), 3_000_000)
CASES["max_flow, mwu"] = Case(partial(create_max_flow, "mwu", 0.01), 130_000)

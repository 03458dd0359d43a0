"""Concurrent flow and oblivious routing."""

from functools import partial
from typing import Any

import torch

import torchflow as tf
from benchmarks.gpu.checks import check_gap, require_close
from benchmarks.gpu.counting import register_definition
from benchmarks.gpu.inputs import create_demand
from benchmarks.gpu.registry import register_case
from benchmarks.gpu.runner import Job
from torchflow.flow import arc_relaxation

for name in ("bind_relaxation", "bind_parent_selection"):
    launcher = f"torchflow.flow._triton.arc_relaxation.{name}"
    register_definition(launcher, getattr(arc_relaxation, name))


@register_case("concurrent_flow", "grid", 10_000)
def create_concurrent_flow(g: tf.Graph) -> Job:
    terminals = torch.randperm(g.num_nodes, device=g.device)[:16].view(2, -1)
    return Job(lambda: tf.concurrent_flow(g, *terminals), partial(check_gap, max_gap=0.01))


@register_case("oblivious_routing", "mesh", 100_000)
def create_oblivious_routing(g: tf.Graph) -> Job:
    b = create_demand(g, 1)

    def check_result(routing: Any) -> None:
        require_close(g.incidence().T @ routing(b), b)

    return Job(lambda: tf.oblivious_routing(g), check_result)

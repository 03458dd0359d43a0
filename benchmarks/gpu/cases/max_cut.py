"""MaxCut."""

import torch

import torchflow as tf
from benchmarks.gpu.checks import check_cut
from benchmarks.gpu.counting import register_definition
from benchmarks.gpu.registry import register_case
from benchmarks.gpu.runner import Job
from torchflow.benchmarks import require_condition
from torchflow.cuts.sphere_step import bind_sphere_step

register_definition("torchflow.cuts._triton.sphere_step.bind_sphere_step", bind_sphere_step)


@register_case("max_cut", "power-law", 1_000_000)
def create_max_cut(g: tf.Graph) -> Job:
    return Job(lambda: tf.max_cut(g), lambda cut: check_cut(g, cut.side, cut.value))


@register_case("max_cut, relaxation of a signed grid", "grid", 20_000_000)
def create_relaxation(g: tf.Graph) -> Job:
    weight = torch.randn_like(g.weight).sign()

    def check_result(cut: tf.MaxCut) -> dict[str, float]:
        require_condition(bool(cut.bound <= 1.005 * cut.relaxed + 1e-9), "the gap exceeds 0.005")
        return {"nodes": g.num_nodes, "relaxed": float(cut.relaxed), "bound": float(cut.bound)}

    return Job(lambda: tf.max_cut(g, weight=weight, sweeps=0), check_result)

"""Potentials and currents."""

import torch
from torch import Tensor

import torchflow as tf
from benchmarks.gpu.checks import check_residual, require_close
from benchmarks.gpu.inputs import create_demand
from benchmarks.gpu.registry import register_case
from benchmarks.gpu.runner import Job
from torchflow.benchmarks import require_condition


@register_case("harmonic", "mesh", 1_000_000)
def create_harmonic(g: tf.Graph) -> Job:
    def check_result(x: Tensor) -> None:
        outflow = g.laplacian() @ x
        require_condition(bool(outflow[2:].norm() <= 1e-6 * outflow.norm()), "not harmonic")

    return Job(lambda: tf.harmonic(g, [0, 1], [0.0, 1.0]), check_result)


@register_case("electrical_flow", "mesh", 1_000_000)
def create_electrical_flow(g: tf.Graph) -> Job:
    b = create_demand(g, 4)
    return Job(lambda: tf.electrical_flow(g, b), lambda each: check_residual(g, each.potential, b))


@register_case("current_map", "mesh", 1_000_000)
def create_current_map(g: tf.Graph) -> Job:
    b = create_demand(g, 1)
    flow = tf.electrical_flow(g, b).flow
    expected = (g.incidence().abs().T @ flow.abs() + b.abs()) / 2
    return Job(lambda: tf.current_map(g, b), lambda x: require_close(x.flatten(), expected[:, 0]))


@register_case("current_map, 66 pairs", "grid", 1_000_000)
def create_cumulative_map(g: tf.Graph) -> Job:
    nodes = torch.randperm(g.num_nodes, device=g.device)[:12]

    def check_result(current: Tensor) -> None:
        require_close(current, tf.current_map(g, pairs=torch.combinations(nodes).T))

    return Job(lambda: tf.current_map(g, focal_nodes=nodes), check_result)

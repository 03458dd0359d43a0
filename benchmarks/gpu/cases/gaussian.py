"""Log-determinants and samples of Gaussian fields."""

from functools import partial

import torch
from torch import Tensor

import torchflow as tf
from benchmarks.gpu.checks import require_close
from benchmarks.gpu.registry import register_case
from benchmarks.gpu.runner import Job
from torchflow.benchmarks import require_condition

SHIFT = 0.01
SAMPLE_COUNT = 16


def create_log_determinant(g: tf.Graph) -> Job:
    inputs = g.weight.clone().requires_grad_(), g.weight.new_full((g.num_nodes,), SHIFT)
    inputs[1].requires_grad_()

    def compute_gradients() -> tuple[Tensor, ...]:
        value = tf.compute_log_determinant(g, weight=inputs[0], shift=inputs[1])
        return torch.autograd.grad(value.sum(), inputs)

    def check_result(gradients: tuple[Tensor, ...]) -> None:
        """The determinant is homogeneous of degree n."""
        degree = sum(map(torch.dot, inputs, gradients)).detach()
        require_close(degree, torch.full_like(degree, g.num_nodes), 1e-2)

    return Job(compute_gradients, check_result)


def create_samples(g: tf.Graph) -> Job:
    def check_result(x: Tensor) -> None:
        energy = float((x * (g.laplacian() @ x + SHIFT * x)).mean())
        require_condition(abs(energy - 1) <= 5 * (2 / x.numel()) ** 0.5, f"{energy=}")

    return Job(partial(tf.sample_gaussian_field, g, SAMPLE_COUNT, shift=SHIFT), check_result)


for name, family, edge_count in (
    ("grid", "grid", 2_000_000),
    ("64 molecules", "molecules", 64 * 40),
    ("4096 molecules", "molecules", 4096 * 40),
):
    register_case(f"compute_log_determinant, {name}", family, edge_count)(create_log_determinant)
    register_case(f"sample_gaussian_field, {name}", family, edge_count)(create_samples)

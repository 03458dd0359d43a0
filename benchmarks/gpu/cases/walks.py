"""Walks and diffusion."""

from functools import partial

import torch
from torch import Tensor

import torchflow as tf
from benchmarks.gpu import counting
from benchmarks.gpu.checks import compute_degrees, require_close
from benchmarks.gpu.inputs import EDGES_PER_MOLECULE, create_demand
from benchmarks.gpu.registry import register_case
from benchmarks.gpu.runner import Job
from torchflow.benchmarks import require_condition
from torchflow.kernels import recurrence_steps

for name in ("bind_product", "bind_sampled_product", "bind_recurrence", "bind_adjoint_recurrence"):
    definition = getattr(recurrence_steps, name)
    counting.register_definition(f"torchflow.kernels._triton.recurrence_steps.{name}", definition)


@register_case("pagerank, 64 columns", "power-law", 1_000_000)
def create_pagerank(g: tf.Graph) -> Job:
    start = create_demand(g, 64).abs()

    def check_result(x: Tensor) -> None:
        require_close(x, 0.15 * start + 0.85 * (g.adjacency() @ (x / compute_degrees(g))))

    return Job(lambda: tf.pagerank(g, start), check_result)


@register_case("heat_kernel, 64 columns", "grid", 1_000_000)
def create_heat_kernel(g: tf.Graph) -> Job:
    start = create_demand(g, 64)

    def check_result(x: Tensor) -> None:
        laplacian, term, expected = g.laplacian(), start, start
        for order in range(1, 50):  # the Taylor series; a unit grid has |L| <= 8
            term = laplacian @ term / -order
            expected = expected + term
        require_close(x, expected)

    return Job(lambda: tf.heat_kernel(g, start, 1.0), check_result)


@register_case("heat_kernel with backward, 64 columns", "mesh", 10_000)
def create_heat_kernel_backward(g: tf.Graph) -> Job:
    start, direction = create_demand(g, 64).requires_grad_(), create_demand(g, 64)
    weight, time = g.weight.clone().requires_grad_(), start.new_ones(()).requires_grad_()

    def compute_gradients() -> tuple[Tensor, ...]:
        x = tf.heat_kernel(g, start, time, weight=weight)
        return x.detach(), *torch.autograd.grad(x, (start, weight, time), direction)

    def check_result(result: tuple[Tensor, ...]) -> None:
        x, start_gradient, weight_gradient, time_gradient = result
        require_close((start.detach() * start_gradient).sum(), (x * direction).sum())
        # Sums against a random direction cancel, which amplifies the relative error.
        require_close(time_gradient, -((g.laplacian() @ x) * direction).sum(), 1e-4)
        require_close(weight_gradient @ g.weight, time_gradient, 1e-4)  # t scales all weights

    return Job(compute_gradients, check_result)


@register_case("lazy_walk, 64 columns", "mesh", 1_000_000)
def create_lazy_walk(g: tf.Graph) -> Job:
    start = expected = create_demand(g, 64)
    adjacency, degrees = g.adjacency(), compute_degrees(g)
    for _ in range(10):
        expected = (expected + adjacency @ (expected / degrees)) / 2
    return Job(lambda: tf.lazy_walk(g, start, 10), lambda x: require_close(x, expected))


@register_case("diffusion_matrix", "mesh", 10_000)
def create_diffusion_matrix(g: tf.Graph) -> Job:
    def check_result(matrix: Tensor) -> None:
        transition = g.adjacency().to_dense() / compute_degrees(g).T
        expected = 0.15 * torch.linalg.inv(
            torch.eye(g.num_nodes).to(transition) - 0.85 * transition
        )
        require_close(matrix.to_dense().max(), expected.max())

    return Job(lambda: tf.diffusion_matrix(g, 8, restart=0.15), check_result)


@register_case("pagerank with backward, directed", "power-law", 1_000_000)
def create_directed_pagerank(g: tf.Graph) -> Job:
    arcs = torch.where(torch.rand_like(g.weight) < 0.5, g.edges, g.edges.flip(0))
    weight, start = torch.rand_like(g.weight).requires_grad_(), create_demand(g, 1)[:, 0].abs()

    def compute_gradient() -> tuple[Tensor, Tensor]:
        rank = tf.pagerank(arcs, start, weight=weight)
        return rank.detach(), torch.autograd.grad(rank, weight, start)[0]

    def check_result(result: tuple[Tensor, Tensor]) -> None:
        (rank, gradient), (tails, heads), w = result, arcs, weight.detach()
        degree = torch.zeros_like(start).index_add(0, tails, w)
        moved = torch.zeros_like(start).index_add(0, heads, w * (rank / degree)[tails])
        dangling_mass = rank[degree == 0].sum() * start / start.sum()
        require_close(rank, 0.15 * start + 0.85 * (moved + dangling_mass))
        check_scale_invariance(w, gradient)

    return Job(compute_gradient, check_result)


def check_scale_invariance(weight: Tensor, gradient: Tensor) -> None:
    moments = weight * gradient
    require_condition(bool(moments.sum().abs() < 1e-6 * moments.abs().sum()), "a wrong gradient")


def check_second_step(g: tf.Graph, probabilities: Tensor) -> None:
    inverse_degrees = 1 / compute_degrees(g)
    expected = inverse_degrees * (g.with_weight(g.weight.square()).adjacency() @ inverse_degrees)
    require_close(probabilities[:, 1:2], expected)


def create_return_probabilities(g: tf.Graph) -> Job:
    return Job(lambda: tf.compute_return_probabilities(g, 16), partial(check_second_step, g))


for label, family, edge_count in (
    ("64 molecules", "molecules", 64 * EDGES_PER_MOLECULE),
    ("4,096 molecules", "molecules", 4096 * EDGES_PER_MOLECULE),
    ("mesh", "mesh", 100_000),
):
    register = register_case(f"compute_return_probabilities, {label}", family, edge_count)
    register(create_return_probabilities)


@register_case("compute_return_probabilities with backward", "molecules", 256 * EDGES_PER_MOLECULE)
def create_return_probabilities_backward(g: tf.Graph) -> Job:
    weight = g.weight.clone().requires_grad_()

    def compute_gradient() -> Tensor:
        probabilities = tf.compute_return_probabilities(g, 16, weight=weight)
        return torch.autograd.grad(probabilities.square().sum(), weight)[0]

    return Job(compute_gradient, partial(check_scale_invariance, g.weight))


@register_case("apply_spectral_filter with backward", "molecules", 4096 * EDGES_PER_MOLECULE)
def create_spectral_filter(g: tf.Graph) -> Job:
    start = create_demand(g, 16)
    times = torch.linspace(0.5, 4, 16).to(start).requires_grad_()
    expected = tf.heat_kernel(g, start, times[None], normalization="symmetric")[0]

    def compute_gradient() -> Tensor:
        x = tf.apply_spectral_filter(
            g, start, lambda value: (-value[:, None] * times).exp(), normalization="symmetric"
        )
        return torch.autograd.grad(x, times, start)[0]

    expected_gradient = torch.autograd.grad(expected, times, start)[0]
    return Job(compute_gradient, lambda gradient: require_close(gradient, expected_gradient))

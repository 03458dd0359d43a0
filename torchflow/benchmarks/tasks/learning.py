"""Gradients through solves, and the layers and transforms for PyTorch Geometric."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import torchflow as tf
from torchflow.benchmarks import Task, require_condition
from torchflow.benchmarks.families import FAMILIES
from torchflow.benchmarks.tasks.solver import create_laplacian

SHIFT = 1e-3  # torch-sla takes no singular matrix
MAX_STEPS = {"pytorch": 10_000, "pyamg": 100}


class Loss(NamedTuple):
    """Σ c · (L + SHIFT)⁻¹ b."""

    edges: Tensor
    weight: Tensor
    b: Tensor
    c: Tensor


def create_loss(family: Callable[[int], tf.Graph], edges: int) -> Loss:
    g = family(edges)
    b, c = torch.from_numpy(np.random.default_rng(0).normal(size=(2, g.num_nodes, 10)))
    return Loss(g.edges, g.weight.double(), b, c)


def check_gradients(problem: Loss, answer: list[Tensor]) -> None:
    """x and b's gradient solve their systems, and the weights' gradient follows from the two."""
    (u, v), (x, *gradients) = problem.edges, answer
    matrix = create_laplacian(tf.Graph.from_edges(u, v, problem.weight, num_nodes=len(x)))
    for solution, rhs in zip([x, *gradients[:1]], (problem.b, problem.c), strict=False):
        residual = rhs - SHIFT * solution - torch.from_numpy(matrix @ solution.numpy())
        require_condition(
            (residual.norm(dim=0) <= 1.1e-8 * rhs.norm(dim=0)).all(), "a residual is too large"
        )
    if gradients:
        y, weight_gradient = gradients
        expected = -((x[u] - x[v]) * (y[u] - y[v])).sum(1)
        require_condition(
            (weight_gradient - expected).norm() <= 1e-6 * expected.norm(), "a wrong gradient"
        )


def compute_gradients(
    solve: Callable[..., Tensor], problem: Loss, device: str = "cpu"
) -> list[Tensor]:
    edges, weight, b, c = (each.detach().to(device) for each in problem)
    x = solve(edges, weight.requires_grad_(), b.requires_grad_())
    return [each.detach().cpu() for each in (x, *torch.autograd.grad(x, (b, weight), c))]


def solve_torchflow(edges: Tensor, weight: Tensor, b: Tensor) -> Tensor:
    return tf.solve(tf.Graph.from_edges(*edges, weight, num_nodes=len(b)), b, shift=SHIFT)


def run_torch_sla(backend: str, method: str, problem: Loss) -> list[Tensor]:
    from torch_sla import spsolve

    def solve(edges: Tensor, weight: Tensor, b: Tensor) -> Tensor:
        matrix = tf.Graph.from_edges(*edges, weight, num_nodes=len(b)).laplacian(SHIFT)
        solve_for = partial(spsolve, matrix.values(), *matrix.indices(), matrix.shape)
        if method == "lu":
            return solve_for(b, backend, method)
        # Its iterative methods take one column at a time.
        solve_for = partial(solve_for, tol=1e-8, atol=0.0, maxiter=MAX_STEPS[backend])
        return torch.stack([solve_for(each, backend, method) for each in b.T], 1)

    return compute_gradients(solve, problem)


backward = Task(
    "A solve with 10 columns to 1e-8, and its gradients in the weights and the right-hand side.",
    inputs={name: partial(create_loss, FAMILIES[name]) for name in ("image", "mesh", "power-law")},
    size=lambda problem: len(problem.weight),
    check=check_gradients,
    edges=[100_000],
    timeout=5,
    covers=["solve"],
)
backward.register("torchflow")(partial(compute_gradients, solve_torchflow))
backward.register("torchflow, forward only")(
    lambda problem, device: [solve_torchflow(*(each.to(device) for each in problem[:3])).cpu()]
)
backward.register("torch-sla LU")(partial(run_torch_sla, "scipy", "lu"))
backward.register("torch-sla CG")(partial(run_torch_sla, "pytorch", "cg"))
backward.register("torch-sla PyAMG")(partial(run_torch_sla, "pyamg", "ruge_stuben"))


def check_step(g: tf.Graph, answer: tuple[Tensor, Tensor]) -> None:
    probabilities, gradient = answer
    require_condition(
        (probabilities.sum(1) - 1).abs().max() < 1e-3, "the classes do not add up to 1"
    )
    # Nothing in the model changes when all the weights are scaled.
    moments = gradient * g.to_edge_index()[1]
    require_condition(moments.sum().abs() < 1e-3 * moments.abs().sum(), "a wrong gradient")


layers = Task(
    "A training step through heat and PageRank layers and harmonic propagation, on 8 channels.",
    inputs={"mesh": FAMILIES["mesh"]},
    size=lambda g: g.num_edges,
    check=check_step,
    edges=[100, 100_000],
    covers=["harmonic", "HeatDiffusion", "PageRankDiffusion", "HarmonicPropagation"],
)


@layers.register("torchflow")
def run_training_step(g: tf.Graph, device: str) -> tuple[Tensor, Tensor]:
    from torchflow.integrations import pyg

    arcs, weight = g.to(device).to_edge_index()
    weight, nodes = weight.double().requires_grad_(), torch.arange(g.num_nodes, device=device)
    x = (nodes[:, None] * torch.arange(1, 9, device=device)).double().sin()
    for layer in (pyg.HeatDiffusion(learn=True), pyg.PageRankDiffusion(learn=True)):
        x = layer.to(device)(x, arcs, weight)
    probabilities = pyg.HarmonicPropagation()(x.softmax(1), arcs, nodes[::10], weight)
    probabilities.square().sum().backward()
    assert weight.grad is not None
    return probabilities.detach().cpu(), weight.grad.cpu()

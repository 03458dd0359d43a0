"""Batches of molecules, whose launches must not grow with the number of graphs."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import torchflow as tf
from benchmarks.gpu.checks import check_leverage, check_residual, require_close
from benchmarks.gpu.counting import register_definition
from benchmarks.gpu.inputs import EDGES_PER_MOLECULE, create_demand
from benchmarks.gpu.registry import register_case
from benchmarks.gpu.runner import Job
from torchflow.dispatch import Target
from torchflow.linalg import small_matrices
from torchflow.linalg.small_eigenpairs import DenseLaplacians


def rank_nodes(edges: Tensor, weight: Tensor, batch: Tensor, num_graphs: int) -> tuple[Tensor, ...]:
    arguments = edges, weight, batch, len(batch), num_graphs, Target.TENSOR_OPS
    rank, sizes, *summary = small_matrices.rank_nodes(*arguments)
    return rank, sizes, torch.tensor(summary)


def decompose_laplacians(
    adjacency: Tensor, label: Tensor, sizes: Tensor, k: int, is_normalized: bool, skip: bool
) -> tuple[Tensor, ...]:
    laplacians = DenseLaplacians(adjacency, label, sizes, is_normalized, Target.TENSOR_OPS)
    return laplacians.compute_eigenpairs(k, skip)


for definition in (rank_nodes, small_matrices.label_components, small_matrices.invert_laplacians):
    register_definition(
        f"torchflow.linalg._triton.small_matrices.{definition.__name__}", definition
    )
register_definition("torchflow.linalg._triton.jacobi.decompose_laplacians", decompose_laplacians)


def register_molecules(name: str, graph_count: int) -> Callable:
    edge_count = graph_count * EDGES_PER_MOLECULE
    return register_case(f"{name}, {graph_count:,} molecules", "molecules", edge_count)


def convert_to_arcs(g: tf.Graph) -> SimpleNamespace:
    """Return the attributes that a PyG `Batch` of `g` has."""
    arcs, weight = g.to_edge_index()
    sizes = {"num_nodes": g.num_nodes, "num_graphs": g.num_graphs}
    return SimpleNamespace(edge_index=arcs, edge_weight=weight, batch=g.batch, **sizes)


@register_molecules("effective_resistance", 64)
@register_molecules("effective_resistance", 4096)
def create_resistances(g: tf.Graph) -> Job:
    return Job(lambda: tf.effective_resistance(g), partial(check_leverage, g, rtol=1e-9))


@register_molecules("effective_resistance of arcs", 4096)
def create_arc_resistances(g: tf.Graph) -> Job:
    batch = convert_to_arcs(g)
    return Job(
        lambda: tf.effective_resistance(batch),
        lambda resistance: check_leverage(g, resistance[: g.num_edges], 1e-9),
    )


@register_molecules("effective_resistance with backward", 256)
def create_resistance_gradient(g: tf.Graph) -> Job:
    weight = g.weight.clone().requires_grad_()

    def compute_gradient() -> tuple[Tensor, Tensor]:
        total = tf.effective_resistance(g, weight=weight).sum()
        return total.detach(), *torch.autograd.grad(total, weight)

    # Resistances are homogeneous of degree -1 in the weights.
    return Job(compute_gradient, lambda result: require_close(result[1] @ g.weight, -result[0]))


@register_molecules("solve with backward", 256)
def create_solve_gradient(g: tf.Graph) -> Job:
    b, weight = create_demand(g, 16), g.weight.clone().requires_grad_()

    def compute_gradient() -> tuple[Tensor, Tensor]:
        x = tf.solve(g, b, weight=weight)
        return x.detach(), *torch.autograd.grad(x, weight, b)

    def check_result(result: tuple[Tensor, Tensor]) -> None:
        x, gradient = result
        check_residual(g, x, b)
        require_close(gradient, -(g.incidence() @ x).square().sum(1))

    return Job(compute_gradient, check_result)


@register_molecules("compute_resistance_matrix", 256)
def create_resistance_matrix(g: tf.Graph) -> Job:
    def check_result(matrices: Tensor) -> None:
        require_close(matrices.sum((1, 2)) / 2, tf.total_resistance(g.to("cpu")))

    return Job(lambda: tf.compute_resistance_matrix(g), check_result)


@register_molecules("lowest_eigenpairs", 256)
@register_molecules("lowest_eigenpairs", 4096)
def create_eigenpairs(g: tf.Graph) -> Job:
    def check_result(pairs: Any) -> None:
        require_close(g.laplacian() @ pairs.vectors, pairs.vectors * pairs.values[g.batch], 1e-9)
        require_close(pairs.vectors.square().sum(), 8 * g.num_graphs, 1e-9)

    return Job(lambda: tf.lowest_eigenpairs(g, 8, skip_null_space=True), check_result)


@register_molecules("lowest_eigenpairs of arcs, normalized, with backward", 256)
def create_eigenpair_gradient(g: tf.Graph) -> Job:
    def compute_gradient(batch: SimpleNamespace) -> Tensor:
        weight = batch.edge_weight.detach().requires_grad_()
        options = {"normalization": "symmetric", "skip_null_space": True}
        pairs = tf.lowest_eigenpairs(batch, 8, weight=weight, **options)
        return torch.autograd.grad(pairs.values.sum() + pairs.vectors.pow(3).sum(), weight)[0]

    batch, host_batch = convert_to_arcs(g), convert_to_arcs(g.to("cpu"))
    return Job(
        partial(compute_gradient, batch),
        lambda gradient: require_close(gradient, compute_gradient(host_batch)),
    )

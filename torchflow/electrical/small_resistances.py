"""Resistances of small graphs from dense inverses, in a fixed number of operations.

Each function returns None if the input does not suit it, or if it cannot certify its result.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from torchflow.dispatch import Target, amortize_compilation, select_target
from torchflow.linalg import single_graph
from torchflow.linalg.dense_batches import MAX_CONDITION
from torchflow.linalg.small_graphs import GraphTensors, SmallGraphs, is_certified
from torchflow.linalg.small_matrices import invert_laplacians
from torchflow.torch_compat import is_autograd_active


def amortize_over_graphs(num_graphs: int) -> AbstractContextManager[None]:
    """Calls on mini-batches repeat, which amortizes compilation at a smaller size."""
    return amortize_compilation(min(num_graphs, 16))


def compute_small_edge_resistances(tensors: GraphTensors) -> Tensor | None:
    """Return the float64 resistance of each edge or arc."""
    if (inverse := single_graph.invert_laplacian(tensors)) is not None:
        (u, v), diagonal = tensors.edges.numpy(), inverse.diagonal()
        return torch.from_numpy(diagonal[u] + diagonal[v] - 2 * inverse[u, v])
    with amortize_over_graphs(tensors.num_graphs):
        is_tracked = tensors.weight is not None and is_autograd_active(tensors.weight)
        target = select_target(tensors.edges.device, tensors.edges.numel())
        if target is Target.CPU_COMPILED and not is_tracked:
            return None  # the sparse elimination is faster
        if not (graphs := SmallGraphs.from_tensors(tensors)):
            return None
    adjacency, asymmetry = graphs.build_adjacency()
    is_cut = graphs.mask_cut_edges(adjacency)
    inverses, condition = _InverseFunction.apply(graphs.weight, adjacency, graphs, is_cut)
    resistance = _gather_forms(inverses, graphs.entries)
    if is_cut is not None:
        resistance = resistance.masked_fill(is_cut, torch.inf)
    return resistance if is_certified(condition, MAX_CONDITION, asymmetry) else None


def compute_small_matrices(tensors: GraphTensors, fill_value: float) -> Tensor | None:
    """Return the float64 (graphs, width, width) resistances, padded with `fill_value`."""
    if (inverse := single_graph.invert_laplacian(tensors)) is not None:
        return convert_to_resistances(torch.from_numpy(inverse[None]))
    with amortize_over_graphs(tensors.num_graphs):
        if not (graphs := SmallGraphs.from_tensors(tensors)):
            return None
    adjacency, asymmetry = graphs.build_adjacency()
    label = graphs.label_components(adjacency)
    is_cut = graphs.mask_cut_edges(adjacency, label)
    inverses, condition = _InverseFunction.apply(graphs.weight, adjacency, graphs, is_cut)
    matrices = convert_to_resistances(inverses)
    matrices = matrices.masked_fill(label[:, None] != label[:, :, None], torch.inf)
    matrices = fill_padding(matrices, graphs.sizes, fill_value)
    return matrices if is_certified(condition, MAX_CONDITION, asymmetry) else None


def fill_padding(matrices: Tensor, sizes: Tensor, fill_value: float) -> Tensor:
    """Return `matrices` with `fill_value` in the rows and columns beyond their `sizes`."""
    is_node = torch.arange(matrices.shape[1], device=sizes.device) < sizes[:, None]
    return matrices.where(is_node[:, None] & is_node[:, :, None], fill_value)


def convert_to_resistances(inverses: Tensor) -> Tensor:
    """Return the exactly symmetric G_uu + G_vv - G_uv - G_vu of (count, width, width) matrices."""
    differences = inverses.diagonal(0, 1, 2)[:, :, None] - inverses
    return differences + differences.mT


def _gather_forms(matrices: Tensor, entries: Tensor) -> Tensor:
    """Return bᵀMb for the incidence vector b of each edge."""
    uu, uv, vu, vv = matrices.flatten().index_select(0, entries.flatten()).view_as(entries)
    return (uu - uv) + (vv - vu)


class _InverseFunction(torch.autograd.Function):
    """The grounded inverses G, for which dG = -G dL G. It is differentiable to any order."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, adjacency: Tensor, graphs: SmallGraphs, is_cut: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        inverses, condition = invert_laplacians(adjacency, graphs.sizes, None, graphs.target)
        ctx.scale = -0.5 if graphs.tensors.are_arcs else -1.0
        ctx.save_for_backward(inverses, graphs.entries, is_cut)
        ctx.mark_non_differentiable(condition)
        return inverses, condition

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        inverses, entries, is_cut = ctx.saved_tensors
        weight_gradient = ctx.scale * _gather_forms(inverses @ gradient @ inverses, entries)
        if is_cut is not None:
            weight_gradient = weight_gradient.masked_fill(is_cut, 0)
        return weight_gradient, None, None, None

"""Greedy selection of new edges that minimize the total resistance."""

from typing import Any

import torch
from torch import Tensor

from torchflow.electrical.centrality import compute_inverse_diagonal
from torchflow.electrical.component_batches import ComponentBatch, create_component_batches
from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.electrical.sketch import Sketch
from torchflow.entry_point import entry_point
from torchflow.graph import GraphInput
from torchflow.graph.arguments import require_single_weight_column
from torchflow.linalg.dense_batches import SizeBuckets
from torchflow.linalg.ties import argsort_with_ties, find_first_maximum
from torchflow.validation import check_count, check_positive, check_seed

MAX_CANDIDATES = 512  # endpoints of new edges in each component
TIE_RTOL = 1e-7  # gains that differ by less are equal, which is well above their rounding errors


@entry_point
@torch.no_grad()
def resistance_shortcuts(
    g: Any, num_edges: int, *, weight: Any = None, new_weight: float = 1.0, seed: int = 0
) -> Tensor:
    """Select new edges, each of which most reduces its component's total resistance.

    No edge is repeated, and none joins two components. In a component of over 512 nodes, the
    candidates are the 512 with the largest estimated diagonal entries of L⁺. Of equally good
    edges, the one with the lowest nodes is taken.

    Args:
        g: a `Graph`, or any input that converts to one.
        num_edges: the maximum number of new edges for each graph.
        weight: (m,) conductances that replace the graph's own. Default None.
        new_weight: the conductance of a new edge. Default 1.
        seed: the seed of that estimate. Default 0.

    Returns:
        (2, p) node indices, ordered by graph and then by selection.

    >>> resistance_shortcuts(Graph.from_edges([0, 1, 2], [1, 2, 3]), 1).tolist()
    [[0], [3]]
    """
    graph_input = require_single_weight_column(GraphInput.from_input(g, weight))
    max_edges = check_count(num_edges, "num_edges")
    new_weight, seed = check_positive(new_weight, "new_weight"), check_seed(seed)
    operator = LaplacianOperator(graph_input.graph, graph_input.weight.detach())
    # The estimate of a large component would depend on the others in its batch.
    buckets = SizeBuckets(operator.components, max_shared_size=MAX_CANDIDATES)
    batches = create_component_batches(operator, None, buckets) if max_edges else []
    results = [_select_edges_greedily(batch, max_edges, new_weight, seed) for batch in batches]
    if not results:
        return operator.edges[:, :0]
    endpoints, gain = (torch.cat(tensors, -1) for tensors in zip(*results, strict=True))
    endpoints = endpoints[:, argsort_with_ties(-gain, TIE_RTOL)[: int((gain > 0).sum())]]
    graphs = operator.batch.node_problems.select(endpoints[0])
    order = graphs.label.argsort(stable=True)
    return endpoints[:, order[graphs.rank_items()[order] < max_edges]]


def _select_edges_greedily(
    batch: ComponentBatch, max_edges: int, new_weight: float, seed: int
) -> tuple[Tensor, Tensor]:
    """Return `max_edges` edges per component, and non-increasing gains that are 0 for a clique.

    An edge b reduces Tr L⁺ by |L⁺b|² / (1 / new_weight + bᵀL⁺b), and changes L⁺ by rank one.
    """
    padded = batch.padded
    slots, inverse, squared = _select_candidates(batch, seed)
    is_node = padded.node_mask.flatten()[slots]
    is_allowed = (is_node[:, :, None] & is_node[:, None]).triu(1)
    candidate_index = slots.new_full((padded.size,), -1)
    candidate_index[slots] = torch.arange(slots.shape[1], device=slots.device)
    u, v = candidate_index[batch.edges].sort(0).values
    is_candidate = u >= 0
    existing = batch.edges[0, is_candidate] // padded.width, u[is_candidate], v[is_candidate]
    is_allowed[existing] = False

    component, selected, gains = torch.arange(padded.count, device=slots.device), [], []
    for _ in range(min(max_edges, slots.shape[1] ** 2 // 2)):
        series_resistance = 1 / new_weight + _compute_squared_distances(inverse)
        pair_gains = _compute_squared_distances(squared) / series_resistance
        pair_gains = pair_gains.masked_fill(~is_allowed, 0).flatten(1)
        best = find_first_maximum(pair_gains, TIE_RTOL)[:, 0]
        gain = pair_gains[component, best]
        u, v = best // slots.shape[1], best % slots.shape[1]
        is_allowed[component, u, v] = False
        selected.append(torch.stack((slots[component, u], slots[component, v])))
        gains.append(gain * padded.sizes)
        potentials = (inverse[component, u] - inverse[component, v])[:, :, None]
        scaled = potentials / series_resistance[component, u, v, None, None]
        squared_update = (squared[component, u] - squared[component, v])[:, :, None]
        squared_update -= gain[:, None, None] / 2 * potentials
        inverse = inverse - scaled * potentials.mT
        squared = squared - scaled * squared_update.mT - squared_update * scaled.mT
    endpoints = padded.slot_nodes[torch.stack(selected, 2).flatten(1)]
    return endpoints, torch.stack(gains, 1).cummin(1)[0].flatten()


def _select_candidates(batch: ComponentBatch, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (count, c) candidate slots, and L⁺ and its square restricted to them."""
    padded = batch.padded
    slots = torch.arange(padded.size, device=padded.slots.device).view(padded.count, -1)
    inverses = batch.compute_inverses(MAX_CANDIDATES) if padded.width <= MAX_CANDIDATES else None
    if inverses is not None:
        inverses = padded.center_inverses(inverses)
        return slots, inverses, inverses @ inverses
    diagonal = batch.parent.weight.new_zeros(padded.size)
    diagonal[padded.slots] = compute_inverse_diagonal(batch, Sketch(16, seed))
    farthest = diagonal.view_as(slots).topk(min(MAX_CANDIDATES, padded.width)).indices.sort().values
    slots = slots.gather(1, farthest)
    columns = torch.cat([block.x for block in batch.iterate_potentials(slots.flatten())], 1)
    stacked = columns.unflatten(0, (padded.count, padded.width))
    return slots, columns[slots], stacked.mT @ stacked


def _compute_squared_distances(gram: Tensor) -> Tensor:
    diagonal = gram.diagonal(0, 1, 2)
    return diagonal[:, :, None] + diagonal[:, None] - 2 * gram

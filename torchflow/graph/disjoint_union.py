"""Joins graphs into a batch, and splits a batch into its graphs."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from torchflow.graph.derived import DerivedWeight, is_trainable
from torchflow.graph.edge_list import EdgeList
from torchflow.kernels import Segments


def join_graphs[Result: EdgeList](cls: type[Result], members: Sequence[EdgeList]) -> Result:
    """Return the disjoint union of `members`, which share a device, as a `cls`."""
    counts = [(g.num_nodes, g.num_edges) for g in members]
    nodes, edges = torch.tensor(counts, device=members[0].device).T
    offset = (nodes.cumsum(0) - nodes).repeat_interleave(edges)
    concatenate = partial(_concatenate_weights, [g.weighted for g in members])
    weight: Any = DerivedWeight(concatenate, *(g.weight_source for g in members))
    n = int(nodes.sum())
    return cls(
        edges=torch.cat([g.edges for g in members], 1) + offset,
        weight=weight,
        num_nodes=n,
        labels=range(n),
        weighted=any(g.weighted for g in members),
        default_dtype=next((g.default_dtype for g in members if g.default_dtype), None),
        batch=torch.repeat_interleave(nodes),
        num_graphs=len(members),
        zones=_concatenate_zones(members),
    )


def split_batch[Result: EdgeList](union: Result, batch: Tensor) -> list[Result]:
    """Return the graphs of `union`, whose nodes have the graph indices `batch`."""
    graphs = Segments(batch, union.num_graphs)
    sizes, edge_graphs = graphs.count_items(), graphs.select(union.edges[0])
    order, counts = edge_graphs.label.argsort(stable=True), edge_graphs.count_items().tolist()
    edges = graphs.rank_items()[union.edges[:, order]].split(counts, 1)
    weights: Iterable[Any] = union.weight[order].split(counts)
    if is_trainable(union.weight_source):
        selectors = (
            partial(torch.index_select, dim=0, index=index) for index in order.split(counts)
        )
        weights = (DerivedWeight(select, union.weight_source) for select in selectors)
    zones: Iterable[Tensor | None] = [None] * union.num_graphs
    if union.zones is not None:
        zones = union.zones[batch.argsort(stable=True)].split(sizes.tolist())
    create = partial(type(union), weighted=union.weighted, default_dtype=union.default_dtype)
    return [
        create(endpoints.contiguous(), weight, n, range(n), zones=mask)
        for endpoints, weight, n, mask in zip(edges, weights, sizes.tolist(), zones, strict=True)
    ]


def _concatenate_zones(graphs: Sequence[EdgeList]) -> Tensor | None:
    if all(g.zones is None for g in graphs):
        return None
    masks = (g.edges.new_zeros(g.num_nodes) if g.zones is None else g.zones for g in graphs)
    return torch.cat([mask.bool() for mask in masks])


def _concatenate_weights(is_weighted: list[bool], *weights: Tensor) -> Tensor:
    """Join `weights` in their promoted dtype, or in float64 if that would round integers.

    The dtype of an unweighted graph counts only if its weights are fractional.
    """
    dtypes = {
        weight.dtype
        for weight, has_weights in zip(weights, is_weighted, strict=True)
        if has_weights or (weight.is_floating_point() and weight.frac().any())
    }
    dtype = reduce(torch.promote_types, dtypes or {weights[0].dtype})
    converted = [weight for weight in weights if weight.dtype != dtype]
    if dtype.is_floating_point and converted:
        values = torch.cat([weight.detach().double() for weight in converted])
        dtype = dtype if values.to(dtype).double().equal(values) else torch.float64
    return torch.cat([weight.to(dtype) for weight in weights])

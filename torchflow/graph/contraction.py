"""The graph in which each labelled region is one node."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.graph.derived import DerivedWeight
from torchflow.graph.edge_list import EdgeList
from torchflow.graph.tensors import as_tensor, find_first_row

MAX_EXACT_FLOAT = 2**53


def contract_regions(graph: EdgeList, labels: Any) -> tuple[EdgeList, Tensor]:
    """See `Graph.contract_nodes`."""
    label = _convert_labels(graph, labels)
    nodes, is_labelled = torch.arange(graph.num_nodes, device=graph.device), label >= 0
    # Within each graph, the keys of the regions precede those of the other nodes.
    rank = label.unique(return_inverse=True)[1]
    key = rank.where(is_labelled, graph.num_nodes + nodes)
    if graph.batch is not None:
        key += 2 * graph.num_nodes * graph.batch
    keys, node_map = key.unique(return_inverse=True)
    edges, size = node_map[graph.edges], len(keys)
    is_internal = (edges[0] == edges[1]) & is_labelled[graph.edges[0]]
    zones = None
    if graph.zones is not None:
        zones = graph.zones.new_ones(size).index_fill_(0, node_map[~graph.zones], False)
    contracted = graph.with_fields(
        edges=edges,
        weight=DerivedWeight(partial(_zero_weights, is_internal), graph.weight_source),
        weighted=True,
        num_nodes=size,
        labels=range(size),
        batch=None if graph.batch is None else keys // (2 * graph.num_nodes),
        grid=None,
        zones=zones,
    )
    return contracted, node_map


def _zero_weights(mask: Tensor, weight: Tensor) -> Tensor:
    return weight.masked_fill(mask, 0)


def _convert_labels(graph: EdgeList, labels: Any) -> Tensor:
    """Return an int64 label for each node, which is negative if the node is in no region."""
    if np.ma.isMaskedArray(labels):
        is_mask = labels.dtype == bool
        labels = np.ma.filled(labels if is_mask else labels.astype(float), False if is_mask else -1)
    label, grid = as_tensor(labels, "labels", graph.device).detach(), graph.grid
    image_shapes = [] if grid is None else [grid.shape]
    if grid is not None and graph.batch is not None:
        image_shapes.append(grid.shape[1:])  # the same regions in every image
    zero_is_background = label.dtype == torch.bool or label.shape in image_shapes
    if grid is not None and label.shape in image_shapes:
        label = label.expand_as(grid)[grid]
    elif label.shape != (graph.num_nodes,):
        shapes = " or ".join(str(tuple(each)) for each in [(graph.num_nodes,), *image_shapes])
        raise InputError(f"labels has shape {tuple(label.shape)}; it needs {shapes}")
    if label.is_floating_point():
        label = label.double().where(label >= 0, -1)  # NaN too
        is_invalid = (label.frac() != 0) | (label > MAX_EXACT_FLOAT)
        if is_invalid.any():
            node = find_first_row(is_invalid)
            raise InputError(f"labels must be integers, got {float(label[node])} at node {node}")
    return label.long().masked_fill((label == 0) & zero_is_background, -1)

"""Conversion of node arguments, given as indices or as NetworkX labels, to index tensors."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.graph.edge_list import EdgeList
from torchflow.graph.tensors import as_nodes, as_tensor


def resolve_nodes(graph: EdgeList, value: Any, name: str, *, by_label: bool) -> Tensor:
    """Return the argument `name` as int64 node indices of the same shape, or as a boolean mask.

    `value` is a node or a nested collection of nodes. With `by_label` the nodes are entries of
    `graph.labels`, and a tuple that is a label is one node. A mask is returned unchanged.
    """
    if by_label and not _is_mask(value):
        indices = {label: index for index, label in enumerate(graph.labels)}
        value = _look_up_labels(indices, value, name)
    nodes = as_tensor(
        list(value) if isinstance(value, set | frozenset) else value, name, graph.device
    )
    if nodes.dtype == torch.bool:
        return nodes
    nodes = as_nodes(nodes, name, graph.device)
    out_of_range = (nodes < 0) | (nodes >= graph.num_nodes)
    if out_of_range.any():
        raise InputError(
            f"{name} contains {int(nodes[out_of_range][0])}, but nodes are the indices 0 to "
            f"{graph.num_nodes - 1}; g.labels.index(label) gives the index of a label"
        )
    return nodes


def _is_mask(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, Tensor):
        return value.dtype == torch.bool
    return isinstance(value, bool) or getattr(value, "dtype", None) == np.bool_


def _look_up_labels(indices: Mapping[Hashable, int], value: Any, name: str) -> Any:
    """Replace each label in the nested collection `value` by its index."""
    if isinstance(value, Tensor | np.ndarray):
        value = value.tolist()
    try:
        return indices[value]
    except (KeyError, TypeError):  # TypeError: an unhashable collection
        if isinstance(value, str | bytes) or not isinstance(value, Iterable):
            raise InputError(
                f"{name} contains {value!r}, which is not a node of the NetworkX graph; its nodes "
                "are given by label"
            ) from None
    return [_look_up_labels(indices, item, name) for item in value]

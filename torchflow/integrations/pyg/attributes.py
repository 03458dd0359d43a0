"""Find and replace the per-arc attributes of a `Data` or a `Batch`.

PyG's `is_edge_attr` tests only an attribute's length and the substring "edge". That also matches
`edge_label` after `RandomLinkSplit`, and misses the lists and NumPy arrays of a `Batch`.
"""

from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.typing import TensorFrame

ARC_WORDS = {"edge", "edges", "arc", "arcs", "e"}  # PyG's samplers write `e_id`
RESERVED_NAMES = {"edge_index", "face", "ptr", "input_id", "num_sampled_nodes", "num_sampled_edges"}


def get_arc_attributes(data: Data) -> dict[str, Any]:
    """Return the attributes that have one entry for each column of `edge_index`.

    A `Batch` stores a list or a NumPy array for each graph. Those are returned concatenated.
    """
    # The prefixes of other sets of node pairs: "edge_label" for `edge_label_index`.
    prefixes = tuple(
        name.removesuffix("index")
        for name, values in data.to_dict().items()
        if name.endswith("_index") and name != "edge_index" and _is_pair_index(values)
    )
    attributes = {}
    for name, values in data.to_dict().items():
        is_reserved = name in RESERVED_NAMES or f"{name}_".startswith(prefixes)
        if name in ("edge_weight", "edge_attr") or not is_reserved:
            is_nested = _is_nested(data, name, values)
            if _is_per_arc(data, name, values, is_nested):
                attributes[name] = _concatenate_parts(data, name, values) if is_nested else values
    return attributes


def append_arcs(data: Data, name: str, values: Any, count: int) -> Any:
    """Return the per-arc `values` followed by `count` zeros, or `None` entries in a list."""
    if isinstance(values, list | tuple):
        return [*values, *[None] * count]
    shape, dim = list(values.shape), data.__cat_dim__(name, values)
    shape[dim] = count
    if isinstance(values, np.ndarray):
        return np.concatenate((values, np.zeros(shape, values.dtype)), dim)
    return torch.cat((values, values.new_zeros(shape)), dim)


def select_arcs(data: Data, name: str, values: Any, index: Tensor) -> Any:
    """Return the entries `index` of the per-arc `values`."""
    if isinstance(values, list | tuple):
        return [values[i] for i in index.tolist()]
    if isinstance(values, np.ndarray):
        return values.take(index.numpy(force=True), data.__cat_dim__(name, values))
    if isinstance(values, TensorFrame):
        return values[index]
    return values.index_select(data.__cat_dim__(name, values), index.to(values.device))


def replace_arcs(data: Data, arcs: Tensor, attributes: dict[str, Any]) -> Data:
    """Set `edge_index` to `arcs`, and replace all per-arc attributes by `attributes`."""
    if not any(name in data for name in ("x", "pos", "batch")):
        data.num_nodes = data.num_nodes  # PyG would infer it from the new arcs
    for name in get_arc_attributes(data):
        del data[name]
    if isinstance(data, Batch):
        order = data.batch[arcs[0]].argsort(stable=True)
        arcs = arcs[:, order]
        attributes = {
            name: select_arcs(data, name, values, order) for name, values in attributes.items()
        }
    data.edge_index = arcs
    for name, values in {"edge_index": arcs, **attributes}.items():
        set_arc_attribute(data, name, values)
    return data


def set_arc_attribute(data: Data, name: str, values: Any) -> None:
    """Set an attribute that has one entry for each arc."""
    if not _get_offsets(data):
        data[name] = values
        return
    offsets = _compute_offsets(data, data.batch[data.edge_index[0]])
    if isinstance(values, list):
        set_graph_attribute(data, name, [values[i:j] for i, j in pairwise(offsets.tolist())])
    elif isinstance(values, np.ndarray):
        dim = data.__cat_dim__(name, values)
        set_graph_attribute(data, name, np.split(values, offsets[1:-1].tolist(), dim))
    else:
        _set_attribute(data, name, values, offsets)


def set_node_attribute(data: Data, name: str, values: Tensor) -> None:
    """Set an attribute that has one entry for each node."""
    offsets = _compute_offsets(data, data.batch) if _get_offsets(data) else None
    _set_attribute(data, name, values, offsets)


def set_graph_attribute(data: Data, name: str, values: Any) -> None:
    """Set an attribute that has one entry for each graph."""
    offsets = torch.arange(data.num_graphs + 1, device="cpu") if _get_offsets(data) else None
    _set_attribute(data, name, values, offsets)


def _set_attribute(data: Data, name: str, values: Any, offsets: Tensor | None) -> None:
    """Set an attribute, with the `offsets` at which `Batch.to_data_list` splits it."""
    data[name] = values
    if offsets is not None:
        # The transform's copy of the batch shares these dictionaries with the caller's.
        data._slice_dict = data._slice_dict | {name: offsets}
        data._inc_dict = {name: None} | data._inc_dict


def _compute_offsets(data: Data, graph_index: Tensor) -> Tensor:
    ends = graph_index.bincount(minlength=data.num_graphs).cumsum(0).cpu()
    return torch.cat((ends.new_zeros(1), ends))


def _get_offsets(data: Data) -> dict[str, Any]:
    """Return each attribute's offsets in a collated `Batch`, or else an empty dictionary."""
    return getattr(data, "_slice_dict", {})


def _is_pair_index(values: Any) -> bool:
    return isinstance(values, Tensor | np.ndarray) and values.ndim == 2 and len(values) == 2


def _is_nested(data: Data, name: str, values: Any) -> bool:
    """Return whether `values` is a list with one entry for each graph of a `Batch`."""
    offsets = _get_offsets(data).get(name)
    return isinstance(values, list) and isinstance(offsets, Tensor)


def _is_per_arc(data: Data, name: str, values: Any, is_nested: bool) -> bool:
    """Decide by length, and by `name` if the length also matches the nodes or the graphs."""
    lengths, arc_counts = [_get_length(data, name, values)], [data.edge_index.shape[1]]
    other_counts = [[data.num_nodes], [data.num_graphs if isinstance(data, Batch) else 1]]
    offsets = _get_offsets(data).get(name)
    if isinstance(offsets, Tensor) and (
        is_nested or lengths == arc_counts == [offsets[-1].tolist()]
    ):
        # Each graph has its own length to compare.
        lengths = offsets.diff().tolist()
        if is_nested:
            lengths = [_get_length(data, name, graph_values) for graph_values in values]
        arc_counts = _compute_offsets(data, data.batch[data.edge_index[0]]).diff().tolist()
        other_counts = [data.ptr.diff().tolist(), [1] * data.num_graphs]
    is_named = not ARC_WORDS.isdisjoint(name.lower().split("_"))
    return lengths == arc_counts and (is_named or lengths not in other_counts)


def _get_length(data: Data, name: str, values: Any) -> int | None:
    """Return the length of `values` along the axis that PyG concatenates, if there is one."""
    if isinstance(values, list | tuple | TensorFrame):
        return len(values)
    if isinstance(values, Tensor | np.ndarray) and values.ndim:
        dim = data.__cat_dim__(name, values)
        return values.shape[dim] if isinstance(dim, int) else None
    return None


def _concatenate_parts(data: Data, name: str, parts: list[Any]) -> Any:
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts, data.__cat_dim__(name, parts[0]))
    return list(chain.from_iterable(parts))

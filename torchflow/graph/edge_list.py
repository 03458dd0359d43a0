"""The storage of a graph, which also holds a list of arcs before they are paired."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from torchflow.dispatch import check_device
from torchflow.errors import InputError
from torchflow.graph.derived import DerivedWeight, WeightSource, is_trainable
from torchflow.graph.tensors import (
    Device,
    allocate_tensor,
    as_nodes,
    as_weight,
    find_first_row,
    infer_device,
)
from torchflow.validation import check_count


@dataclass(frozen=True, eq=False, repr=False)
class EdgeList:
    """Weighted pairs of nodes.

    Attributes:
        edges: (2, m) int64 node indices.
        weight: (m,) floating or int64. If it is stored as a `DerivedWeight`, each access evaluates
            that. `dataclasses.replace` takes a snapshot of it, and `with_fields` does not.
        num_nodes: n, isolated nodes included.
        labels: each node's id in its file or NetworkX graph, or else `range(n)`.
        weighted: False if no weights were given. Then `weight` is 1, or the number of repeated
            arcs, and no result follows its dtype.
        default_dtype: the dtype of results when no input is floating; None for torch's default.
        batch: in a batch of graphs, the (n,) index of each node's graph.
        num_graphs: the number of graphs in the batch.
        grid: in a graph made from an image, the mask of the cells that are nodes.
        zones: the (n,) mask of the nodes at which flow may only start or end, or None.
    """

    edges: Tensor
    weight: Tensor
    num_nodes: int
    labels: Sequence[Hashable]
    weighted: bool = True
    default_dtype: torch.dtype | None = None
    batch: Tensor | None = None
    num_graphs: int = 1
    grid: Tensor | None = None
    zones: Tensor | None = None

    def __post_init__(self) -> None:
        if isinstance(self.weight, DerivedWeight):
            vars(self)["_derived_weight"] = vars(self).pop("weight")

    if not TYPE_CHECKING:  # a type checker would accept any attribute

        def __getattr__(self, name: str) -> Tensor:
            if name == "weight" and "_derived_weight" in vars(self):
                return self._derived_weight.compute_value()
            return object.__getattribute__(self, name)

    @classmethod
    def from_arrays(cls, edges: Any, weight: Any = None, num_nodes: int | None = None) -> Self:
        """Validate a (2, m) array-like of node indices and its weights."""
        arrays = edges if isinstance(edges, list | tuple) else [edges]
        device = infer_device(*arrays, weight)
        default_dtype = None if any(isinstance(e, Tensor) for e in arrays) else torch.float64
        edges = as_nodes(edges, "the edge list", device).contiguous()
        if edges.ndim != 2 or len(edges) != 2:
            raise InputError(
                f"edges must have shape (2, m), not {tuple(edges.shape)}; transpose a list of pairs"
            )
        n, m = _count_nodes(edges, num_nodes), edges.shape[1]
        if weight is None:
            ones = allocate_tensor((m,), default_dtype or torch.get_default_dtype(), device).fill_(
                1
            )
            return cls(edges, ones, n, range(n), False, default_dtype)
        return cls(edges, _convert_weight(weight, device, m), n, range(n), True, default_dtype)

    @classmethod
    def from_edge_list(cls, edge_list: "EdgeList", device: Device = None) -> Self:
        """Return `edge_list` as an instance of this class, on `device` if one is given."""
        state = edge_list._get_fields()
        if (
            device is not None
            and (edges := edge_list.edges.to(check_device(device))) is not edge_list.edges
        ):
            move = partial(Tensor.to, device=edges.device)
            state["edges"], weight = edges, state.pop("weight")
            state = {k: move(v) if isinstance(v, Tensor) else v for k, v in state.items()}
            # A constant is copied, so that the old device's memory can be released.
            state["weight"] = (
                DerivedWeight(move, weight) if is_trainable(weight) else move(edge_list.weight)
            )
        return cls(**state)

    @property
    def weight_source(self) -> WeightSource:
        """The stored form of `weight`, from which other weights can be derived."""
        return vars(self).get("_derived_weight") or self.weight

    @property
    def num_edges(self) -> int:
        return self.edges.shape[1]

    @property
    def device(self) -> torch.device:
        return self.edges.device

    @property
    def float_dtype(self) -> torch.dtype:
        """The dtype of a result that depends on nothing but this graph."""
        if self.weighted and (dtype := self.weight.dtype).is_floating_point:
            return dtype
        return self.default_dtype or torch.get_default_dtype()

    def with_weight(self, weight: Any) -> Self:
        """Return a graph with the same edges and other weights.

        Args:
            weight: (m,) weights, or a scalar.
        """
        weight = _convert_weight(weight, self.device, self.num_edges)
        return self.with_fields(weight=weight, weighted=True)

    def with_fields(self, **changes: Any) -> Self:
        """Return a copy with `changes`, unchecked. A derived weight keeps following its sources."""
        return type(self)(**self._get_fields() | changes)

    def get_endpoint_labels(self, row: int) -> tuple[Hashable, Hashable]:
        """Return the labels of the two nodes of a row."""
        u, v = self.edges[:, row].tolist()
        return self.labels[u], self.labels[v]

    def _get_fields(self) -> dict[str, Any]:
        state = vars(self)
        return {name: state[name] for name in _PLAIN_FIELDS} | {"weight": self.weight_source}

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields without anything cached, and a constant weight as a tensor."""
        state = self._get_fields()
        return state if is_trainable(state["weight"]) else state | {"weight": self.weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()


_PLAIN_FIELDS = [field.name for field in fields(EdgeList) if field.name != "weight"]


def _convert_weight(value: Any, device: torch.device, num_edges: int) -> Any:
    """Return `value` as (m,) weights, derived from it if it is a tensor that must be copied."""
    convert = partial(as_weight, name="weight", device=device, row_count=num_edges)
    weight = convert(value)
    if isinstance(value, Tensor) and weight is not value:
        return DerivedWeight(convert, value)
    return weight


def _count_nodes(edges: Tensor, num_nodes: Any) -> int:
    max_node = -1
    if edges.numel():
        minimum, maximum = edges.aminmax()
        max_node = int(maximum.where(minimum >= 0, minimum))  # both bounds in one transfer
    if max_node < 0 and edges.numel():
        row = find_first_row((edges < 0).any(0))
        raise InputError(f"edge {row} has a negative node; nodes are indices from 0")
    if num_nodes is None:
        return max_node + 1
    if isinstance(num_nodes, Tensor) and num_nodes.numel() == 1:  # such as edge_index.max() + 1
        num_nodes = num_nodes.item()
    if (num_nodes := check_count(num_nodes, "num_nodes")) <= max_node:
        raise InputError(
            f"num_nodes is {num_nodes}, but the edges need an integer of at least {max_node + 1}; "
            "nodes are indices from 0"
        )
    return num_nodes

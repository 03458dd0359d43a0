"""A batch of small graphs as padded dense matrices, read without sorting or pairing its arcs.

Nothing here raises `InputError`. Input that is invalid or unusual gives None, and the caller's
general path then handles it or names the cause.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchflow.dispatch import Target, select_target, supports_float64
from torchflow.graph import Graph
from torchflow.graph.arcs import SYMMETRY_RTOL
from torchflow.linalg import small_matrices
from torchflow.linalg.small_constants import MAX_WIDTH, WeightStatus
from torchflow.torch_compat import is_transform_active

MAX_HOST_ENTRIES = 2**19  # of all matrices; beyond it, batches by size save more than they cost
MAX_DEVICE_ENTRIES = 2**27
KERNEL_DTYPES = torch.float32, torch.float64


class GraphTensors(NamedTuple):
    """The tensors of a graph or a batch, with checked shapes and unchecked values."""

    edges: Tensor
    weight: Tensor | None  # None for ones
    num_nodes: int
    batch: Tensor | None
    num_graphs: int
    are_arcs: bool
    dtype: torch.dtype  # of a result


def get_graph_tensors(g: Any, weight: Any) -> GraphTensors | None:
    """Return the tensors of a `Graph` or a PyG object with `weight`, or None for other input."""
    edges: Any
    if isinstance(g, Graph):
        edges, batch, num_graphs, are_arcs = g.edges, g.batch, g.num_graphs, False
        dtype = g.float_dtype if weight is None else g.default_dtype or torch.get_default_dtype()
        has_own_dtype, weight = weight is not None, g.weight if weight is None else weight
    else:
        edges, batch = getattr(g, "edge_index", None), getattr(g, "batch", None)
        if not (_is_tensor(edges) and edges.dtype == torch.int64 and edges.shape[:-1] == (2,)):
            return None
        num_graphs, are_arcs = 1 if batch is None else getattr(g, "num_graphs", 0), True
        dtype, has_own_dtype = torch.get_default_dtype(), True
        weight = getattr(g, "edge_weight", None) if weight is None else weight
    num_nodes, device = g.num_nodes, edges.device
    if weight is not None:
        if not _is_vector(weight, edges.shape[1], device) or is_transform_active(weight):
            return None
        if weight.dtype not in (*KERNEL_DTYPES, torch.int64):
            return None
        dtype = weight.dtype if has_own_dtype and weight.is_floating_point() else dtype
    if not (isinstance(num_nodes, int) and num_nodes > 0 and num_graphs and edges.numel()):
        return None
    if batch is not None and not (
        _is_vector(batch, num_nodes, device) and batch.dtype == torch.int64
    ):
        return None
    if dtype not in KERNEL_DTYPES or not supports_float64(device) or is_transform_active():
        return None
    return GraphTensors(edges, weight, num_nodes, batch, num_graphs, are_arcs, dtype)


def _is_tensor(value: Any) -> bool:
    """Return whether `value` is a dense tensor, and no subclass that overrides operations."""
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _is_vector(value: Any, length: int, device: torch.device) -> bool:
    return _is_tensor(value) and value.shape == (length,) and value.device == device


@dataclass(frozen=True, eq=False)
class SmallGraphs:
    """Graphs that are each padded to `width` nodes. Graph i has the slots from i · width on.

    Attributes:
        tensors: the input, whose values are now checked, except for the symmetry of arcs.
        weight: (m,) float64 weights, differentiable in the caller's.
        rank: (n,) each node's index within its graph.
        slot: (n,) each node's slot.
        sizes: (graphs,) the node counts.
        target: the implementation that suits this batch.
    """

    tensors: GraphTensors
    weight: Tensor
    rank: Tensor
    slot: Tensor
    sizes: Tensor
    width: int
    has_zero_weights: bool
    target: Target

    @classmethod
    def from_tensors(cls, tensors: GraphTensors | None) -> Self | None:
        """Return the batch, or None if a graph is too large or a value is invalid or extreme."""
        if tensors is None or tensors.num_nodes > MAX_WIDTH * tensors.num_graphs:
            return None
        edges, weight, num_nodes, batch, num_graphs, *_ = tensors
        min_entries = num_nodes**2 // num_graphs
        target = select_target(edges.device, min_entries)
        max_entries = MAX_HOST_ENTRIES if target.is_cpu else MAX_DEVICE_ENTRIES
        if min_entries > max_entries:
            return None
        if weight is None:
            weight = torch.ones_like(edges[0], dtype=torch.float64)
        weight = weight.double()
        rank, sizes, width, status = small_matrices.rank_nodes(
            edges, weight.detach(), batch, num_nodes, num_graphs, target
        )
        if status is WeightStatus.UNSUPPORTED:
            return None
        if width > MAX_WIDTH or num_graphs * width**2 > max_entries:
            return None
        slot = rank if batch is None else rank.add(batch, alpha=width)
        return cls(tensors, weight, rank, slot, sizes, width, status is WeightStatus.ZERO, target)

    @cached_property
    def entries(self) -> Tensor:
        """The (4, m) flat indices of the entries (u, u), (u, v), (v, u), (v, v) of each edge."""
        return self.locate_entries(self.tensors.edges)

    def locate_entries(self, pairs: Tensor) -> Tensor:
        """Return `entries` for (2, p) `pairs`, in the matrix of each entry's row."""
        rank = self.rank[pairs]
        slot = rank if self.slot is self.rank else self.slot[pairs]
        return rank.add(slot[:, None], alpha=self.width).view(4, -1)

    def build_adjacency(self, *, has_loops: bool = False) -> tuple[Tensor, Tensor | None]:
        """Return the detached (graphs, width, width) weights, and a positive scalar if asymmetric.

        Only with `has_loops` is the diagonal meaningful. The scalar is None unless the input lists
        arcs.
        """
        weight, (_, forward, backward, _) = self.weight.detach(), self.entries
        if has_loops and not self.tensors.are_arcs:
            weight = weight.where(forward != backward, weight / 2)
        flat = weight.new_zeros(len(self.sizes) * self.width**2).index_add_(0, forward, weight)
        matrices = flat.view(-1, self.width, self.width)
        if not self.tensors.are_arcs:
            return matrices + matrices.mT, None
        along, against = flat[self.entries[1:3]]
        asymmetry = along.sub_(against, alpha=1 + SYMMETRY_RTOL).amax()
        return matrices.lerp(matrices.mT, 0.5), asymmetry

    def label_components(self, adjacency: Tensor) -> Tensor:
        """Return the (graphs, width) rank of the lowest node of each node's component."""
        return small_matrices.label_components(adjacency, self.sizes, self.target)

    def mask_cut_edges(self, adjacency: Tensor, label: Tensor | None = None) -> Tensor | None:
        """Return the mask of the edges between two components, or None if no weight is 0."""
        if not self.has_zero_weights:
            return None
        label = self.label_components(adjacency) if label is None else label
        return torch.ne(*self.unpad(label)[self.tensors.edges])

    def pad(self, values: Tensor) -> Tensor:
        """Return (n, ...) node data as (graphs, width, ...), with zeros as the padding."""
        padded = values.new_zeros(len(self.sizes) * self.width, *values.shape[1:])
        return padded.index_copy_(0, self.slot, values).unflatten(0, (-1, self.width))

    def unpad(self, values: Tensor) -> Tensor:
        """Return (graphs, width, ...) data as (n, ...)."""
        return values.flatten(0, 1).index_select(0, self.slot)


def is_certified(error: Tensor, max_error: float, asymmetry: Tensor | None) -> bool:
    """Return whether `error` is within `max_error` and the arcs are symmetric, in one transfer."""
    if asymmetry is None:
        return float(error.amax()) <= max_error
    largest_error, largest_asymmetry = torch.stack((error.amax(), asymmetry)).tolist()
    return largest_error <= max_error and largest_asymmetry <= 0

"""A batch of graphs as one block-diagonal CSR matrix, on which the cut algorithms operate."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torchflow.cuts._numba.primitives import view_csr
from torchflow.dispatch import Target, select_target
from torchflow.jit.memory import allocate_array
from torchflow.kernels import Backend, Csr, Segments, select_backend

NUM_SHARDS = 1024  # partial results of a large graph's reduction on an accelerator


class _ShardedSegments(Segments):
    """Non-empty segments that reduce in two stages, since atomics on one address serialise."""

    def sum(self, values: Tensor) -> Tensor:
        return self._get_shards().sum(values).unflatten(0, (self.size, NUM_SHARDS)).sum(1)

    def max(self, values: Tensor) -> Tensor:
        index = self._get_shards().label.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
        maxima = values.min().repeat(self.size * NUM_SHARDS, *values.shape[1:])
        maxima.scatter_reduce_(0, index, values, "amax")
        return maxima.unflatten(0, (self.size, NUM_SHARDS)).amax(1)

    def _get_shards(self) -> Segments:
        shard = torch.arange(len(self.label), device=self.label.device).remainder_(NUM_SHARDS)
        return Segments(shard.add_(self.label, alpha=NUM_SHARDS), self.size * NUM_SHARDS)


@dataclass(frozen=True, eq=False)
class CsrBatch:
    """A batch of graphs, each with consecutive nodes.

    Attributes:
        adjacency: float64 weights, with no zero and no self-loop.
        graphs: the graph of each node, in ascending order.
        element_count: the size of the whole job, so that all coarse levels use the same backend.
    """

    adjacency: Csr
    graphs: Segments
    element_count: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "graphs", self.create_segments(*self.graphs))

    def create_segments(self, label: Tensor, size: int) -> Segments:
        """Return `Segments` of the nodes, whose `max` is valid only for non-empty ones."""
        is_sharded = 1 < size < len(label) // (8 * NUM_SHARDS) and not self.target.is_cpu
        return (_ShardedSegments if is_sharded else Segments)(label, size)

    @property
    def num_nodes(self) -> int:
        return len(self.graphs.label)

    @property
    def target(self) -> Target:
        return select_target(self.graphs.label.device, self.element_count)

    @property
    def backend(self) -> Backend:
        return select_backend(self.graphs.label.device, self.element_count)

    @cached_property
    def offsets(self) -> Tensor:
        """The first node of each graph, followed by n."""
        label, num_graphs = self.graphs
        if num_graphs == 1 and len(label):
            return torch.arange(0, len(label) + 1, len(label), device=label.device)
        return torch.searchsorted(label, torch.arange(num_graphs + 1, device=label.device))

    @cached_property
    def node_counts(self) -> Tensor:
        return self.offsets.diff()

    def has_at_most(self, num_nodes: int) -> bool:
        """Return whether no graph has more than `num_nodes`. Only a close case reads the device."""
        if self.graphs.size == 1 or self.num_nodes > num_nodes * self.graphs.size:
            return self.num_nodes <= num_nodes
        return bool(self.node_counts.max() <= num_nodes)

    @cached_property
    def local_index(self) -> Tensor:
        """Each node's index within its graph. Unlike `Segments.rank_items`, this needs no sort."""
        index = torch.arange(self.num_nodes, device=self.offsets.device)
        return index - self.graphs.broadcast(self.offsets[:-1])

    @cached_property
    def degree(self) -> Tensor:
        return self.backend.sum_rows(self.adjacency)

    def compute_prefix_sums(self, values: Tensor) -> Tensor:
        """Return the cumulative sums of the node data `values` within each graph."""
        sums = values.cumsum(0)
        if self.graphs.size == 1:
            return sums
        return sums - self.graphs.broadcast((sums - values).index_select(0, self.offsets[:-1]))

    def sort_nodes(self, priority: Tensor) -> Tensor:
        """Return for each column the nodes ordered by graph, then by descending `priority`."""
        order = priority.argsort(dim=0, descending=True, stable=True)
        if self.graphs.size == 1:
            return order
        return order.gather(0, self.graphs.label[order].argsort(dim=0, stable=True))

    def broadcast_argmin(self, values: Tensor) -> Tensor:
        """Return for each node its graph's last row with the minimum of the (n, k) `values`."""
        graphs, index = self.graphs, torch.arange(self.num_nodes, device=values.device)[:, None]
        is_minimum = values == graphs.broadcast(-graphs.max(-values))
        return graphs.broadcast(graphs.max(index * is_minimum))

    def multiply_block(self, x: Tensor, matrix: Csr | None = None) -> Tensor:
        """Return `matrix` @ `x` in float64, for (n, k) `x`. The default matrix is `adjacency`."""
        x = x.double().contiguous()
        out = torch.empty_like(x)
        self.backend.bind_spmm(matrix or self.adjacency, x, out)()
        return out

    def compute_cut_degrees(self, side: Tensor) -> Tensor:
        """Return the weight of each node's cut edges if it is on side True, for (n, k) `side`."""
        return self.multiply_block(~side) * side

    def induce_subgraphs(self, label: Tensor, num_graphs: int) -> tuple["CsrBatch", Tensor]:
        """Return the subgraph of each `label` below `num_graphs`, and its nodes' old indices."""
        if num_graphs == self.graphs.size and label.equal(self.graphs.label):
            return self, torch.arange(self.num_nodes, device=label.device)
        groups = self.backend.group_items(label, num_graphs)
        nodes = groups.members.long()
        rows = torch.arange(len(nodes), dtype=torch.int32, device=label.device)
        new_index = torch.zeros_like(groups.label).index_copy_(0, nodes, rows)
        is_compiled = self.target is Target.CPU_COMPILED
        extract = _extract_entries_compiled if is_compiled else _extract_internal_entries
        adjacency = extract(self.adjacency, groups.label, groups.members, new_index)
        graphs = Segments(label.index_select(0, nodes), num_graphs)
        return CsrBatch(adjacency, graphs, self.element_count), nodes

    def with_values(self, values: Tensor) -> Self:
        return replace(self, adjacency=self.adjacency.with_values(values))


def _extract_internal_entries(matrix: Csr, label: Tensor, nodes: Tensor, new_index: Tensor) -> Csr:
    """Return the rows `nodes` with their entries between equal labels, in columns `new_index`."""
    row, entry = list_row_entries(matrix, nodes)
    column, row_label = matrix.indices.index_select(0, entry), label.index_select(0, nodes)
    internal = (row_label.index_select(0, row) == label.index_select(0, column)).nonzero()[:, 0]
    row, entry, column = (each.index_select(0, internal) for each in (row, entry, column))
    indptr = torch.searchsorted(
        row, torch.arange(len(nodes) + 1, device=row.device), out_int32=True
    )
    values = matrix.values.index_select(0, entry)
    return Csr(indptr, new_index.index_select(0, column), values, len(nodes), {"rows": row})


def _extract_entries_compiled(matrix: Csr, label: Tensor, nodes: Tensor, new_index: Tensor) -> Csr:
    from torchflow.cuts._numba.subgraphs import extract_internal_entries

    indptr, size = matrix.indptr.new_empty(len(nodes) + 1), (matrix.num_entries + 1,)
    indices, values = (allocate_array(size, each.dtype) for each in (matrix.indices, matrix.values))
    arrays = (each.numpy().view(np.uint32) for each in (label, nodes, new_index))
    out = view_csr(Csr(indptr, indices, values, len(nodes)))
    count = extract_internal_entries(view_csr(matrix), *arrays, out)
    return Csr(indptr, indices[:count], values[:count], len(nodes))


def list_row_entries(matrix: Csr, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return for each entry in `rows` its index into `rows` and its index in `matrix`."""
    starts = matrix.indptr.index_select(0, rows).long()
    return expand_ranges(starts, matrix.indptr.index_select(0, rows + 1) - starts)


def expand_ranges(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenate integer ranges. Returns the range index and the value of each element."""
    range_index = torch.repeat_interleave(lengths)
    values = (starts + lengths - lengths.cumsum(0)).index_select(0, range_index)
    return range_index, values.add_(torch.arange(len(values), device=starts.device))

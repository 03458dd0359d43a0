"""The one way in which columns of weights and the graphs of a batch become a single graph."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchflow.graph.core import Graph
from torchflow.kernels import Segments, SparsityPattern, select_backend


@dataclass(frozen=True, eq=False)
class GraphBatch:
    """The disjoint union of `num_columns` copies of `graph`, which may itself hold many graphs.

    Node i of copy j is j * n + i, and likewise for edges. A *problem* is one graph in one copy,
    with the index j * graph.num_graphs + (index of the graph). With `num_columns` None there is
    one copy, and the caller's data has no column axis.
    """

    graph: Graph
    num_columns: int | None = None

    @property
    def num_copies(self) -> int:
        return 1 if self.num_columns is None else self.num_columns

    @property
    def num_nodes(self) -> int:
        return self.num_copies * self.graph.num_nodes

    @property
    def num_problems(self) -> int:
        return self.num_copies * self.graph.num_graphs

    @cached_property
    def edges(self) -> Tensor:
        """The (2, copies * m) edges."""
        return self.repeat_nodes(self.graph.edges)

    @cached_property
    def pattern(self) -> SparsityPattern:
        if self.num_copies == 1:
            return self.graph.pattern
        backend = select_backend(self.graph.device, self.edges.numel())
        return backend.build_pattern(self.edges, self.num_nodes)

    @cached_property
    def node_problems(self) -> Segments:
        """The problem of each node."""
        graph = self.graph
        index = graph.edges.new_zeros(graph.num_nodes) if graph.batch is None else graph.batch
        return Segments(self._repeat_indices(index, graph.num_graphs), self.num_problems)

    @cached_property
    def edge_problems(self) -> Segments:
        """The problem of each edge."""
        return self.node_problems.select(self.edges[0])

    def repeat_nodes(self, nodes: Tensor) -> Tensor:
        """Return the (..., p) node indices of `graph` in every copy, as (..., copies * p)."""
        return self._repeat_indices(nodes, self.graph.num_nodes)

    def stack(self, values: Tensor) -> Tensor:
        """Return (rows,) data, or (rows, copies) with a column per copy, as (copies * rows,)."""
        if self.num_copies == 1:
            return values.flatten()
        return values.T.flatten() if values.ndim == 2 else values.repeat(self.num_copies)

    def unstack(self, values: Tensor) -> Tensor:
        """Return (copies * rows, ...) data as (rows, ..., copies), or unchanged without columns."""
        if self.num_columns is None:
            return values
        shape = self.num_columns, len(values) // max(1, self.num_columns)
        return values.unflatten(0, shape).movedim(0, -1)

    def unstack_problems(self, values: Tensor) -> Tensor:
        """Return (num_problems,) data as (graphs, copies), with only the caller's axes."""
        if self.num_columns is not None:
            values = values.unflatten(0, (self.num_columns, self.graph.num_graphs)).movedim(0, -1)
        return values[0] if self.graph.batch is None else values

    def _repeat_indices(self, indices: Tensor, stride: int) -> Tensor:
        if self.num_copies == 1:
            return indices
        offsets = stride * torch.arange(self.num_copies, device=indices.device)
        return (indices[..., None, :] + offsets[:, None]).flatten(-2)

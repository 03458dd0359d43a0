"""A batch of bisection problems at one level of the hierarchy, and candidate cuts of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from torchflow.cuts._numba.fm_refinement import IMBALANCE_COST
from torchflow.cuts.csr_batch import CsrBatch, expand_ranges, list_row_entries
from torchflow.kernels import Csr, Segments

CACHED = {"offsets", "node_counts", "degree"}  # properties that a problem takes from its batch


@dataclass(frozen=True, eq=False)
class BisectionProblem(CsrBatch):
    """Non-empty graphs with positive edge weights, each with a balance constraint.

    Attributes:
        node_weight: (n,) float64, the measure that is balanced.
        min_side_weight: (graphs, 2) the node weight that sides False and True must each have.
        is_ratio_cut: whether a cut's cost is its weight divided by the smaller side weight.
    """

    node_weight: Tensor
    min_side_weight: Tensor
    is_ratio_cut: bool

    @classmethod
    def from_batch(
        cls, batch: CsrBatch, node_weight: Tensor, min_weight: Tensor, is_ratio_cut: bool = False
    ) -> Self:
        fields = batch.adjacency, batch.graphs, batch.element_count
        problem = cls(*fields, node_weight, min_weight, is_ratio_cut)
        vars(problem).update({name: vars(batch)[name] for name in CACHED & vars(batch).keys()})
        return problem

    @cached_property
    def total_weight(self) -> Tensor:
        """The (graphs,) node weight of each graph."""
        return self.graphs.sum(self.node_weight)

    @cached_property
    def slack(self) -> Tensor:
        """The (graphs,) node weight that may be on either side."""
        return self.total_weight - self.min_side_weight.sum(1)

    def get_side_weight(self, side: Tensor) -> Tensor:
        """Return the (graphs, k) node weight on side True."""
        return self.graphs.sum(self.node_weight[:, None] * side)

    def get_weight_deficits(
        self, side_weight: Tensor, graph: Tensor | slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """Return the node weight that sides False and True need to reach `min_side_weight`.

        `side_weight` is that of side True: (graphs, k), or with a row for each entry of `graph`.
        """
        minimum, total = self.min_side_weight[graph], self.total_weight[graph, None]
        return minimum[:, :1] - (total - side_weight), minimum[:, 1:] - side_weight

    def compute_cost(
        self, cut_weight: Tensor, side_weight: Tensor, graph: Tensor | slice = slice(None)
    ) -> Tensor:
        """Return the costs of cuts. `side_weight` and `graph` are as in `get_weight_deficits`."""
        deficit, cost = torch.maximum(*self.get_weight_deficits(side_weight, graph)), cut_weight
        if self.is_ratio_cut:
            cost = cost / side_weight.minimum(self.total_weight[graph, None] - side_weight)
        return torch.where(deficit > 0, IMBALANCE_COST * (1 + deficit), cost)

    def evaluate_cuts(self, side: Tensor) -> "Cuts":
        """Return the cuts with the (n, k) `side`."""
        cut_weight = self.graphs.sum(self.compute_cut_degrees(side))
        return Cuts(side, self.compute_cost(cut_weight, self.get_side_weight(side)))

    def repeat_graphs(self, num_copies: int) -> Self:
        """Return `num_copies` copies in the order of `GraphBatch`, without rebuilding the CSR."""
        if num_copies == 1:
            return self
        matrix, n, (label, num_graphs) = self.adjacency, self.num_nodes, self.graphs
        copy = torch.arange(num_copies, dtype=torch.int32, device=label.device)[:, None]
        row_ends = (matrix.indptr[1:] + copy * matrix.num_entries).flatten()
        indptr, indices = torch.cat([matrix.indptr[:1], row_ends]), matrix.indices + copy * n
        values = torch.cat([matrix.values] * num_copies)
        return replace(
            self,
            adjacency=Csr(indptr, indices.flatten(), values, num_copies * n),
            graphs=Segments((label + copy * num_graphs).flatten(), num_copies * num_graphs),
            node_weight=torch.cat([self.node_weight] * num_copies),
            min_side_weight=torch.cat([self.min_side_weight] * num_copies),
        )

    def select_graphs(self, index: Tensor) -> Self:
        """Return the graphs `index`, in time proportional to their size."""
        matrix = self.adjacency
        label, nodes = expand_ranges(self.offsets[index], self.node_counts[index])
        row, entry = list_row_entries(matrix, nodes)
        rows = torch.arange(len(nodes) + 1, device=nodes.device)
        indices = matrix.indices[entry] + (rows[:-1] - nodes)[row]
        indptr = torch.searchsorted(row, rows, out_int32=True)
        return replace(
            self,
            adjacency=Csr(indptr, indices.int(), matrix.values[entry], len(nodes)),
            graphs=Segments(label, len(index)),
            node_weight=self.node_weight[nodes],
            min_side_weight=self.min_side_weight[index],
        )


@dataclass(frozen=True, eq=False)
class Cuts:
    """k cuts of each graph of a batch: boolean `side` (n, k), and `cost` (graphs, k)."""

    side: Tensor
    cost: Tensor

    def select_cheapest(self, graphs: Segments, num_cuts: int) -> "Cuts":
        """Return each graph's `num_cuts` cheapest cuts in order, with duplicate costs last."""
        if self.cost.shape[1] == 1:
            return self
        if num_cuts == graphs.size == 1:
            cost, best = self.cost.min(1, keepdim=True)
            return Cuts(self.side.T.index_select(0, best[0]).T, cost)
        cost, order = self.cost.sort(dim=1, stable=True)
        if num_cuts > 1:
            is_duplicate = torch.nn.functional.pad(cost.diff(dim=1) == 0, (1, 0))
            order = order.gather(1, is_duplicate.argsort(dim=1, stable=True))
        order = order[:, :num_cuts]
        return Cuts(self.side.gather(1, graphs.broadcast(order)), self.cost.gather(1, order))

    def keep_cheaper(self, other: "Cuts", graphs: Segments) -> "Cuts":
        """Return each cut, or the same column of `other` where that is cheaper."""
        side = torch.where(graphs.broadcast(other.cost < self.cost), other.side, self.side)
        return Cuts(side, torch.minimum(self.cost, other.cost))

"""Batches of components of similar size, processed by dense algebra or by sparse solves."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.graph import Graph
from torchflow.kernels import Segments
from torchflow.linalg.dense_batches import PaddedBatch, SizeBuckets
from torchflow.progress import Callback, Progress
from torchflow.torch_compat import is_autograd_active

RTOL = 1e-9
MAX_BLOCK_ENTRIES = 2**22  # of the right-hand sides that are held at once
MAX_DENSE_NODES = 5000  # the maximum size of a component that is inverted
DENSE_ENTRIES_PER_SOLVE = 2**14  # inverting n nodes costs n² / this many solves
MAX_ELIMINATION_NODES = 256  # of a component that is eliminated node by node
MAX_SAVED_ENTRIES = 2**26  # that autograd saves during that elimination
SETUP_COST = 4  # of the solver, in solves


@dataclass(frozen=True, eq=False)
class PotentialBlock:
    """The potentials of unit currents. Those in different components share a column.

    Attributes:
        x: (slots, columns), up to a constant on each component if the currents have sinks.
        items: the indices of the currents in this block.
        column: the column of each of those currents.
        is_accurate: whether the residuals reached `RTOL`, and not only the rounding floor.
    """

    x: Tensor
    items: Tensor
    column: Tensor
    is_accurate: bool

    def gather(self, slots: Tensor) -> Tensor:
        """Return the potential of each current i of this block at `slots[i]`."""
        return self.x[slots[self.items], self.column]


@dataclass(frozen=True, eq=False)
class ComponentBatch:
    """Padded components of `parent`. `edges` holds the slots of its edges `edge_ids`."""

    parent: LaplacianOperator
    padded: PaddedBatch
    edge_ids: Tensor
    edges: Tensor
    callback: Callback | None
    progress_range: tuple[float, float]  # the overall fractions at its start and end

    @cached_property
    def operator(self) -> LaplacianOperator:
        if self.padded.count == 1 and self.padded.width == self.parent.num_nodes:
            return self.parent  # the slots equal the node indices
        graph = Graph.from_edges(*self.edges, num_nodes=self.padded.size)
        return LaplacianOperator(graph, self.parent.weight[self.edge_ids])

    def compute_inverses(self, num_solves: int) -> Tensor | None:
        """Return the grounded inverses, or None if inaccurate or slower than `num_solves`."""
        width = self.padded.width
        if width > MAX_DENSE_NODES or width**2 > DENSE_ENTRIES_PER_SOLVE * (
            num_solves + SETUP_COST
        ):
            return None
        return self.padded.compute_grounded_inverses(self.edges, self.parent.weight[self.edge_ids])

    def compute_resistances(self) -> Tensor | None:
        """Return all resistances by elimination, or None if the components are too large."""
        padded, weight = self.padded, self.parent.weight
        if padded.width > min(MAX_DENSE_NODES, MAX_ELIMINATION_NODES):
            return None
        if is_autograd_active(weight) and padded.size * padded.width**2 > MAX_SAVED_ENTRIES:
            return None
        return padded.compute_resistances(self.edges, weight[self.edge_ids])

    def count_solves(self, slots: Tensor) -> int:
        """Return the largest number of `slots` in one component."""
        return int(self._label_slots(slots).count_items().max())

    def _label_slots(self, slots: Tensor) -> Segments:
        return Segments(slots // self.padded.width, self.padded.count)

    def iterate_column_ranges(self, num_columns: int, width: int | None = None) -> Iterator[range]:
        """Yield ranges of columns that fit in memory, and report progress after each."""
        width = width or max(16, MAX_BLOCK_ENTRIES // self.padded.size // 16 * 16)
        for start in range(0, num_columns, width):
            columns = range(start, min(start + width, num_columns))
            yield columns
            self.report_progress(columns.stop, columns.stop / num_columns)

    def report_progress(self, step: int, fraction: float) -> None:
        """Report that `fraction` of this batch is complete."""
        if self.callback:
            first, last = self.progress_range
            self.callback(Progress(step, last - (last - first) * (1 - fraction)))

    def iterate_potentials(
        self, source: Tensor, sink: Tensor | None = None, inverses: Tensor | None = None
    ) -> Iterator[PotentialBlock]:
        """Yield L⁺(e_source - e_sink), or L⁺e_source. `inverses` replaces solves given a `sink`."""
        padded, column = self.padded, self._label_slots(source).rank_items()
        for columns in self.iterate_column_ranges(self.count_solves(source)):
            items = ((column >= columns.start) & (column < columns.stop)).nonzero()[:, 0]
            u, block_column = source[items], column[items] - columns.start
            if inverses is not None and sink is not None:
                rows = inverses.flatten(0, 1)
                x = rows.new_zeros(padded.count, len(columns), padded.width)
                x = x.index_put((u // padded.width, block_column), rows[u] - rows[sink[items]])
                yield PotentialBlock(x.mT.flatten(0, 1), items, block_column, True)
                continue
            b = self.parent.weight.new_zeros(padded.size, len(columns))
            b[u, block_column] = 1
            if sink is not None:
                b[sink[items], block_column] -= 1
            solution = self.operator.solve_block(b, RTOL, check_rounding=True)
            is_accurate = bool((solution.residual <= 10 * RTOL).all())
            yield PotentialBlock(solution.x, items, block_column, is_accurate)


def create_component_batches(
    parent: LaplacianOperator, callback: Callback | None, buckets: SizeBuckets | None = None
) -> Iterator[ComponentBatch]:
    """Yield a batch for each of `buckets`, by default all components except isolated nodes."""
    buckets = buckets or SizeBuckets(parent.components)
    total_cost, start = sum(padded.size * padded.width for padded in buckets), 0
    for padded, (edge_ids, edges) in zip(buckets, buckets.split(parent.edges), strict=True):
        stop = start + padded.size * padded.width
        progress_range, start = (start / total_cost, stop / total_cost), stop
        batch = ComponentBatch(parent, padded, edge_ids, edges, callback, progress_range)
        yield batch
        batch.report_progress(padded.width, 1.0)


def scatter_results(base: Tensor, results: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Return `base` plus the values of each (rows, values) in `results`."""
    if not results:
        return base
    return base.index_add(0, *map(torch.cat, zip(*results, strict=True)))

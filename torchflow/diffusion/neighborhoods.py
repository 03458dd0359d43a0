"""Subgraphs on which many closed walks share the columns of one block, in tensor operations."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchflow.kernels import Segments, SparsityPattern
from torchflow.kernels.matrix_polynomial import apply_matrix
from torchflow.kernels.recurrence_types import SquareMatrix
from torchflow.linalg.sparse_operator import SparseOperator, gather, list_entries

MAX_WHOLE_GRAPH_NODES = 1024  # a larger graph is split into neighbourhoods
GROUP_SIZE = 128  # consecutive start nodes that share a neighbourhood
MAX_BLOCK_ELEMENTS = 2**24  # a gradient keeps one block for each step
MAX_MASK_ELEMENTS = 2**27  # groups times entries


class Neighborhoods(NamedTuple):
    """Disjoint subgraphs, in each of which at most one walk starts in a column."""

    pattern: SparsityPattern
    columns: Tensor  # for each node, the column in which its walk starts, if in range(width)
    width: int
    origins: tuple[Tensor, int] | None = None  # each node's index in the graph, and its node count

    def compute_diagonals(self, values: Tensor, num_steps: int) -> Tensor:
        """Return the graph's (n, num_steps) return probabilities, with 0 where no walk starts."""
        values = values if self.origins is None else gather(values, self.pattern.edge)
        operator = SparseOperator(self.pattern, values, values.new_zeros(len(self.columns)))
        columns = self.columns[:, None]
        x = (columns == torch.arange(self.width, device=columns.device)).double()
        index, diagonals = columns.clamp(0, self.width - 1), []
        for _ in range(num_steps):
            x = operator.multiply(x)
            diagonals.append(x.gather(1, index))
        result = torch.cat(diagonals, 1) * (index == columns)
        if self.origins is None:
            return result
        nodes, node_count = self.origins
        return result.new_zeros(node_count, num_steps).index_add(0, nodes, result)


def iterate_neighborhoods(
    operator: SparseOperator, graphs: Segments, radius: int
) -> Iterator[tuple[Neighborhoods, float]]:
    """Yield subgraphs with all nodes within `radius` of each start, and the fraction of starts."""
    ranks = graphs.rank_items()
    if not len(ranks):
        return
    if (max_size := int(ranks.max()) + 1) > MAX_WHOLE_GRAPH_NODES:
        yield from _iterate_balls(operator, radius)
        return
    width = min(max_size, max(32, MAX_BLOCK_ELEMENTS // len(ranks)))
    for first in range(0, max_size, width):
        fraction = min(1, (first + width) / max_size)
        yield Neighborhoods(operator.pattern, ranks - first, width), fraction


def _iterate_balls(operator: SparseOperator, radius: int) -> Iterator[tuple[Neighborhoods, float]]:
    node_count, entry_count = len(operator.diagonal), len(operator.values)
    group_count = -(-node_count // GROUP_SIZE)
    chunk_length = max(1, MAX_MASK_ELEMENTS // (entry_count + 8 * node_count))
    for first in range(0, group_count, chunk_length):
        masks = _find_balls(operator, range(first, min(first + chunk_length, group_count)), radius)
        sizes, start, row_count = masks.sum(1).tolist(), 0, 0
        for stop, size in enumerate(sizes, 1):
            row_count += size
            if stop == len(sizes) or (row_count + sizes[stop]) * GROUP_SIZE > MAX_BLOCK_ELEMENTS:
                balls = _copy_subgraphs(operator.pattern, masks[start:stop], first + start)
                yield balls, (first + stop) / group_count
                start, row_count = stop, 0


def _find_balls(operator: SparseOperator, groups: range, radius: int) -> Tensor:
    """Return for each group the mask of the nodes within `radius` arcs, in either direction."""
    node_count, device = len(operator.diagonal), operator.diagonal.device
    node_groups = torch.arange(node_count, device=device)[:, None] // GROUP_SIZE
    reached = (node_groups == torch.arange(groups.start, groups.stop, device=device)).double()
    incoming, outgoing = (
        SquareMatrix(
            entries.with_values(torch.ones_like(entries.values)), reached.new_ones(node_count)
        )
        for entries in (operator.matrix.entries, operator.transposed_matrix.entries)
    )
    for _ in range(radius):
        reached = (
            apply_matrix(incoming, reached).add_(apply_matrix(outgoing, reached)).clamp_(max=1)
        )
    return reached.T.bool().contiguous()


def _copy_subgraphs(pattern: SparsityPattern, masks: Tensor, first_group: int) -> Neighborhoods:
    """Return the disjoint union of the subgraphs that the rows of `masks` induce."""
    rows, columns = list_entries(pattern)
    new_indices = masks.flatten().cumsum(0, dtype=torch.int32).view_as(masks) - 1
    node_groups, nodes = masks.nonzero().T
    groups, entries = (masks[:, rows] & masks[:, columns]).nonzero().T.contiguous()
    new_nodes = torch.arange(len(nodes) + 1, dtype=torch.int32, device=nodes.device)
    indptr = torch.searchsorted(new_indices[groups, rows[entries]], new_nodes, out_int32=True)
    copies = SparsityPattern(indptr, new_indices[groups, columns[entries]], entries)
    start_columns = nodes - GROUP_SIZE * (node_groups + first_group)
    return Neighborhoods(copies, start_columns, GROUP_SIZE, (nodes, masks.shape[1]))

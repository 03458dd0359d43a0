"""The parts of a graph, in padded batches of similar size for dense batched algebra."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import neg
from typing import Self

import torch
from torch import Tensor

from torchflow.kernels import Segments
from torchflow.torch_compat import is_autograd_active

MAX_PADDING_FACTOR = 1.25  # a part grows by at most this factor,
SMALL_BATCH_ENTRIES = 2**16  # unless its batch has at most this many entries
MAX_ENTRIES = 2**21  # of a batch of several parts
MAX_SHARED_SIZE = 1024  # of a part in such a batch
MAX_CONDITION = 1e7  # of a dense inverse, which then has a relative error of about 1e-9


@dataclass(frozen=True, eq=False)
class PaddedBatch:
    """Parts, each padded to `width` by isolated nodes. Part i has the slots from i · width on.

    Attributes:
        parts: (count,) their labels.
        sizes: (count,) their sizes before padding.
        nodes: their nodes, in ascending order.
        slots: the slot of each of those nodes.
    """

    width: int
    parts: Tensor
    sizes: Tensor
    nodes: Tensor
    slots: Tensor

    @classmethod
    def from_size(cls, size: int, device: torch.device) -> Self:
        """Return a batch whose only part is a graph of `size` nodes."""
        nodes = torch.arange(size, device=device)
        return cls(size, nodes[:1], nodes.new_full((1,), size), nodes, nodes)

    @property
    def count(self) -> int:
        return self.parts.shape[0]

    @property
    def size(self) -> int:
        return self.count * self.width

    @property
    def node_mask(self) -> Tensor:
        """The (count, width) mask of the slots that hold a node."""
        return torch.arange(self.width, device=self.sizes.device) < self.sizes[:, None]

    @property
    def slot_nodes(self) -> Tensor:
        """The node in each slot, or 0 for padding."""
        return self.nodes.new_zeros(self.size).index_copy_(0, self.slots, self.nodes)

    def pad(self, values: Tensor, fill: float = 0) -> Tensor:
        """Convert `values` from a row per node of the graph to a row per slot."""
        padded = values.new_full((self.size, *values.shape[1:]), fill)
        return padded.index_copy(0, self.slots, values[self.nodes])

    def build_adjacency(self, edges: Tensor, weight: Tensor) -> Tensor:
        """Return the dense (count, width, width) weights, for (2, m) `edges` between slots."""
        entries = (edges * self.width + edges.flip(0) % self.width).flatten()
        values = torch.cat((weight, weight.masked_fill(edges[0] == edges[1], 0)))
        flat = values.new_zeros(self.size * self.width).index_add_(0, entries, values)
        return flat.view(self.count, self.width, self.width)

    def build_laplacians(self, edges: Tensor, weight: Tensor) -> Tensor:
        """Return the dense (count, width, width) Laplacians, for (2, m) `edges` between slots."""
        matrices = self.build_adjacency(edges, weight.masked_fill(edges[0] == edges[1], 0).neg())
        matrices.diagonal(0, 1, 2).sub_(matrices.sum(2))
        return matrices

    def compute_grounded_inverses(self, edges: Tensor, weight: Tensor) -> Tensor | None:
        """Return for connected parts matrices G with bᵀGb = bᵀL⁺b whenever b sums to zero.

        Rounding changes such a form, and cancels in it, by about ε Σ L_ii G_ii of its value. So
        that sum certifies the result, which is None if the weight ratio is too large or a part
        is disconnected.
        """
        matrices = self.build_laplacians(edges, weight)
        degree = matrices.detach().diagonal(0, 1, 2).clone()
        ground = (~self.node_mask).double()
        ground[:, 0] = degree[:, 0]
        matrices.diagonal(0, 1, 2).add_(ground)
        factors, failed = torch.linalg.cholesky_ex(matrices)
        if failed.any():
            return None
        if is_autograd_active(weight):  # this form has reliable derivatives of every order
            identity = torch.eye(self.width, dtype=weight.dtype, device=weight.device)
            inverse_factors = torch.linalg.solve_triangular(factors, identity, upper=False)
            inverses = inverse_factors.mT @ inverse_factors
        else:
            inverses = torch.cholesky_inverse(factors).mT  # by rows
        condition = (degree * inverses.detach().diagonal(0, 1, 2)).sum(1)
        return inverses if (condition <= MAX_CONDITION).all() else None

    def compute_resistances(self, edges: Tensor, weight: Tensor) -> Tensor:
        """Return the (count, width, width) resistances within connected parts, at any weight ratio.

        Each node in turn, with the fractions s of its degree d, is replaced by edges between its
        neighbours. Then R(i, j) = 1 / d + Σ s_k R(k, j) - Σ s_k s_l R(k, l) / 2, in reverse order.
        No term there is much larger than the result.
        """
        weights, padding, steps = -self.build_laplacians(edges, weight), ~self.node_mask, []
        for node in range(self.width - 1, 0, -1):
            row = weights[:, node:, :node].clone()  # a view would keep all of `weights` alive
            degree = row.sum(2, keepdim=True) + padding[:, node, None, None]
            fractions = row / degree
            weights = torch.addcmul(weights[:, :node, :node], fractions.mT, row)
            steps.append((fractions, degree))
        resistances = weight.new_zeros(self.count, 1, 1)
        for fractions, degree in reversed(steps):
            mean = (fractions.mT * resistances).sum(1, keepdim=True)
            row = mean + (1 / degree - (mean * fractions).sum(2, keepdim=True) / 2)
            last_row = torch.nn.functional.pad(row, (0, 1))
            resistances = torch.cat((torch.cat((resistances, row.mT), 2), last_row), 1)
        return resistances

    def center_inverses(self, inverses: Tensor) -> Tensor:
        """Return the pseudo-inverses, given the grounded `inverses`."""
        for _ in range(2):
            inverses = inverses.mT * self.node_mask[:, None]
            inverses = inverses - inverses.sum(2, keepdim=True) / self.sizes[:, None, None]
        return inverses * (self.node_mask[:, None] & self.node_mask[:, :, None])


class SizeBuckets:
    """Batches of the `parts` with at least two nodes and, if given, one of `selected_nodes`.

    A part of more than `max_shared_size` nodes is alone in its batch.
    """

    def __init__(
        self,
        parts: Segments,
        selected_nodes: Tensor | None = None,
        max_shared_size: int = MAX_SHARED_SIZE,
    ) -> None:
        self._label = label = parts.label.long()
        self._is_whole = parts.size == 1 and len(label) > 1 and selected_nodes is None
        if self._is_whole:
            self._batches = [PaddedBatch.from_size(len(label), label.device)]
            return
        sizes = parts.count_items()
        if selected_nodes is not None:
            selected = label[selected_nodes]
            sizes = torch.zeros_like(sizes).index_copy_(0, selected, sizes[selected])
        sizes, order = sizes.sort(descending=True, stable=True)
        counts, widths = _plan_batch_shapes(sizes.tolist(), max_shared_size)
        starts = list(accumulate(counts, initial=0))

        # Unselected parts form one more group, after the batches.
        first, rank = label.new_tensor(starts), order.argsort()[label]
        self._group = group = torch.searchsorted(first, rank, right=True) - 1
        part_starts = (rank - first[group]) * label.new_tensor([*widths, 0])[group]
        self._slot = part_starts + parts.rank_items()
        self._batches = [
            PaddedBatch(width, order[start:stop], sizes[start:stop], nodes, self._slot[nodes])
            for width, start, stop, nodes in zip(
                widths, starts, starts[1:], _split_by_group(group, len(counts)), strict=False
            )
        ]

    def __iter__(self) -> Iterator[PaddedBatch]:
        return iter(self._batches)

    def split(self, pairs: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return for each batch the indices and slots of the (2, p) `pairs` within its parts."""
        if self._is_whole:
            return [(torch.arange(pairs.shape[1], device=pairs.device), pairs)]
        u, v, count = pairs[0], pairs[1], len(self._batches)
        group = self._group[u].masked_fill_(self._label[u] != self._label[v], count)
        return [(ids, self._slot[pairs[:, ids]]) for ids in _split_by_group(group, count)]


def _split_by_group(group: Tensor, count: int) -> tuple[Tensor, ...]:
    """Return the items of each group below `count`."""
    if count == 1:
        return (group == 0).nonzero(as_tuple=True)
    return group.argsort(stable=True).split(group.bincount(minlength=count + 1).tolist())[:count]


def _plan_batch_shapes(sizes: list[int], max_shared_size: int) -> tuple[list[int], list[int]]:
    """Return the part count and the width of each batch, for `sizes` in descending order."""
    counts, widths, start, end = [], [], 0, bisect_right(sizes, -2, key=neg)
    while start < end:
        width = sizes[start]
        similar_count = bisect_right(sizes, -width / MAX_PADDING_FACTOR, key=neg) - start
        max_count = MAX_ENTRIES // width**2 if width <= max_shared_size else 1
        count = min(max(similar_count, SMALL_BATCH_ENTRIES // width**2), max_count)
        counts.append(min(count, end - start))
        widths.append(width)
        start += counts[-1]
    return counts, widths

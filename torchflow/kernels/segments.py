"""Reductions over items, such as nodes or edges, that each belong to one segment."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchflow.kernels.sparse_types import BoundKernel, chain_kernels


class Segments(NamedTuple):
    """A `label` below `size` for each item. With a single segment, the labels are never read."""

    label: Tensor
    size: int

    def select(self, index: Tensor) -> "Segments":
        """Return the segments of the items `index`."""
        if self.size == 1:
            return Segments(self.label.new_zeros(1).expand(len(index)), 1)
        return Segments(self.label.index_select(0, index), self.size)

    def broadcast(self, values: Tensor) -> Tensor:
        """Return for each item its segment's row of `values`, possibly as an expanded view."""
        if self.size == 1:
            return values.expand(len(self.label), *values.shape[1:])
        return values.index_select(0, self.label)

    def bind_broadcast(self, values: Tensor) -> tuple[Tensor, BoundKernel]:
        """Return a buffer for `broadcast(values)`, and the kernel that fills it."""
        if self.size == 1:
            return self.broadcast(values), chain_kernels([])
        out = values.new_empty(len(self.label), *values.shape[1:])
        return out, partial(torch.index_select, values, 0, self.label, out=out)

    def sum(self, values: Tensor) -> Tensor:
        """Return each segment's sum of the rows of `values`, differentiably."""
        if self.size == 1:
            return values.sum(0, keepdim=True)
        zeros = values.new_zeros(self.size, *values.shape[1:])
        return zeros.index_add(0, self.label.long(), values)

    def max(self, values: Tensor) -> Tensor:
        """Return each segment's maximum of the rows of `values`, or 0 if it has no items."""
        if self.size == 1 and len(values):
            return values.amax(0, keepdim=True)
        index = self.label.long().view(-1, *[1] * (values.ndim - 1)).expand_as(values)
        zeros = values.new_zeros(self.size, *values.shape[1:])
        return zeros.scatter_reduce(0, index, values, "amax", include_self=False)

    def count_items(self) -> Tensor:
        """Return the int64 number of items in each segment."""
        if self.size == 1:
            return self.label.new_full((1,), len(self.label), dtype=torch.int64)
        return self.label.bincount(minlength=self.size)

    def rank_items(self) -> Tensor:
        """Return for each item the number of earlier items in its segment."""
        index = torch.arange(len(self.label), device=self.label.device)
        if self.size == 1:
            return index
        labels, order = self.label.sort(stable=True)
        ranks = index - torch.searchsorted(labels, labels)
        return torch.empty_like(ranks).scatter_(0, order, ranks)

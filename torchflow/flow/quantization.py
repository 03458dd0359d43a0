"""Converts capacities to int64 units on any device, so that saturation is exact.

As in `_numba/mincut.py`, each problem's capacities are clamped to an upper bound on its flow and
rounded down to a power of two. A cut far below that bound is the bound of another attempt.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.flow._numba.mincut import LIMIT_FACTOR, MAX_CAPACITY, NUM_BITS
from torchflow.graph.batch import GraphBatch
from torchflow.kernels import Segments

MIN_EXPONENT = -1074  # of a float64


class Quantizer(NamedTuple):
    """Each problem's float64 `limit` on the capacities, and the int64 `exponent` of its unit."""

    limit: Tensor
    exponent: Tensor

    @classmethod
    def from_flow_bound(
        cls,
        batch: GraphBatch,
        flow_bound: Tensor,
        edge_capacity: Tensor,
        terminal_load: Tensor,
        is_integral: bool,
    ) -> Self:
        """Return the finest units in which no sum at a node overflows.

        `edge_capacity` is each edge's larger capacity, in float64. `terminal_load` is the number
        of terminal arcs at each node, beside those edges.
        """
        limit = (LIMIT_FACTOR * flow_bound + is_integral).clamp_(max=MAX_CAPACITY)
        limit = limit.where(flow_bound > 0, 1)
        fraction = (edge_capacity / batch.edge_problems.broadcast(limit)).clamp_(max=1)
        load = terminal_load.index_add(0, batch.edges[0], fraction, alpha=2)
        load.index_add_(0, batch.edges[1], fraction, alpha=2)
        max_load = Segments(load, 1).max(load).clamp_(min=1)
        exponent = limit.frexp().exponent + max_load.frexp().exponent - NUM_BITS
        return cls(limit, exponent.long().clamp_(min=0 if is_integral else MIN_EXPONENT))

    @property
    def unit(self) -> Tensor:
        return self.exponent.double().exp2()

    def quantize_values(self, values: Tensor, problems: Segments) -> Tensor:
        """Return `values` in units, clamped and rounded towards 0. Only floats may be negative."""
        max_units = self.limit / self.unit
        if not values.is_floating_point():
            units = values >> problems.broadcast(self.exponent)
            return units.clamp_(max=problems.broadcast(max_units.long()))
        units = values.double() / problems.broadcast(self.unit)
        return units.clamp_(problems.broadcast(-max_units), problems.broadcast(max_units)).long()

    def quantize_edges(
        self, forward: Tensor, backward: Tensor, problems: Segments
    ) -> tuple[Tensor, Tensor]:
        units = self.quantize_values(forward, problems)
        return units, units if backward is forward else self.quantize_values(backward, problems)

    def is_improvable(self, is_approximate: Tensor, cut: Tensor) -> bool:
        """Return whether a problem that `is_approximate` gets finer units from its `cut`."""
        return bool((is_approximate & (cut > 0) & (2 * cut < self.limit)).any())

    def dequantize_values(self, units: Tensor, problems: Segments, dtype: torch.dtype) -> Tensor:
        """Return `units` in float64, or in int64 if `dtype` is not floating."""
        if dtype.is_floating_point:
            return units.double() * problems.broadcast(self.unit)
        return units << problems.broadcast(self.exponent)


def sum_by_problem(problems: Segments, *terms: Tensor) -> Tensor:
    """Return the (terms, problems) float64 sums of the vectors `terms`, without gradients."""
    if problems.size == 1 or not len(problems.label):
        return torch.stack([problems.sum(each.double()) for each in terms])
    # `index_add` would serialise on its few outputs.
    block = torch.stack([each.double() for each in terms], 1)
    return kernels.select_backend(block.device, block.numel()).compute_moments(block, problems)[0].T

"""Binds formulas and reductions to the edges, or the nodes, of a batch of problems."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from torchflow.kernels import Backend, BoundKernel, Segments, chain_kernels


class SegmentBinder:
    """Creates kernels over float64 vectors with one value for each item of `segments`.

    On CUDA they neither allocate nor synchronise, so a chain of them can be replayed.
    """

    def __init__(self, segments: Segments, backend: Backend) -> None:
        self._segments, self._backend = segments, backend

    def allocate_vector(self) -> Tensor:
        label = self._segments.label
        return self._backend.allocate_buffer(label.shape, torch.float64, label.device)

    def bind_formula(
        self,
        formula: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        constants: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> BoundKernel:
        """outputs = `formula(*inputs, *constants)`. A constant has one value for each segment."""
        if self._segments.size == 1:
            return self._backend.bind_elementwise(formula, [*inputs, *constants], outputs)
        broadcasts = [self._segments.bind_broadcast(each) for each in constants]
        inputs = [*inputs, *(buffer for buffer, _ in broadcasts)]
        apply_formula = self._backend.bind_elementwise(formula, inputs, outputs)
        return chain_kernels([*(fill for _, fill in broadcasts), apply_formula])

    def bind_broadcast(self, constant: Tensor, out: Tensor) -> BoundKernel:
        """out = the `constant` of each item's segment."""
        if self._segments.size == 1:
            return partial(out.copy_, constant)
        return partial(torch.index_select, constant, 0, self._segments.label, out=out)

    def bind_sum(self, values: Tensor, out: Tensor) -> BoundKernel:
        """out = each segment's sum of `values`."""
        if self._segments.size == 1:
            return partial(torch.sum, values, 0, keepdim=True, out=out)
        moments = out.new_empty(2, len(out), 1)
        accumulate = self._backend.bind_moments(values[:, None], self._segments, moments)
        return chain_kernels([accumulate, partial(out.copy_, moments[0, :, 0])])

    def bind_max(self, values: Tensor, out: Tensor) -> BoundKernel:
        """out = each segment's maximum of the non-negative `values`, or 0 if it is empty."""
        if self._segments.size == 1 and len(values):
            return partial(torch.amax, values, 0, keepdim=True, out=out)
        label = self._segments.label.long()
        return chain_kernels([out.zero_, partial(out.scatter_reduce_, 0, label, values, "amax")])

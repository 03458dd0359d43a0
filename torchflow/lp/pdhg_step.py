"""The primal or dual half of an anchored PDHG step, fused with its sparse product."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.dispatch import Target, select_target
from torchflow.kernels.sparse_types import BoundKernel, Csr, chain_kernels


class PdhgIterate(NamedTuple):
    """The state of the primal or dual variable: float64 blocks, one row per matrix row."""

    point: Tensor
    offset: Tensor
    step_size: Tensor
    anchor: Tensor
    projected: Tensor
    reflected: Tensor

    @classmethod
    def allocate_buffers(cls, projected: Tensor, offset: Tensor) -> Self:
        point, step_size, anchor, reflected = (torch.empty_like(projected) for _ in range(4))
        return cls(point, offset, step_size, anchor, projected, reflected)


def bind_pdhg_step(
    matrix: Csr, other: Tensor, iterate: PdhgIterate, anchor_weight: Tensor
) -> BoundKernel:
    """Return a kernel for the step below, where `anchor_weight` has shape (1,).

    projected = max(point + step_size (matrix @ other - offset), 0)
    reflected = 2 projected - point
    point = reflected + anchor_weight (anchor - reflected)
    """
    if (
        other.shape[1] == 1
        and select_target(other.device, matrix.num_entries) is Target.CPU_COMPILED
    ):
        from torchflow.lp._numba.pdhg_step import bind_compiled_step

        return bind_compiled_step(matrix, other, iterate, anchor_weight)
    point, offset, step_size, anchor, projected, reflected = iterate
    backend = kernels.select_backend(other.device, matrix.num_entries * other.shape[1])
    inputs = projected, point, offset, step_size, anchor, anchor_weight
    update = backend.bind_elementwise(_update_iterate, inputs, [projected, reflected, point])
    return chain_kernels([backend.bind_spmm(matrix, other, projected), update])


def _update_iterate(
    product: Tensor,
    point: Tensor,
    offset: Tensor,
    step_size: Tensor,
    anchor: Tensor,
    anchor_weight: Tensor,
) -> tuple[Tensor, ...]:
    projected = product.sub_(offset).mul_(step_size).add_(point).clamp_min_(0)
    reflected = point.lerp(projected, 2.0)
    return projected, reflected, reflected.lerp(anchor, anchor_weight)

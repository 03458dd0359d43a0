"""The sparse primitives that several packages share.

`Backend` defines each in plain torch. `select_backend` returns it, or a subclass with Numba or
Triton versions.
"""

from contextlib import AbstractContextManager
from functools import cache

import torch

from torchflow import dispatch
from torchflow.dispatch import Target
from torchflow.jit.fork import register_fork_handler
from torchflow.kernels.backend import Backend
from torchflow.kernels.cuda_backend import CudaBackend
from torchflow.kernels.segments import Segments
from torchflow.kernels.sparse_types import (
    BoundKernel,
    CGState,
    Csr,
    Laplacian,
    Partition,
    SparsityPattern,
    chain_kernels,
)

__all__ = [
    "Backend",
    "BoundKernel",
    "CGState",
    "Csr",
    "Laplacian",
    "Partition",
    "Segments",
    "SparsityPattern",
    "chain_kernels",
    "override_backend",
    "select_backend",
]

register_fork_handler()


def select_backend(device: torch.device, element_count: int) -> Backend:
    """Return the backend for a job of `element_count` elements on `device`."""
    if isinstance(forced := dispatch.override.get(), Backend):
        return forced
    target = dispatch.select_target(device, element_count, detached=True)
    return _create_backend(target, dispatch.is_cuda(device))


def override_backend(backend: Backend) -> AbstractContextManager[None]:
    """Force `backend` and its target on every job, so that tests can run it on any input."""
    return dispatch.set_context(dispatch.override, backend)


class _SmallCpuBackend(Backend):
    """Plain torch, with SuperLU in place of multigrid's many small operations."""

    target = Target.CPU_INTERPRETED
    dense_size = 250


@cache
def _create_backend(target: Target, is_cuda: bool) -> Backend:
    if target is Target.CPU_COMPILED:
        from torchflow.kernels._numba.backend import NumbaBackend

        return NumbaBackend()
    if target is Target.TRITON:
        from torchflow.kernels._triton.backend import TritonBackend

        return TritonBackend()
    if target is Target.CPU_INTERPRETED:
        return _SmallCpuBackend()
    return CudaBackend() if is_cuda else Backend()

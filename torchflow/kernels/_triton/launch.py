"""Binds a Triton kernel to its tensors. Every launch of the library goes through here."""

from typing import Any

import torch
import triton
from torch import Tensor

from torchflow.kernels.sparse_types import BoundKernel, chain_kernels

MAX_GRID_COLUMNS = 65_535  # CUDA's limit on the second axis of a grid
COMPILE_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns if this is left to its default


def bind_kernel(
    kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any
) -> BoundKernel:
    """Return a step that launches `kernel` on its tensors' device and on the current stream.

    The kernel is compiled and loaded here, so the step skips Triton's dispatch and can be captured.
    """
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if not all(each.is_contiguous() for each in tensors):
        raise ValueError(f"{kernel.__name__} needs contiguous tensors")
    if not all(grid):
        return chain_kernels([])
    if not isinstance(kernel, triton.JITFunction):  # TRITON_INTERPRET=1
        return lambda: kernel[grid](*arguments, **constants)
    device = tensors[0].device.index
    with torch.cuda.device(device):
        run = kernel.warmup(*arguments, grid=grid, **constants, **COMPILE_OPTIONS)[(*grid, 1, 1)]
    values = (*arguments, *map(constants.get, kernel.arg_names[len(arguments) :]))

    def run_kernel() -> None:
        with torch.cuda.device(device):
            run(*values)

    return run_kernel

"""Metropolis sweeps, with a replica in each SIMD lane."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.cuts._numba.primitives import advance_seed, draw_seed, view_csr
from torchflow.jit.compilation import compile_serial
from torchflow.jit.simd import view_rows
from torchflow.kernels.sparse_types import Csr

NOISE_BITS = 11  # a node reads its random numbers from one of 2**NOISE_BITS rows, drawn per call

_advance_seed = compile_serial(advance_seed)


def sweep_sequentially(
    matrix: Csr, spins: Tensor, scale: Tensor, schedule: Tensor, generator: torch.Generator
) -> None:
    noise = spins.new_empty(2**NOISE_BITS, spins.shape[1]).exponential_(generator=generator)
    blocks = tuple(each.numpy() for each in (spins, scale, schedule, noise))
    _sweep_spins(view_csr(matrix), blocks, (0,) * spins.shape[1], draw_seed(generator))


@compile_serial
def _sweep_spins(matrix: Any, blocks: Any, width: tuple[int, ...], seed: int) -> None:
    indptr, indices, values = matrix
    block, scale = blocks[:2]
    spins = view_rows(block, width)
    schedule, noise = view_rows(blocks[2], width), view_rows(blocks[3], width)
    for sweep in range(len(blocks[2])):
        temperatures = schedule[sweep]
        for i in range(np.uint32(len(scale))):
            seed = _advance_seed(seed)
            field = scale[i] * temperatures * noise[seed >> (31 - NOISE_BITS)] * spins[i]
            for entry in range(indptr[i], indptr[i + 1]):
                field += values[entry] * spins[indices[entry]]
            spins[i] = field
            for lane in range(len(width)):
                block[i, lane] = np.copysign(np.float32(1), -block[i, lane])

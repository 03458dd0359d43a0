"""The matrix type and the random numbers that the kernels of `cuts` share."""

from typing import Any, NamedTuple

import numpy as np
import torch

from torchflow.kernels import Csr

Array = Any


class CsrArrays(NamedTuple):
    indptr: Array
    indices: Array
    values: Array


def view_csr(matrix: Csr) -> CsrArrays:
    """Return NumPy views. With unsigned indices, Numba omits its test for negative ones."""
    indptr, indices = (each.numpy().view(np.uint32) for each in (matrix.indptr, matrix.indices))
    return CsrArrays(indptr, indices, matrix.values.numpy())


def draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**31, (), generator=generator, device=generator.device))


def advance_seed(seed: int) -> int:
    """Return the next state of a 31-bit linear congruential generator. Use its high bits."""
    return (seed * 1103515245 + 12345) & 0x7FFFFFFF

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""`kernels.max_product` in Triton. Its atomics are integer maxima, so their order is irrelevant."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchflow.kernels._triton import launch
from torchflow.kernels._triton.products import compile_kernel
from torchflow.kernels.sparse_types import BoundKernel, Csr, chain_kernels

BLOCK = 512  # terms in a program


def bind_max_product(
    matrix: Csr, x: Tensor, largest: Tensor, argmax: Tensor | None = None, *, weighted: bool
) -> BoundKernel:
    values, bits = matrix.values if weighted else None, largest.view(torch.int64)
    size, k = matrix.num_entries, x.shape[1]
    grid = (triton.cdiv(size * k, BLOCK),)
    arguments = matrix.rows, matrix.indices, values, x, bits
    steps = [
        launch.bind_kernel(raise_maxima, grid, *arguments, out, size, k, BLOCK=BLOCK)
        for out in ([None] if argmax is None else [None, argmax])
    ]
    return chain_kernels([largest.zero_, *steps])


@compile_kernel
def raise_maxima(rows, indices, values, x, largest, argmax, size, k, BLOCK: tl.constexpr):
    """Raise `largest` to the terms of `size` entries, or else `argmax` where one equals it.

    `largest` holds the bits of non-negative floats, which order as the floats do.
    """
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    entry, column = index // k, index % k
    inside = entry < size
    neighbor = tl.load(indices + entry, inside, 0).to(tl.int64)
    term = tl.load(x + neighbor * k + column, inside, 0)
    if values is not None:
        term *= tl.load(values + entry, inside, 0)
    target = tl.load(rows + entry, inside, 0).to(tl.int64) * k + column
    if argmax is None:
        bits = term.to(tl.int64, bitcast=True)
        tl.atomic_max(largest + target, bits, inside & (bits > 0), sem="relaxed")
    else:
        is_maximal = term == tl.load(largest + target, inside, 0).to(tl.float64, bitcast=True)
        tl.atomic_max(argmax + target, neighbor, inside & is_maximal, sem="relaxed")

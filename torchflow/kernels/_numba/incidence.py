"""`kernels.incidence` in Numba."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from torchflow.jit import memory
from torchflow.jit.compilation import compile_serial
from torchflow.jit.openmp import ParallelKernel
from torchflow.kernels._numba.launch import as_arrays, bind_kernel, split_evenly
from torchflow.kernels.sparse_types import BoundKernel, chain_kernels


def bind_incidence(edges: Tensor, x: Tensor, out: Tensor) -> BoundKernel:
    block = _as_block(x)
    ranges = split_evenly(len(out), block)
    return bind_kernel(_subtract_endpoints, ranges, *edges.contiguous(), block, _as_block(out))


def bind_incidence_transpose(edges: Tensor, flow: Tensor, out: Tensor) -> BoundKernel:
    arrays = as_arrays((*edges.contiguous(), _as_block(flow), _as_block(out)))
    return chain_kernels([out.zero_, partial(_sum_outflows, *arrays)])


def compute_relaxed_squares(pairs: Tensor, gains: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return map_edges(_compute_relaxed_squares, *pairs, *gains, x, y)


def sum_signed_flows(
    edges: Tensor, magnitude: Tensor, sign_bits: Tensor, shape: tuple[int, int]
) -> Tensor:
    out = memory.allocate_array(shape, magnitude.dtype)
    arguments = tuple(map(Tensor.contiguous, (*edges, magnitude, sign_bits, out)))
    _sum_signed_outflows(*as_arrays(arguments))
    return out


def map_edges(kernel: Any, *inputs: Tensor) -> Tensor:
    """Return `kernel`'s value for each edge. `inputs` has the tails first and a block last."""
    out = memory.allocate_array(inputs[0].shape, inputs[-1].dtype)
    ranges = split_evenly(len(out), inputs[-1])
    bind_kernel(kernel, ranges, tuple(map(Tensor.contiguous, inputs)), out)()
    return out


def _as_block(values: Tensor) -> Tensor:
    return values.view(len(values), values.shape[1:].numel())


@ParallelKernel
def _subtract_endpoints(tails: Any, heads: Any, x: Any, out: Any, start: int, stop: int) -> None:
    if x.shape[1] == 1:  # an inner loop would cost more than its body
        for edge in range(start, stop):
            out[edge, 0] = x[tails[edge], 0] - x[heads[edge], 0]
        return
    for edge in range(start, stop):
        for j in range(np.uint64(x.shape[1])):
            out[edge, j] = x[tails[edge], j] - x[heads[edge], j]


@compile_serial
def _sum_outflows(tails: Any, heads: Any, flow: Any, out: Any) -> None:
    if flow.shape[1] == 1:
        for edge in range(np.uint64(len(flow))):
            out[tails[edge], 0] += flow[edge, 0]
            out[heads[edge], 0] -= flow[edge, 0]
        return
    for edge in range(np.uint64(len(flow))):
        for j in range(np.uint64(flow.shape[1])):
            out[tails[edge], j] += flow[edge, j]
            out[heads[edge], j] -= flow[edge, j]


@ParallelKernel
def multiply_differences(inputs: Any, out: Any, start: int, stop: int) -> None:
    tails, heads, x, y = inputs
    for edge in range(start, stop):
        u, v, total = tails[edge], heads[edge], 0.0
        for j in range(x.shape[1]):
            total += (x[u, j] - x[v, j]) * (y[u, j] - y[v, j])
        out[edge] = total


@ParallelKernel
def _compute_relaxed_squares(inputs: Any, out: Any, start: int, stop: int) -> None:
    tails, heads, first, second, x, y = inputs
    for pair in range(start, stop):
        u, v, a, b, total = tails[pair], heads[pair], first[pair], second[pair], 0.0
        for j in range(x.shape[1]):
            total += (x[u, j] - x[v, j] - a * y[u, j] + b * y[v, j]) ** 2
        out[pair] = total


@compile_serial
def _sum_signed_outflows(tails: Any, heads: Any, magnitude: Any, sign_bits: Any, out: Any) -> None:
    out[:] = 0
    for edge in range(len(magnitude)):
        source, target, amount = out[tails[edge]], out[heads[edge]], magnitude[edge]
        signs = sign_bits[edge]
        for j in range(np.uint64(len(source))):
            source[j] += -amount if (signs >> j) & np.uint64(1) else amount
        for j in range(np.uint64(len(source))):
            target[j] -= -amount if (signs >> j) & np.uint64(1) else amount

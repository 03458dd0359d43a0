"""Products with the incidence matrix B, without (m, k) temporaries where a kernel applies."""

import math
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.dispatch import Target, select_target
from torchflow.kernels.sparse_types import BoundKernel
from torchflow.torch_compat import are_kernel_inputs

# For Bx and Bᵀf torch needs more memory but little more time, so Numba gets only larger jobs.
INCIDENCE_COST_DIVISOR = 32


def apply_incidence(edges: Tensor, x: Tensor) -> Tensor:
    """Return Bx, the difference of the node values `x` across each edge."""
    if compiled := _select_incidence_kernels(edges, x):
        out = _allocate_rows(edges.shape[1], x)
        compiled.bind_incidence(edges, x.contiguous(), out)()
        return out
    return x.index_select(0, edges[0]) - x.index_select(0, edges[1])


def apply_incidence_transpose(edges: Tensor, flow: Tensor, num_nodes: int) -> Tensor:
    """Return Bᵀf, the outflow minus the inflow of each node."""
    if compiled := _select_incidence_kernels(edges, flow, scatters=True):
        out = _allocate_rows(num_nodes, flow)
        compiled.bind_incidence_transpose(edges, flow.contiguous(), out)()
        return out
    zeros = flow.new_zeros(num_nodes, *flow.shape[1:])
    return zeros.index_add(0, edges[0], flow).index_add(0, edges[1], flow, alpha=-1)


def bind_incidence(edges: Tensor, x: Tensor, out: Tensor) -> BoundKernel:
    """out = Bx, for contiguous `x` and `out`."""
    if compiled := _select_incidence_kernels(edges, x):
        return compiled.bind_incidence(edges, x, out)
    tails, heads = edges
    return lambda: torch.index_select(x, 0, tails, out=out).sub_(x.index_select(0, heads))


def bind_incidence_transpose(edges: Tensor, flow: Tensor, out: Tensor) -> BoundKernel:
    """out = Bᵀf, for contiguous `flow` and `out`."""
    if compiled := _select_incidence_kernels(edges, flow, scatters=True):
        return compiled.bind_incidence_transpose(edges, flow, out)
    tails, heads = edges
    return lambda: out.zero_().index_add_(0, tails, flow).index_add_(0, heads, flow, alpha=-1)


def multiply_differences(edges: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return the dot product of each edge's rows of Bx and By, for float64 `x` and `y`."""
    if are_kernel_inputs(x, y):
        backend = kernels.select_backend(x.device, edges.shape[1] * x.shape[1])
        return backend.multiply_differences(edges, x, y)
    return (apply_incidence(edges, x) * apply_incidence(edges, y)).sum(1)


def compute_relaxed_squares(pairs: Tensor, gains: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return |(x_u - a y_u) - (x_v - b y_v)|² for each pair (u, v) with `gains` (a, b)."""
    if compiled := _select_kernels(pairs.shape[1] * x.shape[1], gains, x, y):
        return compiled.compute_relaxed_squares(pairs, gains, x, y)
    (u, v), (a, b) = pairs, gains[:, :, None]
    differences = apply_incidence(pairs, x) - a * y.index_select(0, u) + b * y.index_select(0, v)
    return differences.square().sum(1)


def sum_signed_flows(
    edges: Tensor, magnitude: Tensor, sign_bits: Tensor, shape: tuple[int, int]
) -> Tensor:
    """Return Bᵀf, where f[e, j] is `magnitude[e]`, negated if bit j of `sign_bits[e]` is set."""
    if compiled := _select_kernels(edges.shape[1] * shape[1], magnitude, scatters=True):
        return compiled.sum_signed_flows(edges, magnitude, sign_bits, shape)
    negated = (sign_bits[:, None] >> torch.arange(shape[1], device=sign_bits.device)) & 1
    return apply_incidence_transpose(edges, magnitude[:, None] * (1 - 2 * negated), shape[0])


def _select_incidence_kernels(
    edges: Tensor, values: Tensor, *, scatters: bool = False
) -> ModuleType | None:
    if values.dtype != torch.float64:
        return None
    element_count = 2 * edges.shape[1] * values.shape[1:].numel()
    if select_target(values.device, element_count).is_cpu:
        element_count //= INCIDENCE_COST_DIVISOR
    return _select_kernels(element_count, values, scatters=scatters)


def _select_kernels(
    element_count: int, *tensors: Tensor, scatters: bool = False
) -> ModuleType | None:
    """Return the module of compiled kernels for this job, or None for the torch definitions."""
    target = select_target(tensors[0].device, element_count)
    if target is Target.CPU_COMPILED and are_kernel_inputs(*tensors):
        return import_module("torchflow.kernels._numba.incidence")
    # A Triton kernel that `scatters` adds in any order.
    needs_fixed_order = scatters and torch.are_deterministic_algorithms_enabled()
    if target is Target.TRITON and are_kernel_inputs(*tensors) and not needs_fixed_order:
        return import_module("torchflow.kernels._triton.incidence")
    return None


def _allocate_rows(row_count: int, like: Tensor) -> Tensor:
    shape = row_count, *like.shape[1:]
    backend = kernels.select_backend(like.device, math.prod(shape))
    return backend.allocate_buffer(shape, like.dtype, like.device)

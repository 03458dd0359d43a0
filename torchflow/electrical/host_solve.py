"""One solve without gradients in NumPy. On a small graph, tensor operations would dominate it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.graph import GraphInput
from torchflow.linalg.host_solver import select_host_method
from torchflow.torch_compat import are_kernel_inputs

FLOAT_DTYPES = {torch.float64: np.float64, torch.float32: np.float32}
FLOAT32_MAX = torch.finfo(torch.float32).max
INPUT_DTYPES = {*FLOAT_DTYPES, torch.int64}


def solve_on_host(
    graph_input: GraphInput, b: Any, shift: Any, rtol: Any
) -> tuple[Tensor | None, bool]:
    """Return the certified result of `solve` or None, and whether a `HostMethod` was tried.

    It takes only valid, plain CPU tensors. The general path raises the error for an invalid one.
    """
    edges, weight, size = graph_input.graph.edges, graph_input.weight, graph_input.graph.num_nodes
    rhs = torch.from_numpy(b) if _is_shareable(b) else b
    tensors = (weight, rhs) if shift is None else (weight, rhs, shift)
    is_valid = isinstance(rtol, float) and 0 < rtol < 1 and all(map(_is_plain, tensors))
    if not (is_valid and rhs.shape[:1] == (size,) and rhs.numel() and are_kernel_inputs(*tensors)):
        return None, False
    if not (method := select_host_method(edges.shape[1], size, rhs.numel() // size)):
        return None, False
    weights, block, *rest = [np.asarray(each.numpy(force=True), np.float64) for each in tensors]
    shifts = rest[0] if rest else np.zeros(size)
    if not (weights.ndim == 1 and rhs.ndim <= 2 and shifts.shape == (size,)):
        return None, False
    values = np.concatenate((weights, shifts))
    if not 0 <= values[values.argmin()] <= values[values.argmax()] < np.inf:
        return None, False
    setup = method.from_arrays(edges.numpy(), weights, shifts)
    if not (
        result := setup and setup.solve_block(block.reshape(size, -1), rtol)
    ):  # so too for a NaN in b
        return None, True
    x, dtype = result[0].reshape(rhs.shape), graph_input.get_result_dtype(b, shift)
    if dtype != torch.float64 and not (dtype in FLOAT_DTYPES and abs(x).max() < FLOAT32_MAX):
        return None, True
    return torch.from_numpy(x.astype(FLOAT_DTYPES[dtype], copy=False)), True


def _is_shareable(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype == np.float64 and value.flags.carray


def _is_plain(value: Any) -> bool:
    is_dense = type(value) is Tensor and value.layout == torch.strided
    return is_dense and value.is_cpu and value.dtype in INPUT_DTYPES

"""Converts array-likes to tensors, with no loss of precision."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow import kernels
from torchflow.dispatch import Target, check_device, select_target
from torchflow.errors import InputError
from torchflow.torch_compat import call_detached

Device = torch.device | str | None
CPU = torch.device("cpu")


def infer_device(*values: Any) -> torch.device:
    """Return the device of the first tensor among `values`, or the CPU."""
    return check_device(next((v.device for v in values if isinstance(v, Tensor)), CPU))


def as_tensor(value: Any, name: str, device: torch.device) -> Tensor:
    """Convert real numbers to a dense tensor on `device`: floating, boolean or int64.

    Python floats become float64. Memory is shared where possible. A tensor on another device raises
    `InputError`, unless it is a scalar, and so does a device without float64.
    """
    check_device(device)
    if not isinstance(value, Tensor):
        value = _from_array(value, name, device)
    elif value.device != device and value.ndim > 0:
        check_device(value.device)
        raise InputError(
            f"{name} is on {value.device}, but the graph is on {device}; move one with .to()"
        )
    if value.is_complex():
        raise InputError(f"{name} is complex; pass real numbers")
    if value.layout != torch.strided:
        value = value.to_dense()
    if value.is_floating_point() or value.dtype == torch.bool:
        return value.to(device)
    exact = value.to(device, torch.int64)
    if value.dtype == torch.uint64 and (exact < 0).any():
        raise InputError(f"{name} contains integers beyond int64; pass them as floats")
    return exact


def _from_array(value: Any, name: str, device: torch.device) -> Tensor:
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        parts = [as_tensor(part, name, device) for part in value]  # stacking keeps gradients
        if len({part.shape for part in parts}) > 1:
            raise InputError(f"the parts of {name} differ in shape; pass a rectangular array")
        return torch.stack(parts)
    if _has_masked_entries(value):
        raise InputError(f"{name} has masked entries; give them values with .filled(value)")
    try:
        array = np.asarray(value)
        if array.dtype == object or array.dtype == np.longdouble:  # fractions, huge integers
            array = np.vectorize(float, otypes=[np.float64])(array)
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"])).to(
            device
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers ({error})") from None


def _has_masked_entries(value: Any) -> bool:
    """Return whether `value` is or lists arrays with masked entries, which `np.asarray` would
    expose.
    """
    if isinstance(value, list | tuple) and value and isinstance(value[0], np.ndarray):
        return any(map(np.ma.is_masked, value))
    return isinstance(value, np.ndarray) and np.ma.is_masked(value)


def narrow_sums(sums: Tensor, terms: Tensor) -> Tensor:
    """Cast the float64 `sums` of `terms` to their dtype, or to a wider one if that loses data.

    Half precision becomes float32. Sums beyond the range of float32 stay float64.
    """
    narrowed = sums.to(torch.promote_types(terms.dtype, torch.float32))
    if not narrowed.isinf().any():
        return narrowed
    if not terms.isinf().any() and sums.isinf().any():
        raise InputError("the weights of parallel arcs add up beyond float64; scale them down")
    return narrowed if narrowed.isinf().equal(sums.isinf()) else sums


def as_nodes(value: Any, name: str, device: torch.device) -> Tensor:
    """Convert node indices to an int64 tensor. Floats with integer values are accepted."""
    nodes = as_tensor(value, name, device)
    is_integral = not nodes.is_floating_point() or bool((nodes.frac() == 0).all())
    if nodes.dtype == torch.bool or not is_integral:
        raise InputError(f"{name} must contain node indices, which are integers from 0")
    return nodes.long()


def as_weight(
    value: Any, name: str, device: torch.device, row_count: int, *, allow_columns: bool = False
) -> Tensor:
    """Convert to floating or int64 weights without NaN: (row_count,), or (row_count, k)."""
    weight = convert_weight(value, name, device, row_count, allow_columns=allow_columns)
    if weight.is_floating_point() and weight.numel() and call_detached(math.isnan, weight.max()):
        raise InputError(
            f"{name} is NaN at row {find_first_row(weight.isnan())}; use 0 for an absent edge"
        )
    return weight


def convert_weight(
    value: Any, name: str, device: torch.device, row_count: int, *, allow_columns: bool = False
) -> Tensor:
    """Convert as `as_weight` does, without the check for NaN, which reads the values."""
    weight = as_tensor(value, name, device)
    if weight.ndim == 0:
        weight = weight.repeat(row_count)
    if len(weight) != row_count or weight.ndim > 1 + allow_columns:
        shapes = f"({row_count},) or ({row_count}, k)" if allow_columns else f"({row_count},)"
        raise InputError(
            f"{name} has shape {tuple(weight.shape)}; it needs one row per edge, {shapes}"
        )
    return weight if weight.is_floating_point() else weight.long()


def allocate_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized tensor, on huge pages if it is large."""
    if math.prod(shape) >= 2**20 and select_target(device, math.prod(shape)) is Target.CPU_COMPILED:
        return kernels.select_backend(device, math.prod(shape)).allocate_buffer(
            shape, dtype, device
        )
    return torch.empty(shape, dtype=dtype, device=device)


def find_first_row(mask: Tensor) -> int:
    """Return the index of the first row of `mask` with a true element."""
    return int(mask.nonzero()[0, 0])


def broadcast_rows(vector: Tensor, like: Tensor) -> Tensor:
    """Reshape `vector` to broadcast along the rows of `like`."""
    return vector.reshape(-1, *[1] * (like.ndim - 1))

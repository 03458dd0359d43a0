"""Scaling by powers of two, which changes units without rounding."""

import math

import torch
from torch import Tensor

from torchflow.kernels import Csr, Segments

MAX_EXPONENT = 1022  # both 2**MAX_EXPONENT and its reciprocal are normal numbers
EXPONENT_BITS = 0x7FF << 52


def round_to_power_of_two(values: Tensor, out: Tensor | None = None) -> Tensor:
    """Return the least power of two above each float64 value, within 2**±MAX_EXPONENT."""
    out = torch.clamp(values, 2.0**-MAX_EXPONENT, 2.0 ** (MAX_EXPONENT - 1), out=out)
    out.view(torch.int64).bitwise_and_(EXPONENT_BITS)
    return out.mul_(2)


def compute_positive_range(*tensors: Tensor) -> tuple[float, float]:
    """Return the least and the greatest positive entry, or ones if there is none."""
    minimum, maximum = math.inf, 0.0
    tensors = tuple(each for each in tensors if each.numel())
    bounds = [bound.double() for values in tensors for bound in values.aminmax()]
    pairs = torch.stack(bounds).view(-1, 2).tolist() if bounds else []
    for values, (low, high) in zip(tensors, pairs, strict=True):
        if high > 0:
            low = low or float(values.masked_fill(values == 0, high).min())
            minimum, maximum = min(minimum, low), max(maximum, high)
    return (minimum, maximum) if maximum else (1.0, 1.0)


def compute_component_units(adjacency: Csr, shift: Tensor, components: Segments) -> Tensor:
    """Return a power of two for each component that is just above its weights and shifts."""
    maximum = shift.scatter_reduce(0, adjacency.rows, adjacency.values, "amax")
    return round_to_power_of_two(components.max(maximum))

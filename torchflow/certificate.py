"""The relative gap between an objective value and its bound."""

import torch
from torch import Tensor


def compute_relative_gap(value: Tensor, bound: Tensor) -> Tensor:
    """Return |value - bound| / max(|value|, |bound|): 0 if they are equal, 1 if one is infinite."""
    gap = (value - bound).abs() / torch.maximum(value.abs(), bound.abs())
    return torch.where(value == bound, 0.0, gap.nan_to_num(1.0, 1.0, 1.0))

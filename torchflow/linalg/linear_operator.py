"""Symmetric matrices that are known only by their products."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchflow.dispatch import check_device
from torchflow.errors import InputError
from torchflow.validation import check_tolerance

Operator = Callable[[Tensor], Tensor]
"""x ↦ A x on a contiguous (n, k) block, for a symmetric A that may differ from column to column.

It must not modify x, and may return the same buffer every time.
"""


def check_block(x: Tensor) -> Tensor:
    """Check that `x` is a finite (n,) or (n, k) tensor, and return it as a contiguous block."""
    if not isinstance(x, Tensor) or x.ndim not in (1, 2) or not x.is_floating_point():
        raise InputError("x must be a floating-point tensor of shape (n,) or (n, k)")
    check_device(x.device)
    if not x.isfinite().all():
        raise InputError("x contains NaN or infinity; pass finite values")
    return (x[:, None] if x.ndim == 1 else x).contiguous()


def compute_column_norms(block: Tensor) -> Tensor:
    """Return the Euclidean norm of each column, in float64."""
    return block.double().square().sum(0).sqrt()


def clamp_tolerance(tolerance: float, dtype: torch.dtype) -> float:
    """Check `tolerance`, and return it or the rounding error of `dtype`, whichever is larger."""
    return max(check_tolerance(tolerance, "rtol"), 8 * torch.finfo(dtype).eps)

"""p-norms and their exponents."""

import math

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.validation import check_real

TINY = torch.finfo(torch.float64).tiny


def check_exponent(p: float) -> float:
    """Return `p`, which must be in (1, 2], where the p-norm's square is strongly convex."""
    if (exponent := check_real(p, "p", 1, 2)) == 1:
        raise InputError(f"p must be in (1, 2], got {p!r}")
    return exponent


def compute_p_norm(x: Tensor, p: float) -> Tensor:
    """Return the p-norm of each column, without overflow for large `x` or `p`."""
    magnitude = x.abs()
    largest = magnitude.amax(0)
    if p == math.inf:
        return largest
    scale = largest.detach().clamp_min(torch.finfo(x.dtype).tiny)
    return scale * torch.linalg.vector_norm(magnitude / scale, p, dim=0)


def get_dual_exponent(p: float) -> float:
    """Return the q with 1/p + 1/q = 1."""
    return math.inf if p == 1 else 1 / (1 - 1 / p)

"""One accelerated, projected gradient step on unit vectors, in plain torch."""

import torch
from torch import Tensor

from torchflow.kernels import BoundKernel

MIN_NORM = 1e-30


def bind_sphere_step(
    vectors: Tensor, extrapolated: Tensor, gradient: Tensor, weight: Tensor
) -> BoundKernel:
    """Set `vectors` to the normalized rows of `extrapolated` - `gradient`, which is overwritten.

    `extrapolated` becomes the old vectors plus the scalar `weight` times their change.
    """

    def run_kernel() -> None:
        result = torch.sub(extrapolated, gradient, out=gradient)
        result /= result.norm(dim=1, keepdim=True).clamp_min_(MIN_NORM)
        torch.lerp(vectors, result, weight, out=extrapolated)
        vectors.copy_(result)

    return run_kernel

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The step of `cuts.sphere_step` as one kernel, in which a program holds whole rows."""

import triton
import triton.language as tl
from torch import Tensor

from torchflow.cuts import sphere_step
from torchflow.kernels import BoundKernel
from torchflow.kernels._triton import launch
from torchflow.kernels._triton.products import get_tile

TILE = 1024
MIN_NORM = tl.constexpr(sphere_step.MIN_NORM)


@triton.jit(do_not_specialize=["weight", "size"])
def step_on_sphere(
    vectors, extrapolated, gradient, weight, size, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    _row, _column, offsets, inside = get_tile(tl.program_id(0), size, k, ROWS, COLUMNS)
    old = tl.load(vectors + offsets, inside, 0)
    new = tl.load(extrapolated + offsets, inside, 0) - tl.load(gradient + offsets, inside, 0)
    new /= tl.maximum(tl.sqrt(tl.sum(new * new, 1)), MIN_NORM)[:, None]
    tl.store(extrapolated + offsets, old + tl.load(weight) * (new - old), inside)
    tl.store(vectors + offsets, new, inside)


def bind_sphere_step(
    vectors: Tensor, extrapolated: Tensor, gradient: Tensor, weight: Tensor
) -> BoundKernel:
    size, k = vectors.shape
    columns = triton.next_power_of_2(k)
    rows, blocks = max(1, TILE // columns), (vectors, extrapolated, gradient)
    grid = (triton.cdiv(size, rows),)
    return launch.bind_kernel(
        step_on_sphere, grid, *blocks, weight, size, k, ROWS=rows, COLUMNS=columns
    )

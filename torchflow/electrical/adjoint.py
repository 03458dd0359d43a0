"""Products with A = L + diag(shift) and with its inverse, differentiable to any order.

A is symmetric and linear in the weights and the shift, so each derivative is one more product of
the same kind. In `apply(x, weight, shift, edges, kernel)`, `kernel` computes the product for a
detached block, and holds any setup.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.kernels.incidence import (
    apply_incidence,
    apply_incidence_transpose,
    multiply_differences,
)
from torchflow.torch_compat import NO_VMAP, unpack_primals

BlockFunction = Callable[[Tensor], Tensor]


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        x: Tensor, weight: Tensor, shift: Tensor, edges: Tensor, kernel: BlockFunction
    ) -> Tensor:
        return kernel(x.detach()).detach()

    @classmethod
    def vmap(cls, _: Any, axes: tuple[int | None, ...], x: Tensor, *arguments: Any) -> Any:
        """Merge the mapped axis of `x` into its columns."""
        if axes[0] is None or any(axis is not None for axis in axes[1:]):
            raise InputError(NO_VMAP)
        x = x.movedim(axes[0], 1)
        return cls.apply(x.flatten(1), *arguments).view(x.shape), 1


class ProductFunction(_LinearFunction):
    """y = Ax."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, *matrix, ctx.kernel = inputs
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, *matrix)
        ctx.save_for_forward(x, *matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *matrix = ctx.saved_tensors
        x_gradient = ProductFunction.apply(gradient, *matrix, ctx.kernel)
        gradients = compute_matrix_gradients(matrix[2], gradient, x, ctx.needs_input_grad[1:3])
        return x_gradient, *gradients, None, None

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, weight_dot: Tensor, shift_dot: Tensor, *_: None) -> Tensor:
        with unpack_primals(ctx) as (x, *matrix):
            tangent_product = _apply_matrix_tangent(matrix[2], weight_dot, shift_dot, x)
            return ProductFunction.apply(x_dot, *matrix, ctx.kernel) + tangent_product


class SolveFunction(_LinearFunction):
    """x = A⁺b. Only x is saved for the backward pass."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, *matrix, ctx.kernel = inputs
        ctx.save_for_backward(output, *matrix)
        ctx.save_for_forward(output, *matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *matrix = ctx.saved_tensors
        adjoint = SolveFunction.apply(gradient, *matrix, ctx.kernel)
        gradients = compute_matrix_gradients(matrix[2], adjoint, x, ctx.needs_input_grad[1:3], -1)
        return adjoint, *gradients, None, None

    @staticmethod
    def jvp(ctx: Any, b_dot: Tensor, weight_dot: Tensor, shift_dot: Tensor, *_: None) -> Tensor:
        with unpack_primals(ctx) as (x, *matrix):
            tangent_product = _apply_matrix_tangent(matrix[2], weight_dot, shift_dot, x)
            return SolveFunction.apply(b_dot - tangent_product, *matrix, ctx.kernel)


def compute_matrix_gradients(
    edges: Tensor, y: Tensor, x: Tensor, needs_gradient: Sequence[bool], scale: float = 1
) -> list[Tensor | None]:
    """Return the gradients of scale · Σ yᵀAx in the weights and the shift, where needed."""
    needs_weight, needs_shift = needs_gradient
    return [
        scale * multiply_differences(edges, y, x) if needs_weight else None,
        scale * torch.linalg.vecdot(y, x) if needs_shift else None,
    ]


def _apply_matrix_tangent(
    edges: Tensor, weight_dot: Tensor, shift_dot: Tensor, x: Tensor
) -> Tensor:
    """Return the tangent of A times `x`."""
    flow = weight_dot[:, None] * apply_incidence(edges, x)
    return apply_incidence_transpose(edges, flow, len(x)) + shift_dot[:, None] * x

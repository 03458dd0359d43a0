"""First derivatives of eigenpairs that were computed from detached weights.

For N v = λ v, dλ = vᵀ dN v and dv = -(N - λ)⁺ dN v. Autograd differentiates the product N v in the
weights, and the two linear maps are applied to its derivative. The pseudo-inverse leaves out the
whole eigenspace of λ, so the derivatives are finite at a repeated eigenvalue.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.kernels.incidence import apply_incidence, apply_incidence_transpose
from torchflow.torch_compat import unpack_primals

NO_SECOND_DERIVATIVES = (
    "lowest_eigenpairs has first derivatives only; detach its result, or differentiate "
    "torch.linalg.eigh of the dense Laplacian"
)


def compute_sqrt_mass(edges: Tensor, weight: Tensor, num_nodes: int, are_arcs: bool) -> Tensor:
    """Return the (n, 1) roots of the degrees, which count a loop once and are 1 in place of 0."""
    shares = weight / 2 if are_arcs else weight.where(edges[0] != edges[1], weight / 2)
    mass = weight.new_zeros(num_nodes).index_add(0, edges.flatten(), shares.repeat(2))
    return mass.masked_fill(mass == 0, 1).sqrt()[:, None]


def compute_differentials(
    edges: Tensor,
    weight: Tensor,
    sqrt_mass: Tensor | None,
    vectors: Tensor,
    apply_resolvents: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """Return two (n, k) zero blocks, whose derivatives in `weight` and `sqrt_mass` are dλ and dv.

    dλ is the sum of the first over the nodes. `apply_resolvents` maps a block b to (N - λ_j)⁺ b_j.
    """
    x = vectors if sqrt_mass is None else vectors / sqrt_mass
    product = apply_incidence_transpose(edges, weight[:, None] * apply_incidence(edges, x), len(x))
    product = product if sqrt_mass is None else product / sqrt_mass
    return (
        _Differential.apply(product, lambda block: vectors * block),
        _Differential.apply(product, lambda block: -apply_resolvents(block)),
    )


class _Differential(torch.autograd.Function):
    """Zero, with the derivative of a symmetric linear `function` of `product`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(product: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.zeros_like(product)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        product, ctx.function = inputs
        ctx.save_for_backward(product)
        ctx.save_for_forward(product)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _FinalDerivative.apply(gradient, *ctx.saved_tensors, ctx.function), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        with unpack_primals(ctx) as (product,):
            return _FinalDerivative.apply(tangent, product, ctx.function)


class _FinalDerivative(torch.autograd.Function):
    """`function(block)`. It takes `product` so that a second derivative raises, and is not zero."""

    @staticmethod
    def forward(block: Tensor, product: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(block.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise InputError(NO_SECOND_DERIVATIVES)

    jvp = backward

    @classmethod
    def vmap(cls, _: Any, axes: tuple[int, ...], blocks: Tensor, *arguments: Any) -> Any:
        """Apply the function to each row of a Jacobian."""
        return torch.stack([cls.apply(block, *arguments) for block in blocks.unbind(axes[0])]), 0

"""Bound products of tall float64 blocks, and the small dense problems between them.

These torch definitions are the specification of `_triton/block_algebra.py`, whose kernels read
nothing back, so that they can be replayed. Every tensor has a leading axis of independent
problems, and may be a strided view. `mass` is None, or (count, rows, 1) weights of the rows.
"""

import torch
from torch import Tensor

from torchflow.kernels import BoundKernel


def bind_gram(left: Tensor, right: Tensor, out: Tensor, mass: Tensor | None = None) -> BoundKernel:
    """out = leftᵀ (mass * right). `out` is contiguous."""
    return lambda: torch.bmm(left.mT, right if mass is None else mass * right, out=out)


def bind_combination(
    block: Tensor,
    coefficients: Tensor,
    out: Tensor,
    minuend: Tensor | None = None,
    mass: Tensor | None = None,
) -> BoundKernel:
    """out = block @ coefficients, or with `minuend`, minuend - mass * (block @ coefficients)."""
    product = out if out.is_contiguous() else out.new_empty(out.shape)

    def run_kernel() -> None:
        torch.bmm(block, coefficients, out=product)
        if minuend is not None:
            torch.sub(minuend, product if mass is None else product.mul_(mass), out=out)
        elif product is not out:
            out.copy_(product)

    return run_kernel


def bind_inverse_factor(gram: Tensor, out: Tensor, min_pivot: float) -> BoundKernel:
    """out = the inverse Cholesky factor of `gram`, whose rows orthonormalize the Gram's block.

    A column whose pivot is at most `min_pivot` times its diagonal entry depends on the earlier
    ones. It is skipped, and its row of `out` is zero. Both tensors are contiguous.
    """
    size = gram.shape[1]
    identity = torch.eye(size, dtype=gram.dtype, device=gram.device).expand_as(gram)

    def run_kernel() -> None:
        diagonal = gram.diagonal(0, 1, 2)
        is_zero = diagonal == 0
        factor, failed = torch.linalg.cholesky_ex(gram + is_zero.diag_embed())
        if not failed.any() and (factor.diagonal(0, 1, 2).square() > min_pivot * diagonal).all():
            inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
            torch.mul(inverse, ~is_zero[:, :, None], out=out)
            return
        matrix = torch.cat((gram, identity), 2)
        for index in range(size):
            row, pivot = matrix[:, index, None], matrix[:, index, index, None, None]
            row *= pivot.rsqrt().where(pivot > min_pivot * diagonal[:, index, None, None], 0)
            matrix[:, index + 1 :] -= row[:, :, index + 1 : size].mT * row
        out.copy_(matrix[:, :, size:])

    return run_kernel


def bind_lowest_eigenvectors(matrix: Tensor, out: Tensor) -> BoundKernel:
    """Write the lowest eigenvectors of a semidefinite `matrix` as the rows of `out`, in any sign.

    The axes on which `matrix` is zero come last. Both tensors are contiguous.
    """

    def run_kernel() -> None:
        diagonal = matrix.diagonal(0, 1, 2)
        shift = (diagonal == 0) * 2 * diagonal.sum(1, keepdim=True)
        out.copy_(torch.linalg.eigh(matrix + shift.diag_embed()).eigenvectors.mT[:, : out.shape[1]])

    return run_kernel

"""The Lanczos process of a pencil, on every component at once and bound to its buffers."""

from functools import partial

import torch
from torch import Tensor

from torchflow.kernels import Backend, Laplacian, Segments, chain_kernels
from torchflow.linalg.compensated import EPSILON

BREAKDOWN_RTOL = 4 * EPSILON


class PencilLanczos:
    """A process for A x = λ B x on each component and column, without reorthogonalization.

    Its vectors are orthonormal under B, and B⁻¹A q_j = β_j q_(j-1) + α_j q_j + β_(j+1) q_(j+1).
    For step j = 0, 1, ..., write B⁻¹ `residual` to `solution` and call `advance`. A process whose
    space is exhausted continues with β = 0 and its last α, which adds no new Ritz value.

    Args:
        residual: the float64 (n, k) buffer of β_j B q_j, which holds the start.
        solution: a buffer of the same shape, which `advance` overwrites.

    Attributes:
        coefficients: (2, components, k) the α_j and β_j of the last step. β_0 is the start's norm.
        advance: reads nothing back and allocates nothing, so it can be captured.
    """

    def __init__(
        self,
        matrix: Laplacian,
        components: Segments,
        residual: Tensor,
        solution: Tensor,
        backend: Backend,
    ) -> None:
        adjacency, shape = matrix.adjacency, residual.shape
        components = Segments(components.label.int(), components.size)  # as compiled for solves
        negated = Laplacian(adjacency.with_values(-adjacency.values), -matrix.shift)
        image, scratch = (
            backend.allocate_buffer(shape, residual.dtype, residual.device) for _ in range(2)
        )
        # Each `affine` is a factor and an offset of 0, for `bind_rescale`.
        scalars = residual.new_zeros(6, 2, components.size, shape[1])
        self.coefficients, moments, beta_affine, inverse_affine, alpha_affine, state = scalars
        (alpha, beta), dot, coupling = self.coefficients, moments[0], state[0]
        compute_dot = chain_kernels(
            [
                partial(torch.mul, solution, residual, out=scratch),
                backend.bind_moments(scratch, components, moments),
            ]
        )
        image.zero_()  # B q_(j-1)
        self.advance = chain_kernels(
            [
                compute_dot,
                backend.bind_elementwise(
                    _compute_beta,
                    (dot, alpha, beta, coupling),
                    (beta, coupling, beta_affine[0], inverse_affine[0]),
                ),
                backend.bind_rescale(image, components, beta_affine, scratch),
                backend.bind_rescale(residual, components, inverse_affine, image),
                backend.bind_rescale(solution, components, inverse_affine, solution),
                backend.bind_residual(negated, solution, scratch, residual),
                compute_dot,
                backend.bind_elementwise(
                    _compute_alpha, (dot, alpha, beta), (alpha, alpha_affine[0])
                ),
                backend.bind_rescale(image, components, alpha_affine, residual, add=True),
            ]
        )


def _compute_beta(
    square: Tensor, alpha: Tensor, previous: Tensor, coupling: Tensor
) -> tuple[Tensor, ...]:
    """Return β, the `coupling` (β, or 0 for the start's norm), -β and 1 / β."""
    beta = square.clamp_min(0).sqrt()
    beta = torch.where(beta > BREAKDOWN_RTOL * (alpha.abs() + coupling), beta, 0.0)
    return beta, torch.where(previous > 0, beta, 0.0), -beta, torch.where(beta > 0, 1 / beta, 0.0)


def _compute_alpha(dot: Tensor, previous: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    alpha = torch.where(beta > 0, dot, previous)
    return alpha, -alpha

"""The Lanczos process, for matrix functions and eigenvalue bounds without a known spectrum."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError, InputError
from torchflow.linalg.lanczos_process import LanczosProcess
from torchflow.linalg.linear_operator import (
    Operator,
    check_block,
    clamp_tolerance,
    compute_column_norms,
)
from torchflow.validation import check_count, check_seed, check_tolerance, create_generator

MAX_STEPS = 1000


@dataclass(frozen=True)
class Projection:
    """A on each column's Krylov space after m steps, where it is the tridiagonal T = S Θ Sᵀ."""

    basis: list[Tensor]  # m blocks (n, k)
    values: Tensor  # (k, m) Θ, the Ritz values in ascending order
    vectors: Tensor  # (k, m, m) S
    beta: Tensor  # (k,) the norm of the part of A q_m outside the Krylov space

    def compute_coordinates(self, function_values: Tensor) -> Tensor:
        """Return f(T) e₁ as (..., k, m), given `function_values` = f(Θ) of that shape."""
        return torch.einsum("kij,...kj->...ki", self.vectors, function_values * self.vectors[:, 0])

    def expand_coordinates(self, coordinates: Tensor) -> Tensor:
        """Return the (..., n, k) block with these coordinates in the basis."""
        first, *rest = coordinates.to(self.basis[0].dtype)[..., None, :, :].unbind(-1)
        result = first * self.basis[0]
        for coordinate, vector in zip(rest, self.basis[1:], strict=True):
            result.addcmul_(coordinate, vector)
        return result


def iterate_projections(operator: Operator, block: Tensor, max_steps: int) -> Iterator[Projection]:
    """Yield projections, each a third larger than the previous one, up to `max_steps` steps."""
    max_steps = check_count(max_steps, "max_steps", 1)
    process, basis, entries = LanczosProcess(operator, block), list[Tensor](), []
    while len(basis) < max_steps:
        for _ in range(min(max(8, len(basis) // 3), max_steps - len(basis))):
            basis.append(process.run_round().clone())
            entries.append(process.entries.clone())
        values, vectors = torch.linalg.eigh(build_tridiagonal(torch.stack(entries)))
        yield Projection(basis.copy(), values, vectors, entries[-1][1])


def create_convergence_error(max_steps: int, best: object) -> ConvergenceError:
    """Return the error for a Lanczos process that reached `max_steps`."""
    return ConvergenceError(
        f"Lanczos did not reach rtol in {max_steps} steps; increase max_steps, or use a Chebyshev "
        "expansion, which keeps no basis",
        best,
    )


@entry_point
@torch.no_grad()
def lanczos_multiply(
    operator: Operator,
    x: Tensor,
    function: Callable[[Tensor], Tensor],
    *,
    rtol: float = 1e-8,
    max_steps: int = MAX_STEPS,
) -> Tensor:
    """Compute f(A) x for a symmetric A by the Lanczos process, with no known spectrum.

    It stores one block per step, and is not differentiable.

    Args:
        operator: maps a contiguous (n, k) block x to A x, without modifying x.
        x: (n,) or (n, k) floating-point tensor.
        function: f, applied elementwise to a float64 tensor.
        rtol: it stops when a third more steps change every column by less than rtol / 4 of its
            norm, which is an error estimate and not a bound (default 1e-8).
        max_steps: the limit on products with A (default 1000).

    Returns:
        A tensor with the shape of `x`.

    Raises:
        ConvergenceError: if `rtol` is not reached in `max_steps` steps.
    """
    block, rtol = check_block(x), clamp_tolerance(rtol, x.dtype)
    if not block.numel():
        return x.clone()
    norms = compute_column_norms(block)[:, None]
    previous = norms.new_zeros(len(norms), 0)
    for projection in iterate_projections(operator, block, max_steps):
        coordinates = projection.compute_coordinates(function(projection.values))
        coordinates = torch.where(norms > 0, coordinates, 0)
        if not coordinates.isfinite().all():
            raise InputError("the function is not finite on the operator's spectrum")
        padding = 0, coordinates.shape[1] - previous.shape[1]
        change = coordinates - torch.nn.functional.pad(previous, padding)
        # Strictly less: a function that underflows on the early Ritz values has not converged.
        is_converged = change.abs().amax(1) < rtol / 4 * coordinates.abs().amax(1)
        if (is_converged | (projection.beta == 0)).all():
            return projection.expand_coordinates(coordinates * norms).reshape(x.shape)
        previous = coordinates
    raise create_convergence_error(
        max_steps, projection.expand_coordinates(coordinates * norms).reshape(x.shape)
    )


@entry_point
@torch.no_grad()
def eigenvalue_bounds(
    operator: Operator, like: Tensor, *, rtol: float = 1e-2, failure: float = 1e-9, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Compute an interval that contains the spectrum of a symmetric A.

    The extreme Ritz values are widened by the margin of Kuczyński and Woźniakowski (1992) for a
    random start. If n products cost no more, the eigenvalues come from the dense matrix.

    Args:
        operator: maps a contiguous (n, k) block x to A x, without modifying x.
        like: (n,) or (n, k) tensor that gives the shape, device and dtype of the products.
        rtol: each bound is within rtol (λ_max - λ_min) of its eigenvalue (default 0.01).
        failure: the largest probability that the bounds are wrong (default 1e-9).
        seed: of the random start (default 0).

    Returns:
        The float64 tensors (lower, upper), each with one bound per column of `like`.
    """
    block, rtol = check_block(torch.zeros_like(like)), clamp_tolerance(rtol, like.dtype)
    failure, seed = check_tolerance(failure, "failure"), check_seed(seed)
    if not len(block):
        raise InputError("eigenvalue bounds need n >= 1, but like has no rows")
    (n, k), ritz_tolerance = block.shape, rtol / (1 + 2 * rtol)
    log_ratio = math.log(2 * k * 1.648 * math.sqrt(n) / failure)
    steps = math.ceil((log_ratio / math.sqrt(ritz_tolerance) + 1) / 2)
    if n <= steps:
        unit_vectors = torch.eye(n, dtype=block.dtype, device=block.device)[:, :, None]
        images = [operator(block + unit).to(torch.float64, copy=True) for unit in unit_vectors]
        matrix, rtol = _check_finite(torch.stack(images).permute(2, 0, 1)), 0.0
    else:
        block.normal_(generator=create_generator(seed, block.device))
        matrix = build_tridiagonal(LanczosProcess(operator, block).compute_entries(steps))
    values = torch.linalg.eigvalsh(matrix)
    low, high = values[:, 0], values[:, -1]
    rounding = 8 * math.sqrt(min(n, steps)) * torch.finfo(block.dtype).eps * values.abs().amax(1)
    margin = rtol * (high - low) + rounding
    return (low - margin).reshape(like.shape[1:]), (high + margin).reshape(like.shape[1:])


def build_tridiagonal(entries: Tensor) -> Tensor:
    """Return the (k, m, m) lower triangles of T, which is all that `eigh` reads, for m steps."""
    diagonal, off_diagonal = entries.permute(1, 2, 0)
    return _check_finite(diagonal.diag_embed() + off_diagonal[:, :-1].diag_embed(-1))


def _check_finite(matrix: Tensor) -> Tensor:
    if not matrix.isfinite().all():
        raise InputError("the operator returned NaN or infinity; check its entries")
    return matrix

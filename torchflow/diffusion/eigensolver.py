"""The lowest positive eigenpairs of a batch of components, and their resolvents.

Small components are decomposed densely. Each large one has its own LOBPCG iteration, with the
solver as its preconditioner.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchflow.diffusion.eigenpair_gradients import compute_sqrt_mass
from torchflow.diffusion.normalized_laplacian import Normalization
from torchflow.dispatch import Target, select_target
from torchflow.electrical.component_batches import ComponentBatch
from torchflow.errors import ConvergenceError
from torchflow.kernels import select_backend
from torchflow.linalg.dense_batches import MAX_SHARED_SIZE
from torchflow.linalg.lobpcg import LobpcgWorkspace
from torchflow.linalg.single_pass_solver import SinglePassSolver
from torchflow.linalg.small_eigenpairs import (
    DenseEigenpairs,
    DenseLaplacians,
    apply_spectral_resolvents,
    select_canonical_vectors,
)
from torchflow.progress import estimate_progress
from torchflow.validation import create_generator

MAX_DENSE_NODES = 400
DENSE_NODES_PER_COLUMN = 10  # a wider block makes the iteration slower than a dense decomposition
NUM_GUARD_VECTORS = 3  # which widen the spectral gap that convergence depends on
MAX_ITERATIONS = 2000
MAX_STALLED_ITERATIONS = 150  # in which the error must halve
WINDOW_SIZE, MIN_WINDOW_GAIN = 10, 8  # iterations, and the expected error reduction in them
MIN_INNER_STEPS, MAX_INNER_STEPS = 32, 2048
SOLVE_RTOL, INNER_RTOL = 0.05, 0.01
RESOLVENT_SOLVE_RTOL = 1e-4  # of the solves that precondition a resolvent
MAX_RESOLVENT_STEPS = 5000

type BlockFunction = Callable[[Tensor], Tensor]


class EigenOptions(NamedTuple):
    """The checked arguments of `lowest_eigenpairs`."""

    k: int
    normalization: Normalization
    skip_null_space: bool
    rtol: float
    seed: int
    tie_rtol: float  # eigenvalues that differ by less have no gradients between their vectors


class _Iterate(NamedTuple):
    """LOBPCG's `vectors`, and (count, columns) arrays on the host."""

    values: np.ndarray
    vectors: Tensor
    errors: np.ndarray
    is_required: np.ndarray  # the columns that had to converge


class Eigensolver:
    """Finds the `num_pairs` lowest positive eigenpairs. Blocks are (count, width, columns)."""

    def __init__(self, batch: ComponentBatch, options: EigenOptions, num_pairs: int) -> None:
        self.batch, self.padded, self.options = batch, batch.padded, options
        self.num_pairs = num_pairs
        self.num_columns = min(num_pairs + NUM_GUARD_VECTORS, self.padded.width - 1)

    @cached_property
    def sqrt_mass(self) -> Tensor:
        operator, shape = self.batch.operator, (self.padded.count, self.padded.width, 1)
        if self.options.normalization is None:
            return operator.weight.new_ones(shape)
        return compute_sqrt_mass(operator.edges, operator.weight, self.padded.size, False).view(
            shape
        )

    @cached_property
    def null_vector(self) -> Tensor:
        return _normalize_columns(self.sqrt_mass * self.padded.node_mask[:, :, None])

    def compute_pairs(self) -> tuple[DenseEigenpairs, BlockFunction]:
        """Return the pairs, and the map that applies the resolvent of each to its own column."""
        width, num_columns = self.padded.width, self.num_columns
        if width > max(MAX_DENSE_NODES, DENSE_NODES_PER_COLUMN * num_columns):
            iterate = self._run_lobpcg(None)
            # Only a whole eigenspace has a basis that does not depend on the rest of the batch.
            if width > MAX_SHARED_SIZE or not self._is_truncated(iterate):
                return self._select_pairs(iterate)
        dense = self._build_dense()
        pairs = dense.compute_eigenpairs(self.num_pairs, skip_null_space=True)
        if (pairs.errors <= self.options.rtol).all():
            return pairs, partial(self._apply_dense_resolvents, pairs.values)
        start = dense.compute_eigenpairs(num_columns, skip_null_space=True).vectors
        return self._select_pairs(self._run_lobpcg(start.nan_to_num()))

    def _build_dense(self) -> DenseLaplacians:
        padded, batch = self.padded, self.batch
        adjacency = padded.build_adjacency(batch.edges, batch.parent.weight[batch.edge_ids])
        label = torch.arange(padded.width, device=adjacency.device) * ~padded.node_mask
        target = select_target(adjacency.device, adjacency.numel(), detached=True)
        is_normalized = self.options.normalization is not None
        return DenseLaplacians(adjacency, label, padded.sizes, is_normalized, target)

    def _apply_dense_resolvents(self, values: Tensor, block: Tensor) -> Tensor:
        return self._build_dense().apply_resolvents(block, values, self.options.tie_rtol)

    def _apply_resolvents(self, iterate: _Iterate, block: Tensor) -> Tensor:
        """Return (N - λ_j)⁺ block_j: directly on the converged vectors, and elsewhere by CG."""
        if not block.isfinite().all():  # a loss scaler must see a gradient's overflow
            return torch.full_like(block, math.nan)
        values, tie_rtol = block.new_tensor(iterate.values), self.options.tie_rtol
        is_converged = block.new_tensor(iterate.is_required, dtype=torch.bool)[:, None]
        x, is_valid = iterate.vectors * is_converged, is_converged[..., : self.num_pairs]
        shifts = values[:, None, : self.num_pairs].where(is_valid, 0)
        basis = torch.cat((self.null_vector, x), 2)
        rtol = max(self.options.rtol / 100, 10 * tie_rtol)
        values = torch.nn.functional.pad(values, (1, 0))
        known = apply_spectral_resolvents(values, basis, block, shifts[:, 0], tie_rtol)

        def deflate_block(block: Tensor) -> Tensor:
            return block - basis @ (basis.mT @ block)

        def solve_deflated(block: Tensor, solve_rtol: float = rtol / 1000) -> Tensor:
            return deflate_block(self._apply_pseudoinverse(block, solve_rtol))

        def apply_shifted(block: Tensor) -> Tensor:
            return deflate_block(self._apply_laplacian(block) - shifts * block)

        def apply_scaled(block: Tensor) -> Tensor:
            return deflate_block(block) - shifts * solve_deflated(block)

        rhs = deflate_block(deflate_block(block * is_valid))
        if not self._is_truncated(iterate):
            precondition = partial(solve_deflated, solve_rtol=RESOLVENT_SOLVE_RTOL)
            return known + _run_cg(apply_shifted, precondition, rhs, block, rtol)
        # The last eigenspace may extend beyond `x`, where N - λ is singular. The normal equations
        # of (I - λN⁺) y = N⁺b are consistent even then.
        rhs = solve_deflated(rhs)
        return known + _run_cg(
            lambda y: apply_scaled(apply_scaled(y)), deflate_block, apply_scaled(rhs), rhs, rtol
        )

    def _run_lobpcg(self, start: Tensor | None) -> _Iterate:
        """Run LOBPCG from random vectors, and from any `start` vectors."""
        rtol, sqrt_mass = self.options.rtol, self.sqrt_mass
        workspace, residual, solve = self._create_workspace()
        if start is not None:
            torch.div(start, sqrt_mass, out=workspace.start)
        noise = residual.new_empty(residual.shape[1:])
        noise.normal_(generator=create_generator(self.options.seed, noise.device))
        torch.mul(noise, self.null_vector, out=residual)
        solve()
        workspace.update_search()
        is_valid = (
            np.arange(1, self.num_columns + 1) < np.array(self.padded.sizes.tolist())[:, None]
        )
        reference_error, stall_limit = math.inf, MAX_STALLED_ITERATIONS
        inner_steps, history = 0, deque[float](maxlen=WINDOW_SIZE + 1)
        for iteration in range(MAX_ITERATIONS):
            workspace.update_vectors()
            solve()
            workspace.update_search()  # x - λ L⁺Mx, whose norm is the error
            values, squares = np.array(workspace.statistics.tolist())
            errors = np.where(is_valid, np.where(values > 0, squares**0.5, math.inf), 0)
            # The guard columns that may be tied to the last requested one must converge too.
            lower_bounds = values * (1 - self.options.tie_rtol - errors.clip(max=1))
            is_required = is_valid & (lower_bounds <= values[:, self.num_pairs - 1, None])
            is_required[:, : self.num_pairs] = is_valid[:, : self.num_pairs]
            max_error = float(errors.max(initial=0, where=is_required))
            fraction = estimate_progress(min(reference_error, max_error), rtol)
            self.batch.report_progress(iteration + 1, fraction)
            if max_error < reference_error / 2:
                reference_error, stall_limit = max_error, iteration + MAX_STALLED_ITERATIONS
            if max_error <= rtol or iteration in (stall_limit, MAX_ITERATIONS - 1):
                break
            history.append(best_error := min(max_error, history[-1] if history else math.inf))
            if iteration >= WINDOW_SIZE and best_error > history[0] / MIN_WINDOW_GAIN:
                inner_steps = min(max(2 * inner_steps, MIN_INNER_STEPS), MAX_INNER_STEPS)
                slow = (is_required & (errors > rtol)).any(0).nonzero()[0].tolist()
                x, shift = workspace.x * sqrt_mass, workspace.statistics[0, :, None][..., slow]
                shifted = self._solve_shifted(
                    x, shift, residual[..., slow] / sqrt_mass, inner_steps
                )
                workspace.add_directions(shifted / sqrt_mass)
        values = np.where(is_valid, values, math.inf)
        return _Iterate(values, workspace.x * sqrt_mass, errors, is_required)

    def _create_workspace(self) -> tuple[LobpcgWorkspace, Tensor, Callable[[], object]]:
        """Return the workspace, its residual, and the solve for that."""
        operator, shape = self.batch.operator, (self.padded.count, self.padded.width, -1)
        element_count = 2 * operator.edges.shape[1] * self.num_columns
        backend = select_backend(operator.edges.device, element_count)
        solve: Callable[[], object]
        if backend.target is Target.TRITON:  # a single pass saves launches
            solver = SinglePassSolver(operator.system, self.num_columns, SOLVE_RTOL, backend)
            b, x, solve = solver.b, solver.x, solver.solve
        else:
            b, x = operator.weight.new_empty(2, self.padded.size, self.num_columns)

            def solve() -> None:
                x.copy_(operator.solve_block(b, SOLVE_RTOL).x)

        mass = None if self.options.normalization is None else self.sqrt_mass.square()
        blocks = self.null_vector / self.sqrt_mass, b.view(shape), x.view(shape)
        return LobpcgWorkspace(operator.matrix, mass, *blocks, backend), blocks[1], solve

    def _is_truncated(self, iterate: _Iterate) -> bool:
        """Return whether the last requested eigenspace may extend beyond the columns."""
        return self.padded.width > self.num_columns + 1 and bool(iterate.is_required[:, -1].any())

    def _select_pairs(self, iterate: _Iterate) -> tuple[DenseEigenpairs, BlockFunction]:
        x, num_pairs = iterate.vectors, self.num_pairs
        values, errors = x.new_tensor(np.stack((iterate.values, iterate.errors)))
        index = torch.arange(num_pairs, device=x.device).expand(len(x), -1)
        is_valid = values[:, :num_pairs].isfinite()
        vectors, spread = select_canonical_vectors(values, x, index, is_valid, None)
        mixed_errors = _compute_norms((x.mT @ vectors) * errors[:, :, None].nan_to_num())[:, 0]
        errors = mixed_errors.fmax(spread / values[:, :num_pairs]).fmax(errors[:, :num_pairs])
        pairs = DenseEigenpairs(values[:, :num_pairs], vectors, errors)
        return pairs, partial(self._apply_resolvents, iterate)

    def _solve_shifted(self, x: Tensor, shift: Tensor, residual: Tensor, num_steps: int) -> Tensor:
        """Return Jacobi-Davidson corrections: (N - σ)⁻¹ `residual`, orthogonal to `x`, by CG.

        N⁺ does not separate eigenvalues whose relative gaps are small. A shift σ just below them
        does. A column stops at a direction of negative curvature, which leads below σ.
        """
        r, deflation_basis = residual, torch.cat((self.null_vector, x), 2)
        degree = self.batch.operator.compute_degrees().view_as(self.sqrt_mass)
        inverse = torch.where(degree > 0, self.sqrt_mass.square() / degree, 0)
        solution, p, rz = torch.zeros_like(r), torch.zeros_like(r), torch.ones_like(shift)
        is_active = torch.ones_like(shift, dtype=torch.bool)
        for step in range(num_steps):
            r = r - deflation_basis @ (deflation_basis.mT @ r)
            z = inverse * r
            z -= deflation_basis @ (deflation_basis.mT @ z)
            previous, rz = rz, (r * z).sum(1, keepdim=True)
            if not step:
                target = INNER_RTOL**2 * rz
            is_active &= rz > target
            if step % MIN_INNER_STEPS == 0 and not is_active.any():
                break
            p = torch.addcmul(z, p, torch.where(is_active, rz / previous, 0))
            q = self._apply_laplacian(p).addcmul_(shift, p, value=-1)
            curvature = (p * q).sum(1, keepdim=True)
            alpha = torch.where(is_active & (curvature != 0), rz / curvature, 0)
            is_active &= curvature > 0
            solution.addcmul_(alpha, p)
            r.addcmul_(alpha, q, value=-1)
        return solution

    def _apply_laplacian(self, block: Tensor) -> Tensor:
        product = self.batch.operator.multiply((block / self.sqrt_mass).flatten(0, 1))
        return product.view_as(block).div_(self.sqrt_mass)

    def _apply_pseudoinverse(self, block: Tensor, rtol: float) -> Tensor:
        """Return an approximation of N⁺ block."""
        block = self.sqrt_mass * (block - self.null_vector * (self.null_vector.mT @ block))
        x = self.batch.operator.solve_block(block.flatten(0, 1), rtol).x
        x = x.view_as(block).mul_(self.sqrt_mass)
        return x.sub_(self.null_vector * (self.null_vector.mT @ x))


def _normalize_columns(block: Tensor) -> Tensor:
    norms = _compute_norms(block)
    return block / norms.masked_fill(norms == 0, 1)


def _compute_norms(block: Tensor) -> Tensor:
    return block.square().sum(1, keepdim=True).sqrt()


def _run_cg(
    multiply: BlockFunction, precondition: BlockFunction, b: Tensor, reference: Tensor, rtol: float
) -> Tensor:
    """Solve by flexible CG, until each column's residual is `rtol` times that of `reference`."""
    target, r = rtol * _compute_norms(reference), b
    x = p = q = torch.zeros_like(b)
    curvature = torch.ones_like(target)
    for _ in range(MAX_RESOLVENT_STEPS):
        is_active = _compute_norms(r) > target
        if not is_active.any():
            return x
        z = precondition(r * is_active)
        p = z - p * torch.where(curvature > 0, (z * q).sum(1, keepdim=True) / curvature, 0)
        q = multiply(p)
        curvature = (p * q).sum(1, keepdim=True)
        step = torch.where(is_active & (curvature > 0), (p * r).sum(1, keepdim=True) / curvature, 0)
        x, r = x + step * p, r - step * q
    raise ConvergenceError(
        f"the gradient of the eigenvectors did not reach a relative residual of {rtol:g}; "
        "choose a k after which the eigenvalues have a larger gap",
        x,
    )

"""Certified solves, by iterative refinement around multigrid CG.

Each pass computes the true residual in float64, and solves for a correction in whatever precision
the system's strategy has. Every norm is per component and column.

A small residual does not show the rounding errors that weak edges and small shifts amplify. A bound
on that amplification, then an estimate, decides whether further passes with compensated residuals
are needed (compare Demmel et al., "Error bounds from extra-precise iterative refinement", 2006).
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.errors import ConvergenceError
from torchflow.kernels import Backend
from torchflow.linalg.compensated import EPSILON, compute_residual, split_projection
from torchflow.linalg.null_space import create_noise
from torchflow.linalg.refinement_formulas import PROBE_MARGIN
from torchflow.linalg.system import DOUBLE, SINGLE, SMOOTHING, LaplacianSystem
from torchflow.linalg.workspace import Status, Workspace
from torchflow.progress import Callback, Progress, estimate_progress

ERROR_TOLERANCE_FACTOR = 10  # times `rtol`, since the error is estimated one step late
MAX_WARM_START_RATIO = 1e12  # across lighter edges, the residual may not show an error in x0
CORRECTION_RTOL = 1e-4  # of the solves for compensated residuals
WEIGHT_RATIO_HINT = (
    "The weights of a component may span too many orders of magnitude for float64; remove its "
    "lightest edges, or merge the ends of its heaviest edges"
)


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of a solve.

    Attributes:
        x: the solution, in the shape of b.
        residual: for each column, the largest |b - Ax| / |b| of any component, in float64.
        iterations: the most that any column took.
    """

    x: Tensor
    residual: Tensor
    iterations: int

    def __repr__(self) -> str:
        worst = float(self.residual.max()) if self.residual.numel() else 0.0
        shape = tuple(self.x.shape)
        return f"Solution(x={shape}, residual={worst:.1e}, iterations={self.iterations})"


def solve_with_refinement(
    system: LaplacianSystem,
    b: Tensor,
    rtol: float,
    callback: Callback | None = None,
    *,
    check_rounding: bool = True,
    x0: Tensor | None = None,
) -> Solution:
    """Return the float64 least-norm, least-squares solution for the finite (n, k) block `b`.

    On every component, each column's residual is at most `rtol` times b's norm there, or at the
    rounding floor of float64, and its estimated error is as small relative to x. Without
    `check_rounding` that estimate ignores rounding, which suits a caller that needs only the
    currents or an error in the energy norm. `x0` is an initial guess in the shape of `b`.
    """
    size, columns = b.shape
    backend = kernels.select_backend(
        b.device, system.matrix.adjacency.num_entries * (1 + columns // 8)
    )
    x = backend.allocate_buffer(b.shape, torch.float64, b.device)
    if not size or not columns:
        return Solution(x, x.new_zeros(columns), 0)

    def report_progress(first: int, iterations: int, residual: float) -> None:
        if callback:
            done = first + estimate_progress(residual, rtol) * min(width, columns - first)
            callback(Progress(iterations, done / columns))

    x0 = x0 if system.weight_ratio <= MAX_WARM_START_RATIO else None
    system.record_solves(columns, rtol)
    tolerance = max(ERROR_TOLERANCE_FACTOR * rtol, 100 * EPSILON)
    residual, iterations, converged = x.new_empty(columns), 0, True
    with _borrow_workspace(system, columns, backend) as workspace:
        workspace.set_tolerances(rtol, tolerance)
        width = workspace.b.shape[1]
        for first in range(0, columns, width):
            span, count = slice(first, first + width), min(width, columns - first)
            refinement = _Refinement(system, workspace, b[:, span], partial(report_progress, first))
            converged &= refinement.solve_block(None if x0 is None else x0[:, span], check_rounding)
            x[:, span] = workspace.x[:, :count]
            torch.amax(workspace.relative_residual[:, :count], 0, out=residual[span])
            iterations = max(iterations, refinement.iterations)
    solution = Solution(x, residual, iterations)
    if not converged:
        raise ConvergenceError(
            f"the solve did not reach a relative error of {tolerance:g}: {solution}. "
            f"{WEIGHT_RATIO_HINT}",
            solution,
        )
    return solution


@contextmanager
def _borrow_workspace(
    system: LaplacianSystem, columns: int, backend: Backend
) -> Iterator[Workspace]:
    """Yield the system's last workspace if it fits, or a new one, and keep it if memory allows.

    It is out of the cache meanwhile, so a concurrent call makes its own.
    """
    matrix = system.matrix.adjacency
    key = columns, backend, backend.get_context(matrix.indptr.device), id(system.exact_inverse)
    workspace = system.workspaces.pop(key, None)
    is_kept = workspace is not None
    if workspace is None:
        system.workspaces.clear()
        workspace = Workspace(system, backend.get_block_width(matrix, columns), backend)
        is_kept = backend.can_keep_buffers(matrix, workspace.b.shape[1])
    yield workspace
    if is_kept:
        system.workspaces = {key: workspace}


class _Refinement:
    """The solve of one block `b` of at most the workspace's width."""

    def __init__(
        self,
        system: LaplacianSystem,
        workspace: Workspace,
        b: Tensor,
        report: Callable[[int, float], None],
    ) -> None:
        self.system, self.workspace, self.b, self.report = system, workspace, b, report
        self.iterations = 0

    def solve_block(self, x0: Tensor | None, check_rounding: bool) -> bool:
        """Leave the solution in the workspace, and return whether every column converged."""
        system, workspace = self.system, self.workspace
        _copy_padded(self.b, workspace.b)
        workspace.load_rhs()
        if x0 is not None:
            _copy_padded(x0, workspace.x)
            workspace.load_guess(system.unit)
        status = self._refine_uncompensated(is_cold_start=x0 is None)
        converged = status.pending_residual == 0
        if not converged or (check_rounding and status.is_sensitive and self._is_sensitive()):
            converged = self._refine_compensated(is_cold_start=x0 is None)
        workspace.unscale_solution()
        return converged and not (check_rounding and system.underflows)

    def _refine_uncompensated(self, *, is_cold_start: bool) -> Status:
        """Run passes until no column is pending, or until the last strategy has failed."""
        system, workspace = self.system, self.workspace
        strategy, pass_count, status = system.strategy, 0, Status(1.0, 0.0, 0.0)

        def report_progress(iterations: int, goal_ratio: float) -> None:
            residual = status.pending_residual * min(1.0, goal_ratio * reduction)
            self.report(self.iterations + iterations, residual)

        while status.pending_residual:
            if pass_count == strategy.max_passes:
                system.disable_strategy(strategy)
                if system.strategy == strategy:
                    break
                strategy, pass_count = system.strategy, 0
            reduction = max(strategy.reduction, workspace.rtol / status.pending_residual)
            iterations, reached_goal, status = workspace.run_pass(
                system, strategy, (pass_count, is_cold_start), reduction, report_progress
            )
            self.iterations += iterations
            if reached_goal is not None:  # a float32 strategy fails at its first missed goal
                can_continue = reached_goal or strategy == DOUBLE
                pass_count = pass_count + 1 if can_continue else strategy.max_passes
        return status

    def _is_sensitive(self) -> bool:
        """Return whether rounding matters by an estimate of |A⁺|, where its bound says it may."""
        system, workspace = self.system, self.workspace
        if system.amplification is None:
            response = self._probe_inverse(workspace.x.new_ones(1))[:, 0].abs_()
            system.amplification = system.components.max(response)[:, None]
            workspace.update_residual()
        workspace.amplification.copy_(system.amplification)
        return bool(workspace.assess_convergence().is_sensitive)

    def _probe_inverse(self, deviation: Tensor) -> Tensor:
        """Return one CG step for normal noise with the standard `deviation` at each node.

        It overwrites the workspace's `residual`, `pending` and `goal`.
        """
        workspace, x = self.workspace, self.workspace.x
        torch.mul(create_noise(len(x), x.device).expand_as(x), deviation, out=workspace.residual)
        self._balance_residual(workspace.residual)
        workspace.pending.fill_(1)
        workspace.goal.fill_(math.inf)  # so that CG stops after one iteration
        return workspace.compute_correction(self.system)[0]

    def _refine_compensated(self, *, is_cold_start: bool) -> bool:
        """Refine x until a correction from a compensated residual is within the tolerance.

        Return whether every column converged.
        """
        system, workspace, x = self.system, self.workspace, self.workspace.x
        null_space = system.null_space
        pending = workspace.initial_norm > 0
        if system.exact_inverse and is_cold_start and self.iterations == 1:
            # With a factor that never subtracts, errors come only from cancellation within b.
            is_grounded = null_space.averaging == 0
            pending &= ~(is_grounded & self._tolerates_rounding(100 * EPSILON * workspace.b.abs()))
        for strategy in (SMOOTHING, SINGLE):
            system.disable_strategy(strategy)
        rhs = _copy_padded(self.b, torch.empty_like(x))
        workspace.scale_block(rhs, 1 / workspace.unit)
        rhs_terms, rhs_rounding = split_projection(rhs, null_space.components, null_space.averaging)
        for _ in range(system.strategy.max_passes):
            if not pending.any():
                break
            residual, rounding = compute_residual(system.matrix, x, rhs_terms)
            residual_norm = self._compute_norm(self._balance_residual(residual))
            allowed_error = workspace.tolerance * self._compute_norm(x)
            workspace.pending.copy_(pending)
            workspace.goal.copy_(CORRECTION_RTOL * residual_norm)
            correction, error, iterations = workspace.compute_correction(system)
            self.iterations += iterations
            null_space.subtract_means(x.add_(correction), workspace.backend)
            floor = 4 * workspace.compute_residual_floor()
            is_done = residual_norm <= floor.maximum(workspace.rtol * workspace.initial_norm)
            is_done &= error.maximum(self._compute_norm(correction)) <= allowed_error
            if (pending & is_done).any():
                pending &= ~(is_done & self._tolerates_rounding(rounding + rhs_rounding))
        workspace.update_residual()
        workspace.assess_convergence()
        return not pending.any()

    def _balance_residual(self, residual: Tensor) -> Tensor:
        """Put `residual` in the workspace, less the sum that no correction can remove."""
        out, backend = self.workspace.residual, self.workspace.backend
        self.system.null_space.bind_balancing(residual, None, out, backend)()
        return out

    def _tolerates_rounding(self, rounding: Tensor) -> Tensor:
        """Return where errors of the size `rounding` in the residual keep x within tolerance."""
        norm, error = map(self._compute_norm, (self.workspace.x, self._probe_inverse(rounding)))
        return (PROBE_MARGIN * error <= self.workspace.tolerance * norm) & norm.isfinite()

    def _compute_norm(self, block: Tensor) -> Tensor:
        return self.workspace.backend.compute_moments(block, self.system.components)[1].sqrt()


def _copy_padded(block: Tensor, out: Tensor) -> Tensor:
    if block.shape[1] < out.shape[1]:
        out[:, block.shape[1] :] = 0
    out[:, : block.shape[1]] = block
    return out

"""Many solves of modest accuracy between fixed buffers, with few launches for each."""

import math
from functools import partial

import torch
from torch import Tensor

from torchflow.kernels import Backend, BoundKernel, chain_kernels
from torchflow.linalg.cg import TYPICAL_RATE
from torchflow.linalg.refinement import ERROR_TOLERANCE_FACTOR, solve_with_refinement
from torchflow.linalg.system import LaplacianSystem

MAX_REDUCED_CYCLE_ITERATIONS = 16  # more than this call for the full multigrid cycle
ASSUMED_RATE = 0.4  # of convergence, when iterations are added or removed


class SinglePassSolver:
    """x = A⁺b for float64 blocks of `width` columns. Fill `b`, call `solve`, and read `x`.

    A solve is one pass of CG, for as many iterations as the last one needed. It is then held to
    the criteria of `solve_with_refinement`, which takes over for good if one pass cannot meet them.
    """

    def __init__(self, system: LaplacianSystem, width: int, rtol: float, backend: Backend) -> None:
        self._system, self._rtol, self._strategy = system, rtol, system.strategy
        shape, device = (system.matrix.size, width), system.unit.device
        self.b, self.x = (backend.allocate_buffer(shape, torch.float64, device) for _ in range(2))
        self._needs_refinement = rtol < self._strategy.reduction
        if self._needs_refinement:
            return
        is_exact = system.exact_inverse is not None
        self._cg = None if is_exact else system.create_cg(self._strategy, width, backend)
        is_direct = is_exact or system.get_levels(self._strategy)[0].inverse
        self._iteration_count = 2 if is_direct else math.ceil(math.log(rtol, TYPICAL_RATE))
        self._goal_ratio = self.b.new_empty(())
        self._start, self._finish, self._verify = (
            backend.capture_graph(phase, device) for phase in self._bind_phases(backend)
        )

    def solve(self, *, verify: bool = True) -> None:
        """Solve for `b`, which should sum to about 0 on each component without shift.

        Without `verify`, it reads nothing back and does not check the accuracy.
        """
        if self._needs_refinement or not self._run_pass(verify):
            self._needs_refinement = True
            self.x.copy_(
                solve_with_refinement(self._system, self.b, self._rtol, check_rounding=False).x
            )

    def solve_block(self, b: Tensor) -> Tensor:
        """Return the verified solution for a block `b` of any width."""
        x, width = torch.empty_like(b), self.b.shape[1]
        for columns, out in zip(b.split(width, 1), x.split(width, 1), strict=True):
            self.b[:, : columns.shape[1]] = columns
            if columns.shape[1] < width:
                self.b[:, columns.shape[1] :] = 0
            self.solve()
            out.copy_(self.x[:, : columns.shape[1]])
        return x

    def _run_pass(self, verify: bool) -> bool:
        cg = self._cg
        while True:
            self._start()
            if cg:
                for _ in range(self._iteration_count):
                    cg.iterate()
            if not verify:
                self._finish()
                return True
            self._verify()
            count, goal_ratio = self._iteration_count, float(self._goal_ratio)
            if goal_ratio <= 1:
                self._iteration_count -= goal_ratio < ASSUMED_RATE**2 and count > 2
                return True
            if not (cg and goal_ratio < math.inf and count < self._strategy.max_iterations):
                return False
            missing_count = math.ceil(math.log(1 / goal_ratio, ASSUMED_RATE))
            self._iteration_count += max(missing_count, count // 4)
            if self._iteration_count > MAX_REDUCED_CYCLE_ITERATIONS:
                cg.bind_iteration(is_reduced=False)

    def _bind_phases(self, backend: Backend) -> tuple[BoundKernel, ...]:
        """Return the kernels before the iterations, after them, and after them with the check."""
        system, cg, b, x = self._system, self._cg, self.b, self.x
        null_space, core = system.null_space, system.core_null_space
        buffers = system.elimination.bind_buffers(b.shape[1], backend)
        scalars = b.new_zeros(6, 2, system.components.size, b.shape[1])
        b_moments, x_moments, r_moments, error_moments, scales, (ratios, _) = scalars
        # Each component's b gets norm 1, so that none dominates a column's step lengths.
        start = [
            backend.bind_moments(b, null_space.components, b_moments),
            backend.bind_elementwise(_compute_scales, (b_moments[1], system.unit), scales.unbind()),
        ]
        bind_balancing = partial(null_space.bind_balancing, b, scales[0], backend=backend)
        if cg and system.elimination.kept is None:
            start += [bind_balancing(out=cg.rhs, sums=b_moments[0]), cg.start]
            finish, solution = [], cg.x
        else:
            start += [bind_balancing(out=buffers.b, sums=b_moments[0]), buffers.substitute_forward]
            finish, solution = [buffers.substitute_backward], buffers.x
            if cg:
                start += [core.bind_balancing(buffers.core_b, None, cg.rhs, backend), cg.start]
                finish.insert(0, partial(buffers.core_x.copy_, cg.x))
            elif system.exact_inverse:
                start.append(
                    system.exact_inverse.bind_solve(buffers.core_b, buffers.core_x, backend)
                )

        # The check runs in the units of the scaled system, before x is scaled back.
        residual = backend.allocate_buffer(b.shape, b.dtype, b.device)
        scaled_b = backend.allocate_buffer(b.shape, b.dtype, b.device)
        inputs = r_moments[1], error_moments[1], x_moments[1], b.new_full((1,), self._rtol)
        check = [
            null_space.bind_projection(solution, None, x, backend),
            bind_balancing(out=scaled_b, sums=b_moments[0]),
            backend.bind_residual(system.matrix, x, scaled_b, residual),
            backend.bind_moments(residual, null_space.components, r_moments),
            backend.bind_moments(x, null_space.components, x_moments),
            *([backend.bind_moments(cg.error, core.components, error_moments)] if cg else []),
            backend.bind_elementwise(_compute_goal_ratios, inputs, [ratios]),
            partial(torch.amax, ratios, (0, 1), out=self._goal_ratio),
        ]
        finish.append(null_space.bind_projection(solution, scales[1], x, backend))
        return tuple(map(chain_kernels, (start, finish, [*finish[:-1], *check, finish[-1]])))


def _compute_scales(square: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factors that give b a norm of 1, and that restore the units of x."""
    norm = square.sqrt()
    return torch.where(norm > 0, 1 / norm, 0.0), norm / unit


def _compute_goal_ratios(
    residual_square: Tensor, error_square: Tensor, solution_square: Tensor, rtol: Tensor
) -> tuple[Tensor]:
    error = torch.where(error_square > 0, (error_square / solution_square).sqrt(), 0.0)
    return (residual_square.sqrt().maximum(error / ERROR_TOLERANCE_FACTOR) / rtol,)

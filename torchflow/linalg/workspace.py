"""The buffers of iterative refinement, and its phases bound to them.

A phase is a fixed list of launches that reads nothing back, so CUDA replays it. Every norm is per
component and column, in a (components, width) tensor, and a mask holds 0 or 1.
"""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchflow.kernels import Backend, BoundKernel, chain_kernels
from torchflow.linalg import refinement_formulas as formulas
from torchflow.linalg.cg import BlockCG
from torchflow.linalg.scaling import round_to_power_of_two
from torchflow.linalg.system import LaplacianSystem, Strategy

EAGER_CALLS = 2  # a single solve runs a phase no more often, so it captures none
MAX_INITIAL_RESIDUAL = 100  # relative to |b|; a worse initial guess would cost further passes


class Status(NamedTuple):
    """The maxima over all components and columns after a pass."""

    pending_residual: float  # the relative residual of those not converged, or 0 if all are
    needs_floor: float  # 1 if a residual may be at the floor that rounding x sets
    is_sensitive: float  # 1 if rounding in the residuals may have changed x by the tolerance


class _Pass(NamedTuple):
    """`start`, `cg` and `extract` leave `correction`; `finish` is `extract` and the update of x."""

    strategy: Strategy
    cg: BlockCG | None  # None where `extract` solves exactly
    start: BoundKernel
    extract: BoundKernel
    finish: BoundKernel
    correction: Tensor
    scale: Tensor  # by which `correction` is still to be multiplied


class Workspace:
    """Solves `width` columns at a time. It does not refer to its system, which caches it.

    Fill `b`, call `load_rhs`, repeat `run_pass`, call `unscale_solution`, and read `x`.

    Attributes:
        unit: the power of two by which `load_rhs` divided b.
        initial_norm: |b| after that scaling and the projection.
        pending: the mask of the components and columns that have not converged.
        goal: the residual norm at which CG may stop.
        amplification: a copy of the system's estimate, or inf until a solve needs it.
        update_residual: computes `residual` = b - Ax, and the norms of it and of x.
    """

    def __init__(self, system: LaplacianSystem, width: int, backend: Backend) -> None:
        self.backend, self.null_space, self._matrix = backend, system.null_space, system.matrix
        shape, device = (system.matrix.size, width), system.matrix.shift.device
        self.b, self.x = (backend.allocate_buffer(shape, torch.float64, device) for _ in range(2))
        self._elimination = system.elimination.bind_buffers(width, backend)
        self.residual = self._elimination.b

        # Moments are pairs of sums and sums of squares. `_flags` has the rows of `Status`.
        scalars = self.b.new_zeros(19, system.components.size, width)
        self._flags, self._affine, moments = scalars[:3], scalars[3:5], scalars[5:13].split(2)
        self._residual_moments, self._solution_moments = moments[:2]
        self._floor_moments, self._error_moments = moments[2:]
        self.unit, self.initial_norm, self.relative_residual = scalars[13:16]
        self.pending, self.goal, self._start_norm = scalars[16:]
        self._status = self.b.new_empty(6)  # `Status`, then the maxima of `BlockCG.progress`
        self._tolerances = self.b.new_empty(2, 1)  # `rtol` and `tolerance`
        self.amplification = torch.full_like(self.null_space.sizes, math.inf)
        self.rtol = self.tolerance = math.nan

        self._pass: _Pass | None = None
        self._iteration_counts: dict[Hashable, int] = {}  # of each pass of recent solves
        self._replay = partial(backend.capture_graph, device=device, eager_calls=EAGER_CALLS)
        self._measure_residual = self._bind_moments(self.residual, self._residual_moments)
        self._measure_solution = self._bind_moments(self.x, self._solution_moments)
        compute_residual = backend.bind_residual(system.matrix, self.x, self.b, self.residual)
        self.update_residual = chain_kernels(
            [compute_residual, self._measure_residual, self._measure_solution]
        )
        self._assess_pass = self._bind_assessment(system.amplification_bound)
        self.load_rhs = self._replay(self._bind_load())
        self.unscale_solution = self._replay(self._bind_unscaling(system.unit))

    def set_tolerances(self, rtol: float, tolerance: float) -> None:
        """Set the relative residual `rtol` and the relative error `tolerance` to reach."""
        if (rtol, tolerance) != (self.rtol, self.tolerance):
            self.rtol, self.tolerance, self._iteration_counts = rtol, tolerance, {}
            self._tolerances[0], self._tolerances[1] = rtol, tolerance

    def load_guess(self, system_unit: Tensor) -> None:
        """After `load_rhs`, scale the guess in `x`, and zero it where its residual is large."""
        self.scale_block(self.x, system_unit / self.unit)
        self.null_space.subtract_means(self.x, self.backend)
        self.update_residual()
        is_useful = self._residual_moments[1].sqrt() <= MAX_INITIAL_RESIDUAL * self.initial_norm
        self.x.masked_fill_(~is_useful.index_select(0, self.null_space.components.label), 0)
        self.update_residual()

    def run_pass(
        self,
        system: LaplacianSystem,
        strategy: Strategy,
        key: Hashable,
        reduction: float,
        report: Callable[[int, float], None],
    ) -> tuple[int, bool | None, Status]:
        """Reduce the residual of x on the pending components by about the factor `reduction`.

        Returns the number of iterations, whether CG reached its goal, and the new status. On CUDA
        a pass runs unchecked for as many iterations as earlier passes with this `key` took. If
        those were too few, the second result is None.
        """
        bound = self.get_pass(system, strategy)
        bound.start()
        cg, iterations, replay_count = bound.cg, 1, self._iteration_counts.get(key, 0)
        reached_goal: bool | None = True
        if cg and replay_count:
            for _ in range(replay_count):
                cg.iterate()
        elif cg:
            iterations, reached_goal = cg.run_iterations(strategy.max_iterations, reduction, report)
        bound.finish()
        *fields, goal_ratio, _, test_count = self._status.tolist()
        status = Status(*fields)
        if replay_count:
            iterations, reached_goal = int(test_count), None if goal_ratio > 1 else True
            report(iterations, goal_ratio)
        if cg and cg.has_fused_test:  # a spare iteration is cheaper than a further pass
            next_count = max(iterations + 1, replay_count - 1)
            self._iteration_counts[key] = next_count if reached_goal else 0
        if status.needs_floor:
            self.compute_residual_floor()
            status = self.assess_convergence()
        return iterations, reached_goal, status

    def compute_correction(self, system: LaplacianSystem) -> tuple[Tensor, Tensor, int]:
        """Solve for `residual` on the `pending` components, towards `goal`, with x unchanged.

        Returns the correction, the norms of its estimated error, and the number of iterations.
        """
        strategy, cg, start, extract, _, correction, scale = self.get_pass(system, system.strategy)
        self._measure_residual()
        self._measure_solution()
        start()
        iterations = 1 if cg is None else cg.run_iterations(strategy.max_iterations, 1)[0]
        extract()
        out = self.backend.allocate_buffer(self.x.shape, torch.float64, self.x.device)
        self.null_space.bind_projection(correction, scale, out, self.backend)()
        return out, self._error_moments[1].sqrt() * self._start_norm, iterations

    def assess_convergence(self) -> Status:
        """Test the same norms again, after a change of `amplification` or of the floor."""
        self._assess_pass()
        return Status(*self._status.tolist()[:3])

    def compute_residual_floor(self) -> Tensor:
        """Return the norm of the residual that rounding x alone may leave."""
        diagonal = self.backend.compute_diagonal(self._matrix)
        self._bind_moments(diagonal[:, None] * self.x, self._floor_moments)()
        return formulas.EPSILON * self._floor_moments[1].sqrt()

    def scale_block(self, block: Tensor, factor: Tensor) -> None:
        """Multiply `block` in place by a `factor` for each component and column."""
        self._affine[0], self._affine[1] = factor, 0
        self._bind_rescale(block)()

    def _bind_moments(self, block: Tensor, out: Tensor) -> BoundKernel:
        return self.backend.bind_moments(block, self.null_space.components, out)

    def _bind_rescale(self, block: Tensor) -> BoundKernel:
        return self.backend.bind_rescale(block, self.null_space.components, self._affine, block)

    def _bind_load(self) -> BoundKernel:
        """Scale b to a 1-norm of about 1, project it, and start from x = 0."""
        bind, b, affine = self.backend.bind_elementwise, self.b, self._affine
        project = self.null_space.bind_projection(b, None, b, self.backend)
        state = self.initial_norm, self.pending, self.goal, self._solution_moments[1]
        return chain_kernels(
            [
                partial(torch.abs, b, out=self.x),
                self._bind_moments(self.x, affine),
                partial(round_to_power_of_two, affine[0], out=self.unit),
                bind(formulas.invert_unit, [self.unit], affine.unbind()),
                self._bind_rescale(b),
                project,
                project,  # a large mean leaves a rounding error
                partial(self.residual.copy_, b),
                self.x.zero_,
                self._measure_residual,
                bind(formulas.start_solve, [self._residual_moments[1], self._tolerances[0]], state),
            ]
        )

    def _bind_unscaling(self, system_unit: Tensor) -> BoundKernel:
        """Multiply x by `unit` / `system_unit` in two steps. `_flags` serves as scratch space."""
        first, second = self._affine, self._flags[:2]
        outputs, components = (*first, *second), self.null_space.components
        return chain_kernels(
            [
                self.backend.bind_elementwise(
                    formulas.split_ratio, [self.unit, system_unit], outputs
                ),
                self.backend.bind_rescale(self.x, components, first, self.x),
                self.backend.bind_rescale(self.x, components, second, self.x),
            ]
        )

    def _bind_assessment(self, amplification_bound: Tensor) -> BoundKernel:
        moments = self._residual_moments, self._solution_moments
        squares = [each[1] for each in (*moments, self._error_moments, self._floor_moments)]
        norms = self._start_norm, self.initial_norm, self.goal, self.pending
        bounds = amplification_bound, self.amplification, self.null_space.sizes
        outputs = *self._flags, self.relative_residual, self.goal, self.pending
        inputs = *squares, *norms, *self._tolerances, *bounds
        assess = self.backend.bind_elementwise(formulas.assess_pass, inputs, outputs)
        return chain_kernels(
            [assess, partial(torch.amax, self._flags.flatten(1), 1, out=self._status[:3])]
        )

    def get_pass(self, system: LaplacianSystem, strategy: Strategy) -> _Pass:
        if self._pass is None or self._pass.strategy != strategy:
            self._pass, self._iteration_counts = None, {}  # frees the last one's buffers first
            self._pass = self._bind_pass(system, strategy)
        return self._pass

    def _bind_pass(self, system: LaplacianSystem, strategy: Strategy) -> _Pass:
        backend, elimination, core = self.backend, self._elimination, system.core_null_space
        inverse_norm, active = self.b.new_empty(self._affine.shape)
        outputs = self._start_norm, inverse_norm, active, self._floor_moments[1]
        inputs = self._residual_moments[1], self.pending
        start = [
            backend.bind_elementwise(formulas.start_pass, inputs, outputs),
            elimination.substitute_forward,
        ]
        cg, correction, scale = None, elimination.x, active
        if system.exact_inverse is not None:
            extract = [
                system.exact_inverse.bind_solve(elimination.core_b, elimination.core_x, backend),
                elimination.substitute_backward,
            ]
        else:
            cg = system.create_cg(strategy, self.b.shape[1], backend)
            sums = self._residual_moments[0] if system.elimination.kept is None else None
            # Each component's residual gets norm 1, so that none dominates a column's norm.
            # Until `extract`, `_error_moments` holds the moments of `cg.rhs` for the goals.
            start += [
                core.bind_balancing(elimination.core_b, inverse_norm, cg.rhs, backend, sums),
                backend.bind_moments(cg.rhs, core.components, self._error_moments),
                self._bind_goals(cg, strategy),
                cg.start,
            ]
            extract = [backend.bind_moments(cg.error, core.components, self._error_moments)]
            if cg.has_fused_test:
                extract.append(partial(torch.amax, cg.progress, 1, out=self._status[3:]))
            if system.elimination.kept is None:
                correction, scale = cg.x, self._start_norm
            else:
                extract += [
                    backend.bind_elementwise(
                        formulas.to_affine_terms, [self._start_norm], self._affine.unbind()
                    ),
                    backend.bind_rescale(cg.x, core.components, self._affine, elimination.core_x),
                    elimination.substitute_backward,
                ]
        add = self.null_space.bind_projection(correction, scale, self.x, backend, add=True)
        finish = chain_kernels([*extract, add, self.update_residual, self._assess_pass])
        phases = self._replay(chain_kernels(start)), chain_kernels(extract), self._replay(finish)
        return _Pass(strategy, cg, *phases, correction, scale)

    def _bind_goals(self, cg: BlockCG, strategy: Strategy) -> BoundKernel:
        """Give each column the strictest goals of its components."""
        count = self.null_space.components.size
        goals = cg.goals[:, None] if count == 1 else self.b.new_empty(4, *self.goal.shape)
        squares = self._solution_moments[1], self._error_moments[1]
        constants = self._tolerances[1], self.b.new_full((1,), strategy.reduction)
        inputs = self._start_norm, self.goal, *squares, *constants
        steps = [self.backend.bind_elementwise(formulas.compute_goals, inputs, goals.unbind())]
        if count > 1:
            steps.append(partial(torch.amin, goals[:3], 1, out=cg.goals[:3]))
            steps.append(partial(torch.amax, goals[3], 0, out=cg.goals[3]))
        return chain_kernels(steps)

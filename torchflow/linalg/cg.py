"""Flexible conjugate gradients on a block of columns, preconditioned by a multigrid K-cycle.

The cycle solves each coarse problem by one or two steps of the same iteration (Notay, "An
aggregation-based algebraic multigrid method", 2010). Everything is bound to its buffers once, so
an iteration is a fixed list of launches.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchflow.kernels import Backend, BoundKernel, CGState, chain_kernels
from torchflow.linalg.multigrid import Level
from torchflow.torch_compat import zero_tensors

# No useful step is longer, while rounding noise in a null space produces unbounded ones.
MAX_STEP = 100.0
MAX_REDUCED_CYCLE_RATE = 0.5  # a slower convergence, as on chains, needs the full cycle
TYPICAL_RATE = 0.3  # optimistic, since an early check costs less than extra iterations


class BlockCG:
    """The buffers and the iteration of CG. Fill `rhs`, call `start` and `run_iterations`, read `x`.

    Attributes:
        goals: (4, k) rows `residual_goal`, `solution_norm`, `tolerance` and `sufficient_residual`.
            A column is frozen once |r| <= `residual_goal` and |error| <= `tolerance` times
            `solution_norm`, or once |r| <= `sufficient_residual`.
        progress: (3, k) rows: the ratio of a norm to its goal, which is 0 for a frozen column,
            that ratio at the first test, and the number of tests.
        has_fused_test: whether `iterate` includes the convergence test.
    """

    def __init__(self, levels: list[Level], num_columns: int, backend: Backend) -> None:
        self._levels, self._backend = levels, backend
        self.has_fused_test = backend.fuses_elementwise
        # For each level: `goals`, `squares`, `progress`, `curvature` and `max_step`.
        scalars = levels[0].damping.new_zeros(len(levels) + 1, 11, num_columns, dtype=torch.float64)
        scalars[:, -1] = MAX_STEP
        self._states = _allocate_states(levels, scalars[:-1], backend)
        self._state = top = self._states[0]
        self.rhs, self.x = top.r, top.x[:-1]
        self.error = top.z  # an estimate of x's error before the last step
        self.goals, self.progress = scalars[0, :4], scalars[0, 6:9]
        element_count = top.matrix.adjacency.num_entries * num_columns
        self.check_interval = backend.get_check_interval(element_count)
        inputs = *top.squares, *self.goals, top.max_step, *self.progress[1:]
        outputs = *self.progress, self.goals[1], top.max_step
        self._test = backend.bind_elementwise(_test_convergence, inputs, outputs)
        self.start = chain_kernels(
            [
                partial(zero_tensors, top.x, top.p, top.q),
                partial(scalars[0, 6:].copy_, scalars[-1, 6:]),  # from an unused copy
                partial(torch.mul, top.damping[:, None], top.r, out=top.y),
            ]
        )
        self._step_counts: list[int] = []
        self.bind_iteration(is_reduced=True)

    def bind_iteration(self, *, is_reduced: bool) -> None:
        """Bind `iterate`. A reduced cycle takes a second step on every other level at most."""
        levels, backend, self._is_reduced = self._levels, self._backend, is_reduced
        step_counts = _count_steps_per_visit(levels, backend, is_reduced)
        if step_counts != self._step_counts:
            self._step_counts = step_counts
            kernels = _bind_cycle(levels, self._states, step_counts, backend)
            kernels += [backend.bind_cg_step(self._state), *[self._test] * self.has_fused_test]
            self.iterate = backend.capture_graph(chain_kernels(kernels), self.rhs.device)

    def compute_residual_norms(self, out: Tensor | None = None) -> Tensor:
        """Return each column's |r| after the last iteration."""
        return torch.sqrt(self._state.squares[0], out=out)

    def run_iterations(
        self,
        max_iterations: int,
        reduction: float,
        report: Callable[[int, float], object] | None = None,
        measure_goal_ratio: Callable[[], float] | None = None,
    ) -> tuple[int, bool]:
        """Iterate until every column is frozen, or until `measure_goal_ratio` returns at most 1.

        Returns the number of iterations, and whether `max_iterations` sufficed. `reduction` is
        about the factor by which the residual must decrease, and sets the first check by the
        host. `report` receives the iterations so far and the largest ratio of a norm to its goal.
        """
        count, first_ratio, estimate = 0, math.inf, 1.0
        if self.has_fused_test and 0 < reduction < 1:
            estimate = 2 if self._levels[0].inverse else math.log(reduction, TYPICAL_RATE)
        while True:
            for _ in range(math.ceil(min(estimate, self.check_interval, max_iterations - count))):
                self.iterate()
                count += 1
            if measure_goal_ratio:
                goal_ratio = measure_goal_ratio()
                first_ratio = goal_ratio if count == 1 else first_ratio
            else:
                if not self.has_fused_test:
                    self._test()
                goal_ratio, first_ratio, test_count = self.progress.amax(1).tolist()
                count = int(test_count) if self.has_fused_test or not test_count else count
            if report:
                report(count, goal_ratio)
            if not goal_ratio > 1 or count >= max_iterations:
                return count, goal_ratio <= 1
            rate = (goal_ratio / first_ratio) ** (1 / (count - 1)) if count > 1 else 0.5
            if self._is_reduced and count > 5 and rate > MAX_REDUCED_CYCLE_RATE:
                self.bind_iteration(is_reduced=False)
            # Check again when this rate would reach the goal.
            estimate = math.log(goal_ratio) / -math.log(rate) if 0 < rate < 1 else math.inf


def _test_convergence(
    residual_square: Tensor,
    error_square: Tensor,
    residual_goal: Tensor,
    solution_norm: Tensor,
    tolerance: Tensor,
    sufficient_residual: Tensor,
    max_step: Tensor,
    first_ratio: Tensor,
    test_count: Tensor,
) -> tuple[Tensor, ...]:
    """Return `progress`, `solution_norm` and `max_step`. A ratio <= 1 freezes its column."""
    residual, error = residual_square.sqrt(), error_square.sqrt()
    solution_norm = solution_norm.maximum(error)  # the first error is the norm of x itself
    goal_ratio = (residual / residual_goal).fmax(error / (tolerance * solution_norm))
    goal_ratio = goal_ratio.fmin(residual / sufficient_residual)
    is_running = (max_step > 0) & (error != 0)
    goal_ratio = torch.where(is_running & (goal_ratio > 0), goal_ratio, 0.0)
    first_ratio = torch.where(test_count > 0, first_ratio, goal_ratio)
    max_step = torch.where(goal_ratio > 1, max_step, 0.0)
    return goal_ratio, first_ratio, test_count + is_running.double(), solution_norm, max_step


def _allocate_states(levels: list[Level], scalars: Tensor, backend: Backend) -> list[CGState]:
    dtype, device, num_columns = levels[0].damping.dtype, scalars.device, scalars.shape[2]
    states = []
    for level, rows in zip(levels, scalars, strict=True):
        shapes = [(level.matrix.size + padding, num_columns) for padding in (1, 0, 0, 0, 0, 0)]
        x, r, y, z, p, q = (backend.allocate_buffer(shape, dtype, device) for shape in shapes)
        states.append(
            CGState(level.matrix, level.damping, x, r, y, z, p, q, rows[9], rows[10], rows[4:6])
        )
    zero_tensors(*(state.x[-1] for state in states))
    return states


def _count_steps_per_visit(levels: list[Level], backend: Backend, is_reduced: bool) -> list[int]:
    """Return the Krylov steps per visit to each level: two where that is cheap, or else one.

    The second step matters most on fine levels, so the launch budget goes to those.
    """
    matrices = [level.matrix.adjacency for level in levels]
    level_cost = [matrix.num_entries + 4 * matrix.num_rows for matrix in matrices]
    launches = [backend.count_launches(level.matrix.adjacency, level.parts) for level in levels]
    step_counts, visits, launch_count = [1], 1, launches[0] + 2  # the residual is summed and tested
    for depth in range(1, len(levels)):
        shrinks = 2 * visits * level_cost[depth] <= level_cost[0] * 0.95**depth
        fits = launch_count + 2 * visits * sum(launches[depth:]) <= backend.max_launches
        step_counts.append(
            2 if shrinks and fits and not (is_reduced and step_counts[-1] == 2) else 1
        )
        visits *= step_counts[-1]
        launch_count += visits * launches[depth]
    return step_counts


def _bind_cycle(
    levels: list[Level], states: list[CGState], step_counts: list[int], backend: Backend
) -> list[BoundKernel]:
    """Return the kernels that precondition the first level's r into its z."""
    level, state = levels[0], states[0]
    if level.inverse is not None:
        return [level.inverse.bind_solve(state.r, state.z, backend)]
    if level.parts is None:
        return [backend.bind_smoother(state)]
    coarse = states[1]
    if levels[1].inverse is not None:
        solve = [levels[1].inverse.bind_solve(coarse.r, coarse.x[:-1], backend)]
    else:
        cycle, solve = _bind_cycle(levels[1:], states[1:], step_counts[1:], backend), []
        for step in range(step_counts[1]):
            solve += [
                *cycle,
                backend.bind_cg_step(coarse, first=step == 0, last=step == step_counts[1] - 1),
            ]
    return [
        backend.bind_restriction(state, level.parts, coarse),
        *solve,
        backend.bind_prolongation(state, level.parts, coarse),
        backend.bind_smoother(state),
    ]

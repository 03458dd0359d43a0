"""Solves on one medium-sized, moderately weighted graph on the CPU, with one call per iteration.

Such a job is too short for threads, and the launches of `LaplacianSystem` would dominate it. On
one thread, Gauss-Seidel sweeps can smooth, and every level can eliminate its low-degree nodes. The
criteria are those of `solve_with_refinement`, to which the caller falls back if one is missed.
"""

import math
from functools import cache, cached_property
from typing import Self

import numpy as np

from torchflow.kernels._numba.graph_kernels import label_edge_components
from torchflow.linalg._numba import gauss_seidel
from torchflow.linalg.compensated import EPSILON
from torchflow.linalg.expander_test import MAX_PROBE_RATE, PROBE_TOLERANCE
from torchflow.linalg.host_components import SAFE_RANGE, HostComponents
from torchflow.linalg.refinement import ERROR_TOLERANCE_FACTOR
from torchflow.linalg.refinement_formulas import GOAL_MARGIN, PROBE_MARGIN, ROUNDING_ERROR
from torchflow.linalg.sequential_levels import Hierarchy, Level, SequentialCG, Triangle
from torchflow.linalg.system import SINGLE, SMOOTHING
from torchflow.linalg.workspace import MAX_INITIAL_RESIDUAL

MAX_DIRECT_NODES = 1000  # many components of that size are factorised faster
MIN_BAND_EDGES = 50_000  # from here on a band's factorisation repays its launches
MAX_ITERATIONS = 100  # of a pass
MAX_PASSES = 3
MIN_REDUCTION = 1e-12  # of the residual in a pass
MAX_SWEEP_RATE = MAX_PROBE_RATE**2  # a symmetric sweep does the work of two Jacobi steps


class SequentialMultigrid:
    def __init__(
        self, matrix: Triangle, components: HostComponents, weight_range: tuple[float, float]
    ) -> None:
        self._matrix, self._components = matrix, components
        self._min_weight, self._max_weight = weight_range
        levels = [Level.from_matrix(matrix, np.arange(len(matrix.shift), dtype=np.uint32))]
        self._label, self._hierarchy = (
            levels[0].label.astype(np.intp),
            Hierarchy.from_levels(levels),
        )
        is_uniform = self._max_weight <= SMOOTHING.max_weight_ratio * self._min_weight
        if not (is_uniform and self._has_no_bottleneck()):
            while level := levels[-1].build_coarse_level():
                levels.append(level)
            self._hierarchy = Hierarchy.from_levels(levels)

    @classmethod
    def from_arrays(cls, edges: np.ndarray, weight: np.ndarray, shift: np.ndarray) -> Self | None:
        """Return the solver, or None for extreme values, or if a factorisation is faster."""
        u, v = edges.astype(np.uint32, order="C")
        nodes = np.arange(len(shift), dtype=np.uint32)
        matrix = Triangle.from_edges((u, v, np.ascontiguousarray(weight)), shift, nodes, len(nodes))
        values = matrix.rows[2]
        if not len(values):
            return None
        if np.count_nonzero(shift):
            values = np.append(values, shift[shift > 0])
        low, high = float(values.min()), float(values.max())
        if not SAFE_RANGE[0] < low <= high < min(SAFE_RANGE[1], SINGLE.max_weight_ratio * low):
            return None
        count = label_edge_components(*matrix.get_edges(), label := np.empty_like(nodes))
        components = HostComponents(label.astype(np.intp), count, matrix.shift)
        if _has_little_fill(matrix, components):
            return None
        return cls(matrix, components, (low, high))

    @np.errstate(all="ignore")
    def solve_block(
        self, b: np.ndarray, rtol: float, x0: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, int] | None:
        """Return the fields of a `Solution`, or None if its criteria are not met."""
        x, residual, iterations = np.empty(b.shape), np.empty(b.shape[1]), 0
        for column, rhs in enumerate(b.T):
            if not (result := self._solve_column(rhs, rtol, None if x0 is None else x0[:, column])):
                return None
            x[:, column], residual[column], count = result
            iterations = max(iterations, count)
        return x, residual, iterations

    def _solve_column(
        self, b: np.ndarray, rtol: float, guess: np.ndarray | None
    ) -> tuple[np.ndarray, float, int] | None:
        """Return x, the largest relative residual and the iteration count."""
        components, tolerance = self._components, ERROR_TOLERANCE_FACTOR * rtol
        b = components.subtract_means(components.subtract_means(b))  # a large mean leaves an error
        b_norm = components.compute_norms(b)
        is_pending = (SAFE_RANGE[0] < b_norm) & (b_norm < SAFE_RANGE[1])
        if not is_pending.all() and (components.sum_nodes(abs(b))[~is_pending] != 0).any():
            return None
        x, residual, residual_norm, iterations = np.zeros(len(b)), b, b_norm, 0
        if guess is not None:
            x = components.subtract_means(guess)
            is_useful = self._compute_residual(b, x)[1] < MAX_INITIAL_RESIDUAL * b_norm
            x = np.where(components.broadcast_to_nodes(is_useful), x, 0)
            residual, residual_norm = self._compute_residual(b, x)
        goal, x_norm = rtol * b_norm, components.compute_norms(x)
        for _ in range(MAX_PASSES):
            # Each component's residual gets norm 1, so that none dominates the step lengths.
            scale = residual_norm * is_pending
            is_active = scale > 0
            rhs = residual * components.broadcast_to_nodes(np.where(is_active, 1 / scale, 0))
            goals = np.where(is_active, np.array((goal, x_norm)) / scale, math.inf).min(1)
            cg = SequentialCG(self._hierarchy, self._label, components.subtract_means(rhs))
            iterations += _run_pass(cg, goals.item(0), goals.item(1), tolerance)
            correction, error = cg.compute_solution()
            x = components.subtract_means(x + correction * components.broadcast_to_nodes(scale))
            (residual, residual_norm), x_norm = (
                self._compute_residual(b, x),
                components.compute_norms(x),
            )
            is_small = residual_norm <= goal
            if not is_small.all():  # rounding x to float64 sets a floor
                floor = EPSILON * components.compute_norms(self._diagonal * x)
                is_small |= (residual_norm > scale / 2) & (residual_norm <= 4 * floor)
                goal = np.maximum(goal, np.minimum(floor, residual_norm) / 4)
            is_accurate = components.compute_norms(error) * scale <= tolerance * x_norm
            is_pending &= ~(is_small & is_accurate)
            if not is_pending.any():
                if not self._tolerates_rounding(b_norm, x_norm * self._max_weight, tolerance):
                    return None
                return x, np.where(b_norm > 0, residual_norm / b_norm, 0).max(), iterations
        return None

    def _compute_residual(self, b: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return b - Ax, and its norm on each component."""
        residual = b.copy()
        gauss_seidel.subtract_product(self._matrix.rows, self._matrix.shift, x, residual)
        return residual, self._components.compute_norms(residual)

    def _tolerates_rounding(self, b_norm: np.ndarray, x_norm: np.ndarray, tolerance: float) -> bool:
        """Return the test of `assess_pass`, for an `x_norm` in units of the heaviest weight."""
        sizes, allowed = self._components.sizes, tolerance * x_norm
        currents = np.maximum(b_norm, np.sqrt(b_norm * x_norm))
        bound = sizes**1.5 * (ROUNDING_ERROR / 2 * self._max_weight / self._min_weight)
        is_safe = bound * currents <= allowed
        if not is_safe.all():
            currents = np.minimum(currents, np.sqrt(sizes) * b_norm)
            is_safe |= PROBE_MARGIN * EPSILON * self._amplification * currents <= allowed
        return bool(is_safe.all())

    @cached_property
    def _diagonal(self) -> np.ndarray:
        diagonal = self._matrix.shift.copy()
        gauss_seidel.sum_weights(self._matrix.rows, 0, diagonal)
        return diagonal

    @cached_property
    def _amplification(self) -> np.ndarray:
        """An estimate of the largest column norm of A⁺ on each component, from one step."""
        cg, maxima = self._start_probe(), np.zeros(self._components.count)
        cg.run_iteration()
        response = self._components.subtract_means(cg.compute_solution()[0])
        np.maximum.at(maxima, self._components.label, abs(response))
        return maxima * self._max_weight

    def _start_probe(self) -> SequentialCG:
        size = len(self._label)
        noise = _create_noise(size.bit_length())[:size]
        return SequentialCG(self._hierarchy, self._label, self._components.subtract_means(noise))

    def _has_no_bottleneck(self) -> bool:
        """Return the test of `expander_test.has_no_bottleneck` for the sweeps alone."""
        cg, previous = self._start_probe(), math.sqrt(len(self._label))
        while (norm := math.sqrt(cg.run_iteration()[0])) < MAX_SWEEP_RATE * previous:
            if norm <= PROBE_TOLERANCE:
                return True
            previous = norm
        return False


def _has_little_fill(matrix: Triangle, components: HostComponents) -> bool:
    """Return whether the graph is many small components, or a long and nearly full band."""
    size, (u, v, _) = len(matrix.shift), matrix.get_edges()
    if components.sizes.max() <= MAX_DIRECT_NODES < size // 10:
        return True
    return len(u) >= MIN_BAND_EDGES and (v - u).mean() <= 2 * len(u) / size


def _run_pass(cg: SequentialCG, goal: float, x_norm: float, tolerance: float) -> int:
    """Iterate until the residual is `goal` and the error `tolerance` |x|. Return the count."""
    for count in range(1, MAX_ITERATIONS):
        residual, error, correction = map(math.sqrt, cg.run_iteration())
        is_accurate = error <= GOAL_MARGIN * tolerance * max(x_norm, correction)
        if not residual > MIN_REDUCTION or (residual <= GOAL_MARGIN * goal and is_accurate):
            return count
    return MAX_ITERATIONS


@cache
def _create_noise(exponent: int) -> np.ndarray:
    """Return 2**`exponent` seeded standard normal numbers."""
    return np.random.default_rng(0).standard_normal(2**exponent)

"""Solves for slowly changing conductances with one multigrid setup and one captured iteration."""

import math
from typing import Self

import torch
from torch import Tensor

from torchflow.kernels import (
    Backend,
    Laplacian,
    Segments,
    SparsityPattern,
    chain_kernels,
    select_backend,
)
from torchflow.linalg.cg import TYPICAL_RATE, BlockCG
from torchflow.linalg.multigrid import DAMPING, build_levels
from torchflow.linalg.scaling import compute_positive_range

# Beyond this, new setups cost less than iterating in float64 where the solver would use float32.
MAX_ELEMENTS = 2**25
MAX_WEIGHT, MAX_WEIGHT_RATIO = 1e50, 1e3
MAX_RATE = 0.75  # by which an iteration must reduce the residual, on average


class LaggedMultigrid:
    """CG on a connected graph, whose coarse levels keep the first conductances.

    Those levels only precondition, so a solution is as accurate as any other. They suit the new
    conductances until `solve_system` returns None.
    """

    @classmethod
    def try_create(cls, pattern: SparsityPattern, conductance: Tensor, width: int) -> Self | None:
        """Return a solver for blocks of `width` columns, or None if new setups would be faster."""
        backend = select_backend(conductance.device, len(pattern.indices))
        if not backend.fuses_elementwise or len(pattern.indices) * width > MAX_ELEMENTS:
            return None
        low, high = compute_positive_range(conductance)
        if not 1 / MAX_WEIGHT <= high <= min(MAX_WEIGHT, MAX_WEIGHT_RATIO * low):
            return None
        adjacency = pattern.with_values(backend.gather_values(conductance, pattern.edge))
        components = backend.label_components(adjacency)
        if components.size > 1:
            return None
        matrix = Laplacian(adjacency, conductance.new_zeros(adjacency.num_rows))
        return cls(matrix, pattern.edge, components, width, backend)

    def __init__(
        self, matrix: Laplacian, edge: Tensor, components: Segments, width: int, backend: Backend
    ) -> None:
        levels = build_levels(matrix, backend, components=components)
        self._matrix, self._edge, self._backend = matrix, edge, backend
        self._cg = cg = BlockCG(levels, width, backend)
        cg.bind_iteration(is_reduced=False)  # a later switch would need a second capture
        ones, damping = torch.ones_like(matrix.shift)[:, None], levels[0].damping[:, None]
        degree, moments = torch.empty_like(ones), ones.new_empty(2, 1, width)
        self._squares, self._goal, self._rtol = moments[1, 0], cg.goals[3], ones.new_empty(1)
        self._measure_residual = backend.bind_moments(cg.rhs, components, moments)
        start = [
            backend.bind_spmm(matrix.adjacency, ones, degree),
            backend.bind_elementwise(_compute_damping, (degree,), (damping,)),
            self._measure_residual,
            backend.bind_elementwise(_scale_norm, (self._squares, self._rtol), (self._goal,)),
            cg.start,
        ]
        self._start = backend.capture_graph(chain_kernels(start), ones.device)
        self._last_rtol = math.nan
        self._reductions: dict[float, float] = {}

    def update_conductance(self, conductance: Tensor) -> None:
        """Give the finest level the (m,) `conductance`."""
        torch.index_select(conductance, 0, self._edge, out=self._matrix.adjacency.values)

    def solve_system(self, b: Tensor, rtol: float, *, verify: bool) -> Tensor | None:
        """Return potentials for `b`, in a buffer that the next call overwrites, or None.

        With `verify`, the residual is recomputed from them, and not taken from CG's recurrence.
        """
        cg, max_iterations = self._cg, math.ceil(math.log(rtol, MAX_RATE))
        if rtol != self._last_rtol:
            self._last_rtol = rtol
            self._rtol.fill_(rtol)
        cg.rhs.copy_(b)
        self._start()
        iterations, has_converged = cg.run_iterations(
            max_iterations, self._reductions.get(rtol, rtol)
        )
        # The next solve first checks its convergence after as many iterations.
        self._reductions[rtol] = TYPICAL_RATE ** (iterations - 0.5)
        if has_converged and verify:
            self._backend.bind_residual(self._matrix, cg.x, b, cg.rhs)()
            self._measure_residual()
            has_converged = bool((self._squares.sqrt() <= 2 * self._goal).all())
        return cg.x if has_converged else None


def _compute_damping(degree: Tensor) -> tuple[Tensor]:
    return (DAMPING / degree,)


def _scale_norm(square: Tensor, factor: Tensor) -> tuple[Tensor]:
    return (square.sqrt() * factor,)

"""Covering and packing programs, which are dual to each other."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.certificate import compute_relative_gap
from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError, InputError
from torchflow.linalg.sparse_matrix import SparseMatrix, infer_result_dtype
from torchflow.lp.best_solutions import BestSolutions
from torchflow.lp.multiplicative import iterate_mwu
from torchflow.lp.pdhg import iterate_pdhg
from torchflow.lp.program import (
    CoveringProgram,
    Iterate,
    check_program,
    compute_rounding_margin,
    find_infeasible_row,
)
from torchflow.online.stopping import BoundsProgress
from torchflow.progress import Callback
from torchflow.validation import check_choice, check_count, check_tolerance

Method = Literal["auto", "pdhg", "mwu"]


@dataclass(frozen=True)
class LinearSolution:
    """A feasible primal and dual solution. A batch adds a last axis to each tensor.

    Attributes:
        x, y: the (n,) primal and the (m,) dual solution.
        value, bound: c·x and b·y, between which the optimum lies.
        gap: their relative difference.
        steps: the number of iterations.
    """

    x: Tensor = field(repr=False)
    y: Tensor = field(repr=False)
    value: Tensor
    bound: Tensor
    gap: Tensor
    steps: int


@entry_point
def covering_lp(
    A: Any,
    b: Any,
    c: Any,
    *,
    eps: float = 0.01,
    method: Method = "auto",
    max_steps: int = 200_000,
    callback: Callback | None = None,
) -> LinearSolution:
    """Solve min c·x subject to Ax ≥ b and x ≥ 0, for non-negative A, b and c.

    Args:
        A: the (m, n) matrix: a torch tensor of any layout, a SciPy matrix or an array.
        b: the demands: a scalar, (m,), or (m, k) for k programs.
        c: the costs: a scalar, (n,) or (n, k).
        eps: the largest relative gap; 0.01 by default.
        method: "pdhg", restarted primal-dual steps, which the default "auto" selects; or "mwu",
            width-independent multiplicative weights, which takes several times more steps.
        max_steps: the largest number of iterations; 200,000 by default.
        callback: receives the `step`, `fraction`, `value` and `bound` at each convergence check.

    Returns:
        A `LinearSolution` with Ax ≥ b and Aᵀy ≤ c exactly, so `bound` ≤ the optimum ≤ `value`.

    Raises:
        InputError: if the program is infeasible or has a negative entry.
        ConvergenceError: if the gap exceeds `eps` after `max_steps`.
    """
    matrix, (demand, cost), batched = check_program(A, b=(b, 0), c=(c, 1))
    if (row := find_infeasible_row(matrix, demand)) is not None:
        raise InputError(
            f"the program is infeasible: row {row} of A is all zero but b[{row}] > 0. "
            "Add a column that covers it, or set its demand to 0"
        )
    solver = _CoveringSolver(infer_result_dtype(A, b, c), batched, packing=False)
    return solver.solve_program(matrix, matrix.T, demand, cost, eps, method, max_steps, callback)


@entry_point
def packing_lp(
    A: Any,
    b: Any,
    c: Any,
    *,
    eps: float = 0.01,
    method: Method = "auto",
    max_steps: int = 200_000,
    callback: Callback | None = None,
) -> LinearSolution:
    """Solve max c·x subject to Ax ≤ b and x ≥ 0, for non-negative A, b and c.

    Args:
        A: the (m, n) matrix: a torch tensor of any layout, a SciPy matrix or an array.
        b: the capacities: a scalar, (m,), or (m, k) for k programs.
        c: the profits: a scalar, (n,) or (n, k).
        eps, method, max_steps, callback: as in `covering_lp`.

    Returns:
        A `LinearSolution` with Ax ≤ b and Aᵀy ≥ c exactly, so `value` ≤ the optimum ≤ `bound`.

    Raises:
        InputError: if the program is unbounded or has a negative entry.
        ConvergenceError: if the gap exceeds `eps` after `max_steps`.
    """
    matrix, (capacity, profit), batched = check_program(A, b=(b, 0), c=(c, 1))
    if (column := find_infeasible_row(matrix.T, profit)) is not None:
        raise InputError(
            f"the program is unbounded: column {column} of A is all zero but c[{column}] > 0. "
            "Add a row that limits it, or set its profit to 0"
        )
    solver = _CoveringSolver(infer_result_dtype(A, b, c), batched, packing=True)
    return solver.solve_program(
        matrix.T, matrix, profit, capacity, eps, method, max_steps, callback
    )


@dataclass(frozen=True)
class _CoveringSolver:
    """Solves a covering program. With `packing`, its dual is the caller's primal."""

    dtype: torch.dtype
    batched: bool
    packing: bool

    @torch.no_grad()
    def solve_program(
        self,
        A: SparseMatrix,
        At: SparseMatrix,
        b: Tensor,
        c: Tensor,
        eps: float,
        method: Method,
        max_steps: int,
        callback: Callback | None,
    ) -> LinearSolution:
        check_choice(method, "method", Method)
        eps, max_steps = check_tolerance(eps, "eps"), check_count(max_steps, "max_steps", 1)
        cover_margin = compute_rounding_margin(A, self.dtype)
        packing_margin = compute_rounding_margin(At, self.dtype)
        if eps < 4 * (cover_margin + packing_margin):
            raise InputError(
                f"eps={eps} is below what {self.dtype} can certify here; use at least "
                f"{4 * (cover_margin + packing_margin):.1e}, or float64 input"
            )
        if len(A.values):
            program = CoveringProgram.from_arrays(A, At, b, c)
            iterates = iterate_mwu(program) if method == "mwu" else iterate_pdhg(program, max_steps)
            inner_eps = eps - 2 * (cover_margin + packing_margin)
            x, y, step = self._find_best_pair(program, iterates, inner_eps, max_steps, callback)
        else:
            x, y, step = torch.zeros_like(c), torch.zeros_like(b), 0

        backend = kernels.select_backend(b.device, len(A.values) * b.shape[1])
        x, exact_x = _cast_outward(x, 1 + cover_margin, self.dtype, backend)
        y, exact_y = _cast_outward(y, 1 - packing_margin, self.dtype, backend)
        is_covered, dual_terms = backend.apply_elementwise(_check_rows, A @ exact_x, b, exact_y)
        is_packed, primal_terms = backend.apply_elementwise(
            _check_columns, At @ exact_y, c, exact_x
        )
        if not is_covered.all() & is_packed.all():
            raise InputError(f"the solution is beyond the range of {self.dtype}; rescale A, b or c")
        value, bound = self._to_primal_dual(primal_terms.sum(0), dual_terms.sum(0))
        gap = compute_relative_gap(value, bound)
        result = LinearSolution(*self._to_primal_dual(x, y), value, bound, gap, step)
        if (result.gap > eps).any():
            raise ConvergenceError(
                f"the gap is {float(result.gap.max()):.2g} after {step} steps; "
                "increase max_steps or eps",
                result,
            )
        return result

    def _find_best_pair(
        self,
        program: CoveringProgram,
        iterates: Iterator[Iterate],
        eps: float,
        max_steps: int,
        callback: Callback | None,
    ) -> tuple[Tensor, Tensor, int]:
        """Return the best repaired cover and packing among `iterates`, and the step count."""
        best, next_check = None, 16.0
        for step, x, y in iterates:
            if step < min(next_check, max_steps):
                continue
            best = best or BestSolutions(program, x, y)
            best.update()
            gap = float(best.max_gap)
            fraction = 1.0 if gap <= eps else eps / gap
            if callback:
                scores = best.cover_cost.clone(), best.packing_value.clone()
                callback(BoundsProgress(step, fraction, *self._to_primal_dual(*scores)))
            if fraction >= 1 or step >= max_steps:
                return best.cover + program.zero_cost_x, best.packing, step
            # A repair costs several steps. Skip to where a gap of order 1/step² would converge.
            next_check = min(max(1.05, max(fraction, 0.1) ** -0.5) * step, step + 1000)
        raise AssertionError("iterates ended before max_steps")

    def _to_primal_dual(self, cover: Tensor, packing: Tensor) -> tuple[Tensor, Tensor]:
        """Return the caller's primal and dual, with a batch axis only if the input had one."""
        if not self.batched:
            cover, packing = cover[..., 0], packing[..., 0]
        return (packing, cover) if self.packing else (cover, packing)


def _cast_outward(
    x: Tensor, factor: float, dtype: torch.dtype, backend: kernels.Backend
) -> tuple[Tensor, Tensor]:
    """Return `factor` times `x` ≥ 0, rounded to `dtype`, and a float64 copy. Overwrites `x`.

    An underflow gives the smallest normal number if `factor` exceeds 1, and otherwise 0.
    """
    tiny = torch.finfo(dtype).tiny
    constants = x.new_tensor([factor, tiny, tiny * (factor > 1)]).split(1)
    backend.bind_elementwise(_scale_outward, [x, *constants], [x])()
    rounded = x.to(dtype)
    return rounded, rounded.double()


def _scale_outward(x: Tensor, factor: Tensor, tiny: Tensor, replacement: Tensor) -> tuple[Tensor]:
    x = x * factor
    return (torch.where((x > 0) & (x < tiny), replacement, x),)


def _check_rows(product: Tensor, b: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return product >= b, b * y


def _check_columns(product: Tensor, c: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return (product <= c) & (x < math.inf), c * x

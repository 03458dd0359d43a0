"""Zero-sum games, solved by two no-regret learners."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from torchflow.certificate import compute_relative_gap
from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError, InputError
from torchflow.graph.converters import is_scipy, is_sparse
from torchflow.graph.tensors import as_tensor, infer_device
from torchflow.linalg.sparse_matrix import SparseMatrix, infer_result_dtype
from torchflow.online.learners import LearnerOptions, MultiplicativeWeights
from torchflow.online.stopping import BestIterate, StoppingCriterion, is_check_step
from torchflow.progress import Callback
from torchflow.validation import check_count

TensorMap = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Equilibrium:
    """An approximate equilibrium. A batch adds a last axis to each tensor.

    Attributes:
        x, y: the (m,) and (n,) mixed strategies of the row and the column player.
        value: the largest expected payoff against `x`, an upper bound on the game's value.
        bound: the smallest expected payoff against `y`, a lower bound.
        gap: their relative difference.
        steps: the number of rounds.
    """

    x: Tensor = field(repr=False)
    y: Tensor = field(repr=False)
    value: Tensor
    bound: Tensor
    gap: Tensor
    steps: int


def run_game(
    rounds: Iterable[tuple[Tensor, Tensor]],
    compute_value: TensorMap,
    compute_bound: TensorMap,
    max_steps: int,
    dtype: torch.dtype,
) -> Iterator[tuple[int, BestIterate, BestIterate]]:
    """Yield the step and the best x and y so far, at each convergence check.

    `rounds` are the iterates (x, y) of a convex-concave game in which x minimizes and y maximizes.
    The averages and the latest iterates are scored in `dtype`, by `compute_value(x)` = max over y
    and `compute_bound(y)` = min over x. The caller decides when to stop.
    """
    for step, iterates in enumerate(islice(rounds, check_count(max_steps, "max_steps", 1)), 1):
        if step == 1:
            sums = [iterate.to(torch.float64, copy=True) for iterate in iterates]
            x, y = (iterate.to(dtype) for iterate in iterates)
            best_x = BestIterate(x, compute_value(x))
            best_y = BestIterate(y, compute_bound(y), largest=True)
        else:
            for total, iterate in zip(sums, iterates, strict=True):
                total += iterate
        if is_check_step(step, max_steps):
            for pair in (iterates, [total / step for total in sums]):
                x, y = (iterate.to(dtype) for iterate in pair)
                best_x.update_if_better(x, compute_value(x))
                best_y.update_if_better(y, compute_bound(y))
            yield step, best_x, best_y


@entry_point
@torch.no_grad()
def solve_game(
    A: Any,
    *,
    eps: float | None = None,
    atol: float | None = None,
    max_steps: int = 1_000_000,
    callback: Callback | None = None,
) -> Equilibrium:
    """Solve min over x, max over y of xᵀAy, for mixed strategies x and y.

    Both players run optimistic multiplicative weights, so value - bound decreases as log(mn)/steps.

    Args:
        A: the costs of the row player: dense (m, n) or (m, n, k), or sparse (m, n).
        eps: stop at this relative gap.
        atol: stop when value - bound ≤ atol; required for a game of value 0. If neither tolerance
            is given, it is (max A - min A) / 1000.
        max_steps: the largest number of rounds; 1,000,000 by default.
        callback: receives the `step`, `fraction`, `value` and `bound` at each convergence check.

    Returns:
        An `Equilibrium`.

    Raises:
        ConvergenceError: if the tolerance is not met in `max_steps`.
    """
    dtype = infer_result_dtype(A)
    shape, multiply, multiply_transposed, payoff_range = _convert_payoff_matrix(A)
    options = LearnerOptions(
        eta=torch.where(payoff_range > 0, payoff_range / 2, 1),
        optimistic=True,
        batch=shape[2] if len(shape) == 3 else None,
        device=payoff_range.device,
        dtype=torch.float64,
    )
    row_learner, column_learner = (MultiplicativeWeights(size, **options) for size in shape[:2])

    def play_rounds() -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            x, y = row_learner.play(), column_learner.play()
            yield x, y
            row_learner.update(multiply(y))
            column_learner.update(-multiply_transposed(x))

    def compute_value(x: Tensor) -> Tensor:
        return multiply_transposed(x.double()).amax(0) / x.double().sum(0)

    def compute_bound(y: Tensor) -> Tensor:
        return multiply(y.double()).amin(0) / y.double().sum(0)

    criterion = StoppingCriterion.from_arguments(eps, atol, 1e-3 * payoff_range, callback)
    for step, x, y in run_game(play_rounds(), compute_value, compute_bound, max_steps, dtype):
        lower = torch.where(payoff_range > 0, y.score.minimum(x.score), x.score)
        result = Equilibrium(
            x.point, y.point, x.score, lower, compute_relative_gap(x.score, lower), step
        )
        if criterion.report_progress(step, result.value, result.bound) == 1:
            return result
    raise ConvergenceError(
        f"the tolerance was not met in {max_steps} steps; increase max_steps, eps or atol; "
        "a game of value near 0 needs atol",
        result,
    )


def _convert_payoff_matrix(A: Any) -> tuple[tuple[int, ...], TensorMap, TensorMap, Tensor]:
    """Return the shape of A, the products with A and Aᵀ, and max A - min A for each game."""
    if is_scipy(A) or is_sparse(A):
        matrix = SparseMatrix.from_input(A)
        entries = torch.nn.functional.pad(matrix.values, (0, 1))  # includes the implicit zeros
        return matrix.shape, matrix.__matmul__, matrix.T.__matmul__, entries.max() - entries.min()
    dense = as_tensor(A, "A", infer_device(A)).double()
    if dense.ndim not in (2, 3) or not dense.numel() or not dense.isfinite().all():
        raise InputError("A must be a finite matrix (m, n), or a batch (m, n, k), with m, n >= 1")
    matrix_batch = dense.movedim((0, 1), (-2, -1)).contiguous()

    def bind_product(matrices: Tensor) -> TensorMap:
        return lambda x: (matrices @ x.movedim(0, -1)[..., None])[..., 0].movedim(-1, 0)

    payoff_range = dense.amax((0, 1)) - dense.amin((0, 1))
    return dense.shape, bind_product(matrix_batch), bind_product(matrix_batch.mT), payoff_range

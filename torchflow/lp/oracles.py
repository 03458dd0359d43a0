"""Feasibility of linear and semidefinite constraints over a set with a linear oracle."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchflow.certificate import compute_relative_gap
from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError, InputError
from torchflow.graph.converters import is_sparse
from torchflow.graph.tensors import as_tensor, infer_device
from torchflow.kernels.max_product import compute_max_product
from torchflow.linalg.sparse_matrix import SparseMatrix, infer_result_dtype
from torchflow.lp.program import as_columns
from torchflow.online import Domain, Learner, MatrixMultiplicativeWeights, MultiplicativeWeights
from torchflow.online.games import run_game
from torchflow.online.stopping import BoundsProgress
from torchflow.progress import Callback
from torchflow.torch_compat import create_sparse_coo
from torchflow.validation import check_positive, check_tolerance

TensorMap = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Feasibility:
    """A feasible point or a certificate of infeasibility. A batch adds a last axis to each tensor.

    Attributes:
        feasible: whether `x` violates the constraints by at most eps.
        x: the best point found.
        y: where not `feasible`, a combination of the constraints that no point of the set
            satisfies.
        value: the largest violation of `x`, in units of `scale`.
        bound: a lower bound on the violation of every point; positive where not `feasible`.
        gap: their relative difference.
        steps: the number of rounds.
    """

    feasible: Tensor
    x: Tensor = field(repr=False)
    y: Tensor = field(repr=False)
    value: Tensor
    bound: Tensor
    gap: Tensor
    steps: int


@entry_point
@torch.no_grad()
def feasibility(
    A: Any,
    b: Any,
    oracle: Domain | TensorMap,
    *,
    eps: float = 0.01,
    scale: Any = None,
    max_steps: int = 1_000_000,
    callback: Callback | None = None,
) -> Feasibility:
    """Find x in a convex set with Ax ≥ b - eps·scale, or prove that none satisfies Ax ≥ b.

    This is the method of Plotkin, Shmoys and Tardos: multiplicative weights combines the rows into
    one constraint for the oracle. The step count is at worst of order (width/eps)² log m.

    Args:
        A: the (m, n) matrix, with any signs: a torch tensor, a SciPy matrix or an array.
        b: a scalar, (m,), or (m, k) for k problems.
        oracle: a `Domain`, or a function from a cost (n,) or (n, k) to the point of the set that
            *minimizes* cost·x.
        eps: the allowed violation, in units of `scale`; 0.01 by default.
        scale: the unit of each row; by default |b_i|, or the row's largest |A_ij| where b_i = 0.
        max_steps: the largest number of rounds; 1,000,000 by default.
        callback: receives the `step`, `fraction`, `value` and `bound` at each convergence check.

    Returns:
        A `Feasibility`. Its certificate is a y ≥ 0 with y·(b - Ax) ≥ `bound` > 0 on the whole set.

    Raises:
        ConvergenceError: if feasibility is undecided after `max_steps`.
    """
    device, dtype = infer_device(A, b), infer_result_dtype(A, b)
    matrix = SparseMatrix.from_input(A, device=device)
    m, n = matrix.shape
    if not m:
        raise InputError("A has no rows; pass at least one constraint")
    b = as_columns(b, "b", m, device)
    if scale is None:
        magnitudes = matrix.csr.with_values(matrix.values.abs())
        largest = compute_max_product(magnitudes, b.new_ones(n, 1), weighted=True)
        largest = torch.where(largest > 0, largest, 1).reshape(m, *[1] * (b.ndim - 1))
        row_scale = torch.where(b != 0, b.abs(), largest)
    else:
        row_scale = as_columns(scale, "scale", m, device)
        row_scale = row_scale[:, None] if row_scale.ndim < b.ndim else row_scale
        if row_scale.shape not in (b.shape, (m, *[1] * (b.ndim - 1))) or (row_scale <= 0).any():
            raise InputError("scale must be positive: a number, one per row, or shaped like b")
    batch = b.shape[1] if b.ndim == 2 else None
    learner = MultiplicativeWeights(m, batch=batch, device=device, dtype=b.dtype)
    solver = _FeasibilitySolver(learner, matrix, b, row_scale)
    return solver.find_solution(oracle, dtype, eps, max_steps, callback)


@entry_point
@torch.no_grad()
def semidefinite_feasibility(
    A: Any,
    B: Any,
    oracle: Domain | TensorMap,
    *,
    eps: float = 0.01,
    scale: float | None = None,
    max_steps: int = 1_000_000,
    callback: Callback | None = None,
) -> Feasibility:
    """Find x in a convex set with Σ x_j A_j ⪰ B - eps·scale·I, or prove that none has Σ x_j A_j ⪰
    B.

    This is the method of Arora and Kale: `feasibility` with a density matrix as the weights. Only
    the symmetric parts of A_j and B are used. A step costs two dense eigendecompositions.

    Args:
        A: a dense or sparse COO tensor of shape (d, n, n).
        B: (n, n), or (n, n, k) for k problems.
        scale: a positive scalar; by default the spectral norm of B, or the largest |A| if B = 0.
        oracle, eps, max_steps, callback: as in `feasibility`.

    Returns:
        A `Feasibility`. Its certificate is a Y ⪰ 0 with Y•(B - Σ x_j A_j) ≥ `bound` > 0 on the
            whole set.
    """
    device, dtype = infer_device(A, B), infer_result_dtype(A, B)
    matrices = A if isinstance(A, Tensor) and is_sparse(A) else as_tensor(A, "A", device)
    B = as_tensor(B, "B", device).double()
    if (
        matrices.ndim != 3
        or B.ndim not in (2, 3)
        or matrices.shape[1:] != B.shape[1::-1]
        or not B.numel()
    ):
        raise InputError(
            f"A has shape {tuple(matrices.shape)} and B {tuple(B.shape)}; "
            "they need (d, n, n), and (n, n) or (n, n, k)"
        )
    if B.shape[0] != B.shape[1] or not B.isfinite().all():
        raise InputError("B must be square and finite")
    n, entries = len(B), matrices.to_sparse_coo().coalesce()
    j, row, column = entries.indices()
    index = torch.stack((row * n + column, j))
    flat = create_sparse_coo(index, entries.values(), (n * n, len(matrices)))
    matrix = SparseMatrix.from_input(flat)
    batch = B.shape[2] if B.ndim == 3 else None
    learner = MatrixMultiplicativeWeights(n, batch=batch, device=device, dtype=B.dtype)
    if scale is None:
        norm = learner.regularizer.dual_norm(B)
        largest = torch.cat((matrix.values, B.new_zeros(1))).abs().max()
        row_scale = torch.where(norm > 0, norm, torch.where(largest > 0, largest, 1))
    else:
        row_scale = B.new_full((), check_positive(scale, "scale"))
    solver = _FeasibilitySolver(learner, matrix, B, row_scale)
    return solver.find_solution(oracle, dtype, eps, max_steps, callback)


@dataclass(frozen=True)
class _FeasibilitySolver:
    """Alternates an oracle with a `learner` over the constraints (A x - b) / row_scale ≥ 0."""

    learner: Learner
    A: SparseMatrix
    b: Tensor
    row_scale: Tensor

    def compute_slack(self, x: Tensor) -> Tensor:
        return ((self.A @ x).view_as(self.b) - self.b) / self.row_scale

    def compute_cost(self, y: Tensor) -> Tensor:
        return -(self.A.T @ (y / self.row_scale).flatten(0, len(self.learner.domain.shape) - 1))

    def find_solution(
        self,
        oracle: Domain | TensorMap,
        dtype: torch.dtype,
        eps: float,
        max_steps: int,
        callback: Callback | None,
    ) -> Feasibility:
        eps = check_tolerance(eps, "eps")
        learner, domain = self.learner, self.learner.domain
        b_magnitude = self.b.abs() / self.row_scale
        call_oracle = _wrap_oracle(oracle, self.A.shape[1], dtype)

        def play_rounds() -> Iterator[tuple[Tensor, Tensor]]:
            while True:
                y = learner.play()
                x = call_oracle(self.compute_cost(y))
                yield x, y
                learner.update(self.compute_slack(x))

        def compute_value(x: Tensor) -> Tensor:
            slack = self.compute_slack(x)
            if not slack.isfinite().all():
                raise InputError("the oracle returned NaN or infinity; its set must be bounded")
            return -domain.minimum(slack)

        def compute_bound(y: Tensor) -> Tensor:
            cost = self.compute_cost(y)
            x = call_oracle(cost)
            # Subtract the rounding error in `dtype`, so that a positive bound is a proof.
            magnitude = (cost * x).abs().sum(0) + domain.inner(y.abs(), b_magnitude)
            return -domain.inner(y, self.compute_slack(x)) - 16 * torch.finfo(dtype).eps * magnitude

        for step, x, y in run_game(play_rounds(), compute_value, compute_bound, max_steps, dtype):
            cost = self.compute_cost(y.point)
            oracle_terms, iterate_terms = cost * call_oracle(cost), cost * x.point
            tolerance = 1e-4 * (oracle_terms.abs() + iterate_terms.abs()).sum(0)
            if ((oracle_terms - iterate_terms).sum(0) > tolerance).any():
                raise InputError("oracle returned a suboptimal point; it must minimize cost·x")
            is_infeasible = y.score > 0
            is_decided = is_infeasible | (x.score <= eps)
            gap = compute_relative_gap(x.score, y.score)
            is_feasible, dual = is_decided & ~is_infeasible, (y.point / self.row_scale).to(dtype)
            result = Feasibility(is_feasible, x.point, dual, x.score, y.score, gap, step)
            if callback is not None:
                fraction = float(torch.where(is_decided, 1, eps / x.score).min())
                callback(BoundsProgress(step, fraction, x.score, y.score))
            if is_decided.all():
                return result
        raise ConvergenceError(
            f"feasibility is undecided after {max_steps} steps; increase max_steps, eps or scale",
            result,
        )


def _wrap_oracle(oracle: Domain | TensorMap, n: int, dtype: torch.dtype) -> TensorMap:
    if isinstance(oracle, Domain) and oracle.shape != (n,):
        raise InputError(f"the constraints have {n} variables, but the oracle is {oracle}")
    function = oracle.best_response if isinstance(oracle, Domain) else oracle

    def call_oracle(cost: Tensor) -> Tensor:
        x = function(cost.to(dtype))
        if not isinstance(x, Tensor) or x.shape != cost.shape:
            raise InputError(f"the oracle must return a tensor of shape {tuple(cost.shape)}")
        return x.double()

    return call_oracle

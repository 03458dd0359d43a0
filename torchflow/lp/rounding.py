"""Deterministic rounding of a fractional cover to an integer cover."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchflow.entry_point import entry_point
from torchflow.errors import InputError
from torchflow.graph.tensors import find_first_row
from torchflow.kernels.max_product import compute_argmax_product
from torchflow.kernels.segments import Segments
from torchflow.linalg.sparse_matrix import SparseMatrix
from torchflow.lp.program import check_program, compute_rounding_margin, divide_or_zero

FEASIBILITY_TOLERANCE = 1e-5  # so that the output of any LP solver is accepted
GOLDEN_RATIO_CONJUGATE = 0.6180339887498949


@dataclass(frozen=True)
class IntegerCover:
    """An integer cover. A batch adds a last axis to each tensor.

    Attributes:
        x: the (n,) int64 solution of Ax ≥ b.
        value: its cost c·x.
        guarantee: the a priori upper bound on `value`.
    """

    x: Tensor = field(repr=False)
    value: Tensor
    guarantee: Tensor


@entry_point
@torch.no_grad()
def round_cover(A: Any, b: Any, c: Any, x: Any) -> IntegerCover:
    """Round each entry of a fractional cover up or down, so that Ax ≥ b still holds.

    Sampling columns in proportion to x until every row is covered has an expected cost of at most
    Young's pessimistic estimator

        the cost so far + Σ_j c_j x_j H(uncovered rows of column j),   H(d) = 1 + 1/2 + ... + 1/d.

    Each round adds columns that share no uncovered row and do not increase the estimator. Redundant
    columns are then removed. For set cover (binary A, b = 1) `guarantee` is the initial estimate,
    at most H(largest column) c·x. For other programs it is the cost of rounding up.

    Args:
        A, b, c: as in `covering_lp`.
        x: the (n,) or (n, k) fractional cover, feasible to a relative 1e-5.

    Returns:
        An `IntegerCover`.
    """
    matrix, (b, c, x), batched = check_program(A, b=(b, 0), c=(c, 1), x=(x, 1))
    coverage = matrix @ x
    if (is_uncovered := coverage < b * (1 - FEASIBILITY_TOLERANCE)).any():
        raise InputError(f"x does not cover row {find_first_row(is_uncovered)}; Ax must be >= b")
    if (x >= 2**53).any():
        raise InputError("x has entries of 2**53 or more, too large to round; rescale A or b")
    floor = x.floor()
    # Enlarge x until it covers despite rounding errors. Then rounding everything up is feasible.
    x = x * matrix.T.compute_row_max(divide_or_zero(b, coverage)).clamp_min(1)
    x = x * (1 + compute_rounding_margin(matrix, torch.float64))
    integer_x, guarantee = _complete_cover(matrix, b, c, x, floor)
    integer_x = _prune_cover(matrix, b, c, integer_x, floor)
    fields = integer_x.long(), (c * integer_x).sum(0), guarantee * (1 + 1e-12)
    return IntegerCover(*(tensor if batched else tensor[..., 0] for tensor in fields))


def _complete_cover(
    A: SparseMatrix, b: Tensor, c: Tensor, x: Tensor, floor: Tensor
) -> tuple[Tensor, Tensor]:
    """Add columns to `floor` until it is feasible. Return it and the bound on its cost."""
    integer_x, guarantee = floor, None
    rows, columns, values = A.csr.rows, A.csr.indices.long(), A.values[:, None]
    while True:
        deficit, remaining_x = b - A @ integer_x, (x - integer_x).clamp_min(0)
        active = ((deficit > 0)[rows] & (remaining_x > 0)[columns]).any(1).nonzero()[:, 0]
        rows, columns, values = rows[active], columns[active], values[active]
        fraction = divide_or_zero(values, deficit[rows]).clamp_max(1)  # of the row's deficit
        by_row, by_column = Segments(rows, len(b)), Segments(columns, len(c))
        column_size = by_column.sum(fraction)
        if guarantee is None:
            row_mass = by_row.sum(remaining_x[columns]).masked_fill(deficit <= 0, 1)
            has_partial_rows = ((fraction > 0) & (fraction < 1) & (remaining_x[columns] > 0)).any(0)
            guarantee = (c * floor).sum(0) + _compute_initial_estimate(
                c, remaining_x, column_size, row_mass, has_partial_rows
            )
        if not len(active):
            return integer_x, guarantee
        # H is concave, so covering a row decreases the estimator by at least `row_gain`.
        row_gain = by_row.sum(fraction * divide_or_zero(c * remaining_x, column_size)[columns])
        efficiency = torch.where(c > 0, by_column.sum(fraction * row_gain[rows]) / c, 1e100)
        is_candidate = (column_size > 0) & (remaining_x > 0)
        efficiency = efficiency.clamp(1e-100, 1e100) * is_candidate
        admissible = is_candidate & (efficiency >= efficiency.amax(0).clamp_max(1))
        # Any admissible column keeps the guarantee. Those with a larger x give cheaper covers.
        priority = efficiency * remaining_x**0.25
        integer_x = integer_x + _select_independent_columns(A, priority, admissible, deficit > 0)


def _compute_initial_estimate(
    c: Tensor, remaining_x: Tensor, column_size: Tensor, row_mass: Tensor, has_partial_rows: Tensor
) -> Tensor:
    """Return a bound on the cost of completion; `row_mass` sums `remaining_x` by row."""
    ceiling = (c * remaining_x.ceil() * (column_size > 0)).sum(0)
    harmonic = (column_size + 1).digamma() - torch.ones_like(column_size).digamma()
    min_row_mass = torch.cat((row_mass, torch.ones_like(ceiling)[None])).amin(0)
    estimate = (c * remaining_x * harmonic).sum(0) / min_row_mass
    return torch.where(has_partial_rows, ceiling, estimate.minimum(ceiling))


def _prune_cover(A: SparseMatrix, b: Tensor, c: Tensor, integer_x: Tensor, floor: Tensor) -> Tensor:
    """Remove the added columns that no row requires, in order of decreasing cost."""
    rows, columns = A.csr.rows, A.csr.indices.long()
    added = (integer_x > floor).any(1)[columns].nonzero()[:, 0]
    rows, columns, values = rows[added], columns[added], A.values[added, None]
    all_rows = torch.ones_like(b, dtype=torch.bool)
    while True:
        is_required = ((A @ integer_x)[rows] - values < b[rows]).double()
        redundant = (integer_x > floor) & (Segments(columns, len(c)).sum(is_required) == 0)
        if not redundant.any():
            return integer_x
        integer_x = integer_x - _select_independent_columns(A, c, redundant, all_rows)


def _select_independent_columns(
    A: SparseMatrix, priority: Tensor, is_candidate: Tensor, is_shared_row: Tensor
) -> Tensor:
    """Return 1 for each candidate column that has the highest priority in all its shared rows.

    Priorities within 1% tie, and a hash of the index breaks ties. Otherwise priorities that
    increase along a path would select only one column in each round.
    """
    order = torch.arange(len(priority), dtype=priority.dtype, device=priority.device)[:, None]
    tie_breaker = (order * GOLDEN_RATIO_CONJUGATE).frac()
    rank = (100 * priority.clamp_min(1e-300).log()).floor() + 1e5 + tie_breaker
    _, best_column = compute_argmax_product(A.csr, rank * is_candidate, weighted=False)
    has_candidate = is_shared_row * A.compute_row_max(is_candidate.double())
    won_row_count = torch.zeros_like(priority).scatter_add_(0, best_column, has_candidate)
    shared_row_count = SparseMatrix(A.T.csr.with_values(torch.ones_like(A.values))) @ is_shared_row
    return (is_candidate & (won_row_count == shared_row_count)).double()

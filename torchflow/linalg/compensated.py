"""Residuals whose rounding error is not amplified by weak edges.

A plain row sum has an error of about ε times the row's currents. That acts as a spurious source,
and a bridge of weight w turns it into a potential of ε / w. Here only each edge's current is
rounded. Both ends see the same value, so the error is that of a weight perturbed by ε.
"""

import torch
from torch import Tensor

from torchflow.kernels import Laplacian, Segments

EPSILON = torch.finfo(torch.float64).eps
MAX_ENTRIES = 2**24  # of a temporary with a row for each matrix entry


def compute_residual(matrix: Laplacian, x: Tensor, sources: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return sum(`sources`) - Ax for float64 (n, k) blocks, and each entry's rounding error."""
    width = max(1, MAX_ENTRIES // max(1, matrix.adjacency.num_entries))
    chunks = zip(*(block.split(width, 1) for block in (x, *sources)), strict=True)
    residuals, errors = zip(*(_sum_currents(matrix, *chunk) for chunk in chunks), strict=True)
    return torch.cat(residuals, 1), torch.cat(errors, 1)


def split_projection(b: Tensor, parts: Segments, averaging: Tensor) -> tuple[list[Tensor], Tensor]:
    """Return blocks whose exact sum is `b` minus its means, and each entry's remaining error.

    A segment's sum times its `averaging` is its mean, or 0 if it is not projected.
    """
    terms, label = [b], parts.label.long()
    no_terms = b.new_empty(0, parts.size, b.shape[1])
    for _ in range(2):
        sums, rounding = _sum_by_row(no_terms, torch.cat(terms), label.repeat(len(terms)))
        terms.append(-(sums * averaging)[label])
    return terms, (rounding * averaging)[label]


def _sum_currents(matrix: Laplacian, x: Tensor, *sources: Tensor) -> tuple[Tensor, Tensor]:
    adjacency = matrix.adjacency
    currents = x.index_select(0, adjacency.indices).sub_(x.index_select(0, adjacency.rows))
    currents *= adjacency.values[:, None]
    return _sum_by_row(
        torch.stack((*sources, -matrix.shift[:, None] * x)), currents, adjacency.rows
    )


def _sum_by_row(dense: Tensor, sparse: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum of the `dense` blocks and of `sparse` at its `rows`, and its rounding error.

    Adding and subtracting `offset` rounds a row's terms to a common grid (Rump, Ogita and Oishi,
    2008), on which their sum is exact in any order. Only the sum of the remainders is rounded.
    """

    def add_terms(dense: Tensor, sparse: Tensor) -> Tensor:
        return dense.sum(0).index_add_(0, rows, sparse)

    offset = 4 * add_terms(dense.abs(), sparse.abs())
    sparse_offset = offset.index_select(0, rows)
    leading = (dense + offset).sub_(offset), (sparse + sparse_offset).sub_(sparse_offset)
    remainders = dense - leading[0], sparse - leading[1]
    total = add_terms(*leading) + add_terms(*remainders)
    return total, EPSILON * (total.abs() + add_terms(*map(torch.abs_, remainders)))

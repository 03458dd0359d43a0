"""Direct solves of a small, well-conditioned graph on the CPU, in a few array calls.

The inverse of a grounded Laplacian has no negative entry, so one solve for a vector of ones gives
its norm. That norm times the residual bounds the error. Where the bound misses the tolerance, the
caller falls back to `solve_with_refinement`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from torchflow.linalg.compensated import EPSILON
from torchflow.linalg.host_components import SAFE_RANGE, HostComponents
from torchflow.linalg.refinement import ERROR_TOLERANCE_FACTOR

MAX_DENSE_NODES = 250
MAX_LAPACK_NODES = 127  # beyond it, the threads of SciPy's BLAS compete with torch's

type Solve = Callable[[np.ndarray], np.ndarray]


class SmallFactorization(NamedTuple):
    matrix: Any  # L + diag(shift), dense or in SciPy's CSC format
    solve_grounded: Solve
    components: HostComponents
    inverse_norm: float  # an upper bound on the norm of the pseudoinverse
    product_error: float  # an upper bound on the rounding error of `matrix` @ x, for |x| = 1

    @classmethod
    @np.errstate(all="ignore")
    def from_arrays(cls, edges: np.ndarray, weight: np.ndarray, shift: np.ndarray) -> Self | None:
        """Return the factorization, or None if the graph is ill-conditioned or extremely scaled."""
        if not (size := len(shift)):
            return None
        rows, columns = edges.ravel(), edges[::-1].ravel()
        values = np.concatenate((weight, weight)) * (rows != columns)
        diagonal = np.bincount(rows, values, size) + shift
        root = diagonal.argmax()
        largest = diagonal.item(root)
        if not SAFE_RANGE[0] < largest < SAFE_RANGE[1]:
            return None
        is_dense, result = size <= MAX_DENSE_NODES, None
        matrix = (_build_dense if is_dense else _build_sparse)(rows, columns, values, diagonal)
        if is_dense:  # a trial costs less than a search for components
            components = HostComponents(None, 1, shift)
            result = _factorize_grounded(matrix, root, largest * components.is_singular[0])
        if not result or not np.minimum.reduce(result[1][:, 1]) > 0:
            components = _find_components(matrix, shift)
            order = diagonal.argsort()[::-1]
            roots = order[np.unique(components.label[order], return_index=True)[1]]
            result = _factorize_grounded(matrix, roots, largest * components.is_singular)
        if not result:
            return None
        row_sums = result[1][:, 0]
        max_term_count = size if is_dense else np.bincount(rows, minlength=1).max()
        product_error, inverse_norm = (
            2 * largest * EPSILON * (2 + max_term_count),
            2 * row_sums[row_sums.argmax()],
        )
        if not (row_sums[row_sums.argmin()] > 0 and inverse_norm * product_error < 0.01):
            return None  # that norm is itself inaccurate
        return cls(matrix, result[0], components, inverse_norm, product_error)

    @np.errstate(all="ignore")
    def solve_block(
        self, b: np.ndarray, rtol: float, x0: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, int] | None:
        """Return the fields of a `Solution`, or None if its criteria cannot be proved."""
        components = self.components
        rhs = components.subtract_means(b)
        x = components.subtract_means(self.solve_grounded(rhs))
        blocks = np.concatenate((b, rhs, x, rhs - self.matrix @ x), 1)
        norms = components.compute_norms(blocks).reshape(components.count, 4, -1)
        b_norm, rhs_norm, norm, residual_norm = norms[:, 0], norms[:, 1], norms[:, 2], norms[:, 3]
        bound = residual_norm + self.product_error * norm + 4 * EPSILON * b_norm
        allowed = np.minimum(rhs_norm, ERROR_TOLERANCE_FACTOR / self.inverse_norm * norm)
        is_proved = (
            (bound <= rtol * allowed) & (SAFE_RANGE[0] < rhs_norm) & (b_norm < SAFE_RANGE[1])
        )
        has_unproved = np.count_nonzero(is_proved) < is_proved.size
        if has_unproved and components.sum_nodes(abs(rhs))[~is_proved].any():  # zeros need no proof
            return None
        residual = np.fmax.reduce(residual_norm / rhs_norm, initial=0.0)
        return np.ascontiguousarray(x), residual, 1


def _build_dense(rows: Any, columns: Any, values: Any, diagonal: Any) -> np.ndarray:
    size = len(diagonal)
    matrix = 0.0 - np.bincount(rows * size + columns, values, size * size)
    matrix[:: size + 1] = diagonal
    return matrix.reshape(size, size)


def _build_sparse(rows: Any, columns: Any, values: Any, diagonal: Any) -> Any:
    from scipy.sparse import csc_array

    nodes = np.arange(len(diagonal))
    indices = np.concatenate((rows, nodes)), np.concatenate((columns, nodes))
    matrix = csc_array((np.concatenate((-values, diagonal)), indices))
    matrix.eliminate_zeros()
    return matrix


def _find_components(matrix: Any, shift: np.ndarray) -> HostComponents:
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    # csgraph would take the tiny entries of a dense matrix as absent.
    count, label = connected_components(csr_array(matrix.T), connection="strong")
    return HostComponents(label, count, shift)


def _factorize_grounded(matrix: Any, roots: Any, ground: Any) -> tuple[Solve, np.ndarray] | None:
    """Add `ground` at `roots`. Return the solver, and its results for ones and for `roots`."""
    size = matrix.shape[0]
    if size > MAX_DENSE_NODES:
        solve = _factorize_sparse(matrix, roots, ground)
    else:
        grounded = matrix.copy()
        grounded[roots, roots] += ground
        solve = _factorize_dense(grounded)
    if solve is None:
        return None
    probes = np.zeros((size, 2))
    probes[:, 0] = probes[roots, 1] = 1  # a root's current reaches only its own component
    return solve, solve(probes)


@cache
def _import_lapack() -> Any:
    from scipy.linalg import lapack

    return lapack


def _factorize_dense(matrix: np.ndarray) -> Solve | None:
    if len(matrix) <= MAX_LAPACK_NODES:
        lapack = _import_lapack()
        factor, failed = lapack.dpotrf(matrix.T, clean=False, overwrite_a=True)
        return None if failed else lambda b: lapack.dpotrs(factor, b)[0]
    factor, failed = torch.linalg.cholesky_ex(torch.from_numpy(matrix))
    return None if failed else lambda b: torch.from_numpy(b).cholesky_solve(factor).numpy()


def _factorize_sparse(matrix: Any, roots: Any, ground: Any) -> Solve | None:
    from scipy.sparse import csc_array

    from torchflow.linalg.direct.superlu import factorize_symmetric

    try:
        return factorize_symmetric(matrix + csc_array((ground, (roots, roots)), matrix.shape)).solve
    except RuntimeError:  # a pivot was rounded to zero
        return None

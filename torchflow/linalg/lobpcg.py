"""The buffers and steps of LOBPCG for L v = λ M v, on a batch of padded connected graphs.

Knyazev, "Toward the optimal preconditioned eigensolver", 2001. A step is a fixed list of launches,
with its small dense problems on the device, so CUDA replays it.
"""

from functools import partial
from types import ModuleType

from torch import Tensor
from torch.nn.functional import pad

from torchflow.dispatch import Target
from torchflow.kernels import Backend, BoundKernel, Laplacian, chain_kernels
from torchflow.kernels.matrix_polynomial import bind_product
from torchflow.kernels.recurrence_types import SquareMatrix
from torchflow.linalg import block_algebra
from torchflow.linalg.small_constants import MAX_WIDTH

# Of a pivot relative to its diagonal entry, in the two passes of orthonormalization
FIRST_MIN_PIVOT, SECOND_MIN_PIVOT = 1e-12, 0.25


class LobpcgWorkspace:
    """Blocks are (count, width, columns). A column that depends on earlier ones becomes zero.

    An iteration calls `update_vectors`, which writes `residual`, solves L `solution` = `residual`
    approximately, and calls `update_search`. The first one starts from a random `residual` instead.

    Attributes:
        x: the Ritz vectors, which are M-orthonormal.
        start: zeros, or initial vectors that the caller writes before the first iteration.
        statistics: (2, count, columns) the Ritz values, and the squared M-norms of the search
            directions, which are the parts of `solution` outside `x`.
    """

    def __init__(
        self,
        matrix: Laplacian,
        mass: Tensor | None,
        null_vector: Tensor,
        residual: Tensor,
        solution: Tensor,
        backend: Backend,
    ) -> None:
        count, width, num_columns = residual.shape
        self._matrix = SquareMatrix(matrix.adjacency, matrix.shift, is_laplacian=True)
        self._mass, self._backend = mass, backend
        self._residual, self._solution = residual, solution
        self.x = self._allocate_like(residual)
        self._grams = residual.new_empty(2, count, num_columns, num_columns)
        self.statistics = self._grams.diagonal(0, 2, 3)
        basis = residual.new_zeros(count, width, 1 + 3 * num_columns)
        basis[:, :, :1] = null_vector
        self._bind_steps(basis)

    def add_directions(self, block: Tensor) -> None:
        """Search also along the columns of `block`, which has no more than `x`."""
        num_columns = self.x.shape[2]
        first = 1 + 3 * num_columns
        if self._basis.shape[2] == first:
            self._bind_steps(pad(self._basis, (0, num_columns)))
        self._basis[:, :, first : first + block.shape[2]] = block

    def _bind_steps(self, basis: Tensor) -> None:
        """`basis` has the null vector, `x`, its last steps, the search and any added directions."""
        self._basis, blocks = basis, basis[:, :, 1:].split(self.x.shape[2], 2)
        self.start, self._steps, self._search = blocks[:3]
        is_fused = self._backend.target is Target.TRITON and basis.shape[2] <= MAX_WIDTH
        self._algebra = _import_triton_algebra() if is_fused else block_algebra
        steps = (
            chain_kernels([self._bind_ritz_step(), self._bind_residual(self._residual)]),
            self._bind_projection(self._solution),
        )
        self.update_vectors, self.update_search = (
            self._backend.capture_graph(step, basis.device) if is_fused else step for step in steps
        )

    def _allocate_like(self, like: Tensor) -> Tensor:
        return self._backend.allocate_buffer(like.shape, like.dtype, like.device)

    def _bind_multiplication(self, block: Tensor, out: Tensor) -> BoundKernel:
        return bind_product(self._matrix, block.flatten(0, 1), out.flatten(0, 1))

    def _bind_ritz_step(self) -> BoundKernel:
        """Orthonormalize the basis by Cholesky twice, the second time within the small problem."""
        algebra, basis, mass = self._algebra, self._basis, self._mass
        (count, _, size), num_columns = basis.shape, self.x.shape[2]
        block, product = self._allocate_like(basis), self._allocate_like(basis)
        gram, inverse_factor = basis.new_empty(2, count, size, size)
        transform = inverse_factor.mT[:, :, 1:]  # without the null vector
        half_projected = basis.new_empty(count, size, size - 1)
        projected = basis.new_empty(count, size - 1, size - 1)
        eigenvectors = basis.new_empty(count, num_columns, size - 1)
        rotation = basis.new_empty(count, size, num_columns)
        new = slice(1 + num_columns, None)
        return chain_kernels(
            [
                algebra.bind_gram(basis, basis, gram, mass),
                algebra.bind_inverse_factor(gram, inverse_factor, FIRST_MIN_PIVOT),
                algebra.bind_combination(basis, inverse_factor.mT, block),
                algebra.bind_gram(block, block, gram, mass),
                algebra.bind_inverse_factor(gram, inverse_factor, SECOND_MIN_PIVOT),
                self._bind_multiplication(block, product),
                algebra.bind_gram(block, product, gram),
                algebra.bind_combination(gram, transform, half_projected),
                algebra.bind_gram(transform, half_projected, projected),
                algebra.bind_lowest_eigenvectors(projected, eigenvectors),
                algebra.bind_combination(transform, eigenvectors.mT, rotation),
                algebra.bind_combination(block, rotation, self.x),
                algebra.bind_combination(block[:, :, new], rotation[:, new], self._steps),
                partial(self.start.copy_, self.x),
            ]
        )

    def _bind_residual(self, residual: Tensor) -> BoundKernel:
        """The product is computed again, since a combination would lose a tiny value's accuracy."""
        x, product, gram = self.x, self._allocate_like(self.x), self._grams[0]
        return chain_kernels(
            [
                self._bind_multiplication(x, product),
                self._algebra.bind_gram(x, product, gram),
                self._algebra.bind_combination(x, gram, residual, product, self._mass),
            ]
        )

    def _bind_projection(self, solution: Tensor) -> BoundKernel:
        """The part of `solution` within x is a rounding error that the solve has magnified."""
        algebra, search, (count, _, num_columns) = self._algebra, self._search, self.x.shape
        known = self._basis[:, :, : 1 + num_columns]
        overlap = known.new_empty(count, 1 + num_columns, num_columns)
        return chain_kernels(
            [
                algebra.bind_gram(known, solution, overlap, self._mass),
                algebra.bind_combination(known, overlap, search, solution),
                algebra.bind_gram(search, search, self._grams[1], self._mass),
            ]
        )


def _import_triton_algebra() -> ModuleType:
    from torchflow.linalg._triton import block_algebra as triton_algebra

    return triton_algebra

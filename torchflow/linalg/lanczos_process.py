"""The steps of the Lanczos process, in place, so that they can be replayed."""

from functools import partial
from weakref import proxy

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.dispatch import Target
from torchflow.kernels import Backend, Segments, matrix_polynomial
from torchflow.kernels.recurrence_types import SquareMatrix
from torchflow.linalg.linear_operator import Operator

REPLAYED_STEPS = 4  # in one graph; even, since the steps alternate between two buffers


class LanczosProcess:
    """A q_j = β_(j-1) q_(j-1) + α_j q_j + β_j q_(j+1), for each column of `block` as the start.

    There is no reorthogonalization: f(A) x and the extreme Ritz values do not need it. A column
    whose space is exhausted continues with q = 0, β = 0 and its last α, which adds no new extreme.

    Attributes:
        entries: the (2, k) α and β of the last step.
        is_replayed: whether `compute_entries` replays its steps, as for a `SquareMatrix` on CUDA.
    """

    @torch.no_grad()
    def __init__(self, operator: Operator | SquareMatrix, block: Tensor) -> None:
        self._basis = list(block.new_zeros(2, *block.shape))  # q_j and q_(j-1)
        self._residual = block.clone(memory_format=torch.contiguous_format)
        self._products = torch.empty_like(self._residual)
        backend, self.is_replayed = kernels.select_backend(block.device, block.numel()), False
        if isinstance(operator, SquareMatrix):
            backend = matrix_polynomial.select_block_backend(operator, block)
            operator = _bind_operator(operator, self._basis, self._residual)
            self.is_replayed = backend.target is Target.TRITON
        self._operator = operator

        state = block.new_zeros(8, block.shape[1], dtype=torch.float64)
        alpha, beta, self._scale, epsilon, self._dot, _, _, square = state
        self.entries, products, residual = state[:2], self._products, self._residual
        if self.is_replayed:  # torch's long sums allocate, which a capture must not
            rows = Segments(block.new_zeros(len(block), dtype=torch.int32), 1)
            self._sum_products = backend.bind_moments(products, rows, state[4:6, None])
            self._sum_squares = backend.bind_moments(residual, rows, state[6:, None])
        else:
            self._sum_products = partial(torch.sum, products, 0, dtype=state.dtype, out=self._dot)
            self._sum_squares = lambda: torch.sum(residual.double().square(), 0, out=square)
        backend = backend if backend.fuses_elementwise else Backend()
        self._update_scalars = backend.bind_elementwise(
            _compute_scalars,
            (self._dot, square, alpha, beta, self._scale, epsilon),
            (alpha, beta, self._scale),
        )
        self._sum_squares()
        self._update_scalars()  # which normalizes the start
        beta.zero_()
        epsilon.fill_(4 * torch.finfo(block.dtype).eps)
        self._round_entries = state.new_empty(REPLAYED_STEPS, *self.entries.shape)
        # A weak reference, so that the buffers are released without the garbage collector.
        record_round = partial(LanczosProcess._record_steps, proxy(self), self._round_entries)
        self._replay = backend.capture_graph(record_round, block.device)

    @torch.no_grad()
    def run_round(self) -> Tensor:
        """Take one step, and return q_j in a buffer that later steps overwrite."""
        self._basis.reverse()
        (current, previous), residual, dtype = self._basis, self._residual, self._residual.dtype
        torch.mul(residual, self._scale.to(dtype), out=current)
        beta = self.entries[1].to(dtype)
        torch.addcmul(self._operator(current), beta, previous, value=-1, out=residual)
        torch.mul(current, residual, out=self._products)
        self._sum_products()
        residual.addcmul_(self._dot.to(dtype), current, value=-1)
        self._sum_squares()
        self._update_scalars()
        return current

    def compute_entries(self, step_count: int) -> Tensor:
        """Take `step_count` steps, or a few more if replayed, and return their `entries`."""
        if not self.is_replayed:
            entries = self.entries.new_empty(step_count, *self.entries.shape)
            self._record_steps(entries)
            return entries
        rounds = []
        for _ in range(0, step_count, REPLAYED_STEPS):
            self._replay()
            rounds.append(self._round_entries.clone())
        return torch.cat(rounds)

    def _record_steps(self, entries: Tensor) -> None:
        for row in entries:
            self.run_round()
            row.copy_(self.entries)


def _compute_scalars(
    dot: Tensor, square: Tensor, alpha: Tensor, beta: Tensor, scale: Tensor, epsilon: Tensor
) -> tuple[Tensor, ...]:
    """Return the step's α and β, and the factor that normalizes the residual."""
    alpha, norm = torch.where(scale > 0, dot, alpha), square.sqrt()
    beta = torch.where(norm <= epsilon * (alpha.abs() + beta), 0.0, norm)
    return alpha, beta, torch.where(beta > 0, 1 / beta, 0.0)


def _bind_operator(matrix: SquareMatrix, inputs: list[Tensor], out: Tensor) -> Operator:
    """Return the product with `matrix` for each of the buffers `inputs`, written to `out`."""
    products = {x: matrix_polynomial.bind_product(matrix, x, out) for x in inputs}

    def multiply(x: Tensor) -> Tensor:
        products[x]()
        return out

    return multiply

"""A covering program with its packing dual, and the repairs that make any iterate feasible."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.errors import InputError
from torchflow.graph.tensors import as_tensor, find_first_row, infer_device
from torchflow.kernels import BoundKernel, chain_kernels
from torchflow.kernels.max_product import bind_max_product, compute_argmax_product
from torchflow.linalg.sparse_matrix import SparseMatrix

# The step count, and possibly infeasible x, y ≥ 0. A method yields the same two buffers each time.
Iterate = tuple[int, Tensor, Tensor]


def divide_or_zero(numerator: Tensor | float, denominator: Tensor) -> Tensor:
    """Return the quotient where `denominator` is positive, and 0 elsewhere."""
    return torch.where(denominator > 0, numerator / denominator, 0)


def as_columns(value: Any, name: str, row_count: int, device: torch.device) -> Tensor:
    """Return a scalar, (row_count,) or (row_count, k) `value` as finite float64 rows."""
    vector = as_tensor(value, name, device).detach().double()
    if vector.ndim > 2 or (vector.ndim and len(vector) != row_count) or 0 in vector.shape[1:]:
        raise InputError(
            f"{name} must have shape ({row_count},) or ({row_count}, k) to match A, "
            f"got {tuple(vector.shape)}"
        )
    rows = vector if vector.ndim else vector.expand(row_count)
    if row_count and not vector.isfinite().all():
        row = find_first_row(~rows.isfinite())
        raise InputError(f"{name}[{row}] is NaN or infinite; pass finite numbers")
    return rows


def check_program(A: Any, **vectors: tuple[Any, int]) -> tuple[SparseMatrix, list[Tensor], bool]:
    """Check non-negative input. Each vector comes with the axis of A that it must match.

    Returns A, the vectors as blocks with the same number of columns, and whether any was a batch.
    """
    device = infer_device(A, *(value for value, _ in vectors.values()))
    matrix = SparseMatrix.from_input(A, device=device)
    hint_text = "packing and covering need non-negative data. For mixed signs use lp.feasibility"
    if len(matrix.values) and matrix.values.min() < 0:
        raise InputError(f"A{matrix.locate_entry(matrix.values < 0)} is negative, and {hint_text}")
    blocks = []
    for name, (value, axis) in vectors.items():
        blocks.append(as_columns(value, name, matrix.shape[axis], device))
        if (is_negative := blocks[-1] < 0).any():
            raise InputError(f"{name}[{find_first_row(is_negative)}] is negative, and {hint_text}")
    batch_sizes = {block.shape[1] for block in blocks if block.ndim == 2}
    if len(batch_sizes - {1}) > 1:
        raise InputError(f"{', '.join(vectors)} have different batch sizes: {sorted(batch_sizes)}")
    batch_size = max(batch_sizes, default=1)
    blocks = [block[:, None] if block.ndim == 1 else block for block in blocks]
    blocks = [block.expand(-1, batch_size).contiguous() for block in blocks]
    return matrix, blocks, bool(batch_sizes)


def find_infeasible_row(A: SparseMatrix, b: Tensor) -> int | None:
    """Return the first row with a positive demand and no entries, or None."""
    is_infeasible = (A.csr.indptr.diff() == 0)[:, None] & (b > 0)
    return find_first_row(is_infeasible) if is_infeasible.any() else None


def compute_rounding_margin(A: SparseMatrix, dtype: torch.dtype) -> float:
    """Return a relative bound on the error of rounding x to `dtype` and of the sums in A x."""
    max_row_length = int(A.csr.indptr.diff().max()) if len(A.values) else 0
    sum_error = (max_row_length + 4) * torch.finfo(torch.float64).eps
    return sum_error + (2 + max_row_length**0.5) * torch.finfo(dtype).eps


@dataclass(frozen=True, eq=False)
class CoveringProgram:
    """min c·x with Ax ≥ b, x ≥ 0, and its dual max b·y with Aᵀy ≤ c, y ≥ 0, for k pairs (b, c).

    Zero-cost columns are presolved: `zero_cost_x` holds their values, and `b` is 0 in their rows.
    """

    A: SparseMatrix
    At: SparseMatrix
    b: Tensor
    c: Tensor
    zero_cost_x: Tensor

    @classmethod
    def from_arrays(cls, A: SparseMatrix, At: SparseMatrix, b: Tensor, c: Tensor) -> Self:
        zero_cost_x = torch.zeros_like(c)
        if not c.all():
            max_entry, column = compute_argmax_product(A.csr, (c == 0).double(), weighted=True)
            zero_cost_x.scatter_reduce_(0, column, divide_or_zero(b, max_entry), "amax")
            b = b.masked_fill(max_entry > 0, 0)
        return cls(A, At, b, c, zero_cost_x)

    @cached_property
    def backend(self) -> kernels.Backend:
        return kernels.select_backend(self.b.device, len(self.A.values) * self.b.shape[1])

    @cached_property
    def inverse_cost(self) -> Tensor:
        return self.backend.apply_elementwise(_invert_or_zero, self.c)[0]

    @cached_property
    def inverse_demand(self) -> Tensor:
        return self.backend.apply_elementwise(_invert_or_zero, self.b)[0]

    @cached_property
    def _cheapest_columns(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each row: the minimum cost of unit coverage, its column, and the x required."""
        max_entry, column = compute_argmax_product(self.A.csr, self.inverse_cost, weighted=True)
        inputs = max_entry, self.b, self.inverse_cost.gather(0, column)
        unit_cost, x_per_unit = self.backend.apply_elementwise(_compute_unit_cost, *inputs)
        return unit_cost, column, x_per_unit

    def compute_load(self, y: Tensor) -> Tensor:
        """Return Aᵀy / c, which is at most 1 for a feasible `y`."""
        return (self.At @ y).mul_(self.inverse_cost)

    def compute_coverage(self, x: Tensor) -> Tensor:
        """Return Ax / b, which for a feasible `x` is at least 1 where b > 0."""
        return (self.A @ x).mul_(self.inverse_demand)

    def bind_product(
        self,
        matrix: SparseMatrix,
        x: Tensor,
        formula: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        out: Tensor,
    ) -> BoundKernel:
        """out = `formula(matrix @ x, *inputs)`. `out` is not `x` or one of `inputs`."""
        multiply = self.backend.bind_spmm(matrix.csr, x, out)
        return chain_kernels(
            [multiply, self.backend.bind_elementwise(formula, [out, *inputs], [out])]
        )

    def bind_cover_repair(self, x: Tensor, out: Tensor, scratch: Tensor) -> BoundKernel:
        """out = x, with each row's deficit added to its cheapest column. `scratch` is like b."""
        _, column, x_per_unit = self._cheapest_columns
        return chain_kernels(
            [
                self.bind_product(self.A, x, _cover_deficit, [self.b, x_per_unit], scratch),
                lambda: out.zero_().scatter_reduce_(0, column, scratch, "amax").add_(x),
            ]
        )

    def bind_packing_repair(self, y: Tensor, out: Tensor, scratch: Tensor) -> BoundKernel:
        """out = y, with each row divided by its columns' largest load. `scratch` is like c."""
        return chain_kernels(
            [
                self.bind_product(self.At, y, _compute_load, [self.inverse_cost], scratch),
                bind_max_product(self.A.csr, scratch, out, weighted=False),
                self.backend.bind_elementwise(_divide_by_load, [y, out], [out]),
            ]
        )

    def create_initial_packing(self) -> Tensor:
        """Return a feasible y that is positive in every row with b > 0."""
        y, scratch = self._cheapest_columns[0], torch.empty_like(self.c)
        for _ in range(2):
            previous, y = y, torch.empty_like(y)
            self.bind_packing_repair(previous, y, scratch)()
        return y


def _invert_or_zero(values: Tensor) -> tuple[Tensor]:
    return (divide_or_zero(1, values),)


def _compute_unit_cost(max_entry: Tensor, b: Tensor, inverse_cost: Tensor) -> tuple[Tensor, Tensor]:
    unit_cost = torch.where(b > 0, divide_or_zero(1, max_entry), 0)
    return unit_cost, unit_cost * inverse_cost


def _cover_deficit(product: Tensor, b: Tensor, x_per_unit: Tensor) -> tuple[Tensor]:
    return (product.neg_().add_(b).clamp_min_(0).mul_(x_per_unit),)


def _compute_load(product: Tensor, inverse_cost: Tensor) -> tuple[Tensor]:
    return (product.mul_(inverse_cost),)


def _divide_by_load(y: Tensor, max_load: Tensor) -> tuple[Tensor]:
    return (divide_or_zero(y, max_load),)

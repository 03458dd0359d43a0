"""A square sparse matrix whose products with blocks are differentiable to any order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.errors import InputError
from torchflow.kernels import Csr, SparsityPattern, matrix_polynomial, recurrence_steps
from torchflow.kernels.recurrence_types import SquareMatrix
from torchflow.torch_compat import (
    NO_VMAP,
    are_kernel_inputs,
    call_detached,
    is_autograd_active,
    unpack_primals,
)


@dataclass(frozen=True, eq=False)
class SparseOperator:
    """The `SquareMatrix` with one of `values` for each entry of `pattern`, and `diagonal`.

    `is_symmetric` promises that the values are symmetric for all inputs of the autograd graph.
    `edge_count` says that `pattern` is that of a graph with so many edges, which Aᵀ then shares.
    """

    pattern: SparsityPattern
    values: Tensor
    diagonal: Tensor
    is_symmetric: bool = False
    is_laplacian: bool = False  # which implies `is_symmetric`
    edge_count: int | None = None

    @cached_property
    def matrix(self) -> SquareMatrix:
        """A in the kernels' format, without gradients."""
        return call_detached(self.create_matrix, self.values, self.diagonal)

    @cached_property
    def transposed_matrix(self) -> SquareMatrix:
        if self.is_symmetric:
            return self.matrix
        matrix, pattern = self.matrix, self._transposed_pattern
        values = call_detached(lambda _: gather(matrix.entries.values, pattern.edge), self.values)
        return SquareMatrix(pattern.with_values(values), matrix.diagonal)

    def create_matrix(self, values: Tensor, diagonal: Tensor) -> SquareMatrix:
        """Return the matrix with this pattern and other values, such as their tangents."""
        return SquareMatrix(self.pattern.with_values(values), diagonal, self.is_laplacian)

    def get_matrix(self, transpose: bool) -> SquareMatrix:
        return self.transposed_matrix if transpose else self.matrix

    def multiply(self, x: Tensor) -> Tensor:
        """Return A x for the float64 block `x`."""
        if not is_autograd_active(x, self.values, self.diagonal):
            return matrix_polynomial.apply_matrix(self.matrix, x)
        return ProductFunction.apply(x, self.values, self.diagonal, self, False)

    def compute_gradients(self, y: Tensor, x: Tensor, transpose: bool) -> Sequence[Tensor]:
        """Return the gradients of Σ yᵀAx, or of Σ yᵀAᵀx, in `values` and `diagonal`."""
        y, x = (x, y) if transpose else (y, x)
        if are_kernel_inputs(y, x):
            gradient = matrix_polynomial.multiply_sampled(self.matrix, y, x)
        else:
            gradient = recurrence_steps.compute_sampled_product(self._traceable_matrix, y, x)
        return gradient.split([len(self.values), len(x)])

    def multiply_tangent(self, tangents: Sequence[Tensor], x: Tensor, transpose: bool) -> Tensor:
        """Return A x, or Aᵀx, with the `tangents` in place of `values` and `diagonal`."""
        rows, columns = list_entries(self.pattern)[:: -1 if transpose else 1]
        entries = Csr(self.pattern.indptr, columns, tangents[0], len(x), {"rows": rows})
        matrix = SquareMatrix(entries, tangents[1], self.is_laplacian)
        return recurrence_steps.compute_product(matrix, x)

    def restore_entry_order(self, values: Tensor) -> Tensor:
        """Map `values` for the entries of `transposed_matrix` to those of `pattern`."""
        if self.is_symmetric:
            return values  # opposite entries have the same derivative in the inputs
        return torch.empty_like(values).scatter_(0, self._transposed_pattern.edge.long(), values)

    @property
    def _traceable_matrix(self) -> SquareMatrix:
        """`matrix`, with indices that autograd may save even if inference mode has cached them."""
        rows, columns = (each.clone() for each in list_entries(self.pattern))
        entries = Csr(self.pattern.indptr, columns, self.values, len(self.diagonal), {"rows": rows})
        return SquareMatrix(entries, self.diagonal, self.is_laplacian)

    @property
    def _transposed_pattern(self) -> SparsityPattern:
        """The pattern of Aᵀ, whose `edge` is the index of each entry in `pattern`."""
        plans = self.pattern.plans
        if "transpose" not in plans:
            plans["transpose"] = call_detached(self._create_transposed_pattern, self.diagonal)
        return plans["transpose"]

    def _create_transposed_pattern(self, diagonal: Tensor) -> SparsityPattern:
        pattern, (rows, columns) = self.pattern, list_entries(self.pattern)
        if self.edge_count is None:
            return group_entries(columns, rows, len(diagonal))
        entries, edges = torch.arange(len(rows), device=rows.device), pattern.edge.long()
        pair_sums = entries.new_zeros(self.edge_count).index_add_(0, edges, entries)
        opposite = pair_sums.index_select(0, edges).sub_(entries).int()
        return SparsityPattern(pattern.indptr, pattern.indices, opposite, pattern.plans.copy())


def group_entries(rows: Tensor, columns: Tensor, size: int) -> SparsityPattern:
    """Return the pattern of the entries at `rows` and `columns`. Its `edge` is their order."""
    groups = kernels.select_backend(rows.device, len(rows)).group_items(rows, size)
    indices = columns.int().index_select(0, groups.members)
    return SparsityPattern(groups.indptr, indices, groups.members)


def list_entries(pattern: SparsityPattern) -> tuple[Tensor, Tensor]:
    """Return the row and the column of each entry."""
    structure = pattern.with_values(pattern.indices)
    return call_detached(lambda _: structure.rows, pattern.indptr), pattern.indices


def gather(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[index]`, differentiably."""
    if is_autograd_active(values):
        # Autograd cannot save an index that was cached in inference mode, and int64 is faster.
        return values.index_select(0, index.to(torch.int64, copy=index.is_inference()))
    return kernels.select_backend(values.device, len(index)).gather_values(values, index)


class ProductFunction(torch.autograd.Function):
    """y = Ax, or y = Aᵀx."""

    @staticmethod
    def forward(
        x: Tensor, values: Tensor, diagonal: Tensor, operator: SparseOperator, transpose: bool
    ) -> Tensor:
        if not are_kernel_inputs(x):
            return recurrence_steps.compute_product(operator.get_matrix(transpose), x)
        return matrix_polynomial.apply_matrix(operator.get_matrix(transpose), x).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, *matrix, ctx.operator, ctx.transpose = inputs
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, *matrix)
        ctx.save_for_forward(x, *matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *matrix = ctx.saved_tensors
        x_gradient = ProductFunction.apply(gradient, *matrix, ctx.operator, not ctx.transpose)
        if x is None:
            return x_gradient, None, None, None, None
        return x_gradient, *ctx.operator.compute_gradients(gradient, x, ctx.transpose), None, None

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, *tangents: Tensor) -> Tensor:
        with unpack_primals(ctx) as (x, *matrix):
            product = ProductFunction.apply(x_dot, *matrix, ctx.operator, ctx.transpose)
            return product + ctx.operator.multiply_tangent(tangents, x, ctx.transpose)

    @classmethod
    def vmap(cls, _: Any, axes: tuple[int | None, ...], x: Tensor, *arguments: Any) -> Any:
        """Merge the mapped axis of `x` into its columns."""
        if axes[0] is None or any(axis is not None for axis in axes[1:]):
            raise InputError(NO_VMAP)
        x = x.movedim(axes[0], 1)
        return cls.apply(x.flatten(1), *arguments).view(x.shape), 1


def backpropagate_by_recomputing(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor
) -> list[Any]:
    """Return each input's gradient or None, for a `backward` that autograd may differentiate."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [each.view_as(each) for each in inputs]  # one input may depend on another
        tracked = [each for each in aliases if each.requires_grad]
        output = function(*aliases)
    options = {"create_graph": create_graph, "allow_unused": True}
    gradients = iter(torch.autograd.grad(output, tracked, gradient, **options))
    return [next(gradients) if each.requires_grad else None for each in aliases]

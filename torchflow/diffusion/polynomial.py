"""Polynomials in a sparse matrix, times a block, differentiable to any order."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchflow.kernels import matrix_polynomial
from torchflow.kernels.matrix_polynomial import Report
from torchflow.kernels.recurrence_types import get_recurrence_factors
from torchflow.linalg.sparse_operator import SparseOperator, backpropagate_by_recomputing
from torchflow.torch_compat import are_kernel_inputs, is_autograd_active, is_transform_active

Multiply = Callable[[Tensor], Tensor]


def ignore_progress(fraction: float) -> None:
    """Discard a report."""


def apply_polynomials(
    operator: SparseOperator,
    x: Tensor,
    coefficients: Tensor,
    report: Report,
    *,
    chebyshev: bool = True,
) -> Tensor:
    """Return the (p, n, k) sums Σ_j c_j T_j(A) x, or Σ_j c_j Aʲ x.

    `coefficients` is (p, k, terms), or (p, 1, terms) for equal columns.
    """
    inputs = x, coefficients.movedim(2, 0), operator.values, operator.diagonal
    if is_transform_active(*inputs):
        return apply_recurrence(operator.multiply, x, coefficients, report, chebyshev=chebyshev)
    if not is_autograd_active(*inputs):
        detached = x.detach(), inputs[1].detach()
        return matrix_polynomial.apply_polynomials(operator.matrix, *detached, chebyshev, report)
    return _PolynomialFunction.apply(*inputs, operator, chebyshev, report)


def apply_recurrence(
    multiply: Multiply, x: Tensor, coefficients: Tensor, report: Report, *, chebyshev: bool = True
) -> Tensor:
    """Compute `apply_polynomials` in operations that autograd records, for any `multiply`."""
    first, *rest = coefficients[:, None].unbind(3)
    sums, previous, term = first * x, x, x
    for j, coefficient in enumerate(rest):
        a, b = get_recurrence_factors(j, chebyshev)
        product = multiply(term)
        previous, term = term, torch.add(b * previous, product, alpha=a) if b else product
        sums = torch.addcmul(sums, coefficient, term)
        report((j + 1) / len(rest))
    return sums


class _PolynomialFunction(torch.autograd.Function):
    """The fused recurrence, with the (terms, p, k) coefficients of `matrix_polynomial`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, coefficients, *_, operator, ctx.chebyshev, report = inputs
        terms: list[Tensor] | None = [] if any(ctx.needs_input_grad[1:]) else None
        sums = matrix_polynomial.apply_polynomials(
            operator.matrix, x.detach(), coefficients.detach(), ctx.chebyshev, report, terms
        )
        ctx.operator = operator
        ctx.save_for_backward(*inputs[:4], *terms or ())
        return sums.detach()  # a pooled buffer is a view, which could not be modified in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, coefficients, values, diagonal, *terms = ctx.saved_tensors
        operator, needs_gradient = ctx.operator, ctx.needs_input_grad

        def recompute_sums(x: Tensor, series: Tensor, values: Tensor, diagonal: Tensor) -> Tensor:
            multiply = replace(operator, values=values, diagonal=diagonal).multiply
            series = series.movedim(0, 2)
            return apply_recurrence(multiply, x, series, ignore_progress, chebyshev=ctx.chebyshev)

        if torch.is_grad_enabled() or not are_kernel_inputs(gradient):
            inputs = x, coefficients, values, diagonal
            return *backpropagate_by_recomputing(recompute_sums, inputs, gradient), *[None] * 3
        if not terms:
            parts = (
                matrix_polynomial.apply_polynomials(
                    operator.transposed_matrix, block, series, ctx.chebyshev, ignore_progress
                )[0]
                for block, series in zip(gradient, coefficients.detach().split(1, 1), strict=True)
            )
            return sum(parts, next(parts)), *[None] * 6
        gradients = matrix_polynomial.compute_polynomial_gradients(
            (operator.matrix, operator.transposed_matrix),
            *(terms, coefficients.detach(), ctx.chebyshev, gradient),
            needs_coefficients=needs_gradient[1],
            needs_matrix=any(needs_gradient[2:]),
        )
        entries = gradients.transposed_entries
        entries = None if entries is None else operator.restore_entry_order(entries)
        return gradients.x, gradients.coefficients, entries, gradients.diagonal, *[None] * 3

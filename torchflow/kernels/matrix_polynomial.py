"""Products of float64 blocks of any width with a sparse matrix, and with polynomials in it.

The functions of `recurrence_steps` define the primitives. This module chooses their version, splits
a block into panels of columns, and replays the steps.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.dispatch import Target
from torchflow.kernels import recurrence_steps
from torchflow.kernels.backend import Backend
from torchflow.kernels.recurrence_types import Adjoint, Recurrence, SquareMatrix
from torchflow.kernels.sparse_types import BoundKernel, Laplacian, chain_kernels

type Report = Callable[[float], object]  # receives the completed fraction
MIN_REPLAYED_STEPS = 16  # fewer are launched faster than they are captured


class PolynomialGradients(NamedTuple):
    x: Tensor
    coefficients: Tensor | None
    transposed_entries: Tensor | None
    diagonal: Tensor | None


def apply_laplacian(matrix: Laplacian, x: Tensor) -> Tensor:
    """Return `matrix` @ `x`."""
    return apply_matrix(SquareMatrix(matrix.adjacency, matrix.shift, is_laplacian=True), x)


def apply_matrix(matrix: SquareMatrix, x: Tensor) -> Tensor:
    """Return `matrix` @ `x`."""
    out = select_block_backend(matrix, x).allocate_buffer(x.shape, x.dtype, x.device)
    bind_product(matrix, x.contiguous(), out)()
    return out


def bind_product(matrix: SquareMatrix, x: Tensor, out: Tensor) -> BoundKernel:
    """out = `matrix` @ `x`."""
    return _select_steps(select_block_backend(matrix, x)).bind_product(matrix, x, out)


def optimize_layout(matrix: SquareMatrix, x: Tensor) -> SquareMatrix:
    """Return `matrix` in the fastest layout for many products with blocks of the shape of `x`."""
    backend = select_block_backend(matrix, x)
    if backend.target is Target.CPU_COMPILED and x.shape[1] == 1:
        return _select_steps(backend).attach_slices(matrix)
    return matrix


def multiply_sampled(matrix: SquareMatrix, y: Tensor, x: Tensor) -> Tensor:
    """Return the gradient of Σ yᵀAx in the entries of A, followed by that in its diagonal."""
    out = x.new_zeros(matrix.entries.num_entries + len(x))
    steps = _select_steps(select_block_backend(matrix, x))
    steps.bind_sampled_product(matrix, y.contiguous(), x.contiguous(), out)()
    return out


def apply_polynomials(
    matrix: SquareMatrix,
    x: Tensor,
    coefficients: Tensor,
    chebyshev: bool,
    report: Report,
    saved_terms: list[Tensor] | None = None,
) -> Tensor:
    """Return the (p, n, k) sums Σ_j c_j T_j(A) x, or Σ_j c_j Aʲ x.

    `coefficients` is (degree + 1, p, k), or (degree + 1, p, 1) for equal columns. The list
    `saved_terms` receives what `compute_polynomial_gradients` needs: the last two terms of
    Chebyshev's recurrence, which is stable in reverse, or else all the powers.
    """
    panels = _Panels(matrix, x)
    slot_count = 2 if saved_terms is None or chebyshev else max(2, len(coefficients))
    buffers = panels.allocate_panels(slot_count * (1 if saved_terms is None else panels.count))
    term_buffers, sums = buffers.split(slot_count), panels.allocate_panels(coefficients.shape[1])
    out = panels.allocate_output(sums)
    if saved_terms is not None:
        saved_terms.extend(term_buffers)
    for (columns, report_panel), terms in zip(panels.iterate(report), cycle(term_buffers)):
        series = panels.select_coefficients(coefficients, columns)
        torch.mul(series[0, :, None], _load_panel(terms[0], x[:, columns]), out=sums)
        recurrence = Recurrence(matrix, chebyshev, series, terms, sums)
        step = panels.steps.bind_recurrence(recurrence)
        repeat_step(step, recurrence.degree, panels.backend, x.device, report_panel)
        _store_panel(out, columns, sums)
    return out


def compute_polynomial_gradients(
    matrices: tuple[SquareMatrix, SquareMatrix],
    saved_terms: Sequence[Tensor],
    coefficients: Tensor,
    chebyshev: bool,
    gradient: Tensor,
    *,
    needs_coefficients: bool,
    needs_matrix: bool,
) -> PolynomialGradients:
    """Backpropagate `gradient` through `apply_polynomials`, where `matrices` is (A, Aᵀ)."""
    matrix, transposed = matrices
    panels, entry_count = _Panels(matrix, gradient[0]), matrix.entries.num_entries
    adjoints, sums = panels.allocate_panels(2), panels.allocate_panels(len(gradient))
    reversed_terms = panels.allocate_panels(2) if chebyshev else None  # backward may run again
    x_gradient = panels.allocate_output(adjoints[0])
    shape = *coefficients.shape[:2], panels.width
    parts_shape = panels.steps.count_partial_sums(len(adjoints[0]), shape), *shape
    matrix_gradient = sums.new_zeros(entry_count + len(x_gradient)) if needs_matrix else None
    panel_gradients = []
    for (columns, _), terms in zip(panels.iterate(lambda _: None), saved_terms, strict=True):
        recurrence = Recurrence(
            matrix,
            chebyshev,
            panels.select_coefficients(coefficients, columns),
            terms if reversed_terms is None else reversed_terms.copy_(terms),
            _load_panel(sums, gradient[..., columns]),
        )
        parts = sums.new_zeros(parts_shape) if needs_coefficients else None
        adjoint = Adjoint(transposed, adjoints.zero_(), matrix_gradient, parts)
        step = panels.steps.bind_adjoint_recurrence(recurrence, adjoint)
        repeat_step(step, len(coefficients), panels.backend, sums.device)
        _store_panel(x_gradient, columns, adjoints[0])
        if parts is not None:
            panel_gradients.append(parts.sum(0)[..., : columns.stop - columns.start])
    coefficient_gradient = None
    if needs_coefficients:
        coefficient_gradient = torch.cat(panel_gradients, 2).sum_to_size(coefficients.shape)
    if matrix_gradient is None:
        return PolynomialGradients(x_gradient, coefficient_gradient, None, None)
    entries, diagonal = matrix_gradient[:entry_count], matrix_gradient[entry_count:]
    return PolynomialGradients(x_gradient, coefficient_gradient, entries, diagonal)


def repeat_step(
    step: BoundKernel,
    step_count: int,
    backend: Backend,
    device: torch.device,
    report: Report = lambda _: None,
) -> None:
    """Call `step`, whose launches repeat with period 2, `step_count` times."""
    round_length = 1
    if backend.target is Target.TRITON and step_count >= MIN_REPLAYED_STEPS:
        round_length = 2 * round(math.sqrt(step_count) / 2)  # captured plus replayed is least
        chain_kernels([step] * (step_count % round_length))()
        step = backend.capture_graph(chain_kernels([step] * round_length), device)
    round_count = step_count // round_length
    for index in range(round_count):
        step()
        report((index + 1) / round_count)


def select_block_backend(matrix: SquareMatrix, x: Tensor) -> Backend:
    """Return the backend for products of `matrix` with blocks of the shape of `x`."""
    if not x.numel():
        return Backend()
    return kernels.select_backend(x.device, matrix.entries.num_entries * (1 + x.shape[1] // 8))


def _select_steps(backend: Backend) -> ModuleType:
    if backend.target is Target.CPU_COMPILED:
        from torchflow.kernels._numba import recurrence_steps as compiled_steps

        return compiled_steps
    if backend.target is Target.TRITON:
        from torchflow.kernels._triton import recurrence_steps as triton_steps

        return triton_steps
    return recurrence_steps


class _Panels:
    """The ranges of columns of a block, each of which takes all steps while it is in the cache."""

    def __init__(self, matrix: SquareMatrix, x: Tensor) -> None:
        self.backend, self._block = select_block_backend(matrix, x), x
        self.steps = _select_steps(self.backend)
        self.width: int = self.steps.get_panel_width(x.shape[1])
        self.count = math.ceil(x.shape[1] / self.width) if self.width else 1

    def iterate(self, report: Report) -> Iterator[tuple[slice, Report]]:
        """Yield each panel's columns, and the function that reports its completed fraction."""

        def report_panel(index: int, fraction: float) -> None:
            report((index + fraction) / self.count)

        for index in range(self.count):
            stop = min((index + 1) * self.width, self._block.shape[1])
            yield slice(index * self.width, stop), partial(report_panel, index)

    def allocate_panels(self, count: int) -> Tensor:
        shape = count, len(self._block), self.width
        return self.backend.allocate_buffer(shape, self._block.dtype, self._block.device)

    def allocate_output(self, panel: Tensor) -> Tensor:
        """Return a tensor like `panel` with all columns, which is `panel` if that has them."""
        shape = *panel.shape[:-1], self._block.shape[1]
        is_complete = shape == panel.shape
        return (
            panel if is_complete else self.backend.allocate_buffer(shape, panel.dtype, panel.device)
        )

    def select_coefficients(self, coefficients: Tensor, columns: slice) -> Tensor:
        if coefficients.shape[2] == 1 or self.width == self._block.shape[1]:
            return coefficients.contiguous()
        panel = coefficients.new_empty(*coefficients.shape[:2], self.width)
        return _load_panel(panel, coefficients[..., columns])


def _load_panel(panel: Tensor, values: Tensor) -> Tensor:
    """Copy `values` to the first columns of `panel`, and set the others to 0."""
    column_count = values.shape[-1]
    panel[..., :column_count] = values
    if column_count < panel.shape[-1]:
        panel[..., column_count:] = 0
    return panel


def _store_panel(out: Tensor, columns: slice, panel: Tensor) -> None:
    if out.shape != panel.shape:
        out[..., columns] = panel[..., : columns.stop - columns.start]

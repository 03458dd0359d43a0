"""Functions of a Laplacian by its components' eigenvectors, for filters that are not smooth."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.diffusion.normalized_laplacian import NormalizedLaplacian
from torchflow.diffusion.polynomial import Report
from torchflow.errors import InputError
from torchflow.linalg.sparse_operator import list_entries
from torchflow.torch_compat import call_detached

MAX_NODES = 4096  # of a component
DIFFERENCE_STEP = 1e-6  # for the filter's slope, relative to the bound on the eigenvalues
ZERO_THRESHOLD = 1e-14  # relative to a component's largest eigenvalue

type Filters = Callable[[Tensor], Tensor]  # from (q,) eigenvalues to (p, k or 1, q) values


def apply_filters(
    laplacian: NormalizedLaplacian, evaluate: Filters, x: Tensor, report: Report
) -> Tensor | None:
    """Return f(N) x as (p, n, k), or None if a component has over `MAX_NODES` nodes."""
    pattern, is_walk = laplacian.operator.pattern, laplacian.normalization == "random_walk"
    backend = kernels.select_backend(x.device, len(pattern.indices))
    # An edge of weight 0 has a gradient, so it stays within a component.
    ones = laplacian.mass.new_ones(len(pattern.indices))
    components = call_detached(
        lambda ones: backend.label_components(pattern.with_values(ones)), ones
    )
    sizes = components.count_items()
    if len(sizes) and int(sizes.max()) > MAX_NODES:
        return None
    symmetric = NormalizedLaplacian(laplacian.operator, "symmetric") if is_walk else laplacian
    operator = symmetric.create_affine_operator(1.0, 0.0)
    rows, columns = (each.long().clone() for each in list_entries(pattern))
    values, diagonal = operator.values, operator.diagonal
    if operator.is_laplacian:
        values, diagonal = -values, diagonal.index_add(0, rows, values)
    scale = laplacian.sqrt_mass ** (-1 if laplacian.transposed else 1) if is_walk else 1.0
    x, ranks, size_classes = x / scale, components.rank_items(), sizes.double().log2().ceil()
    result = x.new_zeros(len(evaluate(values.new_zeros(1))), *x.shape) + values[:0].sum()
    distinct_classes = size_classes.unique()
    for done_count, size_class in enumerate(distinct_classes, 1):
        is_member = size_classes == size_class
        count, width = int(is_member.sum()), int(sizes[is_member].max())
        has_slot = components.broadcast(is_member)
        slots = components.broadcast(is_member.cumsum(0) - 1) * width + ranks
        nodes, entries = has_slot.nonzero()[:, 0], has_slot[rows].nonzero()[:, 0]
        index = (
            slots[torch.cat((rows[entries], nodes))],
            ranks[torch.cat((columns[entries], nodes))],
        )
        matrices = values.new_zeros(count * width, width).index_put(
            index, torch.cat((values[entries], diagonal[nodes])), accumulate=True
        )
        blocks = x.new_zeros(count * width, x.shape[1]).index_copy(0, slots[nodes], x[nodes])
        matrices, blocks = (each.unflatten(0, (count, width)) for each in (matrices, blocks))
        filtered = _filter_batch(matrices, blocks, evaluate, laplacian.max_eigenvalue_bound)
        result = result.index_add(1, nodes, filtered.flatten(1, 2)[:, slots[nodes]])
        report(done_count / len(distinct_classes))
    return result * scale


def _filter_batch(matrices: Tensor, x: Tensor, evaluate: Filters, bound: float) -> Tensor:
    """Return f(A) x as (p, count, width, k), for (count, width, width) symmetric `matrices`."""
    eigenvalues, vectors = torch.linalg.eigh(matrices.detach())
    eigenvalues = eigenvalues * (eigenvalues > ZERO_THRESHOLD * eigenvalues[:, -1:])

    def evaluate_batch(points: Tensor) -> Tensor:
        return evaluate(points.flatten()).unflatten(2, points.shape).movedim(1, 3)

    responses, step = evaluate_batch(eigenvalues), DIFFERENCE_STEP * bound
    if not responses.isfinite().all():
        raise InputError("function is not finite at an eigenvalue; rescale or shift it")
    with torch.no_grad():
        lower, upper = (eigenvalues - step).clamp(min=0), (eigenvalues + step).clamp(max=bound)
        slopes = (evaluate_batch(upper) - evaluate_batch(lower)) / (upper - lower)[..., None]
    return _FilterFunction.apply(matrices, x, responses, eigenvalues, vectors, slopes, step)


class _FilterFunction(torch.autograd.Function):
    """V diag(responses) Vᵀ x. Unlike `eigh`, it has a gradient at repeated eigenvalues."""

    generate_vmap_rule = True

    @staticmethod
    def forward(_: Tensor, x: Tensor, responses: Tensor, *constants: Any) -> Tensor:
        vectors = constants[1]
        return vectors @ (responses * (vectors.mT @ x))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.step = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        step = ctx.step if ctx.needs_input_grad[0] else None
        return *_GradientFunction.apply(gradient, *ctx.saved_tensors, step), *[None] * 4


class _GradientFunction(torch.autograd.Function):
    """The formula of Daleckii and Krein, with the divided differences of the responses."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, matrices: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
        x, responses, eigenvalues, vectors, slopes, step = inputs
        left, right = vectors.mT @ gradient, vectors.mT @ x
        x_gradient = vectors @ (responses * left).sum(0)
        response_gradient = (left * right).sum_to_size(responses.shape)
        if step is None:
            return torch.zeros_like(matrices), x_gradient, response_gradient
        gaps = eigenvalues[:, :, None] - eigenvalues[:, None, :]
        quotients = ((responses * left) @ right.mT - left @ (responses * right).mT).sum(0) / gaps
        limits = ((slopes * left) @ right.mT + left @ (slopes * right).mT).sum(0) / 2
        core = limits.where(gaps.abs() < step, quotients)
        return vectors @ core @ vectors.mT, x_gradient, response_gradient

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise InputError(
            "a function that is not smooth has no second derivatives; use a smooth one"
        )

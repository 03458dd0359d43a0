"""`compute_log_determinant`: argument checks, and the choice of a method for each component."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchflow.dispatch import Target, select_target
from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.electrical.sketch import MAX_PROJECTIONS
from torchflow.electrical.solver import check_shift
from torchflow.electrical.units import cast_result
from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError, InputError
from torchflow.gaussian.adjoint import attach_gradients
from torchflow.gaussian.components import ComponentSet
from torchflow.gaussian.dense import iterate_dense_values
from torchflow.gaussian.quadrature import evaluate_by_quadrature
from torchflow.gaussian.sparse import evaluate_by_factorization
from torchflow.graph import GraphInput
from torchflow.kernels import Segments
from torchflow.progress import Callback, Progress
from torchflow.torch_compat import is_autograd_active
from torchflow.validation import check_count, check_seed, check_tolerance

MIN_EPS = 1e-6  # of an estimate, whose integration rule is within 1e-7
# The largest dense component, and the entries of a dense batch.
DENSE_LIMITS = {Target.CPU_INTERPRETED: (1024, 2**22), Target.CPU_COMPILED: (128, 2**22)}
DEVICE_DENSE_LIMITS = 4096, 2**26


@dataclass(frozen=True, eq=False)
class LogDeterminant:
    """A log-determinant with its measured error.

    Attributes:
        value: as from `compute_log_determinant`.
        error: float64, in the shape of `value`. It is 0 where that is exact, and otherwise bounds
            its absolute error with probability 0.99.
    """

    value: Tensor
    error: Tensor

    def __repr__(self) -> str:
        if self.value.ndim:
            return f"LogDeterminant(shape={tuple(self.value.shape)})"
        return f"LogDeterminant(value={self.value.item():.10g}, error={self.error.item():.2g})"


@entry_point
def compute_log_determinant(
    g: Any,
    *,
    weight: Any = None,
    shift: Any = None,
    eps: float = 1e-3,
    projections: int = 32,
    seed: int = 0,
    callback: Callback | None = None,
) -> Tensor:
    """Return the sum of the logarithms of the non-zero eigenvalues of L + diag(shift).

    Values and gradients are exact where a factorization is cheap: on components of a few thousand
    nodes, and on the CPU also on large ones with small separators, such as images and meshes.
    Elsewhere they are estimated, and `torchflow.gaussian.estimate_log_determinant` also returns
    the measured error.

    Args:
        g: a `Graph`, or any input that converts to one.
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        shift: each node's conductance to ground, >= 0: a number, (n,) or (n, k). Default None.
        eps: with probability 0.99, an estimate's absolute error is at most `eps` times the number
            of nodes. Default 1e-3.
        projections: the number of solves for an estimate's gradient. Each entry is unbiased, with
            a relative standard deviation of at most √(2 / projections). Default 32.
        seed: the seed of an estimate. Default 0.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        A scalar, with an axis for the graphs of a batch and then one for k columns.

    Raises:
        ConvergenceError: if a component can be neither factorized nor estimated within `eps`.

    >>> triangle = Graph.from_edges([0, 1, 2], [1, 2, 0])  # the eigenvalues are 0, 3 and 3
    >>> round(compute_log_determinant(triangle).exp().item(), 4)
    9.0
    """
    return estimate_log_determinant(
        g,
        weight=weight,
        shift=shift,
        eps=eps,
        projections=projections,
        seed=seed,
        callback=callback,
    ).value


@entry_point
def estimate_log_determinant(
    g: Any,
    *,
    weight: Any = None,
    shift: Any = None,
    eps: float = 1e-3,
    projections: int = 32,
    seed: int = 0,
    callback: Callback | None = None,
) -> LogDeterminant:
    """Return the result of `compute_log_determinant` as `value`, with its measured `error`.

    `g`, `weight`, `shift`, `eps`, `projections`, `seed` and `callback` are as in that function.
    """
    eps, seed = check_tolerance(eps, "eps"), check_seed(seed)
    projections = check_count(projections, "projections", 1, MAX_PROJECTIONS)
    graph_input = GraphInput.from_input(g, weight)
    checked_shift = check_shift(graph_input, shift)
    operator = LaplacianOperator(graph_input.graph, graph_input.weight, checked_shift)
    components, unit = ComponentSet.from_operator(operator)
    value, error = _evaluate_components(components, eps, projections, seed, callback)
    if not value.detach().isfinite().all():
        raise InputError(
            "the weights and shifts of a component span more than the range of float64; remove "
            "its lightest edges, or set its smallest shifts to 0"
        )
    if callback:
        callback(Progress(operator.num_nodes, 1.0))

    value = value + (components.sizes - (~components.is_grounded).long()) * unit.log()
    batch = operator.batch
    problems = Segments(components.nodes.max(batch.node_problems.label), batch.num_problems)
    value, error = (batch.unstack_problems(problems.sum(each)) for each in (value, error))
    dtype = graph_input.get_result_dtype(shift)
    return LogDeterminant(cast_result(value, dtype, "the log-determinant"), error)


def _evaluate_components(
    components: ComponentSet, eps: float, projections: int, seed: int, callback: Callback | None
) -> tuple[Tensor, Tensor]:
    """Return each component's value and error, by the first method that applies to it."""
    weight, shift = components.weight, components.shift
    target = select_target(weight.device, 2 * len(weight), detached=True)
    max_dense_size, max_entries = DENSE_LIMITS.get(target, DEVICE_DENSE_LIMITS)
    # Zeros that depend on the inputs, so that an empty graph's result has a gradient.
    value = (weight[:0].sum() + shift[:0].sum()).expand(components.nodes.size)
    error, is_pending = torch.zeros_like(value), torch.ones_like(value, dtype=torch.bool)
    for ids, dense_values in iterate_dense_values(components, max_dense_size, max_entries):
        value, is_pending = (
            value.index_copy(0, ids, dense_values),
            is_pending.index_fill(0, ids, False),
        )
    if not len(ids := is_pending.nonzero()[:, 0]):
        return value, error

    large, needs_gradients = components.select_components(ids), is_autograd_active(weight, shift)
    factorize = partial(evaluate_by_factorization, needs_gradients=needs_gradients)
    estimate = partial(
        evaluate_by_quadrature,
        needs_gradients=needs_gradients,
        eps=eps,
        projections=projections,
        seed=seed,
        callback=callback,
    )
    methods = [partial(large.call_detached, factorize, on_cpu=True)]
    if eps >= MIN_EPS:
        # On a device, the CPU's factorization is a last resort, except at extreme weight ratios.
        prefers_exact = target.is_cpu or int(large.sizes.max()) <= max_dense_size
        methods.insert(int(prefers_exact), partial(large.call_detached, estimate))
    for method in methods:
        if evaluation := method():
            value = value.index_copy(0, ids, attach_gradients(large, evaluation))
            return value, error.index_copy(0, ids, evaluation.error.to(error.device))
    raise ConvergenceError(
        f"a component of {int(large.sizes.max())} nodes is too large to factorize, and its "
        f"estimate does not reach eps={eps:g}; increase eps or shift, or narrow the range of weight"
    )

"""Exact log-determinants by the sparse Cholesky factorization, on the CPU."""

import math

import torch

from torchflow.gaussian.components import ComponentSet, Evaluation
from torchflow.kernels import select_backend


def evaluate_by_factorization(
    components: ComponentSet, *, needs_gradients: bool
) -> Evaluation | None:
    """Return exact values, or None if every order of elimination leaves too much fill-in."""
    from torchflow.linalg.direct._numba.cholesky import analyze_exact_order
    from torchflow.linalg.direct.cholesky import Cholesky

    operator, nodes, is_singular = components.operator, components.nodes, ~components.is_grounded
    if (structure := analyze_exact_order(operator.adjacency)) is None:
        return None
    backend = select_backend(operator.edges.device, operator.adjacency.num_entries)
    factorization = Cholesky.from_structure(operator.matrix, structure, backend)
    inverse_pivot = factorization.inverse_pivot.index_select(0, structure.inverse_permutation)
    is_zero = inverse_pivot == 0
    value = components.sizes.double().log() * is_singular
    value -= nodes.sum(inverse_pivot.masked_fill_(is_zero, 1).log_())
    value.masked_fill_(nodes.sum(is_zero.long()) != is_singular, -math.inf)  # a pivot underflowed
    gradients = None
    if needs_gradients:
        gradients = factorization.convert_to_resistances(operator.pattern, len(operator.weight))
    return Evaluation(value, torch.zeros_like(value), gradients)

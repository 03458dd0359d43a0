"""Rescale extreme weights by powers of two, so that degrees and their reciprocals stay finite."""

import math

import torch
from torch import Tensor

from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.errors import InputError
from torchflow.torch_compat import call_detached

MAX_EXPONENT = 200  # weights from 2^-200 to 2^200 are not rescaled
MIN_EXPONENT = -1000  # of a rescaled weight, so that it is not subnormal


def rescale_by_maximum(operator: LaplacianOperator) -> tuple[LaplacianOperator, float]:
    """Divide all weights by one unit, near the largest if that is extreme, and return the unit."""
    low, high = _get_exponent_range(operator.weight)
    if abs(high) <= MAX_EXPONENT:
        return operator, 1.0
    _check_exponent_range(high - low, -MIN_EXPONENT)
    return operator.with_values(operator.weight / 2.0**high, operator.shift), 2.0**high


def rescale_components(operator: LaplacianOperator) -> tuple[LaplacianOperator, Tensor | None]:
    """Divide each component's weights by a unit, near their largest, if any is extreme.

    Returns each node's unit, or None if the weights are unchanged.
    """
    low, high = _get_exponent_range(operator.weight)
    if low >= -MAX_EXPONENT and high <= MAX_EXPONENT:
        return operator, None
    weight = operator.weight.detach()
    components = operator.components.select(operator.edges[0][weight > 0])
    exponent = weight[weight > 0].frexp().exponent - 1
    min_exponents, max_exponents = -components.max(-exponent), components.max(exponent)
    _check_exponent_range(int((max_exponents - min_exponents).max()), MAX_EXPONENT - MIN_EXPONENT)
    exponents = max_exponents.minimum(min_exponents - MIN_EXPONENT)
    # The gradient of a zero weight between two components is correct only if they share a unit.
    if operator.weight.requires_grad and high - low <= MAX_EXPONENT - MIN_EXPONENT:
        exponents = torch.full_like(exponents, min(high, low - MIN_EXPONENT))
    unit = operator.components.broadcast(exponents.double().exp2())
    return operator.with_values(operator.weight / unit[operator.edges[0]], operator.shift), unit


def compute_weight_range(weight: Tensor) -> list[Tensor]:
    """Return the minimum and the maximum positive weight, which are 0 if there is none."""
    if not len(weight):
        return [weight.new_zeros(())] * 2
    weight = weight.detach()
    maximum = weight.max()
    return [weight.where(weight > 0, maximum).min(), maximum]


def is_extreme(weight: float) -> bool:
    """Return whether a weight of this size makes `rescale_components` rescale."""
    return abs(math.frexp(weight)[1] - 1) > MAX_EXPONENT


def _get_exponent_range(weight: Tensor) -> tuple[int, int]:
    """Return floor(log2) of the minimum and the maximum positive weight."""
    minimum, maximum = call_detached(Tensor.tolist, torch.stack(compute_weight_range(weight)))
    return math.frexp(minimum)[1] - 1, math.frexp(maximum)[1] - 1


def _check_exponent_range(exponent_range: int, maximum: int) -> None:
    if exponent_range > maximum:
        raise InputError(
            f"the weights differ by a factor of 2^{exponent_range}, and the limit is 2^{maximum}; "
            "set the smallest weights to 0"
        )

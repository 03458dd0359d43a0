"""One check for each kind of scalar argument."""

import math
from numbers import Integral, Real
from typing import Any, get_args

import torch

from torchflow.errors import InputError

MAX_COUNT = 2**63 - 1


def check_count(value: Any, name: str, minimum: int = 0, maximum: int = MAX_COUNT) -> int:
    """Return `value`, which must be an integer in [`minimum`, `maximum`]."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    if int(value) > maximum:
        raise InputError(f"{name} must be at most {maximum}, got {value!r}")
    return int(value)


def check_real(value: Any, name: str, minimum: float, maximum: float = math.inf) -> float:
    """Return `value`, which must be a finite number in [`minimum`, `maximum`]."""
    number = _convert_to_float(value)
    if not (math.isfinite(number) and minimum <= number <= maximum):
        limits = f"from {minimum:g} to {maximum:g}" if maximum < math.inf else f">= {minimum:g}"
        raise InputError(f"{name} must be a finite number {limits}, got {value!r}")
    return number


def check_positive(value: Any, name: str) -> float:
    """Return `value`, which must be a positive, finite number."""
    number = _convert_to_float(value)
    if not 0 < number < math.inf:
        raise InputError(f"{name} must be positive and finite, got {value!r}")
    return number


def check_tolerance(value: Any, name: str, minimum: float = 0.0) -> float:
    """Return the relative tolerance `value`, which must be in (0, 1) and at least `minimum`."""
    number = _convert_to_float(value)
    if not (0 < number < 1 and number >= minimum):
        raise InputError(f"{name} must be a number between {minimum:g} and 1, got {value!r}")
    return number


def check_choice(value: Any, name: str, choices: Any, *, optional: bool = False) -> None:
    """Check that `value` is in the `Literal` type `choices`, or is None if it is `optional`."""
    if not (isinstance(value, str) and value in get_args(choices)) and not (
        optional and value is None
    ):
        raise InputError(f"{name} is {value!r}; choose from {', '.join(get_args(choices))}")


def check_seed(seed: Any) -> int:
    """Return `seed`, which must be an integer that `torch.Generator.manual_seed` accepts."""
    if not isinstance(seed, Integral) or not -(2**63) <= int(seed) < 2**64:
        raise InputError(f"seed must be an integer of at most 64 bits, got {seed!r}")
    return int(seed)


def create_generator(seed: Any, device: torch.device) -> torch.Generator:
    """Return a random generator on `device` that is independent of the global one."""
    return torch.Generator(device).manual_seed(check_seed(seed))


def _convert_to_float(value: Any) -> float:
    """Return a real number or a 0-dimensional tensor as a float, and anything else as NaN."""
    if isinstance(value, torch.Tensor) and value.ndim == 0:
        value = value.item()
    try:
        return float(value) if isinstance(value, Real) else math.nan
    except OverflowError:
        return math.nan

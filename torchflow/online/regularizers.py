"""Strongly convex functions F, each with the minimizer of x·loss + η F(x) over its domain."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.online.domains import Ball, CappedSimplex, Domain, Simplex, broadcast_rows
from torchflow.online.norms import TINY, check_exponent, compute_p_norm, get_dual_exponent
from torchflow.validation import check_positive


class Regularizer(ABC):
    """A strongly convex function F on a domain.

    A subclass sets the four attributes and defines `__call__` and `argmin`. For a norm that is not
    a p-norm, it overrides `dual_norm` instead of setting `norm`.

    Attributes:
        domain: the `Domain` of F.
        norm: the p of the norm in which F is strongly convex.
        strong_convexity: the modulus σ in that norm.
        range: max F - min F.
    """

    domain: Domain
    norm: float
    strong_convexity: float
    range: float

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Return F(`x`) for each batch member."""

    @abstractmethod
    def argmin(self, loss: Tensor, eta: float | Tensor = 1.0) -> Tensor:
        """Return the point of the domain that minimizes x·loss + η F(x), in the dtype of `loss`.

        Args:
            loss: a tensor of the domain's shape, with an optional last axis of k batch members.
            eta: a positive scalar or (k,) tensor; 1 by default.
        """

    def dual_norm(self, loss: Tensor) -> Tensor:
        """Return the maximum of x·`loss` over ‖x‖ ≤ 1, for each batch member."""
        return compute_p_norm(loss, get_dual_exponent(self.norm))

    @property
    def diameter(self) -> float:
        """An upper bound on the distance between two points of the domain."""
        return 2 * math.sqrt(2 * self.range / self.strong_convexity)

    def reach(self, steps: int) -> float:
        """Return a bound on F - min F over the comparator points of `steps` rounds.

        This is `range` if that is finite. Otherwise the domain is first shrunk towards the
        minimizer of F by the fraction 1 / (steps + 1).
        """
        return self.range

    def _set_domain(self, domain: Domain, *domain_types: type) -> None:
        if not isinstance(domain, domain_types):
            names = " or ".join(domain_type.__name__ for domain_type in domain_types)
            raise InputError(f"{type(self).__name__} needs a {names} as domain, got {domain!r}")
        self.domain = domain

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.domain})"


def wrap_argmin(argmin: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Check the arguments of an `argmin`, run it in float64, and return the dtype of the loss."""

    @wraps(argmin)
    def call_in_float64(self: Any, loss: Tensor, eta: float | Tensor = 1.0) -> Tensor:
        shape = self.domain.shape
        if loss.shape[: len(shape)] != shape or loss.ndim > len(shape) + 1:
            raise InputError(
                f"loss must have shape {shape} and an optional batch axis, got {tuple(loss.shape)}"
            )
        if not isinstance(eta, Tensor):
            check_positive(eta, "eta")
        dtype = loss.dtype if loss.is_floating_point() else torch.get_default_dtype()
        return argmin(self, loss.double(), eta).to(dtype)

    return call_in_float64


class Entropy(Regularizer):
    """The negative entropy F(x) = Σ x log x, whose minimizer is a softmax.

    Args:
        domain: a `Simplex` or `CappedSimplex`.
    """

    norm = 1.0
    strong_convexity = 1.0  # Pinsker's inequality
    diameter = 2.0

    def __init__(self, domain: Simplex | CappedSimplex) -> None:
        self._set_domain(domain, Simplex, CappedSimplex)
        (n,) = domain.shape
        vertex = domain.best_response(torch.zeros(n, dtype=torch.float64, device="cpu"))
        self.range = max(math.log(n) + float(self(vertex)), 0.0)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.xlogy(x, x).sum(0)

    @wrap_argmin
    def argmin(self, loss: Tensor, eta: float | Tensor = 1.0) -> Tensor:
        if isinstance(self.domain, CappedSimplex):
            return _compute_capped_softmin(loss, eta, self.domain.cap)
        return torch.softmax(-compute_scaled_excess(loss, eta), 0)


class Euclidean(Regularizer):
    """The regularizer F(x) = ‖x - center‖² / 2, whose minimizer is a projection.

    Args:
        domain: a `Ball`, `Box`, `Simplex` or other `Domain` with a projection.
    """

    norm = 2.0
    strong_convexity = 1.0

    def __init__(self, domain: Domain) -> None:
        self._set_domain(domain, Domain)
        self.range = domain.circumradius**2 / 2

    def __call__(self, x: Tensor) -> Tensor:
        offset = x - self.domain.center(x)
        return self.domain.inner(offset, offset) / 2

    @wrap_argmin
    def argmin(self, loss: Tensor, eta: float | Tensor = 1.0) -> Tensor:
        step = divide_by_eta(loss, eta)
        return self.domain.project(self.domain.center(step) - step)


class PNorm(Regularizer):
    """The regularizer F(x) = Σ |x|^p.

    Args:
        domain: a `Simplex`, or a `Ball` with the same p.
        p: the exponent, in (1, 2].
    """

    def __init__(self, domain: Simplex | Ball, p: float) -> None:
        self._set_domain(domain, Simplex, Ball)
        self.norm = p = check_exponent(p)
        if isinstance(domain, Ball):
            if domain.p != p:
                raise InputError(f"p={p} must equal the exponent of the Ball, domain.p={domain.p}")
            self.strong_convexity = p * (p - 1) * domain.radius ** (p - 2)
            self.range = domain.radius**p
        else:
            self.strong_convexity = p * (p - 1)
            self.range = 1 - domain.shape[0] ** (1 - p)

    def __call__(self, x: Tensor) -> Tensor:
        return (x.abs() ** self.norm).sum(0)

    @wrap_argmin
    def argmin(self, loss: Tensor, eta: float | Tensor = 1.0) -> Tensor:
        p, domain = self.norm, self.domain
        if isinstance(domain, Ball):
            grad = (self.dual_norm(loss) / (p * eta)).clamp_max(domain.radius ** (p - 1))
            length = grad ** (1 / (p - 1)) / domain.radius
            return length * domain.best_response(loss)
        return compute_power_weights(-compute_scaled_excess(loss, p * eta), 1 / (p - 1))


class SquareRoot(Regularizer):
    """The Tsallis entropy of order 1/2: F(x) = -Σ √x.

    Args:
        domain: a `Simplex`.
    """

    norm = 1.0
    strong_convexity = 0.25  # F'' = x^(-3/2) / 4 is at least a quarter of the entropy's
    diameter = 2.0

    def __init__(self, domain: Simplex) -> None:
        self._set_domain(domain, Simplex)
        self.range = math.sqrt(domain.shape[0]) - 1

    def __call__(self, x: Tensor) -> Tensor:
        return -x.sqrt().sum(0)

    @wrap_argmin
    def argmin(self, loss: Tensor, eta: float | Tensor = 1.0) -> Tensor:
        return compute_power_weights(2 * compute_scaled_excess(loss, eta), -2)


def compute_scaled_excess(loss: Tensor, eta: float | Tensor) -> Tensor:
    """Return (loss - min loss) / η. Subtracting first preserves small differences."""
    return (loss - loss.detach().amin(0)) / eta


def divide_by_eta(loss: Tensor, eta: float | Tensor) -> Tensor:
    """Return loss / η, with η clamped from below so that the quotient is finite."""
    return loss / (1e-100 * loss.detach().abs().amax(0)).clamp_min(eta).clamp_min(TINY)


def compute_power_weights(offset: Tensor, power: float) -> Tensor:
    """Return the weights (ν + offset)₊^power, with the ν that makes each column sum to 1.

    Either power ≥ 1 and max(offset) = 0, or power < 0 and min(offset) = 0. The `power`-norm of
    ν + offset is then convex or concave in ν, and Newton's method converges to its root from
    ν = 1 without overshooting.
    """
    normalizer = offset.new_ones(offset.shape[1:])
    while True:
        for _ in range(4):
            base = (normalizer + offset).clamp(1e-100, 1e100)
            weights = base**power * (base > 1e-100)
            total = weights.sum(0)
            step = (total - total ** (1 - 1 / power)) / (weights / base).sum(0)
            normalizer = normalizer - step
        if not (step.abs() > 1e-13 * normalizer).any():  # a NaN ends the loop too
            return weights / total


def _compute_capped_softmin(loss: Tensor, eta: float | Tensor, cap: float) -> Tensor:
    """Return min(cap, exp(ν - loss/η)), with the ν that makes each column sum to 1."""
    n = len(loss)
    min_support = min(math.ceil(1 / cap - 1e-9), n)  # the fewest entries that can sum to 1
    sorted_loss = loss.sort(0).values
    # Beyond the clamp a weight is exactly `cap` or 0, so it does not change the result.
    logits, sorted_loss = (
        ((sorted_loss[min_support - 1] - v) / eta).clamp(-800, 800) for v in (loss, sorted_loss)
    )
    tails = sorted_loss.flip(0).logcumsumexp(0).flip(0)[:min_support]
    capped_count = torch.arange(min_support, device=loss.device, dtype=loss.dtype)
    # Each `capped_count` gives a sum of at most 1, so the largest normalizer is the root.
    normalizer = (broadcast_rows(torch.log1p(-cap * capped_count), loss) - tails).amax(0)
    return (logits + normalizer).clamp_max(math.log(cap)).exp().clamp_max(cap)

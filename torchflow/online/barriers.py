"""Self-concordant barriers: regularizers that diverge at the boundary of their domain."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.online.domains import Ball, Box, Simplex
from torchflow.online.norms import TINY, compute_p_norm
from torchflow.online.regularizers import (
    Regularizer,
    compute_power_weights,
    compute_scaled_excess,
    divide_by_eta,
    wrap_argmin,
)


class Barrier(Regularizer):
    """A `parameter`-self-concordant barrier for a domain of affine `dimension`.

    At x, the unit ball of the Hessian H (the Dikin ellipsoid) lies inside the domain. A subclass
    defines `explore` and `diameter` in addition to the members of `Regularizer`.
    """

    range = math.inf
    parameter: float
    dimension: int

    @abstractmethod
    def explore(self, x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return H^(-1/2) u and H^(1/2) u, for a uniformly random unit vector u.

        Args:
            x: the (n,) or (n, k) point at which H is the Hessian.
            noise: standard Gaussian samples of the same shape, which determine u.
        """

    def reach(self, steps: int) -> float:
        return self.parameter * math.log(steps + 1)


class LogBarrier(Barrier):
    """The barrier F(x) = -Σ log x.

    Args:
        domain: a `Simplex`.
    """

    norm = 1.0
    strong_convexity = 1.0
    diameter = 2.0

    def __init__(self, domain: Simplex) -> None:
        self._set_domain(domain, Simplex)
        self.parameter = domain.shape[0]
        self.dimension = domain.shape[0] - 1

    def __call__(self, x: Tensor) -> Tensor:
        return -x.log().sum(0)

    @wrap_argmin
    def argmin(self, loss: Tensor, eta: float | Tensor = 1.0) -> Tensor:
        return compute_power_weights(compute_scaled_excess(loss, eta), -1)

    def explore(self, x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        u = _normalize_vector(noise - _project_onto(x, noise))  # x·u = 0 keeps the sum at 1
        return x * u, u / x


class BoxBarrier(Barrier):
    """The barrier F(x) = -Σ log(1 - z²), where z is x with the box mapped onto [-1, 1]ⁿ.

    Args:
        domain: a `Box`.
    """

    domain: Box
    norm = 2.0

    def __init__(self, domain: Box) -> None:
        self._set_domain(domain, Box)
        self.parameter = self.dimension = domain.shape[0]
        self.strong_convexity = 2 / domain.longest_half_side**2

    @property
    def diameter(self) -> float:
        return 2 * self.domain.circumradius

    def __call__(self, x: Tensor) -> Tensor:
        return -torch.log1p(-self._compute_squared_coordinates(x)).sum(0)

    @wrap_argmin
    def argmin(self, loss: Tensor, eta: float | Tensor = 1.0) -> Tensor:
        half_lengths = self.domain.half_sides(loss)
        grad = divide_by_eta(loss * half_lengths, eta)
        x = self.domain.center(half_lengths) - half_lengths * grad / (1 + (1 + grad**2).sqrt())
        return self.domain.project(x)

    def explore(self, x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        squares, u = self._compute_squared_coordinates(x), _normalize_vector(noise)
        axes = self.domain.half_sides(x) * (1 - squares) / (2 + 2 * squares).sqrt()
        return u * axes, u / axes

    def _compute_squared_coordinates(self, x: Tensor) -> Tensor:
        return ((x - self.domain.center(x)) / self.domain.half_sides(x)) ** 2


class BallBarrier(Barrier):
    """The barrier F(x) = -log(1 - ‖x / radius‖²).

    Args:
        domain: a `Ball` with p=2.
    """

    domain: Ball
    norm = 2.0
    parameter = 1

    def __init__(self, domain: Ball) -> None:
        self._set_domain(domain, Ball)
        if domain.p != 2:
            raise InputError(f"domain must be a Ball with p=2, got {domain}")
        self.dimension = domain.shape[0]
        self.strong_convexity = 2 / domain.radius**2

    @property
    def diameter(self) -> float:
        return 2 * self.domain.radius

    def __call__(self, x: Tensor) -> Tensor:
        return -torch.log1p(-self._compute_squared_norm(x))

    @wrap_argmin
    def argmin(self, loss: Tensor, eta: float | Tensor = 1.0) -> Tensor:
        radius = self.domain.radius
        grad = divide_by_eta(loss * radius, eta)
        return -radius * grad / (1 + (1 + (grad**2).sum(0)).sqrt())

    def explore(self, x: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        square, u = self._compute_squared_norm(x), _normalize_vector(noise)
        radial = _project_onto(x, u)
        tangential_axis = self.domain.radius * ((1 - square) / 2).sqrt()
        radial_axis = self.domain.radius * (1 - square) / (2 + 2 * square).sqrt()
        step = (u - radial) * tangential_axis + radial * radial_axis
        return step, (u - radial) / tangential_axis + radial / radial_axis

    def _compute_squared_norm(self, x: Tensor) -> Tensor:
        return ((x / self.domain.radius) ** 2).sum(0)


def _normalize_vector(x: Tensor) -> Tensor:
    return x / compute_p_norm(x, 2).clamp_min(TINY)


def _project_onto(direction: Tensor, x: Tensor) -> Tensor:
    """Return the component of `x` along `direction`."""
    direction = _normalize_vector(direction)
    return direction * (direction * x).sum(0)

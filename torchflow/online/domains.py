"""Convex sets with a linear minimization oracle."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.online.norms import check_exponent, compute_p_norm, get_dual_exponent
from torchflow.validation import check_count, check_positive, check_real


def broadcast_rows(values: float | Tensor, like: Tensor) -> Tensor:
    """Reshape a scalar, or one value for each row of `like`, to broadcast against its batch."""
    if isinstance(values, Tensor):
        return values.to(like).reshape(-1, *[1] * (like.ndim - 1))
    return like.new_full((), values)


class Domain(ABC):
    """A compact convex set of tensors of `shape`. A batch of k points adds a last axis.

    A subclass defines `shape` and `best_response`. `gradient_descent` also needs `project`, and
    `Euclidean` needs `project`, `center` and `circumradius`.
    """

    shape: tuple[int, ...]

    @abstractmethod
    def best_response(self, loss: Tensor) -> Tensor:
        """Return a point that minimizes x·`loss`, for each batch member."""

    def inner(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the inner product of `x` and `y`, for each batch member."""
        return (x * y).sum(tuple(range(len(self.shape))))

    def minimum(self, loss: Tensor) -> Tensor:
        """Return the minimum of x·`loss` over the domain, for each batch member."""
        return self.inner(self.best_response(loss), loss)

    def project(self, x: Tensor) -> Tensor:
        """Return the point of the domain that is nearest to `x` in Euclidean distance."""
        raise self._create_undefined_error("project")

    def center(self, like: Tensor) -> Tensor:
        """Return the center, with the dtype and device of `like` and broadcastable to it."""
        raise self._create_undefined_error("center")

    @property
    def circumradius(self) -> float:
        """The largest Euclidean distance from the center."""
        raise self._create_undefined_error("circumradius")

    def _create_undefined_error(self, name: str) -> InputError:
        return InputError(
            f"{self} does not define `{name}`, which Euclidean methods need. "
            "Use a Simplex, Box or Euclidean Ball, or another regularizer"
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape[0]})"


class Simplex(Domain):
    """The probability vectors: x ≥ 0 and Σx = 1.

    Args:
        n: the dimension.
    """

    def __init__(self, n: int) -> None:
        self.shape = (check_count(n, "n", 1),)

    def best_response(self, loss: Tensor) -> Tensor:
        return torch.zeros_like(loss).scatter_(0, loss.argmin(0, keepdim=True), 1.0)

    def minimum(self, loss: Tensor) -> Tensor:
        return loss.amin(0)

    def project(self, x: Tensor) -> Tensor:
        x = x - x.amax(0)  # prevents cancellation below; the projection is shift-invariant
        counts = broadcast_rows(torch.arange(1, len(x) + 1, device=x.device), x)
        thresholds = (x.sort(0, descending=True).values.cumsum(0) - 1) / counts
        return (x - thresholds.amax(0)).clamp_min(0)

    def center(self, like: Tensor) -> Tensor:
        return like.new_full((), 1 / self.shape[0])

    @property
    def circumradius(self) -> float:
        return math.sqrt(1 - 1 / self.shape[0])


class CappedSimplex(Domain):
    """The smooth distributions: 0 ≤ x ≤ cap and Σx = 1.

    Args:
        n: the dimension.
        cap: the largest entry, at least 1/n. Density δ is cap = 1 / (δn).
    """

    def __init__(self, n: int, cap: float) -> None:
        self.shape = (check_count(n, "n", 1),)
        self.cap = min(check_positive(cap, "cap"), 1.0)
        if n * self.cap < 1 - 1e-12:
            raise InputError(f"{n} weights of at most {cap} cannot sum to 1. Use cap >= 1/{n}")

    def best_response(self, loss: Tensor) -> Tensor:
        ranks = torch.arange(len(loss), device=loss.device, dtype=torch.float64)
        weights = broadcast_rows((1 - ranks * self.cap).clamp(0, self.cap), loss)
        order = loss.argsort(dim=0, stable=True)
        return torch.empty_like(loss).scatter_(0, order, weights.expand_as(loss))


class Ball(Domain):
    """The points with ‖x‖_p ≤ radius.

    Args:
        n: the dimension.
        radius: positive; 1 by default.
        p: the exponent of the norm, in (1, 2]; 2 by default.
    """

    def __init__(self, n: int, radius: float = 1.0, *, p: float = 2.0) -> None:
        if p == math.inf:
            raise InputError("p must be in (1, 2]. For p = inf use a Box")
        self.shape = (check_count(n, "n", 1),)
        self.radius = check_positive(radius, "radius")
        self.p = check_exponent(p)

    def best_response(self, loss: Tensor) -> Tensor:
        tiny = torch.finfo(loss.dtype).tiny
        magnitude = loss.abs()
        exponent = get_dual_exponent(self.p) - 1
        powers = (magnitude / magnitude.amax(0).clamp_min(tiny)) ** exponent
        return -self.radius * loss.sign() * powers / compute_p_norm(powers, self.p).clamp_min(1)

    def project(self, x: Tensor) -> Tensor:
        if self.p != 2:
            raise self._create_undefined_error("project")
        return x / (compute_p_norm(x, 2) / self.radius).clamp_min(1)

    def center(self, like: Tensor) -> Tensor:
        return like.new_zeros(())

    @property
    def circumradius(self) -> float:
        return self.radius

    def __repr__(self) -> str:
        return f"Ball({self.shape[0]}, {self.radius:g}, p={self.p:g})"


class Box(Domain):
    """The points with lower ≤ x ≤ upper.

    Args:
        n: the dimension.
        lower, upper: finite scalars or (n,) tensors; 0 and 1 by default.
    """

    def __init__(self, n: int, lower: float | Tensor = 0.0, upper: float | Tensor = 1.0) -> None:
        self.shape = (check_count(n, "n", 1),)
        self.lower, self.upper = (
            limit if isinstance(limit, Tensor) else check_real(limit, name, -math.inf)
            for name, limit in (("lower", lower), ("upper", upper))
        )
        limits = [limit for limit in (lower, upper) if isinstance(limit, Tensor)]
        if any(limit.shape not in ((), (n,)) for limit in limits):
            raise InputError(f"lower and upper must be numbers or have shape ({n},)")
        device = limits[0].device if limits else "cpu"
        half_lengths = self.half_sides(torch.empty(n, dtype=torch.float64, device=device))
        if not ((half_lengths > 0) & half_lengths.isfinite()).all():
            raise InputError("the limits must be finite, with lower < upper in each coordinate")
        self.longest_half_side = float(half_lengths.max())
        self._half_diagonal = float(compute_p_norm(half_lengths, 2))

    def half_sides(self, like: Tensor) -> Tensor:
        """Return (upper - lower) / 2, with the shape, dtype and device of `like`."""
        lengths = broadcast_rows(self.upper, like) - broadcast_rows(self.lower, like)
        return (lengths / 2).expand_as(like)

    def best_response(self, loss: Tensor) -> Tensor:
        return broadcast_rows(self.upper, loss).where(loss < 0, broadcast_rows(self.lower, loss))

    def project(self, x: Tensor) -> Tensor:
        return x.clamp(broadcast_rows(self.lower, x), broadcast_rows(self.upper, x))

    def center(self, like: Tensor) -> Tensor:
        return (broadcast_rows(self.lower, like) + broadcast_rows(self.upper, like)) / 2

    @property
    def circumradius(self) -> float:
        return self._half_diagonal

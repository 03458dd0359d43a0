"""Learners with full-information feedback."""

import math
from abc import ABC, abstractmethod
from typing import TypedDict, Unpack

import torch
from torch import Tensor

from torchflow.dispatch import Target, check_device, select_target
from torchflow.errors import InputError
from torchflow.online.domains import Domain, Simplex
from torchflow.online.norms import TINY
from torchflow.online.regularizers import Entropy, Regularizer
from torchflow.online.spectral import Spectral
from torchflow.validation import check_count, check_positive

MIN_FUSED_BATCH = 64  # the SIMD lanes of the fused kernel run along the batch


class TensorOptions(TypedDict, total=False):
    """The batch size (None for one learner), and the device and dtype of the points."""

    batch: int | None
    device: torch.device | str | None
    dtype: torch.dtype | None


class Learner(ABC):
    """An online algorithm that plays a point x, receives a loss vector, and incurs the cost x·loss.

    Points and losses have the domain's shape, plus the batch axis. Sums are float64. `update` does
    not synchronize with the device, so a non-finite loss raises only when `regret` or `bound` is
    read.

    Args:
        domain: the convex set of the points.
        batch: the number k of independent learners, on a last axis; by default there is no such
            axis.
        device, dtype: those of the points; torch's defaults if omitted.

    Attributes:
        steps: the number of losses received.
        total_loss: their sum.
    """

    def __init__(
        self,
        domain: Domain,
        *,
        batch: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(domain, Domain):
            raise InputError(f"domain must be a Domain, such as Simplex(n), got {domain!r}")
        batch_shape = () if batch is None else (check_count(batch, "batch", 1),)
        self.domain = domain
        self.dtype = dtype or torch.get_default_dtype()
        self.steps = 0
        shape = domain.shape + batch_shape
        device = check_device(device or torch.get_default_device())
        self.total_loss = torch.zeros(shape, dtype=torch.float64, device=device)
        self._total_cost = self.total_loss.new_zeros(batch_shape)
        self._point: Tensor | None = None

    def play(self) -> Tensor:
        """Return the point of this round, which is constant until `update`."""
        if self._point is None:
            self._point = self._choose_point().to(self.dtype)
        return self._point

    def update(self, loss: Tensor) -> None:
        """End the round with `loss`, which has the shape of the point. Negate rewards."""
        loss = self._check_loss(loss)
        point = self.play()
        self.dtype = torch.promote_types(self.dtype, loss.dtype)
        self.steps += 1
        self._point = None
        self._apply_loss(point, loss)

    @property
    def regret(self) -> Tensor:
        """The cumulative cost minus that of the best fixed point."""
        self._require_finite()
        return self._total_cost - self.domain.minimum(self.total_loss)

    @property
    def bound(self) -> Tensor:
        """The theoretical upper bound on `regret` after the rounds so far."""
        self._require_finite()
        return self._compute_bound()

    @property
    def average_regret(self) -> Tensor:
        """`regret` per round."""
        return self.regret / max(self.steps, 1)

    @property
    def average_bound(self) -> Tensor:
        """`bound` per round."""
        return self.bound / max(self.steps, 1)

    @abstractmethod
    def _choose_point(self) -> Tensor: ...

    @abstractmethod
    def _compute_bound(self) -> Tensor: ...

    def _apply_loss(self, point: Tensor, loss: Tensor) -> None:
        loss = loss.double()
        self._total_cost += self.domain.inner(point, loss)
        self.total_loss += loss

    def _check_loss(self, loss: Tensor | float, like: Tensor | None = None) -> Tensor:
        like = self.total_loss if like is None else like
        if not isinstance(loss, Tensor):
            loss = torch.as_tensor(loss, dtype=torch.float64, device=like.device)
        if loss.shape != like.shape or loss.device != like.device:
            raise InputError(
                f"expected shape {tuple(like.shape)} on {like.device}, not {tuple(loss.shape)} on "
                f"{loss.device}. Pass batch= and device= to the learner; the batch is the last axis"
            )
        return loss.detach().to_dense()

    def _require_finite(self) -> None:
        if not self._total_cost.isfinite().all():
            raise InputError("a loss was NaN or infinite; all losses must be finite")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.domain}, steps={self.steps})"


class FollowTheLeader(Learner):
    """Play the point that minimizes the cumulative loss.

    `bound` is Σ loss·(x - the next x), by the be-the-leader lemma. It is small if the leader rarely
    changes. An adversary can make it, and the regret, grow linearly.

    Args:
        domain: the convex set of the points.
        tensor_options: `batch`, `device` and `dtype`, as in `Learner`.
    """

    def __init__(self, domain: Domain, **tensor_options: Unpack[TensorOptions]) -> None:
        super().__init__(domain, **tensor_options)
        self._next_point_cost = torch.zeros_like(self._total_cost)

    def _choose_point(self) -> Tensor:
        return self.domain.best_response(self.total_loss)

    def _apply_loss(self, point: Tensor, loss: Tensor) -> None:
        super()._apply_loss(point, loss)
        self._next_point_cost += self.domain.inner(self.play(), loss.double())

    def _compute_bound(self) -> Tensor:
        return self._total_cost - self._next_point_cost


class FollowTheRegularizedLeader(Learner):
    """Play x = argmin x·L + η F(x), where L is the cumulative loss.

    With R the range of F, σ its strong convexity and ‖·‖ the dual norm, against any adversary

        regret ≤ bound = η R + Σ ‖loss‖² / (2ση).

    By default η grows so that the two terms stay equal. This is independent of the scale of the
    losses, and asymptotically costs a factor √2.

    Args:
        regularizer: F, which defines the domain.
        eta: a fixed η, scalar or (k,). A larger η takes smaller steps.
        horizon, width: T and ρ (scalar or (k,)), for the best fixed η for T losses of norm at most
            ρ. Then `average_bound` is ρ √(2R / (σT)). A larger loss increases the bound, which
            stays valid.
        optimistic: whether to add a prediction of the next loss to L: the last loss, or the
            argument of `hint`. The bound and `width` then measure the prediction errors. False by
            default.
        tensor_options: `batch`, `device` and `dtype`, as in `Learner`.
    """

    def __init__(
        self,
        regularizer: Regularizer,
        *,
        eta: float | Tensor | None = None,
        horizon: int | None = None,
        width: float | Tensor | None = None,
        optimistic: bool = False,
        **tensor_options: Unpack[TensorOptions],
    ) -> None:
        if not isinstance(regularizer, Regularizer):
            raise InputError(
                f"regularizer must be a Regularizer, such as Entropy, got {regularizer!r}"
            )
        if (horizon is None) != (width is None) or (eta is not None and horizon is not None):
            raise InputError("pass either eta, or horizon and width, or none for an adaptive rate")
        super().__init__(regularizer.domain, **tensor_options)
        self.regularizer = regularizer
        self._optimistic = optimistic
        self._adaptive = eta is None and horizon is None
        self._prediction: Tensor | None = None
        self._stability_term = torch.zeros_like(self._total_cost)  # the bound's second term
        self._width = None if width is None else self._broadcast_to_batch("width", width)
        if horizon is not None and self._width is not None:
            comparator_range = self._get_comparator_range(check_count(horizon, "horizon", 1))
            denominator = 2 * regularizer.strong_convexity * comparator_range
            self.eta = self._width * math.sqrt(horizon / denominator)
        else:
            self.eta = self._broadcast_to_batch("eta", TINY if eta is None else eta)

    def hint(self, guess: Tensor) -> None:
        """Add `guess`, a prediction of this round's loss, to L for this round."""
        self._prediction = self._check_loss(guess).to(torch.float64, copy=True)
        self._point = None

    def _choose_point(self) -> Tensor:
        loss = self.total_loss if self._prediction is None else self.total_loss + self._prediction
        return self.regularizer.argmin(loss, self.eta)

    def _apply_loss(self, point: Tensor, loss: Tensor) -> None:
        loss = loss.to(torch.float64, copy=self._optimistic)
        super()._apply_loss(point, loss)
        error = loss if self._prediction is None else loss - self._prediction
        self._update_eta(self.regularizer.dual_norm(error))
        self._prediction = loss if self._optimistic else None

    def _update_eta(self, loss_norm: Tensor) -> None:
        """Add the stability term of a loss of norm `loss_norm` to the bound, and adapt η."""
        if self._width is not None:
            loss_norm = loss_norm.maximum(self._width)
        movement = loss_norm / self.eta / (2 * self.regularizer.strong_convexity)
        cost = movement.clamp_max_(self.regularizer.diameter).mul_(loss_norm)
        self._stability_term += cost
        if self._adaptive:
            self.eta = self.eta.add(cost, alpha=1 / self._get_comparator_range(self.steps))

    def _compute_bound(self) -> Tensor:
        bound = self.eta * self.regularizer.reach(self.steps) + self._stability_term
        if self.regularizer.range < math.inf:
            return bound
        # A barrier's bound holds on a shrunk domain, so add the cost of shrinking the best point.
        center = self.regularizer.argmin(torch.zeros_like(self.total_loss))
        center_cost = self.domain.inner(center, self.total_loss)
        return bound + (center_cost - self.domain.minimum(self.total_loss)) / (self.steps + 1)

    def _get_comparator_range(self, steps: int) -> float:
        return self.regularizer.reach(steps) or 1.0  # on a single point every η is valid

    def _broadcast_to_batch(self, name: str, value: float | Tensor) -> Tensor:
        if not isinstance(value, Tensor):
            return torch.full_like(self._total_cost, check_positive(value, name))
        if (
            value.shape not in ((), self._total_cost.shape)
            or not ((value > 0) & value.isfinite()).all()
        ):
            raise InputError(
                f"{name} must be positive and finite: a scalar, or one value per learner"
            )
        return value.detach().to(self._total_cost).expand_as(self._total_cost).clone()


class LearnerOptions(TensorOptions, total=False):
    """The keywords of `FollowTheRegularizedLeader`."""

    eta: float | Tensor | None
    horizon: int | None
    width: float | Tensor | None
    optimistic: bool


class MultiplicativeWeights(FollowTheRegularizedLeader):
    """Play x ∝ exp(-L / η): the `Entropy` regularizer, stable for losses of any magnitude.

    Args:
        n: the number of experts.
        options: the keywords of `FollowTheRegularizedLeader`.
    """

    def __init__(self, n: int, **options: Unpack[LearnerOptions]) -> None:
        super().__init__(Entropy(Simplex(n)), **options)
        self._fused_round = None
        if not self._optimistic and self._total_cost.numel() >= MIN_FUSED_BATCH:
            target = select_target(self.total_loss.device, self.total_loss.numel())
            if target is Target.CPU_COMPILED:
                from torchflow.online._numba.hedge import run_hedge_round

                self._fused_round = run_hedge_round

    def _apply_loss(self, point: Tensor, loss: Tensor) -> None:
        if self._fused_round is None or self._prediction is not None or self.dtype.itemsize < 4:
            super()._apply_loss(point, loss)
            return
        growth = 1 / self._get_comparator_range(self.steps) if self._adaptive else 0.0
        sums = self.total_loss, self._total_cost, self._stability_term
        point, loss = point.to(self.dtype), loss.to(self.dtype)
        self._point, self.eta = self._fused_round(point, loss, sums, self.eta, self._width, growth)


class MatrixMultiplicativeWeights(FollowTheRegularizedLeader):
    """Play X ∝ exp(-L / η) with trace 1: the `Spectral` `Entropy` regularizer.

    Args:
        n: the number of rows of the dense (n, n) losses.
        options: the keywords of `FollowTheRegularizedLeader`.
    """

    def __init__(self, n: int, **options: Unpack[LearnerOptions]) -> None:
        super().__init__(Spectral(Entropy(Simplex(n))), **options)

"""Online linear optimization with bandit feedback: only the cost x·loss is observed."""

import math
from typing import Unpack

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.online.barriers import Barrier
from torchflow.online.learners import FollowTheRegularizedLeader, Learner, TensorOptions
from torchflow.validation import check_count, check_positive, create_generator


class BanditLearner(Learner):
    """Learn from bandit feedback, by the algorithm of Abernethy, Hazan and Rakhlin (COLT 2008).

    It plays a random point on the Dikin ellipsoid around the regularized leader, whose cost gives
    an unbiased estimate of the loss vector. For dimension d and barrier parameter ν, `bound` is
    about 2dρ √(νT log T). It holds in expectation, against each fixed point, for losses that are
    chosen before the round's point is seen.

    Call `observe` with the cost, or in a simulation `update` with the loss vector, of which the
    learner uses only the cost. `regret` needs the loss vectors; `estimated_regret` does not.

    Args:
        barrier: the self-concordant regularizer, which defines the domain.
        horizon: the number of rounds T for which η is tuned.
        width: a bound ρ on |x·loss| over the domain; 1 by default.
        seed: the seed of the exploration; 0 by default.
        tensor_options: `batch`, `device` and `dtype`, as in `Learner`.
    """

    def __init__(
        self,
        barrier: Barrier,
        *,
        horizon: int,
        width: float = 1.0,
        seed: int = 0,
        **tensor_options: Unpack[TensorOptions],
    ) -> None:
        if not isinstance(barrier, Barrier):
            raise InputError(f"barrier must be a Barrier, such as LogBarrier, got {barrier!r}")
        super().__init__(barrier.domain, **tensor_options)
        horizon, width = check_count(horizon, "horizon", 1), check_positive(width, "width")
        eta = (
            max(barrier.dimension, 1) * width * max(math.sqrt(horizon / barrier.reach(horizon)), 2)
        )
        tensor_options["dtype"] = torch.float64
        self.barrier = barrier
        self._leader = FollowTheRegularizedLeader(barrier, eta=eta, **tensor_options)
        self._generator = create_generator(seed, self.total_loss.device)
        self._width = torch.full_like(self._total_cost, width)
        self._has_bandit_feedback = False

    def observe(self, cost: Tensor | float) -> None:
        """End the round with the `cost` of its point: a scalar, or (k,) for a batch."""
        cost = self._check_loss(cost, like=self._total_cost)
        self.play()
        self.steps += 1
        self._point, self._has_bandit_feedback = None, True
        self._total_cost += cost
        self._update_leader(cost)

    @property
    def regret(self) -> Tensor:
        if self._has_bandit_feedback:
            raise InputError("regret needs full loss vectors; call update, or use estimated_regret")
        return super().regret

    @property
    def estimated_regret(self) -> Tensor:
        """The regret on the estimated losses, whose mean is at least that against a fixed point."""
        return self._leader.regret

    def _choose_point(self) -> Tensor:
        center = self._leader.play()
        noise = torch.empty_like(center).normal_(generator=self._generator)
        step, self._direction = self.barrier.explore(center, noise)
        return center + step

    def _apply_loss(self, point: Tensor, loss: Tensor) -> None:
        super()._apply_loss(point, loss)
        self._update_leader(self.domain.inner(point, loss.double()))

    def _update_leader(self, cost: Tensor) -> None:
        self._width = self._width.maximum(cost.abs())
        self._leader.update(self.barrier.dimension * cost * self._direction)

    def _compute_bound(self) -> Tensor:
        eta = self._leader.eta
        # An estimate has local norm at most ηs, so by self-concordance it adds η(-s - log(1-s)).
        s = (self.barrier.dimension * self._width / eta).clamp_max(1)
        stability_term = self.steps * (-s - torch.log1p(-s))
        return eta * (self.barrier.reach(self.steps) + stability_term) + 2 * self._width

"""The best iterate and the stopping criterion of the optimizers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchflow.certificate import compute_relative_gap
from torchflow.progress import Callback, Progress
from torchflow.validation import check_positive, check_tolerance

CHECK_INTERVAL = 16  # steps between convergence checks, which synchronize with the host


@dataclass(frozen=True)
class BoundsProgress(Progress):
    """Progress with the best `value` and `bound` so far, one for each batch member."""

    value: Tensor
    bound: Tensor


class BestIterate:
    """The best `score` so far and its `point`, for each batch member."""

    def __init__(self, point: Tensor, score: Tensor, *, largest: bool = False) -> None:
        self.point, self.score, self._largest = point.clone(), score.clone(), largest

    def update_if_better(self, point: Tensor, score: Tensor) -> None:
        is_better = score > self.score if self._largest else score < self.score
        self.point = torch.where(is_better, point, self.point)
        self.score = torch.where(is_better, score, self.score)


@dataclass(frozen=True)
class StoppingCriterion:
    """Stop where the relative gap is at most `eps`, or |value - bound| at most `atol`."""

    eps: float
    atol: float | Tensor
    callback: Callback | None = None

    @classmethod
    def from_arguments(
        cls, eps: float | None, atol: float | None, default_atol: Tensor, callback: Callback | None
    ) -> "StoppingCriterion":
        if eps is None and atol is None:
            return cls(0.0, default_atol, callback)
        return cls(
            0.0 if eps is None else check_tolerance(eps, "eps"),
            0.0 if atol is None else check_positive(atol, "atol"),
            callback,
        )

    def report_progress(self, step: int, value: Tensor, bound: Tensor) -> float:
        """Call the callback, and return tolerance / largest error in the batch, at most 1."""
        relative, absolute = compute_relative_gap(value, bound), (value - bound).abs()
        fractions = torch.fmax(self.eps / relative, self.atol / absolute).nan_to_num(0.0)
        fraction = float(torch.where(value == bound, 1.0, fractions.clamp_max(1)).min())
        if self.callback is not None:
            self.callback(BoundsProgress(step, fraction, value, bound))
        return fraction


def is_check_step(step: int, max_steps: int) -> bool:
    """Return whether to check convergence after `step`, which counts from 1."""
    return step % CHECK_INTERVAL == 0 or step == max_steps

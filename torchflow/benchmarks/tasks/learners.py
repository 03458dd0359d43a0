"""The online learners, and the optimizers that are written on them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from torchflow import lp, online
from torchflow.benchmarks import Task, require_condition

LEARNERS, STEPS = 10_000, 100


class Losses(NamedTuple):
    """Two rounds' losses, which alternate, in both layouts."""

    experts_first: Tensor
    experts_last: Tensor


def create_losses(dtype: torch.dtype, entries: int) -> Losses:
    shape = 2, max(entries // LEARNERS, 2), min(entries, LEARNERS)
    block = torch.rand(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    return Losses(block, block.mT.contiguous())


def check_answer(problem: Losses, answer: tuple[Tensor, Tensor | None]) -> None:
    (point, eta), block = answer, problem.experts_first.double().numpy()
    logits = block[-1] if eta is None else -block.sum(0) * (STEPS / 2) / eta.numpy(force=True)
    require_condition(
        np.allclose(point.numpy(force=True), softmax(logits, 0), atol=1e-5),
        "the point is not the softmax",
    )


steps = Task(
    f"{STEPS} steps of {LEARNERS:,} learners. The size is learners times experts.",
    inputs={
        "float32": partial(create_losses, torch.float32),
        "float64": partial(create_losses, torch.float64),
    },
    size=lambda problem: problem.experts_first[0].numel(),
    check=check_answer,
    edges=[100_000, 320_000, 1_000_000],
    covers=["MultiplicativeWeights"],
)


@steps.register("torchflow")
def run_torchflow(problem: Losses, device: str) -> tuple[Tensor, Tensor]:
    """A step also sums the losses, keeps the regret and its bound, and adapts η."""
    rounds = problem.experts_first.to(device).unbind()
    experts, batch = rounds[0].shape
    learner = online.MultiplicativeWeights(
        experts, batch=batch, device=device, dtype=rounds[0].dtype
    )
    for step in range(STEPS):
        learner.play()
        learner.update(rounds[step % 2])
    return learner.play(), learner.eta


def run_softmax(layout: int, problem: Losses, device: str) -> tuple[Tensor, None]:
    rounds = problem[layout].to(device).unbind()
    for step in range(STEPS):
        point = rounds[step % 2].softmax(layout)
    return point.movedim(layout, 0), None


steps.register("softmax", package="torch")(partial(run_softmax, 0))
steps.register("softmax, transposed", package="torch")(partial(run_softmax, 1))


def bind_regularized_learner(factory: Callable, domain: Callable) -> Callable[..., online.Learner]:
    return lambda n, **options: online.FollowTheRegularizedLeader(factory(domain(n)), **options)


def bind_bandit_learner(factory: Callable, domain: Callable) -> Callable[..., online.Learner]:
    return lambda n, **options: online.BanditLearner(
        factory(domain(n)), horizon=STEPS, width=n, **options
    )


def create_leader(n: int, **options: object) -> online.Learner:
    return online.FollowTheLeader(online.Simplex(n), **options)


LEARNER_FACTORIES: dict[str, Any] = {
    "FollowTheLeader": create_leader,
    "Entropy, CappedSimplex": bind_regularized_learner(
        online.Entropy, partial(online.CappedSimplex, cap=0.3)
    ),
    "Euclidean, Simplex": bind_regularized_learner(online.Euclidean, online.Simplex),
    "PNorm": bind_regularized_learner(partial(online.PNorm, p=1.5), online.Simplex),
    "SquareRoot": bind_regularized_learner(online.SquareRoot, online.Simplex),
    "LogBarrier": bind_regularized_learner(online.LogBarrier, online.Simplex),
    "BanditLearner, BoxBarrier, Box": bind_bandit_learner(online.BoxBarrier, online.Box),
    "BanditLearner, BallBarrier, Ball": bind_bandit_learner(online.BallBarrier, online.Ball),
    "MatrixMultiplicativeWeights": online.MatrixMultiplicativeWeights,
}


def check_regret(problem: object, answer: tuple[float, float]) -> dict[str, float]:
    require_condition(answer[0] <= answer[1] + 1e-4, "the regret exceeds its bound")
    return dict(zip(("regret", "bound"), answer, strict=True))


regret = Task(
    f"{STEPS} rounds of random losses in 8 dimensions. The size is learners times dimensions.",
    inputs={
        factory: partial(lambda factory, size: (factory, size // 8), factory)
        for factory in LEARNER_FACTORIES
    },
    size=lambda problem: 8 * problem[1],
    check=check_regret,
    edges=[8000],
    covers=[
        *(name for factory in LEARNER_FACTORIES for name in factory.split(", ")),
        *("FollowTheRegularizedLeader", "Spectral", "DensityMatrices"),
    ],
)


@regret.register("torchflow")
def run_learner(problem: tuple[str, int], device: str) -> tuple[float, float]:
    learner = LEARNER_FACTORIES[problem[0]](8, batch=problem[1], device=device)
    loss = torch.empty(learner.total_loss.shape, device=device)
    generator = torch.Generator(device).manual_seed(0)
    for _ in range(STEPS):
        learner.update(loss.uniform_(-1, 1, generator=generator))
    return learner.regret.mean().item(), learner.bound.mean().item()


def create_payoffs(entries: int) -> Tensor:
    side = math.isqrt(entries)
    return torch.rand(side, side, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def check_strategy(A: Tensor, answer: tuple[Tensor, Tensor]) -> dict[str, float]:
    x, y = (strategy.cpu() / strategy.sum().cpu() for strategy in answer)
    value, bound = (x @ A).max().item(), (A @ y).min().item()
    require_condition(min(x.min(), y.min()) >= 0 and value - bound <= 1e-3, "the gap exceeds 0.001")
    return {"value": value, "bound": bound}


game = Task(
    "Both strategies of a dense zero-sum game with payoffs in [0, 1], to a gap of 0.001.",
    inputs={"uniform": create_payoffs},
    size=torch.numel,
    check=check_strategy,
    edges=[10_000, 1_000_000],
    covers=["solve_game"],
)


@game.register("torchflow")
def run_solve_game(A: Tensor, device: str) -> tuple[Tensor, Tensor]:
    result = online.solve_game(A.to(device), atol=1e-3)
    return result.x, result.y


@game.register("HiGHS", package="scipy")
def run_linprog(A: Tensor) -> tuple[Tensor, Tensor]:
    from scipy.optimize import linprog

    ones = np.ones(len(A))
    result = linprog(-ones, A_ub=A.T.numpy(), b_ub=ones, method="highs-ipm")
    return torch.tensor(result.x), -torch.tensor(result.ineqlin.marginals)


def run_mirror_descent(A: Tensor) -> tuple[Tensor, Tensor]:
    simplex = online.Entropy(online.Simplex(len(A)))
    result = online.mirror_descent(
        lambda x: (x @ A).max(), simplex, eps=0.02, device=A.device, dtype=A.dtype
    )
    return (result.x @ A).max(), result.bound


def run_gradient_descent(A: Tensor) -> tuple[Tensor, Tensor]:
    result = online.gradient_descent(
        lambda x: (x @ A).square().mean(), A[0] / A[0].sum(), domain=online.Simplex(len(A))
    )
    return (result.x @ A).square().mean(), result.bound


def run_feasibility(A: Tensor) -> tuple[Tensor, Tensor]:
    result = lp.feasibility(A, 0.4, online.Simplex(len(A)))
    return 0.4 * torch.ones_like(result.value), (A @ result.x).min().clamp_max(0.4)


def run_semidefinite_feasibility(A: Tensor) -> tuple[Tensor, Tensor]:
    vectors = A[:, :8] - 0.5
    stack = vectors[:, :, None] * vectors[:, None]
    min_eigenvalue = torch.linalg.eigvalsh(stack.mean(0))[0]
    identity = torch.eye(8, dtype=A.dtype, device=A.device)
    result = lp.semidefinite_feasibility(stack, min_eigenvalue * identity, online.Simplex(len(A)))
    return min_eigenvalue, torch.linalg.eigvalsh(stack.movedim(0, -1) @ result.x)[0].minimum(
        min_eigenvalue
    )


def run_sketched_learner(A: Tensor) -> tuple[Tensor, Tensor]:
    loss = torch.eye(len(A), dtype=A.dtype, device=A.device) - (A + A.T) / (4 * len(A))
    learner = online.SketchedMatrixWeights(len(A), width=2, eta=0.1, device=A.device, dtype=A.dtype)
    for _ in range(10):
        learner.update(loss)
    return (learner.play() * (loss @ learner.play())).sum(), learner.least_loss() / 10


OPTIMIZERS = {
    "mirror_descent": run_mirror_descent,
    "gradient_descent": run_gradient_descent,
    "feasibility": run_feasibility,
    "semidefinite_feasibility": run_semidefinite_feasibility,
    "SketchedMatrixWeights": run_sketched_learner,
}


def check_bounds(problem: object, answer: list[float]) -> None:
    require_condition(-1e-9 <= answer[0] - answer[1] <= 0.02 * answer[0], "the gap exceeds 2%")


optimizers = Task(
    "Each optimizer on a problem made of one dense random matrix, to 2% or better.",
    inputs={
        name: partial(lambda name, size: (name, create_payoffs(size)), name) for name in OPTIMIZERS
    },
    size=lambda problem: problem[1].numel(),
    check=check_bounds,
    edges=[100_000],
    covers=list(OPTIMIZERS),
)


@optimizers.register("torchflow")
def run_optimizer(problem: tuple[str, Tensor], device: str) -> list[float]:
    return [float(side) for side in OPTIMIZERS[problem[0]](problem[1].to(device))]

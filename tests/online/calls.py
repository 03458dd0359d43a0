"""A tiny call of each public name of `torchflow.online` and `torchflow.lp`, on a given device."""

import torch

from torchflow import lp
from torchflow import online as on


def make_ramp_tensor(device, *shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel(), device=device).view(shape) / 10


def call_best_response(domain, device):
    loss = make_ramp_tensor(device, *domain.shape, 2)
    return domain.best_response(loss), domain.minimum(loss)


def call_regularizer(F, device):
    loss = make_ramp_tensor(device, *F.domain.shape, 2)
    return F(F.argmin(loss)), F.dual_norm(loss)


def run_two_rounds(learner, loss):
    learner.update(loss)
    learner.update(loss)
    return learner.play(), learner.regret, learner.bound


def run_bandit_learner(barrier, device):
    learner = on.BanditLearner(barrier, horizon=9, device=device)
    return call_regularizer(barrier, device), run_two_rounds(learner, make_ramp_tensor(device, 3))


def compute_squared_distance(x):
    return (x - 1).square().sum(0)


def make_box(device):
    return on.Box(3, 0.0, make_ramp_tensor(device, 3))


def make_entropy():
    return on.Entropy(on.Simplex(3))


def solve_by_each_method(solve, device):
    return [
        solve(make_ramp_tensor(device, 2, 3), 1, make_ramp_tensor(device, 3), method=m)
        for m in ("auto", "mwu")
    ]


CALLS = {
    "Ball": lambda d: call_best_response(on.Ball(3), d),
    "Box": lambda d: call_best_response(make_box(d), d),
    "CappedSimplex": lambda d: call_regularizer(on.Entropy(on.CappedSimplex(3, 0.4)), d),
    "DensityMatrices": lambda d: call_best_response(on.DensityMatrices(3, 0.5), d),
    "Simplex": lambda d: call_best_response(on.Simplex(3), d),
    "Entropy": lambda d: call_regularizer(make_entropy(), d),
    "Euclidean": lambda d: [
        call_regularizer(on.Euclidean(domain), d)
        for domain in (on.Simplex(3), on.Ball(3), on.Box(3))
    ],
    "PNorm": lambda d: [
        call_regularizer(on.PNorm(domain, 1.5), d) for domain in (on.Simplex(3), on.Ball(3, p=1.5))
    ],
    "SquareRoot": lambda d: call_regularizer(on.SquareRoot(on.Simplex(3)), d),
    "Spectral": lambda d: call_regularizer(on.Spectral(make_entropy()), d),
    "BallBarrier": lambda d: run_bandit_learner(on.BallBarrier(on.Ball(3)), d),
    "BoxBarrier": lambda d: run_bandit_learner(on.BoxBarrier(make_box(d)), d),
    "LogBarrier": lambda d: call_regularizer(on.LogBarrier(on.Simplex(3)), d),
    "BanditLearner": lambda d: run_bandit_learner(on.LogBarrier(on.Simplex(3)), d),
    "FollowTheLeader": lambda d: run_two_rounds(
        on.FollowTheLeader(make_box(d), device=d), make_ramp_tensor(d, 3)
    ),
    "FollowTheRegularizedLeader": lambda d: run_two_rounds(
        on.FollowTheRegularizedLeader(
            make_entropy(), horizon=9, width=1, optimistic=True, device=d
        ),
        make_ramp_tensor(d, 3),
    ),
    "MultiplicativeWeights": lambda d: run_two_rounds(
        on.MultiplicativeWeights(3, batch=2, device=d), make_ramp_tensor(d, 3, 2)
    ),
    "MatrixMultiplicativeWeights": lambda d: run_two_rounds(
        on.MatrixMultiplicativeWeights(3, device=d), make_ramp_tensor(d, 3, 3)
    ),
    "SketchedMatrixWeights": lambda d: run_two_rounds(
        on.SketchedMatrixWeights(3, width=2, eta=1, device=d), make_ramp_tensor(d, 3, 3).to_sparse()
    ),
    "gradient_descent": lambda d: on.gradient_descent(
        compute_squared_distance, make_ramp_tensor(d, 3), domain=make_box(d)
    ),
    "mirror_descent": lambda d: on.mirror_descent(
        lambda x: compute_squared_distance(x - make_ramp_tensor(d, 3)),
        make_entropy(),
        eps=0.01,
        device=d,
    ),
    "solve_game": lambda d: [
        on.solve_game(A) for A in (make_ramp_tensor(d, 2, 3), make_ramp_tensor(d, 2, 3).to_sparse())
    ],
    "covering_lp": lambda d: solve_by_each_method(lp.covering_lp, d),
    "packing_lp": lambda d: solve_by_each_method(lp.packing_lp, d),
    "round_cover": lambda d: lp.round_cover(
        make_ramp_tensor(d, 2, 3), 0.1, 1, make_ramp_tensor(d, 3)
    ),
    "feasibility": lambda d: lp.feasibility(
        make_ramp_tensor(d, 2, 3), make_ramp_tensor(d, 2), on.Simplex(3)
    ),
    "semidefinite_feasibility": lambda d: lp.semidefinite_feasibility(
        make_ramp_tensor(d, 2, 3, 3), make_ramp_tensor(d, 3, 3), on.Simplex(2)
    ),
}

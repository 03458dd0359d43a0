import math

import pytest
import torch

from tests.online.cases import REGULARIZERS, compute_violation, make_gaussian_tensor
from torchflow import InputError, kernels
from torchflow import online as on

T = 60
RATES = {
    "fixed": {"eta": 0.5},
    "tuned": {"horizon": T, "width": 1.0},
    "adaptive": {},
    "optimistic": {"optimistic": True},
}


def make_adversarial_loss(F, x, center, step):
    """Return unit losses for four learners: adversarial, with drift, noise, and a sign flip."""
    noise, drift = (make_gaussian_tensor(x.device, *x.shape, seed=seed) for seed in (step, 10_000))
    deviation = x - center + 1e-9 * noise
    deviation = (deviation.sign() if x.ndim == 2 else deviation) / F.dual_norm(deviation)
    choices = (deviation, deviation + drift, noise, drift * (1 if step < T // 3 else -1))
    loss = torch.stack([choice[..., i] for i, choice in enumerate(choices)], -1)
    return loss / F.dual_norm(loss)


@pytest.mark.parametrize("F", REGULARIZERS, ids=repr)
@pytest.mark.parametrize("rate", RATES)
def test_regret_bound(device, F, rate):
    learner = on.FollowTheRegularizedLeader(
        F, batch=4, device=device, dtype=torch.float64, **RATES[rate]
    )
    center, cumulative_cost, total = learner.play(), 0, 0
    for step in range(T):
        x = learner.play()
        loss = make_adversarial_loss(F, x, center, step)
        cumulative_cost, total = cumulative_cost + (x * loss).flatten(0, -2).sum(0), total + loss
        learner.update(loss)
        if step % 6 == 0:
            assert (learner.regret <= learner.bound + 1e-12).all()  # the first round can be tight
    assert compute_violation(F.domain, x) < 1e-9
    best = (F.domain.best_response(total) * total).flatten(0, -2).sum(0)
    torch.testing.assert_close(learner.regret, cumulative_cost - best)
    assert (learner.regret <= learner.bound).all()
    formula = math.sqrt(2 * F.range / (F.strong_convexity * T))
    if rate == "tuned" and F.range < math.inf:
        torch.testing.assert_close(learner.average_bound, torch.full_like(cumulative_cost, formula))
    if rate == "adaptive":
        assert (learner.average_bound <= 1.6 * formula).all()


def test_follow_the_leader_linear_regret(device):
    leader = on.FollowTheLeader(on.Simplex(2), device=device)
    weights = on.MultiplicativeWeights(2, device=device)
    for _ in range(400):
        loss = leader.play()
        leader.update(loss)
        weights.update(loss)
    assert 200 <= leader.regret <= leader.bound
    assert weights.regret <= weights.bound < 40


def test_optimistic_bound_on_predictable_losses(device):
    plain, optimistic_learner, informed_learner = (
        on.MultiplicativeWeights(8, optimistic=optimistic, device=device)
        for optimistic in (False, True, True)
    )
    phases = make_gaussian_tensor(device, 8)
    for step in range(300):
        loss = (phases + step / 50).sin()
        informed_learner.hint(loss)
        for learner in (plain, optimistic_learner, informed_learner):
            learner.update(loss)
    assert optimistic_learner.regret <= optimistic_learner.bound < plain.bound / 3
    assert informed_learner.regret <= informed_learner.bound < 1e-9


@pytest.mark.parametrize("batch", [2, 2000])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float32, 5e37),
        (torch.float32, 1e-30),
        (torch.float64, 1e290),
        (torch.float64, 1e-200),
    ],
)
def test_multiplicative_weights_scale_invariance(device, batch, dtype, scale):
    unit, scaled, fixed = (
        on.MultiplicativeWeights(9, batch=batch, device=device, dtype=dtype, eta=eta)
        for eta in (None, None, 1e-30)
    )
    for step in range(20):
        loss = make_gaussian_tensor(device, 9, batch, seed=step).abs().to(dtype)
        unit.update(loss)
        scaled.update(loss * scale)
        fixed.update(loss * scale)
    torch.testing.assert_close(scaled.play(), unit.play())
    torch.testing.assert_close(scaled.bound / scale, unit.bound, rtol=1e-5, atol=0)
    assert compute_violation(fixed.domain, fixed.play()) < 1e-5
    assert (fixed.regret <= fixed.bound).all()


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
def test_compiled_round_matches_reference(device, rate, dtype, tolerance):
    options = {"batch": 4099, "device": device, "dtype": dtype, **RATES[rate]}
    fast = on.MultiplicativeWeights(31, **options)
    with kernels.override_backend(kernels.Backend()):
        plain = on.MultiplicativeWeights(31, **options)
    for step in range(5):
        loss = (step * make_gaussian_tensor(device, 4099, 31, seed=step).T).to(dtype)
        for learner in (fast, plain):
            if step == 3:
                learner.hint(loss / 2)
            learner.update(loss)
        torch.testing.assert_close(fast.play(), plain.play(), rtol=tolerance, atol=1e-30)
        for name in ("regret", "bound", "eta", "total_loss"):
            actual, expected = getattr(fast, name), getattr(plain, name)
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def test_batch_members_are_independent(device):
    etas = torch.tensor([0.1, 7.0], device=device)
    both = on.MatrixMultiplicativeWeights(3, eta=etas, batch=2, device=device)
    second = on.MatrixMultiplicativeWeights(3, eta=7.0, device=device)
    for step in range(5):
        loss = make_gaussian_tensor(device, 3, 3, 2, seed=step)
        both.update(loss)
        second.update(loss[..., 1])
    torch.testing.assert_close(both.play()[..., 1], second.play())
    torch.testing.assert_close(both.bound[1], second.bound)


def test_single_expert_zero_regret(device):
    for options in RATES.values():
        learner = on.MultiplicativeWeights(1, device=device, **options)
        learner.update([3.0])
        assert learner.play() == 1 and learner.regret == 0 <= learner.bound


@pytest.mark.parametrize("batch", [1, 8000])
def test_invalid_losses_raise(device, batch):
    learner = on.MultiplicativeWeights(3, batch=batch, device=device)
    with pytest.raises(InputError, match="last axis"):
        learner.update(torch.zeros(batch, 3, device=device))
    learner.update(torch.full((3, batch), math.inf, device=device))
    with pytest.raises(InputError, match="NaN or infinite"):
        _ = learner.regret
    for options in ({"horizon": 5}, {"eta": 1, "horizon": 5, "width": 1}, {"eta": 0}):
        with pytest.raises(InputError, match="eta"):
            on.MultiplicativeWeights(3, **options)


BARRIERS = [
    on.LogBarrier(on.Simplex(3)),
    on.BoxBarrier(on.Box(3, -0.25, 0.5)),
    on.BallBarrier(on.Ball(3, 0.5)),
]


@pytest.mark.parametrize("barrier", BARRIERS, ids=repr)
def test_explore_dikin_ellipsoid_unbiased(device, barrier):
    x = barrier.argmin(3 * make_gaussian_tensor(device, 3))
    step, dual = barrier.explore(
        x[:, None].expand(3, 100_000), make_gaussian_tensor(device, 3, 100_000)
    )
    hessian = torch.autograd.functional.hessian(barrier, x)
    torch.testing.assert_close(hessian @ step, dual)
    torch.testing.assert_close((step * dual).sum(0), torch.ones_like(step[0]))
    loss, move = make_gaussian_tensor(device, 3, seed=1), step[:, 0]
    estimate = barrier.dimension * (loss @ step * dual).mean(1)
    assert abs((estimate - loss) @ move) < 0.02 * loss.norm() * step.norm(dim=0).max()


@pytest.mark.parametrize("barrier", BARRIERS, ids=repr)
def test_bandit_regret_bound(device, barrier):
    rounds = 2500
    learner = on.BanditLearner(barrier, horizon=rounds, batch=16, device=device)
    mean_loss = torch.tensor([[0.6], [-0.6], [0.6]], device=device)
    last = learner.play()
    for step in range(1, rounds + 1):
        x = learner.play()
        learner.update(mean_loss + 0.1 * last)  # adapts to the past
        last = x
        if step == rounds // 10:
            early = learner.average_regret.mean()
    assert compute_violation(barrier.domain, x) < 1e-6
    assert learner.regret.mean() <= learner.bound.min()
    assert learner.average_regret.mean() < 0.6 * early


def test_bandit_observe_matches_update(device):
    informed_learner, bandit_learner = (
        on.BanditLearner(BARRIERS[0], horizon=20, device=device, dtype=torch.float64) for _ in "ab"
    )
    for step in range(20):
        loss = make_gaussian_tensor(device, 3, seed=step).tanh()
        informed_learner.update(loss)
        bandit_learner.observe(float(bandit_learner.play() @ loss))
    torch.testing.assert_close(bandit_learner.play(), informed_learner.play())
    torch.testing.assert_close(bandit_learner.estimated_regret, informed_learner.estimated_regret)
    with pytest.raises(InputError, match="estimated_regret"):
        _ = bandit_learner.regret


@pytest.mark.parametrize("sparse", [False, True])
def test_sketch_matches_dense_learner(device, sparse):
    sketch = on.SketchedMatrixWeights(12, width=9, eta=2, rank=4000, device=device)
    dense = on.MatrixMultiplicativeWeights(12, eta=2, device=device)
    for step in range(3):
        loss = make_gaussian_tensor(device, 12, 12, seed=step).relu()
        sketch.update(loss.to_sparse() if sparse and step < 2 else loss)
        dense.update(loss)
    V = sketch.play().double()
    assert (V @ V.T - dense.play()).norm() < 0.05
    assert abs(sketch.regret - dense.regret) < 0.2


def test_sketch_regret_bound_with_operator(device):
    n, rounds = 3000, 60
    options = {"horizon": rounds, "width": 1, "rank": 4, "device": device}
    sketch = on.SketchedMatrixWeights(n, operator=lambda d: lambda x: d[:, None] * x, **options)
    cumulative_cost, total = 0, 0
    for _ in range(rounds):
        weights = sketch.play().double().square().sum(1)
        loss = 0.9 + 0.1 * (weights > 1 / n).double()
        loss[7] -= 1.9
        cumulative_cost, total = cumulative_cost + weights @ loss, total + loss
        sketch.update(loss)
    assert cumulative_cost - total.min() <= sketch.regret <= cumulative_cost - total.min() + 0.2
    assert sketch.regret <= sketch.bound < 1.1 * rounds
    assert weights[7] > 0.9

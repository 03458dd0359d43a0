import math

import pytest
import torch
from scipy.optimize import linprog

from tests.online.cases import (
    BOX,
    ON_SIMPLEX,
    REGULARIZERS,
    N,
    compute_violation,
    make_gaussian_tensor,
)
from torchflow import InputError
from torchflow import online as on

parametrize_regularizers = pytest.mark.parametrize("F", REGULARIZERS, ids=repr)


def sample_points(F, device, seed):
    """200 points inside the domain, from the center out to the boundary."""
    sizes = torch.logspace(-2, 2, 200, dtype=torch.float64, device=device)
    return F.argmin(sizes * make_gaussian_tensor(device, *F.domain.shape, 200, seed=seed))


def compute_primal_norm(F, x):
    if isinstance(F, on.Spectral):
        x = torch.linalg.eigvalsh(x.permute(2, 0, 1)).T
    return x.norm(F.norm, dim=0)


@parametrize_regularizers
def test_argmin_strong_convexity(device, F):
    loss, eta = (
        make_gaussian_tensor(device, *F.domain.shape, 200),
        make_gaussian_tensor(device, 200, seed=1).exp(),
    )
    x = F.argmin(loss, eta)
    assert compute_violation(F.domain, x) < 1e-12
    for fraction in (1e-3, 0.1, 1.0):
        other = x.lerp(sample_points(F, device, 2), fraction)
        excess = F.domain.inner(other - x, loss) + eta * (F(other) - F(x))
        assert (
            excess >= eta * F.strong_convexity / 2 * compute_primal_norm(F, other - x) ** 2 - 1e-7
        ).all()


@parametrize_regularizers
def test_range_diameter_and_dual_norm(device, F):
    loss = make_gaussian_tensor(device, *F.domain.shape, 200)
    vertices, center = F.domain.best_response(loss), F.argmin(0 * loss)
    if F.range < math.inf:
        assert float((F(vertices) - F(center)).max()) == pytest.approx(F.range, abs=1e-6)
    shrunk = vertices.lerp(center, 1 / 11)
    assert (F(shrunk) - F(center) <= F.reach(10) + 1e-9).all()
    moves = vertices - F.domain.best_response(-loss)
    assert (compute_primal_norm(F, moves) <= F.diameter + 1e-9).all()
    assert (
        F.domain.inner(moves, -loss) <= compute_primal_norm(F, moves) * F.dual_norm(loss) + 1e-9
    ).all()


@parametrize_regularizers
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_argmin_scale_invariance(device, F, dtype):
    loss = make_gaussian_tensor(device, *F.domain.shape, 4).to(dtype)
    expected = F.argmin(loss)
    assert expected.dtype == dtype
    torch.testing.assert_close(F.argmin(loss[..., 0]), expected[..., 0])
    for scale in (1e-14, 1e14):
        torch.testing.assert_close(F.argmin(scale * loss, scale), expected)
    for eta in (1e-14, 1e-307):
        x = F.argmin(1e14 * loss, eta)
        assert compute_violation(F.domain, x) < 1e-5
        torch.testing.assert_close(x, F.domain.best_response(loss), atol=1e-4, rtol=0)


@pytest.mark.parametrize("F", ON_SIMPLEX, ids=repr)
def test_spectral_rotation_equivariance(device, F):
    values, rotation = (
        make_gaussian_tensor(device, N),
        torch.linalg.qr(make_gaussian_tensor(device, N, N)).Q,
    )
    loss, lifted = rotation * values @ rotation.T, on.Spectral(F)
    expected = rotation * F.argmin(values, 0.7) @ rotation.T
    torch.testing.assert_close(lifted.argmin(loss, 0.7), expected)
    weights, vectors = lifted.factors(loss, 0.7)
    torch.testing.assert_close(vectors * weights @ vectors.T, expected)


def test_spectral_entropy_matches_matrix_exp(device):
    loss = make_gaussian_tensor(device, N, N)
    expected = torch.matrix_exp(-(loss + loss.T) / 2)
    actual = on.Spectral(on.Entropy(on.Simplex(N))).argmin(loss)
    torch.testing.assert_close(actual, expected / expected.trace())


@parametrize_regularizers
def test_argmin_is_differentiable(device, F):
    loss = 0.3 * make_gaussian_tensor(device, *F.domain.shape)
    assert torch.autograd.gradcheck(F.argmin, loss.requires_grad_())


@pytest.mark.parametrize("n", [1, 2, 20_000])
def test_argmin_normalization(device, n):
    simplex = on.Simplex(n)
    loss = make_gaussian_tensor(device, n, 4) * torch.tensor([0, 1e-3, 1, 1e3], device=device)
    for F in (
        on.PNorm(simplex, 1.001),
        on.PNorm(simplex, 2),
        on.SquareRoot(simplex),
        on.Entropy(on.CappedSimplex(n, 1 / n)),
        on.Entropy(on.CappedSimplex(n, 3 / n)),
    ):
        assert compute_violation(F.domain, F.argmin(loss)) < 1e-9
    torch.testing.assert_close(on.PNorm(simplex, 2).argmin(loss), simplex.project(-loss / 2))


def test_capped_minimum_matches_linprog(device):
    loss = make_gaussian_tensor(device, 9)
    expected = linprog(loss.tolist(), A_eq=[[1] * 9], b_eq=[1], bounds=(0, 0.23)).fun
    assert float(on.CappedSimplex(9, 0.23).minimum(loss)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: on.Simplex(0), "integer of at least 1"),
        (lambda: on.CappedSimplex(4, 0.2), "cannot sum to 1"),
        (lambda: on.Box(2, 1.0, 0.0), "lower < upper"),
        (lambda: on.Ball(2, -1), "radius"),
        (lambda: on.Entropy(4), "needs a Simplex"),
        (lambda: on.LogBarrier(BOX), "needs a Simplex"),
        (lambda: on.PNorm(on.Simplex(3), 3), "p must be"),
        (lambda: on.PNorm(on.Ball(3), 1.5), "exponent of the Ball"),
        (lambda: on.Euclidean(on.CappedSimplex(4, 0.5)), "Euclidean methods"),
        (lambda: ON_SIMPLEX[0].argmin(torch.ones(2, N)), "batch axis"),
        (lambda: ON_SIMPLEX[0].argmin(torch.ones(N), 0), "eta"),
        (lambda: on.Spectral(on.Euclidean(BOX)), "simplex"),
    ],
)
def test_invalid_arguments_raise(create, message):
    with pytest.raises(InputError, match=message):
        create()

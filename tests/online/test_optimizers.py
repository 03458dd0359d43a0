import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linprog, nnls

from tests.online.cases import compute_violation, make_gaussian_tensor
from torchflow import ConvergenceError, InputError
from torchflow import online as on


def compute_game_value(A):
    """min over the simplex of max_j (xᵀA)_j."""
    (m, n), A = A.shape, A.cpu().numpy()
    limits = [(0, None)] * m + [(None, None)]
    rows = np.c_[A.T, -np.ones(n)]
    return linprog([0] * m + [1], rows, [0] * n, [[1] * m + [0]], [1], limits).fun


@pytest.mark.parametrize("kind", [on.Entropy, on.Euclidean, on.SquareRoot])
@pytest.mark.parametrize("scale", [1e-14, 1e14])
def test_mirror_descent_piecewise_linear(device, kind, scale):
    A = make_gaussian_tensor(device, 6, 9, 3) + 3

    def f(x):
        return scale * (x[:, None] * A).sum(0).amax(0)

    reports = []
    options = {"batch": 3, "device": device, "dtype": torch.float64, "callback": reports.append}
    result = on.mirror_descent(f, kind(on.Simplex(6)), eps=0.01, **options)
    optimum = scale * A.new_tensor([compute_game_value(A[..., j]) for j in range(3)])
    assert (result.bound <= optimum * (1 + 1e-9)).all() and (optimum <= result.value).all()
    assert (result.gap <= 0.01).all() and reports[-1].fraction == 1
    torch.testing.assert_close(result.value, f(result.x), atol=0, rtol=1e-12)


def test_mirror_descent_subgradient_zero_optimum(device):
    target = make_gaussian_tensor(device, 4).tanh().float()
    arguments = lambda x: (x - target).abs().sum().detach(), on.Euclidean(on.Box(4, -1, 1))
    options = {"subgradient": lambda x: (x - target).sign(), "device": device}
    result = on.mirror_descent(*arguments, **options)
    assert result.bound <= 1e-6 and result.value < 0.05 and result.x.dtype == torch.float32
    with pytest.raises(ConvergenceError, match="atol") as error:
        on.mirror_descent(*arguments, eps=0.01, max_steps=50, **options)
    assert error.value.best.steps == 50
    with pytest.raises(InputError, match="autograd"):
        on.mirror_descent(*arguments, device=device)


def test_mirror_descent_on_density_matrices(device):
    C = make_gaussian_tensor(device, 5, 5)
    F = on.Spectral(on.Entropy(on.Simplex(5)))
    result = on.mirror_descent(lambda X: (C * X).sum(), F, device=device, dtype=C.dtype, eps=1e-3)
    assert result.bound - 1e-9 <= torch.linalg.eigvalsh(C + C.T)[0] / 2 <= result.value


def test_mirror_descent_optimal_start(device):
    result = on.mirror_descent(lambda x: x @ x, on.Entropy(on.Simplex(3)), device=device)
    assert result.gap < 1e-6


def test_custom_regularizer(device):
    class Weighted(on.Regularizer):
        domain, norm, strong_convexity, range = on.Box(2, -1, 1), 2, 1, 2.5

        def __call__(self, x):
            return (x[0] ** 2 + 4 * x[1] ** 2) / 2

        def argmin(self, loss, eta=1.0):
            return (-torch.stack((loss[0], loss[1] / 4)) / eta).clamp(-1, 1)

    result = on.mirror_descent(lambda x: (x - 2).abs().sum(), Weighted(), device=device)
    assert result.bound <= 2 <= result.value < 2.03


@pytest.mark.parametrize("scale", [1e-14, 1, 1e14])
def test_acceleration_reduces_steps(device, scale):
    A, b = (
        make_gaussian_tensor(device, 14, 10) * 0.8 ** torch.arange(10, device=device),
        make_gaussian_tensor(device, 14, 2),
    )
    exact = torch.linalg.lstsq(A, b).solution

    def f(x):
        return scale * (A @ x - b).square().sum(0)

    modulus = scale * 2 * float(torch.linalg.svdvals(A)[-1]) ** 2
    fast, plain = (
        on.gradient_descent(f, 0 * exact, accelerated=accelerated, strong_convexity=modulus)
        for accelerated in (True, False)
    )
    for result in (fast, plain):
        assert (result.x - exact).norm() < 1e-3 * exact.norm()
        assert (result.bound <= f(exact)).all() and (result.gap < 1e-6).all()
    assert fast.steps < plain.steps / 3


def test_strong_convexity_tightens_bound_on_domain(device):
    start, bounds = torch.ones(2, dtype=torch.float64, device=device), []
    for modulus in (None, 2):
        options = {"domain": on.Box(2, -1e3, 1e3), "strong_convexity": modulus, "max_steps": 1}
        with pytest.raises(ConvergenceError) as error:
            on.gradient_descent(lambda x: (x - 0.3).square().sum(0), start, **options)
        bounds.append(float(error.value.best.bound))
    assert bounds[0] < -1 and bounds[1] == pytest.approx(0, abs=1e-12)


def test_projected_descent_matches_nonnegative_least_squares(device):
    A, b = make_gaussian_tensor(device, 12, 6), make_gaussian_tensor(device, 12, seed=1)
    exact, residual = nnls(A.cpu(), b.cpu())
    result = on.gradient_descent(
        lambda x: (A @ x - b).square().sum(),
        -torch.ones_like(A[0]),
        gradient=lambda x: 2 * A.T @ (A @ x - b),
        domain=on.Box(6, 0, 10),
    )
    assert result.bound - 1e-12 <= residual**2 <= result.value + 1e-12
    assert np.allclose(result.x.cpu(), exact, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_descent_overflow_and_optimal_start(device, dtype):
    start = torch.tensor([[1e-3, 0], [0, 0]], dtype=dtype, device=device)
    result = on.gradient_descent(lambda x: (1e3 * x).cosh().sum(0), start)
    assert result.x.abs().max() < 1e-6 and result.x.dtype == dtype
    shifted = on.gradient_descent(lambda x: (x.exp() - 50 * x).sum(0), start)
    assert (shifted.x.exp() - 50).abs().max() < 0.01 and (shifted.gap == 1).all()
    inside = on.gradient_descent(lambda x: x.square().sum(0), start, domain=on.Simplex(2))
    assert compute_violation(on.Simplex(2), inside.x) < 1e-6 and (inside.gap < 1e-5).all()


def test_descent_invalid_functions_raise(device):
    start = torch.ones(3, 2, device=device)
    with pytest.raises(InputError, match="one value for each"):
        on.gradient_descent(torch.sum, start)
    with pytest.raises(InputError, match="NaN"):
        on.gradient_descent(lambda x: (-x).log().sum(0), start)
    with pytest.raises(ConvergenceError):
        on.gradient_descent(lambda x: x.sum(0), start, max_steps=100)


@settings(max_examples=12)
@given(st.integers(1, 7), st.integers(1, 7), st.integers(0, 99), st.sampled_from([1e-14, 1, 1e14]))
def test_solve_game_matches_linprog(device, m, n, seed, scale):
    A = make_gaussian_tensor(device, m, n, 2, seed=seed)
    result = on.solve_game(scale * A)
    for j in range(2):
        value, bound = float(result.value[j]) / scale, float(result.bound[j]) / scale
        assert bound - 1e-9 <= compute_game_value(A[..., j]) <= value + 1e-9
        assert value == pytest.approx(float((result.x[:, j] @ A[..., j]).max()))
        assert bound == pytest.approx(float((A[..., j] @ result.y[:, j]).min()))
        assert value - bound <= 1.001e-3 * (A[..., j].max() - A[..., j].min())


def test_solve_game_zero_value_constant_and_sparse(device):
    fair = on.solve_game(
        torch.tensor([[0, 1, -2], [-1, 0, 3], [2, -3, 0]], device=device), atol=1e-5
    )
    assert torch.allclose(fair.x, fair.x.new_tensor([3, 2, 1]) / 6, atol=1e-4)
    assert on.solve_game(torch.full((3, 7), 0.1, device=device)).gap == 0
    diagonal = torch.tensor([1.0, 2, 4], device=device).diag()
    for A in (diagonal.to_sparse(), sparse.csr_array(diagonal.cpu())):
        result = on.solve_game(A, eps=1e-4)
        assert result.bound <= 4 / 7 <= result.value and result.gap <= 1e-4
    with pytest.raises(InputError, match="finite"):
        on.solve_game([[1, float("nan")]])

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchflow import ConvergenceError, InputError
from torchflow.linalg.chebyshev import chebyshev_multiply
from torchflow.linalg.exponential import exp_multiply, scaled_exp_multiply
from torchflow.linalg.lanczos import eigenvalue_bounds, lanczos_multiply


def make_problem(device, n=60, k=3, seed=0):
    """Return a matrix whose eigenvalues span [0, 1], its f(A) x by dense algebra, and x."""
    generator = torch.Generator().manual_seed(seed)
    samples = torch.randn(n, n + k, dtype=torch.float64, generator=generator).to(device)
    vectors, x = torch.linalg.qr(samples[:, :n]).Q, samples[:, n:]
    values = torch.linspace(0, 1, n, dtype=torch.float64, device=device) ** 2
    return vectors * values @ vectors.T, lambda f: vectors * f(values) @ (vectors.T @ x), x


@given(
    st.sampled_from([1, 2, 7, 80]),
    st.sampled_from([0.0, 3.0, -1.0, -40.0, -3000.0]),
    st.sampled_from([1e-14, 1.0, 1e14]),
    st.sampled_from([1e-3, 1e-9]),
    st.booleans(),
)
def test_exponential_tolerance(device, n, t, scale, rtol, chebyshev):
    A, apply_exactly, x = make_problem(device, n)
    spectrum = (0, scale) if chebyshev else None
    actual = exp_multiply((scale * A).matmul, x, t / scale, spectrum=spectrum, rtol=rtol)
    expected = apply_exactly(lambda v: (t * v).exp())
    size = x.norm(dim=0) * math.exp(max(t, 0)) if chebyshev else expected.norm(dim=0)
    assert ((actual - expected).norm(dim=0) <= rtol * size).all()


@pytest.mark.parametrize("spectrum", [None, (0, 1)])
def test_exponential_shape_and_dtype(device, spectrum):
    A, apply_exactly, x = make_problem(device, k=1)
    actual = exp_multiply(A.float().matmul, x[:, 0].float(), [-1, -5], spectrum=spectrum)
    expected = torch.stack([apply_exactly(lambda v, t=t: (t * v).exp())[:, 0] for t in (-1, -5)])
    torch.testing.assert_close(actual, expected.float(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("spectrum", [None, (0, 1)])
def test_reused_buffers_zero_columns_and_eigenvectors(device, spectrum):
    values = torch.linspace(0, 1, 30, dtype=torch.float64, device=device)[:, None]
    x = torch.zeros(30, 3, dtype=torch.float64, device=device)
    x[4, 1], x[:, 2] = 2, 1
    out = torch.empty_like(x)
    actual = exp_multiply(lambda v: torch.mul(values, v, out=out), x, -9, spectrum=spectrum)
    torch.testing.assert_close(actual, (-9 * values).exp() * x, atol=1e-7, rtol=0)
    assert exp_multiply(lambda v: v, x[:, :0], spectrum=spectrum).shape == (30, 0)


def test_scaled_exponential_avoids_overflow(device):
    A, apply_exactly, x = make_problem(device)
    direction, log_norm = scaled_exp_multiply(A.matmul, x, 1e4)
    shifted = apply_exactly(lambda v: (1e4 * (v - 1)).exp())
    torch.testing.assert_close(direction, shifted / shifted.norm(dim=0))
    torch.testing.assert_close(log_norm, 1e4 + shifted.norm(dim=0).log())
    with pytest.raises(InputError, match="overflows"):
        exp_multiply(A.matmul, x, 1e4)


@pytest.mark.parametrize("f", [lambda v: 1 / (v + 0.01), lambda v: (v + 0.1).sqrt(), torch.cos])
def test_general_matrix_functions(device, f):
    A, apply_exactly, x = make_problem(device, 200)
    for actual in (chebyshev_multiply(A.matmul, x, f, (0, 1)), lanczos_multiply(A.matmul, x, f)):
        assert (actual - apply_exactly(f)).norm() <= 1e-7 * apply_exactly(f).norm()


def test_chebyshev_gradients(device):
    A, _, x = make_problem(device, 4, 2)
    inputs = [A, x, A.new_tensor(-0.7)]

    def run(A, x, t):
        return exp_multiply(((A + A.T) / 2).matmul, x, t, spectrum=(-1, 2), rtol=1e-12)

    assert torch.autograd.gradcheck(run, [each.clone().requires_grad_() for each in inputs])


def test_matrix_function_errors(device):
    A, _, x = make_problem(device)
    with pytest.raises(InputError, match="eigenvalues in"):
        exp_multiply(A.matmul, x, -20, spectrum=(0, 0.7))
    with pytest.raises(ConvergenceError, match="max_steps"):
        exp_multiply(A.matmul, x, -1000, max_steps=10)
    with pytest.raises(ConvergenceError, match="max_steps"):
        lanczos_multiply(A.matmul, x, lambda v: (-1e9 * (v + 1)).exp(), max_steps=10)
    with pytest.raises(InputError, match="operator returned NaN"):
        exp_multiply((A * math.nan).matmul, x)


@given(st.sampled_from([1, 5, 400, 3000]), st.integers(0, 99), st.sampled_from([1e-14, 1, 1e14]))
def test_eigenvalue_bounds_tightness(device, n, seed, scale):
    generator = torch.Generator().manual_seed(seed)
    values = scale * (torch.rand(n, 2, dtype=torch.float64, generator=generator) - 0.3).to(device)
    lower, upper = eigenvalue_bounds(lambda x: values * x, values, seed=seed)
    smallest, largest = values.aminmax(dim=0)
    margin = 0.0101 * (largest - smallest) + 1e-12 * scale
    assert ((smallest - margin <= lower) & (lower <= smallest)).all()
    assert ((largest <= upper) & (upper <= largest + margin)).all()


def test_eigenvalue_bounds_after_breakdown(device):
    like = torch.empty(500, dtype=torch.float64, device=device)
    lower, upper = eigenvalue_bounds(lambda x: 3 * x, like)
    assert 3 - 1e-9 < lower <= 3 <= upper < 3 + 1e-9


@pytest.mark.parametrize(
    "options",
    [{"t": "x"}, {"spectrum": "xy"}, {"spectrum": (0,)}, {"spectrum": (0, 1), "max_steps": 5}],
)
def test_exponential_rejects_invalid_options(device, options):
    with pytest.raises(InputError, match=f"^{list(options)[-1]} "):
        exp_multiply(torch.neg, torch.ones(2, device=device), **options)

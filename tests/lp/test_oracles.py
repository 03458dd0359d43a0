import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from tests.online.cases import make_gaussian_tensor
from torchflow import ConvergenceError, InputError
from torchflow.lp import feasibility, semidefinite_feasibility
from torchflow.online import Ball, Box, Simplex


@settings(max_examples=12)
@given(st.integers(1, 9), st.integers(1, 6), st.integers(0, 99), st.sampled_from([1e-14, 1, 1e14]))
def test_feasibility_matches_linprog(device, m, n, seed, units):
    A = make_gaussian_tensor(device, m, n, seed=seed)
    b = make_gaussian_tensor(device, m, 1, seed=seed + 1) + torch.tensor([-2, -1, 1], device=device)
    result = feasibility(units * A, units * b, Box(n), eps=0.05, scale=units)
    rows, limits = np.c_[-A.cpu(), -np.ones(m)], [(0, 1)] * n + [(None, None)]
    for j, (x, y) in enumerate(zip(result.x.T, result.y.T, strict=True)):
        reference = linprog([0] * n + [1], rows, (-b[:, j]).tolist(), bounds=limits)
        assert result.bound[j] - 1e-9 <= reference.fun <= result.value[j] + 1e-9
        if result.feasible[j]:
            assert (x >= 0).all() and (x <= 1).all() and (A @ x >= b[:, j] - 0.05).all()
        else:
            assert (y >= 0).all() and (y @ A).relu().sum() < y @ b[:, j]


@pytest.mark.parametrize(("capacity", "feasible"), [(0.34, True), (0.32, False)])
def test_feasibility_with_oracle_function(device, capacity, feasible):
    def select_shortest_path(cost):
        return torch.nn.functional.one_hot(cost.argmin(), 3)

    result = feasibility(-torch.eye(3, device=device).to_sparse(), -capacity, select_shortest_path)
    assert result.feasible == feasible and result.x.dtype == torch.float32
    assert not feasible or result.x.max() <= 1.01 * capacity


def test_homogeneous_and_empty_rows(device):
    A = torch.tensor([[1e14, -1e14], [-2e-14, 2e-14], [0, 0]], device=device)
    result = feasibility(A, 0, Simplex(2))
    assert result.feasible and (result.x - 0.5).abs().max() <= 0.005
    assert not feasibility(A, [0, 0, 1], Simplex(2)).feasible


def test_invalid_oracle_and_max_steps_raise(device):
    A, box = make_gaussian_tensor(device, 9, 4), Box(4, -1, 1)
    with pytest.raises(InputError, match="minimize"):
        feasibility(A, -1, lambda cost: box.best_response(-cost) * (1 + cost.norm()))
    with pytest.raises(InputError, match="shape"):
        feasibility(A, 1, lambda cost: cost[:2])
    with pytest.raises(InputError, match="NaN"):
        feasibility(A, 1, lambda cost: cost / 0)
    with pytest.raises(InputError, match="4 variables"):
        feasibility(A, 1, Box(3))
    with pytest.raises(ConvergenceError, match="max_steps"):
        feasibility(A, A[:, 0] / 3, box, eps=1e-6, max_steps=3)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("units", [1e-14, 1e14])
def test_semidefinite_frame_threshold(device, sparse, units):
    # The largest λ_min of a convex combination of these projections is 1/4.
    vectors = torch.cat(
        (torch.linalg.qr(make_gaussian_tensor(device, 4, 4)).Q, make_gaussian_tensor(device, 5, 4))
    )
    vectors /= vectors.norm(dim=1, keepdim=True)
    A = units * vectors[:, :, None] * vectors[:, None]
    B = units * torch.eye(4, device=device)[..., None] * A.new_tensor([0.24, 0.26])
    result = semidefinite_feasibility(A.to_sparse() if sparse else A, B, Simplex(9), eps=0.02)
    assert result.feasible.tolist() == [True, False]
    assert torch.linalg.eigvalsh(A.permute(1, 2, 0) @ result.x[:, 0])[0] >= 0.24 * 0.98 * units
    Y = result.y[..., 1]
    assert torch.linalg.eigvalsh(Y)[0] >= 0 and (A * Y).sum((1, 2)).max() < (B[..., 1] * Y).sum()


def test_semidefinite_bounds_on_max_cut(device):
    # diag(x) ⪰ L/4 with Σx = α is feasible from α = 9/4 on, the relaxed cut of a triangle.
    eye = torch.eye(3, device=device)
    for alpha, feasible in ((2.3, True), (2.1, False)):
        result = semidefinite_feasibility(alpha * eye.diag_embed(), (3 * eye - 1) / 4, Simplex(3))
        assert result.feasible == feasible
    with pytest.raises(InputError, match=r"\(d, n, n\)"):
        semidefinite_feasibility(eye, eye, Ball(3))

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linprog

from torchflow import ConvergenceError, InputError, kernels
from torchflow.benchmarks.tasks.covering import read_setcover
from torchflow.kernels.max_product import compute_argmax_product, compute_max_product
from torchflow.linalg.sparse_matrix import SparseMatrix
from torchflow.lp import covering_lp, packing_lp, round_cover

parametrize_methods = pytest.mark.parametrize("method", ["auto", "mwu"])
sizes, seeds = st.integers(1, 12), st.integers(0, 10_000)
# The LP optimum and the best known integer cover.
OR_LIBRARY = {
    "scp41.txt": (429, 429),
    "scpa1.txt": (246.836842, 253),
    "scpd1.txt.gz": (55.308832, 60),
    "scpcyc08.txt": (256, 342),
    "rail516.txt.gz": (182, 182),
}


def make_edge_case_program(m, n, seed, spread=2.0):
    """Two feasible programs, with empty rows and columns and zero costs and demands."""
    rng = np.random.default_rng(seed)
    A, b, c = (
        rng.lognormal(0, spread, shape) * (rng.random(shape) < density)
        for shape, density in (((m, n), 0.4), ((m, 2), 0.8), ((n, 2), 0.9))
    )
    return A, b * A.any(1)[:, None], c


def convert_to_tensors(device, *arrays, dtype=torch.float64):
    return [torch.tensor(array, dtype=dtype, device=device) for array in arrays]


def check_cover(A, b, c, x, y, value, bound, eps=0.01):
    A, b, c, x, y = (each.double() for each in (A, b, c, x, y))
    assert (x >= 0).all() and (y >= 0).all() and (A @ x >= b).all() and (A.t() @ y <= c).all()
    torch.testing.assert_close(value, (c * x).sum(0), rtol=1e-12, atol=0)
    torch.testing.assert_close(bound, (b * y).sum(0), rtol=1e-12, atol=0)
    assert (value - bound <= eps * value).all()


@parametrize_methods
@given(sizes, sizes, seeds)
def test_lp_matches_linprog(device, method, m, n, seed):
    A, b, c = make_edge_case_program(m, n, seed)
    optimum = [linprog(c[:, j], -A, -b[:, j]).fun for j in range(2)]
    A, b, c, optimum = convert_to_tensors(device, A, b, c, optimum)
    cover, packing = covering_lp(A, b, c, method=method), packing_lp(A.T, c, b, method=method)
    check_cover(A, b, c, cover.x, cover.y, cover.value, cover.bound)
    check_cover(A, b, c, packing.y, packing.x, packing.bound, packing.value)
    assert (cover.bound <= optimum * (1 + 1e-6)).all() and (
        optimum * (1 - 1e-6) <= cover.value
    ).all()


@parametrize_methods
@settings(max_examples=15)
@given(sizes, sizes, seeds, st.sampled_from([torch.float32, torch.float64]))
def test_lp_extreme_scales(device, method, m, n, seed, dtype):
    A, b, c = make_edge_case_program(m, n, seed, spread=5 if dtype == torch.float32 else 15)
    rng = np.random.default_rng(seed)
    rows, columns = (1e14 ** rng.integers(-1, 2, (size, 1)) for size in (m, n))
    columns = columns ** (dtype == torch.float64)
    A, b, c = convert_to_tensors(device, rows * A * columns.T, rows * b, columns * c, dtype=dtype)
    result = covering_lp(A, b, c, method=method, max_steps=5000)
    assert result.x.dtype == result.y.dtype == dtype
    check_cover(A, b, c, result.x, result.y, result.value, result.bound)


@parametrize_methods
@pytest.mark.parametrize("name", OR_LIBRARY)
def test_or_library(device, data, name, method):
    A, c = read_setcover(data / "setcover" / name)
    A, c = convert_to_tensors(device, A.toarray(), c)
    A, (optimum, best_cover) = A.to_sparse(), OR_LIBRARY[name]
    result = covering_lp(A, 1, c, method=method)
    check_cover(A, torch.ones_like(result.y), c, result.x, result.y, result.value, result.bound)
    assert result.bound <= optimum <= result.value
    assert result.steps <= (200 if method == "auto" else 1500)
    if method == "auto":
        integer_cover = round_cover(A, 1, c, result.x)
        assert (
            A @ integer_cover.x.double() >= 1
        ).all() and integer_cover.value == c @ integer_cover.x.double()
        assert optimum <= integer_cover.value <= min(integer_cover.guarantee, 1.15 * best_cover)


def test_high_accuracy_and_progress(device):
    A, b, c = convert_to_tensors(device, *make_edge_case_program(40, 60, 1, spread=0.5))
    reports = []
    result = packing_lp(A.T, c, b, eps=1e-8, callback=reports.append)
    check_cover(A, b, c, result.y, result.x, result.bound, result.value, eps=1e-8)
    assert reports[-1].fraction == 1 and (reports[0].value < reports[0].bound).any()
    with pytest.raises(ConvergenceError, match="max_steps") as error:
        covering_lp(A, b, c, eps=1e-8, max_steps=16)
    best = error.value.best
    check_cover(A, b, c, best.x, best.y, best.value, best.bound, eps=1)


def test_matrix_formats():
    dense = [[1, 1, 0], [0, 2, 2], [1, 0, 1]]
    repeats = sparse.coo_array(
        ([1, 1, 0, 3, -1, 2, 1, 1], ([0, 0, 0, 1, 1, 1, 2, 2], [0, 1, 2, 1, 1, 2, 0, 2]))
    )
    forms = [
        dense,
        np.array(dense),
        repeats,
        sparse.csc_matrix(dense),
        torch.tensor(dense).to_sparse(),
    ]
    for A in forms:
        result = covering_lp(A, [1, 2, 1], 1)
        assert result.x.shape == (3,) and result.bound <= 1.5 <= result.value < 1.52
        assert result.x.dtype == (torch.float32 if torch.is_tensor(A) else torch.float64)
    assert repeats.nnz == 8


@parametrize_methods
@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (2, 2)])
def test_zero_demand(device, method, shape):
    result = covering_lp(torch.ones(shape, device=device), 0, 1, method=method)
    assert result.value == result.bound == result.gap == 0 and result.x.shape == shape[1:]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: covering_lp([[1, 1], [0, 0]], 1, 1), "infeasible: row 1"),
        (lambda: packing_lp([[1, 0], [1, 0]], 1, 1), "unbounded: column 1"),
        (lambda: covering_lp([[1, -1]], 1, 1), r"A\[0, 1\] is negative"),
        (lambda: packing_lp([[1]], [-1], 1), r"b\[0\] is negative"),
        (lambda: covering_lp([[1]], 1, -1), r"c\[0\] is negative"),
        (lambda: covering_lp([[1, np.nan]], 1, 1), r"A\[0, 1\] is NaN"),
        (lambda: packing_lp([[1]], np.inf, 1), "infinite"),
        (lambda: covering_lp([[1, 1]], [1, 1], 1), "to match A"),
        (lambda: covering_lp([[1]], [[1, 1]], [[1, 1, 1]]), "batch sizes"),
        (lambda: covering_lp([[1]], 1, 1, method="simplex"), "method"),
        (lambda: covering_lp([[1]], 1, 1, eps=0), "eps"),
        (lambda: covering_lp(torch.ones(1, 1), 1, 1, eps=1e-9), "float64"),
        (lambda: covering_lp(torch.full((1, 1), 1e-30), 1e30, 1), "range"),
        (lambda: round_cover([[1, 1]], 1, 1, [0.2, 0.2]), "does not cover row 0"),
    ],
)
def test_error_messages(call, message):
    with pytest.raises(InputError, match=message):
        call()


@given(sizes, sizes, seeds, st.booleans())
def test_round_cover_guarantee(device, m, n, seed, set_cover):
    A, b, c = make_edge_case_program(m, n, seed)
    if set_cover:
        A, b = np.sign(A), np.sign(b)
    A, b, c = convert_to_tensors(device, A, b, c)
    x = covering_lp(A, b, c, eps=0.1).x
    integer_cover = round_cover(A, b, c, x)
    assert integer_cover.x.dtype == torch.int64 and (A @ integer_cover.x.double() >= b).all()
    assert ((x.floor() <= integer_cover.x) & (integer_cover.x <= x.ceil())).all()
    assert (integer_cover.value <= integer_cover.guarantee).all()
    if set_cover:
        harmonic = sum(1 / d for d in range(1, int(A.sum(0).max()) + 1))
        assert (integer_cover.guarantee <= harmonic * (c * x).sum(0) * (1 + 1e-9)).all()


def test_round_cover_inexact_odd_cycle(device):
    cycle = torch.eye(9, device=device) + torch.eye(9, device=device).roll(1, 0)
    assert 5 <= round_cover(cycle, 1, 1, 0.5 - 1e-8).value <= 6


@pytest.mark.parametrize("weighted", [False, True])
def test_compiled_max_product_matches_reference(device, weighted):
    A, _, x = make_edge_case_program(300, 400, 0)
    A[5] = 0
    A, x = convert_to_tensors(device, A.round(), x.round())
    csr = SparseMatrix.from_input(A).csr
    terms = (A if weighted else A.sign())[:, :, None] * x
    actual = compute_argmax_product(csr, x, weighted=weighted)
    assert actual[0].equal(terms.amax(1)) and actual[0].equal(
        compute_max_product(csr, x, weighted=weighted)
    )
    assert actual[0].equal(terms.gather(1, actual[1][:, None])[:, 0])
    with kernels.override_backend(kernels.Backend()):
        assert all(map(torch.equal, actual, compute_argmax_product(csr, x, weighted=weighted)))


def test_compiled_pdhg_step_matches_reference(device):
    A, b, c = make_edge_case_program(300, 500, 0, spread=1)
    program = convert_to_tensors(device, A, b[:, 0], c[:, 0] + 0.1)
    actual = covering_lp(*program)
    with kernels.override_backend(kernels.Backend()):
        expected = covering_lp(*program)
    torch.testing.assert_close((actual.x, actual.y), (expected.x, expected.y))

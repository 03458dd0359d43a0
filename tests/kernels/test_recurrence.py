"""The fused recurrence and its adjoint on each backend, against dense algebra and autograd."""

from itertools import islice

import pytest
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import benchmarks.gpu.cases.walks  # noqa: F401
from benchmarks.gpu.counting import count_operations, use_cuda_path
from tests.graphs import make_random_tensor
from torchflow import kernels
from torchflow.diffusion.polynomial import apply_polynomials, apply_recurrence, ignore_progress
from torchflow.dispatch import Target
from torchflow.kernels import matrix_polynomial
from torchflow.linalg.eigenvalue_bounds import iterate_eigenvalue_intervals
from torchflow.linalg.sparse_operator import SparseOperator, group_entries

SIZE = 7


@pytest.fixture(params=["torch", "numba", "triton"])
def selected_backend(request, device, force_multithreading, monkeypatch):
    monkeypatch.setattr("torchflow.kernels.recurrence_steps.MAX_DENSE_ELEMENTS", 0)
    if request.param == "triton":
        backend = pytest.importorskip("torchflow.kernels._triton.backend").TritonBackend()
    elif request.param == "numba" and device.type != "cpu":
        pytest.skip("Numba runs on the CPU")
    else:
        is_plain = request.param == "torch"
        backend = kernels.Backend() if is_plain else kernels.select_backend(device, 2**40)
    with kernels.override_backend(backend):
        yield backend


def create_operator(device, is_laplacian):
    """Return an operator with a hub and an empty row, its dense matrix, and their parameters."""
    leaves = torch.arange(70, device=device) % 4 + 1
    rows = torch.cat((0 * leaves, leaves.new_tensor([1, 2, 5])))
    columns = torch.cat((leaves, leaves.new_tensor([2, 5, 3])))
    weight = (make_random_tensor(device, len(rows)).abs() / 200).requires_grad_()
    diagonal = (make_random_tensor(device, SIZE, seed=1) / 10).requires_grad_()
    values = weight
    if is_laplacian:
        rows, columns, values = (
            torch.cat((rows, columns)),
            torch.cat((columns, rows)),
            weight.repeat(2),
        )
    dense = values.new_zeros(SIZE, SIZE).index_put((rows, columns), values, accumulate=True)
    dense = diagonal.diag() + (dense.sum(1).diag() - dense if is_laplacian else dense)
    pattern = group_entries(rows, columns, SIZE)
    operator = SparseOperator(pattern, values[pattern.edge], diagonal, is_laplacian, is_laplacian)
    return operator, dense, (weight, diagonal)


def assert_same_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    direction = make_random_tensor(actual.device, *actual.shape, seed=5)
    gradients = (
        torch.autograd.grad(each, inputs, direction, retain_graph=True)
        for each in (actual, expected)
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("is_laplacian", "chebyshev", "series_shape", "column_count"),
    [(True, True, (2, 1, 4), 35), (False, True, (1, 35, 3), 35), (False, False, (1, 1, 4), 1)],
)
def test_polynomials_and_gradients(
    selected_backend, device, is_laplacian, chebyshev, series_shape, column_count
):
    operator, dense, parameters = create_operator(device, is_laplacian)
    x = make_random_tensor(device, SIZE, column_count, seed=2).requires_grad_()
    series = make_random_tensor(device, *series_shape, seed=3).requires_grad_()
    actual = apply_polynomials(operator, x, series, ignore_progress, chebyshev=chebyshev)
    expected = apply_recurrence(dense.matmul, x, series, ignore_progress, chebyshev=chebyshev)
    assert_same_gradients(actual, expected, (x, series, *parameters))
    assert_same_gradients(operator.multiply(x), dense @ x, (x, *parameters))


def test_replayed_steps_are_few_and_exact(device):
    pytest.importorskip("triton")
    x, series = make_random_tensor(device, SIZE, 2), make_random_tensor(device, 1, 1, 104) / 100
    results = []
    with use_cuda_path(device.type), torch.no_grad():
        operator, dense, _ = create_operator(device, True)
        arguments = operator.matrix, x, series.movedim(2, 0), True, ignore_progress
        counts = count_operations(
            lambda: results.append(matrix_polynomial.apply_polynomials(*arguments))
        )
        intervals = iterate_eigenvalue_intervals(
            operator.matrix, x[:, :1], failure=1e-6, max_steps=40
        )
        *_, (lower, upper) = islice(intervals, 3)
    assert counts.launches < 50
    torch.testing.assert_close(
        results[0], apply_recurrence(dense.matmul, x, series, ignore_progress)
    )
    largest = float(torch.linalg.eigvalsh(dense)[-1])
    assert lower == pytest.approx(largest) and largest <= upper < largest + 1e-6


@pytest.mark.parametrize("is_laplacian", [False, True])
def test_optimized_layout_gives_the_same_polynomials(selected_backend, device, is_laplacian):
    size, generator = 1100, torch.Generator().manual_seed(0)
    rows, columns = (size * torch.rand(2, 3000, generator=generator) ** 3).long().to(device)
    values, diagonal = make_random_tensor(device, 3000) / 100, make_random_tensor(device, size) / 4
    pattern = group_entries(rows, columns, size)
    matrix = SparseOperator(pattern, values, diagonal, is_laplacian=is_laplacian).matrix
    x, series = make_random_tensor(device, size, 1, seed=1), make_random_tensor(device, 4, 2, 1)
    if selected_backend.target is Target.TRITON:
        assert matrix_polynomial.optimize_layout(matrix, x) is matrix
        return
    actual, expected = (
        matrix_polynomial.apply_polynomials(each, x, series, True, ignore_progress)
        + matrix_polynomial.apply_matrix(each, x)
        for each in (matrix_polynomial.optimize_layout(matrix, x), matrix)
    )
    torch.testing.assert_close(actual, expected)


def test_edge_components_ignore_direction_and_zero_weights(selected_backend, device):
    generator = torch.Generator().manual_seed(0)
    edges, weight = torch.randint(60, (2, 70), generator=generator), torch.arange(70.0) % 4
    adjacency = coo_array((weight[weight > 0], edges[:, weight > 0].numpy()), (61, 61))
    expected_count, expected = connected_components(adjacency, connection="weak")
    actual = selected_backend.label_edge_components(edges.to(device), weight.to(device), 61)
    assert (actual.size, actual.label.tolist()) == (expected_count, expected.tolist())

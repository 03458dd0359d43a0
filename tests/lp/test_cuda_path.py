"""The Triton kernels of the linear programs, and their schedule on CUDA."""

import pytest
import torch

from benchmarks.gpu.counting import count_operations, use_cuda_path
from tests.lp.test_packing_covering import convert_to_tensors, make_edge_case_program
from torchflow import ConvergenceError, covering_lp, kernels
from torchflow.kernels.max_product import compute_argmax_product
from torchflow.linalg.sparse_matrix import SparseMatrix

triton_backend = pytest.importorskip("torchflow.kernels._triton.backend")


@pytest.mark.parametrize("weighted", [False, True])
def test_max_product_matches_definition(device, weighted):
    A, _, x = make_edge_case_program(30, 90, 0)
    A[5], A[6] = 0, 1  # an empty row and a hub
    A, x = convert_to_tensors(device, A.round(), x.round() - 1)
    results, csr = [], SparseMatrix.from_input(A).csr
    for backend in (kernels.Backend(), triton_backend.TritonBackend()):
        with kernels.override_backend(backend):
            results.append(compute_argmax_product(csr, x, weighted=weighted))
    assert all(map(torch.equal, *results))


def test_fused_steps_match_definition(device):
    program, results = convert_to_tensors(device, *make_edge_case_program(12, 9, 1, 0.5)), []
    for backend in (kernels.Backend(), triton_backend.TritonBackend()):
        with kernels.override_backend(backend), pytest.raises(ConvergenceError) as failure:
            covering_lp(*program, eps=1e-9, max_steps=6)
        results.append(failure.value.best)
    expected, actual = results
    assert actual.steps == 6
    torch.testing.assert_close((actual.x, actual.y), (expected.x, expected.y))


def test_steps_are_replayed(device):
    program, results = convert_to_tensors(device, *make_edge_case_program(40, 60, 1, 0.5)), []
    with use_cuda_path(device.type):
        counts = count_operations(lambda: results.append(covering_lp(*program, eps=1e-4)))
    assert counts.captures == 3 and counts.launches <= 250 + results[0].steps / 2

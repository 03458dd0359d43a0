"""The scheduling of CUDA's path, as far as it can be checked without a GPU."""

import contextlib
import shutil
import threading
from unittest import mock

import pytest
import torch

import torchflow as tf
from benchmarks.gpu.counting import count_operations, use_cuda_path
from tests.graphs import make_random_tensor
from torchflow import kernels
from torchflow.benchmarks.families import create_grid_with_hubs
from torchflow.dispatch import Target, select_target
from torchflow.graph import generators
from torchflow.kernels import cuda_graph
from torchflow.kernels.cuda_backend import CudaBackend
from torchflow.triton_toolchain import diagnose_triton

triton_backend = pytest.importorskip("torchflow.kernels._triton.backend")


def assert_solves(g, x, b):
    assert (g.laplacian().double() @ x - (b - b.mean(0))).norm() <= 1e-7 * b.norm()


def test_solve_through_triton_matches_cpu(device):
    g = generators.grid(9, 9, weights="contrast", spread=10)
    b, backend = make_random_tensor("cpu", g.num_nodes, 2), triton_backend.TritonBackend()
    expected = tf.solve(g, b)
    backend.dense_size, backend.min_float32_entries = 10, 0  # for a cycle of three levels
    with kernels.override_backend(backend):
        x = tf.solve(g.to(device), b.to(device), rtol=1e-7)
    assert (x.cpu() - expected).norm() <= 1e-6 * expected.norm()


def test_unchecked_passes_recover_from_too_few_iterations(device):
    g = create_grid_with_hubs(6000).to(device)
    with use_cuda_path(device.type) as backend:
        backend.min_float32_entries = 0
        solver = tf.LaplacianSolver(g)
        assert solver.solve(make_random_tensor(device, g.num_nodes) * 0).iterations == 0
        for seed in range(3):
            b = make_random_tensor(device, g.num_nodes).roll(seed)
            assert_solves(g, solver.solve(b).x, b)
        assert "float32" in repr(solver)
        counts = count_operations(lambda: solver.solve(b))
    assert counts.captures == 0 and counts.launches <= 60


def test_wide_block_is_split_to_fit_free_memory(device, monkeypatch):
    g, backend = generators.grid(40, 40, device=device), CudaBackend()
    b = make_random_tensor(device, g.num_nodes, 7)
    monkeypatch.setattr(backend, "_get_spare_bytes", lambda matrix: 2_000_000)
    assert backend.get_block_width(g.pattern.with_values(None), 7) == 3
    with kernels.override_backend(backend):
        assert_solves(g, tf.solve(g, b), b)


@pytest.mark.parametrize("column_count", [1, 37, 2**21 - 32, 2**21, 2**27])
def test_tiles_respect_grid_limit(column_count):
    rows, columns = triton_backend._get_tile_shape(column_count)
    assert -(-column_count // columns) <= 65_535 and rows * columns >= triton_backend.THREADS


@pytest.fixture
def cuda_calls(monkeypatch):
    calls = mock.Mock()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: calls)
    for name in ("device", "stream", "Stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: contextlib.nullcontext())
    return calls


def test_kernel_is_captured_once_and_then_replayed(cuda_calls):
    runner = cuda_graph.CudaGraphRunner(cuda_calls.kernel, torch.device("cuda", 1), eager_calls=2)
    for _ in range(4):
        runner()
    expected = ["kernel", "kernel", "capture_begin", "kernel", "capture_end", "replay", "replay"]
    assert [call[0] for call in cuda_calls.mock_calls] == expected


def test_no_capture_beside_another_thread(cuda_calls):
    runner = cuda_graph.CudaGraphRunner(cuda_calls.kernel, torch.device("cuda"), eager_calls=0)
    thread = threading.Thread(target=runner, daemon=False)
    thread.start()
    thread.join()
    assert [call[0] for call in cuda_calls.mock_calls] == ["kernel"]


def test_call_inside_capture_raises(monkeypatch):
    for name in ("is_initialized", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    with pytest.raises(tf.InputError, match=r"solve reads .* outside torch\.cuda\.graph"):
        tf.solve(generators.path(3), [1, 0, -1])


def test_cuda_uses_torch_definitions_without_c_compiler(monkeypatch, request):
    request.addfinalizer(diagnose_triton.cache_clear)
    diagnose_triton.cache_clear()
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert "needs a C compiler" in diagnose_triton()
    assert select_target(torch.device("cuda"), 2**40) is Target.TENSOR_OPS
    assert type(kernels.select_backend(torch.device("cuda"), 2**40)) is CudaBackend

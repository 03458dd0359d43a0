"""What only a real GPU can show: streams, threads, captures and very large launches."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch

import torchflow as tf
from tests.graphs import make_random_tensor
from torchflow import kernels
from torchflow.graph import generators

pytestmark = pytest.mark.skipif("config.getoption('--device') == 'cpu'", reason="needs a GPU")


def assert_solves(g, x, b):
    torch.testing.assert_close(g.laplacian().double() @ x, b - b.mean(0), atol=1e-5, rtol=0)


def test_solve_on_side_streams_and_every_device():
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        g, b = generators.grid(200, 200, device=device), make_random_tensor(device, 40_000, 2)
        solver = tf.LaplacianSolver(g)
        assert_solves(g, solver.solve(b).x, b)
        torch.cuda.synchronize(device)
        with torch.cuda.stream(torch.cuda.Stream(device)):
            assert_solves(g, solver.solve(b).x, b)
            assert_solves(g, tf.solve(g, b), b)


@pytest.mark.parametrize("use_side_streams", [False, True])
def test_concurrent_solves(device, use_side_streams):
    g = generators.grid(150, 150, device=device)
    blocks, shared_solver = make_random_tensor(device, 24, g.num_nodes, 2), tf.LaplacianSolver(g)
    torch.cuda.synchronize(device)

    def solve_block(index):
        with torch.cuda.stream(torch.cuda.Stream(device) if use_side_streams else None):
            solver = shared_solver if index % 2 else tf.LaplacianSolver(g)
            assert_solves(g, solver.solve(blocks[index]).x, blocks[index])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(solve_block, range(len(blocks))))


def test_capture_does_not_disturb_other_threads(device):
    g, is_done = generators.grid(150, 150, device=device), Event()
    b = make_random_tensor(device, g.num_nodes, 1)

    def sample_until_done():
        while not is_done.is_set():
            with torch.cuda.stream(torch.cuda.Stream(device)):
                assert torch.rand(100, device=device).sum() > 0
            assert torch.rand(100, device=device).sum() > 0

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample_until_done)
        try:
            for _ in range(10):
                assert_solves(g, tf.solve(g, b), b)
        finally:
            is_done.set()
        sampling.result()


def test_call_inside_capture_raises_and_keeps_the_capture(device):
    g, total = generators.grid(150, 150, device=device), torch.zeros(1, device=device)
    b, graph = make_random_tensor(device, g.num_nodes), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(tf.InputError, match="capture"):
            tf.solve(g, b)
        total += 1
    graph.replay()
    assert total.item() == 1


@pytest.mark.parametrize(("num_nodes", "column_count"), [(3, 2**21 + 77), (2**23 + 5, 256)])
def test_product_beyond_grid_limit_and_int32_offsets(device, num_nodes, column_count):
    if torch.cuda.mem_get_info(device)[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    pattern = generators.path(num_nodes, device=device).pattern
    ones = torch.ones_like(pattern.indices, dtype=torch.float32)
    matrix = kernels.Csr(pattern.indptr, pattern.indices, ones, num_nodes)
    x, out = torch.rand(2, num_nodes, column_count, device=device)
    kernels.select_backend(device, 2**40).bind_spmm(matrix, x, out)()
    torch.testing.assert_close(out[-2:], torch.stack((x[-3] + x[-1], x[-2])))
    del x, out
    torch.cuda.empty_cache()


def test_solve_without_c_compiler(tmp_path):
    program = """
import torch, torchflow as tf
from torchflow.cli.version import describe_environment
g = tf.Graph.from_grid((150, 150), device="cuda")
b = torch.randn(g.num_nodes, dtype=torch.float64, device="cuda")
assert (g.laplacian().double() @ tf.solve(g, b) - b + b.mean()).norm() < 1e-7 * b.norm()
print(describe_environment()["cuda kernels"])
"""
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    environment |= {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "needs a C compiler" in done.stdout, done.stderr

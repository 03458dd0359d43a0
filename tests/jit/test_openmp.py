"""Parallel kernels on torch's OpenMP threads and on the fallback thread pool."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import torchflow as tf
from tests.graphs import make_random_tensor
from torchflow.graph import generators
from torchflow.jit import openmp
from torchflow.jit.replay import merge_launches
from torchflow.kernels import Csr, chain_kernels
from torchflow.kernels._numba.launch import bind_kernel, bounds_to_ranges, split_by_nonzeros


@openmp.ParallelKernel
def sum_range(inputs, allocation_sizes, outputs, start, stop):
    values, visits = inputs
    visits[start:stop] += 1
    outputs[0], outputs[1] = values[start:stop].sum(), np.empty(allocation_sizes[start]).size


@pytest.fixture(params=["openmp", "pool"], autouse=True)
def thread_backend(request, monkeypatch):
    if request.param == "pool":
        monkeypatch.setattr(openmp, "_entry_points", None)


def run_sum_range(bounds, allocation_sizes):
    visits, outputs = np.zeros(100), np.zeros((len(bounds) - 1, 2))
    bind_kernel(
        sum_range,
        bounds_to_ranges(bounds),
        (np.arange(100.0), visits),
        allocation_sizes,
        per_thread=[outputs],
    )()
    return visits, outputs


@pytest.mark.parametrize("bounds", [(0, 100), (0, 30, 100), (0, 0, 1, 7, 50, 99, 100)])
def test_each_range_runs_once(bounds):
    visits, outputs = run_sum_range(bounds, np.arange(100))
    assert (visits == 1).all()
    assert outputs.tolist() == [
        [sum(range(low, high)), low] for low, high in bounds_to_ranges(bounds)
    ]


@pytest.mark.parametrize("start", [0, 50])
def test_memory_error_propagates(start):
    with pytest.raises(MemoryError):
        run_sum_range((0, 50, 100), (np.arange(100) == start) * 2**58)


def test_concurrent_launches():
    with ThreadPoolExecutor(4) as executor:
        runs = executor.map(lambda cut: run_sum_range((0, cut, 100), np.arange(100))[1], range(99))
        assert [outputs[0, 0] for outputs in runs] == [sum(range(cut)) for cut in range(99)]


def solve_grid():
    return tf.solve(generators.grid(70, 70), make_random_tensor("cpu", 4900)).numpy()


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_solves(force_multithreading):
    expected = solve_grid()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_allclose(pool.apply_async(solve_grid).get(60), expected)


@pytest.mark.parametrize(("size", "thread_count"), [(16_000, 1), (33_000, 2)])
def test_thread_count_follows_torch_grain_size(monkeypatch, size, thread_count):
    monkeypatch.setattr("torchflow.jit.thread_pool.get_num_threads", lambda: 2)
    pattern = generators.tree(size).pattern
    assert (
        len(split_by_nonzeros(Csr(pattern.indptr, pattern.indices, pattern.edge, size)))
        == thread_count
    )


@pytest.mark.skipif(sys.platform != "linux", reason="other builds of torch have other threads")
def test_openmp_entry_points_found(monkeypatch):
    monkeypatch.delenv("TORCHFLOW_DISABLE_OPENMP", raising=False)
    assert all(openmp._find_entry_points())


def test_environment_variable_disables_openmp(monkeypatch):
    monkeypatch.setenv("TORCHFLOW_DISABLE_OPENMP", "1")
    assert openmp._find_entry_points() is None


@openmp.SparseKernel
def apply_affine_map(values, factor, start, stop):
    for i in range(start, stop):
        values[i] = factor * values[i] + 1


def test_replay_runs_launches_in_order():
    values = np.arange(10.0)
    double = bind_kernel(apply_affine_map, bounds_to_ranges((0, 3, 10)), values, 2.0)
    negate = bind_kernel(apply_affine_map, bounds_to_ranges((0, 10)), values, -1.0)
    kernels = [double, negate, double, partial(np.square, values, out=values), negate, negate]
    merged = merge_launches(kernels)
    assert len(merged) == (3 if openmp._entry_points else 5)
    assert values.tolist() == list(range(10))
    chain_kernels(merged)()
    assert values.tolist() == [(1 - 4 * value) ** 2 for value in range(10)]

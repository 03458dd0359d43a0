import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from torchflow import kernels

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    phases=[Phase.explicit, Phase.generate],  # inputs are seeds, which do not shrink
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        os.environ["OMP_NUM_THREADS"] = str(max(1, os.cpu_count() // workers))
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if config.getoption("--device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def device(request):
    return torch.empty(0, device=request.config.getoption("--device")).device


@pytest.fixture(scope="session")
def data():
    """Return the directory of public graphs."""
    if "TORCHFLOW_DATA" not in os.environ:
        pytest.skip("TORCHFLOW_DATA is not set")
    return Path(os.environ["TORCHFLOW_DATA"])


@pytest.fixture
def force_multithreading(monkeypatch):
    """Make the Numba kernels treat small inputs as large: three threads, and multigrid."""
    monkeypatch.setattr("torchflow.linalg.direct._numba.cholesky.FIXED_OVERHEAD", 300)
    monkeypatch.setattr("torchflow.linalg.direct.cholesky.INTERRUPT_CHECK_INTERVAL", 500)
    monkeypatch.setattr("torchflow.linalg.direct._numba.cholesky.BFS_LIMITS", (2.0, 150.0))
    monkeypatch.setattr("torchflow.jit.openmp.TORCH_GRAIN_SIZE", 0)
    monkeypatch.setattr("torchflow.jit.thread_pool.MIN_ELEMENTS_PER_THREAD", 300)
    monkeypatch.setattr("torchflow.jit.thread_pool.get_num_threads", lambda: 3)


@pytest.fixture(params=["torch", "compiled"])
def backend(request, device, force_multithreading):
    """Run the test on each backend of the device, whatever the size of its input."""
    selected = (
        kernels.Backend() if request.param == "torch" else kernels.select_backend(device, 2**40)
    )
    with kernels.override_backend(selected):
        yield selected

"""No public function makes a tensor on another device, or goes through NumPy.

The calls are those of every `calls.py` under `tests/`, which must name each public function.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import sys
import traceback
from pathlib import Path

import pytest
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch.overrides import TorchFunctionMode

import torchflow as tf
from torchflow import kernels
from torchflow.kernels.cuda_backend import CudaBackend

TESTS = Path(__file__).parent
CALLS = {}
for path in sorted(TESTS.rglob("calls.py")):
    name = ".".join(path.relative_to(TESTS.parent).with_suffix("").parts)
    CALLS |= importlib.import_module(name).CALLS

# But for what `tf` exports.
INTERNAL = {"__main__", "benchmarks", "cli", "graph", "io", "kernels", "linalg"}
# The interfaces, and methods that are documented to run on the CPU.
MAY_USE_NUMPY = (
    "torchflow.io",
    "torchflow.plot",
    "torchflow.graph.generators",
    "torchflow.graph.matrices",  # from SciPy
    "torchflow.flow.exact_flows",
    "torchflow.flow.shortest_paths",
    "torchflow.flow.path_flows",
    "torchflow.mincost.combinatorial",
    "torchflow.integrations",
)


class ForbidNumpy(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("numpy", "__array__"):
            modules = [
                frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(sys._getframe())
            ]
            own_modules = [name for name in modules if name.startswith("torchflow")]
            assert not own_modules or any(name.startswith(MAY_USE_NUMPY) for name in own_modules), (
                own_modules
            )
        return function(*args, **(kwargs or {}))


def iterate_tensors(result):
    """Yield every tensor that `result` holds, through containers and torchflow's own objects."""
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, list | tuple | dict):
        for each in result.values() if isinstance(result, dict) else result:
            yield from iterate_tensors(each)
    elif type(result).__module__.startswith("torchflow"):
        fields = vars(result).items()
        yield from iterate_tensors([value for name, value in fields if not name.startswith("_")])


def is_algorithm(value):
    """Return whether `value` is a function or a class, but no result, error or interface."""
    if not inspect.isclass(value):
        return inspect.isfunction(value)
    is_result = dataclasses.is_dataclass(value) and value is not tf.Graph
    return not (is_result or issubclass(value, Exception) or inspect.isabstract(value))


def test_every_public_function_has_a_call():
    packages = {each.name for each in pkgutil.iter_modules(tf.__path__)} - INTERNAL
    expected = {name for name in tf.__all__ if is_algorithm(getattr(tf, name))}
    for package in packages:
        module = importlib.import_module(f"torchflow.{package}")
        for name in getattr(module, "__all__", []):
            value = getattr(module, name)
            if is_algorithm(value):
                is_homonym = name in tf.__all__ and getattr(tf, name) is not value
                expected.add(f"{package}.{name}" if is_homonym else name)
    assert not expected - CALLS.keys()


@pytest.mark.parametrize("name", CALLS)
def test_results_stay_on_device(device, name):
    backend = CudaBackend() if device.type == "cpu" else kernels.select_backend(device, 2**40)
    with kernels.override_backend(backend), torch.device("meta"), ForbidNumpy():
        result = CALLS[name](device)
    devices = {tensor.device for tensor in iterate_tensors(result)}
    is_tensor_free = isinstance(result, Figure | Axes | Path | None)
    assert devices == (set() if is_tensor_free else {device})

"""Every Triton kernel compiles for sm_80 and sm_90 without spills, with no GPU."""

import os
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchflow as tf
from benchmarks.gpu.counting import use_cuda_path

triton_backend = pytest.importorskip("torchflow.kernels._triton.backend")
TESTS = Path(__file__).parents[1]
PACKAGE = Path(tf.__file__).parent


def list_public_kernels():
    """Return the names of the Triton functions that no other Triton function calls."""
    paths = [path for path in PACKAGE.rglob("*.py") if "_triton" in path.parts]
    source = "".join(path.read_text() for path in paths)
    defined = re.findall(r"@(?:triton\.jit|compile_kernel).*\ndef ([a-z]\w*)", source)
    return {name for name in defined if source.count(f"{name}(") == 1}  # others are inlined


@pytest.mark.skipif("config.getoption('--device') != 'cpu'", reason="a GPU compiles by itself")
def test_kernels_compile_without_spills(monkeypatch):
    launches, formulas = {}, {}
    compile_formula, bind_kernel = triton_backend.compile_formula, triton_backend.launch.bind_kernel

    def record_formula(*origin):
        result = compile_formula(*origin)
        formulas[result[0].fn] = origin
        return result

    def record_launch(kernel, grid, *arguments, **constants):
        # Tensors are replaced by their dtypes, and the emulation's enlarged BLOCK is restored.
        described = [getattr(each, "dtype", each) for each in arguments]
        fixed = constants | ({"BLOCK": 256} if constants.get("BLOCK", 0) > 256 else {})
        origin = formulas.get(kernel.fn, (kernel.fn.__module__, kernel.fn.__name__))
        types = [each if isinstance(each, torch.dtype) else type(each) for each in described]
        has_one_column = dict(zip(kernel.arg_names, arguments, strict=False)).get("k") == 1
        key = origin, constants.get("SIZE"), has_one_column, *types
        launches.setdefault(key, (origin, described, fixed))
        return bind_kernel(kernel, grid, *arguments, **constants)

    monkeypatch.setattr(triton_backend, "compile_formula", record_formula)
    monkeypatch.setattr(triton_backend.launch, "bind_kernel", record_launch)
    with use_cuda_path("cpu") as backend:
        backend.dense_size, backend.min_float32_entries = 20, 0
        for path in sorted(TESTS.rglob("*triton_workload.py")):
            runpy.run_path(str(path))["run_workload"]()

    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [
        sys.executable,
        "-Werror",
        Path(__file__).with_name("compile_kernels.py"),
        "80",
        "90",
    ]
    pickled = pickle.dumps(list(launches.values()))
    done = subprocess.run(command, input=pickled, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    compiled = [line.split(maxsplit=2) for line in done.stdout.decode().splitlines()]
    assert not [each for each in compiled if int(each[1])]
    assert sorted(list_public_kernels() - {name for name, *_ in compiled}) == []

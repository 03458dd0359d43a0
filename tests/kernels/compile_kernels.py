"""Compiles the pickled launches on standard input with no GPU, and prints each one's stack bytes.

They go through `bind_kernel` on a stub driver, so Triton specialises them as it would on a GPU.
A script, since one process cannot both interpret and compile. Its arguments are the architectures.
"""

import contextlib
import importlib
import pickle
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchflow.kernels._triton.launch import bind_kernel
from torchflow.kernels._triton.pointwise import compile_formula

MAX_SHARED_BYTES = 99 * 1024  # of sm_86, the least among the supported GPUs


def create_driver(architecture):
    driver = mock.Mock()
    driver.get_current_device.return_value = architecture  # Triton has a cache for each device
    driver.get_current_target.return_value = GPUTarget("cuda", architecture, 32)
    driver.utils.get_device_properties.return_value = {"max_shared_mem": MAX_SHARED_BYTES}
    driver.utils.load_binary.return_value = 1, 1, 0, 0, 1024
    return driver


def measure_stack_bytes(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1]


torch.cuda.device = lambda _: contextlib.nullcontext()
for origin, arguments, constants in pickle.load(sys.stdin.buffer):
    if callable(origin[0]):
        kernel = compile_formula(*origin)[0]
    else:
        kernel = getattr(importlib.import_module(origin[0]), origin[1])
    values = [
        torch.empty(1, dtype=each) if isinstance(each, torch.dtype) else each for each in arguments
    ]
    for architecture in map(int, sys.argv[1:]):
        triton.runtime.driver.set_active(driver := create_driver(architecture))
        bind_kernel(kernel, (1,), *values, **constants)()
        if driver.utils.load_binary.called:  # otherwise it equals an earlier launch
            stack_bytes = measure_stack_bytes(driver.utils.load_binary.call_args.args[1])
            print(kernel.__name__, stack_bytes, architecture, arguments, constants, flush=True)

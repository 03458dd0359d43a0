"""Whether Triton can build and load kernels on this machine."""

import os
import shutil
from functools import cache
from importlib.util import find_spec

import torch

MIN_COMPUTE_CAPABILITY = (8, 0)  # the oldest that Triton supports


@cache
def diagnose_triton() -> str | None:
    """Return the reason why Triton kernels cannot run, or None if they can."""
    if not find_spec("triton"):
        return "Triton is not installed"
    # A warm cache would let the driver load below, and a later kernel would still fail to build.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and {' or '.join(compilers)} was not found"
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    if torch.cuda.get_device_capability() < MIN_COMPUTE_CAPABILITY:
        return "Triton needs compute capability {}.{} or later".format(*MIN_COMPUTE_CAPABILITY)
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:  # missing Python headers or libcuda, or a read-only cache
        return f"Triton cannot build its driver ({type(error).__name__}: {error})"
    return None

"""The output of `torchflow --version`."""

import platform
from importlib.metadata import PackageNotFoundError, version

import torch

import torchflow
from torchflow.triton_toolchain import diagnose_triton

LIBRARIES = ("triton", "numba", "numpy", "scipy", "networkx", "torch-geometric")


def describe_environment() -> dict[str, str]:
    """Return the versions in use, the default device, and the kernels that CUDA calls run."""
    reason = diagnose_triton()
    return {
        "torchflow": torchflow.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{library: _get_version(library) for library in LIBRARIES},
        "device": f"cuda ({torch.cuda.get_device_name()})" if torch.cuda.is_available() else "cpu",
        "cuda kernels": f"plain torch definitions: {reason}" if reason else "Triton",
    }


def _get_version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return "not installed"

"""The import of PyTorch Geometric, which fails on the latest Python and torch."""

import platform
import warnings
from importlib import import_module
from types import ModuleType

import torch


def import_pyg() -> ModuleType:
    """Return `torch_geometric`, or raise one `ImportError` that names the cause."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch.jit.script` is")  # PyG still calls it
            return import_module("torch_geometric")
    except Exception as error:  # on an unsupported torch or Python, PyG raises other types too
        raise ImportError(
            "torchflow's PyG integration needs PyTorch Geometric, which runs only on Python < 3.15 "
            f"with torch < 2.16. Importing it on Python {platform.python_version()} with torch "
            f"{torch.__version__} failed ({error}). On Python 3.12 to 3.14, run "
            "`pip install '.[pyg]'` in the torchflow clone."
        ) from None

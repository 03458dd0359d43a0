"""A case for every public function. Each check tests an identity that the answer must satisfy."""

import pkgutil
from importlib import import_module

from benchmarks.gpu.registry import CASES

__all__ = ["CASES"]

for module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{module.name}")

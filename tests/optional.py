"""Skips for optional dependencies."""

import pytest

from torchflow.graph.pyg_import import import_pyg


def require_pyg():
    """Return `torch_geometric`, or skip the calling test or module with the reason."""
    try:
        return import_pyg()
    except ImportError as error:
        pytest.skip(str(error), allow_module_level=True)

"""Certified sparse graph algorithms on PyTorch."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchflow.errors import ConvergenceError, InputError

__version__ = "0.2.0"

# Names load on first use, so that `torchflow --help` does not wait for torch.
_EXPORTS = {
    "graph": ["Graph"],
    "io": ["read", "read_flow_problem", "read_min_cost_problem", "read_trips", "write"],
    "electrical": [
        "LaplacianSolver",
        "compute_resistance_matrix",
        "current_flow_betweenness",
        "current_flow_closeness",
        "current_map",
        "edge_current_flow_betweenness",
        "effective_resistance",
        "electrical_flow",
        "harmonic",
        "resistance_embedding",
        "resistance_shortcuts",
        "solve",
        "total_resistance",
    ],
    "diffusion": [
        "apply_spectral_filter",
        "compute_return_probabilities",
        "diffusion_matrix",
        "heat_kernel",
        "lazy_walk",
        "lowest_eigenpairs",
        "pagerank",
    ],
    "gaussian": ["compute_log_determinant", "sample_gaussian_field"],
    "cuts": ["balanced_separator", "max_cut", "partition"],
    "mincost": ["compute_wasserstein_distance", "solve_min_cost_flow"],
    "datasets": [],
    "online": [],
    "distributed": [],
    "plot": [],
    "lp": ["covering_lp", "packing_lp"],
    "sparsifiers": ["sparsify", "spectral_error"],
    "flow": ["concurrent_flow", "max_flow", "oblivious_routing", "solve_graph_cut"],
}
_HOME = {name: package for package, names in _EXPORTS.items() for name in names}

__all__ = ["ConvergenceError", "InputError", *_HOME]

if TYPE_CHECKING:
    from torchflow.cuts import *  # noqa: F403
    from torchflow.diffusion import *  # noqa: F403
    from torchflow.electrical import *  # noqa: F403
    from torchflow.flow import *  # noqa: F403
    from torchflow.gaussian import compute_log_determinant as compute_log_determinant
    from torchflow.gaussian import sample_gaussian_field as sample_gaussian_field
    from torchflow.graph import *  # noqa: F403
    from torchflow.io import *  # noqa: F403
    from torchflow.lp import covering_lp as covering_lp
    from torchflow.lp import packing_lp as packing_lp
    from torchflow.mincost import *  # noqa: F403
    from torchflow.sparsifiers import *  # noqa: F403


@cache
def _import_home(name: str) -> Any:
    """`import_module` alone would add 3% to a small solve."""
    return import_module(f"{__name__}.{name}")


def __getattr__(name: str) -> Any:
    if name in _EXPORTS:
        return import_module(f"{__name__}.{name}")
    if name in _HOME:
        return getattr(_import_home(_HOME[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

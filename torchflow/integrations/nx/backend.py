"""The interface for NetworkX's dispatcher. Unsupported input raises `NotImplementedError`."""

from importlib import import_module
from typing import Any

from torchflow.integrations.nx import FUNCTIONS


def __getattr__(name: str) -> Any:
    if name not in FUNCTIONS:
        raise AttributeError(f"the torchflow backend has no function {name!r}")
    return getattr(import_module(f"{__package__}.{FUNCTIONS[name]}"), name)


def convert_from_nx(graph: Any, **_: Any) -> Any:
    """Return `graph` unconverted. Each call reads it again, so no result uses a stale copy."""
    # NetworkX would otherwise cache this as a conversion, and warn that it may be outdated.
    (getattr(graph, "__networkx_cache__", None) or {}).get("backends", {}).pop("torchflow", None)
    return graph


def convert_to_nx(result: Any, **_: Any) -> Any:
    return result

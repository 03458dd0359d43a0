"""Progress reports for the `callback=` argument."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """The state of a running call.

    Attributes:
        step: the number of completed iterations or rounds.
        fraction: the estimated completed fraction of the call, from 0 to 1.
    """

    step: int
    fraction: float


Callback = Callable[[Progress], object]
# Called whenever a CPU kernel is not in the cache, before it is compiled.
compilation_callback: ContextVar[Callable[[], object] | None] = ContextVar(
    "compilation_callback", default=None
)


def estimate_progress(error: float, tolerance: float) -> float:
    """Return the completed fraction if `error` decreases geometrically from 1 to `tolerance`."""
    if error <= tolerance:
        return 1.0
    return math.log(error) / math.log(tolerance) if error < 1 and tolerance > 0 else 0.0

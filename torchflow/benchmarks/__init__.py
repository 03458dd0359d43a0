"""Times torchflow against other solvers, and counts a time only after checking the answer."""

from torchflow.benchmarks.task import (
    PublicFile,
    Task,
    UnavailableError,
    find_tasks,
    map_on_cores,
    require_condition,
    run_command,
)

__all__ = [
    "PublicFile",
    "Task",
    "UnavailableError",
    "find_tasks",
    "map_on_cores",
    "require_condition",
    "run_command",
]

"""The definition of a benchmark task, and the discovery of tasks."""

import hashlib
import inspect
import json
import multiprocessing
import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchflow.errors import InputError

Adapter = Callable[..., Any]
SOLVER_MODULE_PREFIX = "benchmark_solver_"
_forked_calls: list[tuple[Adapter, Sequence[Any]]] = []


class WrongAnswerError(Exception):
    """An answer failed its task's check."""


class UnavailableError(Exception):
    """An input or baseline is not installed, or a baseline does not support the problem."""


def require_condition(condition: Any, message: str) -> None:
    """Reject the answer that is being checked, unless `condition` holds."""
    if not condition:
        raise WrongAnswerError(message)


class Implementation(NamedTuple):
    solve: Adapter
    package: str  # whose version is recorded
    tolerances: Sequence[float] = ()  # the first that passes the check is the one timed
    needs_gpu: bool = False

    def bind_device(self, device: str) -> Adapter:
        """Return the adapter, with `device` bound if it has that parameter."""
        takes_device = "device" in inspect.signature(self.solve).parameters
        return partial(self.solve, device=device) if takes_device else self.solve


@dataclass(frozen=True)
class Task:
    """A problem, its inputs, an independent check, and the implementations that solve it."""

    summary: str
    inputs: Mapping[str, Callable[[int], Any]]  # from an approximate edge count to a problem
    size: Callable[[Any], int]  # a problem's actual edges, rows or non-zeros
    check: Callable[[Any, Any], Mapping[str, float] | None]
    edges: Sequence[int] = (1_000_000,)
    quick_edges: int = 300  # for --quick and the warm-up
    covers: Sequence[str] = ()  # the public functions and commands that it times
    read: Callable[[Path], Any] | None = None  # from a user's graph file to a problem
    timeout: float = 60.0  # seconds for one run of any implementation
    implementations: dict[str, Implementation] = field(default_factory=dict)

    def register(
        self,
        name: str,
        *,
        package: str | None = None,
        tolerances: Sequence[float] = (),
        needs_gpu: bool = False,
    ) -> Callable[[Adapter], Adapter]:
        """Return a decorator that adds a function from a problem to its answer, as `name`."""
        if not name.strip() or name in self.implementations:
            raise InputError(f"an implementation needs a new, non-empty name, got {name!r}")

        def add_adapter(solve: Adapter) -> Adapter:
            package_name = package or name.split()[0].rstrip(",").lower()
            self.implementations[name] = Implementation(solve, package_name, tolerances, needs_gpu)
            return solve

        return add_adapter


@dataclass(frozen=True)
class PublicFile:
    """An input of one size, read from a file under `TORCHFLOW_DATA`."""

    name: str
    load: Callable[[Path], Any]

    def __call__(self, edges: int) -> Any:
        directory = os.environ.get("TORCHFLOW_DATA")
        if not directory or not Path(directory, self.name).exists():
            raise UnavailableError(f"{self.name} is not under TORCHFLOW_DATA")
        return self.load(Path(directory, self.name))


def is_torchflow(implementation: str) -> bool:
    return implementation.startswith("torchflow")


def map_on_cores(function: Adapter, items: Sequence[Any]) -> list[Any]:
    """Return `function` of each item, using as many cores as torchflow has threads.

    The workers are forked processes, since most baselines hold the GIL.
    """
    worker_count = min(torch.get_num_threads(), len(items))
    if worker_count < 2:
        return list(map(function, items))
    context = multiprocessing.get_context("fork")
    with context.Pool(worker_count, _initialize_worker, (function, items)) as pool:
        return pool.map(_run_forked_call, range(len(items)))


def _initialize_worker(function: Adapter, items: Sequence[Any]) -> None:
    torch.set_num_threads(1)
    _forked_calls.append((function, items))


def _run_forked_call(index: int) -> Any:
    function, items = _forked_calls[-1]  # inherited, so neither is pickled
    return function(items[index])


def run_command(*arguments: object) -> Any:
    """Run `torchflow ARGUMENTS --json` in a new process, and return the parsed output."""
    command_line = [sys.executable, "-m", "torchflow", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command_line, stdout=subprocess.PIPE, check=True).stdout)


def load_solver_file(path: Path) -> None:
    """Import a user's Python file, which registers implementations with tasks, once."""
    name = SOLVER_MODULE_PREFIX + hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(path))
        # Workers load it under the same name, so its classes can be pickled.
        sys.modules[name] = module = module_from_spec(ModuleSpec(name, loader, origin=str(path)))
        module.__file__ = str(path)
        sys.path.append(str(path.resolve().parent))
        loader.exec_module(module)


def find_tasks(*names: str) -> dict[str, Task]:
    """Return the tasks named `topic.task`, all tasks of a `topic`, or by default all tasks."""
    tasks = import_module(f"{__package__}.tasks")
    topics = [module.name for module in pkgutil.iter_modules(tasks.__path__)]
    found: dict[str, Task] = {}
    for name in names or topics:
        topic, _, task_name = name.partition(".")
        if topic not in topics:
            raise InputError(f"there is no topic {topic!r}; choose from {', '.join(topics)}")
        members = vars(import_module(f"{tasks.__name__}.{topic}"))
        topic_tasks = {key: value for key, value in members.items() if isinstance(value, Task)}
        if task_name and task_name not in topic_tasks:
            raise InputError(
                f"{topic} has no task {task_name!r}; choose from {', '.join(topic_tasks)}"
            )
        found |= {
            f"{topic}.{key}": topic_tasks[key] for key in topic_tasks if task_name in ("", key)
        }
    return found

"""Runs a task's implementations on its inputs, checks their answers, and makes the records."""

import hashlib
import os
import pickle
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

import torchflow
from torchflow.benchmarks.records import Record, find_saved_results, save_record
from torchflow.benchmarks.task import (
    SOLVER_MODULE_PREFIX,
    Implementation,
    PublicFile,
    Task,
    UnavailableError,
    WrongAnswerError,
    is_torchflow,
)
from torchflow.benchmarks.worker import Job, Outcome, run_in_process, run_in_subprocess
from torchflow.dispatch import is_cuda


@dataclass(frozen=True)
class Settings:
    """The command-line options. An empty selection means everything, or the task's default."""

    inputs: Sequence[str] = ()
    graphs: Sequence[Path] = ()
    edges: Sequence[int] = ()
    devices: Sequence[str] = ("cpu",)
    only: Sequence[str] = ()
    solver_files: Sequence[Path] = ()
    timeout: float | None = None
    time_budget: float = 1.0
    quick: bool = False
    save: Path | None = None
    overwrite: bool = False


class _Input(NamedTuple):
    label: str
    create_problem: Callable[[], Any]
    origin: Record  # what repeats it: the requested edge count, or a file's digest


def run_task(name: str, task: Task, settings: Settings) -> Iterator[Record]:
    """Yield a record for each input and device, and save each result as soon as it exists."""
    with TemporaryDirectory() as directory:
        warm_up, path = Path(directory, "warm-up"), Path(directory, "problem")
        timeout = settings.timeout or task.timeout
        job = Job(name, "", "", path, warm_up, settings.time_budget, timeout)
        job = job._replace(solver_files=settings.solver_files)
        if settings.quick:
            job = job._replace(warm_up=path, time_budget=0)
        for label, create_problem, origin in _list_inputs(task, settings):
            try:
                problem = create_problem()
                if not (settings.quick or warm_up.exists()):
                    _dump_problem(next(iter(task.inputs.values()))(task.quick_edges), warm_up)
            except (ImportError, UnavailableError) as error:
                print(f"{name}: skipping {label}: {error}", file=sys.stderr)
                continue
            _dump_problem(problem, path)
            for device in settings.devices:
                record = {
                    "input": label,
                    "size": int(task.size(problem)),
                    "device": device,
                    "machine": _describe_machine(device),
                    "settings": origin | {"timeout": job.timeout, "time_budget": job.time_budget},
                }
                job = job._replace(device=device)
                results = dict(_run_implementations(task, problem, job, record, settings))
                yield record | {"implementations": results}


def _list_inputs(task: Task, settings: Settings) -> list[_Input]:
    read = task.read
    files = [
        _Input(str(path), partial(read, path), {"sha256": _compute_digest([path])})
        for path in settings.graphs
        if read
    ]
    selected = settings.inputs or (() if settings.graphs else task.inputs)
    labels, sizes = (
        [label for label in task.inputs if label in selected],
        settings.edges or task.edges,
    )
    if settings.quick:
        labels, sizes = labels[:1], [task.quick_edges]
    return files + [
        _Input(label, partial(task.inputs[label], edges), {"edges": edges})
        for edges in sizes
        for label in labels
        if edges == sizes[-1] or not isinstance(task.inputs[label], PublicFile)
    ]


def _run_implementations(
    task: Task, problem: Any, job: Job, record: Record, settings: Settings
) -> Iterator[tuple[str, Record]]:
    resumes = settings.save and not settings.overwrite
    saved = find_saved_results(job.task, record, settings.save) if settings.save else {}
    for name, implementation in task.implementations.items():
        if settings.only and not name.startswith(tuple(settings.only)):
            continue
        if implementation.needs_gpu and not is_cuda(torch.device(job.device)):
            continue
        version = _get_version(implementation, settings.solver_files)
        if resumes and name in saved and saved[name]["version"] == version:
            yield name, saved[name]
            continue
        # Baselines always get a subprocess, since some cannot share a process with each other.
        run = run_in_process if settings.quick and is_torchflow(name) else run_in_subprocess
        outcome = run(job._replace(implementation=name))
        result = _verify_outcome(task, problem, outcome) | {"version": version}
        if settings.save:
            save_record(job.task, record | {"implementations": {name: result}}, settings.save)
        yield name, result


def _verify_outcome(task: Task, problem: Any, outcome: Outcome) -> Record:
    if outcome.status != "ok":
        return {"status": outcome.status, "reason": outcome.reason}
    try:
        metrics = task.check(problem, outcome.answer) or {}
    except WrongAnswerError as error:
        return {"status": "wrong", "reason": str(error)}
    except Exception as error:  # such as a user's answer of the wrong type or shape
        return {"status": "wrong", "reason": f"the check raised {error!r}"[:300]}
    return {
        "status": "ok",
        "seconds": _round_value(statistics.median(outcome.seconds)),
        "range": [_round_value(min(outcome.seconds)), _round_value(max(outcome.seconds))],
        "runs": len(outcome.seconds),
        "peak_bytes": outcome.peak_bytes,
        "metrics": {name: _round_value(value) for name, value in metrics.items()},
    }


def _round_value(value: float) -> float:
    return float(f"{float(value):.7g}")


def _dump_problem(problem: Any, path: Path) -> None:
    with path.open("wb") as file:
        pickle.dump(problem, file, protocol=5)


def _get_version(implementation: Implementation, solver_files: Sequence[Path]) -> str | None:
    """Return the package's version. Code that may be edited also has a digest of its source."""
    if getattr(implementation.solve, "__module__", "").startswith(SOLVER_MODULE_PREFIX):
        return _compute_digest(solver_files)[:12]
    if implementation.package == "torchflow":
        return _get_own_version()
    return _find_package_version(implementation.package)


@cache
def _find_package_version(package: str) -> str | None:
    """Return the version of a distribution, or of the one with this module, as `cupy-cuda13x`."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        distributions = metadata.packages_distributions().get(package)
        return metadata.version(distributions[0]) if distributions else None


@cache
def _get_own_version() -> str:
    sources = sorted(Path(torchflow.__file__).parent.rglob("*.py"))
    return f"{torchflow.__version__}+{_compute_digest(sources)[:12]}"


def _compute_digest(paths: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _describe_machine(device: str) -> Record:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "processor": models[0] if models else platform.machine(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "date": time.strftime("%F"),
    }

"""The options and the output of `torchflow benchmark`."""

import argparse
import json
import math
import os
import sys
import traceback
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from torchflow.benchmarks.comparison import compare_runs, format_changes
from torchflow.benchmarks.records import Record, load_records
from torchflow.benchmarks.runner import Settings, run_task
from torchflow.benchmarks.tables import format_report, format_table
from torchflow.benchmarks.task import Task, find_tasks, is_torchflow, load_solver_file
from torchflow.dispatch import check_device, is_cuda
from torchflow.errors import InputError
from torchflow.io.files import open_atomic

THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"
MAX_SECONDS = 1e6


def create_parser() -> argparse.ArgumentParser:
    summary = "Time torchflow against other solvers, and check every answer."
    parser = argparse.ArgumentParser("torchflow benchmark", description=summary)
    add, defaults = parser.add_argument, Settings()

    def add_list(flag: str, metavar: str, help_text: str, **options: Any) -> None:
        add(flag, nargs="+", action="extend", metavar=metavar, help=help_text, **options)

    add("tasks", nargs="*", metavar="TOPIC[.TASK]", help="everything by default")
    add("--list", action="store_true", help="show the tasks, their inputs and implementations")
    add_list("--inputs", "NAME", "some of the tasks' own inputs")
    add_list("--graph", "FILE", "your own graph files", dest="graphs", type=Path)
    add_list("--edges", "N", "the sizes of generated inputs", type=_parse_count)
    add_list("--device", "DEVICE", "where torchflow runs; cpu by default", dest="devices")
    add_list("--only", "NAME", "the implementations with these name prefixes")
    add_list("--solver", "FILE", "Python files that add solvers", dest="solver_files", type=Path)
    add("--threads", type=_parse_count, metavar="N", help="for every implementation")
    seconds: dict[str, Any] = {"type": _parse_seconds, "metavar": "SECONDS"}
    add("--timeout", help="for one run; the task's own by default", **seconds)
    add("--time-budget", help=f"for repeated runs; default {defaults.time_budget:g}", **seconds)
    add("--quick", action="store_true", help="only check the answers, on tiny inputs")
    add("--save", type=Path, metavar="DIR", help="write TASK.json, .md and .png here, and resume")
    add("--overwrite", action="store_true", help="measure the saved results again")
    add("--compare", nargs=2, type=Path, metavar=("OLD", "NEW"), help="compare two saved runs")
    help_text = "the largest ratio of times that --compare accepts; default 1.25"
    add("--max-slowdown", type=_parse_positive, default=1.25, metavar="RATIO", help=help_text)
    add("--json", action="store_true", help="print JSON in place of tables")
    return parser


def run_benchmarks(arguments: Sequence[str]) -> int:
    """Return 1 for a regression, or if torchflow or a user's solver gave no verified answer."""
    options = create_parser().parse_intermixed_args(arguments)
    if options.compare:
        old, new = options.compare
        changes = compare_runs(old, new, options.max_slowdown)
        entries = [each._asdict() for each in changes]
        print(json.dumps(entries) if options.json else format_changes(changes))
        return int(any(each.is_regression for each in changes))

    given = {name: getattr(options, name) for name in Settings.__dataclass_fields__}
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    tasks = find_tasks(*options.tasks)
    user_solvers = _load_solvers(tasks, settings.solver_files)
    if options.list:
        _list_tasks(tasks, as_json=options.json)
        return 0
    tasks = _select_tasks(tasks, settings)
    if options.threads:  # workers inherit the variables
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(options.threads)))
        torch.set_num_threads(options.threads)
    if settings.save:
        settings.save.mkdir(parents=True, exist_ok=True)

    results = {
        name: _run_and_report(name, task, settings, options.json) for name, task in tasks.items()
    }
    if options.json:
        print(json.dumps(results))
    return int(
        any(
            result["status"] != "ok" if name in user_solvers else _has_failed(name, result)
            for records in results.values()
            for record in records
            for name, result in record["implementations"].items()
        )
    )


def _has_failed(name: str, result: Record) -> bool:
    return is_torchflow(name) and result["status"] not in ("ok", "missing")


def _load_solvers(tasks: dict[str, Task], paths: Sequence[Path]) -> set[str]:
    """Import the user's files, and return the names that they add to `tasks`."""
    added: set[str] = set()
    for path in paths:
        before = {name: set(task.implementations) for name, task in tasks.items()}
        try:
            load_solver_file(path)
        except Exception as error:
            reason = traceback.format_exception_only(error)[-1].strip()
            raise InputError(f"--solver {path} cannot be imported: {reason}") from error
        names = {each for name in tasks for each in set(tasks[name].implementations) - before[name]}
        if not names:
            raise InputError(f"--solver {path} registers nothing with {', '.join(tasks)}")
        added |= names
    return added


def _list_tasks(tasks: dict[str, Task], *, as_json: bool) -> None:
    entries = {
        name: {
            "summary": task.summary,
            "inputs": list(task.inputs),
            "implementations": list(task.implementations),
            "timeout": task.timeout,
            "takes_graph": task.read is not None,
        }
        for name, task in tasks.items()
    }
    if as_json:
        print(json.dumps(entries))
        return
    for name, task in tasks.items():
        print(f"{name}: {task.summary}")
        print(f"  inputs: {', '.join([*task.inputs, *['--graph FILE'] * bool(task.read)])}")
        print(f"  implementations: {', '.join(task.implementations)}")


def _select_tasks(tasks: dict[str, Task], settings: Settings) -> dict[str, Task]:
    """Return the tasks that have an input to run, after checking the options against them."""
    for device in map(check_device, settings.devices):
        if is_cuda(device) and (device.index or 0) >= torch.cuda.device_count():
            raise InputError(f"--device {device} is not available")
    if unknown := set(settings.inputs).difference(*(task.inputs for task in tasks.values())):
        raise InputError(f"no selected task has the input {min(unknown)!r}; see --list")
    implementations = [name for task in tasks.values() for name in task.implementations]
    for prefix in settings.only:
        if not any(name.startswith(prefix) for name in implementations):
            raise InputError(f"no selected implementation starts with {prefix!r}; see --list")
    if settings.graphs and not (tasks := {name: each for name, each in tasks.items() if each.read}):
        raise InputError("no selected task takes --graph; --list shows those that do")
    return tasks


def _run_and_report(name: str, task: Task, settings: Settings, is_quiet: bool) -> list[Record]:
    """Run `task`, with its progress on standard error and its table on standard output."""
    print(f"{name}: {task.summary}", file=sys.stderr, flush=True)
    records = []
    for record in run_task(name, task, settings):
        records.append(record)
        print("  " + format_table([record]).splitlines()[-1], file=sys.stderr)
        for label, result in record["implementations"].items():
            if result["status"] in ("failed", "wrong"):
                print(f"  {label!r} {result['status']}: {result['reason']!r}", file=sys.stderr)
    if records and not is_quiet:
        print(f"{name}\n\n{format_table(records)}", flush=True)
    if settings.save and (saved := load_records(settings.save / f"{name}.json")):
        with open_atomic(settings.save / f"{name}.md") as stream:
            stream.write(format_report(name, task.summary, saved).encode())
        if find_spec("matplotlib"):
            from torchflow.benchmarks.plots import plot_profile

            plot_profile(name, saved, settings.save / f"{name}.png")
        else:
            print("  the performance profile needs the `plot` extra", file=sys.stderr)
    return records


def _parse_positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return value


def _parse_seconds(text: str) -> float:
    return min(_parse_positive(text), MAX_SECONDS)  # the limit of a system timer is not far above


def _parse_count(text: str) -> int:
    if not (value := _parse_positive(text)).is_integer() or value >= 2**30:
        raise argparse.ArgumentTypeError(f"expected an integer below 2**30, got {text!r}")
    return int(value)

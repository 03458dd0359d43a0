"""Compares two saved runs, and finds the regressions."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torchflow.benchmarks.records import Record, get_record_key, load_records
from torchflow.benchmarks.tables import format_size, join_rows
from torchflow.errors import InputError


class Change(NamedTuple):
    """One implementation on one input. `old` and `new` are median seconds, or else statuses."""

    task: str
    input: str
    size: int
    device: str
    implementation: str
    old: float | str
    new: float | str
    is_regression: bool


def compare_runs(old: Path, new: Path, max_slowdown: float) -> list[Change]:
    """Return the changes between two directories of records, or two files of one task.

    A regression is a verified result that now fails, or whose median time grew by more than the
    factor `max_slowdown` with no overlap between the ranges of the two runs' times.
    """
    if old.is_dir() != new.is_dir():
        raise InputError(f"compare two directories or two files, got {old} and {new}")
    old_results, new_results = dict(_list_results(old)), dict(_list_results(new))
    changes = []
    for key, before in old_results.items():
        after = new_results.get(key, {"status": "missing"})
        if "missing" not in (before["status"], after["status"]):
            task = key[0] or new.stem
            values = (each.get("seconds", each["status"]) for each in (before, after))
            is_regression = _is_regression(before, after, max_slowdown)
            changes.append(Change._make((task, *key[1:], *values, is_regression)))
    if not changes:
        raise InputError(f"{old} and {new} have no result for the same task, input and solver")
    return changes


def format_changes(changes: list[Change]) -> str:
    rows = [["task", "input", "size", "implementation", "old", "new", "new / old", ""]]
    rows.append(["---", "---", "---:", "---", "---:", "---:", "---:", "---"])
    for task, label, size, device, name, old, new, is_regression in changes:
        values = [each if isinstance(each, str) else f"{each:.3g}" for each in (old, new)]
        ratio = "" if isinstance(old, str) or isinstance(new, str) else f"{new / old:.2f}"
        label += "" if device == "cpu" else f" on {device}"
        verdict = "regression" if is_regression else ""
        rows.append([task, label, format_size(size), name, *values, ratio, verdict])
    return join_rows(rows)


def _list_results(source: Path) -> Iterator[tuple[tuple[str, str, int, str, str], Record]]:
    if not source.exists():
        raise InputError(f"{source} does not exist")
    for path in sorted(source.glob("*.json")) if source.is_dir() else [source]:
        for record in load_records(path):
            for name, result in record["implementations"].items():
                yield (path.stem if source.is_dir() else "", *get_record_key(record), name), result


def _is_regression(before: Record, after: Record, max_slowdown: float) -> bool:
    if before["status"] != "ok" or after["status"] != "ok":
        return before["status"] == "ok"
    is_slower = after["seconds"] > max_slowdown * before["seconds"]
    return is_slower and after["range"][0] > before["range"][1]

"""Speedups over the baselines, and Markdown tables of records."""

import math
import re
from collections.abc import Iterable
from statistics import geometric_mean

from torchflow.benchmarks.records import Record
from torchflow.benchmarks.task import is_torchflow

QUALITY_METRICS = "cut", "edges"  # the metrics whose ratio between implementations is meaningful


def compute_speedup(
    record: Record, baseline: str | None = None, metric: str | None = None
) -> float | None:
    """Return the time or `metric` of `baseline` (by default the fastest) over torchflow's."""
    values = {
        name: result["metrics"].get(metric) if metric else result["seconds"]
        for name, result in record["implementations"].items()
        if result["status"] == "ok"
    }
    torchflow_value = values.get(next(filter(is_torchflow, record["implementations"]), ""))
    baseline_values = [
        v
        for name, v in values.items()
        if (name == baseline if baseline else not is_torchflow(name))
    ]
    return (
        min(baseline_values) / torchflow_value
        if torchflow_value and torchflow_value > 0 and baseline_values and min(baseline_values)
        else None
    )


def compute_min_speedup(record: Record) -> float | None:
    """Return the speedup, or its lower bound if every baseline timed out."""
    results = record["implementations"].items()
    timeouts = [
        float(result["reason"].lstrip("> "))
        for name, result in results
        if result["status"] == "timeout" and not is_torchflow(name)
    ]
    torchflow_value = next((r.get("seconds") for name, r in results if is_torchflow(name)), None)
    return compute_speedup(record) or (
        min(timeouts) / torchflow_value if timeouts and torchflow_value else None
    )


def format_speedup(records: list[Record]) -> str:
    is_lower_bound = any(
        compute_min_speedup(record) != compute_speedup(record) for record in records
    )
    return "> " * is_lower_bound + _format_mean(map(compute_min_speedup, records))


def format_report(task: str, summary: str, records: list[Record]) -> str:
    return f"# {task}\n\n{summary}\n\n{format_table(records)}"


def format_table(records: list[Record]) -> str:
    """Return a Markdown table of the median seconds, the metrics and the speedup."""
    names = list(dict.fromkeys(name for record in records for name in record["implementations"]))
    results = [result for record in records for result in record["implementations"].values()]
    metrics = list(dict.fromkeys(key for result in results for key in result.get("metrics", ())))
    caption = "Median time in seconds" + (
        f" (in parentheses: {', '.join(metrics)})" if metrics else ""
    )
    rows = [["input", "size", *names, "speedup"], ["---"] + ["---:"] * (len(names) + 2)]
    for record in records:
        device_suffix = "" if record["device"] == "cpu" else f" on {record['machine']['gpu']}"
        cells = [_format_result(record["implementations"].get(name), metrics) for name in names]
        rows.append(
            [
                record["input"] + device_suffix,
                format_size(record["size"]),
                *cells,
                format_speedup([record]),
            ]
        )
    if len(records) > 1 and not all(map(is_torchflow, names)):
        means = [_format_relative_mean(records, name, metrics) for name in names]
        rows.append(
            ["geometric mean of the ratio to torchflow", "", *means, format_speedup(records)]
        )
    if all(map(is_torchflow, names)):
        rows = [row[:-1] for row in rows]
    if len(names) == 1 and any(record["size"] > 5e6 for record in records):
        more = [
            ["ns per edge", "peak bytes per edge"],
            ["---:"] * 2,
            *map(_format_per_edge, records),
        ]
        rows = [row + cells for row, cells in zip(rows, more, strict=True)]
    return f"*{caption}*\n\n" + join_rows(rows)


def _format_per_edge(record: Record) -> list[str]:
    (result,) = record["implementations"].values()
    totals = [1e9 * result.get("seconds", math.nan), result.get("peak_bytes", math.nan)]
    return [f"{total / record['size']:.0f}" for total in totals]


def _format_result(result: Record | None, metrics: list[str]) -> str:
    if result is None:
        return ""
    if result["status"] != "ok":
        return result["reason"] if result["status"] == "timeout" else result["status"]
    values = [result["metrics"][key] for key in metrics if key in result["metrics"]]
    shown = ", ".join(f"{value:.6g}" if abs(value) >= 100 else f"{value:.3g}" for value in values)
    return f"{result['seconds']:.3g}" + (f" ({shown})" if shown else "")


def _format_relative_mean(records: list[Record], name: str, metrics: list[str]) -> str:
    """Format the mean ratio to torchflow, unless a missing input would bias it."""
    speedups = [
        compute_speedup(record, name) for record in records if name in record["implementations"]
    ]
    if None in speedups or name == next(filter(is_torchflow, records[0]["implementations"]), ""):
        return ""
    keys = [key for key in metrics if key in QUALITY_METRICS]
    quality = [
        _format_mean((compute_speedup(each, name, key) for each in records), 3) for key in keys
    ]
    return _format_mean(speedups) + (f" ({', '.join(quality)})" if quality and all(quality) else "")


def _format_mean(ratios: Iterable[float | None], digits: int = 2) -> str:
    known = [ratio for ratio in ratios if ratio and ratio > 0]
    if not known:
        return ""
    mean = geometric_mean(known)
    return f"{mean:.{digits if mean < 10 else 0}f}×"


def format_size(size: int) -> str:
    if size < 10_000:
        return str(size)
    return f"{size / 1e3:.0f}k" if size < 999_500 else f"{size / 1e6:.1f}M"


def join_rows(rows: Iterable[list[str]]) -> str:
    """Return Markdown rows. A cell may hold a user's file name or solver name, which stays text."""
    return "".join(f"| {' | '.join(map(_escape_cell, row))} |\n" for row in rows)


def _escape_cell(text: str) -> str:
    printable = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
    return re.sub(r"[\\`*|<\[&]|\b_|_\b", r"\\\g<0>", printable)

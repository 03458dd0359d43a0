"""Figures of records: a task's performance profile, and the speedups of several tasks."""

import math
from collections.abc import Mapping
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from torchflow.benchmarks.records import Record
from torchflow.benchmarks.tables import compute_min_speedup


def compute_profile(records: list[Record]) -> dict[str, list[float]]:
    """Return each implementation's sorted times over the best one's. A failure is infinite."""
    ratios: dict[str, list[float]] = {}
    for record in records:
        seconds = {
            name: result.get("seconds", math.inf)
            for name, result in record["implementations"].items()
            if result["status"] != "missing"
        }
        for name, value in seconds.items():
            ratio = value / min(seconds.values()) if 0 < value < math.inf else math.inf
            ratios.setdefault(name, []).append(ratio)
    return {name: sorted(values) for name, values in ratios.items()}


def plot_profile(task: str, records: list[Record], path: Path) -> None:
    """Draw the fraction of inputs that each implementation solves within a factor of the best.

    See Dolan and Moré, "Benchmarking optimization software with performance profiles", 2002.
    """
    profile = compute_profile(records)
    finite = {name: list(filter(math.isfinite, ratios)) for name, ratios in profile.items()}
    limit = 2 * max((ratio for ratios in finite.values() for ratio in ratios), default=1)
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes, lines = figure.subplots(), []
    for name, ratios in finite.items():
        fractions = [count / len(profile[name]) for count in range(len(ratios) + 1)]
        lines += axes.step([1, *ratios, limit], [*fractions, fractions[-1]], where="post")
    axes.set_xscale("log", base=2)
    axes.set(title=task, xlabel="time over the fastest", ylabel="fraction of inputs")
    for text in axes.legend(lines, list(finite), loc="lower right", fontsize=8).get_texts():
        text.set_parse_math(False)  # users choose names
    figure.savefig(path, dpi=100)


def plot_speedups(tasks: Mapping[str, list[Record]], path: Path) -> None:
    """Draw a row for each task, with a point for each input and a bar at their geometric mean."""
    speedups = {
        task: values
        for task, records in reversed(list(tasks.items()))
        if (values := list(filter(None, map(compute_min_speedup, records))))
    }
    figure = Figure(figsize=(7, 0.7 + 0.26 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    for row, values in enumerate(speedups.values()):
        colors = ["tab:blue" if value >= 1 else "tab:red" for value in values]
        axes.scatter(values, [row] * len(values), s=14, c=colors, alpha=0.6, linewidths=0)
        axes.plot(geometric_mean(values), row, "k|", markersize=11)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="speedup over the fastest baseline: each input, and the mean")
    axes.set_yticks(range(len(speedups)), list(speedups), fontsize=8)
    axes.set_ylim(-0.5, max(1, len(speedups)) - 0.5)
    axes.grid(axis="y", linewidth=0.3)
    figure.savefig(path, dpi=90)

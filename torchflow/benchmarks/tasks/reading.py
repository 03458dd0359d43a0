"""Graph files. The baseline, `pandas.read_csv`, neither numbers nodes nor pairs arcs."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

import torchflow
from torchflow.benchmarks import Task, require_condition, run_command
from torchflow.benchmarks.families import FAMILIES
from torchflow.graph import FlowProblem


class File(NamedTuple):
    """An edge list on disk, and what it is known to hold."""

    path: Path
    delimiter: str
    rows: int
    edges: int
    first: tuple[Any, Any]


@cache
def get_temporary_directory() -> TemporaryDirectory:
    """A directory that lasts as long as this process."""
    return TemporaryDirectory()


def create_random_edges(count: int, nodes: int) -> np.ndarray:
    """(2, about count) distinct pairs, in random order and directions."""
    rng = np.random.default_rng(0)
    u, v = rng.integers(nodes, size=(2, count))
    keys = np.sort((np.minimum(u, v) * nodes + np.maximum(u, v))[u != v])
    ends = np.stack(np.divmod(rng.permutation(keys[np.diff(keys, prepend=-1) > 0]), nodes))
    return np.where(rng.random(ends.shape[1]) < 0.5, ends, ends[::-1])


def write_edge_list(name: str, delimiter: str, columns: list[Any], edges: int) -> File:
    table = pa.table(columns, names=list("uvw"[: len(columns)]))
    path = Path(get_temporary_directory().name, f"{name}-{edges}.txt")
    options = csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style="none")
    csv.write_csv(table, path, options)
    return File(path, delimiter, len(table), edges, (table[0][0].as_py(), table[1][0].as_py()))


def write_single_arcs(
    name: str, delimiter: str, label: Callable[[np.ndarray], Any], rows: int
) -> File:
    u, v = create_random_edges(rows, rows // 10)
    labels = pa.array(label(np.arange(rows // 10)))
    weights = [np.random.default_rng(1).random(len(u))] if name == "weights" else []
    return write_edge_list(name, delimiter, [labels.take(u), labels.take(v), *weights], len(u))


def write_opposite_arcs(rows: int, *, ordered: bool) -> File:
    ends = create_random_edges(rows // 2, rows // 10)
    arcs = np.concatenate([ends, ends[::-1]], 1)
    order = np.random.default_rng(1).permutation(arcs.shape[1])
    order = (arcs[0] * rows + arcs[1]).argsort() if ordered else order
    return write_edge_list(f"both-{ordered}", "\t", list(arcs[:, order]), ends.shape[1])


def check_answer(file: File, answer: tuple[int, tuple[Any, Any], bool]) -> None:
    count, first, paired = answer
    require_condition(count == (file.edges if paired else file.rows), "wrong edge count")
    require_condition(first == file.first, "the first edge differs from the first line")


edge_lists = Task(
    "An edge list on a tenth as many nodes as it has rows, from the page cache.",
    inputs={
        "integers": partial(write_single_arcs, "integers", " ", np.asarray),
        "float-weights": partial(write_single_arcs, "weights", ",", np.asarray),
        "both-ways-sorted": partial(write_opposite_arcs, ordered=True),
        "both-ways-shuffled": partial(write_opposite_arcs, ordered=False),
        "13-digit-ids": partial(write_single_arcs, "sparse", ",", lambda i: i * 7919 + 10**12),
        "text-ids": partial(write_single_arcs, "text", ",", lambda ids: [f"n{i}" for i in ids]),
        "long-text-ids": partial(
            write_single_arcs, "long", "\t", lambda ids: [f"ENSP{i:011}" for i in ids]
        ),
    },
    size=lambda file: file.rows,
    check=check_answer,
    edges=[10_000_000],
    covers=["read"],
)


@edge_lists.register("torchflow")
def run_torchflow(file: File, device: str) -> tuple[int, tuple[Any, Any], bool]:
    g = torchflow.read(file.path, device=device)
    return g.num_edges, g.get_endpoint_labels(0), True


@edge_lists.register("pandas.read_csv", package="pandas")
def run_pandas(file: File) -> tuple[int, tuple[Any, Any], bool]:
    import pandas as pd

    frame = pd.read_csv(file.path, sep=file.delimiter, header=None)
    return len(frame), (frame[0][0], frame[1][0]), False


def create_write_problem(suffix: str, edges: int) -> tuple[torchflow.Graph, Path]:
    return FAMILIES["shuffled"](edges), Path(get_temporary_directory().name, f"graph{suffix}")


def check_counts(problem: tuple[torchflow.Graph, Path], answer: tuple[int, int, float]) -> None:
    g = problem[0]
    require_condition(answer == (g.num_nodes, g.num_edges, g.weight.sum()), "the graph changed")


formats = Task(
    "Write a weighted graph and read it back, in Python or by `torchflow info`.",
    inputs={
        s: partial(create_write_problem, f".{s}")
        for s in ("csv", "csv.gz", "graph", "mtx", "max", "npz")
    },
    size=lambda problem: problem[0].num_edges,
    check=check_counts,
    covers=["write", "read_flow_problem", "info"],
)


def write_problem(problem: tuple[torchflow.Graph, Path]) -> Path:
    g, path = problem
    torchflow.write(FlowProblem(g, 0, 1, g.weight * 0) if path.suffix == ".max" else g, path)
    return path


@formats.register("torchflow")
def run_round_trip(problem: tuple[torchflow.Graph, Path]) -> tuple[int, int, float]:
    path = write_problem(problem)
    g = torchflow.read_flow_problem(path).graph if path.suffix == ".max" else torchflow.read(path)
    return g.num_nodes, g.num_edges, g.weight.sum().item()


@formats.register("torchflow info")
def run_info(problem: tuple[torchflow.Graph, Path]) -> tuple[int, int, float]:
    summary = run_command("info", write_problem(problem))
    return summary["nodes"], summary["edges"], summary["total_weight"]

"""The result of a command, as text, JSON or a file."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from torchflow import plot
from torchflow.cli.terminal import escape_unprintable, show_progress
from torchflow.graph import Graph
from torchflow.io.files import get_format_suffix, open_atomic
from torchflow.io.labels import format_labels
from torchflow.io.table import write_rows

MAX_TERMINAL_ROWS = 20


@dataclass(frozen=True)
class ResultTable:
    """Named columns of node indices, which are output as labels, followed by columns of values."""

    graph: Graph
    nodes: dict[str, Tensor]
    values: dict[str, Tensor]

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    @property
    def names(self) -> list[str]:
        return [*self.nodes, *self.values]

    def iterate_rows(self, limit: int | None = None) -> Iterator[tuple[Any, ...]]:
        nodes = ([self.graph.labels[i] for i in c[:limit].tolist()] for c in self.nodes.values())
        return zip(*nodes, *(c[:limit].tolist() for c in self.values.values()), strict=True)

    def to_records(self) -> list[dict[str, Any]]:
        records = (dict(zip(self.names, row, strict=True)) for row in self.iterate_rows())
        return list(map(to_json_safe, records))

    def write_file(self, path: Path) -> None:
        """Write JSON for the suffix .json, TSV for .tsv, and otherwise CSV."""
        suffix = get_format_suffix(path)
        with open_atomic(path) as stream:
            if suffix == ".json":
                stream.write(f"{json.dumps(self.to_records())}\n".encode())
                return
            fields, delimiter = format_labels(self.graph.labels), "\t" if suffix == ".tsv" else ","
            columns = [fields.take(c.numpy(force=True)) for c in self.nodes.values()]
            columns += [pa.array(c.numpy(force=True)) for c in self.values.values()]
            stream.write(f"{delimiter.join(self.names)}\n".encode())
            write_rows(stream, columns, delimiter)

    def plot_values(self) -> Any:
        """Plot the first column of values."""
        g, (name, values) = self.graph, next(iter(self.values.items()))
        nodes = torch.stack(list(self.nodes.values()))
        if len(nodes) == 2:
            return plot.edge_values(g, values, pairs=nodes, title=name)
        node_values = values.new_zeros(g.num_nodes).index_copy_(0, nodes[0], values)
        if values.is_floating_point():
            return plot.potentials(g, node_values, title=name)
        return plot.partition(g, node_values)


def create_node_table(g: Graph, **values: Tensor) -> ResultTable:
    return ResultTable(g, {"node": torch.arange(g.num_nodes, device=g.device)}, values)


def create_pair_table(g: Graph, endpoints: Tensor, **values: Tensor) -> ResultTable:
    return ResultTable(g, {"source": endpoints[0], "target": endpoints[1]}, values)


@dataclass(frozen=True)
class Report:
    """The output of a command.

    Attributes:
        summary: the fields to print.
        rows: the table for --out.
        prints_rows: whether to print `rows` after the summary if there is no --out.
        files: writers by option name, for other outputs or for an --out that is not a table.
        draw: returns the figure for --plot. By default `rows` is plotted.
    """

    summary: dict[str, Any] = field(default_factory=dict)
    rows: ResultTable | None = None
    prints_rows: bool = False
    files: Mapping[str, Callable[[Path], object]] = field(default_factory=dict)
    draw: Callable[[], Any] | None = None

    def write_outputs(self, outputs: Mapping[str, Path], *, as_json: bool) -> None:
        """Write the files in `outputs`, a mapping from option names, and print the summary."""
        writers = {"plot": self._save_plot, **self.files}
        if self.rows is not None:
            writers.setdefault("out", self.rows.write_file)
        for name, path in outputs.items():
            writers[name](path)
        rows = self.rows if self.prints_rows and "out" not in outputs else None
        if as_json:
            row_fields = {} if rows is None else {"rows": rows.to_records()}
            print(json.dumps(to_json_safe(self.summary) | row_fields))
            return
        _print_aligned([(name.replace("_", " "), value) for name, value in self.summary.items()])
        if rows is not None:
            limit = MAX_TERMINAL_ROWS if sys.stdout.isatty() else len(rows)
            print()
            _print_aligned([rows.names, *rows.iterate_rows(limit)])
            if len(rows) > limit:
                print(f"... and {len(rows) - limit} more rows; --out or --json gives them all")

    def _save_plot(self, path: Path) -> None:
        draw = self.draw if self.draw or self.rows is None else self.rows.plot_values
        assert draw is not None
        with show_progress("plotting"):
            plot.save(draw(), path)


def to_json_safe(record: dict[str, Any]) -> dict[str, Any]:
    """Convert non-finite floats, which JSON lacks, to strings such as "inf"."""
    return {
        name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }


def _print_aligned(rows: Sequence[Sequence[Any]]) -> None:
    fields = [[_format_value(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*fields, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in fields))


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.10g}" if isinstance(value, float) else escape_unprintable(str(value))

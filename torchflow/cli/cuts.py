"""The `separate`, `partition` and `maxcut` commands."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

import torchflow
from torchflow.cli.inputs import load_file, read_values
from torchflow.cli.options import Options
from torchflow.cli.report import Report, ResultTable, create_node_table
from torchflow.cli.request_batching import Request, RequestBatch
from torchflow.cli.terminal import show_progress
from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.io.files import get_format_suffix, open_atomic
from torchflow.io.table import write_rows
from torchflow.kernels.segments import Segments
from torchflow.validation import check_count

TABLE_SUFFIXES = ".csv", ".tsv", ".json"

Result = tuple[dict[str, Any], Tensor]  # a graph's summary and part indices


def create_request(
    command: str, options: Options, node_weights: Path | None, column: int | None, settings: dict
) -> Request:
    """Return the request of `command`. `settings` are keyword arguments of its library function."""
    g, node_weight = _load_weighted_graph(options, node_weights, column)

    def create_report(result: Result) -> Report:
        summary, labels = result[0], result[1].long()
        parts = Segments(labels, settings.get("parts", 2))
        sizes, rows = parts.count_items(), create_node_table(g, part=labels)
        summary |= {"smallest_part": int(sizes.min()), "largest_part": int(sizes.max())}
        if node_weight is not None:
            low, high = parts.sum(node_weight).aminmax()
            summary |= {"min_part_weight": float(low), "max_part_weight": float(high)}
        return Report(summary, rows, files={"out": partial(_save_partition, rows)})

    arguments = settings | {"command": command, "weighted": node_weight is not None}
    return Request(g, node_weight, _execute_batch, arguments, create_report, supports_columns=False)


def _load_weighted_graph(
    options: Options, path: Path | None, column: int | None
) -> tuple[Graph, Tensor | None]:
    """Return the graph, and the node weights in `path` or else in `column` of its own file."""
    if path and column is not None:
        raise InputError("choose one of --node-weights and --node-weight-column")
    file = load_file(options)
    g, stored = file.graph, file.node_weight
    if path:
        ones = torch.ones(g.num_nodes, dtype=torch.float64, device=g.device)
        return g, ones.index_copy_(0, *read_values(g, path))
    num_columns = 0 if stored is None else stored.shape[1]
    if column is None and num_columns > 1:
        raise InputError(
            f"{options.file} has {num_columns} weights for each node, and only one can be "
            "balanced; choose it with --node-weight-column, from 1, or pass 0 to count nodes"
        )
    column = num_columns if column is None else column
    check_count(column, "--node-weight-column", 0, num_columns)
    return g, stored[:, column - 1].double() if stored is not None and column else None


def _execute_batch(
    batch: RequestBatch, command: str, weighted: bool, **settings: Any
) -> Iterable[Result]:
    g, summary = batch.graph, {}
    if weighted:
        settings["node_weight"] = batch.join_values(batch.data)
    names = ["value", "bound", "gap"] if settings.pop("bound", command == "maxcut") else ["value"]
    result: Any
    with show_progress(command) as settings["callback"]:
        if command == "separate":
            result = torchflow.balanced_separator(g, **settings)
            labels, names = ~result.side, [*names, "cut", "conductance"]
        elif command == "partition":
            summary["parts"] = settings.pop("parts")
            result = torchflow.partition(g, summary["parts"], **settings)
            labels = result.labels
        else:
            result = torchflow.max_cut(g, **settings)
            labels = result.side
    with show_progress("bound"):  # which `balanced_separator` computes lazily
        summaries = [scalars | summary for scalars in batch.split_scalars(result, *names)]
    return zip(summaries, batch.split_nodes(labels), strict=True)


def _save_partition(rows: ResultTable, path: Path) -> None:
    """Write a METIS partition file, or a table if `path` has one of `TABLE_SUFFIXES`."""
    if get_format_suffix(path) in TABLE_SUFFIXES:
        rows.write_file(path)
        return
    with open_atomic(path) as stream:
        write_rows(stream, [pa.array(rows.values["part"].numpy(force=True))], " ")

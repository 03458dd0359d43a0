"""TU data sets: a directory whose `NAME_A.txt` lists the arcs of many graphs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from torchflow.graph import Graph
from torchflow.graph.arcs import merge_opposite_arcs
from torchflow.io.files import prefix_errors_with_path
from torchflow.io.lines import Column, Lines
from torchflow.io.parsed_graph import create_edge_list

INDICATOR_SUFFIX = "_graph_indicator.txt"


def find_files(directory: Path) -> tuple[Path, Path] | None:
    """Return the arc file and the graph indicator file in `directory`, or None."""
    for path in sorted(directory.glob(f"[!.]*{INDICATOR_SUFFIX}*")):
        return path.with_name(path.name.replace(INDICATOR_SUFFIX, "_A.txt")), path
    return None


def read_graphs(arcs_path: Path, indicator: Path) -> list[Graph]:
    """Return the graphs, each with its nodes labelled from 1. Attribute files are ignored."""
    with prefix_errors_with_path(indicator):
        (column,) = _read_columns(indicator, 1)
        n = len(column.fields)
        ids = column.parse_numbers("graph")
        is_invalid = (ids < 1) | (ids > n) | (ids != np.floor(ids))
        column.raise_if_any(is_invalid, f"the graph {{}} is not an integer from 1 to {n}")
    with prefix_errors_with_path(arcs_path):
        tail, head = _read_columns(arcs_path, 2)
        endpoints = np.stack([tail.parse_nodes(n), head.parse_nodes(n)])
        head.raise_if_any(ids[endpoints[0]] != ids[endpoints[1]], "the node {} is in another graph")
        arcs = create_edge_list(endpoints, None, range(1, n + 1))
        edges = merge_opposite_arcs(arcs, None, allow_unpaired=True)
    batch = torch.from_numpy(ids.astype(np.int64) - 1)
    batched = Graph.from_edge_list(replace(edges, batch=batch, num_graphs=int(ids.max(initial=1))))
    return [replace(g, labels=range(1, g.num_nodes + 1)) for g in batched.to_graphs()]


def _read_columns(path: Path, width: int) -> list[Column]:
    return Lines.from_file(path).drop_blank().split_columns(",", width)

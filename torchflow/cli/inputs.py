"""The inputs of a command: the graph, the device, terminals and node values."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchflow import io
from torchflow.cli.options import Options
from torchflow.cli.terminal import show_progress
from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.io import GraphFile
from torchflow.io.label_index import LabelIndex

NodeIds = list[str] | None

READ_OPTIONS = "format", "weights", "symmetrize", "weight_column", "header", "delimiter", "comments"


@dataclass(frozen=True)
class CachedOptions(Options):
    """Options whose file `load_cached` reads, once for all the jobs that share it."""

    load_cached: Callable[..., GraphFile] | None = None


def load_file(options: Options, **arguments: Any) -> GraphFile:
    """Read `options.file`. The `arguments` are further ones for `io.load`."""
    if isinstance(options, CachedOptions) and options.load_cached:
        return options.load_cached(**arguments)
    arguments |= {name: getattr(options, name) for name in READ_OPTIONS}
    with show_progress("reading"):
        return io.load(options.file, device=parse_device(options.device), **arguments)


def parse_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    available = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if name not in available and f"{name}:0" not in available:
        raise InputError(f"unknown device {name!r}; use --device {' or '.join(available)}")
    return torch.device(name)


def get_terminals(
    file: GraphFile, source: NodeIds, sink: NodeIds, hint: str = ""
) -> list[set[int]]:
    """Return the sets of sources and sinks from the command line, or else from `file`."""
    index = LabelIndex.from_graph(file.graph)
    node_sets = [
        set(map(index.get_index, ids)) if ids else default
        for ids, default in zip((source, sink), file.terminals or (set(), set()), strict=True)
    ]
    if not all(node_sets):
        raise InputError(f"a terminal is missing; pass --source and --sink{hint}")
    if overlap := node_sets[0] & node_sets[1]:
        raise InputError(f"the node {index.labels[min(overlap)]!r} is both a source and a sink")
    return node_sets


def read_values(g: Graph, path: Path) -> tuple[Tensor, Tensor]:
    """Return the node indices and the values in a file of `node value` lines."""
    nodes, values = LabelIndex.from_graph(g).read_values(path)
    return torch.tensor(nodes, device=g.device), torch.tensor(values, device=g.device)

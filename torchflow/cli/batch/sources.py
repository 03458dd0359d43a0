"""The graphs in the input paths of a batch."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from torchflow.cli.inputs import load_file, parse_device
from torchflow.cli.options import Options
from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.io import GraphFile, tu

_NOT_A_GRAPH = re.compile(r"\..*|(readme|licen[cs]e)(\.txt)?|.*\.md|thumbs\.db", re.IGNORECASE)
BYTES_PER_EDGE = 12  # of a text file, roughly


@dataclass(frozen=True)
class Source:
    """A graph file, or the graph with the 1-based `graph_number` in a TU data set directory."""

    path: Path
    graph_number: int | None = None
    size: int = 0  # in bytes, as an estimate of the cost

    @property
    def name(self) -> dict[str, Any]:
        """The columns that identify it in `results.csv`."""
        return {"input": str(self.path)} | (
            {} if self.graph_number is None else {"graph": self.graph_number}
        )

    def compute_fingerprint(self) -> list[Any]:
        """Return the content hashes, and the file name, which can determine the format."""
        files = [self.path] if self.graph_number is None else tu.find_files(self.path) or ()
        return [self.path.name, self.graph_number, *map(hash_file, files)]

    def read_file(self, options: Options, **arguments: Any) -> GraphFile:
        if self.graph_number is None:
            return load_file(replace(options, file=self.path), **arguments)
        return GraphFile(
            "tu", _read_tu_graphs(self.path)[self.graph_number - 1].to(parse_device(options.device))
        )


def find_sources(path: Path, skipped: Collection[Path]) -> Iterator[Source]:
    """Yield the graphs under `path` in name order. An invalid one fails only when it is read."""
    if not (os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK)):
        yield Source(path, size=os.path.getsize(path) if os.path.isfile(path) else 0)
    elif tu.find_files(path):
        try:
            sizes = [BYTES_PER_EDGE * g.num_edges for g in _read_tu_graphs(path)]
        except (InputError, OSError):
            sizes = [0]
        yield from (Source(path, graph_number, size) for graph_number, size in enumerate(sizes, 1))
    else:
        skipped = {*skipped, path.resolve()}  # which also breaks symlink cycles
        for child in sorted(path.iterdir()):
            if not _NOT_A_GRAPH.fullmatch(child.name) and child.resolve() not in skipped:
                yield from find_sources(child, skipped)


@lru_cache(maxsize=16)
def hash_file(path: Path) -> str:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is not a regular file, so a batch cannot tell if it has changed")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=1)
def _read_tu_graphs(directory: Path) -> list[Graph]:
    files = tu.find_files(directory)
    return tu.read_graphs(*files) if files else []


def clear_caches() -> None:
    """Clear the cached hashes and graphs, because the files may change between batches."""
    hash_file.cache_clear()
    _read_tu_graphs.cache_clear()

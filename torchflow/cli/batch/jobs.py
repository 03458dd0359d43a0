"""The task of a batch, its jobs, and the chunks in which they are scheduled."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import batched, groupby
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from torchflow import __version__
from torchflow.cli.batch import legacy
from torchflow.cli.batch.sources import Source, hash_file
from torchflow.cli.inputs import READ_OPTIONS, CachedOptions
from torchflow.cli.options import Options
from torchflow.cli.report import Report
from torchflow.cli.request_batching import Request
from torchflow.io import GraphFile
from torchflow.io.comments import find_row_like_comments
from torchflow.io.files import prefix_errors_with_path
from torchflow.io.lines import Lines
from torchflow.io.table import Table, find_endpoint_columns

MAX_CHUNK_GRAPHS, MAX_CHUNK_BYTES = 256, 2**18  # of a batch of graphs
MAX_CHUNK_QUERIES, MAX_QUERY_BYTES = 32, 2**29  # the bytes are the file size times the query count
MIN_CHUNKS = 8  # so that a small batch still uses several ranks


@dataclass(frozen=True)
class Job:
    """A graph, and the options that one query row sets, as strings."""

    source: Source
    query: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    """A command with the options that every job shares. `context` is the parser's."""

    function: Callable[..., Request | Report]
    options: Options
    arguments: Mapping[str, Any]
    context: Any

    def create_request(self, job: Job, load_cached: Callable[..., GraphFile]) -> Request | Report:
        options = CachedOptions(**asdict(self.options), load_cached=load_cached)
        return self.function(replace(options, file=job.source.path), **self.parse_arguments(job))

    def compute_key(self, job: Job, rows: bool | None, *, is_legacy: bool = False) -> str:
        """Return the journal key of `job`: a hash of its input files and options."""
        read_options = {name: getattr(self.options, name) for name in READ_OPTIONS}
        arguments = {
            name: hash_file(value) if isinstance(value, Path) else value
            for name, value in self.parse_arguments(job).items()
        }
        if is_legacy:
            read_options, arguments = map(legacy.remove_added_options, (read_options, arguments))
        version = legacy.VERSION if is_legacy else __version__
        task = [version, self.function.__name__, [*read_options.values()]]
        text = json.dumps([task, job.source.compute_fingerprint(), arguments, [rows]], default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    def read_queries(self, path: Path) -> list[dict[str, str]]:
        """Read a table whose header names options. Without a header, they are source and sink."""
        with prefix_errors_with_path(path):
            lines = Lines.from_file(path)
            keep = lines.find_marked_labels()  # rows whose first label begins with # or %
            if len(lines.drop_comments()):
                marked_rows = find_row_like_comments(lines, Table.from_lines(lines))
                keep &= lines.line_numbers >= marked_rows.line_numbers.min(initial=len(lines) + 1)
            table = Table.from_lines(lines, keep=keep)
            first = table.sample[0]
            names = [name.lower().lstrip("-").replace("-", "_") for name in first]
            if endpoints := find_endpoint_columns(first):
                names[endpoints[0]], names[endpoints[1]] = "source", "sink"
            has_header = any(name in self.arguments for name in names)
            names = names if has_header else ["source", "sink", *names[2:]][: table.width]
            if len(set(names)) < len(names) or not self.arguments.keys() >= set(names):
                options = f"{self.function.__name__} has {', '.join(self.arguments) or 'none'}"
                raise table.lines.create_error(0, f"{{}} must name an option per column; {options}")
            columns = [
                column.trim_fields().fields.cast("binary")
                for column in table.split_columns(has_header)
            ]
            fields = ([c.decode(errors="replace") for c in each.to_pylist()] for each in columns)
            return [dict(zip(names, row, strict=True)) for row in zip(*fields, strict=True)]

    @cached_property
    def _types(self) -> dict[str, list[Any]]:
        hints = get_type_hints(self.function).items()
        return {name: [get_origin(t) or t for t in (hint, *get_args(hint))] for name, hint in hints}

    def parse_arguments(self, job: Job) -> dict[str, Any]:
        """Return the command's own options, overridden by the parsed fields of `job.query`."""
        fields = {name: text for name, text in job.query.items() if text}
        if not fields:
            return dict(self.arguments)
        defaults = {name: [c] if list in self._types[name] else c for name, c in fields.items()}
        context = self.context.command.make_context("", [".", "--out=."], default_map=defaults)
        paths = {name: Path(fields[name]) for name in fields if Path in self._types[name]}
        return {**self.arguments, **{name: context.params[name] for name in fields}, **paths}


def split_into_chunks(jobs: Sequence[Job]) -> list[list[int]]:
    """Return the indices of the jobs that run together, with the largest inputs first.

    Chunks do not depend on the number of ranks, so the results do not either.
    """
    max_jobs = -(-len(jobs) // MIN_CHUNKS)
    chunks = _chunk_queries(jobs, max_jobs) if jobs[0].query else _chunk_graphs(jobs, max_jobs)
    return sorted(chunks, key=lambda chunk: -jobs[chunk[0]].source.size)


def _chunk_queries(jobs: Sequence[Job], max_jobs: int) -> Iterator[list[int]]:
    for source, group in groupby(range(len(jobs)), lambda i: jobs[i].source):
        chunk_size = min(max_jobs, MAX_CHUNK_QUERIES, MAX_QUERY_BYTES // max(source.size, 1))
        yield from map(list, batched(group, max(chunk_size, 1)))


def _chunk_graphs(jobs: Sequence[Job], max_jobs: int) -> Iterator[list[int]]:
    chunk: list[int] = []
    total_bytes = 0
    for index, job in enumerate(jobs):
        total_bytes += job.source.size
        is_full = total_bytes > MAX_CHUNK_BYTES or len(chunk) == min(max_jobs, MAX_CHUNK_GRAPHS)
        if chunk and is_full:
            yield chunk
            chunk, total_bytes = [], job.source.size
        chunk.append(index)
    yield chunk

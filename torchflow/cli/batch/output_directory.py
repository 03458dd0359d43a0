"""The output directory of a batch, which stays consistent if a process is killed."""

import csv
import io
import json
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchflow.cli.report import Report, to_json_safe
from torchflow.errors import InputError
from torchflow.io.files import open_atomic
from torchflow.io.labels import escape_formula

Record = dict[str, Any]


class OutputDirectory:
    """Each process appends an entry to its own journal, after writing the entry's files.

    No lock is needed. A killed process can only truncate its last entry, which is then ignored.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.results_path = path, path / "results.csv"
        journals = path / "journal"
        if path.is_file() or (self.results_path.exists() and not journals.is_dir()):
            raise InputError(f"--out {path} would overwrite a file; choose another directory")
        journals.mkdir(parents=True, exist_ok=True)
        self._journal = journals / f"{uuid.uuid4().hex}.jsonl"
        self._entries: dict[str, tuple[Record, dict[str, str], dict[str, int] | None]] = {}
        for journal in journals.glob("*.jsonl"):
            for line in journal.read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError):
                    entry = json.loads(line)
                    summary, files = dict(entry["summary"]), dict(entry["files"])
                    self._entries[entry["key"]] = summary, files, entry.get("sizes")
        # Version 0.1.0 recorded no sizes.
        self.has_legacy_results = any(sizes is None for *_, sizes in self._entries.values())

    def find_result(self, key: str) -> Record | None:
        """Return the result of an earlier run, unless one of its files is missing or truncated."""
        if key not in self._entries:
            return None
        summary, files, sizes = self._entries[key]
        for kind, name in files.items():
            size = (self.path / name).stat().st_size if (self.path / name).is_file() else 0
            if not size or (sizes and size != sizes.get(kind)):
                return None
        return summary | files

    def save_result(self, key: str, name: Record, report: Report, *, rows: bool | None) -> Record:
        """Save a result. `rows=None` saves only the rows that the command would print."""
        writers = {kind: write for kind, write in report.files.items() if kind != "out" and rows}
        if report.rows is not None and (report.prints_rows if rows is None else rows):
            writers = {"rows": report.rows.write_file} | writers
        files = {kind: f"{kind}/{key}.csv" for kind in writers}
        for kind, write in writers.items():
            (self.path / kind).mkdir(exist_ok=True)
            write(self.path / files[kind])
        summary = to_json_safe(report.summary)
        sizes = {kind: (self.path / file).stat().st_size for kind, file in files.items()}
        entry = {"key": key, **name, "summary": summary, "files": files, "sizes": sizes}
        with self._journal.open("a") as journal:
            journal.write(json.dumps(entry) + "\n")
        return summary | files

    def write_summary(
        self, names: Sequence[Record], queries: Sequence[Mapping], outcomes: Sequence[Record]
    ) -> None:
        """Write the table of results, one row for each job."""
        result_keys = {column for outcome in outcomes for column in outcome}
        groups = [
            names,
            [{f"asked_{k}" if k in result_keys else k: v for k, v in q.items()} for q in queries],
            [{"status": "failed" if "error" in outcome else "ok"} for outcome in outcomes],
            [{k: v for k, v in outcome.items() if k != "error"} for outcome in outcomes],
            [{"error": outcome.get("error")} for outcome in outcomes],
        ]
        text = io.StringIO()
        columns = dict.fromkeys(column for group in groups for row in group for column in row)
        table = csv.DictWriter(text, columns, lineterminator="\n")
        table.writeheader()
        for row in zip(*groups, strict=True):
            table.writerow({k: _format_field(v) for group in row for k, v in group.items()})
        with open_atomic(self.results_path) as stream:
            stream.write(text.getvalue().encode(errors="backslashreplace"))


def _format_field(value: Any) -> Any:
    return escape_formula(value) if isinstance(value, str) else value

"""Lookup of nodes by label, and the tables that refer to nodes that way."""

import unicodedata
from collections.abc import Hashable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.io.files import PathLike, prefix_errors_with_path
from torchflow.io.labels import encode_nodes
from torchflow.io.limits import MAX_LINE_BYTES
from torchflow.io.lines import COMMENT_MARKERS, Column, Lines, format_excerpt
from torchflow.io.table import DELIMITERS, Table, parse_quantities, split_line, split_words

_HEADER_WORDS = {"node", "nodes", "id", "name", "label", "source", "from"}
_INDEX_CACHE: "WeakKeyDictionary[Graph, LabelIndex]" = WeakKeyDictionary()


class LabelIndex:
    """Maps labels, given as strings, to node indices."""

    def __init__(self, labels: Sequence[Hashable]) -> None:
        self.labels = labels

    @classmethod
    def from_graph(cls, g: Graph) -> "LabelIndex":
        """Return the index for `g`, which is cached for the lifetime of `g`."""
        if g not in _INDEX_CACHE:
            _INDEX_CACHE[g] = cls(g.labels)
        return _INDEX_CACHE[g]

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {str(label): i for i, label in enumerate(self.labels)}

    def find_index(self, text: str) -> int | None:
        """Return the index of the label `text`, or None. An integer may be written as a float."""
        candidates = [unicodedata.normalize("NFC", text)]
        with suppress(ArithmeticError):
            if (number := Decimal(text)) % 1 == 0:
                candidates.append(str(int(number)))
        if isinstance(self.labels, range):
            is_known = len(candidates) > 1 and int(candidates[1]) in self.labels
            return self.labels.index(int(candidates[1])) if is_known else None
        return next((self._indices[s] for s in candidates if s in self._indices), None)

    def get_index(self, text: str) -> int:
        if (index := self.find_index(text)) is None:
            raise InputError(f"the graph has no node {format_excerpt(text)}; {self._list_labels()}")
        return index

    def read_nodes(self, path: PathLike, width: int) -> np.ndarray:
        """Return the (width, rows) node indices in a file with `width` labels on each line."""
        with prefix_errors_with_path(path):
            lines = Lines.from_file(path)
            table = self._create_table(lines, "\t" if width == 1 else None)
            columns = self._split_columns(table, width, value_count=0)
            return np.array([self._get_indices(column) for column in columns])

    def read_values(self, path: PathLike) -> tuple[np.ndarray, np.ndarray]:
        """Return node indices and values from `node value` lines, or from one value per node."""
        with prefix_errors_with_path(path):
            lines = Lines.from_file(path)
            if lines.get_first().lower().startswith("%%matrixmarket matrix array"):
                lines = lines.drop_comments()[1:]
            table = self._create_table(lines, None)
            *nodes, column = self._split_columns(table, min(table.width, 2), value_count=1)
            values = parse_quantities(column, "value").astype(np.float64)
            if not nodes and len(values) != len(self.labels):
                raise InputError(
                    f"there are {len(values)} values for {len(self.labels)} nodes; "
                    "give one for each, or lines of `node value`"
                )
            return self._get_indices(nodes[0]) if nodes else np.arange(len(values)), values

    def _find_marked_rows(self, lines: Lines) -> np.ndarray:
        """Return the mask of the lines that begin with # or % because a label does."""
        mask = lines.starts_with(COMMENT_MARKERS)
        if isinstance(self.labels, range) or not mask.any():
            return np.zeros_like(mask)
        for row, line in zip(mask.nonzero()[0], lines[mask], strict=True):
            labels = (split_line(line[:MAX_LINE_BYTES], each)[0] for each in DELIMITERS.values())
            mask[row] = any(self.find_index(label) is not None for label in labels)
        return mask

    def _create_table(self, lines: Lines, delimiter: str | None) -> Table:
        """Use the known labels to resolve those that contain a comment marker or a delimiter."""
        keep = self._find_marked_rows(lines)
        last = lines[keep | ~lines.starts_with(COMMENT_MARKERS + "\0")][-1:].get_first()
        for each in () if delimiter else DELIMITERS.values():
            fields = split_line(last[:MAX_LINE_BYTES], each)
            if len(fields) == 2 and set(fields[0]) & set(",;| ") and fields[0] in self._indices:
                delimiter = each
        return Table.from_lines(lines, delimiter, keep=keep)

    def _split_columns(self, table: Table, width: int, value_count: int) -> list[Column]:
        if table.width != width:
            raise table.lines.create_error(0, f"expected {width} fields in {{}}")
        names = table.sample[0][: width - value_count]
        if any(self.find_index(name) is not None for name in names):
            return table.split_columns(header=False)
        has_header_word = any(split_words(name) & _HEADER_WORDS for name in names)
        return table.split_columns(header=has_header_word or table.has_text_header())

    def _get_indices(self, column: Column) -> np.ndarray:
        codes, labels = encode_nodes([column])
        nodes = [self.find_index(str(label)) for label in labels]
        indices = np.array([-1 if node is None else node for node in nodes], np.int64)[codes[0]]
        column.raise_if_any(indices < 0, f"the graph has no node {{}}; {self._list_labels()}")
        return indices

    def _list_labels(self) -> str:
        if isinstance(self.labels, range) and self.labels:
            return f"its nodes are {self.labels[0]} to {self.labels[-1]}"
        return f"its first nodes are {', '.join(map(repr, self.labels[:3])) or 'none'}"

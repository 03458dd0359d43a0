"""The lines of a text file and their fields, parsed by Arrow, with line numbers for errors."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pyarrow import csv

from torchflow.errors import InputError
from torchflow.io.files import PathLike, read_bytes

COMMENT_MARKERS = "#%"
WHITESPACE = " "  # as a delimiter: any run of spaces and tabs
_EMPTY_IS_NULL = {"null_values": [""], "strings_can_be_null": True}


@dataclass(frozen=True)
class Lines:
    """A subset of the lines of a file.

    Attributes:
        text: the lines, each with its newline.
        line_numbers: the 1-based number of each line in the file.
        first_byte: each line's first byte that is not whitespace, or 0 for a blank line.
    """

    text: pa.LargeStringArray
    line_numbers: np.ndarray
    first_byte: np.ndarray

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        data = data.removeprefix(codecs.BOM_UTF8)
        if b"\0" in data:
            raise InputError(
                "the file is not UTF-8 text; convert it, or add its suffix: .gz, .bz2, .xz or .npz"
            )
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if data and not data.endswith(b"\n"):
            data += b"\n"
        codes = np.frombuffer(data, np.uint8)
        offsets = np.concatenate([[0], np.flatnonzero(codes == ord("\n")) + 1])
        count = len(offsets) - 1
        text = pa.LargeStringArray.from_buffers(count, pa.py_buffer(offsets), pa.py_buffer(data))
        first_byte = codes[offsets[:-1]]
        indented = np.flatnonzero(first_byte <= ord(" "))
        bounds, trimmed = get_string_buffers(pc.ascii_ltrim_whitespace(text.take(indented)))
        first_byte[indented] = 0
        first_byte[indented[np.diff(bounds) > 0]] = trimmed[bounds[:-1][np.diff(bounds) > 0]]
        return cls(text, np.arange(1, count + 1), first_byte)

    @classmethod
    def from_file(cls, path: PathLike) -> Self:
        return cls.from_bytes(bytes(read_bytes(path)))

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        """Select lines by a slice or a boolean mask."""
        if not isinstance(rows, slice):
            start, count = int(rows.argmax()) if len(rows) else 0, np.count_nonzero(rows)
            if rows[start : start + count].all():  # a contiguous range needs no copy
                rows = slice(start, start + count)
        text = self.text[rows] if isinstance(rows, slice) else self.text.filter(rows)
        return type(self)(text, self.line_numbers[rows], self.first_byte[rows])

    def __iter__(self) -> Iterator[str]:
        """Iterate over the lines as Python strings, which is slow for many lines."""
        bounds, codes = get_string_buffers(self.text)
        text = codes[bounds[0] : bounds[-1]].tobytes().decode(errors="replace")
        return iter(text.split("\n")[:-1])

    def get_first(self) -> str:
        return next(iter(self[:1]), "")

    def starts_with(self, characters: str) -> np.ndarray:
        """Return the mask of the lines that begin with one of `characters`."""
        return np.logical_or.reduce([self.first_byte == code for code in characters.encode()])

    def drop_blank(self) -> Self:
        return self.drop_comments("")

    def drop_comments(self, markers: str = COMMENT_MARKERS) -> Self:
        """Remove blank lines, and lines that begin with one of `markers`."""
        return self[~self.starts_with(markers + "\0")]

    def find_marked_labels(self) -> np.ndarray:
        """Return the mask of the lines that begin like `#rain`, with no space after # or %."""
        mask = self.starts_with(COMMENT_MARKERS)
        if mask.any():
            mask[mask] = np.asarray(pc.match_substring_regex(self[mask].text, r"^\s*[#%]+[^\s#%]"))
        return mask

    def contains_character(self, character: str) -> bool:
        offsets, codes = get_string_buffers(self.text)
        return bool((codes[offsets[0] : offsets[-1]] == ord(character)).any())

    def replace_pattern(self, pattern: str, replacement: str) -> Self:
        """Apply an RE2 substitution to each line. It must preserve the newline."""
        return replace(self, text=pc.replace_substring_regex(self.text, pattern, replacement))

    def to_lowercase(self) -> Self:
        first_byte = np.frombuffer(self.first_byte.tobytes().lower(), np.uint8)
        return replace(self, text=pc.ascii_lower(self.text), first_byte=first_byte)

    def create_error(self, row: Any, cause: str) -> InputError:
        """Return an error for the line in `row`, whose text replaces {} in `cause`."""
        excerpt = format_excerpt(self[int(row) :].get_first())
        return InputError(f"line {self.line_numbers[row]}: {cause.replace('{}', excerpt)}")

    def split_words(self) -> tuple[pa.Array, np.ndarray]:
        """Return all whitespace-separated words, and the word count of each line."""
        split = self._split_words()
        counts = np.where(self.first_byte == 0, 0, np.diff(split.offsets))
        return split.filter(counts > 0).flatten(), counts

    def split_columns(self, delimiter: str, width: int) -> list["Column"]:
        """Split each line into `width` fields, which may be in double quotes."""
        if delimiter != WHITESPACE:
            lines, table = self, self._parse_fields(delimiter, width)
        elif (table := self._parse_single_separator(width)) is None:
            lines = self._normalize_whitespace()
            table = lines._parse_fields(" ", width)
        if table is None:
            raise lines._create_width_error(delimiter, width)
        return [Column(fields, self.line_numbers) for fields in table.columns]

    def _parse_single_separator(self, width: int) -> pa.Table | None:
        """Parse fields separated only by single spaces or only by single tabs, or return None."""
        separator, other = "\t " if "\t" in self.get_first() else " \t"
        table = None if self.contains_character(other) else self._parse_fields(separator, width)
        return None if table is None or any(c.null_count for c in table.columns) else table

    def _normalize_whitespace(self) -> Self:
        """Replace each run of whitespace by one space."""
        space, newline, empty = (pa.scalar(s, pa.large_string()) for s in (" ", "\n", ""))
        joined = pc.binary_join(self._split_words(), space)
        return replace(self, text=pc.binary_join_element_wise(joined, empty, newline))

    def _split_words(self) -> pa.ListArray:
        return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(self.text))

    def _parse_fields(self, delimiter: str, width: int) -> pa.Table | None:
        """Return string fields, null where empty, or None unless all lines have `width` fields."""
        schema = pa.schema([(str(i), pa.string()) for i in range(width)])
        if not len(self):
            return schema.empty_table()
        offsets, codes = get_string_buffers(self.text)
        data = pa.py_buffer(codes[offsets[0] : offsets[-1]])
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                create_read_options(schema, len(data)),
                csv.ParseOptions(delimiter=delimiter),
                csv.ConvertOptions(column_types=schema, check_utf8=False, **_EMPTY_IS_NULL),
            )
        except pa.ArrowInvalid:
            return None
        return table if len(table) == len(self) else None  # an unclosed quote joins lines

    def _create_width_error(self, delimiter: str, width: int) -> InputError:
        row = _find_first_invalid(
            self, lambda part: part._parse_fields(delimiter, width) is not None
        )
        if self[row:].get_first().count('"') % 2:
            return self.create_error(row, "a quote is not closed in {}")
        reference = f", as on line {self.line_numbers[0]}" if row else ""
        return self.create_error(row, f"expected {width} fields in {{}}{reference}")


@dataclass(frozen=True)
class Column:
    """The fields of one column: strings, or numbers if the CSV fast path parsed them."""

    fields: Any
    line_numbers: np.ndarray | range

    def create_error(self, row: Any, cause: str) -> InputError:
        """Return an error for the field in `row`, which replaces {} in `cause`."""
        field = self.trim_fields().fields[int(row)].as_buffer()
        excerpt = format_excerpt(field.to_pybytes().decode(errors="replace") if field else "")
        return InputError(f"line {self.line_numbers[row]}: {cause.replace('{}', excerpt)}")

    def raise_if_any(self, is_invalid: Any, cause: str) -> None:
        """Raise `InputError` for the first field in the mask `is_invalid`, if there is one."""
        is_invalid = np.asarray(is_invalid)
        if is_invalid.any():
            raise self.create_error(is_invalid.argmax(), cause)

    def trim_fields(self) -> Self:
        """Convert the fields to strings without surrounding whitespace."""
        text = self.fields if self.is_text else self.fields.cast(pa.string())
        return replace(self, fields=pc.ascii_trim_whitespace(text.fill_null("")))

    @property
    def is_text(self) -> bool:
        return self.fields.type in (pa.string(), pa.large_string())

    def is_zero_padded(self) -> bool:
        """Return whether a field has a leading zero, as in 007 or 0x1F."""
        if not self.is_text:
            return False
        candidates = self.fields.filter(pc.less(self.fields, "1"))
        return bool(pc.any(pc.match_substring_regex(candidates, r"^\s*0[0-9xX]")).as_py())

    def try_parse_numbers(self) -> np.ndarray | None:
        """Return the fields as int64, or else as float64, or None if one is not a number."""
        if pa.types.is_floating(self.fields.type):
            return self.fields.to_numpy()
        sample = replace(self, fields=self.fields[:1000])
        if len(self.fields) > 1000 and sample.try_parse_numbers() is None:
            return None
        values = _try_cast(self.fields)
        return _try_cast(self.trim_fields().fields) if values is None else values

    def parse_numbers(self, name: str) -> np.ndarray:
        """Return the fields as int64 or float64. Raise `InputError` for NaN or a non-number."""
        values = self.try_parse_numbers()
        if values is None:
            row = _find_first_invalid(
                self.trim_fields().fields, lambda part: _try_cast(part) is not None
            )
            raise self.create_error(row, f"the {name} {{}} is not a number")
        if values.dtype.kind == "f":
            self.raise_if_any(np.isnan(values), f"the {name} {{}} is not a number")
        return values

    def parse_nodes(self, num_nodes: int) -> np.ndarray:
        """Convert node ids in 1..`num_nodes` to 0-based indices."""
        ids = self.parse_numbers("node")
        if len(ids) and (ids.dtype.kind == "f" or ids.min() < 1 or ids.max() > num_nodes):
            is_invalid = (ids < 1) | (ids > num_nodes) | (ids != np.floor(ids))
            self.raise_if_any(is_invalid, f"the node {{}} is not in the range 1 to {num_nodes}")
        return ids.astype(np.int64, copy=False) - 1


def create_read_options(schema: pa.Schema, size: int) -> csv.ReadOptions:
    """Return Arrow's options, multithreaded for a large `size` unless torch has one thread."""
    use_threads = size > 2**22 and torch.get_num_threads() > 1
    return csv.ReadOptions(column_names=schema.names, use_threads=use_threads)


def format_excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def get_string_buffers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return zero-copy views of the offset buffer and the data buffer of `text`."""
    if not len(text):
        return np.zeros(1, np.int64), np.zeros(0, np.uint8)
    _, offsets, data = text.buffers()
    index = np.dtype(np.int32 if text.type == pa.string() else np.int64)
    bounds = np.frombuffer(offsets, index, len(text) + 1, index.itemsize * text.offset)
    return bounds, np.frombuffer(data, np.uint8)


def _try_cast(fields: Any) -> np.ndarray | None:
    if not fields.null_count:
        for dtype in (pa.int64(), pa.float64()):
            try:
                return fields.cast(dtype).to_numpy()
            except (pa.ArrowInvalid, UnicodeDecodeError):
                continue
    return None


def _find_first_invalid(rows: Any, is_valid: Any) -> int:
    """Find the first invalid row by bisection, because Arrow's errors omit the row index."""
    low, high = 0, len(rows)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if is_valid(rows[low:middle]) else (low, middle)
    return low

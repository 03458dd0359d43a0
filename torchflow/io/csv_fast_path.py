"""The fast path for a large, regular table: one pass, with no index of its lines."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from torchflow.dispatch import Target, select_target
from torchflow.graph.tensors import CPU
from torchflow.io.lines import COMMENT_MARKERS, WHITESPACE, Column, Lines, create_read_options
from torchflow.io.table import Table

HEAD_BYTES = 2**16  # from which the layout of a larger file is inferred
BYTES_PER_ELEMENT = 2**10  # for `select_target`: Arrow is fast enough up to 16 MB
_SCAN_BYTES = 2**17  # per block, so that its masks stay in the cache


def read_head(data: Any) -> Lines:
    """Return the complete lines in the first `HEAD_BYTES` of `data`."""
    return Lines.from_bytes(data[: data.rfind(b"\n", 0, HEAD_BYTES) + 1])


def parse_columns(
    data: Any, table: Table, header: bool, endpoints: Sequence[int]
) -> list[Column] | None:
    """Parse all of `data` with the layout of `table`, which was inferred from its head.

    Returns None unless every line is a row with the same layout.
    """
    if not len(body := table.lines[int(header) :]):
        return None
    first_line = int(body.line_numbers[0])
    pattern = rb"(?:\xef\xbb\xbf)?(?:[^\r\n]*\r?\n){%d}" % (first_line - 1)
    if not (preamble := re.match(pattern, data[:HEAD_BYTES])):  # mixed line endings
        return None
    end = len(data) - len(data[-HEAD_BYTES:]) + len(data[-HEAD_BYTES:].rstrip())
    delimiter = "\t" if table.delimiter == " " and "\t" in body.get_first() else table.delimiter
    types = [_infer_type(column) for column in table.split_columns(header)]
    id_types, span = {types[i] for i in endpoints}, (data, preamble.end(), end)
    string_id_types = [pa.string() if i in endpoints else dtype for i, dtype in enumerate(types)]
    types = string_id_types if pa.string() in id_types else types
    # Comments and mixed whitespace make a numeric column fail, but a string column accepts them.
    is_whitespace = table.delimiter == WHITESPACE
    forbidden = COMMENT_MARKERS + "\0" + " \t\v\f".replace(delimiter, "") * is_whitespace

    columns, target = None, select_target(CPU, len(data) // BYTES_PER_ELEMENT)
    if target is Target.CPU_COMPILED and pa.float64() not in id_types:
        from torchflow.io._numba.tokenizer import split_rows

        columns = split_rows(*span, delimiter, types, forbidden + '"')
    if not columns:
        if pa.string() not in id_types and _contains_zero_padded(data, delimiter):
            types = string_id_types  # Arrow would parse 007 as 7
        columns = _split_by_arrow(*span, delimiter, types, forbidden, is_whitespace=is_whitespace)
    return columns and [Column(each, range(first_line, first_line + len(each))) for each in columns]


def _split_by_arrow(
    data: Any,
    start: int,
    stop: int,
    delimiter: str,
    types: list[pa.DataType],
    forbidden: str,
    *,
    is_whitespace: bool,
) -> list[pa.ChunkedArray] | None:
    """Return the columns of `data[start:stop]`, or None if a line is not a row of `types`."""
    schema = pa.schema((str(i), dtype) for i, dtype in enumerate(types))
    has_text = pa.string() in types

    def contains_any(characters: str) -> bool:
        return any(data.find(c.encode(), start, stop) >= 0 for c in characters)

    if has_text and contains_any(forbidden):
        return None
    quote = has_text and contains_any('"') and '"'
    rows = pa.py_buffer(data)[start:stop]
    try:
        parsed = csv.read_csv(
            pa.BufferReader(rows),
            create_read_options(schema, len(data)),
            csv.ParseOptions(delimiter=delimiter, quote_char=quote, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=schema, null_values=[], check_utf8=False),
        )
    except (pa.ArrowInvalid, UnicodeDecodeError):
        return None
    if quote and (
        is_whitespace or np.count_nonzero(np.frombuffer(rows, np.uint8) == 10) + 1 != len(parsed)
    ):
        return None  # a quoted field may contain a newline or whitespace
    return parsed.columns


def _contains_zero_padded(data: Any, delimiter: str) -> bool:
    """Return whether a field of `data` may have a leading zero, as in 007 or 0x1F."""
    codes, separator = np.frombuffer(data, np.uint8), ord(delimiter)
    for start in range(0, len(codes), _SCAN_BYTES):
        block = codes[start : start + _SCAN_BYTES + 2]
        is_boundary = (block <= ord(" ")) | (block == separator)
        is_leading_zero = is_boundary[:-2] & (block[1:-1] == ord("0"))
        if is_leading_zero.any() and (
            (is_leading_zero & (block[2:] >= ord("0")) & ~is_boundary[2:]).any()
        ):
            return True
    return False


def _infer_type(column: Column) -> pa.DataType:
    values = column.try_parse_numbers()
    if values is None or column.is_zero_padded():
        return pa.string()
    if values.dtype.kind == "f":
        return pa.float64()
    return pa.int32() if abs(values).max() < 2**27 else pa.int64()

"""Node ids in tables: integers in any notation, or else strings."""

import re
import unicodedata
from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchflow.errors import InputError
from torchflow.io.dictionary_encoding import encode_columns, map_chunks, pair_chunks, remap_codes
from torchflow.io.lines import Column
from torchflow.io.table import is_number

_FORMULA = r"'*[-=+@]"  # a spreadsheet evaluates such a field, unless an apostrophe precedes it


def encode_nodes(columns: Sequence[Column]) -> tuple[np.ndarray, Sequence[Hashable]]:
    """Return the (columns, rows) node indices of the fields, and the node labels.

    Integer labels are in ascending order, and strings in order of first occurrence.
    """
    ids = _try_parse_integers(columns)
    return _encode_strings(columns) if ids is None else _encode_integers(ids)


def format_labels(labels: Sequence[Hashable]) -> pa.Array:
    """Convert `labels` to table fields, with spreadsheet formulas escaped."""
    if isinstance(labels, range):
        return pa.array(np.arange(labels.start, labels.stop, labels.step))
    if all(isinstance(label, Integral) and abs(int(label)) < 2**63 for label in labels):
        return pa.array(np.array(labels, np.int64))
    return pc.replace_substring_regex(pa.array(map(str, labels)), f"^({_FORMULA})", "'\\1")


def escape_formula(field: str) -> str:
    """Prefix `field` with an apostrophe if it is a spreadsheet formula and not a number."""
    return f"'{field}" if re.match(_FORMULA, field) and not is_number(field) else field


def _try_parse_integers(columns: Sequence[Column]) -> list[Any] | None:
    """Return each column as an Arrow array of integers, or None if the ids are strings."""
    if all(pa.types.is_integer(column.fields.type) for column in columns):
        return [column.fields for column in columns]
    ids = []
    for column in columns:
        values = column.try_parse_numbers()
        if values is None or column.is_zero_padded():
            return None
        ids.append(values)
    for column, values in zip(columns, ids, strict=True):
        if values.dtype.kind == "f":
            is_inexact = (values != np.floor(values)) | (abs(values) >= 2**53)
            if is_inexact.any() and column.is_text:
                is_decimal = pc.ascii_is_decimal(column.trim_fields().fields.filter(is_inexact))
                if is_inexact.mean() > 0.5 or pc.all(is_decimal).as_py():
                    return None  # names such as 704.1, or integers beyond int64
            column.raise_if_any(is_inexact, "the node {} is not an integer like the others")
    return [pa.chunked_array([values.astype(np.int64, copy=False)]) for values in ids]


def _encode_integers(ids: list[Any]) -> tuple[np.ndarray, Sequence[Hashable]]:
    nodes = np.empty((len(ids), len(ids[0])), np.int64)
    if not nodes.size:
        return nodes, range(0)
    chunks = [(chunk.to_numpy(), part) for chunk, part in pair_chunks(ids, nodes)]
    low = min(int(block.min()) for block, _ in chunks)
    high = max(int(block.max()) for block, _ in chunks)
    if high - low > 2 * nodes.size:
        codes, distinct = encode_columns(ids)
        labels, mapping = np.unique(distinct.to_numpy(), return_inverse=True)
        return remap_codes(codes, mapping), labels.tolist()

    is_present = np.zeros(high - low + 1, bool)

    def mark_present(block: np.ndarray, part: np.ndarray) -> None:
        is_present[np.subtract(block, low, out=part, dtype=np.int64)] = True

    map_chunks(mark_present, chunks)
    if is_present.all():
        return nodes, range(low, high + 1)
    return remap_codes(nodes, is_present.cumsum() - 1), (np.flatnonzero(is_present) + low).tolist()


def _encode_strings(columns: Sequence[Column]) -> tuple[np.ndarray, Sequence[Hashable]]:
    codes, raw_labels = encode_columns([column.fields.fill_null("") for column in columns])
    trimmed = pc.ascii_trim_whitespace(raw_labels)
    if pc.any(pc.equal(trimmed, "")).as_py():
        for column in columns:
            column.raise_if_any(pc.equal(column.trim_fields().fields, ""), "a node is missing")
    is_plain = pc.and_not(pc.string_is_ascii(raw_labels), pc.starts_with(raw_labels, "'"))
    if trimmed.equals(raw_labels) and pc.all(is_plain).as_py():
        return codes, raw_labels.to_numpy(zero_copy_only=False).tolist()
    indices: dict[Hashable, int] = {}  # two raw labels may decode to the same label
    names = _decode_labels(trimmed, columns)
    mapping = np.array([indices.setdefault(name, len(indices)) for name in names], np.int64)
    return remap_codes(codes, mapping), list(indices)


def _decode_labels(names: Any, columns: Sequence[Column]) -> list[Hashable]:
    try:
        unescaped = pc.replace_substring_regex(names, f"^'({_FORMULA})", "\\1").to_pylist()
        return [unicodedata.normalize("NFC", name) for name in unescaped]
    except UnicodeDecodeError as error:
        for column in columns:
            is_invalid = pc.ends_with(column.trim_fields().fields.cast(pa.binary()), error.object)
            column.raise_if_any(is_invalid, "the node {} is not UTF-8; convert the file to UTF-8")
        raise InputError("the node names are not UTF-8; convert the file to UTF-8") from None

"""Delimited tables with comments, title lines and an optional header."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from torchflow.errors import InputError
from torchflow.io.limits import MAX_LINE_BYTES
from torchflow.io.lines import COMMENT_MARKERS, WHITESPACE, Column, Lines, get_string_buffers

SAMPLE_LINES = 50  # from which the layout is inferred
DELIMITERS = {"space": WHITESPACE, "tab": "\t", "comma": ",", "semicolon": ";", "bar": "|"}

_DELIMITER_NAMES = {delimiter: name for name, delimiter in DELIMITERS.items()}
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d+|\.)?|\.\d+)(e[-+]?\d+)?|[-+]?(inf(inity)?|nan)", re.I)


@dataclass(frozen=True)
class Table:
    """The data lines of a file, possibly with a header, and the fields of the first lines."""

    lines: Lines
    delimiter: str
    sample: list[list[str]]

    @classmethod
    def from_lines(
        cls,
        lines: Lines,
        delimiter: str | None = None,
        *,
        comments: bool = True,
        keep: np.ndarray | None = None,
    ) -> Self:
        """Skip blank lines and, if `comments`, the comments that are not in the mask `keep`."""
        is_data = ~lines.starts_with(COMMENT_MARKERS * comments + "\0")
        lines = lines[is_data if keep is None else is_data | keep]
        if lines.starts_with(',;"').any():  # the empty rows of a spreadsheet
            lines = lines[~np.asarray(pc.match_substring_regex(lines.text, r'^([,;\s]|"")*$'))]
        if comments and lines.contains_character("#"):
            lines = lines.replace_pattern(r'([\d"])[ \t]+#[ \t][^"\n]*\n', "\\1\n")
        if not len(lines):
            raise InputError("the file contains no data")
        sizes = np.diff(get_string_buffers(lines.text[:SAMPLE_LINES])[0])
        if sizes.max() > MAX_LINE_BYTES:
            raise lines.create_error(sizes.argmax(), f"rows have at most {MAX_LINE_BYTES} bytes")
        lines = lines[_count_title_lines(list(lines[:SAMPLE_LINES])) :]
        sample = list(lines[:SAMPLE_LINES])
        if delimiter is None:
            delimiter = _infer_delimiter(sample)
            _check_delimiter(lines, sample, delimiter)
        return cls(lines, delimiter, [split_line(line, delimiter) for line in sample])

    @property
    def width(self) -> int:
        return len(self.sample[0])

    def has_text_header(self) -> bool:
        """Return whether the first row has text above columns that are otherwise numeric."""
        first, *rest = self.sample
        if any(map(is_number, first[:2])):
            return False
        columns = zip(*(row for row in rest if len(row) == self.width), strict=True)
        pairs = zip(first, columns, strict=False)
        numeric_names = [name for name, fields in pairs if all(map(is_number, fields))]
        return any(numeric_names) and not any(map(is_number, numeric_names))

    def split_columns(self, header: bool) -> list[Column]:
        """Return the columns without the `header`. In numeric rows, a space counts as a tab."""
        rows = self.sample[int(header) :]
        if len(self.sample) > 2 and all(len(row) > self.width for row in self.sample[1:]):
            raise self.lines.create_error(
                0,
                f"{{}} has {self.width} fields, but the next lines have {len(self.sample[1])}; "
                "add the missing weight or name, or begin a title with #",
            )
        is_numeric = self.delimiter == "\t" and all(all(map(is_number, row)) for row in rows)
        delimiter = WHITESPACE if is_numeric else self.delimiter
        return self.lines[int(header) :].split_columns(delimiter, self.width)


def is_number(field: str) -> bool:
    return field.isdecimal() or bool(_NUMBER.fullmatch(field))


def split_words(name: str) -> set[str]:
    """Split a column name into lowercase words: "FromNode_id" gives from, node and id."""
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)}


def find_endpoint_columns(names: Sequence[str]) -> tuple[int, int] | None:
    """Return the indices of the source column and the target column, if `names` identify them."""
    name_words = [split_words(name) for name in names]
    for sources, targets in [
        ({"source", "src"}, {"target", "tgt", "dst", "dest", "destination", "sink"}),
        ({"from", "origin"}, {"to", "dest", "destination"}),
        ({"tail"}, {"head"}),
    ]:
        matches = [
            sorted((len(name), i) for i, name in enumerate(names) if name_words[i] & words)
            for words in (sources, targets)
        ]
        if all(matches) and matches[0][0] != matches[1][0]:
            return matches[0][0][1], matches[1][0][1]
    return None


def parse_quantities(column: Column, name: str) -> np.ndarray:
    """Parse numbers, accepting decimal commas unless they could be thousands separators."""
    values = column.try_parse_numbers()
    if values is not None and not np.isnan(values).any():
        return values
    fields = column.trim_fields().fields
    has_comma = np.asarray(pc.match_substring(fields, ","))
    is_grouped = np.asarray(pc.match_substring_regex(fields, r"^-?[1-9]\d{0,2}(,\d{3})+$"))
    if not (has_comma & ~is_grouped).any() or pc.any(pc.match_substring(fields, ".")).as_py():
        column.raise_if_any(
            has_comma, f"the comma in the {name} {{}} is ambiguous; write numbers like 1234.5"
        )
    return replace(column, fields=pc.replace_substring(fields, ",", ".")).parse_numbers(name)


def check_decimal_points(column: Column) -> None:
    """Raise if a point could be a thousands separator, as in 1.400 among integers."""
    has_point = np.asarray(pc.match_substring(column.fields, ".").fill_null(False))
    if has_point.any() and not has_point.all():
        pattern = r"^\s*-?[1-9]\d{0,2}(\.\d{3})+\s*$"
        if pc.all(pc.match_substring_regex(column.fields.filter(has_point), pattern)).as_py():
            column.raise_if_any(has_point, "the point in {} is ambiguous; write 1400, or 1.4000")


def write_rows(
    stream: IO[bytes], columns: Sequence[Any], delimiter: str = " ", *, quote: bool = True
) -> None:
    """Write `columns` of strings and numbers. Numbers round-trip exactly."""
    table = pa.table(list(columns), names=[str(i) for i in range(len(columns))])
    options = arrow_csv.WriteOptions(
        include_header=False,
        delimiter=delimiter,
        batch_size=2**16,
        quoting_style="needed" if quote else "none",
    )
    arrow_csv.write_csv(table, stream, options)


def split_line(line: str, delimiter: str) -> list[str]:
    if '"' not in line and delimiter == WHITESPACE:
        return line.split()
    line = " ".join(line.split()) if delimiter == WHITESPACE else line
    return [field.strip() for field in next(csv.reader([line], delimiter=delimiter), [])]


def _infer_delimiter(sample: list[str]) -> str:
    words = [line.split() for line in sample[1:] or sample]
    if all(len(row) > 1 and all(map(is_number, row)) for row in words):
        is_tab_separated = all(line.count("\t") == len(words[0]) - 1 for line in sample)
        return "\t" if is_tab_separated else WHITESPACE
    sample = _mask_quotes(sample)
    for delimiter in "\t;,|":
        if delimiter in sample[0] and 2 * sum(delimiter in line for line in sample) >= len(sample):
            if delimiter == "," and all(map(_has_only_decimal_comma, words)):
                break
            return delimiter
    return WHITESPACE


def _has_only_decimal_comma(words: list[str]) -> bool:
    return len(words) > 2 and is_number(words[-1]) and "," not in "".join(words[:-1])


def _check_delimiter(lines: Lines, sample: list[str], delimiter: str) -> None:
    """Raise if `delimiter` may be part of the labels, as in `TP53|7157 MDM2|4193`."""
    if delimiter in ("\t", WHITESPACE):
        return
    sample = _mask_quotes(sample)
    is_ragged = len({line.count(delimiter) for line in sample}) > 1
    for other in (each for each in (",", WHITESPACE) if each != delimiter):
        rows = [split_line(line, other) for line in sample]
        is_edge_list = len(rows[0]) > 1 and all(
            len(row) == len(rows[0])
            and all(label == label.strip(delimiter) for label in row[:2])
            and all(map(is_number, row[2:]))
            for row in rows
        )
        # Labels with spaces are common in CSV, so there the comma must be in all of the labels.
        quantifier = any if delimiter == "|" or is_ragged else all
        if is_edge_list and quantifier(delimiter in label for row in rows for label in row[:2]):
            options = " or ".join(f'delimiter="{_DELIMITER_NAMES[x]}"' for x in (other, delimiter))
            raise lines.create_error(0, f"the delimiter in {{}} is ambiguous; pass {options}")


def _mask_quotes(sample: list[str]) -> list[str]:
    return [re.sub(r'"[^"]*"', "x", line) if '"' in line else line for line in sample]


def _count_title_lines(sample: list[str]) -> int:
    """Return the number of lines above a header that names the source and target columns."""
    for row in range(min(10, len(sample) - 1)):
        if not re.search("[A-Za-z]", sample[row]):
            continue
        delimiter = _infer_delimiter(sample[row:])
        fields = split_line(sample[row], delimiter)
        if (
            find_endpoint_columns(fields)
            and not any(map(is_number, fields))
            and len(fields) == len(split_line(sample[-1], delimiter))
        ):
            above = [split_line(line, delimiter) for line in sample[:row]]
            is_title = [sum(map(bool, line)) != sum(map(bool, fields)) for line in above]
            return row if all(is_title) else 0
    return 0

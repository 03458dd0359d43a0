"""Detection of the header and the weight column of an edge list."""

import re
from collections.abc import Hashable, Sequence

import numpy as np

from torchflow.errors import InputError
from torchflow.io.comments import iterate_commented_headers
from torchflow.io.lines import Column, Lines
from torchflow.io.table import SAMPLE_LINES, Table, find_endpoint_columns, is_number, split_words

AMBIGUOUS_HEADER = "{} could be a header or an edge; pass header=True or header=False"

_CAPACITY_WORDS = {"capacity", "capacities", "cap"}
_WEIGHT_WORDS = [  # in order of precedence
    {"weight", "weights"},
    {"conductance", "resistance", *_CAPACITY_WORDS},
    {"w", "value"},
]
_TIME_WORDS = {"time", "timestamp", "date", "year"}
_OTHER_WORDS = {"id", "index", "key", "label", "type", *_TIME_WORDS}
_NODE_WORDS = {"node", "vertex", "id", "u", "v", "i", "j", "row", "col", "column"}

# Dates as YYYYMMDD, and Unix times from 1980 to 2040 in seconds, milli-, micro- and nanoseconds.
_TIME_RANGES = [(1900_01_01, 2100_12_31), *((3.2e8 * k, 2.2e9 * k) for k in (1, 1e3, 1e6, 1e9))]


def detect_header(table: Table) -> bool | None:
    """Return whether the first row names the columns, or None if that is ambiguous."""
    first, *rest = table.sample
    if table.has_text_header():
        return True
    if any(map(is_number, first)):
        return False
    if find_endpoint_columns(first) or _is_weight(first[-1]):
        return True
    # Names such as node1 and node2 are a header, unless the nodes below are named the same way.
    stem = _get_common_stem(first)
    if not stem or not rest or any(field.startswith(stem) for row in rest for field in row):
        return False
    return True if split_words(stem) & _NODE_WORDS else None


def find_commented_header(
    lines: Lines, table: Table, weight_column: str | None
) -> tuple[int, list[str]] | None:
    """Return the line number and fields of a comment that is recognisable as column names."""
    known_words = _TIME_WORDS.union(*_WEIGHT_WORDS)
    for number, names in iterate_commented_headers(lines, table):
        is_known = [
            split_words(name) & known_words or name.casefold() == str(weight_column).casefold()
            for name in names
        ]
        if find_endpoint_columns(names) or (
            not any(map(_is_weight, names[:2])) and (_get_common_stem(names) or any(is_known[2:]))
        ):
            return number, names
    return None


def check_header(table: Table, endpoints: tuple[int, int], labels: Sequence[Hashable]) -> None:
    """Raise unless the inferred header names two node columns and cannot be an edge."""
    first = table.sample[0]
    names = [first[endpoint] for endpoint in endpoints]
    if not all(names) or any(map(_is_weight, names)):
        raise table.lines.create_error(
            0, "{} does not name two columns of nodes; if it is a title, begin it with #"
        )
    is_distinct = table.width > 2 or table.lines.starts_with('"')[1:].all()
    is_certain = is_distinct and find_endpoint_columns(first)
    if isinstance(labels[0], str) and not is_certain and any(name in labels for name in names):
        raise table.lines.create_error(0, AMBIGUOUS_HEADER)


def find_named_weights(names: Sequence[str], *, prefer_capacity: bool) -> list[str]:
    """Return those of `names` that most clearly denote a weight."""
    for words in [_CAPACITY_WORDS] * prefer_capacity + _WEIGHT_WORDS:
        if matches := [name for name in names if split_words(name) & words]:
            return [name for name in matches if len(split_words(name)) == 1] or matches
    return []


def select_weight_column(
    names: list[str],
    rows: list[list[str]],
    endpoints: tuple[int, int],
    weight_column: str | None,
    *,
    prefer_capacity: bool,
) -> int | None:
    """Return the index of the weight column, given the columns' `names` and a sample of `rows`."""
    extra = [i for i, name in enumerate(names) if i not in endpoints and (i or name)]
    choices = ", ".join(repr(names[i]) for i in extra) or "none"
    if weight_column is not None:
        matches = [i for i in extra if names[i].casefold() == str(weight_column).casefold()]
        matches = matches or [i for i in extra if str(i + 1) == str(weight_column)]
        if len(matches) != 1:
            raise InputError(
                f"no single column is named {weight_column!r}; the choices are {choices}"
            )
        return matches[0]
    weight_names = find_named_weights([names[i] for i in extra], prefer_capacity=prefer_capacity)
    candidates = [i for i in extra if names[i] in weight_names] or [
        i for i in extra if _may_contain_numbers(rows, i, is_named=names[i] != str(i + 1))
    ]
    if len(candidates) > 1 or (candidates and split_words(names[candidates[0]]) & _OTHER_WORDS):
        raise InputError(
            f"the weight column is ambiguous; name one of {choices} with weight_column=, "
            'or pass weights="ignore"'
        )
    return candidates[0] if candidates else None


def check_timestamps(column: Column, values: np.ndarray, name: str) -> None:
    """Raise if `values`, which no name or option declares to be weights, look like times."""
    sample = values[: 20 * SAMPLE_LINES]
    for low, high in _TIME_RANGES:
        is_time = (low <= sample) & (sample <= high)
        is_mostly_time = is_time.sum() >= 0.9 * (sample != 0).sum()  # 0 marks an unknown time
        if is_mostly_time and (sample[is_time] % 10**6).any():  # capacities are often round
            raise column.create_error(
                is_time.argmax(),
                f"{{}} in column {name} could be a weight or a timestamp; "
                f'pass weight_column="{name}" or weights="ignore"',
            )


def _is_weight(name: str) -> bool:
    return name.lower() in _WEIGHT_WORDS[0] | _WEIGHT_WORDS[1]


def _get_common_stem(names: Sequence[str]) -> str | None:
    """Return "gene" for names that begin with gene1 and gene2, or gene_a and gene_b."""
    stem, *other_stems = {
        re.sub(r"[\W_]*([12AB]|(?<=[\W_])[ab])$", "", name[:200]) for name in names[:2]
    }
    return None if other_stems or len(stem) < 2 or names[0] == names[1] else stem


def _may_contain_numbers(rows: list[list[str]], column: int, *, is_named: bool) -> bool:
    """Return False for an empty column, and for a named column without numbers."""
    pattern = r"\d|^inf" if is_named else r"."
    return any(re.search(pattern, field) for row in rows for field in row[column : column + 1])

"""Edge lists: two nodes and an optional weight on each line."""

import re
from collections.abc import Hashable, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.io import csv_fast_path
from torchflow.io.columns import (
    AMBIGUOUS_HEADER,
    check_header,
    check_timestamps,
    detect_header,
    find_commented_header,
    find_named_weights,
    select_weight_column,
)
from torchflow.io.comments import (
    AMBIGUOUS_COMMENT,
    SPREADSHEET_ERROR,
    check_comments,
    find_row_like_comments,
    iterate_commented_headers,
    parse_konect_banner,
)
from torchflow.io.format_detection import detect_format, may_be_size_header
from torchflow.io.labels import encode_nodes, format_labels
from torchflow.io.lines import COMMENT_MARKERS, WHITESPACE, Column, Lines
from torchflow.io.options import ReadOptions
from torchflow.io.parsed_graph import ParsedGraph, Weights, create_edge_list, merge_parallel_edges
from torchflow.io.table import (
    SAMPLE_LINES,
    Table,
    check_decimal_points,
    find_endpoint_columns,
    is_number,
    parse_quantities,
    split_line,
    split_words,
    write_rows,
)

_MISSING = rf"(?i)n/?a|null|none|\\N|{SPREADSHEET_ERROR}"
_ATTRIBUTES = "weight", "capacity", "conductance", "resistance"  # of NetworkX edges


class _Layout(NamedTuple):
    """The rows of an edge list and the names of its columns.

    Attributes:
        has_header: whether the first row of `table` has the names.
        marked_rows: the first lines that begin like comments, but were inferred to be rows.
        endpoints: the indices of the source column and the target column.
        konect_type: the graph type in a KONECT banner.
    """

    table: Table
    names: list[str]
    has_header: bool
    marked_rows: Lines
    endpoints: tuple[int, int]
    konect_type: str | None


def parse_graph(lines: Lines, options: ReadOptions) -> ParsedGraph:
    layout = _infer_layout(lines, options)
    columns = layout.table.split_columns(layout.has_header)
    if not len(columns[0].fields):
        raise InputError("the file has a header, but no edges")
    return _parse_columns(lines, layout, columns, options)


def parse_regular_graph(data: Any, suffix: str, options: ReadOptions) -> ParsedGraph | None:
    """Parse a large, regular edge list without indexing its lines. Return None for other `data`."""
    if len(data) <= csv_fast_path.HEAD_BYTES:
        return None
    try:
        head = csv_fast_path.read_head(data)
        if (options.explicit_format or detect_format(head, suffix)) != "edgelist":
            return None
        layout = _infer_layout(head, options)
        table, _, has_header, _, endpoints, _ = layout
        if not (columns := csv_fast_path.parse_columns(data, table, has_header, endpoints)):
            return None
        if not options.explicit_format and may_be_size_header(head, len(columns[0].fields) - 1):
            return None
        return _parse_columns(head, layout, columns, options)
    except (
        InputError
    ):  # only `parse_graph`, which sees every line, can tell that the file is invalid
        return None


def _parse_columns(
    lines: Lines, layout: _Layout, columns: list[Column], options: ReadOptions
) -> ParsedGraph:
    table, names, has_header, _, endpoints, konect_type = layout
    check_comments(lines, len(columns[0].fields))

    weight_index, weight, rows = None, None, table.sample[int(has_header) :]
    if options.weights != "ignore":
        weight_index = select_weight_column(
            names, rows, endpoints, options.weight_column, prefer_capacity=options.as_network
        )
    if table.delimiter == ";":
        is_text = all(column.is_text for column in columns)  # the fast path parses numbers
        text_columns = columns if is_text else table.split_columns(has_header)
        for index in endpoints if weight_index is None else (*endpoints, weight_index):
            check_decimal_points(text_columns[index])
    if weight_index is not None:
        weight = parse_quantities(columns[weight_index], "weight")
        is_named = find_named_weights([names[weight_index]], prefer_capacity=False)
        if not (is_named or options.weights or options.weight_column):
            check_timestamps(columns[weight_index], weight, names[weight_index])

    endpoint_columns = [columns[endpoint] for endpoint in endpoints]
    nodes, labels = (_encode_bipartite if konect_type == "bip" else encode_nodes)(endpoint_columns)
    _check_missing(endpoint_columns, labels)
    _check_marked_rows(layout, labels)
    if has_header and options.header is None:
        check_header(table, endpoints, labels)
    is_resistance = weight_index is not None and "resistance" in split_words(names[weight_index])
    arcs, line_numbers = create_edge_list(nodes, weight, labels), columns[0].line_numbers
    weights: Weights = "resistance" if is_resistance else "conductance"
    return ParsedGraph(arcs, line_numbers, weights=weights, directed=konect_type == "asym")


def write_graph(g: Graph, stream: IO[bytes], delimiter: str) -> None:
    u, v, weight = merge_parallel_edges(g)
    has_edge = np.zeros(g.num_nodes, bool)
    has_edge[u] = has_edge[v] = True
    if not len(u) or not has_edge.all():
        raise InputError("an edge list cannot store isolated nodes; write .npz or .mtx")
    fields = format_labels(g.labels)
    is_text = pa.types.is_string(fields.type)
    if is_text and not _can_round_trip(fields, g.labels):
        raise InputError("the node labels would not round-trip in an edge list; write .npz")
    has_weights = g.weighted or bool((weight != 1).any())
    columns = [fields.take(u), fields.take(v), weight][: 2 + has_weights]
    names = delimiter.join(["source", "target", "weight"][: len(columns)])
    comment = "# " if delimiter == " " and not is_text else ""  # as other programs expect
    stream.write(f"{comment}{names}\n".encode())
    write_rows(stream, columns, delimiter)


def _can_round_trip(fields: pa.Array, labels: Sequence[Hashable]) -> bool:
    texts = [str(label) for label in labels]
    parsed = encode_nodes([Column(pa.chunked_array([fields]), np.zeros(len(fields), int))])[1]
    return sorted(map(str, parsed)) == sorted(texts) and not re.search(r"[\0-\x1f]", "".join(texts))


def _quote_tuples(lines: Lines) -> Lines:
    """Make one field of each node in NetworkX's `(0, 0) (0, 1)`."""
    first = lines[:SAMPLE_LINES].drop_comments().get_first()
    if not re.match(r'\([^()"]*,[^()"]*\)\W\(', first):
        return lines
    return lines.replace_pattern(r'^(\([^()"]*\))(\W)(\([^()"]*\))', r'"\1"\2"\3"')


def _convert_dictionaries(lines: Lines, options: ReadOptions) -> tuple[Lines, str | None]:
    """Reduce NetworkX's `a b {'weight': 2, ...}` to `a b 2`. Also return the attribute's name."""
    first = lines[:SAMPLE_LINES].drop_comments().get_first().rstrip()
    if not (first.endswith("}") and re.search(r".\{('|\}$)", first)):
        return lines, None
    names = [str(options.weight_column)] if options.weight_column else _ATTRIBUTES
    present = [x for x in names if pc.any(pc.match_substring(lines.text, f"'{x}': ")).as_py()]
    if options.weight_column and not present:
        raise InputError(f"no edge has the attribute {options.weight_column!r}")
    weight_names = find_named_weights(present, prefer_capacity=options.as_network)
    attribute = (weight_names or present or ["weight"])[0]
    value = rf"\{{.*'{re.escape(attribute)}': (?:np\.\w+\()?'?([^,'}})]+).*\}}"
    default = "inf" if attribute == "capacity" else "1"  # as in NetworkX
    return lines.replace_pattern(value, r"\1").replace_pattern(r"\{('.*)?\}", default), attribute


def _infer_layout(lines: Lines, options: ReadOptions) -> _Layout:
    """Decide which lines are comments, and which one is the header."""
    lines, attribute = _convert_dictionaries(_quote_tuples(lines), options)
    is_marked = lines.find_marked_labels() if options.comments is None else None
    if is_marked is not None and is_marked.any() and not len(lines.drop_comments()):
        raise lines.create_error(is_marked.argmax(), AMBIGUOUS_COMMENT)
    table = Table.from_lines(lines, options.delimiter, comments=options.comments is not False)
    if table.width < 2:
        raise table.lines.create_error(0, "an edge needs two nodes, not {}")

    first_line, header_line, names = table.lines.line_numbers[0], 0, None
    if first_line > 1 and options.header is not False and detect_header(table) is False:
        header_line, names = find_commented_header(lines, table, options.weight_column) or (0, None)
        if options.header and not names and all(map(is_number, table.sample[0][:2])):
            for number, _ in iterate_commented_headers(lines, table):
                raise InputError(
                    f"line {number} or line {first_line} could be the header; "
                    "remove the comment marker from the header, or delete the comment"
                )

    marked_rows = lines[:0]
    if is_marked is not None and is_marked.any():
        marked_rows = find_row_like_comments(lines[header_line:], table)
    if len(marked_rows):
        keep = is_marked & (lines.line_numbers >= min(first_line, marked_rows.line_numbers[0]))
        table = Table.from_lines(lines, table.delimiter, keep=keep)

    has_header = False if names else options.header
    if has_header is None and (has_header := detect_header(table)) is None:
        raise table.lines.create_error(0, AMBIGUOUS_HEADER)
    if len(marked_rows):
        # They are rows if a header precedes them, or if targets begin with a marker too.
        follows_header = names or (has_header and first_line < marked_rows.line_numbers[0])
        has_spaces = table.delimiter == WHITESPACE or marked_rows.contains_character(" ")
        could_be_prose = has_spaces and not is_number(table.sample[-1][-1])
        targets = {target[:1] for row in table.sample for target in row[1:2]}
        if not (follows_header and not could_be_prose) and not targets & set(COMMENT_MARKERS):
            raise marked_rows.create_error(0, AMBIGUOUS_COMMENT)
    names = names or (table.sample[0] if has_header else [str(i + 1) for i in range(table.width)])
    konect_type = parse_konect_banner(lines)
    if attribute:
        names = [*names[:-1], attribute]
    elif konect_type and not has_header and options.weight_column is None:
        names = names[:3]  # KONECT's fourth column is a timestamp
    has_index_column = not names[0] and table.width > 2  # as pandas writes
    endpoints = find_endpoint_columns(names) or ((1, 2) if has_index_column else (0, 1))
    return _Layout(table, names, has_header, marked_rows, endpoints, konect_type)


def _check_marked_rows(layout: _Layout, labels: Sequence[Hashable]) -> None:
    """Raise if a row such as `#ann,bob` may be commented out, because `ann` is a node."""
    known = set(labels) if len(layout.marked_rows) else ()
    for row, line in enumerate(layout.marked_rows):
        if split_line(line.lstrip()[1:], layout.table.delimiter)[0] in known:
            raise layout.marked_rows.create_error(row, AMBIGUOUS_COMMENT)


def _encode_bipartite(columns: list[Column]) -> tuple[np.ndarray, Sequence[Hashable]]:
    """Like `encode_nodes`, for two columns with separate ids: L1, L2, ..., R1, R2, ..."""
    (left, left_ids), (right, right_ids) = (encode_nodes([column]) for column in columns)
    labels = [f"L{each}" for each in left_ids] + [f"R{each}" for each in right_ids]
    return np.concatenate([left, right + len(left_ids)]), labels


def _check_missing(columns: list[Column], labels: Sequence[Hashable]) -> None:
    """Raise for a missing-value marker such as NA among numeric node ids."""
    missing = []
    for label in labels if isinstance(labels[0], str) else ():
        if re.fullmatch(_MISSING, str(label)):
            missing.append(label)
        elif not is_number(str(label)):
            return
    for column in columns if 0 < len(missing) < len(labels) else ():
        column.raise_if_any(
            pc.is_in(column.trim_fields().fields, pa.array(missing)), "the node {} is missing"
        )

"""The metadata in an edge list's comments, which begin with # or %."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from torchflow.io.lines import COMMENT_MARKERS, WHITESPACE, Lines
from torchflow.io.table import SAMPLE_LINES, Table, find_endpoint_columns, is_number, split_line

AMBIGUOUS_COMMENT = "{} could be a comment or an edge; pass comments=True or comments=False"
SPREADSHEET_ERROR = r"#(N/A|NAME\?|(DIV/0|REF|VALUE|NUM|NULL)!)"


def parse_konect_banner(lines: Lines) -> str | None:
    """Return "sym", "asym" or "bip" if the first line is that of a KONECT file."""
    banner = re.match(r"(?i)\s*%\s*(a?sym|bip)\b", lines[:SAMPLE_LINES].drop_blank().get_first())
    return banner[1].lower() if banner else None


def iterate_commented_headers(lines: Lines, table: Table) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and fields of each comment that has a name for every column.

    Only comments above the first row count, and the nearest comes first.
    """
    above = lines[: int(table.lines.line_numbers[0]) - 1][-SAMPLE_LINES:]
    above = above[above.starts_with(COMMENT_MARKERS)]
    for number, line in reversed(list(zip(above.line_numbers.tolist(), above, strict=True))):
        # Remove the marker, a prefix such as "columns:", and units such as "(ohm)".
        text = re.sub(r"^[\s#%]+(\w+:\s)?|(?<=\w) ?[(\[][^\s,()\[\]]*[)\]]", "", line[:10_000])
        splits = [split_line(text, each) for each in (table.delimiter, "\t", ",", WHITESPACE)]
        if find_endpoint_columns(words := text.split(maxsplit=table.width - 1)) == (0, 1):
            splits.append(words)  # the last name may have several words
        for names in splits:
            if len(names) == table.width and not any(map(is_number, names)):
                yield number, names
                break


def find_row_like_comments(lines: Lines, table: Table) -> Lines:
    """Return the first lines, such as `#rain,ann,2`, that could be rows of `table`."""
    rows, columns = table.sample[1:] or table.sample, range(table.width)
    is_numeric = [all(is_number(row[i]) for row in rows if i < len(row)) for i in columns]
    if all(is_numeric[:2]):
        return lines[:0]

    def matches_columns(line: str) -> bool:
        fields = split_line(line[:10_000], table.delimiter)
        return len(fields) == table.width and all(
            is_number(fields[i]) for i in range(2, table.width) if is_numeric[i]
        )

    marked = lines[lines.find_marked_labels()][: 20 * SAMPLE_LINES]
    return marked[np.array([matches_columns(line) for line in marked], bool)]


def check_comments(lines: Lines, num_rows: int) -> None:
    """Raise if a comment is a row with a spreadsheet error, or declares more than `num_rows`."""
    if not len(comments := lines[lines.starts_with(COMMENT_MARKERS)]):
        return
    has_error = pc.match_substring_regex(comments.text, rf"^{SPREADSHEET_ERROR}[,;\t]")
    if len(invalid_lines := comments[np.asarray(has_error)]):
        raise invalid_lines.create_error(0, "a node is missing in {}")
    for row, comment in enumerate(comments[:SAMPLE_LINES]):
        snap_header = re.search(r"Nodes: \d+\s+Edges: (\d{1,30})", comment)
        if snap_header and int(snap_header[1]) > num_rows:
            raise comments.create_error(
                row,
                f"the header declares {snap_header[1]} edges, but the file has {num_rows}; "
                "if it was truncated deliberately, delete this line",
            )

"""Matrix Market: real, integer and pattern matrices, general or symmetric, sparse or dense."""

import re
from typing import IO

import numpy as np

from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.io.lines import Lines, format_excerpt
from torchflow.io.parsed_graph import (
    Kind,
    ParsedGraph,
    create_edge_list,
    merge_parallel_edges,
    parse_arcs,
)
from torchflow.io.size_header import check_isolated_nodes, check_row_count, parse_counts
from torchflow.io.table import write_rows

_FIELDS = "real|double|integer|unsigned-integer|pattern"
_BANNER = f"%%?matrixmarket matrix (coordinate|array) ({_FIELDS}) (general|symmetric)"


def parse_graph(lines: Lines) -> ParsedGraph:
    banner = lines[:100].drop_blank()
    words = banner.get_first().lower().split()
    if not re.fullmatch(_BANNER, " ".join(words)):
        raise InputError(
            "line 1: expected '%%MatrixMarket matrix coordinate|array real|integer|pattern "
            f"general|symmetric', not {format_excerpt(banner.get_first())}"
        )
    is_dense, is_symmetric = words[2] == "array", words[4] == "symmetric"
    lines = lines.drop_comments("%")
    header, body = lines[:1], lines[1:]
    form = "rows columns" if is_dense else "rows columns entries"
    n, num_columns, *entries = parse_counts(header, form, len(form.split()))
    if n != num_columns:
        raise header.create_error(0, f"the matrix is {n} x {num_columns}; it must be square")
    kind: Kind = "triangle" if is_symmetric else "matrix"
    if not is_dense:
        check_row_count(header, body, n, entries[0], "entries")
        is_pattern = words[3] == "pattern"
        if is_pattern and len(body.get_first().split()) == 3:
            cause = "the banner declares 'pattern', but the entry {} has a value"
            raise body.create_error(0, f"{cause}; change the banner to 'real'")
        return ParsedGraph(parse_arcs(body, n, 2 if is_pattern else 3), body.line_numbers, kind)

    check_row_count(header, body, n, n * (n + 1) // 2 if is_symmetric else n * n, "entries")
    values = body.split_columns(" ", 1)[0].parse_numbers("entry")
    column, row = np.triu_indices(n) if is_symmetric else np.divmod(np.arange(n * n), max(n, 1))
    nonzero = values != 0
    arcs = create_edge_list([row[nonzero], column[nonzero]], values[nonzero], range(1, n + 1))
    return ParsedGraph(arcs, body.line_numbers[nonzero], kind)


def is_laplacian(is_loop: np.ndarray, values: np.ndarray) -> bool:
    """Return whether the diagonal entries are >= 0, not all 0, and no other entry is positive."""
    is_positive = values > 0
    return bool(is_positive.any() and is_loop[is_positive].all() and (values[is_loop] >= 0).all())


def write_graph(g: Graph, stream: IO[bytes]) -> None:
    u, v, weight = merge_parallel_edges(g)
    check_isolated_nodes(g, len(u))
    if is_laplacian(u == v, weight):
        raise InputError("only loops are positive, so the file would be a Laplacian; write .npz")
    is_pattern = not g.weighted and (weight == 1).all()
    field = "pattern" if is_pattern else "real" if weight.dtype.kind == "f" else "integer"
    size = f"{g.num_nodes} {g.num_nodes} {len(u)}"
    stream.write(f"%%MatrixMarket matrix coordinate {field} symmetric\n{size}\n".encode())
    write_rows(stream, [np.maximum(u, v) + 1, np.minimum(u, v) + 1, weight][: 3 - int(is_pattern)])

"""Detection of a text file's format from its content and its name."""

import re

from torchflow.errors import InputError
from torchflow.io import metis
from torchflow.io.comments import parse_konect_banner
from torchflow.io.lines import Lines
from torchflow.io.size_header import is_count
from torchflow.io.table import SAMPLE_LINES, is_number

SUFFIXES = {
    suffix: name
    for name, suffixes in {
        "edgelist": ".csv .tsv .txt .edges .edgelist .el",
        "metis": ".graph .metis .mgraph",
        "matrixmarket": ".mtx .mm",
        "dimacs": ".gr .sp .max .min .asn .dimacs .dmx",
        "gset": ".gset",
        "tntp": ".tntp",
        "npz": ".npz",
    }.items()
    for suffix in suffixes.split()
}
_UNSUPPORTED_FORMATS = re.compile(
    r"<\?xml|<graphml|<gexf|\*(vertices|network)\b|creator\s+\".*\"\s*\n"
    r"|(strict )?(di)?graph\b.*\s*[\[{]\s*\n|[\[{]\s*([\[{\"]|\n)"
)


def detect_format(lines: Lines, suffix: str) -> str:
    """Return the format given by the banner, or else the `suffix`, or else the first lines."""
    head = lines[:1000]
    first = head.drop_blank().get_first().strip().lower()
    if re.match(r"%%?matrixmarket", first):
        return "matrixmarket"
    if re.match(r"\s*p\s+[a-z]+\s+\d+\s+\d+", head.drop_comments("cC").get_first().lower()):
        return "dimacs"
    if first.startswith("<number of"):
        return "tntp"
    if parse_konect_banner(head):
        return "edgelist"
    if suffix in SUFFIXES and suffix not in (".txt", ".npz"):
        return SUFFIXES[suffix]
    start = "".join(f"{line.strip().lower()[:1000]}\n" for line in head.drop_comments()[:2])
    if re.match(r"n(cols|rows)\s+\d+\nn(cols|rows)\s+\d+\n", start):
        raise InputError(
            "this is an ESRI ASCII raster; load it with numpy.loadtxt, and use Graph.from_grid"
        )
    if _UNSUPPORTED_FORMATS.match(start):
        raise InputError(
            "GraphML, GML, Pajek, DOT and JSON are not read; load the file with NetworkX, "
            "and use Graph.from_networkx"
        )
    return _detect_numeric_format(lines)


def may_be_size_header(lines: Lines, row_count: int) -> bool:
    """Return whether the first line could declare the `row_count` lines that follow it."""
    return str(row_count) in lines.drop_comments().get_first().split()


def _detect_numeric_format(lines: Lines) -> str:
    """Distinguish METIS, Gset and edge lists, which can all consist of numbers only."""
    rows = [line.split() for line in lines[:1000].drop_comments("%")[:SAMPLE_LINES]]
    if not rows or not 2 <= len(rows[0]) <= 4 or not all(map(is_count, rows[0])):
        return "edgelist"
    if not all(is_number(word) for row in rows for word in row):
        return "edgelist"
    header, widths = [int(word) for word in rows[0]], {len(row) for row in rows[1:]}
    row_count = len(lines.drop_comments()) - 1
    is_uniform = widths == {len(header)}
    if row_count <= header[0] <= len(lines) and _is_metis(lines, allow_loops=header[2:] == [100]):
        if is_uniform:
            raise _create_ambiguity_error(lines, "the header of a METIS file", 'format="metis"')
        return "metis"
    fits_nodes = all(int(w) <= header[0] for row in rows[1:] for w in row[:2] if is_count(w))
    fits_rows = header[-1] == row_count and (len(header) == 2 or header[0] == header[1])
    has_weights = {len(row) for row in rows[1:-1] or rows[1:]} == {3}
    if len(header) == 2 and has_weights and fits_nodes and header[1] >= row_count:
        return "gset"
    if is_uniform and fits_rows and fits_nodes:
        raise _create_ambiguity_error(lines, "the numbers of nodes and edges", "header=True")
    return "metis" if len(widths) > 2 else "edgelist"


def _is_metis(lines: Lines, *, allow_loops: bool) -> bool:
    try:
        arcs = metis.parse_graph(lines).arcs
    except InputError:
        return False
    return allow_loops or not (arcs.edges[0] == arcs.edges[1]).any()


def _create_ambiguity_error(lines: Lines, meaning: str, option: str) -> InputError:
    cause = f'{{}} could be an edge or {meaning}; pass format="edgelist" or {option}'
    return lines[:1000].drop_comments().create_error(0, cause)

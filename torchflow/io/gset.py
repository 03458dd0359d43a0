"""Gset: the header `n m`, then `i j weight` for each edge, with nodes from 1."""

from typing import IO

from torchflow.graph import Graph
from torchflow.io.lines import Lines
from torchflow.io.parsed_graph import ParsedGraph, merge_parallel_edges, parse_arcs
from torchflow.io.size_header import check_isolated_nodes, check_row_count, parse_counts
from torchflow.io.table import write_rows


def parse_graph(lines: Lines) -> ParsedGraph:
    lines = lines.drop_comments()
    header, body = lines[:1], lines[1:]
    n, m = parse_counts(header, "nodes edges", 2)
    check_row_count(header, body, n, m, "edges")
    width = 2 if len(body.get_first().split()) == 2 else 3
    return ParsedGraph(parse_arcs(body, n, width), body.line_numbers)


def write_graph(g: Graph, stream: IO[bytes]) -> None:
    u, v, weight = merge_parallel_edges(g)
    check_isolated_nodes(g, len(u))
    stream.write(f"{g.num_nodes} {len(u)}\n".encode())
    write_rows(stream, [u + 1, v + 1, weight])

"""DIMACS and PACE challenge files.

`p sp` lists directed lengths, `p max` directed capacities and terminals, `p min` and `p asn`
minimum-cost flow problems, and the others edges.
"""

from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchflow.errors import InputError
from torchflow.graph import FlowProblem, Graph
from torchflow.io import dimacs_min_cost
from torchflow.io.lines import Lines
from torchflow.io.parsed_graph import ParsedGraph, merge_parallel_edges, parse_arcs
from torchflow.io.size_header import check_isolated_nodes, check_row_count, parse_counts
from torchflow.io.table import write_rows

# The first character of the lines that list arcs, for each problem. PACE's have only numbers.
_PREFIXES = {
    **dict.fromkeys(["sp", "max", "min", "asn"], "a"),
    **dict.fromkeys(["edge", "edges", "col"], "e"),
    **dict.fromkeys(["tw", "td", "tdp", "tww", "cep", "ds"], ""),
}


def parse_graph(lines: Lines) -> ParsedGraph:
    lines = lines.drop_comments("cC")
    if lines.starts_with("PANE").any():
        lines = lines.to_lowercase()
    header, body = lines[:1], lines[1:]
    words = header.get_first().split()
    problem = words[1] if len(words) > 1 and words[0] == "p" else ""
    form = "p sp|max|min|edge|tw nodes arcs"
    n, m = parse_counts(header, form, *([2] if problem in _PREFIXES else []), skip=2)
    prefix = _PREFIXES[problem]
    if not prefix:
        check_row_count(header, body, n, m, "edges")
        return ParsedGraph(parse_arcs(body, n, 2), body.line_numbers)
    if len(invalid_lines := body.drop_comments(prefix if problem == "sp" else prefix + "n")):
        raise invalid_lines.create_error(0, f"expected '{prefix} tail head ...', not {{}}")
    rows, node_lines = body[body.starts_with(prefix)], body[body.starts_with("n")]
    check_row_count(header, rows, n, m, "arcs")
    if problem in ("min", "asn"):
        return dimacs_min_cost.parse_problem(rows, node_lines, n, is_assignment=problem == "asn")
    is_unweighted = prefix == "e" and len(rows.get_first().split()) == 3
    arcs = parse_arcs(rows, n, 3 if is_unweighted else 4, prefix_size=1)
    if problem == "sp":
        return ParsedGraph(arcs, rows.line_numbers, weights="resistance", directed=True)
    if prefix == "e":
        return ParsedGraph(arcs, rows.line_numbers, node_weight=_read_node_weights(node_lines, n))

    _, ids, role = node_lines.split_columns(" ", 3)
    is_source, is_sink = (np.asarray(pc.equal(role.fields, letter)) for letter in "st")
    role.raise_if_any(~(is_source | is_sink), "a terminal is 's' or 't', not {}")
    nodes = ids.parse_nodes(n)
    terminals = set(nodes[is_source].tolist()), set(nodes[is_sink].tolist())
    return ParsedGraph(arcs, rows.line_numbers, "capacities", terminals=terminals)


def _read_node_weights(lines: Lines, num_nodes: int) -> np.ndarray | None:
    """Parse `n node weight` lines. Nodes without one have weight 1."""
    if not len(lines):
        return None
    _, ids, fields = lines.split_columns(" ", 3)
    values = fields.parse_numbers("node weight")
    node_weight = np.ones((num_nodes, 1), values.dtype)
    node_weight[ids.parse_nodes(num_nodes), 0] = values
    return node_weight


def write_lengths(g: Graph, stream: IO[bytes]) -> None:
    u, v, weight = merge_parallel_edges(g)
    with np.errstate(all="ignore"):
        length = 1 / weight
        round_trips = np.isclose(1 / length, weight, rtol=1e-15, atol=0)
    round_trips &= (u != v) | (length != 0)
    if not round_trips.all() or (weight.dtype.kind == "i" and (abs(weight) > 2**50).any()):
        raise InputError("the weights would not round-trip as lengths; write .npz or .mtx")
    _write_arcs(stream, "sp", g, "", u, v, length, length, u != v)


def write_problem(problem: FlowProblem, stream: IO[bytes]) -> None:
    g, source, sink, reverse = problem
    u, v = g.edges.numpy(force=True)
    forward, backward = (
        (w.double() if w.is_floating_point() else w).numpy(force=True)
        for w in (g.weight, g.weight if reverse is None else reverse)
    )
    terminals = "".join(
        f"n {node + 1} {role}\n"
        for role, nodes in (("s", source), ("t", sink))
        for node in sorted(nodes if isinstance(nodes, set) else [nodes])
    )
    _write_arcs(stream, "max", g, terminals, u, v, forward, backward, backward != 0)


def _write_arcs(
    stream: IO[bytes], problem: str, g: Graph, terminals: str, *arcs: np.ndarray
) -> None:
    u, v, forward, backward, has_reverse = arcs
    arc_count = len(u) + int(has_reverse.sum())
    check_isolated_nodes(g, arc_count)
    stream.write(f"p {problem} {g.num_nodes} {arc_count}\n{terminals}".encode())
    reverse_arcs = v[has_reverse], u[has_reverse], backward[has_reverse]
    for tail, head, value in ((u, v, forward), reverse_arcs):
        write_rows(stream, [pa.repeat("a", len(tail)), tail + 1, head + 1, value], quote=False)

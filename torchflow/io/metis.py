"""METIS: the header `n m [fmt [ncon]]`, then one line of neighbours for each node."""

from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.io.lines import Column, Lines
from torchflow.io.parsed_graph import ParsedGraph, create_edge_list, merge_parallel_edges
from torchflow.io.size_header import parse_counts


def parse_graph(lines: Lines) -> ParsedGraph:
    lines = lines[~lines.starts_with("%")]
    lines = lines[np.logical_or.accumulate(lines.first_byte != 0)]
    header, body = lines[:1], lines[1:]
    n, m, *flags = parse_counts(header, "nodes edges [fmt [ncon]]", 2, 3, 4)
    code = f"{flags[0] if flags else 0:03}"
    if len(code) > 3 or set(code) - set("01"):
        raise header.create_error(0, f"the format code {code} is not three digits of 0 or 1")
    has_size, has_node_weights, has_weights = map(int, code)
    ncon = max([*flags[1:], 1]) if has_node_weights else 0
    prefix_size, stride = has_size + ncon, 1 + has_weights

    if len(body) < n - (ncon == 0):  # the blank line of a last, isolated node may lack its newline
        raise header.create_error(
            0, f"the header declares {n} nodes, but the file has {len(body)}; is it truncated?"
        )
    if len(extra_lines := body[n:].drop_blank()):
        raise extra_lines.create_error(0, f"there are more nodes than the header's {n}")
    body = body[:n]
    words, word_counts = body.split_words()
    # DIMACS 10 uses code 100 for multigraphs, where METIS would begin each line with a node size.
    is_multigraph = code == "100" and len(words) != n + 2 * m
    prefix_size = 0 if is_multigraph else min(prefix_size, len(words) + 1)
    is_invalid = (word_counts < prefix_size) | ((word_counts - prefix_size) % stride != 0)
    if is_invalid.any():
        cause = f"format {code} needs {prefix_size} node values, then neighbours"
        raise body.create_error(is_invalid.argmax(), cause + " with a weight each" * has_weights)

    degree = (word_counts - prefix_size) // stride
    tail = np.repeat(np.arange(len(body)), degree)
    word_index = stride * np.arange(len(tail)) + prefix_size * (tail + 1)
    line_numbers, weight = body.line_numbers[tail], None
    neighbours = words.take(word_index) if prefix_size or has_weights else words
    head = Column(neighbours, line_numbers).parse_nodes(n)
    if has_weights:
        weight = Column(words.take(word_index + 1), line_numbers).parse_numbers("weight")
    loop_count = np.count_nonzero(tail == head)  # writers count a loop as 0, 1/2 or 1 edge
    counts_entries = is_multigraph and m == len(tail)
    if not (len(tail) - loop_count <= 2 * m <= len(tail) + loop_count or counts_entries):
        raise header.create_error(
            0, f"the header declares {m} edges, but there are {len(tail)} neighbours, not {2 * m}"
        )
    node_weight = None
    if ncon and n:
        index = (word_counts.cumsum() - word_counts)[:, None] + has_size + np.arange(ncon)
        fields = Column(words.take(index.ravel()), body.line_numbers.repeat(ncon))
        node_weight = fields.parse_numbers("node weight").reshape(n, ncon)
    arcs = create_edge_list([tail, head], weight, range(1, n + 1))
    return ParsedGraph(arcs, line_numbers, "mirrored", node_weight=node_weight)


def write_graph(g: Graph, stream: IO[bytes], node_weight: np.ndarray | None) -> None:
    u, v, weight = merge_parallel_edges(g)
    if (u == v).any() or not _is_integral(weight, minimum=1):
        raise InputError("METIS stores no loops, and only integer weights >= 1; write .npz or .mtx")
    has_weights = bool((weight != 1).any())
    tail = np.concatenate([u, v])
    entries = np.column_stack([np.concatenate([v, u]) + 1, np.tile(weight.astype(np.int64), 2)])
    words = entries[tail.argsort(kind="stable"), : 1 + has_weights].ravel()
    offsets = np.append(0, np.bincount(tail, minlength=g.num_nodes).cumsum()) * (1 + has_weights)
    rows = pa.LargeListArray.from_arrays(offsets, pa.array(words).cast(pa.large_string()))
    text = pc.binary_join(rows, pa.scalar(" ", pa.large_string())).to_pylist()
    flags = " 001" if has_weights else ""
    if node_weight is not None:
        if not _is_integral(node_weight, minimum=0):
            raise InputError("METIS needs an integer node_weight >= 0; write .npz")
        flags = f" 01{has_weights:d} {node_weight.shape[1]}"
        values = node_weight.astype(np.int64).tolist()
        text = [" ".join(map(str, [*row, line])) for row, line in zip(values, text, strict=True)]
    header = f"{g.num_nodes} {len(u)}{flags}"
    stream.write("\n".join([header, *text, ""]).encode())


def _is_integral(values: np.ndarray, minimum: int) -> bool:
    return bool(((values >= minimum) & (values < 2**63) & (np.floor(values) == values)).all())

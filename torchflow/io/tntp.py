"""TNTP road networks and their trips. Both begin with metadata in angle brackets.

A network then has `tail head capacity ...` for each link. Trips have `Origin i`, and after it any
number of `j : demand;`.
"""

import math
import re
from bisect import bisect_left
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from torchflow.dispatch import check_device
from torchflow.errors import InputError
from torchflow.graph.tensors import Device
from torchflow.io.files import PathLike, prefix_errors_with_path
from torchflow.io.labels import encode_nodes
from torchflow.io.lines import Column, Lines
from torchflow.io.parsed_graph import ParsedGraph, create_edge_list
from torchflow.io.size_header import check_row_count


def parse_graph(lines: Lines) -> ParsedGraph:
    header, body = lines[lines.starts_with("<")], lines.drop_comments("<~")
    metadata = "\n".join(header).upper()
    declared = {key: int(value) for key, value in re.findall(r"<([A-Z ]+)>\s*(\d{1,30})", metadata)}
    if not {"NUMBER OF NODES", "NUMBER OF LINKS"} <= declared.keys():
        raise InputError("<NUMBER OF NODES> or <NUMBER OF LINKS> is missing; pass the _net file")
    n = declared["NUMBER OF NODES"]
    check_row_count(header, body, n, declared["NUMBER OF LINKS"], "links")
    tail, head, capacity = _split_links(body.replace_pattern(";", " "))
    ids = np.stack([tail.parse_numbers("node"), head.parse_numbers("node")])
    labels: Any = range(1, n + 1)
    if ids.dtype.kind == "i" and not ((ids >= 1) & (ids <= n)).all():  # ids with gaps
        columns = [replace(tail, fields=pa.chunked_array([row])) for row in ids]
        endpoints, labels = encode_nodes(columns)
        if len(labels) != n:
            raise InputError(
                f"<NUMBER OF NODES> is {n}, but the links have {len(labels)} distinct nodes, "
                f"with ids from {labels[0]} to {labels[-1]}"
            )
    else:
        endpoints = np.stack([tail.parse_nodes(n), head.parse_nodes(n)])
    first_through_node = declared.get("FIRST THRU NODE", 1)
    num_zones = bisect_left(labels, first_through_node) if first_through_node > 1 else 0
    arcs = create_edge_list(endpoints, capacity.parse_numbers("capacity"), labels)
    if num_zones:
        arcs = arcs.with_fields(zones=torch.arange(n, device=arcs.device) < num_zones)
    return ParsedGraph(arcs, body.line_numbers, "capacities", num_zones=num_zones)


def _split_links(body: Lines) -> list[Column]:
    """Return the first three columns. In tab-separated lines, later fields may be empty."""
    words, word_counts = body.split_words()
    is_short = word_counts < word_counts.max(initial=3)
    short_lines = body[is_short]
    is_valid = pc.match_substring_regex(short_lines.text, r"^\s*\S+ *\t *\S+ *\t *\S")
    if len(invalid_lines := short_lines[~np.asarray(is_valid, bool)]):
        raise invalid_lines.create_error(0, "a node or the capacity may be missing in {}")
    starts = word_counts.cumsum() - word_counts
    return [Column(words.take(starts + i), body.line_numbers) for i in range(3)]


class Trips(NamedTuple):
    """The result of `read_trips`: the arguments of `concurrent_flow` that follow the graph.

    Attributes:
        sources, sinks: (k,) node indices.
        demands: (k,) positive float64 demands.
    """

    sources: Tensor
    sinks: Tensor
    demands: Tensor


def read_trips(path: PathLike, *, device: Device = None) -> Trips:
    """Read the positive demands between different zones in a TNTP `_trips` file.

    Args:
        path: the file.
        device: of the result. The default is the CPU.

    Returns:
        `Trips`, in which zone i is node index i - 1, as in the graph of the `_net` file.

    Raises:
        InputError: the file is malformed, or its demands do not sum to the declared total.
    """
    with prefix_errors_with_path(path):
        source, sink, demand = _parse_trips(Lines.from_file(path))
    is_included = (demand > 0) & (source != sink)
    device = check_device("cpu" if device is None else device)
    return Trips(*(torch.as_tensor(x[is_included], device=device) for x in (source, sink, demand)))


def _parse_trips(lines: Lines) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    header, body = "\n".join(lines[lines.starts_with("<")]), lines.drop_comments("<~")
    zones = re.search(r"<NUMBER OF ZONES>\s*(\d{1,15})", header)
    if zones is None or not body.starts_with("Oo")[:1].any():
        raise InputError("<NUMBER OF ZONES> or the first 'Origin' is missing; pass the _trips file")
    is_origin = body.starts_with("Oo")
    origin = body[is_origin].split_columns(" ", 2)[1].parse_nodes(int(zones[1]))
    entries = body[~is_origin].replace_pattern("[:;]", " ")
    words, counts = entries.split_words()
    if (counts % 2).any():
        raise entries.create_error((counts % 2).argmax(), "expected entries like 'zone : demand;'")
    line_numbers = entries.line_numbers.repeat(counts // 2)
    sink, fields = (Column(words[start::2], line_numbers) for start in (0, 1))
    demand = fields.parse_numbers("demand").astype(np.float64)
    fields.raise_if_any((demand < 0) | np.isinf(demand), "the demand {} is negative or infinite")
    total = re.search(r"<TOTAL OD FLOW>\s*(\d+\.?\d*(?:[eE][-+]?\d+)?)", header)
    if total and not math.isclose(demand.sum(), float(total[1]), rel_tol=1e-4, abs_tol=0.5):
        raise InputError(
            f"the header declares a total of {total[1]}, but the demands sum to "
            f"{demand.sum():.10g}; is the file truncated?"
        )
    source = origin[is_origin.cumsum()[~is_origin] - 1].repeat(counts // 2)
    return source, sink.parse_nodes(int(zones[1])), demand

"""Writing a graph or a flow problem to a file."""

from typing import Any

from torchflow.errors import InputError
from torchflow.graph import FlowProblem
from torchflow.graph.graph_input import as_graph
from torchflow.graph.min_cost_problem import MinCostProblem
from torchflow.io import dimacs, dimacs_min_cost, edgelist, gset, matrixmarket, metis, npz
from torchflow.io.files import PathLike, get_format_suffix, open_atomic, prefix_errors_with_path
from torchflow.io.format_detection import SUFFIXES
from torchflow.io.options import check_format
from torchflow.io.parsed_graph import check_node_weight

_WRITERS = {
    "matrixmarket": matrixmarket.write_graph,
    "dimacs": dimacs.write_lengths,
    "gset": gset.write_graph,
}


def write(g: Any, path: PathLike, *, format: str | None = None, node_weight: Any = None) -> None:
    """Save a graph or a flow problem atomically, so that reading restores every node and weight.

    Text formats sum parallel edges. Except for edge lists, they number the nodes from 1 in the
    order of `labels`. An `.npz` archive stores every field.

    Args:
        g: a `Graph`, any input of its constructors, a `FlowProblem` or a `MinCostProblem`.
        path: the file. Its suffixes select the format and the compression.
        format: as in `read`. The default is the format of the suffix.
        node_weight: (n,) or (n, k) node weights for a METIS or `.npz` file, which `load` returns.

    Raises:
        InputError: the format cannot store the data. An existing file is left unchanged.
    """
    check_format(format)
    suffix = get_format_suffix(path)
    if isinstance(g, MinCostProblem):
        is_min_file = (
            suffix in (".min", ".dimacs", ".dmx") if format is None else format == "dimacs"
        )
        with prefix_errors_with_path(path), open_atomic(path) as stream:
            if not is_min_file or node_weight is not None:
                raise InputError("only a .min file stores a MinCostProblem, without node_weight")
            dimacs_min_cost.write_problem(g, stream)
        return
    content = g if isinstance(g, FlowProblem) else as_graph(g)
    if node_weight is not None:
        graph = content.graph if isinstance(content, FlowProblem) else content
        node_weight = check_node_weight(node_weight, graph.num_nodes)
    format = format or SUFFIXES.get(suffix)
    with prefix_errors_with_path(path), open_atomic(path) as stream:
        if format == "npz":
            npz.write_graph(content, stream, node_weight)
        elif node_weight is not None and format != "metis":
            raise InputError("only METIS and .npz files store node weights; write .graph or .npz")
        elif suffix in (".min", ".asn"):
            raise InputError(f"a {suffix} file needs costs; pass a MinCostProblem, or write .npz")
        elif isinstance(content, FlowProblem):
            if format != "dimacs":
                raise InputError("only .max and .npz store a flow problem; or else write its graph")
            dimacs.write_problem(content, stream)
        elif suffix == ".max":
            raise InputError("a .max file needs terminals; pass a FlowProblem, or write .npz")
        elif format == "edgelist":
            edgelist.write_graph(content, stream, {".csv": ",", ".tsv": "\t"}.get(suffix, " "))
        elif format == "metis":
            metis.write_graph(content, stream, node_weight)
        elif format in _WRITERS:
            _WRITERS[format](content, stream)
        else:
            suffixes = ".npz, .csv, .tsv, .txt, .mtx, .graph, .gr or .gset"
            raise InputError(f"the suffix names no writable format; use {suffixes}, or format=")

"""Reading a graph or a flow problem from a file."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.graph import FlowProblem, Graph
from torchflow.graph.arcs import ArcToEdgeMap, AsymmetricInputError, Symmetrize, merge_opposite_arcs
from torchflow.graph.edge_list import EdgeList
from torchflow.graph.matrices import split_laplacian
from torchflow.graph.min_cost_problem import MinCostProblem
from torchflow.graph.tensors import Device, find_first_row
from torchflow.io import dimacs, edgelist, gset, matrixmarket, metis, npz, tntp
from torchflow.io.files import PathLike, get_format_suffix, prefix_errors_with_path, read_bytes
from torchflow.io.format_detection import detect_format
from torchflow.io.label_index import LabelIndex
from torchflow.io.limits import check_counts
from torchflow.io.lines import Lines
from torchflow.io.options import ReadOptions
from torchflow.io.parsed_graph import ParsedGraph, Weights

_READERS = {
    "metis": metis.parse_graph,
    "matrixmarket": matrixmarket.parse_graph,
    "dimacs": dimacs.parse_graph,
    "gset": gset.parse_graph,
    "tntp": tntp.parse_graph,
}


@dataclass(frozen=True, eq=False)
class GraphFile:
    """The result of `load`.

    Attributes:
        format: the name of the file's format.
        graph: the undirected graph.
        shift: the (n,) row sums of a Laplacian matrix, or None.
        directed: for directed capacities, the graph of forward capacities and the (m,) reverse
            capacities. Otherwise None.
        terminals: the sets of source indices and sink indices, or None.
        node_weight: the (n, k) node weights, or None.
        num_zones: the number of nodes below TNTP's `<FIRST THRU NODE>`. They may be terminals, but
            no flow passes through them.
        min_cost_problem: the content of a DIMACS `min` or `asn` file, or None.
    """

    format: str
    graph: Graph
    shift: Tensor | None = None
    directed: tuple[Graph, Tensor] | None = None
    terminals: tuple[set[int], set[int]] | None = None
    node_weight: Tensor | None = None
    num_zones: int = 0
    min_cost_problem: MinCostProblem | None = None
    _directed_arcs: EdgeList | None = field(default=None, repr=False)  # that `graph` merges

    def is_undirected(self) -> bool:
        """Return whether `graph` alone has the capacities that `read_flow_problem` would read."""
        try:
            if self._directed_arcs is not None:
                merge_opposite_arcs(self._directed_arcs, None)
        except AsymmetricInputError:
            return False
        return self.directed is None

    def flow_problem(self) -> FlowProblem:
        """Return the problem between `terminals`. The edges at other zones get capacity 0."""
        if self.terminals is None or not all(self.terminals):
            hint = ", or use read_min_cost_problem" * (self.min_cost_problem is not None)
            raise InputError(f"the file lacks a source or a sink; pass source= and sink={hint}")
        source, sink = (min(nodes) if len(nodes) == 1 else nodes for nodes in self.terminals)
        graph, reverse = self.directed or (self.graph, None)
        if self.num_zones:
            is_excluded = torch.arange(graph.num_nodes, device=graph.device) < self.num_zones
            is_excluded[sorted(set.union(*self.terminals))] = False
            is_blocked = is_excluded[graph.edges].any(0)
            graph = graph.with_weight(graph.weight.masked_fill(is_blocked, 0))
            reverse = None if reverse is None else reverse.masked_fill(is_blocked, 0)
        return FlowProblem(graph, source, sink, reverse)

    def get_min_cost_problem(self) -> MinCostProblem:
        """Return `min_cost_problem`, or raise `InputError` if the file has none."""
        if self.min_cost_problem is None:
            raise InputError(
                "the file has no supplies and costs; a minimum-cost problem needs a DIMACS file "
                "with the header 'p min nodes arcs'"
            )
        return self.min_cost_problem


def read(
    path: PathLike,
    *,
    format: str | None = None,
    weights: Weights | None = None,
    symmetrize: Symmetrize | None = None,
    weight_column: str | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    comments: bool | None = None,
    device: Device = None,
) -> Graph:
    """Read the graph in a plain or compressed file.

    Args:
        path: the file. The suffix `.gz`, `.bz2` or `.xz` selects decompression.
        format: "edgelist", "metis", "matrixmarket", "dimacs", "gset", "tntp" or "npz". By default
            it is detected from the content and the name.
        weights: "conductance" (or capacity), "resistance" or "ignore". The default is
            "resistance" for DIMACS `sp` files and a column of that name, otherwise "conductance".
        symmetrize: how to combine opposite arcs: "sum", "mean" or "max". By default they must
            agree, except that directed capacities are summed.
        weight_column: the name or 1-based number of an edge list's column. Inferred by default.
        header: whether a line of an edge list names its columns. Inferred by default.
        delimiter: of an edge list: "space", "tab", "comma", "semicolon", "bar", or that character.
            Inferred by default.
        comments: whether the lines of an edge list that begin with # or % are comments. By default
            they are, unless they have the form of its rows.
        device: of the result. The default is the CPU.

    Returns:
        A `Graph` with the file's node ids in `labels`.

    Raises:
        InputError: the file is malformed or ambiguous. The message names the line and the cause.
    """
    table_options = weight_column, header, delimiter, comments
    return _load_file(path, ReadOptions(format, weights, symmetrize, *table_options), device).graph


def read_flow_problem(
    path: PathLike,
    *,
    source: Hashable | set[Hashable] = None,
    sink: Hashable | set[Hashable] = None,
    directed: bool | None = None,
    **options: Any,
) -> FlowProblem:
    """Read a problem for `max_flow`.

    Args:
        path: the file.
        source, sink: an id in the file, or a set of ids. The default is the file's terminals.
        directed: whether arcs carry flow in one direction only. By default they do in DIMACS
            `max` and `sp`, TNTP, `general` matrices and KONECT `asym` files.
        options: those of `read`. `symmetrize` makes the problem undirected.

    Returns:
        The `FlowProblem` (`graph`, `source`, `sink`, `reverse_capacity`). A terminal is a node
        index, or a set of several.
    """
    file = load(path, as_network=True, directed=directed, **options)
    with prefix_errors_with_path(path):
        index, terminals = LabelIndex.from_graph(file.graph), list(file.terminals or (set(), set()))
        for role, ids in enumerate((source, sink)):
            if ids is not None:
                labels = ids if isinstance(ids, set | frozenset | list) else [ids]
                terminals[role] = {index.get_index(str(label)) for label in labels}
        return replace(file, terminals=(terminals[0], terminals[1])).flow_problem()


def read_min_cost_problem(path: PathLike, *, device: Device = None) -> MinCostProblem:
    """Read a problem for `solve_min_cost_flow` from a DIMACS `min` or `asn` file.

    Args:
        path, device: as in `read`.

    Returns:
        The `MinCostProblem`, with one arc for each of the file's, in the same order.
    """
    file = load(path, device=device)
    with prefix_errors_with_path(path):
        return file.get_min_cost_problem()


def load(path: PathLike, *, device: Device = None, **options: Any) -> GraphFile:
    """Read a graph together with the file's other data: a shift, node weights or terminals.

    Args:
        path, device: as in `read`.
        options: those of `read`, `directed` as in `read_flow_problem`, and `as_network`.
            `as_network=True`, which `directed` implies, reads a flow network: a capacity column
            takes precedence over a weight column, and `GraphFile.directed` has the arcs.
            `keep_arcs=True` does only the latter.
    """
    return _load_file(path, ReadOptions(**options), device)


def _load_file(path: PathLike, options: ReadOptions, device: Device) -> GraphFile:
    directed = False if options.symmetrize else options.directed
    with prefix_errors_with_path(path):
        format, parsed = _parse_file(path, options)
        check_counts(parsed.arcs.num_nodes, parsed.arcs.num_edges)
        is_directed = _is_directed(parsed, directed)
        parsed = replace(parsed, directed=options.keep_arcs and is_directed)
        try:
            file = _create_graph_file(format, parsed, options, device)
        except AsymmetricInputError as error:
            if parsed.line_numbers is None:
                raise
            may_be_directed = options.keep_arcs and directed is None and parsed.kind == "arcs"
            hint = ", or pass directed=True for one-way capacities" * may_be_directed
            raise InputError(f"line {parsed.line_numbers[error.arc]}: {error}{hint}") from None
    if options.keep_arcs and directed is False:
        return replace(file, directed=None)
    return replace(file, _directed_arcs=parsed.arcs) if is_directed else file


def _parse_file(path: PathLike, options: ReadOptions) -> tuple[str, ParsedGraph]:
    data, suffix = read_bytes(path), get_format_suffix(path)
    is_archive = suffix == ".npz" or data[:4] == npz.MAGIC
    if options.format == "npz" or (is_archive and not options.format):
        return "npz", npz.parse_graph(bytes(data))
    if parsed := edgelist.parse_regular_graph(data, suffix, options):
        return "edgelist", parsed
    lines = Lines.from_bytes(bytes(data))
    format = options.explicit_format or detect_format(lines, suffix)
    if format == "edgelist":
        return format, edgelist.parse_graph(lines, options)
    try:
        return format, _READERS[format](lines)
    except InputError as error:
        if options.format or format not in ("metis", "gset"):
            raise
        raise InputError(f"{error} (read as {format}; for another, pass format=)") from None


def _is_directed(parsed: ParsedGraph, directed: bool | None) -> bool:
    """Return whether a flow follows the arcs, which never depends on their values."""
    if directed and parsed.kind == "edges" and parsed.reverse is None:
        raise InputError("this archive contains an undirected graph; remove directed=True")
    if parsed.kind not in ("arcs", "matrix"):  # the other kinds have a fixed meaning
        return False
    return (parsed.directed or parsed.kind == "matrix") if directed is None else directed


def _create_graph_file(
    format: str, parsed: ParsedGraph, options: ReadOptions, device: Device
) -> GraphFile:
    arcs, kind = parsed.arcs, parsed.kind
    weights, symmetrize = options.weights or parsed.weights, options.symmetrize
    is_matrix = kind in ("matrix", "triangle")
    if is_matrix and _is_laplacian(arcs):
        if weights == "resistance":
            raise InputError("the entries of a Laplacian matrix are conductances; remove weights=")
        if parsed.directed:
            arcs = split_laplacian(arcs)[0]
        else:
            entries = merge_opposite_arcs(arcs, symmetrize, allow_unpaired=kind == "triangle")
            edges, shift = split_laplacian(entries)
            graph = Graph.from_edge_list(_convert_weights(edges, weights, is_matrix), device)
            return GraphFile(format, graph, None if weights == "ignore" else shift.to(graph.device))

    arcs, reverse = _convert_weights(arcs, weights, is_matrix), parsed.reverse
    if kind == "capacities" or parsed.directed:
        arc_map = ArcToEdgeMap.from_arcs(arcs)
        arc_map.check_overflow(arcs.weight, both_directions=False)
        forward_weight, reverse = arc_map.sum_by_direction(arcs.weight)
        forward = arc_map.to_edge_list(forward_weight)
        edges = merge_opposite_arcs(arcs, symmetrize) if symmetrize else _sum_arcs(forward, reverse)
    elif reverse is not None:
        if weights != "conductance" or symmetrize:
            raise InputError("the file has directed capacities; remove weights= and symmetrize=")
        forward, edges = arcs, _sum_arcs(arcs, reverse)
    elif kind == "edges":
        edges = arcs
    else:
        edges = merge_opposite_arcs(arcs, symmetrize, allow_unpaired=kind != "mirrored")
        has_default_direction = options.as_network and options.directed is None and not symmetrize
        if has_default_direction and kind == "arcs" and edges.num_edges < arcs.num_edges:
            _check_opposite_capacities(arcs)
    graph = Graph.from_edge_list(edges, device)
    file = GraphFile(format, graph, terminals=parsed.terminals, num_zones=parsed.num_zones)
    if reverse is not None:
        directed = Graph.from_edge_list(forward, device), reverse.to(graph.device)
        file = replace(file, directed=directed)
    if parsed.min_cost_problem is not None:
        file = replace(file, min_cost_problem=parsed.min_cost_problem.to(graph.device))
    if parsed.node_weight is not None:
        file = replace(file, node_weight=torch.tensor(parsed.node_weight, device=graph.device))
    return file


def _check_opposite_capacities(arcs: EdgeList) -> None:
    """Raise unless opposite capacities are equal, since their mean would exceed one of them."""
    arc_map = ArcToEdgeMap.from_arcs(arcs)
    forward, backward = arc_map.sum_by_direction(arcs.weight)
    differs = (arc_map.count[1] > 0) & (forward != backward)
    if forward.is_floating_point():  # duplicates may be summed in another order
        differs &= ~torch.isclose(forward, backward, rtol=1e-12, atol=0)
    if differs.any():
        edge = find_first_row(differs)
        u, v = (arcs.labels[node] for node in arc_map.edges[:, edge].tolist())
        error = AsymmetricInputError(
            f"opposite capacities differ: {u} -> {v} has {forward[edge].item()}, "
            f'{v} -> {u} {backward[edge].item()}; pass symmetrize="mean" for one undirected edge'
        )
        error.arc = find_first_row(arc_map.slot == edge)
        raise error


def _is_laplacian(entries: EdgeList) -> bool:
    loops = (entries.edges[0] == entries.edges[1]).numpy()
    return entries.weighted and matrixmarket.is_laplacian(loops, entries.weight.numpy())


def _sum_arcs(forward: EdgeList, reverse: Tensor) -> EdgeList:
    """Sum opposite capacities, in float64 if the integers would overflow."""
    total = forward.weight + reverse
    if ((total < 0) & (reverse > 0) & (forward.weight > 0)).any():
        total = forward.weight.double() + reverse.double()
    return forward.with_weight(total)


def _convert_weights(arcs: EdgeList, weights: Weights, is_matrix: bool) -> EdgeList:
    if weights == "ignore":
        ones = torch.ones_like(arcs.weight, dtype=torch.float64)
        return replace(arcs, weight=ones, weighted=False)
    if weights == "conductance" or not arcs.weighted:
        return arcs
    # Resistance 0 is infinite conductance, except on a loop or as an absent matrix entry.
    is_absent = (arcs.weight == 0) & ((arcs.edges[0] == arcs.edges[1]) | is_matrix)
    return arcs.with_weight((1 / arcs.weight.double()).masked_fill(is_absent, 0))

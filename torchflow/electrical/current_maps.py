"""The current through each node, for given demands or accumulated over many pairs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchflow.electrical.flows import compute_currents
from torchflow.electrical.laplacian_operator import LaplacianOperator, as_block, check_rtol
from torchflow.electrical.resistance import resolve_pairs
from torchflow.electrical.units import cast_result, normalize_weights
from torchflow.entry_point import entry_point
from torchflow.errors import InputError
from torchflow.graph import GraphInput
from torchflow.graph.arguments import check_node_data, check_node_indices
from torchflow.kernels import Segments
from torchflow.progress import Callback, Progress
from torchflow.validation import check_choice

Reduction = Literal["sum", "max"]

BLOCK_WIDTH = 16  # columns in one solve, unless they have fewer elements than:
MIN_BLOCK_ELEMENTS = 2**18
MAX_STORED_ELEMENTS = 2**23  # of the focal nodes' flows, unless one block has more


@entry_point
def current_map(
    g: Any,
    demand: Any = None,
    *,
    pairs: Any = None,
    focal_nodes: Any = None,
    reduce: Reduction | None = None,
    weight: Any = None,
    rtol: float = 1e-8,
    callback: Callback | None = None,
) -> Tensor:
    """Return the current through each node in `electrical_flow`, including its demand.

    Give one of `demand`, `pairs` and `focal_nodes`. A pair in different components, or of equal
    nodes, carries no current. Unless gradients are recorded, the memory of a reduced map does not
    grow with the number of pairs or demands.

    Args:
        g: a `Graph`, or any input that converts to one.
        demand: the current that enters at each node, or leaves if negative: (n,) or (n, k).
        pairs: a (2, p) tensor or array, or a list of p pairs of nodes, each with a unit current.
        focal_nodes: (f,) nodes, for a unit current between every two entries.
        reduce: "sum" or "max", to combine the maps of the pairs or of the columns. By default pairs
            are summed, and columns are not combined.
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        rtol: the relative tolerance of each flow, as in `solve`. Default 1e-8.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        (n,) currents, or (n, k) for k columns that are not combined, which include those of
            `weight` with pairs. `Graph.to_grid` converts them to an image.

    Raises:
        InputError: if `demand` does not sum to 0 on each component.

    >>> g = Graph.from_edges([0, 0, 1], [2, 1, 2], [1.0, 2.0, 2.0])
    >>> current_map(g, [1, 0, -1])
    tensor([1.0000, 0.5000, 1.0000], dtype=torch.float64)
    >>> current_map(g, focal_nodes=[0, 1, 2], reduce="sum")
    tensor([2.2500, 2.5000, 2.2500], dtype=torch.float64)
    """
    check_choice(reduce, "reduce", Reduction, optional=True)
    if sum(each is not None for each in (demand, pairs, focal_nodes)) != 1:
        raise InputError("pass exactly one of demand, pairs and focal_nodes")
    graph_input, rtol = GraphInput.from_input(g, weight), check_rtol(rtol)
    if demand is not None and (reduce is None or graph_input.weight.ndim == 2):
        flow = compute_currents(graph_input, demand, rtol, callback).flow
        external = check_node_data(graph_input, demand, "demand").double()
        external = (as_block(external) if flow.ndim == 2 else external).expand(-1, *flow.shape[1:])
        current = _compute_throughput(graph_input.graph.edges, flow, external)
        current = current if reduce is None else _reduce_columns(current, reduce)
        return cast_result(current, graph_input.get_result_dtype(demand), "the current")
    network = _Network(graph_input, rtol, callback)
    if demand is not None:
        maps = network.iterate_demand_maps(demand)
    elif pairs is not None:
        maps = network.iterate_pair_maps(resolve_pairs(graph_input, pairs))
    else:
        nodes = check_node_indices(graph_input, focal_nodes, "focal_nodes")
        if nodes.ndim != 1:
            raise InputError(f"focal_nodes must have shape (f,), got {tuple(nodes.shape)}")
        maps = network.iterate_focal_maps(nodes, reduce or "sum")
    combine: Callable[..., Tensor] = torch.maximum if reduce == "max" else torch.add
    reduced_maps = (_reduce_columns(each, reduce or "sum") for each in maps)
    zeros = network.operator.create_zeros(network.operator.num_nodes).clone()
    current = network.batch.unstack(functools.reduce(combine, reduced_maps, zeros))
    return cast_result(current, graph_input.get_result_dtype(demand), "the current")


class _Columns(NamedTuple):
    """The flows from some focal nodes to the sinks of their components."""

    flow: Tensor  # (m, k)
    demand: Tensor  # (n, k)
    is_present: Tensor  # (n, k) whether the node's component has a focal node in the column


class _Network:
    """Yields the maps of many demands in blocks. Columns of weights are copies of the graph."""

    def __init__(self, graph_input: GraphInput, rtol: float, callback: Callback | None) -> None:
        self._input, self._rtol, self._callback = graph_input, rtol, callback
        copies = LaplacianOperator(graph_input.graph, normalize_weights(graph_input)[0].weight)
        self.batch, self.operator = copies.batch, copies.with_values(copies.weight, copies.shift)
        self._size = max(1, copies.num_nodes, len(copies.weight))
        self._width = max(BLOCK_WIDTH, MIN_BLOCK_ELEMENTS // self._size)

    def iterate_demand_maps(self, demand: Any) -> Iterator[Tensor]:
        is_sparse = isinstance(demand, Tensor) and demand.layout != torch.strided
        if is_sparse and demand.ndim == 2:
            demand = demand.to_sparse_coo()
        else:
            demand = as_block(check_node_data(self._input, demand, "demand"))
        for columns in self._split_columns(demand.shape[1]):
            block = check_node_data(self._input, demand.index_select(1, columns), "demand")
            yield _compute_throughput(
                self.operator.edges, self._compute_flow(block), block.double()
            )

    def iterate_pair_maps(self, pairs: Tensor) -> Iterator[Tensor]:
        for columns in self._split_columns(pairs.shape[1]):
            sources, sinks = self.batch.repeat_nodes(pairs[:, columns])
            column = (columns - columns[0]).repeat(self.batch.num_copies)
            demand = self._create_demand(sources, sinks, column, len(columns))
            yield _compute_throughput(self.operator.edges, self._compute_flow(demand), demand)

    def iterate_focal_maps(self, focal_nodes: Tensor, reduce: Reduction) -> Iterator[Tensor]:
        """Take each pair's flow as the difference of its nodes' flows to a common sink.

        Column j holds the j-th focal node of every component, and the first one is the sink. A tile
        of columns is stored, and is paired with itself and with each later block.
        """
        nodes, (component, size) = self.batch.repeat_nodes(focal_nodes), self.operator.components
        groups = Segments(component[nodes].long(), size)
        rank = groups.rank_items()
        sinks = groups.broadcast(groups.max(nodes * (rank == 0)))
        focal_count = groups.count_items()[component][:, None]  # in each node's component
        column_count = int(rank.max()) + 1 if len(rank) else 0

        def solve_block(start: int) -> _Columns:
            columns = torch.arange(
                start, min(start + BLOCK_WIDTH, column_count), device=rank.device
            )
            index = ((rank >= start) & (rank < start + BLOCK_WIDTH)).nonzero()[:, 0]
            ends = nodes[index], sinks[index]
            demand = self._create_demand(*ends, rank[index] - start, len(columns))
            return _Columns(
                self._compute_flow(demand, self._rtol / 2), demand, columns < focal_count
            )

        starts = range(0, column_count, BLOCK_WIDTH)
        tile_size = max(1, MAX_STORED_ELEMENTS // (BLOCK_WIDTH * self._size))
        tile_indices = range(0, len(starts), tile_size)
        done_count, total_count = 0, sum(len(starts) - index for index in tile_indices)

        def iterate_blocks(block_starts: range) -> Iterator[_Columns]:
            nonlocal done_count
            for start in block_starts:
                yield solve_block(start)
                self._report_progress(done_count := done_count + 1, total_count)

        pair_columns = _sum_pair_maps if reduce == "sum" else _iterate_pair_maps
        for index in tile_indices:
            tile = _join_columns(*iterate_blocks(starts[index : index + tile_size]))
            later_blocks = iterate_blocks(starts[index + tile_size :])
            yield from pair_columns(self.operator.edges, tile, later_blocks)

    def _split_columns(self, column_count: int) -> Iterator[Tensor]:
        """Yield the indices of each block, and report the progress after it."""
        for start in range(0, column_count, self._width):
            stop = min(start + self._width, column_count)
            yield torch.arange(start, stop, device=self.operator.edges.device)
            self._report_progress(stop, column_count)

    def _create_demand(self, sources: Tensor, sinks: Tensor, column: Tensor, width: int) -> Tensor:
        """Return a block with a unit from each source to its sink, if they are connected."""
        component = self.operator.components.label
        amount = (component[sources] == component[sinks]).double()
        demand = amount.new_zeros(self.operator.num_nodes, width)
        demand.index_put_((sources, column), amount, accumulate=True)
        return demand.index_put_((sinks, column), -amount, accumulate=True)

    def _compute_flow(self, demand: Tensor, rtol: float | None = None) -> Tensor:
        copies = GraphInput(self.operator.graph, self.operator.weight)
        return compute_currents(copies, demand, rtol or self._rtol, None, self.operator).flow

    def _report_progress(self, done_count: int, total_count: int) -> None:
        if self._callback:
            self._callback(Progress(done_count, done_count / total_count))


def _join_columns(*blocks: _Columns) -> _Columns:
    return _Columns(*(torch.cat(fields, 1) for fields in zip(*blocks, strict=True)))


def _iterate_pair_maps(
    edges: Tensor, tile: _Columns, blocks: Iterator[_Columns]
) -> Iterator[Tensor]:
    """Yield the maps of all pairs of a column of `tile` and a later one of it or of `blocks`."""

    def compute_maps(column: int, block: _Columns, span: slice) -> Tensor:
        flow = block.flow[:, span] - tile.flow[:, column, None]
        demand = block.demand[:, span] - tile.demand[:, column, None]
        return _compute_throughput(edges, flow, demand) * block.is_present[:, span]

    columns = range(tile.flow.shape[1])
    for column in columns:
        for start in columns[column + 1 :: BLOCK_WIDTH]:
            yield compute_maps(column, tile, slice(start, start + BLOCK_WIDTH))
    for block in blocks:
        yield from (compute_maps(column, block, slice(None)) for column in columns)


def _sum_pair_maps(edges: Tensor, tile: _Columns, blocks: Iterator[_Columns]) -> Iterator[Tensor]:
    """Yield maps with the same sum as those of `_iterate_pair_maps`, by sorting."""

    def sum_within(block: _Columns) -> Tensor:
        absent_count = (~block.is_present).sum(1)
        flow = _sum_differences(block.flow, absent_count[edges[0]])
        return _compute_throughput(edges, flow, _sum_differences(block.demand, absent_count))

    yield (within_tile := sum_within(tile))[:, None]
    for block in blocks:
        between = sum_within(_join_columns(tile, block)) - within_tile - sum_within(block)
        yield between.clamp(min=0)[:, None]


def _sum_differences(values: Tensor, absent_count: Tensor) -> Tensor:
    """Return Σ |a - b| over the pairs of entries in each row, without `absent_count` zeros."""
    width = values.shape[1]
    signs = torch.arange(1 - width, width, 2, dtype=values.dtype, device=values.device)
    return values.sort(1).values @ signs - absent_count * values.abs().sum(1)


def _compute_throughput(edges: Tensor, flow: Tensor, demand: Tensor) -> Tensor:
    """Return half the sum of all the currents at each node. Halving first avoids an overflow."""
    half = flow.abs() / 2
    return (demand.abs() / 2).index_add(0, edges[0], half).index_add_(0, edges[1], half)


def _reduce_columns(current: Tensor, reduce: Reduction) -> Tensor:
    return current.amax(1) if reduce == "max" and current.shape[1] else current.sum(1)

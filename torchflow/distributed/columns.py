"""The library's batched functions, with their columns sharded across the ranks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

from torch import Tensor

from torchflow import electrical, flow
from torchflow.distributed.ranks import (
    all_gather,
    all_gather_objects,
    concatenate_shards,
    get_rank_and_world_size,
    propagate_errors,
    replicate,
)
from torchflow.electrical.laplacian_operator import get_column_count
from torchflow.electrical.resistance import resolve_pairs
from torchflow.electrical.sketch import override_block_mapping
from torchflow.entry_point import entry_point
from torchflow.errors import InputError
from torchflow.flow.problem import MaxFlowProblem
from torchflow.graph import GraphInput
from torchflow.graph.arguments import check_node_data


@entry_point
def solve(
    g: Any, b: Any, *, weight: Any = None, shift: Any = None, x0: Any = None, **options: Any
) -> Tensor:
    """Run `torchflow.solve` with the k columns sharded across the ranks.

    Each rank does its own setup. The result is differentiable once, if every rank takes the
    gradient of the same loss.

    Args:
        g, b, weight, shift, x0: as in `torchflow.solve`, and equal on all ranks.
        options: its other keyword arguments.

    Returns:
        The full (n,) or (n, k) solution, on every rank.
    """
    graph_input = GraphInput.from_input(g, weight)
    dtype = graph_input.get_result_dtype(b, shift)
    shift = None if shift is None else graph_input.convert_argument(shift, "shift")
    b = check_node_data(graph_input, b, "b")
    arguments = {"b": b, "weight": graph_input.weight, "shift": shift}
    k = get_column_count(**{name: value for name, value in arguments.items() if value is not None})
    if not _is_sharded(k):
        return electrical.solve(graph_input.graph, **arguments, x0=x0, **options).to(dtype)
    if x0 is not None:
        x0, shape = check_node_data(graph_input, x0, "x0"), (graph_input.graph.num_nodes, k)
        if x0.shape != shape:
            raise InputError(
                f"x0 must have the shape of the solution, {shape}, got {tuple(x0.shape)}"
            )
        options["x0"] = _select_columns(x0, k)
    b, weight, shift = (_select_columns(each, k) for each in replicate(*arguments.values()))
    call = partial(electrical.solve, graph_input.graph, b, weight=weight, shift=shift, **options)
    return concatenate_shards(propagate_errors(call).to(dtype), k)


@entry_point
def effective_resistance(
    g: Any, pairs: Any = None, *, weight: Any = None, **options: Any
) -> Tensor:
    """Run `torchflow.effective_resistance` with its projections, or else its pairs, sharded.

    The random projections do not depend on the number of ranks.

    Args:
        g, pairs, weight: as in `torchflow.effective_resistance`, and equal on all ranks.
        options: its other keyword arguments.

    Returns:
        The resistances of all pairs, on every rank.
    """
    if get_rank_and_world_size()[1] == 1:
        return electrical.effective_resistance(g, pairs, weight=weight, **options)
    graph_input = GraphInput.from_input(g, weight)
    endpoints = None if pairs is None else resolve_pairs(graph_input, pairs)
    (weight,) = replicate(graph_input.weight.double())
    call = partial(electrical.effective_resistance, graph_input.graph, weight=weight, **options)
    num_pairs = graph_input.graph.num_edges if endpoints is None else endpoints.shape[1]
    if not num_pairs or any(options.get(name) is not None for name in ("eps", "projections")):
        with override_block_mapping(_map_across_ranks):
            values = call(pairs=endpoints)
    else:
        endpoints = graph_input.graph.edges if endpoints is None else endpoints
        shard = propagate_errors(partial(call, pairs=endpoints[:, _get_shard_slice(num_pairs)]))
        values = concatenate_shards(shard, num_pairs, dim=0)
    values = graph_input.restore_edge_values(values) if pairs is None else values
    return values.to(graph_input.get_result_dtype())


@entry_point
def resistance_embedding(g: Any, dim: int = 64, *, weight: Any = None, **options: Any) -> Tensor:
    """Run `torchflow.resistance_embedding` with its coordinates sharded in blocks of 32.

    Args:
        g, dim, weight: as in `torchflow.resistance_embedding`, and equal on all ranks.
        options: its other keyword arguments.

    Returns:
        The full embedding, on every rank.
    """
    if get_rank_and_world_size()[1] == 1:
        return electrical.resistance_embedding(g, dim, weight=weight, **options)
    graph_input = GraphInput.from_input(g, weight)
    (weight,) = replicate(graph_input.weight.double())
    with override_block_mapping(_map_across_ranks):
        result = electrical.resistance_embedding(graph_input.graph, dim, weight=weight, **options)
    return result.to(graph_input.get_result_dtype())


@entry_point
def max_flow(
    g: Any,
    source: Any = None,
    sink: Any = None,
    *,
    weight: Any = None,
    reverse_capacity: Any = None,
    **options: Any,
) -> flow.MaxFlow:
    """Run `torchflow.max_flow` with its k problems sharded across the ranks.

    Args:
        g, source, sink, weight, reverse_capacity: as in `torchflow.max_flow`, and equal on all
            ranks. `g` may be a `FlowProblem`.
        options: its other keyword arguments. `callback` gets only this rank's problems.

    Returns:
        The `MaxFlow` of all problems, on every rank. `rounds` is the maximum over the ranks.
    """
    problem = MaxFlowProblem.from_input(g, source, sink, weight, reverse_capacity)
    graph_input, k = problem.graph_input, problem.source.shape[1]
    if not _is_sharded(k):
        return flow.max_flow(
            g, source, sink, weight=weight, reverse_capacity=reverse_capacity, **options
        )
    arguments = problem.source, problem.sink, graph_input.weight, graph_input.reverse
    source, sink, weight, reverse = (_select_columns(each, k) for each in replicate(*arguments))
    if weight.is_floating_point() and not graph_input.floating:  # unit weights have no dtype
        weight, reverse = weight.double(), None if reverse is None else reverse.double()
    options |= {"weight": weight, "reverse_capacity": reverse}
    shard = propagate_errors(partial(flow.max_flow, graph_input.graph, source, sink, **options))

    names = "value", "bound", "gap", "flow", "source_side"
    fields: dict[str, Any] = {name: concatenate_shards(getattr(shard, name), k) for name in names}
    fields["flow"] = graph_input.restore_edge_flows(fields["flow"])
    is_batch = graph_input.graph.batch is not None
    gathered = all_gather_objects((shard.rounds, shard.exact if is_batch else [shard.exact]))
    rounds, exact_values = zip(*gathered, strict=True)
    exact = [[each for row in rows for each in row][:k] for rows in zip(*exact_values, strict=True)]
    return replace(shard, **fields, rounds=max(rounds), exact=exact if is_batch else exact[0])


def _is_sharded(k: int | None) -> bool:
    return min(k or 1, get_rank_and_world_size()[1]) > 1


def _get_shard_slice(k: int) -> slice:
    """Return this rank's slice of k items. Ranks >= k repeat the last, to join the collectives."""
    rank, world_size = get_rank_and_world_size()
    size, remainder = divmod(k, world_size)
    start = min(rank * size + min(rank, remainder), k - 1)
    return slice(start, start + max(size + (rank < remainder), 1))


def _select_columns(value: Tensor | None, k: Any) -> Any:
    """Return this rank's columns, or all of `value` if it does not have k columns."""
    return value[:, _get_shard_slice(k)] if value is not None and value.shape[1:] == (k,) else value


def _map_across_ranks(
    function: Callable[[range], Tensor], blocks: Iterable[range]
) -> Iterator[Tensor]:
    """Like `map`, in rounds in which each rank computes one of `blocks`."""
    for round_blocks in batched(blocks, get_rank_and_world_size()[1]):
        (block, *_) = round_blocks[_get_shard_slice(len(round_blocks))]
        shard = propagate_errors(partial(function, block))
        yield from all_gather(shard)[: len(round_blocks)]

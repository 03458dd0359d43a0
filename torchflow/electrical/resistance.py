"""Effective resistances, and the embedding whose squared distances they are."""

import math
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchflow.dispatch import Target, select_target
from torchflow.electrical.component_batches import (
    ComponentBatch,
    create_component_batches,
    scatter_results,
)
from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.electrical.sketch import (
    BLOCK_WIDTH,
    MAX_PROJECTIONS,
    Sketch,
    compute_projections,
    map_blocks,
)
from torchflow.electrical.small_resistances import (
    amortize_over_graphs,
    compute_small_edge_resistances,
    compute_small_matrices,
    convert_to_resistances,
    fill_padding,
)
from torchflow.electrical.units import cast_result, create_normalized_operator, is_finite
from torchflow.entry_point import entry_point
from torchflow.errors import InputError
from torchflow.graph import GraphInput
from torchflow.graph.arguments import check_node_indices
from torchflow.linalg.dense_batches import PaddedBatch, SizeBuckets
from torchflow.linalg.small_graphs import get_graph_tensors
from torchflow.progress import Callback, Progress
from torchflow.torch_compat import is_autograd_active
from torchflow.validation import check_count, check_seed

MAX_SINGLE_INVERSE_NODES = 200
MAX_MATRIX_ENTRIES = 2**30  # of the result of `compute_resistance_matrix`


@entry_point
def effective_resistance(
    g: Any,
    pairs: Any = None,
    *,
    weight: Any = None,
    eps: float | None = None,
    projections: int | None = None,
    seed: int = 0,
    callback: Callback | None = None,
) -> Tensor:
    """Return the voltage that drives a unit current between the nodes of each pair.

    Values are exact to about 1e-8 unless `eps` or `projections` is given, and even then wherever
    that is cheaper, as on small components.

    Args:
        g: a `Graph`, or any input that converts to one.
        pairs: a (2, p) tensor or array, or a list of p pairs of nodes. Default None: every edge.
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        eps: with probability 0.99, every value is within a factor 1 ± eps of the true one. That
            takes at most about 4 ln(400 p) / eps² random projections. Default None.
        projections: a number of projections, instead of `eps`. Each value is then unbiased, with a
            relative standard deviation of at most √(2 / projections). Default None.
        seed: the seed of the projections. Default 0.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        (p,) or (p, k) resistances, which are `inf` across components.

    >>> effective_resistance(Graph.from_edges([0, 1], [1, 2], [1.0, 4.0]), [(0, 2)])
    tensor([1.2500], dtype=torch.float64)
    """
    tensors = get_graph_tensors(g, weight) if pairs is None else None
    if tensors and (result := compute_small_edge_resistances(tensors)) is not None:
        Sketch.from_options(eps, projections, seed, len(result))  # which checks the options
        if callback:
            callback(Progress(len(result), 1.0))
        return result.to(tensors.dtype)
    with amortize_over_graphs(getattr(g, "num_graphs", 1)):
        graph_input, operator, unit = create_normalized_operator(g, weight)
        nodes = graph_input.graph.edges if pairs is None else resolve_pairs(graph_input, pairs)
        endpoints = operator.edges if pairs is None else operator.batch.repeat_nodes(nodes)
        sketch = Sketch.from_options(eps, projections, seed, endpoints.shape[1])
        resistance = _try_single_inverse(operator, endpoints)
        if resistance is None and pairs is None:
            resistance = _compute_edge_resistances(operator, sketch, callback)
        elif resistance is None:
            resistance = _compute_pair_resistances(operator, endpoints, sketch, callback)
    if callback:
        callback(Progress(endpoints.shape[1], 1.0))
    resistance = operator.batch.unstack(resistance) / unit.index_select(0, nodes[0])
    result = resistance.to(graph_input.get_result_dtype())
    if not is_finite(result):  # `inf` is correct only across components
        mask = operator.batch.unstack(_mask_disconnected_pairs(operator, endpoints)).isinf()
        cast_result(resistance.masked_fill(mask, 0), result.dtype, "a resistance")
    return graph_input.restore_edge_values(result) if pairs is None else result


@entry_point
def compute_resistance_matrix(g: Any, *, weight: Any = None, fill_value: float = 0.0) -> Tensor:
    """Return the resistances between all pairs of nodes of each graph, as padded dense matrices.

    Node i of a matrix is the i-th node of its graph, as in PyG's `to_dense_batch`.

    Args:
        g: a `Graph`, or any input that converts to one.
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        fill_value: the entries beyond a graph's nodes; any number, `inf` or NaN. Default 0.

    Returns:
        (graphs, N, N) or (graphs, N, N, k) resistances, where N is the largest node count. They
        are `inf` across the components of a graph.

    >>> compute_resistance_matrix(Graph.from_edges([0, 1], [1, 2], [1.0, 4.0]))[0, 0]
    tensor([0.0000, 1.0000, 1.2500], dtype=torch.float64)
    """
    if not isinstance(fill_value, Real):
        raise InputError(f"fill_value must be a number, got {fill_value!r}")
    tensors = get_graph_tensors(g, weight)
    if tensors and (result := compute_small_matrices(tensors, float(fill_value))) is not None:
        return result.to(tensors.dtype)

    graph_input, operator, unit = create_normalized_operator(g, weight)
    problems, dtype = operator.batch.node_problems, graph_input.get_result_dtype()
    rank, sizes, unit = problems.rank_items(), problems.count_items(), operator.batch.stack(unit)
    width = int(sizes.max()) if len(sizes) else 0
    if problems.size * width**2 > MAX_MATRIX_ENTRIES:
        raise InputError(
            f"the result would have {problems.size} matrices of {width} x {width} entries, and the "
            f"limit is {MAX_MATRIX_ENTRIES} entries; use effective_resistance for selected pairs"
        )
    row_start = (problems.label * width + rank) * width
    flat = rank.new_full((problems.size * width**2,), math.inf, dtype=dtype)
    entries = [(row_start + rank)[operator.get_component_sizes() == 1]]  # of isolated nodes
    values = [operator.create_zeros(len(entries[0])).to(dtype)]
    for batch in create_component_batches(operator, None):
        mask, nodes = batch.padded.node_mask, batch.padded.slot_nodes.view(batch.padded.count, -1)
        index = (mask[:, :, None] & mask[:, None]).flatten().nonzero()[:, 0]
        resistances = (_compute_all_resistances(batch) / unit[nodes[:, :1, None]]).flatten()
        entries.append((row_start[nodes][:, :, None] + rank[nodes][:, None]).flatten()[index])
        values.append(cast_result(resistances[index], dtype, "a resistance"))
    flat = flat.index_copy(0, torch.cat(entries), torch.cat(values))
    matrices = fill_padding(flat.view(problems.size, width, width), sizes, float(fill_value))
    return operator.batch.unstack(matrices)


def _compute_all_resistances(batch: ComponentBatch) -> Tensor:
    """Return the (count, width, width) resistances within the components of `batch`."""
    padded = batch.padded
    if (inverses := batch.compute_inverses(padded.width)) is not None:
        return convert_to_resistances(inverses)
    if (resistances := batch.compute_resistances()) is not None:
        return resistances
    is_pair = (padded.node_mask[:, :, None] & padded.node_mask[:, None]).triu(1)
    part, row, column = index = is_pair.nonzero().T
    resistance = _compute_slot_resistances(batch, part * padded.width + index[1:], None)
    upper = resistance.new_zeros(is_pair.shape).index_put((part, row, column), resistance)
    return upper + upper.mT


@entry_point
def resistance_embedding(
    g: Any, dim: int = 64, *, weight: Any = None, seed: int = 0, rtol: float = 1e-8
) -> Tensor:
    """Return random node coordinates z whose squared distances estimate the resistances.

    Within a component, |z_u - z_v|² has the mean R(u, v) and a relative standard deviation of at
    most √(2 / dim).

    Args:
        g: a `Graph`, or any input that converts to one.
        dim: the number of coordinates. Default 64.
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        seed: the seed of the projections. Default 0.
        rtol: the relative tolerance, as in `solve`. Default 1e-8.

    Returns:
        (n, dim) or (n, dim, k) coordinates, with mean 0 on each component.
    """
    columns, seed = range(check_count(dim, "dim", 1, MAX_PROJECTIONS)), check_seed(seed)
    graph_input, operator, unit = create_normalized_operator(g, weight)
    column_ranges = (columns[i : i + BLOCK_WIDTH] for i in columns[::BLOCK_WIDTH])
    project = partial(compute_projections, operator, seed=seed, rtol=rtol)
    blocks = list(map_blocks(project, column_ranges))
    embedding = operator.batch.unstack(torch.cat(blocks, 1) / math.sqrt(dim)) / unit.sqrt()[:, None]
    return cast_result(embedding, graph_input.get_result_dtype(), "the embedding")


def _try_single_inverse(operator: LaplacianOperator, endpoints: Tensor) -> Tensor | None:
    """Return the resistances of a tiny connected graph without labelling components, or None."""
    if not 1 < operator.num_nodes <= MAX_SINGLE_INVERSE_NODES:
        return None
    padded = PaddedBatch.from_size(operator.num_nodes, endpoints.device)
    inverse = padded.compute_grounded_inverses(operator.edges, operator.weight)
    return None if inverse is None else _gather_resistances(inverse, endpoints)


def _compute_edge_resistances(
    operator: LaplacianOperator, sketch: Sketch | None, callback: Callback | None
) -> Tensor:
    edges = operator.edges
    is_compiled = select_target(edges.device, edges.numel()) is Target.CPU_COMPILED
    if is_compiled and not is_autograd_active(operator.weight):
        resistance = torch.zeros_like(operator.weight)
        from torchflow.electrical._numba.resistances import compute_small_resistances

        remaining_nodes = compute_small_resistances(
            operator.adjacency, operator.pattern.edge, operator.components, resistance
        )
        if remaining_nodes is None:
            return resistance
    else:
        resistance, remaining_nodes = _mask_disconnected_pairs(operator, edges), None
    results = []
    buckets = SizeBuckets(operator.components, remaining_nodes)
    for batch in create_component_batches(operator, callback, buckets):
        results.append((batch.edge_ids, _compute_slot_resistances(batch, batch.edges, sketch)))
    return scatter_results(resistance, results)


def _compute_pair_resistances(
    operator: LaplacianOperator, endpoints: Tensor, sketch: Sketch | None, callback: Callback | None
) -> Tensor:
    buckets = SizeBuckets(operator.components, endpoints[0])
    batches = create_component_batches(operator, callback, buckets)
    results = []
    for batch, (ids, slots) in zip(batches, buckets.split(endpoints), strict=True):
        if len(ids):
            results.append((ids, _compute_slot_resistances(batch, slots, sketch)))
    return scatter_results(_mask_disconnected_pairs(operator, endpoints), results)


def _mask_disconnected_pairs(operator: LaplacianOperator, endpoints: Tensor) -> Tensor:
    """Return `inf` for the pairs in different components, and 0 for the others."""
    first, second = (operator.components.label.index_select(0, end) for end in endpoints)
    return operator.create_zeros(len(first)).masked_fill(first != second, math.inf)


def _gather_resistances(inverses: Tensor, endpoints: Tensor) -> Tensor:
    (u, v), width = endpoints, inverses.shape[1]
    diagonal = inverses.diagonal(0, 1, 2).flatten()
    return diagonal[u] + diagonal[v] - 2 * inverses.flatten()[u * width + v % width]


def _compute_slot_resistances(
    batch: ComponentBatch, endpoints: Tensor, sketch: Sketch | None
) -> Tensor:
    """Return the resistances between the (2, p) slots `endpoints`, by the cheapest method."""
    (u, v), width = endpoints, batch.padded.width
    num_pair_solves = batch.count_solves(u)
    num_solves = min(num_pair_solves, width, sketch.num_projections if sketch else width)
    inverses = batch.compute_inverses(num_solves)
    if inverses is not None:
        return _gather_resistances(inverses, endpoints)
    if (resistances := batch.compute_resistances()) is not None:
        return resistances.flatten()[u * width + v % width]
    if sketch and num_solves < min(num_pair_solves, width):
        return sketch.estimate_resistances(batch, endpoints)
    nodes, index = endpoints.unique(return_inverse=True)
    is_per_node = batch.count_solves(nodes) < num_pair_solves
    resistance = _solve_per_node(batch, nodes, index) if is_per_node else None
    if resistance is not None:
        return resistance
    blocks = batch.iterate_potentials(u, v)
    differences = [(block.items, block.gather(u) - block.gather(v)) for block in blocks]
    return scatter_results(batch.parent.create_zeros(len(u)), differences)


def _solve_per_node(batch: ComponentBatch, nodes: Tensor, index: Tensor) -> Tensor | None:
    """Return the resistances of the pairs `nodes[index]`, from one solve for each of `nodes`.

    The relative error is at most the sum of the residuals. Returns None if those exceed `RTOL`.
    """
    total = batch.parent.create_zeros(index.shape[1])
    for block in batch.iterate_potentials(nodes):
        if not block.is_accurate:
            return None
        column = torch.full_like(nodes, -1).index_copy(0, block.items, block.column)[index]
        side, pair = (column >= 0).nonzero().T
        u, v, column = nodes[index[side, pair]], nodes[index[1 - side, pair]], column[side, pair]
        total = total.index_add(0, pair, block.x[u, column] - block.x[v, column])
    return total


def resolve_pairs(graph_input: GraphInput, pairs: Any) -> Tensor:
    """Return the argument `pairs` as (2, p) node indices."""
    endpoints = check_node_indices(graph_input, pairs, "pairs")
    if not hasattr(pairs, "ndim"):  # a collection of (u, v) pairs
        endpoints = endpoints.reshape(0, 2) if endpoints.shape == (0,) else endpoints
        endpoints = endpoints.T if endpoints.ndim == 2 else endpoints
    if endpoints.ndim != 2 or len(endpoints) != 2:
        raise InputError("pairs must be a list of (u, v) pairs, or a tensor of shape (2, p)")
    return endpoints

"""Sums of the resistances and currents between all pairs of nodes."""

import math
from typing import Any

import torch
from torch import Tensor

from torchflow.electrical.component_batches import (
    ComponentBatch,
    create_component_batches,
    scatter_results,
)
from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.electrical.sketch import Sketch
from torchflow.electrical.units import cast_result, create_normalized_operator
from torchflow.entry_point import entry_point
from torchflow.progress import Callback


@entry_point
def total_resistance(
    g: Any,
    *,
    weight: Any = None,
    eps: float | None = None,
    projections: int | None = None,
    seed: int = 0,
    callback: Callback | None = None,
) -> Tensor:
    """Return the sum of the resistances of all pairs, n Tr L⁺ (the Kirchhoff index).

    Args:
        g: a `Graph`, or any input that converts to one.
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        eps: the relative error of an estimate, as in `effective_resistance`. Default None: exact.
        projections: a number of random projections, instead of `eps`. Default None.
        seed: the seed of the projections. Default 0.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        A scalar, which is `inf` for a disconnected graph. A batch of graphs adds an axis, and
        then k weight columns add one.
    """
    graph_input, operator, unit = create_normalized_operator(g, weight)
    batch, problems = operator.batch, operator.batch.node_problems
    sizes = operator.get_component_sizes()
    sketch = Sketch.from_options(eps, projections, seed, batch.num_problems)
    terms = sizes * _compute_diagonal(operator, sketch, callback) / batch.stack(unit)
    is_disconnected = sizes < problems.broadcast(problems.count_items())
    total = problems.sum(terms.masked_fill(is_disconnected, 0))
    total = cast_result(total, graph_input.get_result_dtype(), "the total resistance")
    total = total.masked_fill(problems.sum(is_disconnected.long()) > 0, math.inf)
    return batch.unstack_problems(total)


@entry_point
def current_flow_closeness(
    g: Any,
    *,
    weight: Any = None,
    eps: float | None = None,
    projections: int | None = None,
    seed: int = 0,
    callback: Callback | None = None,
) -> Tensor:
    """Return 1 / Σ R(u, v) for each node u, summed over the nodes v of its component.

    Args:
        g: a `Graph`, or any input that converts to one.
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        eps: the relative error of an estimate, as in `effective_resistance`. Default None: exact.
        projections: a number of random projections, instead of `eps`. Default None.
        seed: the seed of the projections. Default 0.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        (n,) or (n, k) values, which are 0 at isolated nodes.
    """
    graph_input, operator, unit = create_normalized_operator(g, weight)
    sketch = Sketch.from_options(eps, projections, seed, operator.num_nodes)
    diagonal = _compute_diagonal(operator, sketch, callback)
    sizes = operator.get_component_sizes()
    farness = sizes * diagonal + operator.sum_components(diagonal)
    closeness = operator.batch.unstack(1 / farness.masked_fill(sizes == 1, math.inf)) * unit
    return cast_result(closeness, graph_input.get_result_dtype(), "the closeness")


@entry_point
def current_flow_betweenness(
    g: Any, *, weight: Any = None, normalized: bool = True, callback: Callback | None = None
) -> Tensor:
    """Return the current through each node, summed over unit currents between all other pairs.

    The pairs are those of the node's component. Each edge costs a solve and a sort, which suits
    components of up to some ten thousand nodes.

    Args:
        g: a `Graph`, or any input that converts to one.
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        normalized: whether to divide by the number of pairs. Default True.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        (n,) or (n, k) values.
    """
    graph_input, operator, _ = create_normalized_operator(g, weight)
    currents = _sum_edge_currents(operator, callback).repeat(2)
    num_others = operator.get_component_sizes() - 1
    # A current that passes a node uses two of its edges, and one that ends there uses one.
    throughput = (-num_others).index_add(0, operator.edges.flatten(), currents).relu() / 2
    if normalized:
        throughput = throughput / (num_others * (num_others - 1) / 2).clamp(min=1)
    betweenness = operator.batch.unstack(throughput)
    return cast_result(betweenness, graph_input.get_result_dtype(), "the betweenness")


@entry_point
def edge_current_flow_betweenness(
    g: Any, *, weight: Any = None, normalized: bool = True, callback: Callback | None = None
) -> Tensor:
    """Return the absolute current on each edge, summed over unit currents between all pairs.

    The pairs are those of the edge's component. The cost is that of `current_flow_betweenness`.

    Args:
        g: a `Graph`, or any input that converts to one.
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        normalized: whether to divide by the number of pairs. Default True.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        (m,) or (m, k) values.
    """
    graph_input, operator, _ = create_normalized_operator(g, weight)
    currents = _sum_edge_currents(operator, callback)
    if normalized:
        sizes = operator.get_component_sizes()[operator.edges[0]]
        currents = currents / (sizes * (sizes - 1) / 2).clamp(min=1)
    betweenness = graph_input.restore_edge_flows(operator.batch.unstack(currents)).abs()
    return cast_result(betweenness, graph_input.get_result_dtype(), "the betweenness")


def _compute_diagonal(
    operator: LaplacianOperator, sketch: Sketch | None, callback: Callback | None
) -> Tensor:
    batches = create_component_batches(operator, callback)
    results = [(batch.padded.nodes, compute_inverse_diagonal(batch, sketch)) for batch in batches]
    return scatter_results(operator.create_zeros(operator.num_nodes), results)


def compute_inverse_diagonal(batch: ComponentBatch, sketch: Sketch | None) -> Tensor:
    """Return the diagonal of L⁺ at the nodes of `batch`."""
    padded, slots = batch.padded, batch.padded.slots
    num_solves = min(padded.width, sketch.num_projections if sketch else padded.width)
    inverses = batch.compute_inverses(num_solves)
    if inverses is not None:
        return padded.center_inverses(inverses).diagonal(0, 1, 2).flatten()[slots]
    if sketch and num_solves < padded.width:
        return sketch.estimate_diagonal(batch)
    results = [(block.items, block.gather(slots)) for block in batch.iterate_potentials(slots)]
    return scatter_results(batch.parent.create_zeros(len(slots)), results)


def _sum_edge_currents(operator: LaplacianOperator, callback: Callback | None) -> Tensor:
    """Return each edge's absolute current, summed over all pairs.

    By reciprocity, the potential difference across an edge for a current from s to t equals that
    between s and t for a current across the edge. Sorting the latter potentials sums their absolute
    differences.
    """
    results = []
    for batch in create_component_batches(operator, callback):
        padded, (u, v) = batch.padded, batch.edges
        padding = ~padded.node_mask[:, None]
        rank = torch.arange(padded.width, device=u.device)
        # For each rank, the number of smaller values minus the number of larger ones.
        rank_coefficients = (2 * rank + 1 - padded.sizes[:, None]).double()[:, :, None]
        for block in batch.iterate_potentials(u, v, batch.compute_inverses(batch.count_solves(u))):
            values = block.x.unflatten(0, (padded.count, padded.width)).mT
            values = values.masked_fill(padding, math.inf).sort().values.masked_fill(padding, 0)
            sums = (values @ rank_coefficients)[u[block.items] // padded.width, block.column, 0]
            results.append((batch.edge_ids[block.items], sums))
    return operator.weight * scatter_results(torch.zeros_like(operator.weight), results)

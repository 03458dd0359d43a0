"""`sparsify`: argument checks, budget allocation, and the result in the caller's edges."""

import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor

from torchflow.entry_point import entry_point
from torchflow.errors import InputError
from torchflow.graph import Graph, GraphInput
from torchflow.progress import Callback, Progress
from torchflow.sparsifiers import barrier
from torchflow.sparsifiers.dense import DensePencil
from torchflow.sparsifiers.forest import select_edges
from torchflow.sparsifiers.pencil import Candidate, Pencil, Reporter
from torchflow.sparsifiers.preprocessing import SimplifiedGraph, convert_input
from torchflow.sparsifiers.search import Sampler
from torchflow.sparsifiers.selection import allocate_capped, mask_first
from torchflow.validation import check_choice, check_count, check_tolerance, create_generator

Method = Literal["auto", "sampling", "barrier"]
MAX_ROUNDOFF_FRACTION = 0.01  # of eps; with more round-off in the weights, eps is measured again


@dataclass(frozen=True, eq=False)
class Sparsifier:
    """A reweighted subgraph whose Laplacian L' has (1 - eps) L ⪯ L' ⪯ (1 + eps) L.

    Attributes:
        graph: the subgraph, with the nodes, labels and batch of the input.
        edge_ids: the indices of the kept input edges, in ascending order. For an `edge_index` they
            include both arcs of each edge.
        weight: the new weights of `edge_ids`, without gradient.
        eps: a float64 bound as from `spectral_error`, with an entry for each graph of a batch.
    """

    graph: Graph
    edge_ids: Tensor
    weight: Tensor
    eps: Tensor

    def __repr__(self) -> str:
        return f"Sparsifier(num_edges={self.graph.num_edges}, eps={float(self.eps.max()):.4g})"


@entry_point
@torch.no_grad()
def sparsify(
    g: Any,
    *,
    eps: float | None = None,
    num_edges: Any = None,
    method: Method = "auto",
    weight: Any = None,
    seed: int = 0,
    callback: Callback | None = None,
) -> Sparsifier:
    """Select and reweight few edges, so that (1 - eps) L ⪯ L' ⪯ (1 + eps) L for a measured eps.

    Args:
        g: a `Graph`, or anything that one of its constructors takes.
        eps: the largest error, in (0, 1), to meet with few edges. Pass it or `num_edges`.
        num_edges: the most edges to keep: one integer, or one for each graph of a batch.
        method: "auto" (default) is degree-balanced sampling with reweighting. "sampling" draws
            edges independently by effective resistance. "barrier" is deterministic, and takes
            cubic time on components of up to 4096 nodes.
        weight: (m,), or (m, k) for a batch of k copies, where copy j has the edges from j m on.
            The default is the graph's weights.
        seed: of the sampling and of the measurement; 0 by default.
        callback: receives a `Progress` after each round; none by default.

    Returns:
        A `Sparsifier` with `graph`, `edge_ids`, `weight` and `eps`.

    Raises:
        InputError: also if `num_edges` is too small for a spanning forest.

    >>> complete = Graph.from_edges(*torch.triu_indices(100, 100, 1))
    >>> result = sparsify(complete, eps=0.5)
    >>> result.graph.num_edges < 1000 and result.eps.item() <= 0.5
    True
    """
    if (eps is None) == (num_edges is None):
        raise InputError("pass either eps or num_edges")
    check_choice(method, "method", Method)
    eps = None if eps is None else check_tolerance(eps, "eps")
    graph_input, graph = convert_input(g, weight)
    dtype, generator = graph_input.get_result_dtype(), create_generator(seed, graph.device)
    max_nodes = barrier.MAX_NODES if method == "barrier" else None
    simplified = SimplifiedGraph(graph, graph.weight[:, None], max_nodes)
    edge_counts, old_weight = simplified.edges.count_items(), simplified.total_weight
    if eps is None:
        budget = _check_budget(graph_input, num_edges, graph.num_graphs)
        counts = _allocate_budget(simplified, edge_counts, budget)
        is_reduced, target_eps = counts < edge_counts, None
    else:  # allow for rounding the weights to their dtype
        counts, target_eps = simplified.rank, eps - 2 * torch.finfo(dtype).eps
        is_reduced = (counts < edge_counts) & (target_eps > 0)
    if max_nodes and (is_reduced & (simplified.rank >= max_nodes)).any():
        raise InputError(
            f"the barrier method takes components of up to {max_nodes} nodes, and one has "
            f'{int(simplified.rank[is_reduced].max()) + 1}; use method="auto"'
        )

    new_weight = old_weight.to(dtype, copy=True)
    errors = simplified.edges.max(_compute_roundoff(new_weight, old_weight))
    reporter, num_completed = _create_reporter(callback, int(edge_counts[is_reduced].sum())), 0
    for pencil, edges, components in simplified.iterate_pencils(is_reduced):
        report = partial(reporter, num_completed, pencil.graph.num_edges)
        candidate = _run_method(pencil, method, target_eps, counts[components], generator, report)
        rounded = _round_weights(pencil, candidate, old_weight[edges], dtype, generator)
        new_weight[edges], errors[components] = rounded
        report(1)
        num_completed += pencil.graph.num_edges
    if eps is not None and (errors > eps).any():
        raise InputError(f"{dtype} cannot represent the new weights within eps; use a wider dtype")

    kept, errors = new_weight.nonzero()[:, 0], simplified.graphs.max(errors)
    ids, new_weight = simplified.edge_ids[kept], new_weight[kept]
    sparse = replace(graph, edges=select_edges(graph, ids).edges, weight=new_weight, weighted=True)
    ids, new_weight = _restore_arcs(graph_input, ids, new_weight)
    return Sparsifier(sparse, ids, new_weight, errors[0] if graph.batch is None else errors)


def _check_budget(graph_input: GraphInput, num_edges: Any, num_graphs: int) -> Tensor:
    """Return `num_edges` as an int64 scalar, or with an entry for each graph."""
    if isinstance(num_edges, Integral):
        num_edges = check_count(num_edges, "num_edges")
    with suppress(InputError):
        budget = graph_input.convert_argument(num_edges, "num_edges")
        if budget.dtype == torch.int64 and budget.shape in ((), (num_graphs,)):
            return budget
    alternative = f", or one for each of the {num_graphs} graphs" if num_graphs > 1 else ""
    raise InputError(f"num_edges must be an integer{alternative}, got {reprlib.repr(num_edges)}")


def _allocate_budget(simplified: SimplifiedGraph, edge_counts: Tensor, budget: Tensor) -> Tensor:
    """Divide each graph's `budget` among its components in proportion to rank, to `edge_counts`."""
    rank, graphs = simplified.rank, simplified.graphs
    budget, min_budget = budget.expand(graphs.size), graphs.sum(rank)
    if (budget < min_budget).any():
        index = int((budget < min_budget).nonzero()[0])
        forest = "a spanning forest" + (f" of graph {index}" if graphs.size > 1 else "")
        forest += " with its bottleneck edges" if simplified.is_layered else ""
        raise InputError(
            f"a budget of {int(budget[index])} edges is too small for {forest}, which has "
            f"{int(min_budget[index])}; increase the budget to at least that"
        )
    budget = budget.minimum(graphs.sum(edge_counts))
    quota = allocate_capped(graphs, rank.double(), edge_counts.double(), budget).nan_to_num(0)
    counts = quota.long().maximum(rank)
    order = (counts < edge_counts).nonzero()[:, 0]  # the largest remainders round up
    order = order[(quota - counts)[order].argsort(descending=True, stable=True)]
    counts[order] += mask_first(graphs.select(order), budget - graphs.sum(counts))
    return counts


def _create_reporter(callback: Callback | None, total: int) -> Callable[[int, int, float], None]:
    """Return a function that reports a `fraction` of `num_edges`, after `num_completed` edges."""
    last = Progress(0, 0.0)

    def report_progress(num_completed: int, num_edges: int, fraction: float) -> None:
        nonlocal last
        fraction = (num_completed + fraction * num_edges) / total
        if callback:
            callback(last := Progress(last.step + 1, max(last.fraction, fraction)))

    return report_progress


def _run_method(
    pencil: Pencil,
    method: Method,
    eps: float | None,
    counts: Tensor,
    generator: torch.Generator,
    report: Reporter,
) -> Candidate:
    if method == "barrier" and isinstance(pencil, DensePencil):
        if eps is None:
            return barrier.sparsify_to_budget(pencil, counts, report)
        return barrier.sparsify_to_eps(pencil, eps, report)
    sampler = Sampler(pencil, generator, reweight=method != "sampling")
    if eps is None:
        return sampler.sparsify_to_budget(counts, report)
    return sampler.sparsify_to_eps(eps, report)


def _round_weights(
    pencil: Pencil, result: Candidate, old: Tensor, dtype: torch.dtype, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the `old` weights times their factors in `dtype`, and the eps after that rounding."""
    kept = result.factor.nonzero()[:, 0]
    exact = old[kept] * result.factor[kept]
    weight = exact.to(dtype).clamp_min(torch.finfo(dtype).tiny * torch.finfo(dtype).eps)
    roundoff = pencil.edges.select(kept).max(_compute_roundoff(weight, exact)) * (1 + result.eps)
    new = torch.zeros_like(old, dtype=dtype).index_copy_(0, kept, weight)
    eps = result.eps + roundoff
    if (roundoff <= MAX_ROUNDOFF_FRACTION * result.eps).all():
        return new, eps
    return new, pencil.bound_error(pencil.graph.weight * (new / old), generator).minimum(eps)


def _compute_roundoff(weight: Tensor, exact: Tensor) -> Tensor:
    """Return the relative error of each `weight`."""
    if not weight.isfinite().all():
        raise InputError(f"the new weights overflow in {weight.dtype}; rescale or widen them")
    return (weight / exact).sub_(1).abs_()


def _restore_arcs(graph_input: GraphInput, ids: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """If the input had arcs, return the first in each direction of the edges `ids`, and weights."""
    if graph_input.arc_map is None:
        return ids, weight
    slot, m = graph_input.arc_map.slot.long(), max(1, graph_input.graph.num_edges)
    arcs = torch.arange(len(slot), device=slot.device)
    first = slot.new_zeros(2 * m).scatter_reduce_(0, slot, arcs, "amin", include_self=False)
    ids, order = (first.view(2, m)[:, ids % m] + ids // m * len(slot)).flatten().sort()
    return ids, weight.repeat(2)[order]

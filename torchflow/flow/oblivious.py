"""A linear routing whose congestion is within a known factor of the optimum.

The routing is one electrical flow. With capacities C, its competitive ratio is the largest row sum
of |C⁻¹ W B L⁺ Bᵀ C|; row e's sum is the load of edge e. Multiplicative weights increase the
resistance of each edge by its load, as in Goranci, Henzinger, Räcke, Sachdeva and Sricharan
(Electrical flows for polylogarithmic competitive oblivious routing, 2024). They average the flows
of all rounds. The weights here approach a fixed point of equal loads, so one round's flow is used.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchflow.electrical.flows import compute_currents
from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.entry_point import entry_point
from torchflow.errors import InputError
from torchflow.flow.edge_loads import EdgeLoads
from torchflow.graph import Graph, GraphInput
from torchflow.progress import Callback, Progress
from torchflow.torch_compat import call_detached
from torchflow.validation import check_count, check_seed

MAX_EDGES_EXACT_LOADS = 512  # per graph; up to this, every round computes every load
MAX_EDGES_EXACT_RATIO = 4096  # the same for the final ratio
EXACT_RATE = 1.5  # the power of the exact loads by which a round multiplies the resistances
MIN_LOAD = 0.1  # limits how fast the conductance of an unloaded edge grows
MIN_PENALTY = 1e-100  # and how far, over any number of rounds


class ObliviousRouting:
    """A linear map from demands to flows: `routing(demand)`, or `routing @ demand`.

    `oblivious_routing` builds it from the checked `graph_input` and the attributes below.

    Attributes:
        ratio: the competitive ratio, which is the largest quotient of its congestion and the
            optimal congestion, over all sets of demands. It is float64, in the shape of
            `MaxFlow.value`.
        exact: whether every edge's load was computed. If not, `ratio` is a lower bound: the exact
            load of the worst edge that a search found.
        conductance: the (m,) or (m, k) weights that define the electrical flow.
    """

    def __init__(
        self, graph_input: GraphInput, conductance: Tensor, ratio: Tensor, exact: bool
    ) -> None:
        self.ratio, self.exact = ratio, exact
        self.conductance = graph_input.restore_edge_values(conductance)
        self._input = replace(graph_input, weight=conductance)
        self._laplacian = LaplacianOperator(graph_input.graph, conductance)

    @entry_point
    def __call__(self, demand: Any, *, rtol: float = 1e-10) -> Tensor:
        """Route `demand`, differentiably.

        Args:
            demand: (n,) or (n, k) flow into each node. Each column sums to zero on each component.
            rtol: the relative tolerance of `solve`; by default 1e-10.

        Returns:
            The (m,) or (m, k) flow.
        """
        flow = compute_currents(self._input, demand, rtol, None, self._laplacian).flow
        return self._input.restore_edge_flows(flow).to(self._input.get_result_dtype(demand))

    def __matmul__(self, demand: Any) -> Tensor:
        return self(demand)

    def __repr__(self) -> str:
        name = "ratio" if self.exact else "estimated_ratio"
        max_ratio = max(self.ratio.flatten().tolist(), default=1.0)
        return f"ObliviousRouting({'largest_' * bool(self.ratio.ndim)}{name}={max_ratio:.4g})"


@entry_point
def oblivious_routing(
    g: Any,
    *,
    weight: Any = None,
    rounds: int = 8,
    exact: bool | None = None,
    seed: int = 0,
    callback: Callback | None = None,
) -> ObliviousRouting:
    """Build a linear routing for all demands on an undirected graph.

    Args:
        g: a `Graph`, or anything that one of its constructors takes.
        weight: (m,) finite capacities, or (m, k) for k routings; by default the graph's weights.
        rounds: the number of reweighting rounds, by default 8. With 0 the conductances are the
            capacities.
        exact: whether to compute the ratio by a solve for every edge, or to estimate it. By default
            it is computed if no graph of the batch has more than 4096 edges.
        seed: the seed of the random sketches; by default 0.
        callback: called with a `Progress` after each round.

    Returns:
        An `ObliviousRouting`.

    >>> oblivious_routing(Graph.from_edges([0, 1, 2], [1, 2, 0]))
    ObliviousRouting(ratio=1.333)
    """
    rounds, seed = check_count(rounds, "rounds"), check_seed(seed)
    if exact not in (None, True, False):
        raise InputError(f"exact must be True, False or None, got {exact!r}")
    graph_input = GraphInput.from_input(g, weight, capacities=True)
    if graph_input.weight.isinf().any():
        raise InputError(
            "oblivious routing needs finite capacities; merge the endpoints of each infinite edge"
        )
    if 0 in graph_input.weight.shape[1:]:
        raise InputError("weight has no columns; give one for each routing")
    build = partial(_build_routing, graph_input.graph, rounds, exact, seed, callback)
    conductance, ratio, exact = call_detached(build, graph_input.weight)
    return ObliviousRouting(graph_input, conductance, ratio, exact)


def _build_routing(
    graph: Graph,
    rounds: int,
    exact: bool | None,
    seed: int,
    callback: Callback | None,
    weight: Tensor,
) -> tuple[Tensor, Tensor, bool]:
    loads = EdgeLoads(graph, weight, seed)
    exact = loads.max_edge_count <= MAX_EDGES_EXACT_RATIO if exact is None else exact
    uses_exact_loads = loads.max_edge_count <= MAX_EDGES_EXACT_LOADS
    ratio = loads.capacity.new_ones(loads.problems.size)
    if loads.max_edge_count:
        optimize = _optimize_exact_loads if uses_exact_loads else _optimize_sketched_loads
        penalty, ratio = optimize(loads, rounds, callback)
        loads.set_penalty(penalty)
        if exact and not uses_exact_loads:
            ratio = loads.problems.max(loads.compute_exact())
    ratio, conductance = ratio.clamp(min=1), loads.batch.unstack(loads.conductance)
    return conductance, loads.batch.unstack_problems(ratio), exact or uses_exact_loads


def _optimize_exact_loads(
    loads: EdgeLoads, rounds: int, callback: Callback | None
) -> tuple[Tensor, Tensor]:
    """Return the penalties of each problem's best round, and their ratios."""
    rates = loads.capacity.new_full((rounds,), EXACT_RATE)
    best, ratio = loads.capacity.new_ones(1), loads.capacity.new_full((1,), math.inf)
    for penalty, load in _iterate_rounds(loads, loads.compute_exact, rates, callback):
        candidate_ratio = loads.problems.max(load)
        best = penalty.where(loads.problems.broadcast(candidate_ratio < ratio), best)
        ratio = ratio.minimum(candidate_ratio)
    return best, ratio


def _optimize_sketched_loads(
    loads: EdgeLoads, rounds: int, callback: Callback | None
) -> tuple[Tensor, Tensor]:
    """Return the penalties of each problem's first or last round, and their estimated ratios."""
    # Decreasing rates average the noise of the sketches.
    rates = loads.capacity.new_tensor([min(1, 2 / (step + 1)) for step in range(rounds)])
    iterates = _iterate_rounds(loads, loads.estimate_by_sketch, rates, callback)
    first_penalty, first_load = next(iterates)
    # A partial search usually shows already that the first round is the worse one.
    first_ratio = loads.search_maximum(first_load, repeat=not rounds)
    if not (last_iterate := deque(iterates, maxlen=1)):
        return first_penalty, first_ratio
    penalty, load = last_iterate.pop()
    ratio = loads.search_maximum(load)
    if (ratio < first_ratio).all():
        return penalty, ratio
    loads.set_penalty(first_penalty)
    first_ratio = loads.search_maximum(first_load)
    is_better = loads.problems.broadcast(ratio < first_ratio)
    return penalty.where(is_better, first_penalty), ratio.minimum(first_ratio)


def _iterate_rounds(
    loads: EdgeLoads, compute_loads: Callable[[], Tensor], rates: Tensor, callback: Callback | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the penalties and loads at the start, and after an update at each of the `rates`.

    The penalties are the multiplicative weights, with the mean 1 in each problem.
    """
    problems, penalty = loads.problems, torch.ones_like(loads.capacity)
    edge_count, apply = problems.broadcast(problems.count_items()), loads.backend.apply_elementwise
    for step in range(len(rates) + 1):
        load = compute_loads()
        yield penalty, load
        if callback:
            callback(Progress(step, (step + 1) / (len(rates) + 1)))
        if step < len(rates):
            (penalty,) = apply(_multiply_penalties, penalty, load, rates[step, None])
            total = problems.broadcast(problems.sum(penalty))
            (penalty,) = apply(_normalize_penalties, penalty, total, edge_count)
            loads.set_penalty(penalty)


def _multiply_penalties(penalty: Tensor, load: Tensor, rate: Tensor) -> tuple[Tensor]:
    return (penalty * (rate * load.clamp_min(MIN_LOAD).log()).exp(),)


def _normalize_penalties(penalty: Tensor, total: Tensor, edge_count: Tensor) -> tuple[Tensor]:
    return ((penalty / total * edge_count).clamp_min(MIN_PENALTY),)

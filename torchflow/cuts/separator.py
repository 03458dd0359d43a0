"""Balanced separators: light cuts with a large fraction of the graph on each side."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from torchflow.certificate import compute_relative_gap
from torchflow.cuts.bisection_problem import BisectionProblem
from torchflow.cuts.bound import compute_lower_bound
from torchflow.cuts.csr_batch import CsrBatch
from torchflow.cuts.cut_input import CutInput, check_finite, format_result
from torchflow.cuts.multilevel import Effort, MultilevelBisector
from torchflow.cuts.spectral import Walk
from torchflow.cuts.subset_sum import UnbalancedError
from torchflow.entry_point import entry_point
from torchflow.errors import InputError
from torchflow.graph.tensors import find_first_row
from torchflow.progress import Callback
from torchflow.validation import check_choice, check_real, create_generator

Objective = Literal["cut", "conductance"]
BALANCE_RTOL = 1e-12  # of the total node weight, for round-off in a side's weight
MIN_BALANCE = 1e-10


@dataclass(frozen=True, eq=False, repr=False)
class Separator:
    """A balanced cut. Numbers are float64 scalars, or have an entry for each graph and column.

    Attributes:
        side: (n,) or (n, k) booleans. Each graph's first node is on side True.
        value: the objective at this cut.
        cut: the weight of the edges between the sides.
    """

    side: Tensor
    value: Tensor
    cut: Tensor
    _compute_conductance: Callable[[], Tensor]
    _compute_bound: Callable[[], Tensor]

    @cached_property
    def conductance(self) -> Tensor:
        """`cut` divided by the smaller volume of a side, or 0 if no edge is cut."""
        return self._compute_conductance()

    @cached_property
    def bound(self) -> Tensor:
        """A lower bound on the objective of every cut of this balance, computed on first use."""
        return self._compute_bound().minimum(self.value.detach())

    @property
    def gap(self) -> Tensor:
        """(value - bound) / value, or 0 where they are equal."""
        return compute_relative_gap(self.value.detach(), self.bound)

    def __repr__(self) -> str:
        return format_result(self, "value", "conductance", *vars(self).keys() & {"bound"})


@entry_point
def balanced_separator(
    g: Any,
    balance: float = 0.485,
    *,
    weight: Any = None,
    node_weight: Any = None,
    objective: Objective = "cut",
    effort: Effort = "fast",
    walk: Walk = "heat",
    seed: int = 0,
    callback: Callback | None = None,
) -> Separator:
    """Find a light cut that leaves the fraction `balance` of the graph on each side.

    Args:
        g: a `Graph`, or anything that one of its constructors takes. Each graph of a batch is cut.
        balance: from 0 to 0.5, by default 0.485. Each side has at least max(1, floor(balance · n))
            nodes, or the fraction `balance` of the node weight or volume.
        weight: (m,), or (m, k) for k problems. The default is the graph's weights.
        node_weight: (n,) weights to balance. The default is the node count or the volume.
        objective: "cut" (default) is the cut's weight. "conductance" balances the volume (the sum
            of the degrees, without self-loops), and divides the weight by that of the smaller side.
        effort: "fast" (default), or "strong" for more hierarchies, flows and recombination.
        walk: "heat" (default), "lazy" or "pagerank", the random walk of the spectral embedding.
        seed: of the random choices; 0 by default.
        callback: receives a `Progress` after each level; none by default.

    Returns:
        A `Separator` with `side`, `value`, `cut`, `conductance`, `bound` and `gap`.

    Raises:
        InputError: also if no cut has this balance. The message names a feasible `balance`.

    >>> balanced_separator(Graph.from_edges([0, 1, 2], [1, 2, 3], [5, 2, 5]), 0.5).side
    tensor([ True,  True, False, False])
    """
    check_choice(objective, "objective", Objective)
    balance = check_real(balance, "balance", 0, 0.5)
    inputs = CutInput.from_input(g, weight)
    graphs, edge_scale = inputs.batch.graphs, inputs.weight_scale
    bisector = MultilevelBisector(effort, walk, create_generator(seed, edge_scale.device), callback)
    problem, node_scale = _create_problem(inputs, balance, node_weight, objective == "conductance")
    with torch.inference_mode():
        try:
            side = bisector.bisect_graphs(problem)
        except UnbalancedError as error:
            raise _create_balance_error(inputs, problem, error, node_weight is None) from None
    side = side == (side[:1] if graphs.size == 1 else graphs.broadcast(side[problem.offsets[:-1]]))
    restored_side = inputs.restore_node_values(side)
    cut = inputs.compute_cut_weight(restored_side)
    value, scale = cut, edge_scale
    if problem.is_ratio_cut:
        value = _compute_ratio(inputs, side, cut, problem.node_weight, node_scale)
        scale = edge_scale / node_scale
    conductance = partial(_compute_conductance, inputs, side, cut)
    bound = partial(_compute_bound, inputs, problem, side, scale, walk, seed)
    return Separator(restored_side, value, cut, conductance, bound)


@torch.enable_grad()
def _compute_conductance(inputs: CutInput, side: Tensor, cut: Tensor) -> Tensor:
    return _compute_ratio(inputs, side, cut, inputs.batch.degree, inputs.weight_scale)


def _compute_ratio(
    inputs: CutInput, side: Tensor, cut: Tensor, measure: Tensor, scale: Tensor
) -> Tensor:
    """Return `cut` divided by the smaller side's total of `measure` · `scale`."""
    graphs = inputs.batch.graphs
    smaller = graphs.sum(measure * side).minimum(graphs.sum(measure * ~side))
    smaller = inputs.restore_graph_values(smaller.where(smaller > 0, math.inf))
    return check_finite(cut / inputs.restore_graph_values(scale) / smaller, "the conductance")


def _create_problem(
    inputs: CutInput, balance: float, node_weight: Any, is_ratio_cut: bool
) -> tuple[BisectionProblem, Tensor]:
    """Return the finest problem, and the scale by which each graph's node weights were divided."""
    batch, graphs = inputs.batch, inputs.batch.graphs
    if batch.num_nodes < 2 or (graphs.size > 1 and (batch.node_counts < 2).any()):
        name = inputs.describe_graph(find_first_row(batch.node_counts < 2))
        raise InputError(f"{name} has fewer than two nodes, and each side of a cut needs one")
    if node_weight is None and not is_ratio_cut:
        minimum = (balance * batch.node_counts.double()).floor_().clamp_min_(1)
        weight, scale = minimum.new_ones(batch.num_nodes), minimum.new_ones(graphs.size)
    else:
        if node_weight is None:  # a graph with no edge has no volume, so its nodes are counted
            weight = batch.degree + graphs.broadcast(graphs.max(batch.degree) == 0)
            scale = inputs.weight_scale
        else:
            weight, scale = inputs.convert_node_weight(node_weight)
        fraction = _compute_max_balance(batch, weight, scale).clamp_max_(max(balance, MIN_BALANCE))
        minimum = (fraction - BALANCE_RTOL) * graphs.sum(weight)
    minimum = torch.stack([minimum, minimum], 1)
    return BisectionProblem.from_batch(batch, weight, minimum, is_ratio_cut), scale


def _compute_max_balance(batch: CsrBatch, weight: Tensor, scale: Tensor) -> Tensor:
    """Return 1/2, or less for an odd number of equal weights or an odd total of integer ones."""
    graphs = batch.graphs
    is_integral = graphs.max((weight * graphs.broadcast(scale)).frac()) == 0
    total = torch.where(is_integral, graphs.sum(weight) * scale, 2.0).clamp(2, 2**60)
    total = torch.where(-graphs.max(-weight) == graphs.max(weight), batch.node_counts, total)
    return (total / 2).floor() / total


def _create_balance_error(
    inputs: CutInput, problem: BisectionProblem, error: UnbalancedError, is_volume: bool
) -> InputError:
    graph, measure = error.graph, "volume" if is_volume else "node weight"
    heaviest = float(problem.graphs.max(problem.node_weight)[graph] / problem.total_weight[graph])
    balance = float(problem.min_side_weight[graph, 0] / problem.total_weight[graph])
    if heaviest > 1 - balance:
        cause, feasible = f"one node has {heaviest:.4%} of it", 1 - heaviest
    else:
        verb = "sums" if error.is_exhaustive else "was found to sum"
        cause, feasible = f"no set of nodes {verb} to a fraction in that range", (1 - heaviest) / 2
    hint = f"decrease balance to {math.floor(1e6 * (feasible + BALANCE_RTOL / 2)) / 1e6:g}"
    hint = hint if feasible > 1e-6 else f"increase the {measure} of the other nodes"
    return InputError(
        f"each side of {inputs.describe_graph(graph)} must have {balance:.4%} to "
        f"{1 - balance:.4%} of the {measure}, but {cause}; {hint}"
    )


@entry_point
@torch.no_grad()
def _compute_bound(
    inputs: CutInput, problem: BisectionProblem, side: Tensor, scale: Tensor, walk: Walk, seed: int
) -> Tensor:
    cost = problem.evaluate_cuts(side[:, None]).cost[:, 0]
    bound = compute_lower_bound(problem, cost, walk, create_generator(seed, side.device))
    return check_finite(inputs.restore_graph_values(bound * scale), "the bound")

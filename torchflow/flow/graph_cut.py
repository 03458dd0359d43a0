"""Minimum cuts with terminal capacities at every node: binary labelling, as in segmentation."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor

from torchflow.certificate import compute_relative_gap
from torchflow.electrical.laplacian_operator import get_column_count
from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError, InputError
from torchflow.flow._numba.mincut import TOLERANCE
from torchflow.flow.certificate import compute_cut_capacity, format_bounds
from torchflow.flow.graph_cut_methods import (
    CutMeasures,
    solve_cuts_by_push_relabel,
    solve_cuts_on_cpu,
)
from torchflow.flow.max_flow_dispatch import (
    ACCELERATOR_FAILURES,
    DEFAULT_EPS,
    MAX_AUTO_STEPS,
    should_use_accelerator,
)
from torchflow.flow.problem import NetworkProblem, expand_columns
from torchflow.graph import GraphInput
from torchflow.graph.tensors import find_first_row
from torchflow.torch_compat import is_autograd_active
from torchflow.validation import check_choice

Method = Literal["auto", "combinatorial", "push_relabel"]


@dataclass(frozen=True, eq=False)
class GraphCut:
    """A labelling of minimum energy.

    `value`, `bound` and `gap` are float64: scalars, with an axis for the graphs of a batch and then
    one for k problems.

    Attributes:
        value: the energy of `source_side`.
        bound: the energy below which a flow proves that there is no labelling.
        gap: (value - bound) / max(|value|, |bound|). A difference of up to 1e-12 of the energy that
            depends on the labels is rounding, and counts as 0.
        source_side: the (n,) or (n, k) boolean labels. Among ties, it has the fewest true ones.
    """

    value: Tensor
    bound: Tensor
    gap: Tensor
    source_side: Tensor

    def __repr__(self) -> str:
        return f"GraphCut({format_bounds(self.value, self.bound, self.gap)})"


@entry_point
def solve_graph_cut(
    g: Any,
    source_capacity: Any,
    sink_capacity: Any,
    *,
    weight: Any = None,
    reverse_capacity: Any = None,
    method: Method = "auto",
) -> GraphCut:
    """Find the binary labelling of the nodes that has the minimum energy.

    The energy is the sum of `sink_capacity` on the source side, `source_capacity` off it, and the
    capacities of the edges that leave it. `value` and `bound` are differentiable in all of these.

    Args:
        g: a `Graph`, such as a batch from `Graph.from_grid`, or anything that one of its
            constructors takes. Arcs are directed.
        source_capacity, sink_capacity: (n,) or (n, k) numbers of any sign, or scalars. `inf` forces
            a node to that terminal's side.
        weight: (m,) or (m, k) capacities, by default the graph's weights; 0 and `inf` are allowed.
        reverse_capacity: (m,) or (m, k) capacities against the edges; by default undirected.
        method: "combinatorial" runs on the CPU, and "push_relabel" on any device. Both are exact.
            "auto" (default) takes the second for a large problem on a GPU, unless it stalls.

    Returns:
        A `GraphCut`.

    Raises:
        InputError: also if every labelling has an infinite energy.

    >>> solve_graph_cut(Graph.from_edges([0, 1], [1, 2]), [5, 0, 0], [0, 2, 3]).source_side
    tensor([ True, False, False])
    """
    check_choice(method, "method", Method)
    problem = GraphCutProblem.from_input(
        g, source_capacity, sink_capacity, weight, reverse_capacity
    )
    result = problem.call_detached(partial(_solve_problem, method=method))
    if not is_autograd_active(*problem.tensors[1:5]):
        return result
    side = result.source_side.view(problem.source.shape)
    terminal_energy = torch.where(side, problem.sink.double(), problem.source.double())
    energy = problem.node_graphs.sum(terminal_energy) + compute_cut_capacity(problem, side)
    zero = (energy - energy.detach()).view(result.value.shape)  # the labels give a subgradient
    return replace(result, value=result.value + zero, bound=result.bound + zero)


class GraphCutProblem(NetworkProblem):
    """The checked input of `solve_graph_cut`. `source` and `sink` are the terminal capacities."""

    @classmethod
    def from_input(cls, g: Any, source: Any, sink: Any, weight: Any, reverse_capacity: Any) -> Self:
        graph_input = GraphInput.from_input(
            g, weight, capacities=True, directed=True, reverse_capacity=reverse_capacity
        )
        reverse = graph_input.reverse
        arguments = {
            "weight": graph_input.weight,
            "reverse_capacity": graph_input.weight if reverse is None else reverse,
            "source_capacity": _convert_terminal_capacity(graph_input, source, "source_capacity"),
            "sink_capacity": _convert_terminal_capacity(graph_input, sink, "sink_capacity"),
        }
        columns = get_column_count(**arguments)
        forward, backward, source, sink = arguments.values()
        forward, source, sink = (expand_columns(each, columns) for each in (forward, source, sink))
        backward = forward if reverse is None else expand_columns(backward, columns)
        _check_terminal_values(graph_input, source.detach(), sink.detach())
        return cls(graph_input, forward, backward, source, sink, columns is not None)


def _convert_terminal_capacity(graph_input: GraphInput, value: Any, name: str) -> Tensor:
    capacity, n = graph_input.convert_argument(value, name), graph_input.graph.num_nodes
    capacity = capacity.expand(n) if capacity.ndim == 0 else capacity
    if capacity.ndim > 2 or len(capacity) != n:
        hint = "" if graph_input.graph.grid is None else "; flatten an image, in row-major order"
        raise InputError(
            f"{name} has shape {tuple(capacity.shape)}; it needs one row per node, ({n},) or "
            f"({n}, k){hint}"
        )
    return capacity if capacity.is_floating_point() else capacity.long()


def _check_terminal_values(graph_input: GraphInput, source: Tensor, sink: Tensor) -> None:
    if math.isfinite(source.sum() + sink.sum()):  # the usual case, in one transfer
        return
    labels = graph_input.graph.labels
    for name, capacity in (("source_capacity", source), ("sink_capacity", sink)):
        if (is_invalid := capacity.isnan() | capacity.isneginf()).any():
            raise InputError(
                f"{name} is NaN or -inf at node {labels[find_first_row(is_invalid)]!r}; to force "
                "a node to a terminal's side, give that terminal's capacity the value inf"
            )
    if (is_overlapping := source.isinf() & sink.isinf()).any():
        raise InputError(
            "source_capacity and sink_capacity are both inf at node "
            f"{labels[find_first_row(is_overlapping)]!r}, which cannot be on both sides"
        )


def _solve_problem(problem: GraphCutProblem, method: Method) -> GraphCut:
    if method == "push_relabel":
        return _certify_cut(problem, *solve_cuts_by_push_relabel(problem))
    if method == "auto" and should_use_accelerator(problem.graph.device, problem.forward.numel()):
        with suppress(*ACCELERATOR_FAILURES):
            return _certify_cut(problem, *solve_cuts_by_push_relabel(problem, MAX_AUTO_STEPS))
    return _certify_cut(problem, *solve_cuts_on_cpu(problem))


def _certify_cut(problem: GraphCutProblem, side: Tensor, measures: CutMeasures) -> GraphCut:
    energy, cut, slack = measures
    slack = slack.minimum(cut)  # the zero flow proves that bound
    slack = slack.masked_fill(slack <= TOLERANCE * cut, 0)
    is_finite, is_optimal = (
        torch.stack((energy.isfinite(), slack <= DEFAULT_EPS * cut)).all(1).tolist()
    )
    if not is_finite:
        raise InputError(
            "the energy is infinite, or beyond float64: edges of infinite or huge weight join "
            "nodes that source_capacity and sink_capacity force to opposite sides"
        )
    value, bound = map(problem.batch.unstack_problems, (energy, energy - slack))
    side = side if problem.batched else side.squeeze(1)
    result = GraphCut(value, bound, compute_relative_gap(value, bound), side)
    if not is_optimal:
        raise ConvergenceError(
            f"the capacities span too many orders of magnitude to prove {result} optimal", result
        )
    return result

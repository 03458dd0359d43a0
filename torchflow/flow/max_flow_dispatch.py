"""The entry point of the maximum-flow methods."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from torchflow.dispatch import select_target
from torchflow.entry_point import entry_point
from torchflow.errors import ConvergenceError, InputError
from torchflow.flow.certificate import MaxFlow, Round, attach_gradients, certify_flow
from torchflow.flow.combinatorial import solve_combinatorial
from torchflow.flow.interior_point import solve_interior_point
from torchflow.flow.multiplicative import solve_multiplicative
from torchflow.flow.oracles import ElectricalOracle, Oracle, ShortestPathOracle
from torchflow.flow.problem import MaxFlowProblem
from torchflow.flow.push_relabel import PushRelabel
from torchflow.flow.residual_network import StepLimitError
from torchflow.validation import check_choice, check_tolerance

Method = Literal["auto", "combinatorial", "push_relabel", "electrical", "mwu", "paths"]
type Callback = Callable[[Round], object] | None
ORACLES: dict[str, type[Oracle]] = {"mwu": ElectricalOracle, "paths": ShortestPathOracle}
DEFAULT_EPS = 1e-6
MIN_EPS = 1e-10
# How "auto" chooses on a GPU. Sizes are edges * columns, and a smaller problem runs on the CPU.
MIN_PUSH_RELABEL_ELEMENTS = 100_000
MIN_ELECTRICAL_ELEMENTS = 500_000
MAX_PUSH_RELABEL_DEPTH = 72  # arcs from a source to the nearest sink
MAX_AUTO_STEPS = 50_000  # search levels and sweeps, after which push-relabel counts as stalled
ACCELERATOR_FAILURES = StepLimitError, ConvergenceError, torch.OutOfMemoryError


@entry_point
def max_flow(
    g: Any,
    source: Any = None,
    sink: Any = None,
    *,
    weight: Any = None,
    reverse_capacity: Any = None,
    eps: float | None = None,
    method: Method = "auto",
    reduce_width: bool = True,
    callback: Callable[[Round], object] | None = None,
) -> MaxFlow:
    """Compute a flow from `source` to `sink`, and a cut that proves it within `eps` of maximal.

    Args:
        g: a `Graph`, anything that one of its constructors takes, or a `FlowProblem`, which
            supplies the defaults of `source`, `sink` and `reverse_capacity`. Arcs are directed, and
            no flow passes through `g.zones`.
        source, sink: each a node, or several as a Python set or a boolean mask. Nodes of shape (k,)
            and masks of shape (n, k) are k problems. On a batch of graphs, one node of each graph
            in order is one problem per graph. For a NetworkX graph, nodes are labels.
        weight: (m,) or (m, k) capacities, by default the graph's weights; 0 and `inf` are allowed.
        reverse_capacity: (m,) or (m, k) capacities against the edges; by default undirected.
        eps: the largest relative gap, from 1e-10 to below 1. The default is 1e-6, except for "mwu"
            (0.01) and "paths" (0.1), whose minimum is 1e-3.
        method: "combinatorial" is Hochbaum's pseudoflow algorithm, exact and on the CPU.
            "push_relabel" is exact and runs on any device. "electrical" is an interior-point method
            whose steps are electrical flows. "auto" (default) takes the first, except for a large
            problem on a GPU: the second if it is shallow, and otherwise the third, with an exact
            finish for integer capacities. It falls back if a method stalls.
            "mwu" and "paths" are multiplicative weights over electrical flows and shortest paths.
            They need equal capacities in both directions.
        reduce_width: True by default. False selects the slower, textbook forms of "mwu" and
            "paths", and is an error with any other method.
        callback: called with a `Round` after each round.

    Returns:
        A `MaxFlow`.

    Raises:
        InputError: also if a path of infinite capacity makes the flow unbounded.
        ConvergenceError: if an iterative `method` does not reach the gap.

    >>> max_flow(Graph.from_edges([0, 1, 0], [1, 2, 2], [3, 2, 4]), 0, 2).exact
    6
    """
    check_choice(method, "method", Method)
    oracle = ORACLES.get(method)
    if reduce_width not in (True, False):
        raise InputError(f"reduce_width must be True or False, got {reduce_width!r}")
    if not reduce_width and oracle is None:
        raise InputError(f'reduce_width=False needs method="mwu" or "paths", got {method!r}')
    default, min_eps = (oracle.default_eps, 1e-3) if oracle else (DEFAULT_EPS, MIN_EPS)
    eps = check_tolerance(default if eps is None else eps, "eps", min_eps)
    problem = MaxFlowProblem.from_input(g, source, sink, weight, reverse_capacity)
    solve = partial(
        _solve_problem, method=method, eps=eps, reduce_width=reduce_width, callback=callback
    )
    return attach_gradients(problem, problem.call_detached(solve))


def _solve_problem(
    problem: MaxFlowProblem, method: Method, eps: float, reduce_width: bool, callback: Callback
) -> MaxFlow:
    if oracle := ORACLES.get(method):
        solution = solve_multiplicative(problem, oracle, eps, reduce_width, callback)
        return certify_flow(problem, *solution, eps)
    if method == "electrical":
        return certify_flow(problem, *solve_interior_point(problem, eps, callback), eps)
    if method == "push_relabel":
        return _certify_exact(problem, *PushRelabel(problem).compute_flow(), 0, eps, callback)
    if method == "auto" and should_use_accelerator(problem.graph.device, problem.forward.numel()):
        with suppress(*ACCELERATOR_FAILURES):
            if result := _solve_on_accelerator(problem, eps, callback):
                return result
    return _certify_exact(problem, *solve_combinatorial(problem), 0, eps, callback)


def should_use_accelerator(device: torch.device, element_count: int) -> bool:
    """Return whether "auto" starts on `device`, rather than with the CPU's method."""
    return (
        element_count >= MIN_PUSH_RELABEL_ELEMENTS
        and not select_target(device, element_count).is_cpu
    )


def _solve_on_accelerator(
    problem: MaxFlowProblem, eps: float, callback: Callback
) -> MaxFlow | None:
    """Solve by the methods that suit the depth of `problem`. Return None if the CPU is faster."""
    solver = PushRelabel(problem)
    if solver.is_shallow(MAX_PUSH_RELABEL_DEPTH):
        with suppress(StepLimitError):
            solution = solver.compute_flow(max_steps=MAX_AUTO_STEPS)
            return _certify_exact(problem, *solution, 0, eps, callback)
    if problem.forward.numel() < MIN_ELECTRICAL_ELEMENTS:
        return None
    flow, side, rounds = solve_interior_point(problem, eps, callback, repair=not solver.is_integral)
    if not solver.is_integral:
        with suppress(ConvergenceError):  # no bound on its rounds is known
            return certify_flow(problem, flow, side, rounds, eps)
    solution = solver.compute_flow((flow, side), MAX_AUTO_STEPS)
    return _certify_exact(problem, *solution, rounds, eps, callback)


def _certify_exact(
    problem: MaxFlowProblem, flow: Tensor, side: Tensor, rounds: int, eps: float, callback: Callback
) -> MaxFlow:
    result = certify_flow(problem, flow, side, rounds, eps, is_rounded=True)
    if callback:
        callback(Round(rounds, 1.0, result.value, result.bound))
    return result

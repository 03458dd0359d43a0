"""Linear systems in a graph's Laplacian."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchflow.electrical.host_solve import solve_on_host
from torchflow.electrical.laplacian_operator import LaplacianOperator, as_block, get_column_count
from torchflow.electrical.units import SAFE_RANGE, cast_result, normalize_weights
from torchflow.entry_point import entry_point
from torchflow.errors import InputError
from torchflow.graph import Graph, GraphInput
from torchflow.graph.arguments import check_node_data
from torchflow.graph.converters import is_networkx, is_scipy, is_sparse
from torchflow.graph.tensors import broadcast_rows, find_first_row
from torchflow.kernels import Segments
from torchflow.linalg.refinement import Solution
from torchflow.linalg.scaling import compute_positive_range, round_to_power_of_two
from torchflow.progress import Callback
from torchflow.torch_compat import call_detached, reduce_vmap_by_maximum


@entry_point
def solve(
    g: Any,
    b: Any,
    *,
    weight: Any = None,
    shift: Any = None,
    x0: Any = None,
    rtol: float = 1e-8,
    callback: Callback | None = None,
) -> Tensor:
    """Return x = (L + diag(shift))⁺ b, differentiable in `b`, the weights and `shift`.

    On a component with no shift, b's mean is ignored and x has mean zero.

    Args:
        g: a `Graph`, or any input that converts to one.
        b: the right-hand sides, (n,) or (n, k).
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        shift: each node's conductance to ground, >= 0: a number, (n,) or (n, k). Default None.
        x0: an initial guess in the shape of x. It affects the time, not the accuracy, and gets no
            gradient. Default None: zero.
        rtol: on each component and in each column, the true residual is at most `rtol` |b|, or as
            small as rounding x to float64 allows, and the estimated error at most 10 `rtol` |x|.
            Default 1e-8.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        x, of shape (n,), or (n, k) if `b`, `weight` or `shift` has k columns.

    Raises:
        ConvergenceError: if that accuracy is not reached.
        InputError: if x overflows the result's dtype.

    >>> solve(Graph.from_edges([0, 1], [1, 2]), [1, 0, -1]).round(decimals=6) + 0
    tensor([ 1.,  0., -1.], dtype=torch.float64)
    """
    is_graph, has_failed = isinstance(g, Graph), False
    graph_input = GraphInput.from_input(g, weight, check_values=not is_graph)
    if x0 is None and callback is None:
        x, has_failed = solve_on_host(graph_input, b, shift, rtol)
        if x is not None:
            return x
    if is_graph:
        graph_input.check_weight_values()
    rhs = check_node_data(graph_input, b, "b")
    checked_shift = check_shift(graph_input, shift)
    operator = LaplacianOperator(graph_input.graph, graph_input.weight, checked_shift)
    if has_failed:
        operator.prepare_solver(0)  # the general one
    x = operator.solve(rhs, rtol, callback, x0=_check_guess(graph_input, x0)).x
    return cast_result(x, graph_input.get_result_dtype(b, shift), "the solution")


class LaplacianSolver:
    """Solve many systems in one Laplacian with one setup. Its `repr` shows the multigrid levels.

    Each solve reads the current weights and shift, so gradients reach them, and repeats the setup
    only if their values have changed. A matrix or a NetworkX graph is converted for each solve, so
    pass a `Graph` for speed. A solver is thread-safe.
    Its pickle and its copies hold no setup.

    Args:
        g: a `Graph`, or any input that converts to one.
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        shift: each node's conductance to ground, >= 0: a number, (n,) or (n, k). Default None.
    """

    @entry_point
    def __init__(self, g: Any, *, weight: Any = None, shift: Any = None) -> None:
        self._g, self._weight, self._shift = g, weight, shift
        # The operator of the last setup, and copies of its weights and shift.
        self._setup: tuple[LaplacianOperator, list[Tensor]] | None = None
        self._prepare_operator(self._graph_input)

    @cached_property
    def _graph_input(self) -> GraphInput:
        return GraphInput.from_input(self._g, self._weight)

    def _read_graph_input(self, *, check_values: bool = True) -> GraphInput:
        """Return the input with the weights' current values."""
        g, has_own_weights = self._g, self._weight is None or isinstance(self._weight, str)
        if has_own_weights and (is_scipy(g) or is_sparse(g) or is_networkx(g)):
            return GraphInput.from_input(g, self._weight)  # a conversion copies their values
        return _replace_weights(self._graph_input, self._weight, check_values=check_values)

    @entry_point
    def update(self, weight: Any) -> None:
        """Replace the weights, and keep the converted graph and its sparsity pattern.

        Args:
            weight: (m,) or (m, k) conductances, or None for the graph's own.
        """
        rereads_graph = weight is None or isinstance(weight, str)
        graph_input = GraphInput.from_input(self._g, weight) if rereads_graph else self._graph_input
        self._prepare_operator(_replace_weights(graph_input, weight))
        self._graph_input, self._weight = graph_input, weight

    @entry_point
    def solve(
        self, b: Any, *, x0: Any = None, rtol: float = 1e-8, callback: Callback | None = None
    ) -> Solution:
        """Solve (L + diag(shift)) x = b, as the function `solve` does.

        Args:
            b: the right-hand sides, (n,) or (n, k).
            x0: an initial guess in the shape of x. Default None: zero.
            rtol: the relative tolerance, as in `solve`. Default 1e-8.
            callback: called with a `Progress`; raise in it to cancel. Default None.

        Returns:
            A `Solution` with `x`, each column's relative `residual`, and `iterations`.
        """
        graph_input = self._read_graph_input(check_values=False)
        rhs, guess = check_node_data(graph_input, b, "b"), _check_guess(graph_input, x0)
        solution = self._prepare_operator(graph_input, is_checked=False).solve(
            rhs, rtol, callback, x0=guess
        )
        dtype = graph_input.get_result_dtype(b, self._shift)
        return replace(solution, x=cast_result(solution.x, dtype, "the solution"))

    def _prepare_operator(
        self, graph_input: GraphInput, *, is_checked: bool = True
    ) -> LaplacianOperator:
        """Return an operator on the current values, with the last setup if they are unchanged."""
        graph, shift = graph_input.graph, check_shift(graph_input, self._shift)
        previous, previous_values = self._setup or (None, [])
        if previous and not _have_same_edges(previous.batch.graph, graph):
            previous = None
        operator = LaplacianOperator(graph, graph_input.weight, shift, previous)
        values = [operator.weight.detach(), *([] if shift is None else [operator.shift.detach()])]
        if previous and all(map(torch.equal, previous_values, values)):
            operator.setups = previous.setups
        else:
            if not is_checked:  # unchanged weights were checked at their setup
                self._read_graph_input()
            operator.prepare_solver()  # set up now, before other threads can read the operator
            self._setup = operator, [tensor.clone() for tensor in values]
        return operator

    def __getstate__(self) -> dict[str, Any]:
        # Derived tensors are not autograd leaves, so `copy.deepcopy` would raise.
        return {"_g": self._g, "_weight": self._weight, "_shift": self._shift, "_setup": None}

    def __repr__(self) -> str:
        system = self._prepare_operator(self._read_graph_input()).system
        levels = system.get_levels(system.strategy)
        sizes = " > ".join(str(level.matrix.size) for level in levels)
        num_entries = sum(level.matrix.adjacency.num_entries for level in levels)
        return (
            f"LaplacianSolver(num_nodes={self._graph_input.graph.num_nodes}, levels={sizes}, "
            f"complexity={num_entries / max(1, system.matrix.adjacency.num_entries):.2f}, "
            f"precision={str(system.strategy.dtype).removeprefix('torch.')})"
        )


@entry_point
def harmonic(
    g: Any,
    nodes: Any,
    values: Any,
    *,
    weight: Any = None,
    rtol: float = 1e-8,
    callback: Callback | None = None,
) -> Tensor:
    """Return node values equal to `values` on `nodes`, and to their neighbours' mean elsewhere.

    Args:
        g: a `Graph`, or any input that converts to one.
        nodes: p node indices (labels for a NetworkX graph), or an (n,) mask that selects p nodes.
        values: the fixed values, (p,) or (p, k).
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        rtol: the relative tolerance, as in `solve`. Default 1e-8.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        (n,) or (n, k) values, which are 0 on a component with no fixed node.

    >>> harmonic(Graph.from_edges([0, 1], [1, 2], [1.0, 3.0]), [0, 2], [0, 1])
    tensor([0.0000, 0.7500, 1.0000], dtype=torch.float64)
    """
    graph_input, _ = normalize_weights(GraphInput.from_input(g, weight))
    graph, conductance = graph_input.graph, graph_input.weight.double()
    is_fixed, boundary = _create_boundary(graph_input, nodes, values)
    num_columns = get_column_count(weight=conductance, values=boundary)
    if num_columns is not None:
        boundary = as_block(boundary).expand(-1, num_columns)

    # An edge to a fixed node becomes a shift and a source at its other end.
    is_endpoint_fixed = is_fixed[graph.edges]
    side, edge = (is_endpoint_fixed.flip(0) & ~is_endpoint_fixed).nonzero().T
    free_nodes = Segments(graph.edges[side, edge], graph.num_nodes)
    fixed_node, cut_weight = graph.edges[1 - side, edge], conductance[edge]
    unit = _compute_boundary_units(graph, conductance, boundary)
    factor = cut_weight if cut_weight.ndim == 2 else broadcast_rows(cut_weight, boundary)
    shift, b = free_nodes.sum(cut_weight), free_nodes.sum(factor * (boundary / unit)[fixed_node])
    interior_weight = conductance * broadcast_rows(~is_endpoint_fixed.any(0), conductance)
    x = LaplacianOperator(graph, interior_weight, shift).solve(b, rtol, callback).x
    return cast_result(x * unit + boundary, graph_input.get_result_dtype(values), "the solution")


def _compute_boundary_units(graph: Graph, weight: Tensor, boundary: Tensor) -> Tensor | float:
    """Return divisors of `boundary`, by component, that keep weight * `boundary` within float64."""
    minimum, maximum = call_detached(compute_positive_range, reduce_vmap_by_maximum(boundary).abs())
    if SAFE_RANGE[0] <= minimum and maximum <= SAFE_RANGE[1]:
        return 1.0
    operator = LaplacianOperator(graph, weight)
    sums = operator.sum_components(operator.to_block(boundary.detach().abs()))
    return operator.from_block(round_to_power_of_two(sums)).view_as(boundary)


def _have_same_edges(first: Graph, second: Graph) -> bool:
    same_edges = first.edges is second.edges or first.edges.equal(second.edges)
    return same_edges and first.num_nodes == second.num_nodes


def _create_boundary(graph_input: GraphInput, nodes: Any, values: Any) -> tuple[Tensor, Tensor]:
    """Return the mask of fixed nodes, and float64 node values that are 0 on the others."""
    size, index = graph_input.graph.num_nodes, graph_input.resolve_nodes(nodes, "nodes")
    if index.dtype == torch.bool and index.shape == (size,):
        index = index.nonzero()[:, 0]
    if index.ndim != 1 or index.dtype == torch.bool:
        raise InputError(
            f"nodes must be a list of nodes or a mask of shape ({size},), got shape "
            f"{tuple(index.shape)}"
        )
    fixed_values = check_node_data(graph_input, values, "values", len(index)).double()
    count = index.bincount(minlength=size)
    boundary = fixed_values.new_zeros(size, *fixed_values.shape[1:])
    boundary[index] = fixed_values.detach()
    differs = reduce_vmap_by_maximum(boundary[index] - fixed_values) != 0
    if differs.any():
        node = graph_input.graph.labels[int(index[find_first_row(differs)])]
        raise InputError(f"node {node!r} is fixed to two different values; list it once")
    # Duplicates split the gradient. Splitting the value would round it.
    gradient_term = fixed_values - fixed_values.detach()
    gradient_term = gradient_term / broadcast_rows(count[index], fixed_values)
    return count > 0, boundary.index_add(0, index, gradient_term)


def _replace_weights(
    graph_input: GraphInput, weight: Any, *, check_values: bool = True
) -> GraphInput:
    """Return `graph_input` with `weight`, or else with the current values of its own weights."""
    arc_map, has_weight = graph_input.arc_map, not (weight is None or isinstance(weight, str))
    if arc_map is None:
        weight = weight if has_weight else None
        return GraphInput.from_input(graph_input.graph, weight, check_values=check_values)
    arcs = GraphInput.from_input(Graph.from_edge_list(arc_map.arcs), weight)
    merged = arc_map.merge_weights(arcs.weight, None)
    return replace(graph_input, weight=merged, floating=arcs.floating, arc_weight=arcs.weight)


def _check_guess(graph_input: GraphInput, x0: Any) -> Tensor | None:
    return None if x0 is None else check_node_data(graph_input, x0, "x0")


def check_shift(graph_input: GraphInput, shift: Any) -> Tensor | None:
    if shift is None:
        return None
    values = graph_input.convert_argument(shift, "shift")
    values = values.expand(graph_input.graph.num_nodes) if values.ndim == 0 else values
    is_negative = check_node_data(graph_input, values, "shift") < 0
    if is_negative.any():
        raise InputError(
            f"shift is negative at node {find_first_row(is_negative)}; the solver needs a "
            "diagonally dominant matrix, whose row sums are 0 or more"
        )
    return values

"""The heat kernel, PageRank and the lazy walk."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from torchflow.diffusion import methods
from torchflow.diffusion.blocks import DiffusionBlock
from torchflow.diffusion.directed import DirectedWalk, ReversibleWalk
from torchflow.diffusion.normalized_laplacian import (
    DiffusionNormalization,
    NormalizedLaplacian,
    WalkNormalization,
)
from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.entry_point import entry_point
from torchflow.errors import InputError
from torchflow.graph import FlowProblem, Graph, GraphInput, converters
from torchflow.graph.arcs import AsymmetricInputError
from torchflow.graph.matrices import extract_triangle
from torchflow.linalg.resolvent import MAX_RELAXED_TOLERANCE, RESIDUAL_FLOOR
from torchflow.progress import Callback
from torchflow.torch_compat import is_autograd_active
from torchflow.validation import check_choice, check_count, check_tolerance


@entry_point
def heat_kernel(
    g: Any,
    x: Any,
    t: Any,
    *,
    weight: Any = None,
    normalization: DiffusionNormalization = None,
    rtol: float = 1e-8,
    callback: Callback | None = None,
) -> Tensor:
    """Return exp(-tL) x, differentiable in `x`, `t` and the weights.

    It is a Chebyshev expansion in L, of a degree that grows as √t. For long times it is one in
    (I + γL)⁻¹, which takes about 25 solves for any t.

    Args:
        g: a `Graph`, or any input that converts to one.
        x: node values, (n,) or (n, k).
        t: a time from 0 to `inf`; or a list or vector of p times, which share the work; or a
            (p, k) matrix, whose column j has the times of column j of `x`.
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        normalization: None for L = D - A, "symmetric" for I - D^-½ A D^-½, "random_walk" for
            I - A D⁻¹, or "row_stochastic" for I - D⁻¹ A. An isolated node keeps its value under
            each. Default None.
        rtol: bounds the error of each column on each component, relative to x there: in the
            2-norm, for "random_walk" in the 1-norm, and for "row_stochastic" in the maximum norm.
            Default 1e-8.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        (n,) or (n, k) values, with a leading axis for p times.

    >>> heat_kernel(Graph.from_edges([0], [1]), [1, 0], math.log(2) / 2)
    tensor([0.7500, 0.2500], dtype=torch.float64)
    """
    graph_input, rtol = GraphInput.from_input(g, weight), check_tolerance(rtol, "rtol")
    block = DiffusionBlock.from_input(graph_input, x, t, "t", math.inf)
    laplacian = create_laplacian(graph_input, normalization)
    result = block.run_tasks(methods.create_heat_tasks(laplacian, block.parameters, rtol), callback)
    return block.restore_shape(block.clamp_negative_errors(result))


@entry_point
def pagerank(
    g: Any,
    x: Any,
    *,
    restart: Any = 0.15,
    weight: Any = None,
    normalization: DiffusionNormalization = "random_walk",
    rtol: float = 1e-8,
    callback: Callback | None = None,
) -> Tensor:
    """Return the p with p = restart x + (1 - restart) A D⁻¹ p, differentiable in all three.

    On an undirected graph it is a Chebyshev expansion that stops when its error bound meets `rtol`,
    or for a small `restart` a solve. On a directed graph it iterates until the residual does.

    Args:
        g: a `Graph`, or arcs: an `edge_index`, a sparse matrix, a `DiGraph` or a PyG graph. A node
            of a directed graph with no outgoing arc sends its mass to `x`, as in NetworkX.
        x: the restart distribution, (n,) or (n, k).
        restart: a probability, a list of p, or a (p, k) matrix as in `heat_kernel`. On an
            undirected graph, 0 gives the stationary limit. Default 0.15.
        weight: (m,) or (m, k) weights that replace those of the edges or arcs. Default None.
        normalization: as in `heat_kernel`; I - L replaces A D⁻¹. A directed graph needs one other
            than None. Default "random_walk".
        rtol: the relative error, as in `heat_kernel`. Default 1e-8.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        (n,) or (n, k) values, with a leading axis for p restarts.

    >>> pagerank(Graph.from_edges([0], [1]), [1, 0], restart=0.5)
    tensor([0.6667, 0.3333], dtype=torch.float64)
    """
    graph_input = _read_walk_input(g, weight) if normalization else GraphInput.from_input(g, weight)
    return compute_pagerank(graph_input, x, restart, normalization, rtol, callback)


def compute_pagerank(
    graph_input: GraphInput,
    x: Any,
    restart: Any,
    normalization: DiffusionNormalization,
    rtol: float,
    callback: Callback | None = None,
    *,
    drops_mass: bool = False,
) -> Tensor:
    """Return `pagerank`. With `drops_mass`, no node keeps or redistributes a value, as in APPNP."""
    check_choice(normalization, "normalization", WalkNormalization, optional=True)
    rtol = check_tolerance(rtol, "rtol")
    block = DiffusionBlock.from_input(graph_input, x, restart, "restart", 1)
    restarts, indices = block.parameters, list(range(len(block.parameters.values)))
    min_restart = RESIDUAL_FLOOR / 2 / max(rtol, MAX_RELAXED_TOLERANCE)
    limit = f"restart must be at least {min_restart:.0e} at rtol={rtol:g}"
    is_beyond_limit = min(restarts.values) < 0.999 * min_restart
    walk = _create_walk(graph_input, normalization, limit if is_beyond_limit else None)
    if isinstance(walk, DirectedWalk):
        run = partial(walk.compute_pagerank, restarts.select_tensor(indices), rtol, drops_mass)
        result = block.clamp_negative_errors(block.run_tasks([(indices, run)], callback))
        return block.restore_shape(result)
    result = block.run_tasks(methods.create_pagerank_tasks(walk, restarts, rtol), callback)
    result = block.clamp_negative_errors(result)
    if drops_mass and normalization:
        result = result * restarts.select_tensor(indices).mT.where(walk.is_isolated[:, None], 1)
    return block.restore_shape(result)


@entry_point
def lazy_walk(
    g: Any,
    x: Any,
    steps: int,
    *,
    weight: Any = None,
    normalization: WalkNormalization = "random_walk",
    rtol: float = 1e-8,
    callback: Callback | None = None,
) -> Tensor:
    """Return ((I + A D⁻¹) / 2)^steps x, differentiable in `x` and the weights.

    Args:
        g: a `Graph`, or arcs as in `pagerank`. A node with no outgoing arc keeps its mass.
        x: node values, (n,) or (n, k).
        steps: the number of steps, >= 0. Up to 100 are exact, and more meet `rtol`. A directed
            graph takes every step, and at most a million.
        weight: (m,) or (m, k) weights that replace those of the edges or arcs. Default None.
        normalization: as in `pagerank`, but not None. Default "random_walk".
        rtol: the relative error, as in `heat_kernel`. Default 1e-8.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        (n,) or (n, k) values.

    >>> lazy_walk(Graph.from_edges([0, 1], [1, 2]), [1, 0, 0], 2)
    tensor([0.3750, 0.5000, 0.1250], dtype=torch.float64)
    """
    check_choice(normalization, "normalization", WalkNormalization)
    graph_input, rtol = _read_walk_input(g, weight), check_tolerance(rtol, "rtol")
    steps = check_count(steps, "steps", maximum=methods.MAX_STEPS)
    block = DiffusionBlock.from_input(graph_input, x)
    if lists_arcs(graph_input) and steps <= methods.MAX_EXACT_STEPS:
        walk: DirectedWalk | NormalizedLaplacian = DirectedWalk(graph_input, normalization)
    else:
        limit = f"steps must be at most {methods.MAX_POWERS}"
        walk = _create_walk(
            graph_input, normalization, limit if steps > methods.MAX_POWERS else None
        )
    if isinstance(walk, DirectedWalk):
        task: methods.Task = [0], partial(walk.apply_lazy_steps, steps)
    else:
        task = methods.create_lazy_walk_task(walk, steps, rtol)
    return block.restore_shape(block.clamp_negative_errors(block.run_tasks([task], callback)))


def read_arcs(g: Any, weight: Any) -> GraphInput:
    """Return the input of a walk, in which arcs are not paired."""
    if isinstance(g, FlowProblem):
        raise InputError("a walk takes a Graph or arcs, not a FlowProblem; pass its graph")
    if weight is not None and (converters.is_scipy(g) or converters.is_sparse(g)):
        with suppress(AsymmetricInputError):  # a symmetric matrix has a weight for each edge
            return GraphInput.from_input(g, weight)
    return GraphInput.from_input(g, weight, directed=True)


def _read_walk_input(g: Any, weight: Any) -> GraphInput:
    """Return `read_arcs`, or the edges of a large SciPy matrix that one pass proves symmetric."""
    triangle = extract_triangle(g)
    return read_arcs(Graph.from_edge_list(triangle[0]) if triangle else g, weight)


def lists_arcs(graph_input: GraphInput) -> bool:
    return graph_input.reverse is not None


def create_laplacian(
    graph_input: GraphInput, normalization: DiffusionNormalization
) -> NormalizedLaplacian:
    check_choice(normalization, "normalization", WalkNormalization, optional=True)
    operator = LaplacianOperator(graph_input.graph, graph_input.weight)
    if normalization == "row_stochastic":
        return NormalizedLaplacian(operator, "random_walk", transposed=True)
    return NormalizedLaplacian(operator, normalization)


def _create_walk(
    graph_input: GraphInput, normalization: DiffusionNormalization, exceeded_limit: str | None
) -> DirectedWalk | NormalizedLaplacian:
    """Return the Laplacian, whose methods are faster, unless the input is a directed graph.

    If the call has an `exceeded_limit` of directed graphs, opposite arcs need only agree to 1e-5.
    """
    if not (normalization and lists_arcs(graph_input)):
        return create_laplacian(graph_input, normalization)
    walk = DirectedWalk(graph_input, normalization)
    is_digraph = graph_input.by_label
    if not exceeded_limit and (is_digraph or not walk.is_symmetric()):
        return walk
    try:
        edges = GraphInput.from_paired_arcs(walk.arc_map, graph_input.weight, graph_input.floating)
    except AsymmetricInputError as error:
        raise InputError(f"on a directed graph {exceeded_limit}, and {error}") from None
    if not is_autograd_active(graph_input.weight):
        return create_laplacian(edges, normalization)
    return ReversibleWalk(LaplacianOperator(edges.graph, edges.weight), walk)

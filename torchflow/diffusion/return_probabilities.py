"""The probability that a random walk is back at its start, after each number of steps."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.diffusion.directed import DirectedWalk, scale_weights
from torchflow.diffusion.neighborhoods import Neighborhoods, iterate_neighborhoods
from torchflow.diffusion.polynomial import Report, ignore_progress
from torchflow.diffusion.walks import lists_arcs, read_arcs
from torchflow.dispatch import Target, select_target
from torchflow.entry_point import entry_point
from torchflow.graph import GraphInput
from torchflow.kernels import Segments
from torchflow.linalg.sparse_operator import SparseOperator, backpropagate_by_recomputing
from torchflow.progress import Callback, Progress
from torchflow.torch_compat import are_kernel_inputs, call_detached, is_transform_active
from torchflow.validation import check_count

MAX_STEPS = 10**6
MAX_DENSE_WORK = 2**24  # n³ times the steps, below which dense powers are fastest


@entry_point
def compute_return_probabilities(
    g: Any, num_steps: int, *, weight: Any = None, callback: Callback | None = None
) -> Tensor:
    """Return the diagonals of (A D⁻¹)ʲ for j = 1..num_steps, differentiable in the weights.

    They are exact up to rounding. The work for a node is `num_steps` products on the nodes within
    `num_steps / 2` arcs of it, so it is linear for meshes and for batches of small graphs.

    Args:
        g: a `Graph`, in which an isolated node has probability 1; or arcs as in `pagerank`, where a
            walk ends at a node with no outgoing arc.
        num_steps: the length of the longest walk, from 1 to a million.
        weight: (m,) or (m, k) weights that replace those of the edges or arcs. Default None.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        (n, num_steps) probabilities, or (n, num_steps, k) for k columns of weights.

    >>> compute_return_probabilities(Graph.from_edges([0, 1], [1, 2]), 2)
    tensor([[0.0000, 0.5000],
            [0.0000, 1.0000],
            [0.0000, 0.5000]], dtype=torch.float64)
    """
    num_steps = check_count(num_steps, "num_steps", 1, MAX_STEPS)
    if (
        weight is None
        and not callback
        and (array := _count_molecule_arcs(g, num_steps)) is not None
    ):
        diagonals = _compute_power_diagonals(array, num_steps, False, np)
        return torch.from_numpy(diagonals).to(torch.get_default_dtype()).contiguous()
    graph_input, counter = read_arcs(g, weight), count(1)
    arcs = graph_input if lists_arcs(graph_input) else _list_both_directions(graph_input)

    def report_progress(fraction: float) -> None:
        if callback:
            callback(Progress(next(counter), fraction))

    if arcs.weight.ndim == 1 and arcs.graph.num_nodes**3 * num_steps <= MAX_DENSE_WORK:
        result = _compute_by_dense_powers(arcs, num_steps, arcs is not graph_input)
        report_progress(1.0)
    else:
        walk = DirectedWalk(arcs, "random_walk")
        operator = walk.create_operator(torch.zeros_like(walk.is_dangling))
        arguments = operator, walk.batch.node_problems, num_steps, report_progress
        if is_transform_active(operator.values):
            result = _compute_by_products(operator.values, *arguments)
        else:
            result = _ReturnFunction.apply(operator.values, *arguments)
        result = result if arcs is graph_input else result + walk.is_dangling[:, None]
        result = walk.batch.unstack(result)
    return result.to(graph_input.get_result_dtype()).contiguous()


def _count_molecule_arcs(g: Any, num_steps: int) -> np.ndarray | None:
    """Return the adjacency matrix if `g` is a small, valid and unweighted PyG graph on the CPU.

    A transform sees one such graph at a time, and `GraphInput` would take half of the call.
    """
    edge_index = getattr(g, "edge_index", None)
    if type(edge_index) is not Tensor or not select_target(edge_index.device, 0).is_cpu:
        return None
    if any(getattr(g, name, None) is not None for name in ("edge_weight", "batch")):
        return None
    n, shape = g.num_nodes, edge_index.shape
    is_valid = edge_index.dtype == torch.int64 and len(shape) == 2 and shape[0] == 2 and shape[1]
    if not (is_valid and isinstance(n, int) and n**3 * num_steps <= MAX_DENSE_WORK):
        return None
    arcs = edge_index.numpy()
    if arcs.view(np.uint64).max() >= n:  # or negative
        return None
    return np.bincount(arcs[0] * n + arcs[1], minlength=n * n).reshape(n, n)


def _list_both_directions(edges: GraphInput) -> GraphInput:
    """Return two arcs for each edge. The second arc of a loop has weight 0."""
    graph, (u, v) = edges.graph, edges.graph.edges
    is_link = u != v if edges.weight.ndim == 1 else (u != v)[:, None]
    weight = torch.cat((edges.weight, edges.weight * is_link))
    both = graph.with_fields(edges=torch.cat((graph.edges, graph.edges.flip(0)), 1), weight=weight)
    return replace(edges, graph=both, weight=weight, arc_map=None)


def _compute_by_dense_powers(arcs: GraphInput, num_steps: int, is_undirected: bool) -> Tensor:
    n, weight, edges = arcs.graph.num_nodes, scale_weights(arcs.weight), arcs.graph.edges
    if select_target(weight.device, 0).is_cpu and are_kernel_inputs(weight):
        # On one molecule the time is all overhead, and NumPy's is a quarter of torch's.
        tails, heads = edges.numpy()
        array = np.bincount(tails * n + heads, weight.detach().numpy(), n * n).reshape(n, n)
        return torch.from_numpy(_compute_power_diagonals(array, num_steps, is_undirected, np))
    matrix = weight.new_zeros(n * n).index_add(0, edges[0] * n + edges[1], weight).view(n, n)
    return _compute_power_diagonals(matrix, num_steps, is_undirected, torch)


def _compute_power_diagonals(matrix: Any, num_steps: int, is_undirected: bool, module: Any) -> Any:
    """Double the number of known powers up to half of `num_steps`, and multiply those in pairs."""
    degree = matrix.sum(1)[:, None]
    is_dangling = degree == 0
    powers, half = (matrix / (degree + is_dangling))[None], (num_steps + 1) // 2
    while len(powers) < half:
        powers = module.concatenate((powers, powers[: half - len(powers)] @ powers[-1]))
    later = module.einsum("pij,ji->ip", powers[: num_steps - half], powers[-1])
    result = module.concatenate((powers.diagonal(0, 1, 2).T, later), 1)
    return result + is_dangling if is_undirected else result


def _iterate_neighborhoods(
    operator: SparseOperator, graphs: Segments, num_steps: int
) -> Iterator[tuple[Neighborhoods, float]]:
    iterator = iterate_neighborhoods(operator, graphs, num_steps // 2)
    while item := call_detached(lambda _: next(iterator, None), operator.diagonal):
        yield item


def _compute_by_products(
    values: Tensor, operator: SparseOperator, graphs: Segments, num_steps: int, report: Report
) -> Tensor:
    result = values[:0].sum().repeat(len(operator.diagonal), num_steps)
    for neighborhoods, fraction in _iterate_neighborhoods(operator, graphs, num_steps):
        result = result + neighborhoods.compute_diagonals(values, num_steps)
        report(fraction)
    return result


def _is_compiled(operator: SparseOperator) -> bool:
    element_count = len(operator.values) * len(operator.diagonal)
    return select_target(operator.values.device, element_count) is Target.CPU_COMPILED


class _ReturnFunction(torch.autograd.Function):
    """Saves only the matrix. `backward` repeats the walks, one neighbourhood at a time."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, *arguments: Any) -> Tensor:
        *ctx.arguments, report = arguments
        operator, _, num_steps = ctx.arguments
        ctx.save_for_backward(values)
        if not _is_compiled(operator):
            return _compute_by_products(values, *arguments)
        from torchflow.diffusion._numba import closed_walks

        return closed_walks.compute_diagonals(operator, num_steps, report).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (values,), (operator, graphs, num_steps) = ctx.saved_tensors, ctx.arguments
        if torch.is_grad_enabled() or not are_kernel_inputs(gradient):
            arguments = operator, graphs, num_steps, ignore_progress
            (total,) = backpropagate_by_recomputing(
                lambda values: _compute_by_products(values, *arguments), [values], gradient
            )
        elif _is_compiled(operator):
            from torchflow.diffusion._numba import closed_walks

            total = closed_walks.compute_gradient(operator, gradient)
        else:
            total = torch.zeros_like(values)
            for neighborhoods, _ in _iterate_neighborhoods(*ctx.arguments):
                compute = partial(neighborhoods.compute_diagonals, num_steps=num_steps)
                total = total + backpropagate_by_recomputing(compute, [values], gradient)[0]
        return total, None, None, None, None

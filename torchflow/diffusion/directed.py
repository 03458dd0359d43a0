"""Walks that follow arcs, each with its own weight."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.diffusion.methods import MAX_EXACT_STEPS, create_monomial
from torchflow.diffusion.normalized_laplacian import (
    MIN_TOLERANCE,
    NormalizedLaplacian,
    Resolvent,
    WalkNormalization,
)
from torchflow.diffusion.polynomial import Report, apply_polynomials, ignore_progress
from torchflow.electrical.laplacian_operator import LaplacianOperator, get_column_count
from torchflow.errors import InputError
from torchflow.graph import GraphInput
from torchflow.graph.arcs import ArcToEdgeMap
from torchflow.graph.batch import GraphBatch
from torchflow.kernels import Segments
from torchflow.linalg.resolvent import ComponentNorm, Solve, apply_resolvent, solve_contraction
from torchflow.linalg.sparse_operator import SparseOperator, gather, group_entries
from torchflow.torch_compat import (
    call_detached,
    call_with_checkpoint,
    is_autograd_active,
    reduce_vmap_by_maximum,
)

MAX_UNSCALED_WEIGHT, WEIGHT_SCALE = 2.0**950, 2.0**-64  # so that degrees are finite
MAX_CANCELLATION = 1e6  # in the sum of a signed restart distribution


class Arcs(NamedTuple):
    """Arcs with a node count, under the names that `GraphInput` reads from a PyG graph."""

    edge_index: Tensor
    edge_weight: Tensor | None
    num_nodes: int
    batch: Tensor | None = None


class DirectedWalk:
    """The matrix W in which entry (v, u) is the normalized weight of the arcs from u to v.

    "random_walk" divides by the weight that leaves u, "row_stochastic" by the weight that enters v,
    and "symmetric" by the geometric mean of the weights that enter each. With weight columns, the
    nodes are those of `batch`.
    """

    def __init__(self, arcs: GraphInput, normalization: WalkNormalization) -> None:
        self.arcs, self.normalization = arcs, normalization
        self.batch = GraphBatch(arcs.graph, get_column_count(weight=arcs.weight))
        self.weight = self.batch.stack(scale_weights(arcs.weight))
        self.degree = self._sum_weights(self.weight, end=int(normalization != "random_walk"))
        self.is_dangling = self.degree == 0

    def _sum_weights(self, weight: Tensor, end: int) -> Tensor:
        nodes = self.batch.edges[end]
        return weight.new_zeros(self.batch.num_nodes).index_add(0, nodes, weight)

    @cached_property
    def _mass(self) -> Tensor:
        return self.degree.masked_fill(self.is_dangling, 1)

    def create_operator(self, keeps_value: Tensor) -> SparseOperator:
        """Return W plus a 1 on the diagonal for the nodes of the mask `keeps_value`."""
        tails, heads = self.batch.edges
        if self.normalization == "symmetric":
            scale = self._mass.rsqrt().masked_fill(self.is_dangling, 0)
            values = self.weight * gather(scale, tails) * gather(scale, heads)
        else:
            nodes = tails if self.normalization == "random_walk" else heads
            values = self.weight / gather(self._mass, nodes)
        group = partial(group_entries, size=self.batch.num_nodes)
        pattern = call_detached(group, heads, tails)
        return SparseOperator(pattern, gather(values, pattern.edge), keeps_value.double())

    @cached_property
    def arc_map(self) -> ArcToEdgeMap:
        graph = self.arcs.graph
        return call_detached(
            lambda edges: ArcToEdgeMap.from_arcs(graph.with_fields(edges=edges)), graph.edges
        )

    def is_symmetric(self) -> bool:
        """Return whether each arc has an opposite, and their weights are equal."""
        weight, degree = self.weight.detach(), self.degree.detach()
        other_degree = self._sum_weights(weight, end=int(self.normalization == "random_walk"))
        if ((degree - other_degree).abs() > 1e-9 * degree).any():  # which costs less than pairing
            return False
        forward, backward = self.arc_map.sum_by_direction(self.arcs.weight.detach().double())
        is_unequal = forward != backward
        is_unequal = is_unequal.any(1) if is_unequal.ndim == 2 else is_unequal
        u, v = self.arc_map.edges
        return not (is_unequal & (u != v)).any()

    def find_undirected_isolated_nodes(self) -> Tensor:
        """Return the mask of the isolated nodes in graphs whose arcs all have opposites."""
        is_isolated = self.is_dangling & (self._sum_weights(self.weight.detach(), end=1) == 0)
        if self.arcs.by_label or not is_isolated.any():  # a NetworkX `DiGraph` is directed
            return torch.zeros_like(is_isolated)
        (u, v), graphs = self.arc_map.edges, GraphBatch(self.arcs.graph).node_problems
        unpaired_counts = graphs.select(u).sum(((self.arc_map.count[1] == 0) & (u != v)).long())
        return is_isolated & self.batch.stack(graphs.broadcast(unpaired_counts == 0))

    def apply_lazy_steps(self, steps: int, x: Tensor, report: Report) -> Tensor:
        """Return ((I + W) / 2)^steps x as (1, n, k). A dangling node keeps its value."""
        walk = self.create_operator(self.is_dangling)
        lazy = replace(walk, values=walk.values / 2, diagonal=(walk.diagonal + 1) / 2)

        def advance_walk(block: Tensor, count: int, report: Report = ignore_progress) -> Tensor:
            monomial = create_monomial(count, block)
            return apply_polynomials(lazy, block, monomial, report, chebyshev=False)

        if steps <= MAX_EXACT_STEPS or not is_autograd_active(lazy.values):
            return advance_walk(x, steps, report)
        # The weights' gradient needs every step, so segments of them are recomputed.
        length = max(MAX_EXACT_STEPS, math.isqrt(steps))
        for first in range(0, steps, length):
            x = call_with_checkpoint(advance_walk, x, min(length, steps - first), like=lazy.values)[
                0
            ]
            report(min(1, (first + length) / steps))
        return x[None]

    def compute_pagerank(
        self, restart: Tensor, rtol: float, drops_mass: bool, x: Tensor, report: Report
    ) -> Tensor:
        """Return PageRank as (p, n, k), for a positive (p, 1, 1) or (1, k, 1) `restart`.

        With `drops_mass`, the row and the column of a dangling node stay as they are in W.
        """
        redistributes = self.normalization == "random_walk" and not drops_mass
        keeps_value = self.is_dangling & (not drops_mass)
        if redistributes:
            keeps_value = self.find_undirected_isolated_nodes()
        operator, count = self.create_operator(keeps_value), len(restart)
        if count > 1:
            x, restart = x.repeat(1, count), restart.repeat_interleave(x.shape[1], 0)
        restart = restart.flatten()
        solve = partial(self._solve_pagerank, operator, x, restart, report)
        y = solve(rtol / 4)
        if redistributes and (is_leaking := self.is_dangling & ~keeps_value).any():
            y = self._restore_mass(x, y, is_leaking, lambda factor: solve(rtol / 4 / factor))
        return y.unflatten(1, (count, y.shape[1] // count)).movedim(1, 0)

    def _solve_pagerank(
        self, operator: SparseOperator, x: Tensor, restart: Tensor, report: Report, rtol: float
    ) -> Tensor:
        reports, norm = [report], self._norm

        def solve_block(block: Tensor, restart: Tensor, transpose: bool) -> Tensor:
            arguments = block, restart, norm.get_dual() if transpose else norm
            report = reports.pop() if reports else ignore_progress  # only the forward pass reports
            matrix = operator.get_matrix(transpose)
            return solve_contraction(matrix, *arguments, max(rtol, MIN_TOLERANCE), report)

        return apply_resolvent(operator, x, restart, solve_block)

    @cached_property
    def _norm(self) -> ComponentNorm:
        """The norm in which ‖W‖ ≤ 1, on each weakly connected component."""

        def create_norm(edges: Tensor, weight: Tensor, mass: Tensor) -> ComponentNorm:
            backend = kernels.select_backend(edges.device, edges.numel())
            # An arc of weight 0 separates the values, and only its own gradient crosses it.
            components = backend.label_edge_components(edges, weight, len(mass))
            scale = mass.rsqrt()[:, None] if self.normalization == "symmetric" else None
            is_maximum = self.normalization != "random_walk"
            return ComponentNorm(components, is_maximum, scale)

        return call_detached(create_norm, self.batch.edges, self.weight, self._mass)

    def _restore_mass(
        self, x: Tensor, y: Tensor, is_leaking: Tensor, solve_finer: Callable[[float], Tensor]
    ) -> Tensor:
        """Scale `y` to the sum of `x` on each graph, which sends the dangling mass to `x`."""
        graphs: Segments = self.batch.node_problems
        magnitude = graphs.sum(y.detach().abs())
        has_leak = graphs.sum(is_leaking.long())[:, None] > 0
        is_scaled, total = has_leak & (magnitude > 0), graphs.sum(x)
        cancellation = torch.maximum(
            magnitude / graphs.sum(y.detach()).abs(), graphs.sum(x.detach().abs()) / total.abs()
        )
        cancellation = cancellation.detach().where(is_scaled, 1)
        factor = float(reduce_vmap_by_maximum(cancellation.max())) if y.numel() else 1.0
        if factor > MAX_CANCELLATION:
            raise InputError(
                "a column of x, or of its walk, sums to 0 on a graph with a node that has no "
                "outgoing arc, so x is no distribution for that node's mass; pass non-negative x, "
                'give the node a loop, or use normalization="row_stochastic"'
            )
        y = solve_finer(factor**2) if factor > 1.5 else y
        return y * graphs.broadcast(total.where(is_scaled, 1) / graphs.sum(y).where(is_scaled, 1))


class ReversibleWalk(NormalizedLaplacian):
    """N = I - W for symmetric arcs: the undirected methods, with a derivative for each arc."""

    def __init__(self, operator: LaplacianOperator, walk: DirectedWalk) -> None:
        is_transposed = walk.normalization == "row_stochastic"
        normalization: Any = "random_walk" if is_transposed else walk.normalization
        super().__init__(operator, normalization, is_transposed)
        self._walk = walk.create_operator(walk.is_dangling)

    def create_affine_operator(self, scale: float, offset: float) -> SparseOperator:
        diagonal = scale * (1 - self._walk.diagonal) + offset
        return replace(self._walk, values=-scale * self._walk.values, diagonal=diagonal)

    def create_resolvent(
        self, rate: Tensor, rtol: float, report: Report | None = None
    ) -> Resolvent:
        def create_solver(weight: Tensor, shift: Tensor, rate: Tensor) -> Solve:
            operator = self.operator.with_values(weight, shift)
            laplacian = NormalizedLaplacian(operator, self.normalization, self.transposed)
            solve = laplacian.create_resolvent(rate, rtol, report)
            return lambda block, _, transpose: solve(block, transpose)

        solve = call_detached(create_solver, self.operator.weight, self.operator.shift, rate)
        restart = rate / (1 + rate)
        return lambda x: apply_resolvent(self._walk, x, restart[None], solve)


def scale_weights(weight: Tensor) -> Tensor:
    """Return `weight` in float64, reduced by a power of two if a sum of it could overflow."""
    if weight.dtype != torch.float64 or not weight.numel():
        return weight.double()
    return weight * torch.where(weight.detach().max() > MAX_UNSCALED_WEIGHT, WEIGHT_SCALE, 1.0)

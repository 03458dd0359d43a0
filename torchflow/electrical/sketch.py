"""Random projections of the resistance metric.

With q a random sign on each edge, z = L⁺BᵀW^½q has E[zzᵀ] = L⁺. So the mean of (bᵀz)² over a few
solves estimates every bᵀL⁺b at once (Spielman and Srivastava, arXiv 0803.0929).

Most of a resistance is local, and need not be sampled. For any potentials φ,

    bᵀL⁺b = (2b - Lφ)ᵀφ + E[(bᵀz - φᵀLz)²].

We take the optimal φ that is 0 outside the pair's nodes. Only the second term is then sampled,
and the error shrinks by that term's fraction of the total.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from torchflow.dispatch import Target, select_target, set_context
from torchflow.electrical.component_batches import RTOL, ComponentBatch
from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.errors import ConvergenceError, InputError
from torchflow.graph.arcs import ArcToEdgeMap
from torchflow.graph.edge_list import EdgeList
from torchflow.kernels import select_backend
from torchflow.kernels.incidence import compute_relaxed_squares, sum_signed_flows
from torchflow.linalg.compensated import EPSILON
from torchflow.linalg.refinement import WEIGHT_RATIO_HINT
from torchflow.linalg.scaling import compute_positive_range
from torchflow.linalg.single_pass_solver import SinglePassSolver
from torchflow.torch_compat import call_detached, call_with_checkpoint, is_autograd_active
from torchflow.validation import check_count, check_seed, check_tolerance

FAILURE_PROBABILITY = 0.01  # that any estimate's error exceeds `eps`
BLOCK_WIDTH = 32  # projections in one solve; each takes a bit of one random number
MAX_PROJECTIONS = 2**31 - 1
MIN_ROOT_RATIO = 1e-8  # √(min / max weight), below which rounding is checked
MAX_ROUNDING = 1e-3
SOLVER_ERROR = 0.05  # the solver's tolerance, relative to the error of the projections

SumSquares = Callable[[Tensor, Tensor], Tensor]
BlockMap = Callable[[Callable[[range], Tensor], Iterable[range]], Iterator[Tensor]]
_block_map: ContextVar[BlockMap] = ContextVar("block_map", default=map)


@dataclass(frozen=True)
class Sketch:
    """An estimator with `num_projections` projections, or fewer once all values meet `eps`."""

    num_projections: int
    seed: int
    eps: float | None = None
    num_values: int = 1

    @classmethod
    def from_options(
        cls, eps: float | None, projections: int | None, seed: int, num_values: int
    ) -> Self | None:
        """Return the sketch for `num_values` estimates, or None for exact values."""
        seed = check_seed(seed)
        if projections is not None:
            if eps is not None:
                raise InputError("eps sets the number of projections; pass only one of the two")
            return cls(check_count(projections, "projections", 1, MAX_PROJECTIONS), seed)
        if eps is None:
            return None
        eps = check_tolerance(eps, "eps")
        # Half of the failure probability is for this count, and half for early stopping.
        return cls(_count_required_projections(eps, 2 * num_values), seed, eps, num_values)

    def estimate_resistances(self, batch: ComponentBatch, endpoints: Tensor) -> Tensor:
        """Estimate the resistances between the (2, p) slots `endpoints`."""
        operator = batch.operator
        degree = operator.compute_degrees()[endpoints]
        pair_weight = sum_pair_weights(
            batch.edges,
            operator.weight,
            batch.padded.size,
            None if endpoints is batch.edges else endpoints,
        )
        other_weight = (degree - pair_weight).clamp(min=1e-16 * degree)
        ratio = other_weight / other_weight.flip(0)
        gains = (endpoints[0] != endpoints[1]) / (degree + pair_weight * ratio)
        sum_squares = partial(compute_relaxed_squares, endpoints, gains)
        return self._estimate_resistances(batch, gains.sum(0), sum_squares)

    def estimate_diagonal(self, batch: ComponentBatch) -> Tensor:
        """Estimate the diagonal of L⁺ at the nodes of `batch`."""
        padded, slots = batch.padded, batch.padded.slots
        gain = 1 / batch.operator.compute_degrees()[slots]
        exact_term = (1 - 2 / padded.sizes.double())[slots // padded.width] * gain
        return self._estimate_resistances(
            batch, exact_term, lambda z, y: (z[slots] - gain[:, None] * y[slots]).square().sum(1)
        )

    def _estimate_resistances(
        self, batch: ComponentBatch, exact_term: Tensor, sum_squares: SumSquares
    ) -> Tensor:
        """Return `exact_term` plus the mean of `sum_squares(z, Lz)` per projection."""
        operator = batch.operator
        # Small weights add little to the right-hand side, but need the same relative accuracy.
        min_weight, max_weight = call_detached(compute_positive_range, operator.weight)
        root_ratio = math.sqrt(min_weight / max_weight)
        rtol = max(RTOL, SOLVER_ERROR * root_ratio * math.sqrt(2 / max(32, self.num_projections)))
        solve = create_block_solver(operator, rtol, self.num_projections)
        root = compute_root_weights(operator)
        sample_currents = partial(sample_signed_currents, operator.edges, root, operator.num_nodes)

        def sample_block(columns: range) -> Tensor:
            z = solve(sample_currents(columns, self.seed))
            if root_ratio < MIN_ROOT_RATIO:
                _check_precision(operator, z)
            return sum_squares(z, operator.multiply(z))

        total, num_done = torch.zeros_like(exact_term), 0
        ranges = batch.iterate_column_ranges(self.num_projections, BLOCK_WIDTH)
        sample = partial(call_with_checkpoint, sample_block, like=operator.weight)
        for block_sum in map_blocks(sample, ranges):
            total, num_done = total + block_sum, min(num_done + BLOCK_WIDTH, self.num_projections)
            if self._is_converged(num_done, exact_term.detach(), total.detach()):
                break
        return exact_term + total / num_done

    def _is_converged(self, num_done: int, exact_term: Tensor, total: Tensor) -> bool:
        """Return whether `num_done` projections meet `eps`, given the size of the sampled term."""
        if self.eps is None:
            return False
        fraction = float((total / (num_done * exact_term + total)).nan_to_num(0.0).max())
        sample_eps = self.eps / (fraction + self.eps * (1 - fraction))
        num_tests = 2 * self.num_values * math.ceil(self.num_projections / BLOCK_WIDTH)
        return num_done >= _count_required_projections(sample_eps, num_tests)


def map_blocks(function: Callable[[range], Tensor], ranges: Iterable[range]) -> Iterator[Tensor]:
    """Apply `function` to each of `ranges`, in order."""
    return _block_map.get()(function, ranges)


def override_block_mapping(block_map: BlockMap) -> AbstractContextManager[None]:
    """Replace `map_blocks` by `block_map`, so that several processes can divide the ranges."""
    return set_context(_block_map, block_map)


def compute_projections(
    operator: LaplacianOperator, columns: range, seed: int, rtol: float
) -> Tensor:
    """Return the projections z with the indices `columns`, at most `BLOCK_WIDTH` columns."""
    root = compute_root_weights(operator)
    b = sample_signed_currents(operator.edges, root, operator.num_nodes, columns, seed)
    return operator.solve_block(b, rtol).x


def sample_signed_currents(
    edges: Tensor, magnitude: Tensor, num_nodes: int, columns: range, seed: int
) -> Tensor:
    """Return Bᵀf for flows f of `magnitude` and random sign, in at most `BLOCK_WIDTH` `columns`."""
    generator = torch.Generator(edges.device).manual_seed(hash((seed, columns.start)) % 2**63)
    bits = torch.randint(2**BLOCK_WIDTH, magnitude.shape, generator=generator, device=edges.device)
    return sum_signed_flows(edges, magnitude, bits, (num_nodes, len(columns)))


def compute_root_weights(operator: LaplacianOperator) -> Tensor:
    """Return the square roots of the weights, with 0 for loops and a finite gradient at 0."""
    weight, edges = operator.weight, operator.edges
    is_inactive = (weight == 0) | (edges[0] == edges[1])
    return weight.masked_fill(is_inactive, 1).sqrt().masked_fill(is_inactive, 0)


def create_block_solver(
    operator: LaplacianOperator, rtol: float, num_columns: int
) -> Callable[[Tensor], Tensor]:
    """Return b ↦ A⁺b for blocks of currents, with `num_columns` columns in all."""
    matrix = operator.adjacency
    backend = select_backend(operator.edges.device, matrix.num_entries * (1 + BLOCK_WIDTH // 8))
    width = backend.get_block_width(matrix, min(num_columns, BLOCK_WIDTH))
    # A single pass saves launches, and has no gradient.
    if backend.target is not Target.TRITON or is_autograd_active(operator.weight, operator.shift):
        return lambda b: operator.solve_block(b, rtol).x
    return SinglePassSolver(operator.system, width, rtol, backend).solve_block


def _check_precision(operator: LaplacianOperator, z: Tensor) -> None:
    """Raise unless the rounding error of `z` is far below its differences, about 1 / √degree."""
    rounding = EPSILON * z.detach().abs() * operator.compute_degrees().detach().sqrt()[:, None]
    if not (rounding <= MAX_ROUNDING).all():
        raise ConvergenceError(f"rounding errors dominate the projections. {WEIGHT_RATIO_HINT}")


def _count_required_projections(eps: float, num_values: int) -> int:
    """Return the projections for 1 ± eps on `num_values` values, by Achlioptas's tail bound."""
    exponent = eps**2 / 4 - eps**3 / 6
    return math.ceil(math.log(2 * max(1, num_values) / FAILURE_PROBABILITY) / max(exponent, 1e-18))


def sum_pair_weights(
    edges: Tensor, weight: Tensor, num_nodes: int, pairs: Tensor | None = None
) -> Tensor:
    """Return the total weight of the `edges` between each of (2, p) `pairs`, by default `edges`."""
    if pairs is not None:
        edges = torch.cat((pairs, edges), 1)
        weight = torch.cat((weight.new_zeros(pairs.shape[1]), weight))
    count = edges.shape[1] if pairs is None else pairs.shape[1]
    if select_target(edges.device, edges.shape[1]).is_cpu:  # where pairing needs no sort
        arc_map = ArcToEdgeMap.from_arcs(EdgeList.from_arrays(edges, num_nodes=num_nodes))
        return arc_map.broadcast_to_arcs(arc_map.sum_by_direction(weight).sum(0))[:count]
    keys = torch.maximum(*edges).add_(torch.minimum(*edges), alpha=num_nodes)
    group = torch.searchsorted(keys.sort().values, keys)
    return torch.zeros_like(weight).index_add(0, group, weight)[group[:count]]

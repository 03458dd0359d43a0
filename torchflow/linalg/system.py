"""A Laplacian that is set up once and solved many times."""

import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.jit.memory import BufferPool, reuse_buffers
from torchflow.kernels import Backend, Csr, Laplacian, Partition, Segments, SparsityPattern
from torchflow.linalg.cg import BlockCG
from torchflow.linalg.direct.selection import create_nested_dissection_solver, prefers_direct_solver
from torchflow.linalg.elimination import eliminate_low_degree_nodes
from torchflow.linalg.expander_test import has_no_bottleneck, is_rapidly_mixing
from torchflow.linalg.multigrid import Level, build_levels
from torchflow.linalg.null_space import NullSpace
from torchflow.linalg.scaling import (
    MAX_EXPONENT,
    compute_component_units,
    compute_positive_range,
)


@dataclass(frozen=True)
class Strategy:
    """A preconditioner, the weights that it suits, and the limits of its passes."""

    dtype: torch.dtype
    coarsen: bool
    max_weight_ratio: float  # largest over smallest positive weight
    reduction: float  # the factor of the residual at which a pass stops
    max_iterations: int  # of a pass
    max_passes: int  # after which it has failed


SMOOTHING = Strategy(torch.float32, False, 1e3, reduction=3e-5, max_iterations=20, max_passes=4)
SINGLE = Strategy(torch.float32, True, 2e6, reduction=3e-5, max_iterations=40, max_passes=4)
DOUBLE = Strategy(torch.float64, True, math.inf, reduction=1e-13, max_iterations=200, max_passes=12)

BREAK_EVEN_SOLVES = 15  # solves to 1e-8 on one thread that cost more than a planar graph's factor
MIN_RELATIVE_SHIFT = 0.02  # of the diagonal; with that much everywhere, a few iterations suffice
EXPANDER_DIAMETER = 100  # assumed of a graph on which smoothing alone converges
MAX_SHARED_WEIGHT_RATIO = 1e30  # beyond it, each component is scaled separately
MIN_WEIGHT = 1e-280  # relative to the heaviest; pivots of less may underflow
# The error estimate misses an edge that became much lighter inside an aggregate.
MAX_DRIFT = 10


@dataclass(eq=False)
class _SetupCache:
    """What a setup stores in its pattern, for reuse with similar weights and shifts."""

    weight: Tensor
    shift: Tensor
    null_space: NullSpace
    strategies: list[Strategy] = field(default_factory=list)
    aggregates: dict[Strategy, list[Partition]] = field(default_factory=dict)

    def measure_drift(self, weight: Tensor, shift: Tensor, backend: Backend) -> float:
        """Return the largest over the least ratio of new to old values; inf if a zero moved."""
        if not len(shift):
            return math.inf
        pairs = [each for each in ((weight, self.weight), (shift, self.shift)) if len(each[0])]
        ranges = [backend.compute_ratio_range(*pair) for pair in pairs]
        bounds = torch.stack([bound for each in ranges for bound in each]).tolist()
        return max(bounds) / min(bounds) if min(bounds) > 0 else math.inf


def _allocate_like(values: Tensor, backend: Backend) -> Tensor:
    """On the CPU, the backend's memory takes far fewer page faults than torch's."""
    return backend.allocate_buffer(values.shape, values.dtype, values.device)


def _cast_matrix(matrix: Laplacian, dtype: torch.dtype, backend: Backend) -> Laplacian:
    values = matrix.adjacency.values
    if values.dtype != dtype:
        values = backend.allocate_buffer(values.shape, dtype, values.device).copy_(values)
    return Laplacian(matrix.adjacency.with_values(values), matrix.shift.to(dtype))


def _share_buffer_pool(plans: dict[Any, Any]) -> BufferPool | None:
    """Return the pool of the live systems on a pattern, or None for its first setup.

    Each update then gets the memory of an earlier one, which has no page faults.
    """
    if BufferPool not in plans:
        plans[BufferPool] = lambda: None
        return None
    if (pool := plans[BufferPool]()) is None:
        plans[BufferPool] = weakref.ref(pool := BufferPool(list))
    return pool


class LaplacianSystem:
    """L + diag(shift), for detached non-negative weights, in units of its heaviest one.

    It holds the cheapest preconditioner that has not yet failed on it: smoothing alone, multigrid
    in float32, or multigrid in float64.

    Attributes:
        unit: the power of two by which each component, or all of them, was divided.
        underflows: whether a component depends on a weight or shift below `MIN_WEIGHT` units.
        exact_inverse: a direct solver of the elimination's core, which replaces CG, or None.
        amplification_bound: for each component, an upper bound on the norms of the columns of A⁺.
        amplification: an estimate of the largest such norm, once a solve has needed one.
    """

    def __init__(self, pattern: SparsityPattern, weight: Tensor, shift: Tensor) -> None:
        self._buffer_pool = _share_buffer_pool(pattern.plans)
        with reuse_buffers(self._buffer_pool):
            self._run_setup(pattern, weight, shift)

    def _run_setup(self, pattern: SparsityPattern, weight: Tensor, shift: Tensor) -> None:
        self._backend = backend = kernels.select_backend(weight.device, len(pattern.indices))
        weight, shift = weight.double(), shift.double()
        adjacency = pattern.with_values(backend.gather_values(weight, pattern.edge))
        backend.prepare_products(adjacency)
        key = _SetupCache, backend, torch.is_inference_mode_enabled()
        # A result depends on the aggregates in its last digits.
        cached = None if torch.are_deterministic_algorithms_enabled() else pattern.plans.get(key)
        if cached and not cached.measure_drift(weight, shift, backend) <= MAX_DRIFT:
            cached = None
        components = cached.null_space.components if cached else backend.label_components(adjacency)
        self.components = components
        self._weight_range = compute_positive_range(weight, shift)
        self.underflows = False
        self.matrix, self.unit = self._normalize_weights(adjacency, shift)
        self.weight_ratio = weight_ratio = self._weight_range[1] / self._weight_range[0]

        self._cache: _SetupCache = cached or _SetupCache(
            _allocate_like(weight, backend).copy_(weight),
            _allocate_like(shift, backend).copy_(shift),
            NullSpace.from_matrix(self.matrix, components, backend, weight_ratio),
        )
        self.null_space = self.core_null_space = self._cache.null_space
        self.elimination = eliminate_low_degree_nodes(self.matrix, backend)
        core, kept = self.elimination.core, self.elimination.kept
        if kept is not None:
            components = Segments(components.label.index_select(0, kept), components.size)
            self.core_null_space = NullSpace.from_matrix(core, components, backend, weight_ratio)
        strategies = cached.strategies if cached else self._list_strategies(weight_ratio)
        self._fallback_strategies = [
            each for each in strategies if weight_ratio <= each.max_weight_ratio
        ]
        self._levels: dict[Strategy, list[Level]] = {}
        self._unused_cg: dict[Hashable, BlockCG] = {}
        if self.strategy == SMOOTHING and not cached:
            cg = self.create_cg(SMOOTHING, 1, backend)
            if has_no_bottleneck(cg, self.core_null_space, backend):
                self._unused_cg[SMOOTHING, 1, backend, backend.get_context(shift.device)] = cg
            else:
                self.disable_strategy(SMOOTHING)
        self._cache.strategies, pattern.plans[key] = self._fallback_strategies, self._cache
        inverse = self.get_levels(self.strategy)[0].inverse
        self.exact_inverse = inverse if inverse and inverse.is_exact else None
        self._solve_count = 0.0
        self.amplification_bound = self._bound_amplification(weight)
        self.amplification: Tensor | None = None
        self.workspaces: dict[Hashable, Any] = {}  # the buffers of the last solve

    def record_solves(self, columns: int, rtol: float) -> None:
        """Count `columns` solves, and factorise once the total passes the break-even count."""
        before = self._solve_count
        self._solve_count += columns * min(1.0, -math.log10(max(rtol, 1e-16)) / 8)
        threshold = BREAK_EVEN_SOLVES * math.sqrt(torch.get_num_threads())
        breaks_even = before < threshold <= self._solve_count
        if not breaks_even or self.exact_inverse or not self.strategy.coarsen:
            return
        diagonal = self._backend.compute_diagonal(self.matrix)
        if (self.matrix.shift < MIN_RELATIVE_SHIFT * diagonal).any():
            self.exact_inverse = create_nested_dissection_solver(
                self.elimination.core, self._backend
            )

    @property
    def strategy(self) -> Strategy:
        return self._fallback_strategies[0]

    def disable_strategy(self, strategy: Strategy) -> None:
        """Stop using `strategy`, unless it is the last."""
        self._fallback_strategies = [
            each for each in self._fallback_strategies if each != strategy
        ] or self._fallback_strategies
        self._cache.aggregates.pop(strategy, None)

    def get_levels(self, strategy: Strategy) -> list[Level]:
        """Return the levels of `strategy`. Building them frees those of the previous one."""
        levels = self._levels.get(strategy)
        if levels is None:
            levels = build_levels(
                _cast_matrix(self.elimination.core, strategy.dtype, self._backend),
                self._backend,
                coarsen=strategy.coarsen,
                components=self.core_null_space.components,
                aggregates=self._cache.aggregates.get(strategy, ()),
            )
            self._levels = {strategy: levels}
            self._cache.aggregates = {strategy: [each.parts for each in levels if each.parts]}
        return levels

    def create_cg(self, strategy: Strategy, width: int, backend: Backend) -> BlockCG:
        """Return CG on the core. The first solve takes over the one of the bottleneck test."""
        key = strategy, width, backend, backend.get_context(self.matrix.shift.device)
        cg = self._unused_cg.pop(key, None)
        self._unused_cg.clear()
        with reuse_buffers(self._buffer_pool):
            return cg or BlockCG(self.get_levels(strategy), width, backend)

    def _list_strategies(self, weight_ratio: float) -> list[Strategy]:
        """Return the strategies that suit the pattern, cheapest first."""
        core, backend = self.elimination.core, self._backend
        if core.size <= self.matrix.size // 8 or prefers_direct_solver(core.adjacency, backend):
            return [DOUBLE]  # the core is cheap beside the further passes that float32 needs
        if core.adjacency.num_entries < backend.min_float32_entries:
            return [DOUBLE]
        if weight_ratio <= SMOOTHING.max_weight_ratio and is_rapidly_mixing(
            core.adjacency, backend
        ):
            return [SMOOTHING, SINGLE, DOUBLE]
        return [SINGLE, DOUBLE]

    def _bound_amplification(self, weight: Tensor) -> Tensor:
        """Return √n / 2 times a bound on the resistance of any path, for each component."""
        sizes, (min_weight, max_weight) = self.null_space.sizes, self._weight_range
        if self.strategy == SMOOTHING and self.elimination.kept is None:
            return sizes.sqrt().mul_(EXPANDER_DIAMETER / (2 * min_weight))
        if len(sizes) == 1 and max_weight > SMOOTHING.max_weight_ratio * min_weight:
            # All edges in series. A zero weight makes the sum infinite.
            path_length = sizes.minimum(torch.div(self.unit[0] * min_weight, weight).sum() + 1)
            return sizes.sqrt().mul_(path_length).div_(2 * min_weight)
        return sizes.pow(1.5).div_(2 * min_weight)

    def _normalize_weights(self, adjacency: Csr, shift: Tensor) -> tuple[Laplacian, Tensor]:
        """Return the matrix in units of its heaviest weight, and the (count, 1) or (1, 1) units."""
        min_weight, max_weight = self._weight_range
        if max_weight <= MAX_SHARED_WEIGHT_RATIO * min_weight:
            unit = 2.0 ** max(-MAX_EXPONENT, min(math.frexp(max_weight)[1], MAX_EXPONENT))
            adjacency.values.div_(unit)
            self._weight_range = min_weight / unit, max_weight / unit
            return Laplacian(adjacency, shift / unit), shift.new_full((1, 1), unit)
        components = self.components
        units = compute_component_units(adjacency, shift, components)
        node_units = units.index_select(0, components.label)
        values, scaled_shift = adjacency.values / node_units[adjacency.rows], shift / node_units
        self._weight_range = compute_positive_range(values, scaled_shift)
        if max_weight * MIN_WEIGHT > min_weight:
            significant = adjacency.with_values(values * (values >= MIN_WEIGHT))
            grounded, still_grounded = (
                components.max(each.double()) for each in (shift > 0, scaled_shift >= MIN_WEIGHT)
            )
            disconnects = self._backend.label_components(significant).size > components.size
            self.underflows = disconnects or not grounded.equal(still_grounded)
        return Laplacian(adjacency.with_values(values), scaled_shift), units[:, None]

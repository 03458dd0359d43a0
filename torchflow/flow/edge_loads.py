"""The loads of the edges under an electrical routing, exact or estimated.

With capacities C and conductances W, edge e's load is the sum of row e of |C⁻¹ W B L⁺ Bᵀ C|.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from torchflow.electrical.laplacian_operator import LaplacianOperator, get_column_count
from torchflow.flow.lagged_multigrid import LaggedMultigrid
from torchflow.graph import Graph
from torchflow.graph.batch import GraphBatch
from torchflow.kernels import Segments, select_backend
from torchflow.kernels.incidence import apply_incidence, apply_incidence_transpose
from torchflow.validation import create_generator

NUM_PROBES = 32
MAX_BLOCK_ELEMENTS = 2**22  # per solve, unless `NUM_PROBES` columns have more
EXACT_RTOL, SKETCH_RTOL = 1e-9, 1e-5


class EdgeLoads:
    """The loads in a copy of the graph for each column of `weight`.

    Attributes:
        conductance: `capacity` over the `penalty` of the last `set_penalty`.
    """

    def __init__(self, graph: Graph, weight: Tensor, seed: int) -> None:
        self.batch = GraphBatch(graph, get_column_count(weight=weight))
        self._laplacian = LaplacianOperator(graph, weight)
        self.capacity, self.problems = self._laplacian.weight, self.batch.edge_problems
        self.conductance, self._ratio = self.capacity, (self.capacity > 0).double()
        # Graphs do not affect each other, so edges of the same rank in theirs share a column.
        self._rank = self.problems.rank_items()
        self.max_edge_count = max(self.problems.count_items().tolist(), default=0)
        self._generator = create_generator(seed, graph.device)
        self.backend = select_backend(graph.device, 2 * len(self.capacity))
        self._lagged: LaggedMultigrid | None = None
        self._has_sketched = False

    def set_penalty(self, penalty: Tensor) -> None:
        """Divide each capacity by its positive `penalty`."""
        self.conductance, self._ratio = self.backend.apply_elementwise(
            _divide_capacities, self.capacity, penalty
        )
        if self._lagged:
            self._lagged.update_conductance(self.conductance)

    def compute_exact(self) -> Tensor:
        block_size = max(NUM_PROBES, MAX_BLOCK_ELEMENTS // len(self.capacity))
        load = torch.zeros_like(self.capacity)
        for first in range(0, self.max_edge_count, block_size):
            edges = ((self._rank >= first) & (self._rank < first + block_size)).nonzero()[:, 0]
            columns = min(block_size, self.max_edge_count - first)
            load[edges] = self._compute_row_sums(edges, self._rank[edges] - first, columns)[0]
        return load

    def estimate_by_sketch(self) -> Tensor:
        """Estimate each row's 1-norm as the geometric mean of its products with Cauchy noise."""
        if not self._has_sketched:
            pattern, self._has_sketched = self._laplacian.pattern, True
            self._lagged = LaggedMultigrid.try_create(pattern, self.conductance, NUM_PROBES)
        apply, shape = self.backend.apply_elementwise, (len(self.capacity), NUM_PROBES)
        noise = self.backend.allocate_buffer(shape, torch.float32, self.capacity.device)
        # On the CPU this is faster than `cauchy_`.
        noise.uniform_(-math.pi / 2, math.pi / 2, generator=self._generator).tan_()
        (flow,) = apply(_scale_noise, noise, self.capacity[:, None])
        difference = self._solve_differences(flow, SKETCH_RTOL)
        return apply(_compute_log_congestion, difference, self._ratio[:, None])[0].mean(1).exp_()

    def search_maximum(self, estimate: Tensor, *, repeat: bool = True) -> Tensor:
        """Return each problem's largest exact load among the edges of highest `estimate`.

        With `repeat`, the edges most congested by their worst-case demands are included too.
        """
        slots, column, edge_id = self._slots
        chosen = slots.max(edge_id * (estimate == slots.broadcast(slots.max(estimate))))
        edges = chosen[chosen > 0] - 1
        load, difference = self._compute_row_sums(edges, column[edges], NUM_PROBES)
        largest = self.problems.select(edges).max(load)
        if not repeat:
            return largest
        flow = difference.sign_().mul_(self.capacity[:, None])
        difference = self._solve_differences(flow, SKETCH_RTOL)
        congestion = difference.abs_().amax(1).mul_(self._ratio).index_fill_(0, edges, 0)
        return largest.maximum(self.search_maximum(congestion, repeat=False))

    @cached_property
    def _slots(self) -> tuple[Segments, Tensor, Tensor]:
        """Each edge's slot, which is its problem and its column; that column; and its index + 1."""
        column, (problem, problem_count) = self._rank % NUM_PROBES, self.problems
        slots = Segments(column.add(problem, alpha=NUM_PROBES), problem_count * NUM_PROBES)
        return slots, column, torch.arange(1, len(column) + 1, device=column.device)

    def _compute_row_sums(self, edges: Tensor, column: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Return the loads of `edges`, one per graph and column, and the potential differences."""
        units = self.capacity.new_zeros(len(self.capacity), width)
        units[edges, column] = self._ratio[edges]
        difference = self._solve_differences(units, EXACT_RTOL)
        sums = self.problems.sum(torch.mul(difference, self.capacity[:, None], out=units).abs_())
        return sums[self.problems.label[edges], column], difference

    def _solve_differences(self, flow: Tensor, rtol: float) -> Tensor:
        """Return the potential differences that route the demand of `flow`."""
        laplacian, x = self._laplacian, None
        b = apply_incidence_transpose(laplacian.edges, flow, laplacian.num_nodes)
        if self._lagged and b.shape[1] == NUM_PROBES:
            x = self._lagged.solve_system(b, rtol, verify=rtol == EXACT_RTOL)
        if x is None:
            self._lagged = None
            if laplacian.weight is not self.conductance:
                self._laplacian = laplacian = LaplacianOperator(
                    laplacian.graph, self.conductance, previous=laplacian
                )
            x = laplacian.solve_block(b, rtol).x
        return apply_incidence(laplacian.edges, x)


def _divide_capacities(capacity: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor]:
    """Return the conductances, and their ratios to the capacities."""
    ratio = torch.where(capacity > 0, 1 / penalty, 0.0)
    return capacity * ratio, ratio


def _scale_noise(noise: Tensor, capacity: Tensor) -> tuple[Tensor]:
    return (noise.double().mul_(capacity),)


def _compute_log_congestion(difference: Tensor, ratio: Tensor) -> tuple[Tensor]:
    return (difference.abs_().mul_(ratio).clamp_min_(1e-300).log_(),)

"""Flow problems as one grounded network, for the methods that work by electrical flows."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.flow.problem import MaxFlowProblem
from torchflow.flow.reweighted_solver import ReweightedSolver
from torchflow.flow.segment_binder import SegmentBinder
from torchflow.kernels import BoundKernel, Csr, chain_kernels
from torchflow.kernels.incidence import (
    apply_incidence,
    apply_incidence_transpose,
    bind_incidence,
    bind_incidence_transpose,
)

EXTREME_CAPACITY = 2.0**900  # beyond this, sums of capacities may overflow
RESCALING_FACTOR = 2.0**128


class GroundedNetwork:
    """All problems of a batch as one network, without the components that carry no flow.

    The free nodes come first, then one node for all sources and one for all sinks. Problems are
    numbered as in `GraphBatch`. `capacities` are divided by each problem's `unit`, which is 1
    unless they are near the limits of float64. `total_capacity` sums the finite ones.
    """

    def __init__(self, problem: MaxFlowProblem) -> None:
        self.batch = batch = problem.batch
        self.num_problems, edges, pattern = batch.num_problems, batch.edges, batch.pattern
        self.backend = backend = kernels.select_backend(edges.device, edges.numel())
        forward = backward = batch.stack(problem.forward).double()
        if problem.backward is not problem.forward:
            backward = batch.stack(problem.backward).double()
        source, sink = batch.stack(problem.source), batch.stack(problem.sink)

        # Only a component that holds a source and a sink carries flow.
        has_capacity = (forward > 0) | (backward > 0)
        mask = backend.gather_values(has_capacity.float(), pattern.edge)
        label, num_components = backend.label_components(
            Csr(pattern.indptr, pattern.indices, mask, len(source))
        )
        has_source, has_sink = (
            source.new_zeros(num_components)
            .index_fill_(0, label[terminals].long(), True)
            .index_select(0, label)
            for terminals in (source, sink)
        )
        free = has_source & has_sink & ~source & ~sink
        self._free_nodes = free.nonzero()[:, 0]
        self._fixed_side = has_source & ~sink & ~free
        self.num_free = num_free = len(self._free_nodes)
        node_index = torch.where(free, free.cumsum(0) - 1, num_free + ~self._fixed_side)

        edges = node_index.index_select(0, edges.flatten()).view(2, -1)
        self._kept_edges = (has_capacity & (edges[0] != edges[1])).nonzero()[:, 0]
        self.edge_problems = batch.edge_problems
        self.node_problems = batch.node_problems.select(self._free_nodes)
        if len(self._kept_edges) < len(has_capacity):
            is_symmetric, forward = (
                backward is forward,
                backend.gather_values(forward, self._kept_edges),
            )
            backward = (
                forward if is_symmetric else backend.gather_values(backward, self._kept_edges)
            )
            edges = torch.stack([each.index_select(0, self._kept_edges) for each in edges])
            self.edge_problems = self.edge_problems.select(self._kept_edges)
        self.edges = edges.contiguous()
        (finite,) = backend.apply_elementwise(_get_finite_capacity, forward, backward)
        max_capacity = self.edge_problems.max(finite)
        is_huge, is_tiny = max_capacity > EXTREME_CAPACITY, max_capacity < 1 / EXTREME_CAPACITY
        self.unit = torch.ones_like(max_capacity).masked_fill_(is_huge, RESCALING_FACTOR)
        self.unit.masked_fill_(is_tiny, 1 / RESCALING_FACTOR)
        if (is_huge | is_tiny).any():
            unit = self.broadcast_to_edges(self.unit)
            forward, backward, finite = forward / unit, backward / unit, finite / unit
        self.capacities = forward.contiguous(), backward.contiguous()
        self.total_capacity = self.edge_problems.sum(finite).clamp_(max=1e300)

        self.edge_binder = SegmentBinder(self.edge_problems, backend)
        self.node_binder = SegmentBinder(self.node_problems, backend)
        self.solver = ReweightedSolver(self.edges, self.node_problems, backend)
        self._grounded_problems = self.edge_problems.select(self.solver.grounded_edges)
        leaves_source, enters_source = edges[:, self.solver.grounded_edges] == num_free
        self._source_sign = leaves_source.double() - enters_source.double()
        self._node_buffer = self.allocate_potentials()

    def allocate_potentials(self) -> Tensor:
        """Return potentials that are 1 at the sources, and 0 elsewhere."""
        x = self.backend.allocate_buffer(
            (self.num_free + 2,), torch.float64, self.edges.device
        ).zero_()
        x[-2:-1].fill_(1)
        return x

    def allocate_scalars(self, count: int) -> Tensor:
        """Return `count` rows of zeros, with a column for each problem."""
        return self.unit.new_zeros(count, self.num_problems)

    def capture_kernels(self, *steps: BoundKernel) -> BoundKernel:
        """Return a kernel that runs `steps`. On CUDA it is replayed from its second call."""
        return self.backend.capture_graph(chain_kernels(steps), self.edges.device, eager_calls=1)

    def broadcast_to_edges(self, values: Tensor) -> Tensor:
        """Return for each edge the value of its problem."""
        return self.edge_problems.broadcast(values)

    def bind_excess(self, flow: Tensor, out: Tensor) -> BoundKernel:
        """out = each free node's inflow minus its outflow."""
        compute_outflow = bind_incidence_transpose(self.edges, flow, self._node_buffer)
        return chain_kernels([compute_outflow, partial(torch.neg, self._node_buffer[:-2], out=out)])

    def bind_solution_differences(self, out: Tensor) -> BoundKernel:
        """out = the difference of `solver.x` across each edge, with 0 at the terminals."""
        x = self._node_buffer
        load_potentials = partial(x[:-2].copy_, self.solver.x)
        return chain_kernels([load_potentials, x[-2:].zero_, bind_incidence(self.edges, x, out)])

    def bind_potential_update(self, x: Tensor) -> BoundKernel:
        """Add `solver.x` to the potentials `x`, and clamp them to the terminals' range."""
        return self.backend.bind_elementwise(_add_potentials, [x[:-2], self.solver.x], [x[:-2]])

    def bind_value(self, flow: Tensor, out: Tensor) -> BoundKernel:
        """out = the net flow out of each problem's sources."""
        binder = SegmentBinder(self._grounded_problems, self.backend)
        terms = binder.allocate_vector()
        gather = partial(torch.index_select, flow, 0, self.solver.grounded_edges, out=terms)
        orient = partial(terms.mul_, self._source_sign)
        return chain_kernels([gather, orient, binder.bind_sum(terms, out)])

    def bind_status(
        self,
        formula: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        status: Tensor,
    ) -> BoundKernel:
        """Apply `formula` to each problem. `status` gets the maxima of results past `outputs`."""
        fields = self.allocate_scalars(len(status))
        steps = [self.backend.bind_elementwise(formula, inputs, [*outputs, *fields])]
        if self.num_problems:
            steps.append(partial(torch.amax, fields, 1, out=status))
        return chain_kernels(steps)

    def scale_flow(self, flow: Tensor, factor: Tensor) -> Tensor:
        """Multiply `flow` in place by each problem's `factor`, and clamp it to `capacities`."""
        self.edge_binder.bind_formula(_scale_flow, [flow, *self.capacities], [factor], [flow])()
        return flow

    def compute_excess(self, flow: Tensor) -> Tensor:
        return apply_incidence_transpose(self.edges, flow, self.num_free + 2)[:-2].neg_()

    def route_electrically(
        self, conductance: Tensor, excess: Tensor, tolerance: Tensor, max_iterations: int
    ) -> Tensor:
        """Return a flow of `excess` to the terminals, by `ReweightedSolver.solve_system`."""
        solver = self.solver
        solver.conductance.copy_(conductance)
        solver.shift.zero_()
        solver.update_matrix()
        solver.rhs.copy_(excess)
        solver.solve_system(tolerance, max_iterations)
        x = torch.cat((solver.x, excess.new_zeros(2)))
        return apply_incidence(self.edges, x).mul_(conductance)

    def restore_layout(self, flow: Tensor, side: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (m, k) flow and the (n, k) side in the layout and the units of the input."""
        sides = self._fixed_side.index_copy(0, self._free_nodes, side)
        flows = self.restore_edges(flow * self.broadcast_to_edges(self.unit))
        return flows, sides.view(self.batch.num_copies, self.batch.graph.num_nodes).T

    def restore_edges(self, values: Tensor) -> Tensor:
        """Return `values` in the (m, k) layout of the input, with 0 for the omitted edges."""
        shape = self.batch.num_copies, self.batch.graph.num_edges
        return (
            values.new_zeros(shape).view(-1).index_copy_(0, self._kept_edges, values).view(shape).T
        )


def _add_potentials(x: Tensor, change: Tensor) -> tuple[Tensor]:
    return ((x + change).clamp_min_(0).clamp_max_(1),)


def _get_finite_capacity(forward: Tensor, backward: Tensor) -> tuple[Tensor]:
    return (forward.nan_to_num(0.0, 0.0, 0.0).maximum(backward.nan_to_num(0.0, 0.0, 0.0)),)


def _scale_flow(flow: Tensor, forward: Tensor, backward: Tensor, factor: Tensor) -> tuple[Tensor]:
    return ((flow * factor).clamp_max_(forward).clamp_min_(-backward),)

"""Mehrotra's predictor-corrector method, with two electrical flows on one hierarchy per round.

The flow is conserved only in the limit. The work between two solves is a fixed chain of kernels,
which CUDA replays as one graph.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torchflow.flow.reweighted_solver import ReweightedSolver
from torchflow.flow.segment_binder import SegmentBinder
from torchflow.kernels import Backend, BoundKernel, chain_kernels
from torchflow.kernels.incidence import bind_incidence, bind_incidence_transpose
from torchflow.mincost import newton_formulas as formulas
from torchflow.mincost.network import Network

INITIAL_MU = 10.0  # times the mean initial flow
STEP_FRACTION = 0.95  # of the longest step
MAX_CG_ITERATIONS = 80
# A round keeps this multiple of its gap as excess, times the initial excess per gap or one over the
# largest cost. If a cut forces its arcs to their bounds, the potentials would otherwise diverge.
MIN_EXCESS_FACTOR = 0.01
POTENTIAL_LIMIT = 1e5  # times the costliest possible path; an infeasible problem passes it


class CentralPath:
    """The iterate on a float64 `network` whose capacities are positive, and whose data are near 1.

    Attributes:
        flow, potential: the current point.
        gap, objective: each problem's Σ z s, and the cost of its flow.
        step_fraction: 0 for each problem that has stopped.
    """

    def __init__(self, network: Network, regularization: Tensor, backend: Backend) -> None:
        self._network, self._regularization, self._backend = network, regularization, backend
        nodes, arcs = network.node_problems, network.arc_problems
        self._nodes, self._arcs = SegmentBinder(nodes, backend), SegmentBinder(arcs, backend)
        self._solver = ReweightedSolver(network.edges, nodes, backend)
        arc_count = arcs.count_items().clamp(min=1).double()
        self._slack_count = 2 * arc_count
        self._max_cost = (arcs.max(network.cost.abs()) + regularization).clamp_(min=1)

        flow = (network.capacity / 2).minimum(arcs.broadcast(arc_count.rsqrt()))
        mu = INITIAL_MU * arcs.sum(flow) / arc_count
        self._state, self._direction, self._scratch = (self._allocate_arcs(k) for k in (4, 3, 2))
        data = flow, network.capacity, network.cost
        self._arcs.bind_formula(formulas.initialize_arcs, data, (regularization, mu), self._state)()
        self.flow, (self._drop, self._drop_change) = self._state[1], self._allocate_arcs(2)
        node_rows = network.supply.new_zeros(4, len(network.supply))
        self.potential, self._change, self._excess, self._outflow = node_rows
        rows = regularization.new_zeros(9, nodes.size)
        self.gap, self.objective, self.step_fraction, self._total_excess = rows[:4]
        self._max_potential, self._tolerance, self._routed_fraction, *self._lengths = rows[4:]
        self.step_fraction.fill_(STEP_FRACTION)

        zero = regularization.new_zeros(1).expand_as(flow)
        targets, measure = self._allocate_arcs(2), self._bind_measures()
        measure()
        stages = (
            self._bind_predictor(zero),
            self._bind_corrector(zero, targets),
            self._bind_step(targets, measure),
        )
        # The first call of each compiles its kernels, which a capture does not allow.
        self._stages = [
            backend.capture_graph(chain_kernels(each), flow.device, eager_calls=1)
            for each in stages
        ]

    def run_round(self) -> None:
        prepare_predictor, prepare_corrector, take_step = self._stages
        prepare_predictor()
        self._solver.update_matrix()
        self._solver.solve_system(self._tolerance, MAX_CG_ITERATIONS)
        prepare_corrector()
        self._solver.solve_system(self._tolerance, MAX_CG_ITERATIONS)
        take_step()

    def _allocate_arcs(self, count: int) -> list[Tensor]:
        return [self._arcs.allocate_vector() for _ in range(count)]

    def _bind_predictor(self, zero: Tensor) -> list[BoundKernel]:
        """Write the system for a step to μ = 0."""
        network, solver = self._network, self._solver
        ground = (
            torch.empty_like(self.gap),
            torch.full_like(self.gap, formulas.INITIAL_GROUND_FRACTION),
        )
        inputs = self.gap, self._slack_count, self._max_potential, self._total_excess
        return [
            self._backend.bind_elementwise(
                formulas.plan_predictor,
                (*inputs, network.rounding_error, self.step_fraction, ground[1]),
                (*ground, self._tolerance, self._routed_fraction),
            ),
            bind_incidence(network.edges, self.potential, self._drop),
            self._change.zero_,
            solver.shift.zero_,
            *self._bind_system((zero, zero, zero), solver.conductance),
            *(
                partial(solver.shift.index_add_, 0, ends, solver.conductance)
                for ends in network.edges
            ),
            self._nodes.bind_formula(
                formulas.compute_shifts, [solver.shift], ground, [solver.shift]
            ),
        ]

    def _bind_corrector(self, zero: Tensor, targets: Sequence[Tensor]) -> list[BoundKernel]:
        """Choose μ by the predictor's progress, and write the system for the rest of the step."""
        arcs, (predicted_gap, mu, damping) = self._arcs, self.gap.new_empty(3, len(self.gap))
        gap_per_excess = self.gap / self._total_excess.clamp(min=1)
        excess_per_gap = MIN_EXCESS_FACTOR / self._max_cost.maximum(gap_per_excess)
        inputs = self.gap, self._slack_count, excess_per_gap, self._total_excess
        prediction = predicted_gap, *self._lengths
        iterate = *self._state, *self._direction
        return [
            partial(self._change.copy_, self._solver.x),
            *self._bind_direction((zero, zero), torch.ones_like(mu)),
            arcs.bind_formula(formulas.predict_gaps, iterate, self._lengths, self._scratch[:1]),
            arcs.bind_sum(self._scratch[0], predicted_gap),
            self._backend.bind_elementwise(
                formulas.plan_corrector,
                (*inputs, self._network.rounding_error, *prediction, self._tolerance),
                (mu, damping, self._tolerance, self._routed_fraction),
            ),
            arcs.bind_formula(formulas.correct_targets, self._direction, (mu, damping), targets),
            *self._bind_system((*targets, self._drop_change), self._scratch[0]),
        ]

    def _bind_step(self, targets: Sequence[Tensor], measure: BoundKernel) -> list[BoundKernel]:
        iterate, potentials = (*self._state, *self._direction), (self.potential, self._change)
        activity = self.step_fraction, torch.zeros_like(self.gap)
        limit = POTENTIAL_LIMIT * self._max_cost * self._network.node_problems.count_items()
        progress = *self._lengths, self.gap, self.objective, self._max_potential, limit
        return [
            *self._bind_direction(targets, self.step_fraction),
            self._arcs.bind_formula(formulas.step_arcs, iterate, self._lengths, self._state),
            self._nodes.bind_formula(
                formulas.step_nodes,
                (*potentials, self._solver.x),
                self._lengths[1:],
                potentials[:1],
            ),
            measure,
            self._backend.bind_elementwise(formulas.update_activity, activity + progress, activity),
        ]

    def _bind_system(self, terms: Sequence[Tensor], conductance: Tensor) -> list[BoundKernel]:
        """Write the solver's `rhs`, for `terms` that are μ⁺, μ⁻ and the change of the drops."""
        network, solver, step = self._network, self._solver, self._direction[0]
        return [
            self._arcs.bind_formula(
                formulas.linearize_arcs,
                (*self._state, *terms, self._drop, network.cost),
                [self._regularization],
                (conductance, step),
            ),
            bind_incidence_transpose(network.edges, step, self._outflow),
            self._nodes.bind_formula(
                formulas.compute_currents,
                (self._excess, self._outflow, solver.shift, self._change),
                [self._routed_fraction],
                [solver.rhs],
            ),
        ]

    def _bind_direction(self, targets: Sequence[Tensor], factor: Tensor) -> list[BoundKernel]:
        """Add the solver's `x` to the direction, and find `factor` times its longest steps."""
        solver, lengths = self._solver, self._lengths
        inputs = *self._state, *targets, self._drop_change, self._direction[0], solver.conductance
        return [
            bind_incidence(self._network.edges, solver.x, self._drop_change),
            self._backend.bind_elementwise(
                formulas.compute_direction, inputs, (*self._direction, *self._scratch)
            ),
            *map(self._arcs.bind_max, self._scratch, lengths),
            self._backend.bind_elementwise(
                formulas.compute_step_lengths, (*lengths, self._regularization, factor), lengths
            ),
        ]

    def _bind_measures(self) -> BoundKernel:
        network, nodes, arcs = self._network, self._nodes, self._arcs
        inputs, magnitudes = (*self._state, network.cost), (self._solver.rhs, self._change)
        return chain_kernels(
            [
                arcs.bind_formula(
                    formulas.measure_arcs, inputs, [self._regularization], self._scratch
                ),
                *map(arcs.bind_sum, self._scratch, (self.gap, self.objective)),
                bind_incidence_transpose(network.edges, self.flow, self._outflow),
                self._backend.bind_elementwise(
                    formulas.measure_nodes,
                    (network.supply, self._outflow, self.potential),
                    (self._excess, *magnitudes),
                ),
                nodes.bind_sum(magnitudes[0], self._total_excess),
                nodes.bind_max(magnitudes[1], self._max_potential),
            ]
        )

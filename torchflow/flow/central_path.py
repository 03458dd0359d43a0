"""The iterate of the interior-point method for maximum flow, and its Newton step.

The potential x is 1 at the sources and 0 at the sinks. A flow f satisfies -c⁻ < f < c⁺, with slacks
s± and dual variables z±. Each round takes the Newton step of `barrier` for a smaller μ. The step is
solved roughly and clipped for each edge separately, so f is not conserved.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchflow.certificate import compute_relative_gap
from torchflow.errors import InputError
from torchflow.flow import newton_formulas as formulas
from torchflow.flow._numba.flow_verification import CONSERVATION_TOLERANCE
from torchflow.flow.excess_router import ExcessRouter
from torchflow.flow.network import GroundedNetwork
from torchflow.flow.sweep_cut import BestCut
from torchflow.kernels import BoundKernel
from torchflow.kernels.incidence import bind_incidence

INITIAL_TOLERANCE, INITIAL_CG_LIMIT = 0.3, 3  # of the electrical flow that gives the first cut
# Times the best cut over the root of the number of slacks: the initial flow of a one-way arc. Half
# of its capacity would leave an excess that a long, thin network needs many rounds to remove.
INITIAL_SLACK = 0.5
# Times a solve's tolerance, the excess that rounding the potentials may cause. It cancels between
# neighbours, and its estimate is for potentials of 1, which a round's change is far below.
FLOAT32_ERROR_FACTOR = 100.0


class Status(NamedTuple):
    """The maxima over the problems, which the host reads after each round."""

    gap: float
    estimated_gap: float  # the gap after a repair, if one succeeds
    can_improve: float  # 0 if Σ z s is negligible; rounding in the excess may still limit `gap`
    needs_restart: float
    is_unbounded: float


class CentralPath:
    """The iterate, and each problem's `lower` bound and best `cut`.

    The bounds are in the network's units. The iterate is in units of a power of two near the best
    cut, with capacities clamped to a multiple of that cut. A round is two chains of kernels, with
    a solve between them. A repair is due once the excess is within `max_excess` times the best cut.
    """

    status: Status

    def __init__(self, network: GroundedNetwork, eps: float, max_excess: float) -> None:
        self.network = network
        self._limits = [network.unit.new_full((1,), each) for each in (eps, max_excess)]
        self._x, allocate = network.allocate_potentials(), network.edge_binder.allocate_vector
        self._forward, self._backward, self._step, self._scratch = (allocate() for _ in range(4))
        self._edge_state = [allocate() for _ in range(5)]  # f, s⁺, s⁻, z⁺, z⁻
        self.cut = BestCut(network, self._x, self._forward, self._backward)

        scalars = network.allocate_scalars(11)
        self.lower, self._unit, self._scale, self._max_capacity = scalars[:4]
        self._duality_gap, self._mu, self._tolerance = scalars[4:7]
        self._value, self._stranded_excess, self._source_side_excess = scalars[7:10]
        self._cut_gap = scalars[10]  # the relative slack of the best cut
        self._slack_count = 2 * network.edge_problems.count_items().double()
        self._flow_bound = torch.where(network.total_capacity > 0, network.total_capacity, 1.0)
        self._status = scalars.new_zeros(len(Status._fields))

        self._assess = self._bind_assessment()
        self._linearize, self._advance = self._bind_linearization(), self._bind_step()
        self._initialize_iterate()

    def run_round(self, max_iterations: int) -> None:
        """Take one Newton step, and update the bounds and `status`."""
        self._linearize()
        solver = self.network.solver
        if self.network.backend.target.is_cpu:  # old aggregates span the cut, and cost iterations
            solver.discard_aggregates()
        solver.update_matrix(FLOAT32_ERROR_FACTOR * self._tolerance)
        solver.solve_system(self._tolerance, max_iterations)
        self._advance()
        self.status = Status(*self._status.tolist())
        if self.status.is_unbounded:
            raise InputError(
                "the flow is unbounded: a path of infinite capacities leads from a source to a "
                "sink; give one of its edges a finite capacity"
            )
        if self.status.needs_restart:
            self._initialize_iterate()

    def compute_flow(self) -> Tensor:
        """Return the iterate's flow in the network's units. It is not conserved."""
        return self.network.scale_flow(self._step.copy_(self._edge_state[0]), self._unit)

    def compute_feasible_flow(self, max_corrections: int) -> tuple[Tensor, float]:
        """Return the flow with its excess routed to the terminals, and its gap, or 1 on failure."""
        network, upper = self.network, self.cut.capacity
        flow = torch.mul(self._edge_state[0], network.broadcast_to_edges(upper > 0), out=self._step)
        expected_value = self.lower.maximum(0.5 * upper.minimum(self._value * self._unit))
        tolerance = torch.where(expected_value > 0, expected_value / self._unit, 1.0)
        tolerance *= 0.5 * CONSERVATION_TOLERANCE
        router = ExcessRouter(network, (self._forward, self._backward), self._scratch)
        flow, is_conserved = router.route_excess(flow, tolerance, max_corrections)
        flow = network.scale_flow(flow, self._unit)
        if not is_conserved:
            return flow, 1.0
        value, excess = torch.empty_like(upper), network.compute_excess(flow)
        network.bind_value(flow, value)()
        stranded_excess = network.node_problems.sum(excess.clamp(min=0))
        self.lower.clamp_(min=value - stranded_excess).clamp_(max=upper)
        is_feasible = network.node_problems.sum(excess.abs_()) <= CONSERVATION_TOLERANCE * value
        gap = compute_relative_gap(value.minimum(self.lower), upper).masked_fill_(~is_feasible, 1)
        return flow, max(gap.tolist(), default=0.0)

    def _initialize_iterate(self) -> None:
        """Initialize from an approximate electrical flow's potentials, and a flow near zero."""
        network, solver, edges = self.network, self.network.solver, self.network.edge_binder
        capacities, scratch = (self._forward, self._backward), self._scratch
        compute_differences = bind_incidence(network.edges, self._x, scratch)
        self._scale.copy_(formulas.get_scale(self.cut.capacity, self._flow_bound))
        while True:
            self._unit.copy_((self._scale.frexp().exponent - 1).double().exp2())
            self._x[:-2].zero_()
            compute_differences()
            inputs, outputs = [*network.capacities, scratch], [solver.conductance, scratch]
            edges.bind_formula(
                formulas.scale_capacities,
                inputs,
                [self._scale, self._unit],
                [*capacities, *outputs],
            )()
            self._max_capacity.copy_(network.edge_problems.max(solver.conductance) * self._unit)
            network.bind_excess(scratch, solver.rhs)()
            solver.shift.zero_()
            solver.update_matrix()
            solver.solve_system(
                INITIAL_TOLERANCE * network.node_problems.sum(solver.rhs), INITIAL_CG_LIMIT
            )
            network.bind_potential_update(self._x)()
            self.cut.update()
            self._scale.copy_(formulas.get_scale(self.cut.capacity, self._flow_bound))
            if not (self._max_capacity > formulas.RESTART_RATIO * self._scale).any():
                break
        compute_differences()
        scale = self._scale / self._unit
        constants = INITIAL_SLACK * scale / self._slack_count.sqrt(), scale / self._slack_count
        outputs = [*self._edge_state, scratch]
        edges.bind_formula(formulas.initialize_edges, [*capacities, scratch], constants, outputs)()
        edges.bind_sum(scratch, self._duality_gap)()
        self._value.zero_()
        self._source_side_excess.zero_()
        self._assess()
        self.status = Status(*self._status.tolist())

    def _bind_linearization(self) -> BoundKernel:
        """Fill the solver's buffers, `_mu` and `_tolerance`, and `_step` for fixed potentials."""
        network, solver, scratch = self.network, self.network.solver, self._scratch
        resistance, shift = network.allocate_scalars(2)
        bounds = self.lower, self.cut.capacity, self._scale, self._unit
        return network.capture_kernels(
            network.backend.bind_elementwise(
                formulas.plan_round,
                [*bounds, self._duality_gap, self._cut_gap, self._slack_count, *self._limits],
                [self._mu, resistance, shift, self._tolerance],
            ),
            bind_incidence(network.edges, self._x, scratch),
            network.edge_binder.bind_formula(
                formulas.linearize_edges,
                [*self._edge_state, scratch],
                [self._mu, resistance],
                [solver.conductance, self._step, scratch],
            ),
            network.bind_excess(scratch, solver.rhs),
            network.node_binder.bind_broadcast(shift, solver.shift),
        )

    def _bind_step(self) -> BoundKernel:
        """Apply the solver's result, and measure the new iterate."""
        network, solver, scratch = self.network, self.network.solver, self._scratch
        edges, nodes, flow = network.edge_binder, network.node_binder, self._edge_state[0]
        excesses = solver.rhs, solver.x  # free until the next round
        return network.capture_kernels(
            network.bind_solution_differences(scratch),
            edges.bind_formula(
                formulas.step_edges,
                [*self._edge_state, solver.conductance, self._step, scratch],
                [self._mu],
                [*self._edge_state, scratch],
            ),
            edges.bind_sum(scratch, self._duality_gap),
            network.bind_potential_update(self._x),
            self.cut.update,
            network.bind_value(flow, self._value),
            network.bind_excess(flow, solver.rhs),
            nodes.bind_formula(formulas.split_excess, [solver.rhs, self.cut.side], [], excesses),
            nodes.bind_sum(excesses[0], self._stranded_excess),
            nodes.bind_sum(excesses[1], self._source_side_excess),
            self._assess,
        )

    def _bind_assessment(self) -> BoundKernel:
        """Update `lower`, `_scale`, `_cut_gap` and `_status`."""
        bounds = self.lower, self.cut.capacity, self._flow_bound, self._max_capacity
        measurements = self._value, self._stranded_excess, self._source_side_excess
        inputs = *bounds, self._unit, *measurements, self._duality_gap, *self._limits
        return self.network.bind_status(
            formulas.assess_round, inputs, [self.lower, self._scale, self._cut_gap], self._status
        )

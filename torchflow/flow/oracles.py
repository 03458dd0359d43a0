"""The oracles of multiplicative weights: edge weights in, a unit source-to-sink flow out."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from torchflow.flow.network import GroundedNetwork
from torchflow.flow.shortest_paths import ShortestPaths
from torchflow.kernels import BoundKernel, chain_kernels
from torchflow.kernels.incidence import bind_incidence

EXCESS_TOLERANCE = 0.02  # times the accuracy: the excess that an electrical flow may leave
MAX_CG_ITERATIONS = 60
MAX_SOLVES = 3  # for one flow; a solve is repeated if its tolerance proves too loose
EXTRAPOLATION = 0.5  # a solve starts this fraction of the last change beyond the last potentials


class Oracle(ABC):
    """Finds a flow with a small weighted mean congestion.

    Fill `weights`, `capacity` and each problem's `accuracy`, and call `route_unit_flow`. Then
    `flow` has the value 1 in each problem, and `potentials` fall from 1 at the sources to 0 at the
    sinks.
    """

    default_eps: float
    initial_rate: float  # the increase per round of the most congested edge's log weight
    momentum: float  # the fraction of the last change of the log weights that is repeated
    averaging_exponent: int  # round t has weight t to this power in the mean flow
    max_rounds: int
    check_interval: int  # rounds between two searches for a cut
    first_stall_check: int  # a power of two; from this round on, a stalled rate is reduced

    def __init__(self, network: GroundedNetwork) -> None:
        self.network, self.potentials = network, network.allocate_potentials()
        self.weights, self.capacity, self.flow = (
            network.edge_binder.allocate_vector() for _ in range(3)
        )
        self.accuracy = torch.ones_like(network.unit)

    @abstractmethod
    def route_unit_flow(self) -> None: ...


class ElectricalOracle(Oracle):
    """The flow of least energy for resistances weight / capacity², warm-started from the last."""

    # Near the optimum, a congestion falls at most in proportion to its weight. So the iteration is
    # stable for any rate below 2 (1 + momentum).
    default_eps, initial_rate, momentum, averaging_exponent = 0.01, 1.5, 0.6, 3
    max_rounds, check_interval, first_stall_check = 3000, 1, 128

    def __init__(self, network: GroundedNetwork) -> None:
        super().__init__(network)
        solver, edges, backend = network.solver, network.edge_binder, network.backend
        self._scratch, self._previous = edges.allocate_vector(), network.allocate_potentials()
        self._tolerance, initial_energy, energy, shift = network.allocate_scalars(4)
        self._is_inaccurate, x = energy.new_zeros(1), self.potentials
        node_count = energy.new_full((1,), 1 + network.num_free)
        self._start = network.capture_kernels(
            backend.bind_elementwise(
                _extrapolate_potentials, [x, self._previous], [x, self._previous]
            ),
            backend.bind_elementwise(
                _compute_conductance, [self.capacity, self.weights], [solver.conductance]
            ),
            self._bind_current(initial_energy),
        )
        self._linearize = network.capture_kernels(
            network.bind_excess(self.flow, solver.rhs),
            backend.bind_elementwise(
                _plan_solve, [initial_energy, self.accuracy, node_count], [self._tolerance, shift]
            ),
            network.node_binder.bind_broadcast(shift, solver.shift),
        )
        self._advance = network.capture_kernels(
            network.bind_potential_update(x),
            self._bind_current(energy),
            network.bind_status(
                _assess_solve, [energy, initial_energy], [initial_energy], self._is_inaccurate
            ),
        )
        self._normalize = edges.bind_formula(_normalize_flow, [self.flow], [energy], [self.flow])
        self._is_warm = False

    def route_unit_flow(self) -> None:
        solver = self.network.solver
        self._start()
        for _ in range(MAX_SOLVES):
            self._linearize()
            solver.update_matrix()
            solver.solve_system(self._tolerance, MAX_CG_ITERATIONS)
            self._advance()
            if not self._is_inaccurate:
                break
        self._normalize()
        if not self._is_warm:  # the change from the initial potentials predicts nothing
            self._previous.copy_(self.potentials)
            self._is_warm = True

    def _bind_current(self, energy: Tensor) -> BoundKernel:
        """flow = the current for `potentials`. Its `energy` equals its value at the solution."""
        network, flow, scratch = self.network, self.flow, self._scratch
        inputs = network.solver.conductance, flow
        return chain_kernels(
            [
                bind_incidence(network.edges, self.potentials, flow),
                network.backend.bind_elementwise(_compute_current, inputs, [flow, scratch]),
                network.edge_binder.bind_sum(scratch, energy),
            ]
        )


class ShortestPathOracle(Oracle):
    """The shortest path for lengths weight / capacity."""

    default_eps, initial_rate, momentum, averaging_exponent = 0.1, 2.0, 0.0, 0
    max_rounds, check_interval, first_stall_check = 1_000_000, 16, 128

    def __init__(self, network: GroundedNetwork) -> None:
        super().__init__(network)
        num_free, edges = network.num_free, network.edges
        # The network's problems share their terminals. Here each needs its own.
        sources = num_free + 2 * torch.arange(network.num_problems, device=edges.device)
        edges = torch.where(edges < num_free, edges, edges + 2 * network.edge_problems.label)
        self._sinks = sources + 1
        self._search = ShortestPaths(
            edges, num_free + 2 * network.num_problems, sources, self._sinks
        )

    def route_unit_flow(self) -> None:
        distance, flow = self._search(self.weights / self.capacity)
        self.flow.copy_(flow)
        sink_distance = self.network.node_problems.broadcast(distance[self._sinks])
        self.potentials[:-2] = 1 - distance[: self.network.num_free] / sink_distance


def _extrapolate_potentials(x: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
    """Return the initial potentials of a solve, and a copy of `x`."""
    return (x + EXTRAPOLATION * (x - previous)).clamp_min_(0).clamp_max_(1), x + 0


def _compute_conductance(capacity: Tensor, weights: Tensor) -> tuple[Tensor]:
    return (capacity * capacity / weights,)


def _compute_current(conductance: Tensor, difference: Tensor) -> tuple[Tensor, Tensor]:
    """Return each edge's current and energy."""
    current = conductance * difference
    return current, current * difference


def _plan_solve(energy: Tensor, accuracy: Tensor, node_count: Tensor) -> tuple[Tensor, Tensor]:
    """Return the solver's tolerance, and a shift that adds far less excess than that."""
    tolerance = EXCESS_TOLERANCE * accuracy * energy
    return tolerance, 1e-6 * tolerance / node_count


def _assess_solve(energy: Tensor, initial_energy: Tensor) -> tuple[Tensor, Tensor]:
    """Return a copy of `energy`, and 1 if the tolerance was relative to a much larger one."""
    return energy + 0, (2 * energy < initial_energy).double()


def _normalize_flow(current: Tensor, energy: Tensor) -> tuple[Tensor]:
    return (current / energy.clamp_min(1e-300),)

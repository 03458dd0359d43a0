"""Maximum flow by multiplicative weights over the edges, for undirected graphs.

Each round the oracle returns a unit flow for the current weights, and each edge's weight grows with
its congestion. The mean flow, divided by its largest congestion, is feasible, and thresholds of the
oracle's potentials are cuts. The loop stops on the measured gap between the two.

A flow's width, its largest congestion, limits the step. Two techniques reduce that cost.
Christiano, Kelner, Mądry, Spielman and Teng add eps / m to every weight. Garg and Könemann weight
each flow by the inverse of its own width, where Plotkin, Shmoys and Tardos use the largest width
for all. No log weight falls below that of eps / m, so that an edge responds as soon as it is
congested.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchflow.certificate import compute_relative_gap
from torchflow.flow._numba.flow_verification import CONSERVATION_TOLERANCE
from torchflow.flow.certificate import Round
from torchflow.flow.network import GroundedNetwork
from torchflow.flow.oracles import MAX_CG_ITERATIONS, Oracle
from torchflow.flow.problem import MaxFlowProblem, require_bounded
from torchflow.flow.sweep_cut import BestCut
from torchflow.flow.undirected import UndirectedView
from torchflow.kernels import BoundKernel, chain_kernels
from torchflow.progress import estimate_progress

CAPACITY_LIMIT_FACTOR = 2.0  # no edge needs more capacity than the best cut
MIN_CAPACITY = 1e-13  # relative to the best cut; smaller capacities are clamped until the end
RESTART_RATIO = 4.0  # restart when the best cut has fallen by this factor
TEXTBOOK_FLOOR = 1e-9  # replaces eps in the weights without width reduction
WIDTH_DECAY = 0.97  # the factor on the largest width so far, per round
STALL_RATIO = 0.8  # the rate is halved if doubling the rounds leaves this fraction of the error
MAX_CORRECTIONS = 8  # electrical flows that route the final excess to the terminals


def solve_multiplicative(
    problem: MaxFlowProblem,
    oracle_type: type[Oracle],
    eps: float,
    reduce_width: bool,
    callback: Callable[[Round], object] | None,
) -> tuple[Tensor, Tensor, int]:
    """Return the flow, the cut and the number of rounds. The caller checks the gap."""
    view = UndirectedView(problem)
    require_bounded(view.problem)
    network = GroundedNetwork(view.problem)
    solver, rounds = MwuFlowSolver(oracle_type(network), eps, reduce_width), 0
    flow = torch.zeros_like(network.capacities[0])
    while len(flow):
        solver.run_round()
        rounds += 1
        if is_checked := solver.is_check_due:
            solver.update_bounds()
        if callback:
            callback(_create_round(view, solver, rounds))
        if (is_checked and solver.gap <= 0.98 * eps) or rounds == oracle_type.max_rounds:
            flow = solver.compute_feasible_flow()
            if solver.gap <= 0.999 * eps or rounds == oracle_type.max_rounds:
                break
    flow, side = network.restore_layout(flow, solver.cut.side)
    return view.expand_flow(flow), side, rounds


class MwuFlowSolver:
    """The weights, the mean flow, and each problem's `lower` bound and best `cut`.

    Attributes:
        gap: the largest gap among the problems, at the last check.
    """

    def __init__(self, oracle: Oracle, eps: float, reduce_width: bool) -> None:
        self.oracle, self.network, self.eps, self.gap = oracle, oracle.network, eps, 1.0
        network, allocate = self.network, self.network.edge_binder.allocate_vector
        self._log_weights, self._velocity, self._flow_sum = (allocate() for _ in range(3))
        self._best_flow, self._congestion, self._scratch = (
            allocate().zero_(),
            allocate(),
            allocate(),
        )
        self.cut = BestCut(network, oracle.potentials, oracle.capacity, oracle.capacity)
        scalars = network.allocate_scalars(6)
        self.lower, self._unit, self._rate, self._error, self._width, self._max_width = scalars
        self._round_weight, self._status = scalars.new_zeros(1), scalars.new_zeros(2)
        self._floor_sum = eps if reduce_width else TEXTBOOK_FLOOR
        self._floor = self._floor_sum / network.edge_problems.count_items().double()

        self._load_weights = self._bind_weights()
        self._update_weights = self._bind_weight_update(reduce_width)
        inputs = self.lower, self.cut.capacity, self._unit, scalars.new_full((1,), eps)
        self._assess = network.bind_status(_assess_round, inputs, [oracle.accuracy], self._status)
        self._update_bounds = network.capture_kernels(
            self.cut.update, *map(self._bind_best_flow, (self._flow_sum, oracle.flow)), self._assess
        )
        self._initialize_iterate()

    def run_round(self) -> None:
        """Call the oracle, and update the weights and the mean flow."""
        self._rounds += 1
        self._round_weight.fill_(self._rounds**self.oracle.averaging_exponent)
        self._load_weights()
        self.oracle.route_unit_flow()
        self._update_weights()

    @property
    def width(self) -> Tensor:
        """The largest congestion of the last flow, scaled to the capacity of the best cut."""
        return self._width * self.cut.capacity / self._unit

    @property
    def is_check_due(self) -> bool:
        return self._rounds == 1 or self._rounds % self.oracle.check_interval == 0

    def update_bounds(self) -> None:
        """Keep the best flow and the best cut."""
        self._update_bounds()
        self.gap, needs_restart = self._status.tolist()
        if needs_restart:
            self._initialize_iterate()
        elif self._rounds >= self.oracle.first_stall_check and self._rounds.bit_count() == 1:
            error = self.cut.capacity / self.lower - 1
            reduced_rate = (self._rate / 2).clamp_(min=self.eps)
            is_stalled = error > STALL_RATIO * self._error
            self._rate.copy_(torch.where(is_stalled, reduced_rate, self._rate))
            self._error.copy_(error)

    def compute_feasible_flow(self) -> Tensor:
        """Return the best flow with its excess routed to the terminals, and update the bounds."""
        network, capacity = self.network, self.oracle.capacity
        flow = self._best_flow / network.broadcast_to_edges(self._unit)
        tolerance = (0.5 * CONSERVATION_TOLERANCE * self.lower / self._unit).clamp(min=1e-300)
        for _ in range(MAX_CORRECTIONS):
            excess = network.compute_excess(flow)
            if (network.node_problems.sum(excess.abs()) <= tolerance).all():
                break
            residual = (capacity - flow.abs()).clamp_(min=0).add_(capacity, alpha=self.eps)
            flow += network.route_electrically(residual, excess, tolerance / 5, MAX_CG_ITERATIONS)
        self.lower.fill_(-math.inf)
        chain_kernels([self._bind_best_flow(flow), self._assess])()
        self.gap = float(self._status[0])
        return self._best_flow.clamp(-network.capacities[0], network.capacities[0])

    def _initialize_iterate(self) -> None:
        """Reset the weights and the mean flow, and rescale the capacities by the best cut."""
        network, capacity = self.network, self.oracle.capacity
        self._unit.copy_(self.cut.capacity.minimum(network.total_capacity).clamp(min=1e-300))
        torch.div(network.capacities[0], network.broadcast_to_edges(self._unit), out=capacity)
        capacity.clamp_(MIN_CAPACITY, CAPACITY_LIMIT_FACTOR)
        for each in (self._log_weights, self._velocity, self._flow_sum, self._max_width):
            each.zero_()
        self._rate.fill_(self.oracle.initial_rate)
        self._error.fill_(math.inf)
        self._rounds = 0

    def _bind_weights(self) -> BoundKernel:
        """Normalize the log weights in each problem, and fill the oracle's weights."""
        edges, weights = self.network.edge_binder, self.oracle.weights
        total, state = torch.empty_like(self._unit), [self._log_weights, self._velocity, weights]
        return self.network.capture_kernels(
            partial(torch.exp, self._log_weights, out=weights),
            edges.bind_sum(weights, total),
            edges.bind_formula(_normalize_weights, state, [total, self._floor], state),
        )

    def _bind_weight_update(self, reduce_width: bool) -> BoundKernel:
        network, oracle, edges = self.network, self.oracle, self.network.edge_binder
        mean, gain, flow_weight, decay, momentum, weight_sum = network.allocate_scalars(6)
        decay.fill_(0 if reduce_width else WIDTH_DECAY)
        momentum.fill_(oracle.momentum if reduce_width else 0)
        weight_sum.fill_(1 + self._floor_sum)
        inputs = oracle.flow, oracle.capacity, oracle.weights
        state = self._log_weights, self._velocity, self._flow_sum
        return network.capture_kernels(
            edges.bind_formula(_weigh_congestion, inputs, [], [self._congestion, self._scratch]),
            edges.bind_max(self._congestion, self._width),
            edges.bind_sum(self._scratch, mean),
            network.backend.bind_elementwise(
                _plan_step,
                [
                    mean,
                    weight_sum,
                    self._width,
                    self._max_width,
                    decay,
                    self._rate,
                    self._round_weight,
                ],
                [mean, self._max_width, gain, flow_weight],
            ),
            edges.bind_formula(
                _step_edges,
                [*state, oracle.flow, self._congestion],
                [mean, gain, momentum, flow_weight],
                state,
            ),
        )

    def _bind_best_flow(self, flow: Tensor) -> BoundKernel:
        """Keep the largest multiple of `flow` within capacity, where it improves on `lower`."""
        network, edges, excess = self.network, self.network.edge_binder, self.network.solver.rhs
        width, value, stranded_excess = network.allocate_scalars(3)
        inputs = value, stranded_excess, width, self._unit, self.lower, self.cut.capacity
        return chain_kernels(
            [
                edges.bind_formula(
                    _compute_congestion, [flow, self.oracle.capacity], [], [self._congestion]
                ),
                edges.bind_max(self._congestion, width),
                network.bind_value(flow, value),
                network.bind_excess(flow, excess),
                partial(excess.clamp_min_, 0),
                network.node_binder.bind_sum(excess, stranded_excess),
                network.backend.bind_elementwise(_compare_flow, inputs, [self.lower, width]),
                edges.bind_formula(
                    _select_flow, [flow, self._best_flow], [width, self._unit], [self._best_flow]
                ),
            ]
        )


def _create_round(view: UndirectedView, solver: MwuFlowSolver, rounds: int) -> Round:
    problem, network = view.problem, solver.network
    bounds = solver.lower * network.unit, solver.cut.capacity * network.unit
    lower, upper, width = map(problem.batch.unstack_problems, (*bounds, solver.width))
    weights = view.expand_values(network.restore_edges(solver.oracle.weights))
    fraction = estimate_progress(solver.gap, solver.eps)
    return Round(
        rounds, fraction, lower, upper, weights if problem.batched else weights[:, 0], width
    )


# Formulas for each problem


def _plan_step(
    weighted_congestion: Tensor,
    weight_sum: Tensor,
    width: Tensor,
    max_width: Tensor,
    decay: Tensor,
    rate: Tensor,
    round_weight: Tensor,
) -> tuple[Tensor, ...]:
    """Return the mean congestion, the new `max_width`, the gain, and the last flow's weight."""
    max_width = width.maximum(decay * max_width).clamp_min_(1e-300)
    return weighted_congestion / weight_sum, max_width, rate / max_width, round_weight / max_width


def _compare_flow(
    value: Tensor,
    stranded_excess: Tensor,
    width: Tensor,
    unit: Tensor,
    lower: Tensor,
    upper: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the new lower bound, and the flow's `width` if that improved, or else 0."""
    width = width.clamp_min(1e-300)
    bound = ((value - stranded_excess) / width * unit).minimum(upper)
    return lower.maximum(bound), torch.where(bound > lower, width, 0.0)


def _assess_round(lower: Tensor, upper: Tensor, unit: Tensor, eps: Tensor) -> tuple[Tensor, ...]:
    """Return the oracle's accuracy, the gap, and 1 if the capacities need a tighter clamp."""
    gap, needs_restart = compute_relative_gap(lower, upper), RESTART_RATIO * upper < unit
    return gap.maximum(eps), gap, ((upper > 0) & needs_restart).double()


# Formulas for each edge


def _normalize_weights(
    log_weights: Tensor, velocity: Tensor, weights: Tensor, total: Tensor, floor: Tensor
) -> tuple[Tensor, ...]:
    log_weights, min_log_weight = log_weights - total.log(), floor.log()
    velocity = torch.where(log_weights > min_log_weight, velocity, 0.0)
    return log_weights.maximum(min_log_weight), velocity, (weights / total).add_(floor)


def _compute_congestion(flow: Tensor, capacity: Tensor) -> tuple[Tensor]:
    return (flow.abs().div_(capacity),)


def _weigh_congestion(flow: Tensor, capacity: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    (congestion,) = _compute_congestion(flow, capacity)
    return congestion, weights * congestion


def _step_edges(
    log_weights: Tensor,
    velocity: Tensor,
    flow_sum: Tensor,
    flow: Tensor,
    congestion: Tensor,
    mean_congestion: Tensor,
    gain: Tensor,
    momentum: Tensor,
    flow_weight: Tensor,
) -> tuple[Tensor, ...]:
    velocity = (congestion - mean_congestion).mul_(gain).addcmul_(momentum, velocity)
    return log_weights + velocity, velocity, flow_sum.addcmul(flow, flow_weight)


def _select_flow(flow: Tensor, best_flow: Tensor, width: Tensor, unit: Tensor) -> tuple[Tensor]:
    return (torch.where(width > 0, flow / width * unit, best_flow),)

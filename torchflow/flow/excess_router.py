"""Routes the excess of an interior point's flow to the terminals, within the capacities."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchflow.flow.network import GroundedNetwork
from torchflow.flow.repair import route_on_forest
from torchflow.kernels.incidence import bind_incidence

MAX_FORESTS = 4  # in one repair; each avoids the edges that the last one saturated
MIN_FOREST_REDUCTION = 4.0  # of the excess, without which a further forest is not tried
MAX_ROUGH_CORRECTIONS = 3
ROUGH_TOLERANCE = 0.5  # times the excess
MIN_ROUGH_REDUCTION = 1.5  # of the excess, without which a further rough correction is not tried
MAX_ROUGH_CG_ITERATIONS, MAX_CG_ITERATIONS = 6, 40


class ExcessRouter(NamedTuple):
    """The finite `capacities` along and against the edges, and a buffer for the `residual` ones."""

    network: GroundedNetwork
    capacities: tuple[Tensor, Tensor]
    residual: Tensor

    def route_excess(
        self, flow: Tensor, tolerance: Tensor, max_corrections: int
    ) -> tuple[Tensor, bool]:
        """Return a new flow, and whether each problem's excess is within its `tolerance`.

        Where no spanning forest can carry the excess, rough electrical flows spread it for as long
        as they reduce it. Up to `max_corrections` accurate ones follow.
        """
        last_ratio, rough_count = torch.inf, 0
        while True:
            repaired, is_conserved = self._route_on_forests(flow, tolerance)
            if is_conserved:
                return repaired, True
            flow, residual = self._clamp_flow(flow)
            excess = self.network.compute_excess(flow)
            total_excess, ratio = self._measure_excess(excess, tolerance)
            if rough_count < MAX_ROUGH_CORRECTIONS and ratio < last_ratio / MIN_ROUGH_REDUCTION:
                last_ratio, rough_count = ratio, rough_count + 1
                limits = ROUGH_TOLERANCE * total_excess + tolerance, MAX_ROUGH_CG_ITERATIONS
            elif max_corrections:
                last_ratio, max_corrections = 0.0, max_corrections - 1
                limits = tolerance / 5, MAX_CG_ITERATIONS
            else:
                return flow, False
            flow += self.network.route_electrically(residual, excess, *limits)

    def _route_on_forests(self, flow: Tensor, tolerance: Tensor) -> tuple[Tensor, bool]:
        """Return a flow within the capacities, and whether its excess is within `tolerance`."""
        network, last_ratio = self.network, torch.inf
        for forest_count in range(MAX_FORESTS + 1):
            flow, _ = self._clamp_flow(flow)
            excess = network.compute_excess(flow)
            _, ratio = self._measure_excess(excess, tolerance)
            if not 1 < ratio < last_ratio / MIN_FOREST_REDUCTION or forest_count == MAX_FORESTS:
                break
            weight = self._compute_forest_weights(flow, excess)
            flow, last_ratio = flow.add_(route_on_forest(network.edges, weight, excess)), ratio
        return flow, ratio <= 1

    def _measure_excess(self, excess: Tensor, tolerance: Tensor) -> tuple[Tensor, float]:
        """Return each problem's total excess, and its largest ratio to `tolerance`."""
        total = self.network.node_problems.sum(excess.abs())
        return total, max((total / tolerance).tolist(), default=0)

    def _compute_forest_weights(self, flow: Tensor, excess: Tensor) -> Tensor:
        network, weight = self.network, self.residual
        bind_incidence(network.edges, torch.cat((excess, excess.new_zeros(2))), weight)()
        inputs = flow, *self.capacities, weight
        network.backend.bind_elementwise(_compute_forest_weight, inputs, [weight])()
        return weight

    def _clamp_flow(self, flow: Tensor) -> tuple[Tensor, Tensor]:
        clamped, residual = self.network.edge_binder.allocate_vector(), self.residual
        inputs = flow, *self.capacities
        self.network.backend.bind_elementwise(_clamp_flow, inputs, [clamped, residual])()
        return clamped, residual


def _clamp_flow(flow: Tensor, forward: Tensor, backward: Tensor) -> tuple[Tensor, Tensor]:
    """Return `flow` within the capacities, and the smaller of its residual capacities."""
    flow = flow.minimum(forward).clamp_min_(-backward)
    return flow, (forward - flow).clamp_max_(backward + flow)


def _compute_forest_weight(
    flow: Tensor, forward: Tensor, backward: Tensor, excess_difference: Tensor
) -> tuple[Tensor]:
    """Return the smaller residual capacity, or more if the edge can level its ends' excesses.

    All edges of a node between two minimum cuts are saturated, and only some can drain its excess.
    """
    forward, backward = forward - flow, backward + flow
    usable = torch.where(excess_difference > 0, forward, backward)
    return (forward.minimum(backward).maximum(usable.minimum(2 * excess_difference.abs())),)

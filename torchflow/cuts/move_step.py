"""One synchronous step of node moves on many cuts, in tensor operations.

All moves of a step go to the same side, so adjacent moves gain at least the sum of their gains and
need no conflict filter. A node's rank is the bucket of its noisy gain per unit of weight, plus a
random fraction. A histogram of the buckets gives the rank below which the moves keep the balance,
without a sort. `_triton/moves.py` has the same step in three kernels.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchflow.cuts.bisection_problem import BisectionProblem
from torchflow.cuts.csr_batch import list_row_entries
from torchflow.kernels import BoundKernel

# NUM_MAGNITUDES buckets hold the positive gains, and as many the others. Frozen nodes are last.
NUM_MAGNITUDES, FROZEN_BUCKET = 63, 126
BUCKETS_PER_OCTAVE, UNIT_MAGNITUDE = 4, 48  # a gain of 1 has the magnitude UNIT_MAGNITUDE
# Steps alternate between the sides. Every third may violate the balance, by the fraction
# MAX_VIOLATION · temperature of the node weight. Without that limit, hubs would absorb their side.
VIOLATION_PERIOD, MAX_VIOLATION = 3, 0.05
# The noise favours one side for DRIFT_STEPS, and then the other. Moves of zero gain then sweep
# along the boundary and straighten it, which by diffusion alone takes quadratically many steps.
DRIFT, DRIFT_STEPS = 2.5, 24
NOISE_STRIDE = 7  # rows by which each step shifts the tables of random numbers


class MoveState(NamedTuple):
    """k cuts of each graph, and the band of b nodes that contains their cut edges."""

    nodes: Tensor  # (b,) int64, ascending
    graph: Tensor  # (b,) of each band node, as are the next five
    is_movable: Tensor  # False if the node may have a neighbour outside the band
    node_weight: Tensor
    degree: Tensor
    noise_scale: Tensor  # of a gain, at temperature 1
    gain_scale: Tensor  # to a gain per unit of node weight, in the graph's typical units
    outside_weight: Tensor  # (2, graphs, k) the node weight of each side that is not in the band
    temperatures: Tensor  # (steps,)
    logistic: Tensor  # (b + NOISE_STRIDE · steps, k) random numbers
    uniform: Tensor  # in the same shape
    side: Tensor  # (n, k) float64 0 or 1, the current cuts
    best_side: Tensor  # (b, k) the cheapest cuts before the last step
    best_cost: Tensor  # (graphs, k)


def bind_move_step(problem: BisectionProblem, state: MoveState) -> BoundKernel:
    """Return a kernel whose i-th call updates the best cuts, and then takes step i."""
    matrix, (num_graphs, k), graph = problem.adjacency, state.best_cost.shape, state.graph
    row, entry = list_row_entries(matrix, state.nodes)
    neighbors, values = matrix.indices[entry], matrix.values[entry, None]
    first_bucket = (graph[:, None] * k + torch.arange(k, device=graph.device)) * (FROZEN_BUCKET + 1)
    steps = iter(range(len(state.temperatures)))

    def take_step() -> None:
        step = next(steps)
        source, side = step % 2, state.side.index_select(0, state.nodes)
        to_true = torch.zeros_like(side).index_add_(0, row, values * state.side[neighbors])
        noise_rows = slice(NOISE_STRIDE * step, NOISE_STRIDE * step + len(side))
        noise = state.logistic[noise_rows] + DRIFT * (1 - 2 * ((step + step // DRIFT_STEPS) % 2))
        noise = state.temperatures[step] * state.noise_scale[:, None] * noise
        gain = (2 * to_true - state.degree[:, None]) * (1 - 2 * source) + noise
        bucket = _compute_buckets(gain * state.gain_scale[:, None])
        bucket = bucket.where(state.is_movable[:, None], FROZEN_BUCKET)
        is_source = side == source
        histogram = side.new_zeros(num_graphs, k, FROZEN_BUCKET + 1)
        supply = state.node_weight[:, None] * is_source
        histogram.view(-1).index_add_(0, (first_bucket + bucket).flatten(), supply.flatten())

        cut_weight = side.new_zeros(num_graphs, k).index_add_(0, graph, to_true * (1 - side))
        source_weight = state.outside_weight[source] + histogram.sum(2)
        true_weight = source_weight if source else problem.total_weight[:, None] - source_weight
        cost = problem.compute_cost(cut_weight, true_weight)
        is_best = (cost < state.best_cost)[graph]
        torch.where(is_best, side > 0, state.best_side, out=state.best_side)
        torch.minimum(cost, state.best_cost, out=state.best_cost)

        deficits = problem.get_weight_deficits(true_weight)
        surplus = -deficits[source]
        if step % VIOLATION_PERIOD == 0:
            violation = MAX_VIOLATION * state.temperatures[step] * problem.total_weight[:, None]
            surplus = surplus.clamp_min(0) + violation
        threshold = _find_thresholds(histogram[..., :-1], deficits[1 - source], surplus)
        is_moved = is_source & (state.uniform[noise_rows] < threshold[graph] - bucket)
        state.side.index_copy_(0, state.nodes, side.masked_fill(is_moved, 1 - source))

    return take_step


def _compute_buckets(gain: Tensor) -> Tensor:
    """Return buckets on a logarithmic scale, which do not increase with `gain`."""
    magnitude = BUCKETS_PER_OCTAVE * gain.abs().float().log2() + UNIT_MAGNITUDE
    magnitude = magnitude.clamp_(0, NUM_MAGNITUDES - 1).long()
    return torch.where(gain > 0, NUM_MAGNITUDES - 1 - magnitude, NUM_MAGNITUDES + magnitude)


def _find_thresholds(histogram: Tensor, deficit: Tensor, surplus: Tensor) -> Tensor:
    """Return the ranks that move the positive gains, but a weight of `deficit` to `surplus`."""
    positive = histogram[..., :NUM_MAGNITUDES].sum(2)
    amount = positive.maximum(deficit).minimum(surplus)
    remaining = amount[..., None] - (histogram.cumsum(2) - histogram)
    fractions = torch.where(remaining > 0, (remaining / histogram).clamp_max_(1), 0)
    return torch.where(amount == positive, NUM_MAGNITUDES, fractions.sum(2))

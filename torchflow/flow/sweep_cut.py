"""The lightest cut among equally spaced thresholds of the potentials."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchflow.dispatch import Target
from torchflow.flow.network import GroundedNetwork
from torchflow.kernels import BoundKernel, Segments, chain_kernels
from torchflow.kernels.incidence import apply_incidence

NUM_THRESHOLDS = 256  # a power of two, so that scaling by it is exact


class Sweep(NamedTuple):
    """The buffers of a sweep. Each pair of capacities is along and against the edges."""

    edges: Tensor
    edge_problems: Segments
    x: Tensor  # the potentials: 1 at the sources, and 0 at the sinks
    clamped_capacities: tuple[Tensor, Tensor]  # finite, for choosing `threshold`
    capacities: tuple[Tensor, Tensor]
    threshold: Tensor  # of each problem, in (0, 1]; the cut is x >= threshold
    cut_capacity: Tensor  # under `capacities`


class BestCut:
    """Each problem's lightest cut so far: its `capacity`, and the `side` of each free node.

    `update` sweeps the potentials `x`, under the finite capacities `forward` and `backward`.
    """

    def __init__(
        self, network: GroundedNetwork, x: Tensor, forward: Tensor, backward: Tensor
    ) -> None:
        self.capacity = x.new_full((network.num_problems,), math.inf)
        self.side = x.new_zeros(network.num_free, dtype=torch.bool)
        threshold, candidate = x.new_empty(2, network.num_problems)
        inputs = network.edges, network.edge_problems, x, (forward, backward), network.capacities
        sweep = Sweep(*inputs, threshold, candidate)
        run_sweep = _select_binder(network.backend.target)(sweep, NUM_THRESHOLDS)
        select_cut = network.backend.bind_elementwise(
            _select_cut, [threshold, candidate, self.capacity], [threshold, self.capacity]
        )
        select_side = network.node_binder.bind_formula(
            _select_side, [x[: network.num_free], self.side], [threshold], [self.side]
        )
        self.update = chain_kernels([run_sweep, select_cut, select_side])


def bind_sweep(sweep: Sweep, threshold_count: int) -> BoundKernel:
    """Fill `threshold` and `cut_capacity`, by a histogram of the edges that cross any threshold."""
    edges, edge_problems, x, clamped_capacities, capacities, threshold, cut_capacity = sweep

    def run_kernel() -> None:
        bucket = (x * threshold_count).nan_to_num_(0.0).clamp_(0, threshold_count).floor_()
        edge = apply_incidence(edges, bucket).nonzero()[:, 0]
        tail, head = bucket[edges[:, edge]].long()
        clamped, capacity = (
            torch.where(tail > head, forward[edge], backward[edge])
            for forward, backward in (clamped_capacities, capacities)
        )
        problems, low, high = edge_problems.select(edge), tail.minimum(head), tail.maximum(head)
        changes = x.new_zeros(problems.size, threshold_count + 1)
        offset = problems.label * (threshold_count + 1)
        changes.view(-1).index_add_(0, offset + low, clamped)
        changes.view(-1).index_add_(0, offset + high, clamped, alpha=-1)
        best = changes.cumsum(1)[:, :-1].argmin(1)
        crosses = (low <= problems.broadcast(best)) & (problems.broadcast(best) < high)
        cut_capacity.copy_(problems.sum(capacity.masked_fill_(~crosses, 0)))
        threshold.copy_(best + 1).div_(threshold_count)

    return run_kernel


def _select_binder(target: Target) -> Callable[[Sweep, int], BoundKernel]:
    if target is Target.CPU_COMPILED:
        from torchflow.flow._numba import sweep_cut as numba_kernels

        return numba_kernels.bind_sweep
    # The Triton kernels add in any order.
    if target is Target.TRITON and not torch.are_deterministic_algorithms_enabled():
        from torchflow.flow._triton import sweep_cut as triton_kernels

        return triton_kernels.bind_sweep
    return bind_sweep


def _select_cut(threshold: Tensor, candidate: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
    """Return `threshold`, or 0 if its cut is no lighter, and the lighter capacity."""
    return torch.where(candidate < best, threshold, 0.0), candidate.minimum(best)


def _select_side(x: Tensor, side: Tensor, threshold: Tensor) -> tuple[Tensor]:
    is_new = threshold > 0
    return ((is_new & (x >= threshold)) | (~is_new & side),)

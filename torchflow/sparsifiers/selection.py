"""Selection of items, and allocation of a total, within each segment."""

import torch
from torch import Tensor

from torchflow.kernels import Segments


def mask_first(segments: Segments, counts: Tensor) -> Tensor:
    """Return the mask of each segment's first `counts` items."""
    return segments.rank_items() < segments.broadcast(counts)


def select_largest(segments: Segments, score: Tensor, counts: Tensor, total: int) -> Tensor:
    """Return the indices of each segment's `counts` items of highest non-negative `score`.

    `total` is the sum of `counts`.
    """
    if segments.size == 1:
        return score.topk(total, sorted=False).indices
    order = argsort_nonnegative(1 / score)
    return order[mask_first(segments.select(order), counts)]


def allocate_capped(
    segments: Segments, score: Tensor, cap: Tensor | float, total: Tensor, atol: Tensor | float = 0
) -> Tensor:
    """Return min(cap, c · score), with each segment's c such that it sums to `total` within `atol`.

    The sum is concave in c, so Newton's method increases c to the root without overshooting.
    """
    scale = total / segments.sum(score)
    while True:
        uncapped = segments.broadcast(scale) * score
        allocation = uncapped.clamp(max=cap)
        deficit = total - segments.sum(allocation)
        slope = segments.sum(uncapped.eq_(allocation).mul_(score))
        next_scale = torch.where((deficit > atol) & (slope > 0), scale + deficit / slope, scale)
        if not (next_scale > scale).any():
            return allocation
        scale = next_scale


def argsort_nonnegative(values: Tensor) -> Tensor:
    """Return the stable order of non-negative `values` as float32, whose bits sort faster."""
    return values.float().view(torch.int32).argsort(stable=True)

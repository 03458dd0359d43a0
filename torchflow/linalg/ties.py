"""Comparisons that break near ties by index, so that rounding errors do not decide them.

Rounding differs with a graph's padding, and so with the rest of its batch.
"""

import torch
from torch import Tensor


def find_first_maximum(values: Tensor, rtol: float) -> Tensor:
    """Return the first index along axis 1, which is kept, within `rtol` of a maximum >= 0."""
    is_largest = values >= (1 - rtol) * values.amax(1, keepdim=True)
    return is_largest.max(1, keepdim=True).indices


def number_tied_runs(values: Tensor, rtol: float) -> Tensor:
    """Number the runs of sorted finite `values` whose neighbours are within `rtol`."""
    is_tied = values.diff(prepend=values[..., :1]).abs() <= rtol * values.abs()
    return (~(is_tied & values.isfinite())).cumsum(-1)


def argsort_with_ties(values: Tensor, rtol: float) -> Tensor:
    """Return the ascending order of the 1-D `values`, and their given order within `rtol`."""
    ascending, order = values.sort(stable=True)
    runs = torch.empty_like(order).index_copy_(0, order, number_tied_runs(ascending, rtol))
    return runs.argsort(stable=True)

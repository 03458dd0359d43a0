"""Converts a list of arcs to a list of edges.

Duplicates in one direction add, an unpaired arc is an edge, and opposite arcs that agree are one
edge with their mean weight. Each edge has the order and the direction of its first arc.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from torchflow.dispatch import Target, select_target
from torchflow.errors import InputError
from torchflow.graph.derived import DerivedWeight, WeightSource
from torchflow.graph.edge_list import EdgeList
from torchflow.graph.tensors import allocate_tensor, broadcast_rows, find_first_row, narrow_sums
from torchflow.kernels import Csr
from torchflow.validation import check_choice

Symmetrize = Literal["sum", "mean", "max"]

SYMMETRY_RTOL = 1e-5
ARCS_PER_ELEMENT = 16  # a sorted list triggers JIT compilation at a larger size than a solve
SYMMETRIZE_HINT = 'symmetrize="sum", "mean" or "max"'


class AsymmetricInputError(InputError):
    """The arcs are not symmetric. `arc` is the index of the first invalid one."""

    arc: int


@dataclass(frozen=True, eq=False)
class ArcToEdgeMap:
    """The edge to which each of `arcs` belongs.

    Attributes:
        edges: (2, m) the distinct pairs.
        slot: for each arc, e if it runs along edge e, or m + e if it runs against it.
        count: (2, m) the number of arcs along and against each edge: 0, 1, or 2 for more.
    """

    arcs: EdgeList
    edges: Tensor
    slot: Tensor
    count: Tensor

    @classmethod
    def from_arcs(cls, arcs: EdgeList) -> Self:
        n, a = arcs.num_nodes, arcs.num_edges
        if (
            select_target(arcs.device, a) is Target.CPU_COMPILED
            and n <= 8 * a
            and max(n, a) < 2**30
        ):
            from torchflow.graph._numba.arc_counting_sort import pair_arcs

            return cls(arcs, *map(torch.from_numpy, pair_arcs(arcs.edges.numpy(), n)))
        tail = arcs.edges[0]
        first = _find_first_arcs(arcs.edges, n)
        is_first = first == torch.arange(a, device=first.device)
        edges = arcs.edges[:, is_first]
        m = edges.shape[1]
        slot = (is_first.cumsum(0) - 1)[first] + m * (tail != tail[first])
        return cls(arcs, edges, slot, slot.bincount(minlength=2 * m).clamp(max=2).view(2, m))

    @property
    def has_repeats(self) -> bool:
        """Whether two arcs have the same tail and the same head."""
        return self.count.numel() > 0 and int(self.count.max()) > 1

    def sum_by_direction(self, weight: Tensor) -> Tensor:
        """Return the (2, m, ...) total weight of the arcs along and against each edge."""
        total = allocate_tensor(
            (self.count.numel(), *weight.shape[1:]), weight.dtype, weight.device
        ).zero_()
        return total.index_add_(0, self.slot, weight).unflatten(0, self.count.shape)

    def find_conflicts(self, totals: Tensor, *, allow_unpaired: bool) -> Tensor:
        """Return the mask of asymmetric edges. An unpaired arc is one, unless `allow_unpaired`."""
        forward, backward = totals.detach()
        compared = self.count[1] > 0 if allow_unpaired else self.edges[0] != self.edges[1]
        differs = (forward != backward).logical_and_(broadcast_rows(compared, forward))
        if differs.any():
            differs &= ~torch.isclose(
                forward.double(), backward.double(), rtol=SYMMETRY_RTOL, atol=0
            )
        return differs

    def merge_weights(
        self, weight: Tensor, symmetrize: Symmetrize | None, *, allow_unpaired: bool = False
    ) -> Tensor:
        """Return one weight per edge from one per arc, differentiably."""
        if len(weight) == self.edges.shape[1] and (symmetrize or allow_unpaired):
            return weight
        if weight.is_floating_point() and (symmetrize == "sum" or self.has_repeats):
            sums = self._merge_totals(weight.double(), symmetrize, allow_unpaired)
            return narrow_sums(sums, weight)
        self.check_overflow(weight, both_directions=symmetrize == "sum")
        return self._merge_totals(weight, symmetrize, allow_unpaired)

    def _merge_totals(
        self, weight: Tensor, symmetrize: Symmetrize | None, allow_unpaired: bool
    ) -> Tensor:
        totals = self.sum_by_direction(weight)
        if symmetrize is None:
            conflicts = self.find_conflicts(totals, allow_unpaired=allow_unpaired)
            if conflicts.any():
                raise self._create_asymmetry_error(totals, conflicts)
        is_bidirectional = self.count[1] > 0
        if is_bidirectional.all():
            return _combine_directions(totals, symmetrize)
        index = is_bidirectional.nonzero()[:, 0]
        combined = _combine_directions(totals[:, index], symmetrize)
        return totals[0].to(combined.dtype).index_put_((index,), combined)

    def check_overflow(self, weight: Tensor, *, both_directions: bool) -> None:
        """Raise `InputError` if the totals of integer weights would overflow."""
        if weight.is_floating_point() or not weight.numel():
            return
        if max(-int(weight.min()), int(weight.max())) * len(weight) < 2**63:
            return
        exact, approximate = self.sum_by_direction(weight), self.sum_by_direction(weight.double())
        if both_directions:
            exact, approximate = exact.sum(0), approximate.sum(0)
        if ((exact - approximate).abs() > 2.0**62).any():
            raise InputError("the weights of parallel arcs add up beyond int64; use floats, or inf")

    def _create_asymmetry_error(self, totals: Tensor, conflicts: Tensor) -> AsymmetricInputError:
        edge = find_first_row(conflicts)
        u, v = (self.arcs.labels[node] for node in self.edges[:, edge].tolist())
        forward, backward = totals[:, edge][:, conflicts[edge]][:, 0].tolist()
        if self.count[1, edge] == 0:
            cause = f"the input is directed: the arc {u} -> {v} has no opposite"
        else:
            cause = f"opposite arcs disagree: {u} -> {v} weighs {forward}, {v} -> {u} {backward}"
        error = AsymmetricInputError(f"{cause}; convert it to a Graph with {SYMMETRIZE_HINT}")
        error.arc = find_first_row(self.slot == edge)
        return error

    def broadcast_to_arcs(self, values: Tensor) -> Tensor:
        """Give each arc the value of its edge."""
        return torch.cat([values, values])[self.slot]

    def distribute_flow(self, flow: Tensor, weight: Tensor) -> Tensor:
        """Give each arc its edge's signed flow, split among repeats in proportion to `weight`."""
        signed = torch.cat([flow, -flow])[self.slot]
        if not self.has_repeats:
            return signed
        weight = weight.double()
        is_infinite = self.sum_by_direction(weight).flatten(0, 1)[self.slot].isinf()
        weight = torch.where(is_infinite, weight.isinf().double(), weight)
        total = self.sum_by_direction(weight).flatten(0, 1)[self.slot]
        fraction = weight / torch.where(total > 0, total, 1)
        return (signed * (fraction if fraction.ndim == flow.ndim else fraction[:, None])).to(
            flow.dtype
        )

    def to_edge_list(self, weight: WeightSource) -> EdgeList:
        """Return the edges with the merged `weight`, and the other fields of `arcs`."""
        return self.arcs.with_fields(edges=self.edges, weight=weight)


def merge_opposite_arcs(
    arcs: EdgeList,
    symmetrize: Symmetrize | None,
    *,
    allow_unpaired: bool = False,
    track: bool = False,
) -> EdgeList:
    """Pair arcs. Without `symmetrize` they must agree, and have opposites unless `allow_unpaired`.

    With `track`, the merged weights follow in-place updates of the arcs' weights.
    """
    check_choice(symmetrize, "symmetrize", Symmetrize, optional=True)
    track = track and arcs.weighted
    if not (track or symmetrize) and (edges := _merge_sorted_arcs(arcs, allow_unpaired)):
        return edges
    arc_map = ArcToEdgeMap.from_arcs(arcs)
    if allow_unpaired and not (symmetrize or arcs.weighted or arc_map.has_repeats):
        ones = arcs.weight[: arc_map.edges.shape[1]]
        return arc_map.to_edge_list(ones if len(ones) == arcs.num_edges else ones.clone())
    merge = partial(arc_map.merge_weights, symmetrize=symmetrize, allow_unpaired=allow_unpaired)
    if not track:
        return arc_map.to_edge_list(merge(arcs.weight))
    weight = DerivedWeight(merge, arcs.weight_source)
    weight.compute_value()  # raises now if opposite arcs disagree
    return arc_map.to_edge_list(weight)


def _merge_sorted_arcs(arcs: EdgeList, allow_unpaired: bool) -> EdgeList | None:
    """Return the edges of a large sorted arc list that is triangular or symmetric, else None."""
    target = select_target(arcs.device, arcs.num_edges // ARCS_PER_ELEMENT)
    if target is not Target.CPU_COMPILED or not 0 < arcs.num_nodes <= 8 * arcs.num_edges:
        return None
    (tail, head), weight = arcs.edges.numpy(), arcs.weight
    if weight.requires_grad or weight.element_size() != 8:
        return None
    if not (_is_sorted(tail[:1000], head[:1000]) and _is_sorted(tail, head)):
        return None
    if allow_unpaired and ((tail <= head).all() or (tail >= head).all()):
        return arcs
    from torchflow.graph._numba.upper_triangle import extract_upper_triangle

    indptr = torch.searchsorted(arcs.edges[0], torch.arange(tail[-1] + 2, device=arcs.device))
    matrix = Csr(indptr, arcs.edges[1], weight.contiguous(), arcs.num_nodes)
    triangle = extract_upper_triangle(matrix, laplacian=False)
    return triangle and arcs.with_fields(edges=triangle.edges, weight=triangle.weight)


def _is_sorted(tail: np.ndarray, head: np.ndarray) -> bool:
    """Return whether the arcs are in strictly increasing lexicographic order."""
    increases = (tail[1:] > tail[:-1]) | (head[1:] > head[:-1])
    return bool(increases.all() and (tail[1:] >= tail[:-1]).all())


def _combine_directions(totals: Tensor, symmetrize: Symmetrize | None) -> Tensor:
    forward, backward = totals
    if symmetrize == "sum":
        return forward + backward
    if symmetrize == "max":
        return torch.maximum(forward, backward)
    if not forward.is_floating_point():
        return forward if forward.equal(backward) else forward.double() / 2 + backward.double() / 2
    # This form is exact for equal arcs, however large or small.
    return forward.add((backward - forward).masked_fill_(forward.isinf(), 0), alpha=0.5)


def _find_first_arcs(arcs: Tensor, num_nodes: int) -> Tensor:
    """For each arc, the first arc that joins the same two nodes."""
    if num_nodes**2 >= 2**63:  # rank the nodes, so that the key cannot overflow
        used, arcs = arcs.unique(return_inverse=True)
        num_nodes = len(used)
    key, order = (torch.minimum(*arcs) * num_nodes + torch.maximum(*arcs)).sort(stable=True)
    sizes = key.unique_consecutive(return_counts=True)[1]
    first_arcs = order[sizes.cumsum(0) - sizes].repeat_interleave(sizes)
    return torch.empty_like(order).scatter_(0, order, first_arcs)

"""Exact conservation for a flow that an iterative solver left with a small excess.

Such an excess mostly cancels between nearby nodes. Routed along the edges with the most residual
capacity, it therefore violates none, long before the solver could have removed it.
"""

import torch
from torch import Tensor

from torchflow.dispatch import Target, select_target
from torchflow.kernels import Backend, select_backend
from torchflow.kernels.incidence import apply_incidence_transpose

RANK_SHIFT = 49  # leaves a float64's exponent and three more bits, so ranks resolve 12.5%
LOOP_PRIORITY = -(2**32)
JUMPS_PER_CHECK = 4  # pointer jumps between two tests by the host


def route_on_forest(edges: Tensor, weight: Tensor, excess: Tensor) -> Tensor:
    """Return the flow on a maximum spanning forest whose outflow at each node is its `excess`.

    An endpoint of at least `len(excess)` is the ground, which absorbs any amount. In a component
    without one, the sum of `excess` stays at some node. `weight` is non-negative float64, and is
    compared to three bits, with ties broken in favour of the later edge.
    """
    ground, excess = len(excess), torch.cat((excess, excess.new_zeros(1)))
    bits = weight.contiguous().view(torch.int64)
    if select_target(edges.device, edges.numel(), detached=True) is Target.CPU_COMPILED:
        from torchflow.flow._numba import forest_routing

        return forest_routing.route_on_forest(edges, bits, RANK_SHIFT, excess)
    edges, rank = edges.clamp(max=ground), (bits >> RANK_SHIFT).clamp_(min=0)
    priority = (rank << 32).masked_fill_(edges[0] == edges[1], LOOP_PRIORITY)
    indices = torch.arange(max(len(excess), len(rank)), device=edges.device)
    backend = select_backend(edges.device, edges.numel())
    return _route_by_contraction(edges, priority, excess, indices, backend)


def _route_by_contraction(
    edges: Tensor, priority: Tensor, excess: Tensor, indices: Tensor, backend: Backend
) -> Tensor:
    """Borůvka's algorithm: contract each node's best edge, route between the trees, then within.

    The last node is the ground. The low 32 bits of `priority` are 0, and `indices` is 0, 1, 2, ...
    """
    flow, nodes = excess.new_zeros(len(priority)), indices[: len(excess)]
    if not len(flow):
        return flow
    keys, best_key = priority + indices[: len(flow)], torch.full_like(nodes, LOOP_PRIORITY)
    best_key.scatter_reduce_(0, edges[0], keys, "amax").scatter_reduce_(0, edges[1], keys, "amax")
    best_edge = best_key & 0xFFFFFFFF
    tail, head = edges.index_select(1, best_edge)
    ground = nodes[-1:].expand_as(nodes)
    (parent,) = backend.apply_elementwise(_select_parent, nodes, ground, best_key, tail, head)
    parent, is_root = backend.apply_elementwise(_select_roots, nodes, parent, parent[parent])

    # A root is its own parent, so a jump that would pass it ends there.
    ancestors, root_rank, is_complete = [parent], is_root.cumsum(0).sub_(1), False
    while not is_complete:
        for _ in range(JUMPS_PER_CHECK):
            ancestors.append(ancestors[-1][ancestors[-1]])
        coarse_edges = (label := root_rank[ancestors[-1]])[edges]
        is_external = coarse_edges[0] != coarse_edges[1]
        sizes = torch.stack((is_root[ancestors[-1]].all(), root_rank[-1], is_external.sum()))
        is_complete, coarse_ground, external_count = sizes.tolist()
    external = is_external.nonzero_static(size=external_count)[:, 0]
    coarse_excess = excess.new_zeros(coarse_ground + 1).index_add_(0, label, excess)
    coarse = coarse_edges[:, external], priority[external], coarse_excess
    flow.index_copy_(0, external, _route_by_contraction(*coarse, indices, backend))

    # After step j, a node other than a root has the sum of its descendants below depth 2^(j + 1).
    sums = excess - apply_incidence_transpose(edges, flow, len(excess))
    for ancestor in ancestors[:-1]:
        sums = sums.index_add(0, ancestor, sums)
    (tree_flow,) = backend.apply_elementwise(_orient_flow, sums, nodes, tail, is_root)
    return flow.index_add_(0, best_edge, tree_flow)


def _select_parent(
    node: Tensor, ground: Tensor, best_key: Tensor, tail: Tensor, head: Tensor
) -> tuple[Tensor]:
    return (torch.where((node == ground) | (best_key < 0), node, tail + head - node),)


def _select_roots(node: Tensor, parent: Tensor, grandparent: Tensor) -> tuple[Tensor, Tensor]:
    """Of two nodes that chose each other, the later one is the root."""
    is_root = (grandparent == node) & (parent <= node)
    return torch.where(is_root, node, parent), is_root


def _orient_flow(amount: Tensor, node: Tensor, tail: Tensor, is_root: Tensor) -> tuple[Tensor]:
    return (torch.where(is_root, 0.0, torch.where(tail == node, amount, -amount)),)

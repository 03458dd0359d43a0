"""`flow.repair.route_on_forest` by Kruskal's algorithm. Indices are unsigned."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.jit import memory
from torchflow.jit.compilation import compile_serial
from torchflow.kernels._numba.graph_kernels import find_root
from torchflow.kernels._numba.launch import as_arrays

Array = Any


def route_on_forest(edges: Tensor, weight_bits: Tensor, shift: int, excess: Tensor) -> Tensor:
    """The last row of `excess` is the ground. An edge's rank is `weight_bits` >> `shift`."""
    flow = memory.allocate_array(weight_bits.shape, excess.dtype).zero_()
    ordered = memory.allocate_array((len(flow), 3), torch.int32)
    links = memory.allocate_array((len(excess), 3), torch.int32).zero_()
    parent = memory.allocate_array(excess.shape, torch.int32)
    tails, heads, rows = as_arrays((*edges.contiguous(), ordered))
    _sort_edges(tails, heads, weight_bits.numpy(), shift, np.uint64(len(excess) - 1), rows)
    _link_forest(*as_arrays((ordered, parent, links)))
    _remove_leaves(*as_arrays((links, excess, flow)))
    return flow


@compile_serial
def _sort_edges(
    tails: Array, heads: Array, weight_bits: Array, shift: int, ground: int, ordered: Array
) -> None:
    """Write the rows (tail, head, edge) in ascending order of rank, and then of edge."""
    cursor = np.zeros(1 << (63 - shift), np.uint32)
    for bits in weight_bits:
        cursor[max(bits >> shift, 0)] += 1
    total = 0
    for rank in range(len(cursor)):
        cursor[rank], total = total, total + cursor[rank]
    for edge in range(np.uint64(len(weight_bits))):
        rank = max(weight_bits[edge] >> shift, 0)
        slot = cursor[rank]
        cursor[rank] += 1
        ordered[slot, 0], ordered[slot, 1] = min(tails[edge], ground), min(heads[edge], ground)
        ordered[slot, 2] = edge


@compile_serial
def _link_forest(ordered: Array, parent: Array, links: Array) -> None:
    """Give each node its degree in the forest, and the XOR of its neighbours and of its arcs.

    Arc 2e leaves the tail of edge e, and arc 2e + 1 its head.
    """
    for node in range(len(parent)):
        parent[node] = node
    for slot in range(len(ordered) - 1, -1, -1):
        tail, head, edge = ordered[slot, 0], ordered[slot, 1], ordered[slot, 2]
        first, second = find_root(parent, tail), find_root(parent, head)
        if first != second:
            parent[min(first, second)] = max(first, second)
            for node, neighbor, arc in ((tail, head, 2 * edge), (head, tail, 2 * edge + 1)):
                links[node, 0] += 1
                links[node, 1] ^= neighbor
                links[node, 2] ^= arc


@compile_serial
def _remove_leaves(links: Array, excess: Array, flow: Array) -> None:
    """Send each leaf's excess over its one remaining edge. The ground is never removed."""
    ground = len(excess) - 1
    for start in range(ground):
        leaf = np.uint32(start)
        while leaf != ground and links[leaf, 0] == 1:
            neighbor, arc = links[leaf, 1], links[leaf, 2]
            flow[arc >> 1] = -excess[leaf] if arc & 1 else excess[leaf]
            excess[neighbor] += excess[leaf]
            links[leaf, 0] = 0
            links[neighbor, 0] -= 1
            links[neighbor, 1] ^= leaf
            links[neighbor, 2] ^= arc ^ 1
            leaf = neighbor

"""One coarsening step of a single graph, within a compiled search."""

import numpy as np

from torchflow.cuts._numba.clustering import (
    MAX_CLUSTER_WEIGHT,
    NO_CLUSTER,
    WEIGHT_PADDING,
    ClusterState,
    cluster_nodes,
)
from torchflow.cuts._numba.primitives import Array, CsrArrays
from torchflow.jit.compilation import compile_allocating


@compile_allocating
def coarsen_graph(
    matrix: CsrArrays, node_weight: Array, seed: int
) -> tuple[CsrArrays, Array, Array]:
    """Return the matrix and the node weights of random clusters, and each node's cluster."""
    n = len(node_weight)
    mean = max(node_weight.sum() / n, 1e-200)
    label, padded_weight = np.empty(n, np.uint32), np.empty(n)
    overflow, is_singleton = np.full(n + 1, NO_CLUSTER, np.uint32), np.full(n, True, np.bool_)
    for node in range(n):
        label[node], padded_weight[node] = node, node_weight[node] + WEIGHT_PADDING * mean
    state = ClusterState(label, padded_weight, label[:0], np.zeros(n), is_singleton, overflow)
    count = cluster_nodes(matrix, (0, n), (MAX_CLUSTER_WEIGHT * mean,), state, seed)

    # The members of a cluster form a linked list.
    first_member, next_member = np.full(count, NO_CLUSTER, np.uint32), overflow
    cluster_weight = np.zeros(count)
    for node in range(n - 1, -1, -1):
        cluster = label[node]
        next_member[node], first_member[cluster] = first_member[cluster], node
        cluster_weight[cluster] += node_weight[node]
    return _contract_rows(matrix, label, first_member, next_member), cluster_weight, label


@compile_allocating
def _contract_rows(
    matrix: CsrArrays, label: Array, first_member: Array, next_member: Array
) -> CsrArrays:
    """Gustavson's method. Without a branch, a row's own cluster adds to a slot past all rows."""
    indptr, indices, values = matrix
    count, discarded = len(first_member), np.uint32(len(indices) + 1)
    row_starts, slot_of_cluster = np.zeros(count + 1, np.uint32), np.zeros(count, np.uint32)
    columns, sums = np.empty(discarded + 1, np.uint32), np.empty(discarded + 1)
    next_slot, sums[discarded] = np.uint32(1), 0.0
    for cluster in range(count):
        first_slot, node, slot_of_cluster[cluster] = next_slot, first_member[cluster], discarded
        while node != NO_CLUSTER:
            for entry in range(indptr[node], indptr[node + 1]):
                other = label[indices[entry]]
                is_new = slot_of_cluster[other] < first_slot
                slot = next_slot if is_new else slot_of_cluster[other]
                sums[next_slot], columns[next_slot], slot_of_cluster[other] = 0.0, other, slot
                sums[slot] += values[entry]
                next_slot = np.uint32(next_slot + is_new)
            node = next_member[node]
        slot_of_cluster[cluster], row_starts[cluster + 1] = 0, next_slot - 1
    return CsrArrays(row_starts, columns[1:next_slot], sums[1:next_slot])

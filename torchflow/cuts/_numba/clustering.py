"""Greedy size-constrained clustering, for coarsening. `TieredFunction` compiles it."""

from typing import Any, NamedTuple

from torchflow.cuts._numba.primitives import Array, CsrArrays, advance_seed

NO_CLUSTER = 2**32 - 1
# A graph of at most this many nodes is not coarsened. CUDA batches `eigh` up to this size.
MAX_COARSEST_NODES = 32
MAX_CLUSTER_WEIGHT = 6  # times the graph's mean node weight
WEIGHT_PADDING = 0.05  # times that mean, added to each node's weight so that none is 0
MIN_SLACK = 0.5  # of a coarse level's balance, times its largest node weight
RATING_NOISE = 0.3  # the largest fraction by which noise decreases a rating


class ClusterState(NamedTuple):
    """Until the final renumbering, a cluster's label is its first node."""

    label: Array  # uint32, initially each node's index
    cluster_weight: Array
    constraint: Array  # each node's label; empty if there is no constraint
    connectivity: Array  # zeros
    is_singleton: Array  # whether no other node has joined the node
    overflow: Array  # uint32, initially NO_CLUSTER: for each cluster, then for isolated nodes


def cluster_nodes(
    matrix: CsrArrays, offsets: Array, max_weight: Array, state: ClusterState, seed: int
) -> int:
    """Join each singleton to the cluster of highest connectivity / √cluster_weight.

    Nodes with no feasible neighbouring cluster are grouped by their preferred cluster, and isolated
    nodes with each other. Returns the number of clusters.
    """
    indptr, indices, values = matrix
    label, weights, constraint, connectivity, is_singleton, overflow = state
    n = len(label)
    for graph in range(len(max_weight)):
        first, size, limit = offsets[graph], offsets[graph + 1] - offsets[graph], max_weight[graph]
        seed, overflow[n] = advance_seed(seed), NO_CLUSTER
        rotation = seed * size >> 31  # unlike a shuffle, this keeps cache locality
        for step in range(rotation, rotation + size if limit else 0):
            i = first + (step if step < size else step - size)
            if not is_singleton[i]:
                continue
            for entry in range(indptr[i], indptr[i + 1]):
                connectivity[label[indices[entry]]] += values[entry]
            target, preferred, best_score, max_connectivity = NO_CLUSTER, n, 0.0, 0.0
            for entry in range(indptr[i], indptr[i + 1]):
                other = label[indices[entry]]
                weight = connectivity[other] * _can_merge(constraint, i, other)
                connectivity[other] = 0.0
                seed = advance_seed(seed)
                rating = weight * (1 - RATING_NOISE / 2**31 * seed)
                score = rating * rating / weights[other] * (weights[other] + weights[i] <= limit)
                preferred = other if weight > max_connectivity else preferred
                target = other if score > best_score else target
                max_connectivity, best_score = max(weight, max_connectivity), max(score, best_score)
            if target == NO_CLUSTER:
                target = overflow[preferred]
                is_full = target == NO_CLUSTER or weights[target] + weights[i] > limit
                if is_full or not _can_merge(constraint, i, target):
                    overflow[preferred] = i
                    continue
            label[i], is_singleton[target] = target, False
            weights[target] += weights[i]
    num_clusters = 0
    for node in range(n):
        overflow[node] = num_clusters
        num_clusters += label[node] == node
    for node in range(n):
        label[node] = overflow[label[node]]
    return num_clusters


def _can_merge(constraint: Array, i: Any, j: Any) -> bool:
    return len(constraint) == 0 or constraint[i] == constraint[j]

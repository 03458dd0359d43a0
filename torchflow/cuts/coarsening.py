"""One coarsening step of the multilevel hierarchy."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchflow.cuts._numba import clustering, primitives
from torchflow.cuts._numba.clustering import (
    MAX_CLUSTER_WEIGHT,
    MAX_COARSEST_NODES,
    MIN_SLACK,
    WEIGHT_PADDING,
)
from torchflow.cuts.bisection_problem import BisectionProblem
from torchflow.jit.tiered_jit import TieredFunction
from torchflow.kernels import Laplacian, Segments

WEIGHT_QUANTIZATION = 1024  # integer units in a full cluster, whose sums are exact

_cluster_nodes = TieredFunction(clustering.cluster_nodes, primitives)


def coarsen_problem(
    problem: BisectionProblem, generator: torch.Generator, constraint: Tensor | None = None
) -> tuple[BisectionProblem, Tensor]:
    """Contract random clusters of heavy edges. Returns the coarse problem and each node's cluster.

    Nodes with different (n,) `constraint` labels stay in different clusters. Without them, every
    graph loses a constant fraction of its nodes.
    """
    graphs, backend = problem.graphs, problem.backend
    mean = (problem.total_weight / problem.node_counts).clamp_min_(1e-200)
    max_weight = MAX_CLUSTER_WEIGHT * mean * (problem.node_counts > MAX_COARSEST_NODES)
    weight = problem.node_weight + graphs.broadcast(WEIGHT_PADDING * mean)
    find_clusters = _cluster_sequentially if problem.target.is_cpu else _cluster_synchronously
    label = find_clusters(problem, weight, max_weight, constraint, generator)
    clusters = backend.group_nodes(problem.adjacency, label)
    # Contraction sums a Laplacian's shift by cluster.
    matrix = backend.contract_laplacian(Laplacian(problem.adjacency, problem.node_weight), clusters)
    representatives = clusters.members.index_select(0, clusters.indptr[:-1])
    coarse_graphs = Segments(graphs.label.index_select(0, representatives), graphs.size)
    coarse = replace(
        problem, adjacency=matrix.adjacency, graphs=coarse_graphs, node_weight=matrix.shift
    )
    return coarse, label


def relax_balance(problem: BisectionProblem) -> BisectionProblem:
    """Return `problem` with enough slack in its balance for heavy nodes to move."""
    deficit = (MIN_SLACK * problem.graphs.max(problem.node_weight) - problem.slack).clamp_min_(0)
    minimum = problem.min_side_weight
    return replace(problem, min_side_weight=(minimum - deficit[:, None] / 2).maximum(minimum / 2))


def _cluster_sequentially(
    problem: BisectionProblem,
    weight: Tensor,
    max_weight: Tensor,
    constraint: Tensor | None,
    generator: torch.Generator,
) -> Tensor:
    """Return the CPU kernel's clusters, numbered graph by graph."""
    n, matrix = len(weight), primitives.view_csr(problem.adjacency)
    state = clustering.ClusterState(
        label=np.arange(n, dtype=np.uint32),
        cluster_weight=weight.numpy().copy(),
        constraint=np.empty(0, np.int64) if constraint is None else constraint.contiguous().numpy(),
        connectivity=np.zeros(n),
        is_singleton=np.ones(n, bool),
        overflow=np.full(n + 1, clustering.NO_CLUSTER, np.uint32),
    )
    kernel = _cluster_nodes.select_implementation(problem.element_count)
    seed = primitives.draw_seed(generator)
    kernel(matrix, problem.offsets.numpy(), max_weight.numpy(), state, seed)
    return torch.from_numpy(state.label.astype(np.int64))


def _cluster_synchronously(
    problem: BisectionProblem,
    weight: Tensor,
    max_weight: Tensor,
    constraint: Tensor | None,
    generator: torch.Generator,
) -> Tensor:
    """Join each node to its best neighbour, and split those trees into clusters of `max_weight`."""
    backend, matrix, graphs = problem.backend, problem.adjacency, problem.graphs
    # Light neighbours get higher ratings, which keeps the cluster weights similar.
    noise = torch.empty_like(weight).uniform_(1 - clustering.RATING_NOISE, 1, generator=generator)
    rating = backend.gather_values(noise * weight.rsqrt(), matrix.indices).mul_(matrix.values)
    if constraint is not None:
        rating *= constraint[matrix.rows] == backend.gather_values(constraint, matrix.indices)
    # The isolated nodes of a graph are one tree.
    tree, num_trees = backend.find_aggregates(matrix.with_values(rating), matrix.indptr.diff() == 0)
    tree, members = tree.add(graphs.label.long(), alpha=num_trees + 1).sort(stable=True)

    units = weight * graphs.broadcast(WEIGHT_QUANTIZATION / max_weight)
    units = units.clamp_max_(WEIGHT_QUANTIZATION).long().index_select(0, members)
    prefix = units.cumsum(0).sub_(units)
    prefix -= prefix.index_select(0, torch.searchsorted(tree, tree))
    is_boundary = (tree.diff() != 0) | ((prefix // WEIGHT_QUANTIZATION).diff() != 0)
    if constraint is not None:
        is_boundary |= constraint.index_select(0, members).diff() != 0
    cluster = torch.nn.functional.pad(is_boundary.cumsum(0), (1, 0))
    return torch.empty_like(cluster).index_copy_(0, members, cluster)

"""Shortest paths: Bellman and Ford's in plain torch, and Dijkstra's on the CPU."""

import math

import numpy as np
import torch
from torch import Tensor

from torchflow import kernels
from torchflow.dispatch import select_target
from torchflow.flow._numba import dijkstra
from torchflow.flow._numba.dijkstra import ArcAdjacency, SearchWorkspace
from torchflow.jit.tiered_jit import TieredFunction

CHECK_INTERVAL = 8  # relaxations between two host synchronisations

_trace_paths = TieredFunction(dijkstra.trace_paths)


class ShortestPaths:
    """Joins `sources[i]` to `sinks[i]` over undirected `edges`. No two pairs share a component."""

    def __init__(self, edges: Tensor, num_nodes: int, sources: Tensor, sinks: Tensor) -> None:
        self._edges, self._num_nodes, self._sources, self._sinks = edges, num_nodes, sources, sinks
        self._adjacency = None
        if select_target(edges.device, edges.numel()).is_cpu:
            self._adjacency = build_adjacency(edges, num_nodes, directed=False)
            self._workspace = allocate_search_workspace(self._adjacency)

    def __call__(self, length: Tensor) -> tuple[Tensor, Tensor]:
        """Return each node's distance from its source, and a unit flow along each shortest path.

        `length` is (m,) float64. A distance beyond that of the sink may be too large.
        """
        if self._adjacency is None:
            return self.run_bellman_ford(length)
        direction = torch.zeros_like(length)
        self._workspace.distance.fill(math.inf)
        ends = self._sources.numpy(), self._sinks.numpy()
        run = _trace_paths.select_implementation(2 * len(length))
        run(self._adjacency, length.numpy(), self._workspace, *ends, direction.numpy())
        return torch.from_numpy(self._workspace.distance.copy()), direction

    def run_bellman_ford(self, length: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the same on any device: relax all arcs at once, until no distance changes."""
        num_nodes, device, no_arc = self._num_nodes, length.device, 2 * len(length)
        tail, head = self._edges.T.flatten(), self._edges.flip(0).T.flatten()
        length, arcs = length.repeat_interleave(2), torch.arange(no_arc, device=device)
        distance = length.new_full((num_nodes,), math.inf).index_fill_(0, self._sources, 0.0)
        parent_arc, changed = torch.full((num_nodes,), no_arc, device=device), True
        while changed:
            for _ in range(CHECK_INTERVAL):
                previous, candidate = distance, distance[tail] + length
                distance = previous.scatter_reduce(0, head, candidate, "amin")
                improves = (candidate == distance[head]) & (candidate < previous[head])
                parent_arc.masked_fill_(distance < previous, no_arc)
                parent_arc.scatter_reduce_(0, head, torch.where(improves, arcs, no_arc), "amin")
            changed = bool((distance < previous).any())

        # Pointer jumping: each step doubles the marked part of the path.
        parent = torch.cat((tail, tail.new_full((1,), num_nodes)))[
            torch.cat((parent_arc, parent_arc.new_full((1,), no_arc)))
        ]
        on_path = torch.zeros_like(parent).index_fill_(0, self._sinks, 1)
        for _ in range(num_nodes.bit_length()):
            on_path, parent = on_path.scatter_reduce(0, parent, on_path, "amax"), parent[parent]
        arc_flow = length.new_zeros(no_arc + 1).index_add_(
            0, parent_arc, on_path[:num_nodes].double()
        )
        return distance, arc_flow[:no_arc:2] - arc_flow[1::2]


def build_adjacency(edges: Tensor, num_nodes: int, *, directed: bool) -> ArcAdjacency:
    """Return the arcs of the CPU tensor `edges`, without loops."""
    pattern = kernels.select_backend(edges.device, 2 * edges.shape[1]).build_pattern(
        edges, num_nodes
    )
    first, head, edge = (
        each.numpy().view(np.uint32) for each in (pattern.indptr, pattern.indices, pattern.edge)
    )
    tail = edges.numpy().T.astype(np.uint32, order="C").ravel()
    return ArcAdjacency(first, head, 2 * edge + (tail[2 * edge] == head), tail, int(not directed))


def allocate_search_workspace(adjacency: ArcAdjacency) -> SearchWorkspace:
    nodes, arcs = len(adjacency.first) - 1, len(adjacency.head)
    parent_arc, reached, queue = (np.empty(size + 1, np.uint32) for size in (nodes, nodes, arcs))
    is_target = np.zeros(nodes, np.int8)
    return SearchWorkspace(
        np.full(nodes, math.inf), parent_arc, is_target, reached, np.empty(arcs + 1), queue
    )

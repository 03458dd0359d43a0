"""The path decomposition of a multicommodity flow, updated from round to round on the CPU."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchflow.flow._numba import dijkstra, path_equilibration
from torchflow.flow._numba.dijkstra import Pairs
from torchflow.flow._numba.path_equilibration import LinkBuffers, LinkLengths, Paths
from torchflow.flow.shortest_paths import allocate_search_workspace, build_adjacency
from torchflow.jit.tiered_jit import TieredFunction, parallel_for

NUM_PASSES = 6  # over the known paths, for each search for new ones
SEARCH_COST = 10  # the cost of an arc, in entries of a sparse product
INTERRUPT_CHECK_INTERVAL = 2_000_000  # arcs searched between two interrupt checks

_compute_distances = TieredFunction(dijkstra.compute_distances)
_extend_paths = TieredFunction(path_equilibration.extend_paths, dijkstra)
_equilibrate_paths = TieredFunction(path_equilibration.equilibrate_paths, dijkstra)
_accumulate_flows = TieredFunction(path_equilibration.accumulate_flows, dijkstra)


class LinkWeights(NamedTuple):
    """A link's length is (exp(`log_weight`) + `floor`) * `inverse_capacity`."""

    log_weight: Tensor  # `rate` * load - `beta`
    rate: Tensor
    inverse_capacity: Tensor
    floor: float
    beta: float


def compute_entry_nodes(zones: Tensor) -> Tensor:
    """Return the node at which a path enters each node.

    For a node of the (n,) mask `zones`, that is a copy numbered from n, with no outgoing arcs.
    """
    node = torch.arange(len(zones), device=zones.device)
    return torch.where(zones, len(zones) - 1 + zones.cumsum(0), node)


class PathFlows:
    """Paths that carry the float64 demand of each of the (2, p) `pairs`, whose sources ascend.

    A link is an edge, or if `directed` an arc: 2e runs along edge e, and 2e + 1 against it.
    No path passes through a node of the (n,) mask `zones`.
    """

    def __init__(
        self,
        edges: Tensor,
        num_nodes: int,
        pairs: Tensor,
        demands: Tensor,
        zones: Tensor | None,
        *,
        directed: bool,
    ) -> None:
        adjacency = build_adjacency(edges, num_nodes, directed=directed)
        sources, sinks = pairs.contiguous().numpy()
        if zones is not None:
            entry = compute_entry_nodes(zones).numpy()
            first = np.pad(adjacency.first, (0, int(zones.sum())), "edge")
            head = entry[adjacency.head]
            adjacency = adjacency._replace(first=first, head=head.astype(np.uint32))
            sinks = entry[sinks]
        self._adjacency = adjacency
        origin, start = np.unique(sources, return_index=True)
        self._pairs = Pairs(origin, np.append(start, len(sinks)), sinks)
        self.demands = demands
        self._demand, self._num_edges = demands.contiguous().numpy(), edges.shape[1]
        self._num_links = 2 * self._num_edges >> adjacency.shift
        self._workspace = allocate_search_workspace(adjacency)
        self._buffers = LinkBuffers(
            np.zeros(self._num_links, np.int8), *np.empty((2, num_nodes + 1), np.uint32)
        )
        self._paths = _allocate_paths(len(sinks), 0, 0)
        self._search_cost = (len(adjacency.head) + num_nodes) * len(origin)

    def compute_distances(self, length: Tensor) -> Tensor:
        """Return each pair's distance under the links' lengths."""
        out, adjacency = np.empty(len(self._demand)), self._adjacency
        run = _compute_distances.select_implementation(self._search_cost)
        parallel_for(
            lambda workspace, *groups: run(
                adjacency, length.numpy(), workspace, self._pairs, out, *groups
            ),
            partial(allocate_search_workspace, adjacency),
            len(self._pairs.source),
            SEARCH_COST * self._search_cost,
        )
        return torch.from_numpy(out)

    def route_on_shortest_paths(self, length: Tensor) -> None:
        """Put each demand on a shortest path, whose length must be finite."""
        zeros = torch.zeros_like(length)
        self.reroute_demands(LinkWeights(zeros, zeros, length, 0.0, 0.0), 0.0)

    def reroute_demands(self, weights: LinkWeights, tolerance: float) -> None:
        """Add each pair's shortest path, and equalize its paths to the relative `tolerance`."""
        log_weight, rate, inverse_capacity, floor, beta = weights
        length = (log_weight.exp() + floor) * inverse_capacity
        lengths = LinkLengths(
            length.numpy(),
            log_weight.numpy().copy(),
            inverse_capacity.numpy(),
            rate.numpy(),
            floor,
            tolerance,
        )
        old, num_pairs = self._paths, len(self._demand)
        arc_count = int(old.start[old.first[-1]])
        new = _allocate_paths(
            num_pairs, old.first[-1] + num_pairs, 2 * arc_count + 4 * len(self._adjacency.first)
        )
        run, groups, group = (
            _extend_paths.select_implementation(self._search_cost),
            len(self._pairs.source),
            0,
        )
        arguments = (
            self._adjacency,
            lengths,
            self._workspace,
            self._buffers,
            self._pairs,
            self._demand,
            old,
        )
        while group < groups:
            stop = min(
                groups, group + math.ceil(INTERRUPT_CHECK_INTERVAL * groups / self._search_cost)
            )
            group = run(*arguments, new, group, stop)
            if group < stop:
                new = new._replace(arcs=np.concatenate((new.arcs, np.empty_like(new.arcs))))
        self._paths = new
        for _ in range(NUM_PASSES if beta else 0):
            self._select_kernel(_equilibrate_paths)(
                self._adjacency.shift, lengths, self._buffers, new, 0, num_pairs
            )

    def compute_loads(self) -> Tensor:
        """Return the total flow on each link."""
        out, offset = np.zeros(self._num_links), np.zeros(len(self._demand), np.int64)
        self._select_kernel(_accumulate_flows)(self._paths, offset, self._adjacency.shift, 1.0, out)
        return torch.from_numpy(out)

    def compute_flows(self) -> Tensor:
        """Return the (m, sources) flows along the edges."""
        sizes = np.diff(self._pairs.start)
        out = np.zeros(len(sizes) * self._num_edges)
        offset = np.repeat(np.arange(len(sizes)) * self._num_edges, sizes)
        self._select_kernel(_accumulate_flows)(self._paths, offset, 1, -1.0, out)
        return torch.from_numpy(out).view(len(sizes), self._num_edges).T

    def _select_kernel(self, function: TieredFunction) -> Callable[..., None]:
        return function.select_implementation(int(self._paths.start[self._paths.first[-1]]))


def _allocate_paths(pairs: int, paths: int, arcs: int) -> Paths:
    first, start = np.zeros(pairs + 1, np.int64), np.zeros(paths + 1, np.int64)
    return Paths(first, start, np.zeros(paths), np.empty(arcs, np.uint32))

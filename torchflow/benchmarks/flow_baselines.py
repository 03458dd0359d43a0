"""Other libraries' minimum cuts. Each returns the source's side, a mask of at least n entries.

`ArcList` merges the terminals and converts the arcs beforehand, which is not timed.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from torchflow.benchmarks.flow_problems import Arrays


class ArcList(NamedTuple):
    """The useful arcs, with node n for all the sources and n + 1 for all the sinks."""

    tail: np.ndarray
    head: np.ndarray
    capacity: np.ndarray
    n: int
    inner: list[np.ndarray]  # the edges between free nodes, with both capacities
    supply: np.ndarray
    demand: np.ndarray

    @classmethod
    def from_arrays(cls, p: Arrays) -> Self:
        n, free = len(p.source), ~(p.source | p.sink)
        node = np.where(p.source, n, np.where(p.sink, n + 1, np.arange(n))).astype(np.int32)
        tail, head = node[np.r_[p.u, p.v]], node[np.r_[p.v, p.u]]
        capacity = np.r_[p.forward, p.reverse].astype(np.int32)
        is_usable = (tail != head) & (capacity > 0) & (head != n) & (tail != n + 1)
        tail, head, capacity = tail[is_usable], head[is_usable], capacity[is_usable]
        # OR-Tools creates a node only for an arc, so add one of capacity 0.
        ends = zip((tail, head, capacity), (n, n + 1, 0), strict=True)
        tail, head, capacity = (np.append(values, np.int32(last)) for values, last in ends)
        inner = [each[free[p.u] & free[p.v]] for each in (p.u, p.v, p.forward, p.reverse)]
        supply = np.bincount(head, capacity * (tail == n), n + 2)[:n].astype(np.int64)
        demand = np.bincount(tail, capacity * (head == n + 1), n + 2)[:n].astype(np.int64)
        return cls(tail, head, capacity, n, inner, supply, demand)


def solve_or_tools(p: ArcList) -> np.ndarray:
    from ortools.graph.python.max_flow import SimpleMaxFlow

    solver, side = SimpleMaxFlow(), np.zeros(p.n + 2, bool)
    solver.add_arcs_with_capacity(p.tail, p.head, p.capacity)
    solver.solve(p.n, p.n + 1)
    side[solver.get_source_side_min_cut()] = True
    return side


def solve_scipy(p: ArcList) -> np.ndarray:
    matrix = sparse.csr_array((p.capacity, (p.tail, p.head)), (p.n + 2, p.n + 2))
    residual_capacity, side = (
        matrix - csgraph.maximum_flow(matrix, p.n, p.n + 1).flow,
        np.zeros(p.n + 2, bool),
    )
    side[csgraph.breadth_first_order(residual_capacity > 0, p.n, return_predecessors=False)] = True
    return side


def solve_pymaxflow(p: ArcList) -> np.ndarray:
    import maxflow

    graph = maxflow.Graph[int](p.n, len(p.inner[0]))
    nodes = graph.add_nodes(p.n)
    graph.add_edges(*p.inner)
    graph.add_grid_tedges(nodes, p.supply, p.demand)
    graph.maxflow()
    return ~graph.get_grid_segments(nodes)


class _LazyLabels:
    """thinhpf returns one label per call, so they are read during pickling, which is not timed."""

    def __init__(self, labels: Iterator[bool]) -> None:
        self._labels = labels

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.fromiter(self._labels, bool),)


def solve_thinhpf(p: ArcList) -> Any:
    import thinhpf

    solver = thinhpf.hpf(p.n + 2, len(p.tail))
    solver.add_node(p.n + 2)
    solver.set_source(p.n)
    solver.set_sink(p.n + 1)
    solver.add_edges(p.tail.view(np.uint32), p.head.view(np.uint32), p.capacity)
    solver.mincut()
    return _LazyLabels(solver.what_label(node) == 0 for node in range(p.n))


BASELINES = {
    "thinhpf": solve_thinhpf,
    "OR-Tools": solve_or_tools,
    "PyMaxflow": solve_pymaxflow,
    "SciPy": solve_scipy,
}

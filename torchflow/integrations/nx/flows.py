"""Maximum flows and minimum cuts, directed or not."""

import math
from collections.abc import Hashable
from numbers import Integral
from typing import Any

import networkx as nx
import numpy as np
from networkx.algorithms import flow as algorithms
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order

from torchflow.flow import max_flow
from torchflow.integrations.nx.graphs import read_graph, reject_if

EPS = 1e-10
BUILTIN_FLOW_FUNCTIONS = (
    "boykov_kolmogorov",
    "dinitz",
    "edmonds_karp",
    "preflow_push",
    "shortest_augmenting_path",
)


def maximum_flow_value(
    flowG: Any, _s: Any, _t: Any, capacity: Any = "capacity", flow_func: Any = None, **kwargs: Any
) -> float:
    return _MaxFlow(flowG, _s, _t, capacity, flow_func, kwargs).value


minimum_cut_value = maximum_flow_value


def minimum_cut(
    flowG: Any, _s: Any, _t: Any, capacity: Any = "capacity", flow_func: Any = None, **kwargs: Any
) -> tuple[float, tuple[set[Hashable], set[Hashable]]]:
    flow = _MaxFlow(flowG, _s, _t, capacity, flow_func, kwargs)
    sink_side = flow.find_sink_side()
    return flow.value, (set(flowG) - sink_side, sink_side)


class _MaxFlow:
    """A maximum flow under NetworkX's conventions, by an exact method on the CPU."""

    def __init__(
        self, graph: Any, source: Any, sink: Any, capacity: Any, method: Any, options: Any
    ) -> None:
        _check_arguments(graph, source, sink, method, options)
        self.g, values = read_graph(graph, capacity, math.inf)
        self.source, self.sink = map(self.g.labels.index, (source, sink))
        # Row 0 is along each edge, and row 1 against it.
        has_direction = np.array([[True], [not graph.is_directed()]])
        is_infinite = np.array([value == math.inf for value in values], bool)
        infinite_arcs = has_direction & is_infinite
        if is_infinite.any() and self.source in self._find_sink_ancestors(infinite_arcs):
            raise nx.NetworkXUnbounded("Infinite capacity path, flow unbounded above.")
        finite = [value if 0 < value < math.inf else 0 for value in values]
        is_integral = all(isinstance(value, Integral) for value in finite)
        # No minimum cut holds an edge that exceeds all the others, and so integers stay exact.
        infinite_capacity = sum(map(int, finite)) + 1 if is_integral else math.inf
        overflows = is_integral and infinite_capacity * (1 + int(is_infinite.sum())) >= 2**62
        reject_if(overflows, "capacities beyond 2^62")
        dtype = np.int64 if is_integral else float
        forward = np.where(is_infinite, infinite_capacity, np.array(finite, dtype))
        self.capacities = np.where(has_direction, forward, 0)
        reverse = self.capacities[1] if graph.is_directed() else None
        self.result = max_flow(
            self.g, self.source, self.sink, weight=forward, reverse_capacity=reverse, eps=EPS
        )
        self.value = self.result.exact if is_integral else self.result.bound.item()

    def find_sink_side(self) -> set[Hashable]:
        """Return the minimal sink side, as NetworkX does, within that of the certified cut."""
        flow = self.result.flow.numpy()
        is_on_sink_side = ~self.result.source_side[self.g.edges].any(0)
        has_residual = (np.stack((flow, -flow)) < self.capacities) & is_on_sink_side.numpy()
        return {self.g.labels[node] for node in self._find_sink_ancestors(has_residual).tolist()}

    def _find_sink_ancestors(self, arc_mask: np.ndarray) -> np.ndarray:
        """Return the nodes with a path to the sink over the arcs of the (2, m) `arc_mask`."""
        tails, size = self.g.edges.numpy(), self.g.num_nodes
        entries = np.ones(arc_mask.sum()), (tails[::-1][arc_mask], tails[arc_mask])
        return breadth_first_order(csr_array(entries, (size, size)), self.sink)[0]


def _check_arguments(graph: Any, source: Any, sink: Any, method: Any, options: Any) -> None:
    if method is None and options:
        raise nx.NetworkXError(
            "You have to explicitly set a flow_func if you need to pass parameters via kwargs."
        )
    if method is not None and not callable(method):
        raise nx.NetworkXError("flow_func has to be callable.")
    supported = [None, *(getattr(algorithms, name) for name in BUILTIN_FLOW_FUNCTIONS)]
    reject_if(method not in supported or options, "a custom flow_func, or flow_func options")
    for node in (source, sink):
        if node not in graph:
            raise nx.NetworkXError(f"node {node} not in graph")
    if source == sink:
        raise nx.NetworkXError("source and sink are the same node")
    if graph.is_multigraph():
        raise nx.NetworkXError("MultiGraph and MultiDiGraph not supported (yet).")

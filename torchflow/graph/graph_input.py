"""Checks any graph-like input of an algorithm, and converts it to one form."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.graph import converters
from torchflow.graph.arcs import ArcToEdgeMap, merge_opposite_arcs
from torchflow.graph.core import Graph
from torchflow.graph.edge_list import EdgeList
from torchflow.graph.flow_problem import FlowProblem
from torchflow.graph.nodes import resolve_nodes
from torchflow.graph.tensors import as_tensor, as_weight, convert_weight, find_first_row
from torchflow.torch_compat import call_detached


@dataclass(frozen=True, eq=False)
class GraphInput:
    """A graph with the weights of one call, and the map back to the caller's edges or arcs.

    Attributes:
        graph: the structure. Its own weights may not be those of the call.
        weight: (m,) or (m, k), floating or int64, non-negative, differentiable in the caller's.
        reverse: capacities against each edge in a directed problem, (m,) or (m, k); else None.
        floating: the dtypes of those weights and capacities that the caller gave as floats.
        arc_map: if the input lists arcs that were paired, the edge of each.
        arc_weight: the caller's weights of those arcs.
        by_label: whether node arguments are labels, as they are for a NetworkX graph.
    """

    graph: Graph
    weight: Tensor
    reverse: Tensor | None = None
    floating: tuple[torch.dtype, ...] = ()
    arc_map: ArcToEdgeMap | None = None
    arc_weight: Tensor | None = None
    by_label: bool = False

    @classmethod
    def from_input(
        cls,
        g: Any,
        weight: Any = None,
        *,
        capacities: bool = False,
        directed: bool = False,
        reverse_capacity: Any = None,
        signed: bool = False,
        check_values: bool = True,
    ) -> Self:
        """Check `g`, a `Graph` or what one is made from, and `weight`, which replaces its own.

        With `capacities`, `inf` is allowed and a NetworkX graph's "capacity" attribute is read.
        With `directed`, each arc of the input is an edge whose `reverse` is 0, and `g` may be a
        `FlowProblem`. With `signed`, weights may be negative. Without `check_values`, which needs
        a transfer from the device, only their shape is checked.
        """
        if directed and isinstance(g, FlowProblem):
            reverse_capacity = g.reverse_capacity if reverse_capacity is None else reverse_capacity
            g = g.graph
        by_label = converters.is_networkx(type(g))  # a PyG object is slow to miss an attribute
        if by_label and isinstance(weight, str):
            (edge_list, are_arcs), weight = _convert_networkx(g, weight, directed), None
        else:
            edge_list, are_arcs = _convert_to_edge_list(g, capacities=capacities, directed=directed)
        is_weighted = edge_list.weighted or weight is not None
        weight = edge_list.weight if weight is None else weight
        floating = list_float_dtypes(weight if is_weighted else None, reverse_capacity)
        if is_weighted or not are_arcs:  # the arcs' default weights are new ones
            weight = _check_weight(weight, "weight", edge_list, capacities, signed, check_values)
        if are_arcs and not directed:
            return cls.from_paired_arcs(ArcToEdgeMap.from_arcs(edge_list), weight, floating)
        if reverse_capacity is None:
            reverse = torch.zeros_like(weight) if are_arcs else None
        else:
            reverse = _check_weight(reverse_capacity, "reverse_capacity", edge_list, capacities)
            if weight.ndim == reverse.ndim == 2 and weight.shape != reverse.shape:
                raise InputError("weight and reverse_capacity need the same number of columns")
        graph = edge_list if isinstance(edge_list, Graph) else Graph.from_edge_list(edge_list)
        return cls(graph, weight, reverse, floating, by_label=by_label)

    @classmethod
    def from_paired_arcs(
        cls, arc_map: ArcToEdgeMap, weight: Tensor, floating: tuple[torch.dtype, ...]
    ) -> Self:
        """Return the undirected graph of arcs whose checked `weight` must be symmetric."""
        arcs, merged = arc_map.arcs, arc_map.merge_weights(weight, None)
        ones = torch.ones_like(arc_map.edges[0], dtype=arcs.float_dtype)
        graph = Graph.from_edge_list(
            replace(arcs, edges=arc_map.edges, weight=ones, weighted=False)
        )
        return cls(graph, merged, None, floating, arc_map, weight)

    def check_weight_values(self) -> None:
        """Make the check of conductances that `from_input` omits without `check_values`."""
        _check_weight(self.weight, "weight", self.graph, capacities=False)

    def get_result_dtype(self, *other_inputs: Any) -> torch.dtype:
        """Return the promoted dtype of the floating inputs, or else the graph's default.

        Python numbers and lists of them have no dtype of their own, as in torch.
        """
        floating = self.floating + list_float_dtypes(*other_inputs)
        if floating:
            return reduce(torch.promote_types, floating)
        return self.graph.default_dtype or torch.get_default_dtype()

    def convert_argument(self, value: Any, name: str) -> Tensor:
        """Return the argument `name` on the graph's device: floating, boolean or int64."""
        return as_tensor(value, name, self.graph.device)

    def resolve_nodes(self, value: Any, name: str) -> Tensor:
        """Return the node argument `name` as int64 indices, or unchanged if it is a mask."""
        return resolve_nodes(self.graph, value, name, by_label=self.by_label)

    def restore_edge_values(self, values: Tensor) -> Tensor:
        """Map (m,) or (m, k) edge values to the caller's edges or arcs."""
        return values if self.arc_map is None else self.arc_map.broadcast_to_arcs(values)

    def restore_edge_flows(self, flow: Tensor) -> Tensor:
        """Map (m,) or (m, k) edge flows to the caller's edges or arcs, and their directions."""
        if self.arc_map is None or self.arc_weight is None:
            return flow
        return self.arc_map.distribute_flow(flow, self.arc_weight)


def as_graph(g: Any) -> Graph:
    """Convert any graph-like input to a `Graph`. Its weights may be negative."""
    edge_list, are_arcs = _convert_to_edge_list(g)
    return Graph.from_edge_list(merge_opposite_arcs(edge_list, None) if are_arcs else edge_list)


def _convert_to_edge_list(
    g: Any, *, capacities: bool = False, directed: bool = False
) -> tuple[EdgeList, bool]:
    """Return the edge list of `g`, and whether it lists arcs, which depends only on its type."""
    if isinstance(g, Graph):
        return g, False
    if hasattr(g, "edge_index"):
        return converters.convert_pyg_to_arcs(g), True
    if converters.is_networkx(g):
        return _convert_networkx(g, _select_weight_attribute(g, capacities), directed)
    if converters.is_scipy(g) or converters.is_sparse(g):
        return (
            (converters.convert_matrix_to_arcs(g), True)
            if directed
            else (Graph.from_sparse(g), False)
        )
    if isinstance(g, list | tuple) and g and isinstance(g[0], Graph):
        return Graph.from_graphs(g), False
    if isinstance(g, tuple) and len(g) in (2, 3) and not isinstance(g[0], tuple | int):
        return Graph.from_edges(*g), False
    if isinstance(g, list) or (
        getattr(g, "ndim", 0) == 2 and len(g) == 2 and not list_float_dtypes(g)
    ):
        return EdgeList.from_arrays(g), True
    raise InputError(
        f"this {type(g).__name__} is not a Graph, a (2, m) integer edge_index, a sparse matrix, or "
        "a NetworkX or PyG graph; use Graph.from_sparse for a dense matrix, Graph.from_grid for an "
        "image, or torchflow.read for a file"
    )


def _convert_networkx(g: Any, attribute: str | None, directed: bool) -> tuple[EdgeList, bool]:
    if directed and g.is_directed():
        return converters.convert_networkx_to_edges(g, attribute), True
    return Graph.from_networkx(g, attribute), False


def _select_weight_attribute(g: Any, capacities: bool) -> str:
    has_capacity = capacities and any("capacity" in data for _, _, data in g.edges(data=True))
    return "capacity" if has_capacity else "weight"


def list_float_dtypes(*values: Any) -> tuple[torch.dtype, ...]:
    """Return the dtypes of the floating tensors and arrays among `values`."""
    dtypes: list[torch.dtype] = []
    for value in values:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            dtypes.extend(list_float_dtypes(*value))
        elif isinstance(value, Tensor):
            dtypes.extend([value.dtype] if value.is_floating_point() else [])
        elif getattr(getattr(value, "dtype", None), "kind", "") == "f" and not isinstance(
            value, float
        ):
            dtypes.append(
                {2: torch.float16, 4: torch.float32}.get(value.dtype.itemsize, torch.float64)
            )
    return tuple(dtypes)


def _check_weight(
    value: Any,
    name: str,
    edge_list: EdgeList,
    capacities: bool,
    signed: bool = False,
    check_values: bool = True,
) -> Tensor:
    weight = convert_weight(value, name, edge_list.device, edge_list.num_edges, allow_columns=True)
    if not (check_values and weight.numel()):
        return weight
    low, high = (weight.abs() if signed else weight).detach().aminmax()
    # The usual case, in one transfer: 0 * inf is NaN.
    if call_detached(float, low.add(high, alpha=0)) >= 0:
        return weight
    as_weight(weight, name, edge_list.device, edge_list.num_edges, allow_columns=True)
    if low < 0:
        edge = edge_list.get_endpoint_labels(find_first_row(weight < 0))
        raise InputError(
            f"{name} is negative on the edge {edge}; weights must be 0 or more "
            "(for a Laplacian matrix, use Graph.from_laplacian)"
        )
    if high.isinf() and not capacities:
        edge = edge_list.get_endpoint_labels(find_first_row(weight.isinf()))
        raise InputError(
            f"{name} is infinite on the edge {edge}; only a capacity may be, so "
            "merge the two nodes or use a large finite conductance"
        )
    return weight

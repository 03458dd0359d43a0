"""Conversion of a flow problem with symmetric arcs for the methods that need undirected edges."""

from dataclasses import replace

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.flow.problem import MaxFlowProblem
from torchflow.graph import Graph, GraphInput
from torchflow.graph.arcs import ArcToEdgeMap
from torchflow.graph.tensors import find_first_row

SUMMATION_TOLERANCE = 1e-14  # relative; parallel arcs may add in a different order each way


class UndirectedView:
    """The undirected `problem` that is equivalent to `original`, and the map back to its rows.

    Raises:
        InputError: if the total capacities between two nodes differ by direction.
    """

    def __init__(self, original: MaxFlowProblem) -> None:
        self.problem = original
        self._arc_map = None
        if not original.directed:
            return
        graph = original.graph
        self._capacity = torch.cat((original.forward, original.backward)).double()
        arcs = torch.cat((graph.edges, graph.edges.flip(0)), 1)
        self._arc_map = arc_map = ArcToEdgeMap.from_arcs(
            replace(graph, edges=arcs, weight=self._capacity)
        )
        forward_total, backward_total = arc_map.sum_by_direction(self._capacity)
        differs = ~torch.isclose(forward_total, backward_total, rtol=SUMMATION_TOLERANCE, atol=0)
        differs &= (arc_map.edges[0] != arc_map.edges[1])[:, None]
        capacity = forward_total.minimum(backward_total)
        graph = Graph.from_edge_list(arc_map.to_edge_list(capacity.sum(1)))
        if differs.any():
            edge = find_first_row(differs)
            (u, v), column = graph.get_endpoint_labels(edge), find_first_row(differs[edge])
            raise InputError(
                f"this method needs an undirected graph, but the capacity is "
                f"{forward_total[edge, column].item()} from {u!r} to {v!r} and "
                f'{backward_total[edge, column].item()} in reverse; use method="auto"'
            )
        terminals = original.source, original.sink, original.batched
        self.problem = MaxFlowProblem(GraphInput(graph, capacity), capacity, capacity, *terminals)

    def expand_values(self, values: Tensor) -> Tensor:
        """Give each row of the original problem the value of its undirected edge."""
        return (
            values
            if self._arc_map is None
            else self._arc_map.broadcast_to_arcs(values).tensor_split(2)[0]
        )

    def expand_flow(self, flow: Tensor) -> Tensor:
        """Assign each edge's flow to the original arcs that point in its direction."""
        if self._arc_map is None:
            return flow
        arc_flow = (
            self._arc_map.distribute_flow(flow, self._capacity).clamp(min=0).minimum(self._capacity)
        )
        forward, backward = arc_flow.tensor_split(2)
        return forward - backward

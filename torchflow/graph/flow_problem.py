"""A maximum-flow problem, as files and generators give it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchflow.graph.core import Graph


@dataclass(frozen=True, eq=False)
class FlowProblem:
    """A complete argument for `max_flow`. Its fields also unpack in this order.

    Attributes:
        graph: the edges, whose weights are the forward capacities.
        source, sink: a node index or a set of them.
        reverse_capacity: the (m,) capacities against the edges, or None if undirected.
    """

    graph: Graph
    source: int | set[int]
    sink: int | set[int]
    reverse_capacity: Tensor | None

    def __iter__(self) -> Any:
        return iter((self.graph, self.source, self.sink, self.reverse_capacity))

"""The data of a minimum-cost flow problem, as files store it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchflow.graph.core import Graph


@dataclass(frozen=True, eq=False)
class MinCostProblem:
    """A complete argument for `solve_min_cost_flow`.

    Attributes:
        graph: the arcs, each from `edges[0]` to `edges[1]`, whose weights are the capacities.
        supply: the (n,) net outflow of each node.
        cost: the (m,) cost of a unit of flow on each arc.
        lower_bound: the (m,) least flow on each arc, or None for 0.
    """

    graph: Graph
    supply: Tensor
    cost: Tensor
    lower_bound: Tensor | None = None

    def to(self, device: torch.device | str) -> "MinCostProblem":
        """Return the problem with its tensors on `device`.

        Args:
            device: such as "cpu" or "cuda:0".
        """
        lower_bound = None if self.lower_bound is None else self.lower_bound.to(device)
        return MinCostProblem(
            self.graph.to(device), self.supply.to(device), self.cost.to(device), lower_bound
        )

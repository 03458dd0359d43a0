"""A precision matrix as a set of connected components, each in units of its heaviest weight."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.graph import Graph
from torchflow.kernels import Segments
from torchflow.linalg.scaling import compute_component_units
from torchflow.torch_compat import call_detached, is_autograd_active


class Evaluation(NamedTuple):
    """The components' log-determinants, their errors, and the gradients of their sum if needed."""

    value: Tensor
    error: Tensor
    gradients: tuple[Tensor, Tensor] | None  # in the weights and in the shifts


@dataclass(frozen=True, eq=False)
class ComponentSet:
    """L + diag(`shift`), for float64 `weight` on the edges of `graph`.

    Loops and edges between components have the weight 0, and no gradient. Nor has the shift on a
    component where it is 0 throughout, since the log-determinant is discontinuous there.

    Attributes:
        nodes: the int64 component of each node.
    """

    graph: Graph
    weight: Tensor
    shift: Tensor
    nodes: Segments

    @classmethod
    def from_operator(cls, operator: LaplacianOperator) -> tuple[Self, Tensor]:
        """Return the components, and the power of two by which each was divided."""
        weight, shift, edges = operator.weight, operator.shift, operator.edges
        nodes = Segments(operator.components.label.long(), operator.components.size)
        unit = compute_component_units(operator.adjacency, shift.detach(), nodes)
        is_internal = edges[0] != edges[1]
        if is_autograd_active(weight, shift):
            is_grounded = nodes.broadcast(nodes.max(shift.detach()) > 0)
            shift = shift * is_grounded
            if nodes.size > 1:
                # To first order, a weight between two grounded components is a shift at each end.
                is_external = torch.ne(*nodes.label[edges])
                external_weight = weight * (is_external & is_grounded[edges].all(0))
                shift = shift.index_add(0, edges.flatten(), external_weight.repeat(2))
                is_internal &= ~is_external
        weight = (weight * is_internal) / nodes.select(edges[0]).broadcast(unit)
        return cls(operator.graph, weight, shift / nodes.broadcast(unit), nodes), unit

    @cached_property
    def sizes(self) -> Tensor:
        return self.nodes.sum(torch.ones_like(self.nodes.label))

    @cached_property
    def is_grounded(self) -> Tensor:
        """The mask of the components with a shift. Each other one has a zero eigenvalue."""
        return self.nodes.max(self.shift.detach()) > 0

    @cached_property
    def operator(self) -> LaplacianOperator:
        return LaplacianOperator(self.graph, self.weight, self.shift)

    def select_components(self, ids: Tensor) -> "ComponentSet":
        """Return the components `ids`, which are in ascending order."""
        if len(ids) == self.nodes.size:
            return self
        new_label = ids.new_full((self.nodes.size,), -1)
        label = new_label.index_copy(0, ids, torch.arange(len(ids), device=ids.device))
        label = label[self.nodes.label]
        is_selected, edges = label >= 0, self.graph.edges
        nodes, index = is_selected.nonzero()[:, 0], is_selected[edges].all(0).nonzero()[:, 0]
        graph = _create_graph((is_selected.cumsum(0) - 1)[edges[:, index]], len(nodes))
        segments = Segments(label[nodes], len(ids))
        return ComponentSet(graph, self.weight[index], self.shift[nodes], segments)

    def call_detached[Result](
        self, function: Callable[["ComponentSet"], Result], *, on_cpu: bool = False
    ) -> Result:
        """Return `function` of these components on plain tensors, which autograd does not track."""

        def call_on_tensors(*tensors: Tensor) -> Result:
            edges, weight, shift, label = (each.cpu() if on_cpu else each for each in tensors)
            # The original graph has its pattern and plans from earlier calls.
            graph = self.graph if edges is self.graph.edges else _create_graph(edges, len(shift))
            return function(ComponentSet(graph, weight, shift, Segments(label, self.nodes.size)))

        return call_detached(
            call_on_tensors, self.graph.edges, self.weight, self.shift, self.nodes.label
        )


def _create_graph(edges: Tensor, num_nodes: int) -> Graph:
    """Return the structure of valid `edges`. Its own weights are never read."""
    weight = edges.new_ones(1).expand(edges.shape[1])
    return Graph(edges.contiguous(), weight, num_nodes, range(num_nodes))

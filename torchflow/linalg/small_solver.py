"""Solves on a batch of small graphs by dense inverses, in a fixed number of launches."""

from typing import Self

import torch
from torch import Tensor

from torchflow.dispatch import Target, amortize_compilation, select_target
from torchflow.graph.batch import GraphBatch
from torchflow.linalg.compensated import EPSILON
from torchflow.linalg.refinement import ERROR_TOLERANCE_FACTOR, Solution
from torchflow.linalg.small_constants import MAX_WIDTH
from torchflow.linalg.small_graphs import GraphTensors, SmallGraphs
from torchflow.linalg.small_matrices import build_laplacians, invert_laplacians
from torchflow.torch_compat import is_transform_active


class SmallSolver:
    """A = L + diag(shift) and its grounded inverse, with a padded matrix for each graph."""

    def __init__(self, graphs: SmallGraphs, shift: Tensor) -> None:
        adjacency, shift = graphs.build_adjacency()[0], graphs.pad(shift)
        self._graphs, self._matrices = graphs, build_laplacians(adjacency)
        self._matrices.diagonal(0, 1, 2).add_(shift)
        self._inverses = invert_laplacians(adjacency, graphs.sizes, shift, graphs.target)[0]
        label = graphs.label_components(adjacency)
        # These multiply a block to give each node its component's sum, and its null-space part.
        self._summation = (label[:, :, None] == label[:, None]).double()
        is_singular = self._summation @ shift[:, :, None] == 0
        self._averaging = self._summation * (is_singular / self._summation.sum(2, keepdim=True))

    @classmethod
    def from_batch(cls, batch: GraphBatch, weight: Tensor, shift: Tensor) -> Self | None:
        """Return a solver for the stacked values, or None unless Triton runs on small graphs."""
        num_nodes, num_graphs = batch.num_nodes, batch.num_problems
        if num_graphs < 2 or num_nodes > MAX_WIDTH * num_graphs or not len(weight):
            return None
        with amortize_compilation(min(num_graphs, 16)):
            target = select_target(weight.device, num_nodes**2 // num_graphs)
            if target is not Target.TRITON or is_transform_active(weight, shift):
                return None
            index = batch.node_problems.label
            values = batch.edges, weight.detach(), num_nodes, index, num_graphs
            graphs = SmallGraphs.from_tensors(GraphTensors(*values, False, torch.float64))
        return cls(graphs, shift.detach()) if graphs else None

    def can_solve(self, num_columns: int) -> bool:
        return True

    def solve_block(self, b: Tensor, rtol: float, x0: Tensor | None = None) -> Solution | None:
        """Return what `solve_with_refinement` does, or None if one product is not that accurate."""
        rhs = self._subtract_means(
            self._subtract_means(self._graphs.pad(b))
        )  # a large mean leaves an error
        x = self._subtract_means(self._inverses @ rhs)
        residual = rhs.baddbmm(self._matrices, x, alpha=-1)
        # The inverses have no negative entry, and each entry has a small relative error.
        sensitivity = self._inverses @ rhs.abs()
        blocks = torch.stack((residual, sensitivity, rhs, x), 2).square_()
        squares = (self._summation @ blocks.flatten(2)).view(-1, 2, 2, b.shape[1])
        ratios = (squares[:, 0] / squares[:, 1]).where(squares[:, 0] != 0, 0).amax(0).sqrt_()
        max_residual, max_sensitivity = ratios.amax(1).tolist()
        max_error = self._graphs.width * EPSILON * max_sensitivity
        if max_residual <= rtol and max_error <= ERROR_TOLERANCE_FACTOR * rtol:
            return Solution(self._graphs.unpad(x), ratios[0], 1)
        return None

    def _subtract_means(self, block: Tensor) -> Tensor:
        return block.baddbmm(self._averaging, block, alpha=-1)

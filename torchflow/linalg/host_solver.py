"""The short path of small and medium-sized solves on the CPU, which works on NumPy arrays."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from torchflow.dispatch import MIN_COMPILED_ELEMENTS, Target, select_target
from torchflow.linalg.refinement import Solution
from torchflow.linalg.small_factorization import SmallFactorization
from torchflow.linalg.system import BREAK_EVEN_SOLVES

CPU = torch.device("cpu")
MAX_SEQUENTIAL_COST = 200_000  # edges + 4 nodes; beyond it, SIMD and threads repay their launches
MAX_SEQUENTIAL_COLUMNS = 2  # more are faster as a block


class HostMethod(Protocol):
    def solve_block(
        self, b: np.ndarray, rtol: float, x0: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, int] | None:
        """Return the fields of a `Solution`, or None if its criteria are not met."""


def select_host_method(
    num_edges: int, num_nodes: int, num_columns: int, device: torch.device = CPU
) -> Any:
    """Return the class of the `HostMethod` for a solve, or None if `LaplacianSystem` is faster."""
    element_count = 2 * num_edges * (1 + num_columns // 8) + num_nodes
    target = select_target(device, element_count, detached=True)
    if target is Target.CPU_INTERPRETED:
        return SmallFactorization
    if (
        target is Target.CPU_COMPILED
        and num_columns <= MAX_SEQUENTIAL_COLUMNS
        and element_count >= MIN_COMPILED_ELEMENTS
        and num_edges + 4 * num_nodes <= MAX_SEQUENTIAL_COST
    ):
        from torchflow.linalg.sequential_multigrid import SequentialMultigrid

        return SequentialMultigrid
    return None


@dataclass(eq=False)
class HostSolver:
    """A `HostMethod` on tensors. `solve_count` counts the columns that it has solved."""

    method: HostMethod
    num_edges: int
    num_nodes: int
    solve_count: int = 0

    @classmethod
    def from_method(cls, method: Any, edges: Tensor, weight: Tensor, shift: Tensor) -> Self | None:
        """Set up a class of `select_host_method`, or return None if it refuses the values."""
        setup = method.from_arrays(edges.numpy(), weight.numpy(), shift.numpy())
        return setup and cls(setup, len(weight), len(shift))

    def can_solve(self, num_columns: int) -> bool:
        """Return whether `num_columns` more columns are solved faster than by `LaplacianSystem`."""
        method = select_host_method(self.num_edges, self.num_nodes, num_columns)
        is_cheap = method is SmallFactorization or self.solve_count < BREAK_EVEN_SOLVES
        return is_cheap and method is type(self.method)

    def solve_block(self, b: Tensor, rtol: float, x0: Tensor | None = None) -> Solution | None:
        """Return what `solve_with_refinement` promises, or None if that is not reached."""
        result = self.method.solve_block(
            b.numpy(force=True), rtol, None if x0 is None else x0.numpy()
        )
        self.solve_count += b.shape[1]
        return result and Solution(
            torch.from_numpy(result[0]), torch.from_numpy(result[1]), result[2]
        )

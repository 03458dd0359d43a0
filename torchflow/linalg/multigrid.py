"""The levels of aggregation multigrid."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from torchflow.kernels import Backend, Laplacian, Partition, Segments
from torchflow.linalg.direct.selection import (
    DirectSolver,
    create_direct_solver,
    select_ground_nodes,
)

DAMPING = 0.85
GROUND_FRACTION = 0.1  # of a node's diagonal, as its conductance to the ground


@dataclass(frozen=True, eq=False)
class Level:
    """A matrix and how to precondition it: by `inverse`, by a coarser level, or by smoothing."""

    matrix: Laplacian
    damping: Tensor
    parts: Partition | None = None  # the aggregates, which are the nodes of the next level
    inverse: DirectSolver | None = None


def build_levels(
    matrix: Laplacian,
    backend: Backend,
    *,
    coarsen: bool = True,
    components: Segments | None = None,
    aggregates: Sequence[Partition] = (),
) -> list[Level]:
    """Contract trees of heavy edges until the matrix can be inverted or smoothed.

    Coarse levels ground those `components` that have no shift. Their steps would otherwise amplify
    the rounding noise in the null space into constants that dominate the correction.
    `aggregates` are the `parts` of earlier levels with the same pattern and dtype, to use again.
    """
    levels: list[Level] = []
    while True:
        backend.prepare_products(matrix.adjacency)
        degree = backend.sum_rows(matrix.adjacency)
        diagonal, damping = backend.apply_elementwise(_compute_damping, degree, matrix.shift)
        if len(levels) < len(aggregates):
            parts: Partition | None = aggregates[len(levels)]
        elif inverse := create_direct_solver(
            matrix,
            backend,
            is_grounded=bool(components and levels),
            expects_shifts=components is None,
        ):
            return [*levels, Level(matrix, damping, inverse=inverse)]
        else:
            # Smoothing alone converges at a node whose shift is at least its degree.
            parts = (
                backend.select_aggregates(matrix.adjacency, matrix.shift >= degree)
                if coarsen
                else None
            )
        levels.append(Level(matrix, damping, parts))
        if parts is None:
            return levels
        fine, matrix = matrix, backend.contract_laplacian(matrix, parts)
        if components is not None and len(levels) == 1:
            node, ground = select_ground_nodes(diagonal, fine.shift, components)
            part = parts.label[node].clamp_(max=parts.count - 1)
            matrix.shift.index_add_(0, part, ground, alpha=GROUND_FRACTION)


def _compute_damping(degree: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """Return the diagonal, and its damped inverse, which is 0 where that overflows."""
    diagonal = degree + shift
    return diagonal, (diagonal.reciprocal() * DAMPING).nan_to_num(0.0, 0.0, 0.0)

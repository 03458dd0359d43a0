"""Selects a direct solver for a Laplacian that is small or, on the CPU, has little fill-in."""

from functools import partial
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from torchflow.dispatch import Target
from torchflow.kernels.backend import Backend
from torchflow.kernels.segments import Segments
from torchflow.kernels.sparse_types import BoundKernel, Csr, Laplacian
from torchflow.linalg.direct.dense import DenseInverse


class DirectSolver(Protocol):
    is_exact: ClassVar[bool]  # accurate at any weight ratio; `out` may then be `b`

    def bind_solve(self, b: Tensor, out: Tensor, backend: Backend) -> BoundKernel:
        """Bind a kernel that writes a solution for `b` to `out`, computed in float64."""


def prefers_direct_solver(adjacency: Csr, backend: Backend) -> bool:
    """Return whether a direct solver is faster than multigrid for one solve."""
    if backend.target is Target.CPU_COMPILED:
        from torchflow.linalg.direct._numba.cholesky import analyze_bfs_order

        return analyze_bfs_order(adjacency) is not None
    return backend.target is Target.CPU_INTERPRETED or adjacency.num_rows <= backend.dense_size


def create_direct_solver(
    matrix: Laplacian, backend: Backend, *, is_grounded: bool = False, expects_shifts: bool = False
) -> DirectSolver | None:
    """Return a solver for a generalized inverse, or None if it would be slow or inaccurate.

    `is_grounded` asserts that every component with an edge has a shift. `expects_shifts` says that
    this is likely, so that an attempt without a ground costs less than finding the components.
    """
    if backend.target is Target.CPU_COMPILED:
        from torchflow.linalg.direct.cholesky import Cholesky

        return Cholesky.from_matrix(matrix, backend)
    compute_scale = partial(_compute_scale, matrix, backend, is_grounded)
    if matrix.size <= backend.dense_size:
        invert = partial(DenseInverse.from_adjacency, matrix.adjacency, backend=backend)
        inverse = invert(partial(_compute_scale, matrix, backend, True)) if expects_shifts else None
        return inverse or invert(compute_scale)
    if backend.target is Target.CPU_INTERPRETED:
        from torchflow.linalg.direct.superlu import SuperLu

        degree = backend.sum_rows(matrix.to(torch.float64).adjacency)
        return SuperLu.from_matrix(matrix.adjacency, compute_scale(degree))
    return None


def create_nested_dissection_solver(matrix: Laplacian, backend: Backend) -> DirectSolver | None:
    """Return an exact solver if it costs at most a dozen iterative solves, as on planar graphs."""
    if backend.target is not Target.CPU_COMPILED:
        return None
    from torchflow.linalg.direct.cholesky import Cholesky

    return Cholesky.from_matrix(matrix, backend, nested_dissection=True)


def select_ground_nodes(
    diagonal: Tensor, shift: Tensor, components: Segments
) -> tuple[Tensor, Tensor]:
    """Return each component's node of largest diagonal, and that value, or 0 if it has a shift."""
    if components.size == 1 and len(shift):
        node = diagonal.argmax(0, keepdim=True)
        return node, diagonal[node] * ~shift.any()
    components = Segments(components.label.long(), components.size)
    largest, nodes = components.max(diagonal), torch.arange(len(shift), device=shift.device)
    nodes *= diagonal == components.broadcast(largest)
    return components.max(nodes), largest * (components.sum(shift) == 0)


def _compute_scale(
    matrix: Laplacian, backend: Backend, is_grounded: bool, degree: Tensor
) -> Tensor:
    """Return the scale that gives a unit diagonal, with 0 at one node of unshifted components."""
    diagonal = degree + matrix.shift
    scale = diagonal.rsqrt().nan_to_num_(posinf=0.0)
    if not is_grounded:
        components = backend.label_components(matrix.adjacency)
        node, ground = select_ground_nodes(diagonal, matrix.shift.double(), components)
        scale[node] *= ground == 0
    return scale

"""Conjugate gradients for a sequence of Laplacians that share one sparsity pattern."""

from torch import Tensor

from torchflow.dispatch import Target
from torchflow.kernels import Backend, Laplacian, Segments
from torchflow.linalg.cg import BlockCG
from torchflow.linalg.direct.dense import DenseInverse
from torchflow.linalg.multigrid import Level, build_levels
from torchflow.torch_compat import copy_tensors


class ReweightedCG:
    """Holds `cg`, a `BlockCG` of `width` columns for the matrix of the last update.

    An update may overwrite the values of earlier matrices. `components` is as in `build_levels`.
    """

    cg: BlockCG

    def __init__(
        self, matrix: Laplacian, width: int, backend: Backend, components: Segments | None = None
    ) -> None:
        self._width, self._backend, self._components = width, backend, components
        self._bind_levels(build_levels(_drop_plans(matrix), backend, components=components))

    def update_matrix(self, matrix: Laplacian) -> None:
        """Update `cg` on the same aggregates. With Triton, its buffers and CUDA graph are kept."""
        aggregates = [level.parts for level in self._levels if level.parts]
        is_replayed = self._backend.target is Target.TRITON
        if not is_replayed:  # release the memory first
            del self.cg, self._levels
        levels = build_levels(
            _drop_plans(matrix), self._backend, components=self._components, aggregates=aggregates
        )
        if is_replayed and _has_same_layout(levels, self._levels):
            copy_tensors(_list_values(self._levels), _list_values(levels))
        else:
            self._bind_levels(levels)

    def _bind_levels(self, levels: list[Level]) -> None:
        self._levels, self.cg = levels, BlockCG(levels, self._width, self._backend)


def _drop_plans(matrix: Laplacian) -> Laplacian:
    """Return `matrix` without the copies of earlier values that it may have cached."""
    return Laplacian(matrix.adjacency, matrix.shift)


def _has_same_layout(new: list[Level], old: list[Level]) -> bool:
    """The layout changes only if the coarsest level has become invertible, or ceased to be."""
    return len(new) == len(old) and type(new[-1].inverse) is type(old[-1].inverse)


def _list_values(levels: list[Level]) -> list[Tensor]:
    """Return the tensors that depend on the weights."""
    values = []
    for level in levels:
        values += [level.matrix.adjacency.values, level.matrix.shift, level.damping]
        if isinstance(level.inverse, DenseInverse):
            values.append(level.inverse.matrix)
    return values

"""The null space of a Laplacian, and the projection onto its complement."""

from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchflow.kernels import Backend, BoundKernel, Laplacian, Segments, chain_kernels

MAX_UNIFORM_WEIGHT_RATIO = 1e16  # up to it, a residual is balanced by subtracting its mean


def create_noise(size: int, device: torch.device) -> Tensor:
    """Return a seeded, standard normal float64 column of `size` rows."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(size, 1, generator=generator, dtype=torch.float32, device=device).double()


class NullSpace(NamedTuple):
    """The constants on each component that has no shift."""

    components: Segments
    averaging: Tensor  # a block's sums times this are its means there, and 0 on other components
    sizes: Tensor  # (count, 1) float64
    fractions: Tensor | None  # (n, 1) of a residual's sum that each node takes, if they are unequal

    @classmethod
    def from_matrix(
        cls, matrix: Laplacian, components: Segments, backend: Backend, weight_ratio: float
    ) -> Self:
        is_ungrounded = backend.compute_moments(matrix.shift[:, None], components)[0] == 0
        if components.size == 1:
            sizes = matrix.shift.new_full((1, 1), matrix.size)
        else:
            sizes = backend.compute_moments(torch.ones_like(matrix.shift)[:, None], components)[0]
        fractions = None
        if weight_ratio > MAX_UNIFORM_WEIGHT_RATIO:
            degree, label = backend.sum_rows(matrix.adjacency)[:, None], components.label
            volume = backend.compute_moments(degree, components)[0]
            fractions = (degree / volume[label]).nan_to_num_(1.0) * is_ungrounded[label]
        return cls(components, is_ungrounded / sizes, sizes, fractions)

    def bind_projection(
        self,
        block: Tensor,
        scale: Tensor | None,
        out: Tensor,
        backend: Backend,
        *,
        add: bool = False,
    ) -> BoundKernel:
        """out (+)= scale * block, less its mean on each component that has no shift."""
        measure, sums = self._bind_sums(block, backend)
        terms = sums, self.averaging, scale
        center = backend.bind_centering(block, self.components, terms, out, add=add)
        return chain_kernels([measure, center])

    def bind_balancing(
        self,
        residual: Tensor,
        scale: Tensor | None,
        out: Tensor,
        backend: Backend,
        sums: Tensor | None = None,
    ) -> BoundKernel:
        """out = scale * residual, less the sum that rounding left on each component without shift.

        With `fractions` it is taken in proportion to the degrees, since an equal fraction would
        exceed the currents of a node whose edges are all light. `sums` holds the residual's sums
        by component, if the caller computes them anyway.
        """
        steps, averaging = [], self.averaging
        if sums is None:
            measure, sums = self._bind_sums(residual, backend)
            steps.append(measure)
        if self.fractions is not None:
            balanced = torch.empty_like(residual)
            steps += [
                partial(torch.index_select, sums, 0, self.components.label, out=balanced),
                partial(torch.addcmul, residual, self.fractions, balanced, value=-1, out=balanced),
            ]
            residual, averaging = balanced, torch.zeros_like(averaging)
        center = backend.bind_centering(residual, self.components, (sums, averaging, scale), out)
        return chain_kernels([*steps, center])

    def subtract_means(self, block: Tensor, backend: Backend) -> Tensor:
        """Subtract from the float64 `block` its mean on each component that has no shift."""
        self.bind_projection(block, None, block, backend)()
        return block

    def _bind_sums(self, block: Tensor, backend: Backend) -> tuple[BoundKernel, Tensor]:
        moments = self.sizes.new_empty(2, self.components.size, block.shape[1])
        return backend.bind_moments(block, self.components, moments), moments[0]

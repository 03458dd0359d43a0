"""The eigenpairs of many dense Laplacians, with a basis that depends on the graph alone.

An eigensolver returns any basis of an eigenspace, with any signs. The *canonical* basis is the
pivoted Cholesky factor of the eigenspace's projector P. Each vector is P e_i, normalized, and is
then removed from P. The pivot i is the first node with the largest P_ii, in the first component
on which P is not zero. So a vector lies on one component, and its largest entry is positive.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from torchflow.dispatch import Target
from torchflow.linalg.small_constants import MAX_WIDTH, MIN_PIVOT, PIVOT_RTOL, ROUNDING, TIE_RTOL
from torchflow.linalg.small_matrices import build_laplacians
from torchflow.linalg.ties import find_first_maximum, number_tied_runs


class DenseEigenpairs(NamedTuple):
    """A graph with fewer than k pairs has the values `inf`, and otherwise zeros, beyond those."""

    values: Tensor  # (count, k), in ascending order
    vectors: Tensor  # (count, width, k)
    errors: Tensor  # (count, k) estimated relative errors of the values


@dataclass(frozen=True, eq=False)
class DenseLaplacians:
    """The matrices N = M^-½ L M^-½ of padded graphs.

    Attributes:
        adjacency: (count, width, width) symmetric weights.
        label: the result of `label_components`.
        sizes: (count,) the node counts before padding.
        is_normalized: whether M has the row sums of `adjacency`, with 1 in place of 0, or ones.
        target: the implementation to use, if it supports the width.
    """

    adjacency: Tensor
    label: Tensor
    sizes: Tensor
    is_normalized: bool
    target: Target

    def compute_eigenpairs(self, k: int, skip_null_space: bool) -> DenseEigenpairs:
        """Return the k lowest eigenvalues and their canonical vectors, for k <= width."""
        if kernels := self._select_kernels():
            arguments = self.adjacency, self.label, self.sizes, k, self.is_normalized
            return DenseEigenpairs(*kernels.decompose_laplacians(*arguments, skip_null_space))
        values, vectors, null_count, rounding = self._compute_spectra(skip_null_space)
        selected = torch.arange(k, device=values.device) + null_count * skip_null_space
        is_valid = selected < self.sizes[:, None]
        selected.clamp_(max=values.shape[1] - 1)
        vectors, spread = select_canonical_vectors(values, vectors, selected, is_valid, self.label)
        values = values.gather(1, selected).where(is_valid, torch.inf)
        errors = ((rounding + spread) / values.abs()).where(is_valid & (selected >= null_count), 0)
        return DenseEigenpairs(values, vectors, errors)

    def apply_resolvents(self, block: Tensor, shifts: Tensor, tie_rtol: float) -> Tensor:
        """Return (N - shifts[:, j])⁺ block[:, :, j], without the eigenvalues tied to the shift."""
        if self._select_kernels():
            values, vectors, _ = self.compute_eigenpairs(self.label.shape[1], False)
        else:
            values, vectors, *_ = self._compute_spectra(skip_null_space=True)
        return apply_spectral_resolvents(values, vectors, block, shifts, tie_rtol)

    def _select_kernels(self) -> ModuleType | None:
        if self.label.shape[1] > MAX_WIDTH:
            return None
        if self.target is Target.TRITON:
            from torchflow.linalg._triton import jacobi

            return jacobi
        if self.target is Target.CPU_COMPILED:
            from torchflow.linalg._numba import symmetric_qr

            return symmetric_qr
        return None

    def _compute_spectra(self, skip_null_space: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return all values and vectors, the null space's dimension and the values' rounding error.

        Without `skip_null_space` the null vectors are exact, in the order of their components.
        """
        label, matrices = self.label, build_laplacians(self.adjacency)
        index = torch.arange(label.shape[1], device=label.device)
        is_node = index < self.sizes[:, None]
        sqrt_mass = is_node
        if self.is_normalized:
            mass = self.adjacency.sum(2)
            sqrt_mass = mass.masked_fill_(mass == 0, 1).sqrt_()
            matrices /= sqrt_mass[:, :, None] * sqrt_mass[:, None]
        diagonal = matrices.diagonal(0, 1, 2)
        scale = diagonal.amax(1, keepdim=True).clamp_(min=torch.finfo(torch.float64).tiny)
        diagonal.addcmul_(~is_node, scale, value=3)  # the padding is above the spectrum
        values, vectors = torch.linalg.eigh(matrices)

        is_root = (label == index) & is_node
        null_count, rounding = is_root.sum(1, keepdim=True), ROUNDING * scale
        is_null = index < null_count
        values = values.maximum(rounding).masked_fill_(is_null, 0).where(is_node, torch.inf)
        if not skip_null_space:
            is_member = (is_root.cumsum(1).gather(1, label) - 1)[:, :, None] == index
            null_vectors = ((sqrt_mass * is_node)[:, :, None] * is_member).double()
            norms = torch.linalg.vector_norm(null_vectors, dim=1, keepdim=True)
            vectors = (null_vectors / norms).where(is_null[:, None], vectors)
        return values, vectors, null_count, rounding


def apply_spectral_resolvents(
    values: Tensor, vectors: Tensor, block: Tensor, shifts: Tensor, tie_rtol: float
) -> Tensor:
    """Return Σ_i v_i v_iᵀ block_j / (λ_i - shift_j), over the λ_i that are not tied to shift_j."""
    gaps = values[:, :, None] - shifts[:, None]
    is_separate = gaps.abs() > tie_rtol * shifts[:, None]
    return vectors @ (vectors.mT @ block / gaps).where(is_separate, 0)


def select_canonical_vectors(
    values: Tensor, vectors: Tensor, selected: Tensor, is_valid: Tensor, label: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the canonical vectors of the (count, k) consecutive columns `selected`.

    `values` (count, c) ascend, and `vectors` (count, width, c) are orthonormal. `label` is None for
    connected graphs. Columns that are not `is_valid` are zero. The second result is the spread of
    the values that are tied to each selected one.
    """
    eigenspace = number_tied_runs(values, TIE_RTOL)
    selected_space = eigenspace.gather(1, selected)
    first = torch.searchsorted(eigenspace, selected_space)
    last = torch.searchsorted(eigenspace, selected_space, right=True) - 1
    spread = values.gather(1, last) - values.gather(1, first)
    rank = (selected - first).where(is_valid, -1)[:, None]
    signs = (eigenspace[:, :, None] == selected_space[:, None]).double()
    result = _compute_pivot_columns(vectors, signs, label).where(rank == 0, 0)
    if max_rank := max(0, int(rank.max())):
        is_shared = selected_space[:, :, None] == selected_space[:, None]
        signs = torch.cat((signs, -is_shared.double()), 1)  # which subtracts the earlier vectors
    for step in range(1, max_rank + 1):
        is_next = rank == step
        index = is_next.any(0).nonzero()[:, 1]
        columns = _compute_pivot_columns(torch.cat((vectors, result), 2), signs[..., index], label)
        result.index_add_(2, index, columns.where(is_next[..., index], 0))
    return result, spread


def _compute_pivot_columns(factor: Tensor, signs: Tensor, label: Tensor | None) -> Tensor:
    """Return the normalized pivot column of each projector `factor` diag(signs_j) `factor`ᵀ."""
    diagonal = factor.square().bmm(signs)
    if label is not None:
        label = label[:, :, None]
        is_member = label == label.where(diagonal > MIN_PIVOT, label.shape[1]).amin(1, keepdim=True)
        diagonal *= is_member
    pivot = find_first_maximum(diagonal, PIVOT_RTOL)
    rows = factor.gather(1, pivot.mT.expand(-1, -1, factor.shape[2]))
    columns = factor.bmm(rows.mT * signs) / diagonal.gather(1, pivot).sqrt()
    return columns if label is None else columns.where(is_member, 0)

"""The sparse Cholesky solver on the CPU: its threads, buffers and kernel launches."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from torchflow.kernels._numba.launch import (
    Ranges,
    as_arrays,
    bind_kernel,
    bounds_to_ranges,
    get_simd_width,
    split_by_cost,
)
from torchflow.kernels.backend import Backend
from torchflow.kernels.sparse_types import (
    BoundKernel,
    Csr,
    Laplacian,
    SparsityPattern,
    chain_kernels,
)
from torchflow.linalg.direct._numba import cholesky as compiled
from torchflow.linalg.direct._numba.cholesky import SIMD_WIDTH, FactorStructure
from torchflow.linalg.direct._numba.ordering import WIDE_PANEL
from torchflow.linalg.direct._numba.selected_inversion import convert_panels

# Ranges of panels, the mask of deferred indices, and whether this phase updates those.
Phase = tuple[Ranges, tuple[np.ndarray, bool]]
MAX_DEFERRED_FRACTION = 0.4  # of the entries, above which threads give no speedup
INTERRUPT_CHECK_INTERVAL = 2**22  # in factor entries


@dataclass(frozen=True, eq=False)
class Cholesky:
    is_exact: ClassVar[bool] = True

    structure: FactorStructure
    factor: Tensor
    ground: Tensor  # the shift at each index when it is eliminated
    inverse_pivot: Tensor  # 0 for the last node of a component without shift
    phases: list[Phase]

    @classmethod
    def from_matrix(
        cls, matrix: Laplacian, backend: Backend, *, nested_dissection: bool = False
    ) -> Self | None:
        """Return the factorization, or None if the order of elimination leaves too much fill."""
        analyze = (
            compiled.analyze_dissection_order if nested_dissection else compiled.analyze_bfs_order
        )
        structure = analyze(matrix.adjacency)
        return None if structure is None else cls.from_structure(matrix, structure, backend)

    @classmethod
    def from_structure(
        cls, matrix: Laplacian, structure: FactorStructure, backend: Backend
    ) -> Self:
        factor, inverse_pivot = (
            backend.allocate_buffer((size,), torch.float64, matrix.shift.device)
            for size in (int(structure.offsets[-1]) + SIMD_WIDTH, matrix.size)
        )
        ground = matrix.shift.index_select(0, structure.permutation).double()
        arguments = matrix.adjacency, ground, structure, factor.zero_(), inverse_pivot
        phases, offsets = _plan_phases(matrix.adjacency, structure), structure.offsets.numpy()
        max_front_size = int(np.diff(structure.indptr.numpy()).max(initial=0))
        for ranges, mask in phases:
            buffers = (
                np.empty((len(ranges), matrix.size), np.uint32),
                np.empty((len(ranges), max_front_size + SIMD_WIDTH), np.uint32),
                np.empty((len(ranges), max_front_size + SIMD_WIDTH)),
                np.empty((len(ranges), WIDE_PANEL)),
            )
            for chunk in _split_ranges(ranges, offsets):
                bind_kernel(
                    compiled.factorize_panels, chunk, *arguments, mask, per_thread=buffers
                )()
        return cls(structure, factor, ground, inverse_pivot, phases)

    def bind_solve(self, b: Tensor, out: Tensor, backend: Backend) -> BoundKernel:
        y = backend.allocate_buffer(b.shape, torch.float64, b.device)
        arguments = self.structure, self.factor, self.inverse_pivot, y, get_simd_width(b)
        index_ranges = self.structure.first.numpy()[self.phases[0][0]].astype(np.uint64)
        inputs = self.structure.permutation, b, y, get_simd_width(b)
        steps = [bind_kernel(compiled.permute_rows, index_ranges, *inputs)]
        for ranges, mask in self.phases:
            steps.append(bind_kernel(compiled.substitute_forward, ranges, *arguments, mask))
        for ranges, mask in reversed(self.phases):
            steps.append(bind_kernel(compiled.substitute_backward, ranges, *arguments, out, mask))
        return chain_kernels(steps)

    def convert_to_resistances(
        self, pattern: SparsityPattern, num_edges: int
    ) -> tuple[Tensor, Tensor]:
        """Return the resistance across each edge, and from each node to the ground.

        It overwrites the factorization. On a component without shift, its last node is the ground.
        """
        structure, edge_resistance = self.structure, self.factor.new_zeros(num_edges)
        arguments = (pattern.indptr, pattern.indices, pattern.edge), structure
        factorization = self.factor, self.ground, self.inverse_pivot
        stride = int(structure.indptr.diff().max()) + SIMD_WIDTH
        max_panel_size = int(structure.first.diff().max())
        for ranges, mask in reversed(self.phases):
            buffers = (
                np.empty((len(ranges), len(self.ground)), np.uint32),
                np.zeros((len(ranges), stride * stride)),
                np.empty((len(ranges), max_panel_size * stride)),
            )
            inputs = *arguments, factorization, mask, edge_resistance
            for chunk in _split_ranges(ranges, structure.offsets.numpy())[::-1]:
                bind_kernel(convert_panels, chunk, *inputs, per_thread=buffers)()
        return edge_resistance, self.ground.index_select(0, structure.inverse_permutation)


def _split_ranges(ranges: Ranges, offsets: np.ndarray) -> np.ndarray:
    """Return the ranges in consecutive chunks, between which Python can be interrupted."""
    chunk_count = 1 + int(np.diff(offsets[ranges]).max()) // INTERRUPT_CHECK_INTERVAL
    bounds = np.linspace(ranges[:, 0], ranges[:, 1], chunk_count + 1).astype(np.uint64)
    return np.stack((bounds[:-1], bounds[1:]), 2)


def _plan_phases(matrix: Csr, structure: FactorStructure) -> list[Phase]:
    """Return a parallel and a deferred phase, or one serial phase if too much is deferred."""
    offsets, is_deferred = structure.offsets.numpy(), np.zeros(len(structure.permutation), np.bool_)
    ranges = split_by_cost(len(offsets) - 1, offsets.item, matrix)
    single_range = bounds_to_ranges((0, len(offsets) - 1))
    max_deferred = offsets[-1] * MAX_DEFERRED_FRACTION
    arrays = as_arrays(structure)
    if len(ranges) > 1 and compiled.mark_deferred(arrays, ranges, is_deferred) < max_deferred:
        return [(ranges, (is_deferred, False)), (single_range, (is_deferred, True))]
    return [(single_range, (np.zeros_like(is_deferred), False))]

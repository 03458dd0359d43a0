"""Exact elimination of nodes with one or two edges, which removes most of a road or a tree."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchflow.dispatch import Target
from torchflow.kernels.backend import Backend
from torchflow.kernels.sparse_types import BoundKernel, Csr, Laplacian, Partition, chain_kernels

MIN_SAVED_FRACTION = 0.1  # elimination must remove this fraction of a product's cost


class EliminationBuffers(NamedTuple):
    """An elimination bound to float64 blocks, some of which may be the same.

    `substitute_forward` fills `core_b` from `b`, and `substitute_backward` `x` from `core_x`.
    """

    b: Tensor
    core_b: Tensor
    core_x: Tensor
    x: Tensor
    substitute_forward: BoundKernel
    substitute_backward: BoundKernel


class Elimination(ABC):
    """A Schur complement `core`, on the nodes `kept`. That is None if all are."""

    core: Laplacian
    kept: Tensor | None

    @abstractmethod
    def bind_buffers(self, width: int, backend: Backend) -> EliminationBuffers: ...


def eliminate_low_degree_nodes(matrix: Laplacian, backend: Backend) -> Elimination:
    """Return the elimination for `backend`. It is empty if it would remove too few nodes."""
    if backend.target is Target.CPU_COMPILED:
        plans = matrix.adjacency.plans
        if "low_degree_count" not in plans:
            plans["low_degree_count"] = int(_mask_low_degree(matrix.adjacency).count_nonzero())
        if plans["low_degree_count"] >= _get_min_node_count(matrix.adjacency):
            return SequentialElimination(matrix, backend)
    # On the CPU there are too few candidates, or SuperLU eliminates them itself.
    target_size = matrix.size if backend.target.is_cpu else backend.dense_size
    return ParallelElimination(matrix, backend, target_size)


class SequentialElimination(Elimination):
    """Eliminates one node after another, in a Numba kernel."""

    def __init__(self, matrix: Laplacian, backend: Backend) -> None:
        from torchflow.linalg._numba.low_degree_elimination import eliminate_nodes

        self._size = matrix.size
        self.core, self.kept, self._records = eliminate_nodes(matrix, backend)

    def bind_buffers(self, width: int, backend: Backend) -> EliminationBuffers:
        from torchflow.linalg._numba.low_degree_elimination import bind_substitutions

        block, core = (
            backend.allocate_buffer((size, width), torch.float64, self.core.shift.device)
            for size in (self._size, self.core.size)
        )
        substitutions = bind_substitutions(self._records, self.kept, block, core)
        return EliminationBuffers(block, core, core, block, *substitutions)


@dataclass(frozen=True, eq=False)
class EliminationStage:
    restriction: Csr  # b -> the reduced b
    prolongation: Csr  # the reduced x stacked on b -> x


class _StagePattern(NamedTuple):
    """What a stage derives from the sparsity pattern alone."""

    is_kept: Tensor
    rank: Tensor  # the int32 running count of the kept nodes
    kept: Tensor
    parts: Partition  # an eliminated node merges into its first neighbour
    prolongation: Csr
    restriction: Csr  # its values are indices into those of `prolongation`


class ParallelElimination(Elimination):
    """Eliminates independent sets until `target_size` nodes remain or a stage removes too few."""

    def __init__(self, matrix: Laplacian, backend: Backend, target_size: int) -> None:
        self._stages: list[EliminationStage] = []
        self.kept = None
        while matrix.size > target_size and (step := _eliminate_stage(matrix, backend)):
            matrix, kept, stage = step
            self._stages.append(stage)
            self.kept = kept if self.kept is None else self.kept[kept]
        self.core = matrix

    def bind_buffers(self, width: int, backend: Backend) -> EliminationBuffers:
        def allocate_block(size: int) -> Tensor:
            return backend.allocate_buffer((size, width), torch.float64, self.core.shift.device)

        core_b = b = allocate_block(self.core.size)
        # A stage's reduced x directly precedes its b, which lets one product read both.
        stacked_blocks = [allocate_block(stage.prolongation.num_columns) for stage in self._stages]
        full_x = x = allocate_block(self._stages[0].prolongation.num_rows) if stacked_blocks else b
        down: list[BoundKernel] = []
        up: list[BoundKernel] = []
        for stage, stacked in zip(self._stages, stacked_blocks, strict=True):
            up.append(backend.bind_spmm(stage.prolongation, stacked, x))
            x = stacked[: stage.restriction.num_rows]
        for stage, stacked in zip(self._stages[::-1], stacked_blocks[::-1], strict=True):
            finer = stacked[stage.restriction.num_rows :]
            down.append(backend.bind_spmm(stage.restriction, finer, b))
            b = finer
        return EliminationBuffers(
            b, core_b, x, full_x, chain_kernels(down[::-1]), chain_kernels(up[::-1])
        )


def _mask_low_degree(adjacency: Csr) -> Tensor:
    lengths = adjacency.indptr.diff()
    return (lengths <= 2) & (lengths > 0)


def _get_min_node_count(adjacency: Csr) -> float:
    """Return the number of nodes below which elimination saves too little."""
    return max(1, MIN_SAVED_FRACTION * (adjacency.num_entries + 4 * adjacency.num_rows) / 6)


def _eliminate_stage(
    matrix: Laplacian, backend: Backend
) -> tuple[Laplacian, Tensor, EliminationStage] | None:
    """Return the Schur complement, the kept nodes and the transfers, or None if too few go."""
    adjacency = matrix.adjacency
    if "elimination_stage" not in adjacency.plans:
        adjacency.plans["elimination_stage"] = _plan_stage(matrix, backend)
    if not (pattern := adjacency.plans["elimination_stage"]):
        return None
    values = _build_prolongation(matrix, pattern.is_kept, pattern.rank, backend)[1]
    # The other edge of a merged node shrinks to the series conductance.
    reduced, _ = backend.contract_adjacency(adjacency, pattern.parts, values[:, 0])
    factors = backend.gather_values(values.flatten(), pattern.restriction.values)
    stage = EliminationStage(
        pattern.restriction.with_values(factors), pattern.prolongation.with_values(values.flatten())
    )
    shift = matrix.shift.new_empty(reduced.num_rows, 1)
    backend.bind_spmm(stage.restriction, matrix.shift[:, None], shift)()
    return Laplacian(reduced, shift[:, 0]), pattern.kept, stage


def _plan_stage(matrix: Laplacian, backend: Backend) -> _StagePattern | None:
    size, is_kept = matrix.size, _mask_kept_nodes(matrix.adjacency, backend)
    kept = is_kept.nonzero()[:, 0]
    if size - len(kept) < _get_min_node_count(matrix.adjacency):
        return None
    rank = is_kept.cumsum(0, dtype=torch.int32)
    columns = _build_prolongation(matrix, is_kept, rank, backend)[0]
    indptr = torch.arange(0, 3 * size + 1, 3, dtype=torch.int32, device=rank.device)
    prolongation = Csr(indptr, columns.flatten(), columns.flatten(), len(kept) + size)
    # The restriction is the transpose of the columns that read the reduced x.
    entries = backend.group_items(columns.flatten().clamp(max=len(kept)), len(kept))
    restriction = Csr(entries.indptr, entries.members // 3, entries.members, size, entries.plans)
    backend.prepare_products(restriction, prolongation)
    parts = backend.group_items(columns[:, 0].contiguous(), len(kept))
    return _StagePattern(is_kept, rank, kept, parts, prolongation, restriction)


def _mask_kept_nodes(adjacency: Csr, backend: Backend) -> Tensor:
    """Return the mask of all nodes but an independent set of those with one or two entries."""
    if backend.target is Target.TRITON:
        from torchflow.linalg._triton import elimination

        return elimination.mask_kept_nodes(adjacency)
    nodes = _mask_low_degree(adjacency).nonzero()[:, 0]
    entries = _get_end_entries(adjacency, nodes)
    # Leaves first; then odd nodes, which halves a chain that is numbered in order; then a hash.
    is_leaf = entries[0] == entries[1]
    priority = (nodes * 0x9E3779B1) & 0xFFFFFFFF | (nodes & 1) << 32 | is_leaf.long() << 33
    node_priority = priority.new_full((adjacency.num_rows,), -1).index_copy_(0, nodes, priority)
    is_outranked = (priority <= node_priority[adjacency.indices[entries]]).any(0)
    return is_outranked.new_ones(adjacency.num_rows).index_copy_(0, nodes, is_outranked)


def _build_prolongation(
    matrix: Laplacian, is_kept: Tensor, rank: Tensor, backend: Backend
) -> tuple[Tensor, Tensor]:
    """Return the (n, 3) columns and values of the prolongation.

    A row reads the reduced x at two neighbours, then the node's own b. A kept node is its own first
    neighbour, and a missing second neighbour is a zero in the third entry's column.
    """
    if backend.target is Target.TRITON:
        from torchflow.linalg._triton import elimination

        return elimination.build_prolongation(matrix, is_kept, rank)
    adjacency, nodes = matrix.adjacency, (~is_kept).nonzero()[:, 0]
    entries = _get_end_entries(adjacency, nodes)
    has_second, weights = entries[0] != entries[1], adjacency.values[entries]
    weights[1] *= has_second
    inverse_pivot = (1 / (weights.sum(0) + matrix.shift[nodes])).nan_to_num_(posinf=0.0)

    own_b = torch.arange(matrix.size, dtype=torch.int32, device=rank.device) + rank[-1:]
    columns, ends = torch.stack((rank - 1, own_b, own_b), 1), rank[adjacency.indices[entries]] - 1
    columns[nodes, 0], columns[nodes, 1] = ends[0], ends[1].where(has_second, own_b[nodes])
    values = matrix.shift.new_zeros(matrix.size, 3)
    values[:, 0] = 1
    values[nodes] = torch.stack((*(weights * inverse_pivot), inverse_pivot), 1)
    return columns, values


def _get_end_entries(adjacency: Csr, nodes: Tensor) -> Tensor:
    """Return the (2, p) first and last entries of the rows `nodes`."""
    return torch.stack((adjacency.indptr[nodes], adjacency.indptr[nodes + 1] - 1))

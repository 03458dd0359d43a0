"""The primitives of a setup, by the Triton kernels. Each reads its sizes back in one transfer."""

from typing import Any, NamedTuple, Self

import torch
import triton
from torch import Tensor

from torchflow.kernels._triton import graph_kernels, launch
from torchflow.kernels.cuda_backend import CudaBackend
from torchflow.kernels.segments import Segments
from torchflow.kernels.sparse_types import Csr, Laplacian, Partition, SparsityPattern

BLOCK = 256  # nodes or entries in a program


class Chunks(NamedTuple):
    """How the long rows of a matrix are split among programs."""

    indptr: Tensor  # row i has the chunks indptr[i] to indptr[i + 1]
    bounds: Tensor  # (chunks, 3) row, first entry and end


class _Contraction(NamedTuple):
    """A coarse pattern, and the slot of each fine entry: a coarse entry, a part's shift or none."""

    pattern: Csr
    entry_slots: Tensor

    def sum_entries(self, values: Tensor) -> Tensor:
        size = self.pattern.num_entries + self.pattern.num_rows + graph_kernels.DISCARD_SLOTS.value
        return values.new_zeros(size).index_add_(0, self.entry_slots, values)

    def split_sums(self, sums: Tensor) -> tuple[Csr, Tensor]:
        entry_count = self.pattern.num_entries
        shift = sums[entry_count : entry_count + self.pattern.num_rows]
        return self.pattern.with_values(sums[:entry_count]), shift


class _Rows(NamedTuple):
    """Row offsets, and each row's number of chunks after a leading 0."""

    indptr: Tensor
    chunk_counts: Tensor

    def list_chunks(self, num_rows: int, chunk_count: int) -> Chunks | None:
        if not chunk_count:
            return None
        offsets = self.chunk_counts[: num_rows + 1].cumsum(0)
        bounds = offsets.new_empty(chunk_count, 3)
        launch_kernel(
            graph_kernels.list_chunks, self.indptr, offsets, bounds, num_rows + 1, chunk_count
        )
        return Chunks(offsets, bounds)


class _CoarseEntries(NamedTuple):
    """A matrix's entries, sorted by the parts of their row and column."""

    keys: Tensor
    order: Tensor
    rank: Tensor  # the running count of distinct keys
    rows: _Rows

    @classmethod
    def from_matrix(cls, matrix: Csr, label: Tensor, bound: int, sizes: Tensor) -> Self:
        """Set `sizes` to the coarse entries and chunks. The label `bound` is in no part."""
        size = matrix.num_entries
        keys, is_new = sizes.new_empty(size), _allocate_indices(sizes, size)
        entries = matrix.rows, matrix.indices, label
        launch_kernel(graph_kernels.compute_coarse_keys, *entries, keys, bound, size)
        keys, order = keys.sort()
        launch_kernel(graph_kernels.mark_new_keys, keys, is_new, size)
        rank = is_new.cumsum(0, dtype=torch.int32)
        return cls(keys, order, rank, _find_rows(keys, rank, bound, sizes))

    def assign_slots(self, count: int, entry_count: int, chunk_count: int) -> _Contraction:
        rows, indices = self.keys.new_empty(entry_count), self.rank.new_empty(entry_count)
        slots = torch.empty_like(self.rank)
        outputs = rows, indices, slots, count, entry_count, len(slots)
        launch_kernel(graph_kernels.assign_entry_slots, self.keys, self.order, self.rank, *outputs)
        plans = {"rows": rows, "chunks": self.rows.list_chunks(count, chunk_count)}
        indptr = self.rows.indptr[: count + 1]
        return _Contraction(Csr(indptr, indices, indices, count, plans), slots)


def get_chunks(matrix: Csr | Partition) -> Chunks | None:
    """Return the chunks of the long rows, or None if no row is long."""
    if "chunks" not in matrix.plans:
        rows = _Rows(matrix.indptr, torch.empty_like(matrix.indptr))
        total = matrix.indptr.new_zeros(1, dtype=torch.int64)
        launch_kernel(graph_kernels.count_chunks, *rows, total, len(rows.indptr))
        matrix.plans["chunks"] = rows.list_chunks(len(rows.indptr) - 1, int(total))
    return matrix.plans["chunks"]


class TritonSetup(CudaBackend):
    """The structural half of `TritonBackend`."""

    def prepare_products(self, *matrices: Csr | Partition) -> None:
        for matrix in matrices:
            get_chunks(matrix)

    def build_pattern(self, edges: Tensor, num_nodes: int) -> SparsityPattern:
        ends, edge_count = edges.contiguous(), edges.shape[1]
        tails, sizes = _allocate_indices(ends, 2 * edge_count), ends.new_zeros(2)
        launch_kernel(graph_kernels.list_arc_tails, ends, tails, num_nodes, len(tails))
        tails, order = tails.sort(stable=True)
        rows = _find_rows(tails, None, num_nodes, sizes)
        entry_count, chunk_count = sizes.tolist()
        entries = (
            ends.new_empty(entry_count),
            *(_allocate_indices(ends, entry_count) for _ in range(2)),
        )
        launch_kernel(
            graph_kernels.gather_arcs, ends, order, tails, *entries, edge_count, entry_count
        )
        plans = {"rows": entries[0], "chunks": rows.list_chunks(num_nodes, chunk_count)}
        return SparsityPattern(rows.indptr, entries[1], entries[2], plans)

    def walk_randomly(self, matrix: Csr, draws: Tensor) -> Tensor:
        ends, (draw_count, _, walk_count) = _allocate_indices(draws, *draws.shape[1:]), draws.shape
        counts = matrix.num_entries, walk_count, draw_count - 1, ends.numel()
        launch_kernel(
            graph_kernels.walk_randomly, matrix.indptr, matrix.indices, draws, ends, *counts
        )
        return ends

    def label_components(self, matrix: Csr) -> Segments:
        size = matrix.num_rows
        parent = torch.arange(size, dtype=torch.int32, device=matrix.indptr.device)
        root, is_root, count = (
            *_allocate_indices(parent, 2, size),
            parent.new_zeros(1, dtype=torch.int64),
        )
        launch_kernel(
            graph_kernels.merge_components, *_get_entries(matrix), parent, matrix.num_entries
        )
        launch_kernel(graph_kernels.find_component_roots, parent, root, is_root, size)
        return Segments(_number_roots(root, is_root, count)[0], int(count))

    def find_aggregates(self, matrix: Csr, excluded: Tensor) -> Segments:
        label, _, sizes = _label_aggregates(matrix, excluded)
        return Segments(label, int(sizes[0]))

    def group_items(self, label: Tensor, count: int) -> Partition:
        label, sizes = label.int().contiguous(), label.new_zeros(2, dtype=torch.int64)
        sorted_labels, order = label.sort(stable=True)
        rows = _find_rows(sorted_labels, None, count, sizes)
        member_count, chunk_count = sizes.tolist()
        plans = {"chunks": rows.list_chunks(count, chunk_count)}
        return Partition(label, count, rows.indptr, order[:member_count].int(), plans)

    def select_aggregates(self, matrix: Csr, excluded: Tensor) -> Partition | None:
        if not matrix.num_entries:
            return None
        parts = _plan_contraction(matrix, *_label_aggregates(matrix, excluded))
        return parts if 0 < parts.count < matrix.num_rows else None

    def group_nodes(self, matrix: Csr, label: Tensor) -> Partition:
        sizes = label.new_zeros(6, dtype=torch.int64)
        sizes[0] = label.max() + 1
        return _plan_contraction(matrix, label.int(), label.to(torch.int32, copy=True), sizes)

    def contract_adjacency(
        self, matrix: Csr, parts: Partition, scale: Tensor | None = None
    ) -> tuple[Csr, Tensor]:
        if not matrix.num_entries:
            return super().contract_adjacency(matrix, parts, scale)
        if "contraction" not in parts.plans:
            sizes = parts.label.new_zeros(2, dtype=torch.int64)
            entries = _CoarseEntries.from_matrix(matrix, parts.label, parts.count, sizes)
            parts.plans["contraction"] = entries.assign_slots(parts.count, *sizes.tolist())
        values = matrix.values
        if scale is not None:
            values = values * (scale[matrix.rows] * scale[matrix.indices])
        contraction = parts.plans["contraction"]
        return contraction.split_sums(contraction.sum_entries(values))

    def contract_laplacian(self, matrix: Laplacian, parts: Partition) -> Laplacian:
        contraction = parts.plans["contraction"]
        sums = contraction.sum_entries(matrix.adjacency.values)
        sums.index_add_(0, parts.plans["node_slots"], matrix.shift)
        return Laplacian(*contraction.split_sums(sums))


def _plan_contraction(matrix: Csr, label: Tensor, sort_key: Tensor, sizes: Tensor) -> Partition:
    """Return the parts for the results of `_label_aggregates`. Overwrites `sort_key`."""
    # Until the transfer, the fine sizes stand in for the coarse ones as upper bounds.
    size = matrix.num_rows
    sorted_labels, node_order = sort_key.sort(stable=True)
    part_rows = _find_rows(sorted_labels, None, size, sizes[2:4])
    entries = _CoarseEntries.from_matrix(matrix, sort_key, size, sizes[4:6])

    count, _, member_count, part_chunk_count, entry_count, chunk_count = sizes.tolist()
    members, node_slots = _allocate_indices(sizes, size), sort_key
    outputs = node_order, members, node_slots, count, entry_count, size
    launch_kernel(graph_kernels.assign_node_slots, label, *outputs)
    plans = {
        "chunks": part_rows.list_chunks(count, part_chunk_count),
        "contraction": entries.assign_slots(count, entry_count, chunk_count),
        "node_slots": node_slots,
    }
    return Partition(label, count, part_rows.indptr[: count + 1], members[:member_count], plans)


def _label_aggregates(matrix: Csr, excluded: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the labels, their sort keys, and six sizes of which the first is the count."""
    size = matrix.num_rows
    sizes, best_key, flags = excluded.new_zeros(6 + 2 * size, dtype=torch.int64).split(
        [6, size, size]
    )
    has_child, is_root = flags.view(torch.int32).view(2, size)
    parent, root = _allocate_indices(excluded, 2, size)
    launch_kernel(
        graph_kernels.find_heaviest_entries, *_get_entries(matrix), best_key, matrix.num_entries
    )
    launch_kernel(graph_kernels.select_parents, best_key, excluded, parent, has_child, size)
    launch_kernel(
        graph_kernels.find_aggregate_roots, parent, has_child, excluded, root, is_root, size
    )
    return *_number_roots(root, is_root, sizes), sizes


def _number_roots(root: Tensor, is_root: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    label, sort_key = torch.empty_like(root), torch.empty_like(root)
    rank = is_root.cumsum(0, dtype=torch.int32)
    launch_kernel(graph_kernels.number_roots, root, rank, label, sort_key, count, len(root))
    return label, sort_key


def _find_rows(keys: Tensor, rank: Tensor | None, num_rows: int, sizes: Tensor) -> _Rows:
    rows = _Rows(_allocate_indices(keys, num_rows + 1), _allocate_indices(keys, num_rows + 1))
    arguments = keys, keys if rank is None else rank, *rows, sizes, len(keys), num_rows + 1
    launch_kernel(graph_kernels.find_row_starts, *arguments, RANKED=rank is not None)
    return rows


def _get_entries(matrix: Csr) -> tuple[Tensor, Tensor, Tensor]:
    return matrix.rows, matrix.indices, matrix.values.contiguous()


def _allocate_indices(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def launch_kernel(kernel: Any, *arguments: Any, **constants: Any) -> None:
    """Launch a kernel whose last argument is its number of items."""
    grid = (triton.cdiv(arguments[-1], BLOCK),)
    launch.bind_kernel(kernel, grid, *arguments, **constants, BLOCK=BLOCK)()

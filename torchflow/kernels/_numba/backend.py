"""The backend that implements the primitives with Numba kernels."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchflow.dispatch import Target
from torchflow.jit import memory
from torchflow.jit.replay import merge_launches
from torchflow.kernels._numba import graph_kernels, incidence, products
from torchflow.kernels._numba.launch import (
    Ranges,
    as_arrays,
    bind_kernel,
    bounds_to_ranges,
    get_simd_width,
    split_by_cost,
    split_by_nonzeros,
    split_evenly,
)
from torchflow.kernels._numba.sell_matrix import SellMatrix
from torchflow.kernels.backend import Backend
from torchflow.kernels.segments import Segments
from torchflow.kernels.sparse_types import (
    BoundKernel,
    CGState,
    Csr,
    KernelChain,
    Laplacian,
    Partition,
    SparsityPattern,
    chain_kernels,
)

CPU = torch.device("cpu")
WIDTHS = (1, 4, 8, 16)  # each is compiled separately
CONVERGENCE_CHECK_COST = 2**19  # in elements of an iteration
ELEMENTWISE_CHUNK_ROWS = 2**16  # so that a formula's temporaries stay in the cache


class NumbaBackend(Backend):
    target = Target.CPU_COMPILED
    product_temporaries = 0

    def allocate_buffer(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device = CPU
    ) -> Tensor:
        return memory.allocate_array(shape, dtype)

    def reuse_buffers(self) -> AbstractContextManager[None]:
        return memory.reuse_buffers(memory.BufferPool(list))

    def capture_graph(
        self, kernel: BoundKernel, device: torch.device, eager_calls: int = 0
    ) -> BoundKernel:
        if eager_calls or not isinstance(kernel, KernelChain):  # too few calls, or nothing to merge
            return kernel
        return chain_kernels(merge_launches(kernel.kernels))

    def get_check_interval(self, element_count: int) -> int:
        return min(4, 1 + CONVERGENCE_CHECK_COST // (1 + element_count))

    def get_block_width(self, matrix: Csr, columns: int) -> int:
        widths = [width for width in WIDTHS if width == 1 or width * matrix.num_rows <= 2**25]
        return next((width for width in widths if width >= columns), widths[-1])

    def apply_elementwise(
        self, formula: Callable[..., Sequence[Tensor]], *tensors: Tensor
    ) -> Sequence[Tensor]:
        shape, results = torch.broadcast_tensors(*tensors)[0].shape, []
        if not shape or (size := shape[0]) <= ELEMENTWISE_CHUNK_ROWS:
            return formula(*tensors)
        for start in range(0, size, ELEMENTWISE_CHUNK_ROWS):
            chunks = formula(*_select_chunk(tensors, start, len(shape)))
            if not start:
                results = [
                    self.allocate_buffer((size, *each.shape[1:]), each.dtype) for each in chunks
                ]
            for result, chunk in zip(results, chunks, strict=True):
                result[start : start + ELEMENTWISE_CHUNK_ROWS] = chunk
        return results

    def bind_elementwise(
        self,
        formula: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> BoundKernel:
        bind, shape = partial(super().bind_elementwise, formula), outputs[0].shape
        if not shape or shape[0] <= ELEMENTWISE_CHUNK_ROWS:
            return bind(inputs, outputs)
        return chain_kernels(
            bind(*(_select_chunk(each, start, len(shape)) for each in (inputs, outputs)))
            for start in range(0, shape[0], ELEMENTWISE_CHUNK_ROWS)
        )

    def gather_values(self, values: Tensor, index: Tensor) -> Tensor:
        if values.ndim > 1 or not values.is_floating_point():
            return super().gather_values(values, index)
        out = self.allocate_buffer(index.shape, values.dtype)
        arguments = values.contiguous(), index.contiguous(), out
        bind_kernel(graph_kernels.gather_values, split_evenly(len(index)), *arguments)()
        return out

    def compute_ratio_range(self, new: Tensor, old: Tensor) -> Sequence[Tensor]:
        ranges = split_evenly(len(new))
        bounds = np.empty((len(ranges), 2))
        bind_kernel(
            graph_kernels.bound_ratios, ranges, new.contiguous(), old, per_thread=[bounds]
        )()
        return torch.from_numpy(np.array((bounds[:, 0].min(), bounds[:, 1].max()))).unbind()

    def group_items(self, label: Tensor, count: int) -> Partition:
        label = label.int().contiguous()
        offsets = self._allocate_indices(count + 3).zero_()
        members = self._allocate_indices(len(label))
        graph_kernels.sort_by_label(*as_arrays((label, offsets, members)))
        return Partition(label, count, offsets[: count + 1], members[: int(offsets[count])])

    def build_pattern(self, edges: Tensor, num_nodes: int) -> SparsityPattern:
        u, v = edges[0].contiguous(), edges[1].contiguous()
        # Each thread needs a counter for every node.
        ranges = split_evenly(len(u), max_threads=2 + len(u) // (num_nodes + 1))
        cursors = self._allocate_indices(len(ranges), num_nodes)
        indptr = self._allocate_indices(num_nodes + 1)
        bind_kernel(graph_kernels.count_endpoints, ranges, u, v, per_thread=[cursors.zero_()])()
        graph_kernels.convert_to_cursors(*as_arrays((cursors, indptr)))
        indices = self._allocate_indices(int(indptr[-1]))
        edge = self._allocate_indices(int(indptr[-1]))
        bind_kernel(
            graph_kernels.scatter_endpoints, ranges, u, v, indices, edge, per_thread=[cursors]
        )()
        return SparsityPattern(indptr, indices, edge)

    def sum_rows(self, matrix: Csr) -> Tensor:
        out = self.allocate_buffer((matrix.num_rows,), matrix.values.dtype)
        bind_kernel(graph_kernels.sum_rows, split_by_nonzeros(matrix), matrix, out)()
        return out

    def label_components(self, matrix: Csr) -> Segments:
        label = self._allocate_indices(matrix.num_rows)
        return Segments(label, graph_kernels.label_components(*as_arrays((matrix, label))))

    def label_edge_components(self, edges: Tensor, weight: Tensor, num_nodes: int) -> Segments:
        label = self._allocate_indices(num_nodes)
        arguments = edges[0].contiguous(), edges[1].contiguous(), weight.contiguous(), label
        return Segments(label, graph_kernels.label_edge_components(*as_arrays(arguments)))

    def find_aggregates(self, matrix: Csr, excluded: Tensor) -> Segments:
        parent = self._allocate_indices(matrix.num_rows)
        root = self._allocate_indices(matrix.num_rows)
        has_child = torch.zeros_like(excluded)
        ranges, arguments = split_by_nonzeros(matrix), (matrix, excluded, parent, has_child)
        bind_kernel(graph_kernels.select_heaviest_neighbors, ranges, *arguments)()
        bind_kernel(graph_kernels.find_roots, split_evenly(len(root)), parent, has_child, root)()
        return Segments(root, graph_kernels.number_roots(*as_arrays((excluded, parent, root))))

    def contract_adjacency(
        self, matrix: Csr, parts: Partition, scale: Tensor | None = None
    ) -> tuple[Csr, Tensor]:
        if scale is None and "coarse_pattern" in parts.plans:
            return self._contract_known_pattern(matrix, parts)
        count, dtype = parts.count, matrix.values.dtype
        indptr, excluded_weight = (
            self._allocate_indices(count + 1),
            self.allocate_buffer((count,), dtype),
        )
        ranges, entries = _split_parts(matrix, parts), _get_prefix_entries(matrix, parts)
        buffer_shape = (len(ranges), 3 + int(np.diff(entries[ranges]).max()))
        buffers = (
            self._allocate_indices(len(ranges), count + 1),
            self._allocate_indices(*buffer_shape),
            self.allocate_buffer(buffer_shape, dtype),
        )
        groups = parts.indptr, parts.members, parts.label
        arguments = matrix, groups, scale, indptr[1:], excluded_weight
        bind_kernel(graph_kernels.contract_rows, ranges, *arguments, per_thread=buffers)()
        indptr[0] = 0
        sizes = np.diff(indptr.cumsum_(0).numpy()[ranges])[:, 0].tolist()
        indices, values = (
            torch.cat(
                [row[2 : 2 + size] for row, size in zip(rows, sizes, strict=True)],
                out=self.allocate_buffer((sum(sizes),), rows.dtype),
            )
            for rows in buffers[1:]
        )
        pattern = parts.plans["coarse_pattern"] = Csr(indptr, indices, indices, count)
        return pattern.with_values(values), excluded_weight

    def _contract_known_pattern(self, matrix: Csr, parts: Partition) -> tuple[Csr, Tensor]:
        """Contract on the coarse pattern of an earlier call, whose `plans` persist."""
        pattern = parts.plans["coarse_pattern"]
        sums = self.allocate_buffer(
            (pattern.num_entries + parts.count,), matrix.values.dtype
        ).zero_()
        arguments = self._get_scatter_map(matrix, parts, pattern), matrix.values, sums
        bind_kernel(graph_kernels.scatter_values, _split_parts(matrix, parts), *arguments)()
        return pattern.with_values(sums[: pattern.num_entries]), sums[pattern.num_entries :]

    def _get_scatter_map(self, fine: Csr, parts: Partition, coarse: Csr) -> tuple[Tensor, ...]:
        """Return `map_contraction`'s result. It is computed at the first reuse of `parts`."""
        if "scatter_map" not in parts.plans:
            sizes = parts.count + 1, fine.num_entries + 1, fine.num_entries + 1
            scatter_map = tuple(map(self._allocate_indices, sizes))
            groups = parts.indptr, parts.members, parts.label
            arguments = (fine.indptr, fine.indices), groups, (coarse.indptr, coarse.indices)
            graph_kernels.map_contraction(*as_arrays((*arguments, scatter_map)))
            parts.plans["scatter_map"] = scatter_map
        return parts.plans["scatter_map"]

    def bind_spmm(self, matrix: Csr, x: Tensor, out: Tensor) -> BoundKernel:
        width = max(width for width in WIDTHS if width <= max(1, x.shape[1]))
        ranges = split_by_nonzeros(matrix, x)
        return bind_kernel(products.multiply_sparse, ranges, matrix, x, out, (0,) * width)

    def multiply_differences(self, edges: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return incidence.map_edges(incidence.multiply_differences, *edges, x, y)

    def bind_edge_products(self, edges: Tensor, x: Tensor, y: Tensor, out: Tensor) -> BoundKernel:
        ranges = split_evenly(len(out), x)
        return bind_kernel(incidence.multiply_differences, ranges, (*edges, x, y), out)

    def bind_residual(self, matrix: Laplacian, x: Tensor, b: Tensor, out: Tensor) -> BoundKernel:
        ranges = split_by_nonzeros(matrix.adjacency, x)
        arguments = (matrix.adjacency, matrix.shift, (x, b, out), get_simd_width(x))
        return bind_kernel(products.compute_residual, ranges, *arguments)

    def bind_moments(self, block: Tensor, segments: Segments, out: Tensor) -> BoundKernel:
        ranges = split_evenly(len(block), block, max_threads=1 + len(block) // (segments.size + 1))
        sums = as_arrays(out)[None] if len(ranges) == 1 else np.empty((len(ranges), *out.shape))
        arguments = block, segments.label, get_simd_width(block)
        accumulate = bind_kernel(products.accumulate_moments, ranges, *arguments, per_thread=[sums])
        steps = [partial(sums.fill, 0), accumulate]
        if len(ranges) > 1:
            steps.append(partial(np.add.reduce, sums, out=as_arrays(out)))
        return chain_kernels(steps)

    def bind_rescale(
        self, block: Tensor, segments: Segments, affine: Tensor, out: Tensor, *, add: bool = False
    ) -> BoundKernel:
        arguments = (block, segments.label, affine, out, add, get_simd_width(block))
        return bind_kernel(products.rescale_rows, split_evenly(len(block), block), *arguments)

    def bind_restriction(self, fine: CGState, parts: Partition, coarse: CGState) -> BoundKernel:
        if "sums" not in parts.plans:
            ones = self.allocate_buffer(parts.members.shape, fine.r.dtype).fill_(1)
            parts.plans["sums"] = SellMatrix(Csr(parts.indptr, parts.members, ones, len(fine.r)))
        blocks = (fine.z, coarse.r, coarse.y)
        sums = parts.plans["sums"].bind(products.restrict_residual, fine.r, coarse.damping, blocks)
        return chain_kernels([self._bind_relaxation(fine, smoothing=False), sums])

    def bind_prolongation(self, fine: CGState, parts: Partition, coarse: CGState) -> BoundKernel:
        arguments = parts.label, coarse.x, fine.y, get_simd_width(fine.y)
        ranges = _get_sell_matrix(fine.matrix).get_thread_rows(fine.y)
        return bind_kernel(products.prolong_correction, ranges, *arguments)

    def bind_smoother(self, state: CGState) -> BoundKernel:
        return self._bind_relaxation(state, smoothing=True)

    def bind_cg_step(
        self, state: CGState, *, first: bool = False, last: bool = False
    ) -> BoundKernel:
        r, width, sell_matrix = state.r, get_simd_width(state.r), _get_sell_matrix(state.matrix)
        ranges = sell_matrix.get_thread_rows(r)
        dots = state.squares.new_empty(len(ranges), 4, len(width))
        norms = state.squares.new_empty(len(ranges), 1, len(width))
        lengths = r.new_empty(2, len(width))
        scalars = (state.curvature, state.max_step, state.squares)
        inputs = (r, state.y, state.z, r if first else state.q)
        blocks = (r, state.y, state.z, state.q, state.p, state.x)
        update_arguments = (state.damping, blocks, lengths, first, last, width)
        steps: list[BoundKernel] = [
            sell_matrix.bind(
                products.multiply_with_dots, r, state.matrix.shift, inputs, per_thread=[dots]
            ),
            bind_kernel(
                products.compute_step_lengths,
                bounds_to_ranges((0, len(width))),
                dots,
                scalars,
                first,
                lengths,
            ),
            bind_kernel(products.update_cg_vectors, ranges, *update_arguments, per_thread=[norms]),
        ]
        if not first and not last:
            steps.append(partial(np.add.reduce, as_arrays(norms), out=as_arrays(state.squares[:1])))
        return chain_kernels(steps)

    def _bind_relaxation(self, state: CGState, *, smoothing: bool) -> BoundKernel:
        arguments = ((state.matrix.shift, state.damping), (state.r, state.y, state.z), smoothing)
        return _get_sell_matrix(state.matrix).bind(products.apply_smoother, state.r, *arguments)

    def _allocate_indices(self, *shape: int) -> Tensor:
        return self.allocate_buffer(shape, torch.int32)


def _get_sell_matrix(matrix: Laplacian) -> SellMatrix:
    if "slices" not in matrix.plans:
        matrix.plans["slices"] = SellMatrix(matrix.adjacency)
    return matrix.plans["slices"]


def _get_prefix_entries(matrix: Csr, parts: Partition) -> np.ndarray:
    """Return for each part the entry count in the rows of all earlier parts."""
    if "entries" not in parts.plans:
        sums = np.empty(len(parts.members) + 1, np.uint32)
        graph_kernels.count_prefix_entries(*as_arrays((matrix.indptr, parts.members, sums)))
        parts.plans["entries"] = sums.take(parts.indptr.numpy())
    return parts.plans["entries"]


def _split_parts(matrix: Csr, parts: Partition) -> Ranges:
    """Split the parts into ranges of equal cost, as in `split_by_nonzeros`."""
    entries, offsets = _get_prefix_entries(matrix, parts), parts.indptr.numpy()
    return split_by_cost(
        parts.count, lambda part: entries.item(part) + 4 * offsets.item(part), matrix
    )


def _select_chunk(tensors: Sequence[Tensor], start: int, ndim: int) -> list[Tensor]:
    """Return each tensor's rows from `start`, or all of one that is broadcast along the rows."""
    rows = slice(start, start + ELEMENTWISE_CHUNK_ROWS)
    return [each[rows] if each.ndim == ndim and len(each) > 1 else each for each in tensors]

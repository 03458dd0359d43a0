"""Binds the Triton kernels to tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from torchflow.dispatch import Target
from torchflow.kernels._triton import launch, products, reductions
from torchflow.kernels._triton.pointwise import Formula, compile_formula
from torchflow.kernels._triton.setup import TritonSetup, get_chunks
from torchflow.kernels.cuda_graph import CudaGraphRunner
from torchflow.kernels.segments import Segments
from torchflow.kernels.sparse_types import (
    BoundKernel,
    CGState,
    Csr,
    Laplacian,
    Partition,
    chain_kernels,
)

THREADS = 128  # of a program
# Elements that a program writes. With fewer than THREADS, two threads could hold copies of an
# element that is updated in place.
TILE = 256
MAX_COLUMNS = 32  # of a tile
MAX_PROGRAMS = 2048  # in a kernel that also sums


class TritonBackend(TritonSetup):
    target = Target.TRITON
    product_temporaries = 0
    fuses_elementwise = True

    def count_launches(self, matrix: Csr, parts: Partition | None) -> int:
        long_parts = parts is not None and get_chunks(parts) is not None
        return (
            super().count_launches(matrix, parts)
            + 3 * (get_chunks(matrix) is not None)
            + long_parts
        )

    def capture_graph(
        self, kernel: BoundKernel, device: torch.device, eager_calls: int = 0
    ) -> BoundKernel:
        # torch's deterministic sums allocate, and a capture would never release that memory.
        if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
            return kernel
        return CudaGraphRunner(kernel, device, eager_calls)

    def apply_elementwise(self, formula: Formula, *inputs: Tensor) -> Sequence[Tensor]:
        shape = torch.broadcast_tensors(*inputs)[0].shape
        dtypes = compile_formula(formula, tuple(each.dtype for each in inputs))[1]
        outputs = [inputs[0].new_empty(shape, dtype=dtype) for dtype in dtypes]
        self.bind_elementwise(formula, inputs, outputs)()
        return outputs

    def bind_elementwise(
        self, formula: Formula, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> BoundKernel:
        kernel = compile_formula(formula, tuple(each.dtype for each in inputs))[0]
        shape, size = outputs[0].shape, outputs[0].numel()
        strides = [(*each.expand(shape).stride(), 0, 0)[:2] for each in inputs]
        bases = [each.as_strided((1,), (1,)) if size else each.new_empty(0) for each in inputs]
        arguments = *outputs, *bases, *sum(strides, ()), math.prod(shape[1:]), size
        return launch.bind_kernel(kernel, (triton.cdiv(size, THREADS),), *arguments, BLOCK=THREADS)

    def bind_moments(self, block: Tensor, segments: Segments, out: Tensor) -> BoundKernel:
        if torch.are_deterministic_algorithms_enabled():
            return super().bind_moments(block, segments, out)
        tile = 8 * TILE  # for fewer atomic sums
        programs = _count_tiles(len(block), block.shape[1], tile)
        arguments = block, segments.label, *out, *block.shape
        return chain_kernels(
            [
                out.zero_,
                self._bind_tiled(reductions.accumulate_moments, programs, *arguments, tile=tile),
            ]
        )

    def bind_rescale(
        self, block: Tensor, segments: Segments, affine: Tensor, out: Tensor, *, add: bool = False
    ) -> BoundKernel:
        arguments = block, segments.label, *affine, out, *block.shape
        return self._bind_tiled(
            reductions.rescale_rows, _count_tiles(*block.shape), *arguments, ADD=add
        )

    def bind_centering(
        self,
        block: Tensor,
        segments: Segments,
        terms: tuple[Tensor, Tensor, Tensor | None],
        out: Tensor,
        *,
        add: bool = False,
    ) -> BoundKernel:
        arguments = block, segments.label, *terms, out, *block.shape
        kernel, programs = reductions.center_rows, _count_tiles(*block.shape)
        return self._bind_tiled(kernel, programs, *arguments, ADD=add)

    def multiply_differences(self, edges: Tensor, x: Tensor, y: Tensor) -> Tensor:
        out = x.new_empty(edges.shape[1])
        self.bind_edge_products(edges.contiguous(), x.contiguous(), y.contiguous(), out)()
        return out

    def bind_edge_products(self, edges: Tensor, x: Tensor, y: Tensor, out: Tensor) -> BoundKernel:
        size, k = edges.shape[1], x.shape[1]
        rows, columns = _get_tile_shape(k, 4 * TILE)
        kernel, grid = reductions.multiply_differences, (triton.cdiv(size, rows),)
        arguments = edges, x, y, out, size, k
        return launch.bind_kernel(kernel, grid, *arguments, ROWS=rows, COLUMNS=columns)

    def bind_spmm(self, matrix: Csr, x: Tensor, out: Tensor) -> BoundKernel:
        return self._bind_product(matrix, x, out)

    def sum_rows(self, matrix: Csr) -> Tensor:
        rows = Csr(matrix.indptr, None, None, matrix.num_entries, matrix.plans)  # type: ignore[arg-type]
        sums = matrix.values.new_empty(matrix.num_rows, 1)
        self._bind_product(rows, matrix.values.contiguous()[:, None], sums)()
        return sums[:, 0]

    def bind_dense_product(self, matrix: Tensor, x: Tensor, out: Tensor) -> BoundKernel:
        programs = triton.cdiv(len(x), products.ENTRIES_PER_STEP.value)
        return self._bind_tiled(products.multiply_dense, programs, matrix, x, out, *x.shape)

    def bind_residual(self, matrix: Laplacian, x: Tensor, b: Tensor, out: Tensor) -> BoundKernel:
        blocks = (x, b, out, matrix.shift, matrix.shift)
        return self._bind_sparse(products.relax_rows, matrix.adjacency, *blocks, SMOOTH=False)

    def bind_restriction(self, fine: CGState, parts: Partition, coarse: CGState) -> BoundKernel:
        sums = Csr(parts.indptr, parts.members, None, len(fine.r), parts.plans)  # type: ignore[arg-type]
        blocks = (fine.z, coarse.r, coarse.damping, coarse.y)
        residual = self.bind_residual(fine.matrix, fine.y, fine.r, fine.z)
        return chain_kernels(
            [residual, self._bind_sparse(products.multiply_sparse, sums, *blocks, DAMP=True)]
        )

    def bind_prolongation(self, fine: CGState, parts: Partition, coarse: CGState) -> BoundKernel:
        arguments = (parts.label, coarse.x, fine.y, *fine.y.shape)
        return self._bind_tiled(
            products.prolong_correction, _count_tiles(*fine.y.shape), *arguments
        )

    def bind_smoother(self, state: CGState) -> BoundKernel:
        blocks = (state.y, state.r, state.z, state.matrix.shift, state.damping)
        return self._bind_sparse(products.relax_rows, state.matrix.adjacency, *blocks, SMOOTH=True)

    def bind_cg_step(
        self, state: CGState, *, first: bool = False, last: bool = False
    ) -> BoundKernel:
        x, r, y, z, p, q = state.x, state.r, state.y, state.z, state.p, state.q
        (size, k), programs = r.shape, min(MAX_PROGRAMS, _count_tiles(*r.shape))
        dots, lengths = state.squares.new_empty(4, programs, k), state.squares.new_empty(2, k)
        product_arguments = (z, r, r if first else q, y, state.matrix.shift, dots)
        scalars = (dots, state.curvature, state.max_step, state.squares, lengths, programs, k)
        update_arguments = (x, r, y, z, p, q, state.damping, lengths, dots, size, k)
        kernels = [
            self._bind_sparse(
                products.multiply_with_dots,
                state.matrix.adjacency,
                *product_arguments,
                max_programs=MAX_PROGRAMS,
            ),
            launch.bind_kernel(
                products.compute_step_lengths, (k,), *scalars, FIRST=first, PROGRAMS=MAX_PROGRAMS
            ),
            self._bind_tiled(
                products.update_vectors, programs, *update_arguments, FIRST=first, LAST=last
            ),
        ]
        if not first and not last:
            norms, total = dots[0], state.squares[0]
            kernels.append(lambda: torch.sum(norms, 0, out=total))
        return chain_kernels(kernels)

    def _bind_product(self, matrix: Csr, x: Tensor, out: Tensor) -> BoundKernel:
        return self._bind_sparse(products.multiply_sparse, matrix, x, out, out, out, DAMP=False)

    def _bind_tiled(
        self, kernel: Any, programs: int, *arguments: Any, tile: int = 0, **constants: Any
    ) -> BoundKernel:
        """Bind a kernel whose last argument is the number of columns."""
        rows, columns = _get_tile_shape(arguments[-1], tile)
        grid = (programs, triton.cdiv(arguments[-1], columns))
        return launch.bind_kernel(kernel, grid, *arguments, **constants, ROWS=rows, COLUMNS=columns)

    def _bind_sparse(
        self,
        kernel: Any,
        matrix: Csr,
        x: Tensor,
        *rest: Tensor,
        max_programs: int = 2**31,
        **constants: Any,
    ) -> BoundKernel:
        """Bind a kernel that multiplies `x` by `matrix`, in at most `max_programs` programs."""
        chunks, size, k = get_chunks(matrix), matrix.num_rows, x.shape[1]
        kernels, long_rows = [], (matrix.indptr, x)  # without long rows, never read
        if chunks is not None:
            sums = x.new_empty(len(chunks.bounds), k)
            arguments = (matrix.indices, matrix.values, chunks.bounds, sums, x, k)
            differences = kernel is not products.multiply_sparse
            kernels = [
                self._bind_tiled(
                    products.sum_chunks, len(sums), *arguments, DIFFERENCES=differences
                )
            ]
            long_rows = (chunks.indptr, sums)
        operands = (matrix.indptr, matrix.indices, matrix.values, *long_rows, x, *rest, size, k)
        programs = min(max_programs, _count_tiles(size, k))
        return chain_kernels(
            [
                *kernels,
                self._bind_tiled(
                    kernel, programs, *operands, **constants, HAS_LONG_ROWS=bool(kernels)
                ),
            ]
        )


def _get_tile_shape(k: int, tile: int = 0) -> tuple[int, int]:
    """Return the rows and columns of a tile of `tile` or TILE elements, for `k` columns."""
    preferred = min(MAX_COLUMNS, triton.next_power_of_2(max(k, 1)))
    columns = max(preferred, triton.next_power_of_2(triton.cdiv(k, launch.MAX_GRID_COLUMNS)))
    return max(1, (tile or TILE) // columns), columns


def _count_tiles(size: int, k: int, tile: int = 0) -> int:
    return triton.cdiv(size, _get_tile_shape(k, tile)[0])

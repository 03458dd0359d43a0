"""Every primitive in plain torch. These definitions run anywhere and are the specification."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from torchflow.dispatch import Target
from torchflow.kernels.segments import Segments
from torchflow.kernels.sparse_types import (
    BoundKernel,
    CGState,
    Csr,
    Laplacian,
    Partition,
    SparsityPattern,
    chain_kernels,
)

# Edge (i, j) is perturbed by the top bits of a symmetric 32-bit hash of its ends.
HASH_FIRST, HASH_SECOND = 0x2C1B3C6D, 0x297A2D39
NOISE = 0.5 / 2**16
JUMPS = 8  # trees are followed to a depth of 2**JUMPS


class Backend:
    """The primitives, and the few settings in which devices differ.

    A `bind_` method computes nothing; it returns a kernel that is bound to its arguments. The
    blocks of one kernel share the dtype of its matrix. No output overlaps an input, unless the
    method's docstring allows it.
    """

    target = Target.TENSOR_OPS
    fuses_elementwise = False  # whether a formula of many operations costs one launch
    dense_size = 400  # multigrid inverts a level of at most this many nodes
    min_float32_entries = 0  # below this, launches cost more than float32 saves
    max_launches = 150  # per iteration; the cycle is reduced to fit
    product_temporaries = 3  # elements that a product allocates per entry and column

    # Memory and scheduling

    def allocate_buffer(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def reuse_buffers(self) -> AbstractContextManager[None]:
        """Return a context for a loop whose rounds allocate the same sizes."""
        return nullcontext()

    def get_block_width(self, matrix: Csr, columns: int) -> int:
        """Return how many of `columns` to solve at once. Any excess is padding."""
        fitting = self._get_spare_bytes(matrix) // self._get_column_bytes(matrix)
        return max(1, min(columns, 2**20, fitting))

    def can_keep_buffers(self, matrix: Csr, width: int) -> bool:
        """Return whether a solver may hold the buffers for `width` columns between calls."""
        return 4 * width * self._get_column_bytes(matrix) <= self._get_spare_bytes(matrix)

    def get_context(self, device: torch.device) -> Hashable:
        """Return the state of torch that must be unchanged for a bound kernel to be reused."""
        modes = torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled()
        return *modes, torch.get_num_threads()

    def _get_column_bytes(self, matrix: Csr) -> int:
        return 8 * (32 * matrix.num_rows + self.product_temporaries * matrix.num_entries) + 1

    def _get_spare_bytes(self, matrix: Csr) -> int:
        return 2**30

    def get_check_interval(self, element_count: int) -> int:
        """Return the maximum number of iterations between two convergence checks by the host."""
        return 1

    def capture_graph(
        self, kernel: BoundKernel, device: torch.device, eager_calls: int = 0
    ) -> BoundKernel:
        """Return `kernel`, replayed after `eager_calls` calls. It must not synchronise."""
        return kernel

    def prepare_products(self, *matrices: Csr | Partition) -> None:
        """Do during the setup the host synchronisations that products with `matrices` need."""

    def count_launches(self, matrix: Csr, parts: Partition | None) -> int:
        """Return the launches in one multigrid cycle and Krylov step on the level of `matrix`."""
        return 0

    def apply_elementwise(
        self, formula: Callable[..., Sequence[Tensor]], *tensors: Tensor
    ) -> Sequence[Tensor]:
        """Return `formula(*tensors)`, which uses only elementwise operations."""
        return formula(*tensors)

    def bind_elementwise(
        self,
        formula: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> BoundKernel:
        """outputs = `formula(*inputs)`. The inputs broadcast, and an output may be one of them."""

        def run_kernel() -> None:
            for output, result in zip(outputs, formula(*inputs), strict=True):
                output.copy_(result)

        return run_kernel

    # Structure

    def gather_values(self, values: Tensor, index: Tensor) -> Tensor:
        """Return `values[index]`, for indices known to be in range."""
        return values.index_select(0, index)

    def compute_ratio_range(self, new: Tensor, old: Tensor) -> Sequence[Tensor]:
        """Return the least and the greatest `new` / `old`, of float64 values >= 0. 0 / 0 is 1."""
        return (new / old).nan_to_num_(1.0, math.inf).aminmax()

    def group_items(self, label: Tensor, count: int) -> Partition:
        """Group the items by their labels in 0..count."""
        label = label.int()
        ordered, members = label.sort(stable=True)
        parts = torch.arange(count + 1, dtype=torch.int32, device=label.device)
        indptr = torch.searchsorted(ordered, parts, out_int32=True)
        return Partition(label, count, indptr, members[: int(indptr[-1])].int())

    def build_pattern(self, edges: Tensor, num_nodes: int) -> SparsityPattern:
        """Return the entries of each row, in the order of their edges."""
        ends = edges.T.int()
        rows = self.group_items(
            ends.masked_fill(ends[:, :1] == ends[:, 1:], num_nodes).flatten(), num_nodes
        )
        return SparsityPattern(rows.indptr, ends.flatten()[rows.members ^ 1], rows.members >> 1)

    def sum_rows(self, matrix: Csr) -> Tensor:
        return matrix.values.new_zeros(matrix.num_rows).index_add_(0, matrix.rows, matrix.values)

    def compute_diagonal(self, matrix: Laplacian) -> Tensor:
        if "diagonal" not in matrix.plans:
            matrix.plans["diagonal"] = self.sum_rows(matrix.adjacency).add_(matrix.shift)
        return matrix.plans["diagonal"]

    def walk_randomly(self, matrix: Csr, draws: Tensor) -> Tensor:
        """Return the end nodes of walks chosen by (1 + steps, starts, walks) random integers."""
        node = matrix.indices[draws[0, :, :1] % matrix.num_entries]
        for draw in draws[1:]:
            first = matrix.indptr[node]
            node = matrix.indices[first + draw % (matrix.indptr[node + 1] - first)]
        return node

    def label_components(self, matrix: Csr) -> Segments:
        """Return the components under non-zero entries, ordered by lowest node."""
        rows = matrix.rows
        columns = torch.where(matrix.values != 0, matrix.indices, rows)
        root = torch.arange(matrix.num_rows, device=rows.device)
        while True:
            crossing = (rows < columns).nonzero()[:, 0]
            if not crossing.shape[0]:
                return _number_roots(root, matrix.num_rows)
            low, high = rows[crossing], columns[crossing]
            root.scatter_reduce_(0, high, low, "amin")
            for _ in range(matrix.num_rows.bit_length()):
                root = root[root]
            low, high = root[low], root[high]
            rows, columns = torch.minimum(low, high), torch.maximum(low, high)

    def label_edge_components(self, edges: Tensor, weight: Tensor, num_nodes: int) -> Segments:
        """Return `label_components` for the `edges` of non-zero `weight`, in either direction."""
        pattern = self.build_pattern(edges, num_nodes)
        return self.label_components(pattern.with_values(self.gather_values(weight, pattern.edge)))

    def find_aggregates(self, matrix: Csr, excluded: Tensor) -> Segments:
        """Return the trees in which each node joins its heaviest neighbour.

        Weights are perturbed, or a smoothly weighted path would be one tree. Long trees converge
        slowly, so a node two steps from the central pair starts its own if others join it.
        Excluded nodes get the label `count`, and no node joins them. Others need a positive entry.
        """
        size, rows, columns = matrix.num_rows, matrix.rows, matrix.indices.long()
        mixed = ((rows * HASH_FIRST) ^ (columns * HASH_FIRST)) & 0xFFFFFFFF
        mixed = ((mixed ^ (mixed >> 15)) * HASH_SECOND) & 0xFFFFFFFF
        strength = matrix.values.double() * (1 + NOISE * (mixed >> 16).double())
        # Positive floats order as their bits do. The low half holds the neighbour.
        keys = (strength.view(torch.int64) >> 32 << 32) | columns
        nodes = torch.arange(size, device=rows.device)
        parent = nodes.scatter_reduce(0, rows, keys, "amax") & 0xFFFFFFFF
        parent = torch.where(excluded | excluded[parent], nodes, parent)
        mutual = parent[parent] == nodes
        has_child = torch.zeros_like(mutual).index_fill_(0, parent, True)
        splits = has_child & ~mutual[parent] & mutual[parent[parent]]
        root = torch.where(splits | (mutual & (nodes < parent)), nodes, parent)
        for _ in range(JUMPS):
            root = root[root]
        return _number_roots(root.masked_fill(excluded, size), size)

    def contract_adjacency(
        self, matrix: Csr, parts: Partition, scale: Tensor | None = None
    ) -> tuple[Csr, Tensor]:
        """Return the weights between parts, and each part's weight to the nodes in no part.

        `scale` first multiplies entry (i, j) by scale_i scale_j.
        """
        values, count = matrix.values, parts.count
        if scale is not None:
            values = values * (scale[matrix.rows] * scale[matrix.indices])
        rows, columns = parts.label[matrix.rows].long(), parts.label[matrix.indices].long()
        ground_weight = values.new_zeros(count + 1).index_add_(0, rows, values * (columns == count))
        between = ((rows != columns) & (rows < count) & (columns < count)).nonzero()[:, 0]
        keys, slot = ((rows << 32) | columns)[between].unique(return_inverse=True)
        sums = values.new_zeros(keys.shape[0]).index_add_(0, slot, values[between])
        starts = torch.arange(count + 1, device=keys.device) << 32
        indptr = torch.searchsorted(keys, starts, out_int32=True)
        return Csr(indptr, (keys & 0xFFFFFFFF).int(), sums, count), ground_weight[:count]

    def select_aggregates(self, matrix: Csr, excluded: Tensor) -> Partition | None:
        """Return the aggregates for `contract_laplacian`, or None if they reduce nothing."""
        label, count = self.find_aggregates(matrix, excluded)
        return self.group_items(label, count) if 0 < count < matrix.num_rows else None

    def group_nodes(self, matrix: Csr, label: Tensor) -> Partition:
        """Return the parts for `contract_laplacian` from node labels that skip no number."""
        return self.group_items(label, int(label.max()) + 1)

    def contract_laplacian(self, matrix: Laplacian, parts: Partition) -> Laplacian:
        """Return the Galerkin product for `parts` of `select_aggregates` or `group_nodes`."""
        adjacency, shift = self.contract_adjacency(matrix.adjacency, parts)
        if matrix.shift.any():
            shift += shift.new_zeros(parts.count + 1).index_add_(0, parts.label, matrix.shift)[:-1]
        return Laplacian(adjacency, shift)

    # Products

    def bind_spmm(self, matrix: Csr, x: Tensor, out: Tensor) -> BoundKernel:
        """out = matrix @ x."""
        values = matrix.values[:, None]
        return lambda: out.zero_().index_add_(
            0, matrix.rows, values * x.index_select(0, matrix.indices)
        )

    def bind_dense_product(self, matrix: Tensor, x: Tensor, out: Tensor) -> BoundKernel:
        """out = matrix @ x, computed in float64, which is the dtype of the symmetric matrix."""
        double_x, double_out = matrix.new_empty((2, *x.shape))
        return lambda: out.copy_(torch.mm(matrix, double_x.copy_(x), out=double_out))

    def multiply_differences(self, edges: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Return for each edge the dot product of the differences of x and of y across it."""
        u, v = edges
        return ((x[u] - x[v]) * (y[u] - y[v])).sum(1)

    def bind_edge_products(self, edges: Tensor, x: Tensor, y: Tensor, out: Tensor) -> BoundKernel:
        """out = `multiply_differences(edges, x, y)`."""
        return lambda: out.copy_(Backend.multiply_differences(self, edges, x, y))

    def bind_residual(self, matrix: Laplacian, x: Tensor, b: Tensor, out: Tensor) -> BoundKernel:
        """out = b - A x."""
        return lambda: torch.sub(b, _apply_laplacian(matrix, x), out=out)

    # Reductions and updates by component

    def compute_moments(self, block: Tensor, segments: Segments) -> Tensor:
        """Return the (2, count, k) float64 sums and sums of squares of each segment's rows."""
        out = block.new_empty(2, segments.size, block.shape[1], dtype=torch.float64)
        self.bind_moments(block.contiguous(), segments, out)()
        return out

    def bind_moments(self, block: Tensor, segments: Segments, out: Tensor) -> BoundKernel:
        """out = `compute_moments(block, segments)`."""

        def run_kernel() -> None:
            values = block.double()
            terms = torch.stack((values, values.square()))
            if segments.size == 1:
                torch.sum(terms, 1, keepdim=True, out=out)
            else:
                out.zero_().index_add_(1, segments.label, terms)

        return run_kernel

    def bind_rescale(
        self, block: Tensor, segments: Segments, affine: Tensor, out: Tensor, *, add: bool = False
    ) -> BoundKernel:
        """out (+)= affine[0] * block + affine[1], with float64 (count, k) terms by segment.

        `out` has any floating dtype, and may be `block`.
        """

        def run_kernel() -> None:
            scale, offset = affine if segments.size == 1 else affine.index_select(1, segments.label)
            result = torch.addcmul(offset, scale, block)
            out.copy_(result.add_(out) if add else result)

        return run_kernel

    def bind_centering(
        self,
        block: Tensor,
        segments: Segments,
        terms: tuple[Tensor, Tensor, Tensor | None],
        out: Tensor,
        *,
        add: bool = False,
    ) -> BoundKernel:
        """out (+)= scale * (block - sums * averaging), as in `bind_rescale`.

        `terms` are the (count, k) `sums`, the (count, 1) `averaging`, and the (count, k) `scale`,
        or None for 1.
        """
        sums, averaging, scale = terms
        inputs = sums, averaging, sums.new_ones(1) if scale is None else scale
        affine = sums.new_empty(2, *sums.shape)
        return chain_kernels(
            [
                self.bind_elementwise(_compute_centering_terms, inputs, affine.unbind()),
                self.bind_rescale(block, segments, affine, out, add=add),
            ]
        )

    # Multigrid and conjugate gradients

    def bind_restriction(self, fine: CGState, parts: Partition, coarse: CGState) -> BoundKernel:
        """coarse.r = the sums of r - A y over the parts, and coarse.y to match. May overwrite z."""

        def run_kernel() -> None:
            residual = fine.r - _apply_laplacian(fine.matrix, fine.y)
            sums = torch.zeros_like(coarse.x).index_add_(0, parts.label, residual)
            torch.mul(coarse.damping[:, None], coarse.r.copy_(sums[:-1]), out=coarse.y)

        return run_kernel

    def bind_prolongation(self, fine: CGState, parts: Partition, coarse: CGState) -> BoundKernel:
        """y += coarse.x of each node's part."""
        return lambda: fine.y.add_(coarse.x.index_select(0, parts.label))

    def bind_smoother(self, state: CGState) -> BoundKernel:
        """z = y + S (r - A y)."""
        return lambda: torch.addcmul(
            state.y,
            state.damping[:, None],
            state.r - _apply_laplacian(state.matrix, state.y),
            out=state.z,
        )

    def bind_cg_step(
        self, state: CGState, *, first: bool = False, last: bool = False
    ) -> BoundKernel:
        """Take one step along z, made conjugate to p. Updates every field but z.

        The `first` step takes x, p and q as zero. The `last` one need only update x, and
        neither need update `squares`. A column without positive curvature stays where it is.
        """
        x, r, z, p, q = state.x[:-1], state.r, state.z, state.p, state.q

        def run_kernel() -> None:
            if first:
                for tensor in (x, p, q, state.curvature):
                    tensor.zero_()
            w = _apply_laplacian(state.matrix, z)
            zw, zr, zq, zz = (z * torch.stack((w, r, q, z))).sum(1, dtype=torch.float64)
            conjugate = state.curvature * state.max_step > 0
            beta = torch.where(conjugate, -zq / state.curvature, 0.0)
            curvature = torch.addcmul(zw, beta, zq, out=state.curvature)
            alpha = torch.where(curvature > 0, zr / curvature, 0.0)
            alpha, beta = alpha.clamp(-state.max_step, state.max_step).to(x.dtype), beta.to(x.dtype)
            x.addcmul_(alpha, p.mul_(beta).add_(z))
            if not last:
                r.addcmul_(alpha, q.mul_(beta).add_(w), value=-1)
                torch.mul(state.damping[:, None], r, out=state.y)
            if not first and not last:
                torch.stack((r.square().sum(0, dtype=torch.float64), zz), out=state.squares)

        return run_kernel


def _compute_centering_terms(sums: Tensor, averaging: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    return scale, -scale * (sums * averaging)


def _apply_laplacian(matrix: Laplacian, x: Tensor) -> Tensor:
    adjacency = matrix.adjacency
    currents = x.index_select(0, adjacency.rows).sub_(x.index_select(0, adjacency.indices))
    currents *= adjacency.values[:, None]
    return (matrix.shift[:, None] * x).index_add_(0, adjacency.rows, currents)


def _number_roots(root: Tensor, size: int) -> Segments:
    """Number the distinct roots below `size` in ascending order; `size` itself gets the count."""
    is_root = root.new_zeros(size + 1).index_fill_(0, root, 1)
    rank = is_root.cumsum(0) - is_root
    return Segments(rank[root].int(), int(rank[size]))

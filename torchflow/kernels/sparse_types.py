"""The arrays that the primitives work on. Indices are int32, and blocks are contiguous (n, k)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

BoundKernel = Callable[[], object]
"""A primitive bound to its buffers. Calling it runs it on what they hold then."""


class KernelChain:
    def __init__(self, kernels: Iterable[BoundKernel]) -> None:
        self.kernels: list[BoundKernel] = []  # none of them is a chain
        for kernel in kernels:
            self.kernels += kernel.kernels if isinstance(kernel, KernelChain) else [kernel]

    def __call__(self) -> None:
        for kernel in self.kernels:
            kernel()


def chain_kernels(kernels: Iterable[BoundKernel]) -> BoundKernel:
    """Return one kernel that runs `kernels` in order."""
    return KernelChain(kernels)


@dataclass(frozen=True, eq=False)
class Csr:
    """A sparse matrix by rows. A row's entries come in any order, and repeated ones add."""

    indptr: Tensor
    indices: Tensor
    values: Tensor
    num_columns: int
    # What backends derive from the structure alone, such as a split of the rows into tasks.
    plans: dict[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def num_rows(self) -> int:
        return self.indptr.shape[0] - 1

    @property
    def num_entries(self) -> int:
        return self.indices.shape[0]

    @property
    def rows(self) -> Tensor:
        """The row of each entry."""
        if "rows" not in self.plans:
            lengths = self.indptr.diff().long()
            self.plans["rows"] = torch.repeat_interleave(lengths, output_size=self.num_entries)
        return self.plans["rows"]

    def with_values(self, values: Tensor) -> "Csr":
        return Csr(self.indptr, self.indices, values, self.num_columns, self.plans)


@dataclass(frozen=True, eq=False)
class SparsityPattern:
    """The structure of a graph's adjacency matrix: two entries per edge, none for a loop."""

    indptr: Tensor
    indices: Tensor
    edge: Tensor  # the edge behind each entry
    plans: dict[Any, Any] = field(default_factory=dict, repr=False)  # as in `Csr`

    def with_values(self, values: Tensor) -> Csr:
        """Return the matrix with one of `values` for each entry."""
        return Csr(self.indptr, self.indices, values, self.indptr.shape[0] - 1, self.plans)

    def __reduce__(self) -> tuple[Any, ...]:
        return SparsityPattern, (self.indptr, self.indices, self.edge)  # the plans are only a cache


@dataclass(frozen=True, eq=False)
class Partition:
    """Items listed by their `count` parts. An item with the label `count` is in none."""

    label: Tensor
    count: int
    indptr: Tensor
    members: Tensor  # part p holds members[indptr[p] : indptr[p + 1]], in ascending order
    # What backends derive from the one matrix whose rows are grouped.
    plans: dict[Any, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, eq=False)
class Laplacian:
    """The matrix A with (Ax)_i = shift_i x_i + Σ_j w_ij (x_i - x_j).

    Products take the differences first, so light edges are not lost beside heavy ones.
    """

    adjacency: Csr
    shift: Tensor
    plans: dict[Any, Any] = field(default_factory=dict, repr=False)  # other layouts of the matrix

    @property
    def size(self) -> int:
        return self.shift.shape[0]

    def to(self, dtype: torch.dtype) -> "Laplacian":
        adjacency = self.adjacency.with_values(self.adjacency.values.to(dtype))
        return Laplacian(adjacency, self.shift.to(dtype))


@dataclass(frozen=True, eq=False)
class CGState:
    """The state of flexible conjugate gradients on Ax = b, for each of k columns by itself."""

    matrix: Laplacian
    damping: Tensor  # (n,) S, the damped inverse of A's diagonal
    x: Tensor  # (n + 1, k) the last row stays 0, for finer nodes that are in no aggregate
    r: Tensor  # b - Ax
    y: Tensor  # S r, the first smoothing sweep; then the cycle's and the step's scratch space
    z: Tensor  # the preconditioned residual
    p: Tensor  # the last search direction
    q: Tensor  # A p
    curvature: Tensor  # (k,) float64 p·q; 0 restarts
    max_step: Tensor  # (k,) float64 bound on the step length; 0 freezes a column
    squares: Tensor  # (2, k) float64 r·r and z·z

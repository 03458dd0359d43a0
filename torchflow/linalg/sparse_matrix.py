"""A general sparse matrix in float64, converted from any supported input type."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from torchflow import kernels
from torchflow.errors import InputError
from torchflow.graph.converters import is_scipy
from torchflow.graph.graph_input import list_float_dtypes
from torchflow.graph.tensors import as_tensor, find_first_row, infer_device
from torchflow.kernels import Csr
from torchflow.kernels.max_product import compute_max_product


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """The non-zero entries of an (m, n) matrix by rows, each stored once."""

    csr: Csr

    @classmethod
    def from_input(
        cls, matrix: Any, name: str = "A", device: torch.device | None = None
    ) -> "SparseMatrix":
        """Convert a torch tensor of any layout, a SciPy matrix or an array. Duplicates add."""
        device = device or infer_device(matrix)
        if is_scipy(matrix) and matrix.ndim == 2:
            matrix = matrix.tocsr()
            if not matrix.has_canonical_format:
                matrix = matrix.tocoo().tocsr()
            indptr = torch.tensor(matrix.indptr, device=device)
            columns = torch.tensor(matrix.indices, device=device)
            values = as_tensor(matrix.data, name, device)
        else:
            if not isinstance(matrix, Tensor):
                matrix = as_tensor(matrix, name, device)
            if matrix.ndim != 2:
                raise InputError(f"{name} has shape {tuple(matrix.shape)}; pass a matrix")
            entries = matrix.detach().to_sparse_coo().coalesce()
            (rows, columns), values = entries.indices(), as_tensor(entries.values(), name, device)
            indptr = torch.searchsorted(rows, torch.arange(len(matrix) + 1, device=device))
        if values.count_nonzero() < len(values):
            kept = values.nonzero()[:, 0]
            indptr, columns, values = torch.searchsorted(kept, indptr), columns[kept], values[kept]
        values = values.double().contiguous()
        result = cls(Csr(indptr.int(), columns.int(), values, matrix.shape[1]))
        if len(values) and not torch.stack(values.aminmax()).isfinite().all():
            index = result.locate_entry(~values.isfinite())
            raise InputError(f"{name}{index} is NaN or infinite; pass finite numbers")
        return result

    @property
    def shape(self) -> tuple[int, int]:
        return self.csr.num_rows, self.csr.num_columns

    @property
    def values(self) -> Tensor:
        return self.csr.values

    @cached_property
    def T(self) -> "SparseMatrix":
        """The transpose, with arrays of its own so that its products are as fast."""
        csr, backend = self.csr, kernels.select_backend(self.values.device, len(self.values))
        columns = backend.group_items(csr.indices, csr.num_columns)
        rows = backend.gather_values(csr.rows.int(), columns.members)
        values = backend.gather_values(csr.values, columns.members)
        return SparseMatrix(Csr(columns.indptr, rows, values, csr.num_rows))

    def locate_entry(self, mask: Tensor) -> list[int]:
        """Return the row and column of the first entry at which `mask` is true."""
        entry = find_first_row(mask)
        return [int(self.csr.rows[entry]), int(self.csr.indices[entry])]

    def __matmul__(self, x: Tensor) -> Tensor:
        """Return A x in float64, for `x` of shape (n,) or (n, k)."""
        block = (x[:, None] if x.ndim == 1 else x).double().contiguous()
        out = block.new_empty(self.shape[0], block.shape[1])
        backend = kernels.select_backend(x.device, len(self.values) * out.shape[1])
        backend.bind_spmm(self.csr, block, out)()
        return out[:, 0] if x.ndim == 1 else out

    def compute_row_max(self, x: Tensor) -> Tensor:
        """Return for each row the maximum of 0 and the (n, k) `x` at its entries' columns."""
        return compute_max_product(self.csr, x, weighted=False)


def infer_result_dtype(*inputs: Any) -> torch.dtype:
    """Return the promoted dtype of the floating tensors and arrays, and at least float32.

    With none, return torch's default if an input is a tensor, and otherwise float64.
    """
    if dtypes := list_float_dtypes(*inputs):
        return reduce(torch.promote_types, dtypes, torch.float32)
    has_tensor = any(isinstance(value, Tensor) for value in inputs)
    return torch.get_default_dtype() if has_tensor else torch.float64

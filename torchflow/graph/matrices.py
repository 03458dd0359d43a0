"""Graphs from adjacency and Laplacian matrices."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchflow import kernels
from torchflow.dispatch import Target, select_target
from torchflow.errors import InputError
from torchflow.graph.arcs import Symmetrize, merge_opposite_arcs
from torchflow.graph.converters import convert_matrix_to_arcs, get_square_size, is_scipy, is_sparse
from torchflow.graph.edge_list import EdgeList
from torchflow.graph.tensors import CPU, as_weight, find_first_row
from torchflow.torch_compat import is_transform_active


class Diagonals(NamedTuple):
    """A Laplacian's diagonal, its float64 degrees, and the number of terms in each degree."""

    diagonal: Any  # tensors or NumPy arrays
    degree: Any
    term_count: Any


def convert_matrix_to_edges(matrix: Any, symmetrize: Symmetrize | None) -> EdgeList:
    """Return the edges of an adjacency matrix in row-major order, its diagonal as loops."""
    triangle = None if symmetrize else extract_triangle(matrix)
    if triangle:
        return triangle[0]
    track = isinstance(matrix, Tensor) or is_sparse(matrix)
    return merge_opposite_arcs(
        convert_matrix_to_arcs(_sort_entries(matrix)), symmetrize, track=track
    )


def convert_laplacian_to_edges(matrix: Any) -> tuple[EdgeList, Tensor]:
    """Return the graph and the shift of a symmetric matrix L + diag(shift)."""
    if triangle := extract_triangle(matrix, laplacian=True):
        edge_list, diagonals = triangle
        with np.errstate(invalid="ignore", over="ignore"):
            return edge_list, _compute_shift(edge_list, edge_list.weight.numpy(), diagonals)
    return split_laplacian(convert_matrix_to_edges(matrix, None))


def split_laplacian(entries: EdgeList) -> tuple[EdgeList, Tensor]:
    """Split the `entries` of one triangle of L + diag(shift) into the edges and the shift."""
    is_loop = entries.edges[0] == entries.edges[1]
    edge_list = replace(entries, edges=entries.edges[:, ~is_loop], weight=-entries.weight[~is_loop])
    zeros = torch.zeros(edge_list.num_nodes, dtype=torch.float64, device=edge_list.device)
    diagonal = zeros.index_add(0, entries.edges[0, is_loop], entries.weight[is_loop].double())
    endpoints = edge_list.edges.flatten()
    degree = zeros.index_add(0, endpoints, edge_list.weight.double().repeat(2))
    diagonals = Diagonals(diagonal, degree, endpoints.bincount(minlength=edge_list.num_nodes))
    return edge_list, _compute_shift(edge_list, edge_list.weight, diagonals)


def _compute_shift(edge_list: EdgeList, weight: Any, diagonals: Diagonals) -> Tensor:
    """Return the diagonal minus the degrees, or 0 where that is within rounding error.

    `weight` and `diagonals` are tensors, or NumPy arrays, whose operations have less overhead.
    """
    if len(weight) and weight.min().item() < 0:
        entry = edge_list.get_endpoint_labels(find_first_row(edge_list.weight < 0))
        raise InputError(
            f"the entry at {entry} is positive, and a Laplacian has none off its diagonal; "
            "for an adjacency matrix use from_scipy or from_sparse"
        )
    diagonal, degree, term_count = diagonals
    shift, dtype = diagonal - degree, edge_list.weight.dtype
    constant = shift.detach() if isinstance(shift, Tensor) else shift
    largest = abs(constant).max().item() if edge_list.num_nodes else 0
    if not math.isfinite(largest):
        raise InputError("the matrix contains NaN or inf; a Laplacian needs finite entries")
    if dtype.is_floating_point and largest:
        shift = shift - constant * (abs(constant) <= torch.finfo(dtype).eps * diagonal * term_count)
    shift = shift if isinstance(shift, Tensor) else torch.from_numpy(shift)
    return shift if dtype == torch.float64 else shift.to(edge_list.float_dtype)


def _sort_entries(matrix: Any) -> Any:
    """Return a SciPy matrix in row-major order: CSR without duplicates, or else COO with them.

    SciPy adds duplicates in the matrix's dtype, where they may wrap around or lose digits, so it
    does that only for finite float64 sums. The argument is not modified.
    """
    if not is_scipy(matrix):
        return matrix
    from scipy.sparse import coo_array

    get_square_size(matrix.shape)
    csr = matrix.tocsr()
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    if csr.nnz == matrix.nnz or (csr.dtype == np.float64 and np.isfinite(csr.data).all()):
        return csr
    coo = matrix.tocoo()
    order = np.lexsort((coo.col, coo.row))
    return coo_array((coo.data[order], (coo.row[order], coo.col[order])), matrix.shape)


def extract_triangle(matrix: Any, *, laplacian: bool = False) -> tuple[EdgeList, Diagonals] | None:
    """Return the upper triangle of an exactly symmetric SciPy matrix; None for anything else."""
    if not is_scipy(matrix) or not matrix.nnz or is_transform_active():
        return None
    csr = _sort_entries(matrix.T if matrix.format == "csc" else matrix)
    if csr.format != "csr":
        return None
    num_nodes, values = csr.shape[0], csr.data
    if select_target(CPU, len(values)) is Target.CPU_COMPILED:
        from torchflow.graph._numba.upper_triangle import extract_upper_triangle

        indptr, indices = (
            torch.from_numpy(np.require(each, None, ["C", "W"]))
            for each in (csr.indptr, csr.indices)
        )
        data = as_weight(values, "the matrix", CPU, len(values))
        triangle = extract_upper_triangle(
            kernels.Csr(indptr, indices, data, num_nodes), laplacian=laplacian
        )
    else:
        if values.dtype != np.float64:  # a NaN fails the test of symmetry
            values = as_weight(values, "the matrix", CPU, len(values)).numpy()
        triangle = _extract_small_triangle(csr, values, laplacian=laplacian)
    if triangle is None:
        return None
    edges, weight, diagonal, degree = triangle
    edge_list = EdgeList(edges, weight, num_nodes, range(num_nodes), default_dtype=torch.float64)
    return edge_list, Diagonals(diagonal, degree, csr.indptr[1:] - csr.indptr[:-1] - 1)


def _extract_small_triangle(csr: Any, values: np.ndarray, *, laplacian: bool) -> Any:
    """Return the fields of `upper_triangle.Triangle` with no compilation, or None if asymmetric."""
    size, columns = csr.shape[0], csr.indices.astype(np.int64)
    rows = np.arange(size).repeat(csr.indptr[1:] - csr.indptr[:-1])
    mirror = columns.argsort(kind="stable")
    is_asymmetric = (
        (columns[mirror] != rows) | (rows[mirror] != columns) | (values[mirror] != values)
    )
    if np.count_nonzero(is_asymmetric):
        return None
    is_upper = columns > rows if laplacian else columns >= rows
    sums = np.bincount(rows + size * (columns != rows), values, 2 * size)
    edges, weight = np.array((rows[is_upper], columns[is_upper])), values[is_upper]
    weight = -weight if laplacian else weight
    return torch.from_numpy(edges), torch.from_numpy(weight), sums[:size], -sums[size:]

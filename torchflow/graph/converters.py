"""Reads the arcs of other libraries' objects, unmodified."""

import math
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.dispatch import check_device
from torchflow.errors import InputError
from torchflow.graph.derived import DerivedWeight
from torchflow.graph.edge_list import EdgeList
from torchflow.graph.tensors import CPU, as_nodes, as_tensor, as_weight, narrow_sums


def is_scipy(value: Any) -> bool:
    return hasattr(value, "tocsr")


def is_sparse(value: Any) -> bool:
    """Return whether this is a sparse tensor of torch or of torch-sparse."""
    if isinstance(value, Tensor):
        return value.layout != torch.strided
    return hasattr(value, "sparse_sizes")


def is_networkx(value: Any) -> bool:
    return hasattr(value, "is_multigraph")


def convert_matrix_to_arcs(matrix: Any) -> EdgeList:
    """Return one arc for each stored entry of a square matrix, or each non-zero of a dense one."""
    if is_scipy(matrix):
        n, entries = get_square_size(matrix.shape), matrix.tocoo()
        return EdgeList.from_arrays(np.array([entries.row, entries.col], np.int64), entries.data, n)
    if hasattr(matrix, "sparse_sizes"):
        tail, head, weight = matrix.coo()
        return EdgeList.from_arrays([tail, head], weight, get_square_size(matrix.sparse_sizes()))
    if not isinstance(matrix, Tensor):
        if np.ma.isMaskedArray(matrix):
            matrix = matrix.filled(0)  # a masked entry is an absent arc, as in scipy.sparse.csgraph
        arcs = convert_matrix_to_arcs(as_tensor(matrix, "the matrix", CPU))
        return replace(arcs, default_dtype=torch.float64)
    check_device(matrix.device)
    n = get_square_size(matrix.shape)
    arcs = EdgeList.from_arrays(*_list_entries(matrix), n)
    weight = DerivedWeight(partial(_read_entries, arcs.edges), matrix)
    return arcs.with_fields(weight=weight)


def _list_entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row-major indices and the values of `matrix`, with duplicates added."""
    matrix = matrix if matrix.is_sparse else matrix.to_sparse_coo()
    entries = matrix.coalesce()
    if entries._nnz() == matrix._nnz() or matrix.is_complex():
        return entries.indices(), entries.values()
    if not matrix.is_floating_point():
        return entries.indices(), matrix.long().coalesce().values()
    return entries.indices(), narrow_sums(matrix.double().coalesce().values(), matrix._values())


def _read_entries(arcs: Tensor, matrix: Tensor) -> Tensor:
    """Return the current values of `matrix` at `arcs`, which must still cover its entries."""
    if matrix.layout == torch.strided:
        values = matrix[arcs[0], arcs[1]]
        is_covered = bool(values.count_nonzero() == matrix.count_nonzero())
    else:
        indices, values = _list_entries(matrix)
        is_covered = indices.equal(arcs)
    if not is_covered:
        raise InputError("the matrix's sparsity pattern has changed; call Graph.from_sparse again")
    return as_weight(values, "the matrix", arcs.device, arcs.shape[1])


def get_square_size(shape: tuple[int, ...]) -> int:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise InputError(f"the matrix has shape {tuple(shape)}; it must be square")
    return shape[0]


def convert_pyg_to_arcs(data: Any) -> EdgeList:
    """Return the arcs of a PyG `Data` or `Batch`."""
    if getattr(data, "edge_index", None) is None:
        raise InputError(f"this {type(data).__name__} has no edge_index; pass a PyG Data or Batch")
    arcs = EdgeList.from_arrays(data.edge_index, getattr(data, "edge_weight", None), data.num_nodes)
    if getattr(data, "batch", None) is None:
        return arcs
    batch = as_nodes(data.batch, "batch", arcs.device)
    if batch.shape != (arcs.num_nodes,) or not batch[arcs.edges[0]].equal(batch[arcs.edges[1]]):
        raise InputError("batch must give each node its graph, and no edge may join two graphs")
    num_graphs = getattr(data, "num_graphs", None) or (int(batch.max()) + 1 if len(batch) else 0)
    return arcs.with_fields(batch=batch, num_graphs=num_graphs)


def convert_networkx_to_edges(graph: Any, attribute: str | None) -> EdgeList:
    """Return the edge list of `graph.edges`, weighted by the edge attribute `attribute`."""
    if not is_networkx(graph):
        raise InputError(f"expected a NetworkX graph, not {type(graph).__name__}")
    labels = list(graph)
    if all(isinstance(label, Integral) for label in labels):
        labels.sort()
    node_index = {label: i for i, label in enumerate(labels)}
    edge_data = list(graph.edges(data=True))
    edges = np.array([[node_index[row[end]] for row in edge_data] for end in (0, 1)], np.int64)
    weight = None
    if attribute is not None and any(attribute in data for _, _, data in edge_data):
        default_weight = math.inf if attribute == "capacity" else 1  # as in NetworkX
        weight = [data.get(attribute, default_weight) for _, _, data in edge_data]
    elif edge_data and attribute not in (None, "weight"):
        raise InputError(f"no edge has the attribute {attribute!r}; pass weight=None for all ones")
    return replace(EdgeList.from_arrays(edges, weight, len(labels)), labels=labels)

"""Duplicate entries add without overflow or rounding, and masked entries are never read."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import torchflow as tf
from torchflow import Graph
from torchflow.torch_compat import create_sparse_coo

ARCS = [[0, 1, 0, 1], [1, 0, 1, 0]]  # each direction twice
INTEGER_CASES = [("uint8", 200, 200), ("int8", 100, 100), ("int32", 2**31 - 1, 5), ("bool", 1, 1)]


@pytest.mark.parametrize(("dtype", "first", "second"), INTEGER_CASES)
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_scipy_duplicates(backend, dtype, first, second, layout):
    data = np.array([first, first, second, second], dtype)
    matrix = sp.coo_array((data, tuple(ARCS)))
    if layout == "csr":
        matrix = sp.csr_array((data[[0, 2, 1, 3]], [1, 1, 0, 0], [0, 2, 4]))
    assert Graph.from_scipy(matrix).weight.tolist() == [first + second]
    assert tf.max_flow(matrix, 0, 1).exact == first + second
    assert matrix.nnz == 4


@pytest.mark.parametrize(
    ("dtype", "first", "second"),
    [
        *INTEGER_CASES,
        ("float16", 60_000, 60_000),
        ("float16", 2048, 1),
        ("bfloat16", 256, 1),
        ("float32", 2.0**127, 2.0**127),
    ],
)
def test_tensor_duplicates(device, dtype, first, second):
    arcs = torch.tensor(ARCS, device=device)
    weight = torch.tensor(
        [first, first, second, second], dtype=getattr(torch, dtype), device=device
    )
    for g in (
        Graph.from_edge_index(arcs, weight),
        Graph.from_edge_index(arcs[:, :2], weight[1:3], symmetrize="sum"),
        Graph.from_sparse(create_sparse_coo(arcs, weight, (2, 2))),
    ):
        assert g.weight.tolist() == [first + second]


@pytest.mark.parametrize(("value", "message"), [(2**62, "int64"), (1e308, "float64")])
def test_overflowing_duplicates_raise(value, message):
    for build in (
        lambda: Graph.from_edge_index(ARCS, [value] * 4),
        lambda: Graph.from_scipy(sp.coo_array(([value] * 4, tuple(ARCS)))),
    ):
        with pytest.raises(tf.InputError, match=f"beyond {message}"):
            build()


def test_from_graphs_keeps_integer_weights_exact(device):
    half = torch.ones(1, dtype=torch.float16, device=device)
    parts = [Graph.from_edges([0], [1], weight, device=device) for weight in (half, [70_001])]
    assert Graph.from_graphs(parts).weight.tolist() == [1, 70_001]


def test_masked_entries():
    matrix = np.ma.masked_equal([[-1, 2, -1], [2, -1, -1], [-1, -1, -1]], -1)
    assert Graph.from_sparse(matrix).weight.tolist() == [2]
    with pytest.raises(tf.InputError, match="weight has masked entries"):
        Graph.from_edges([0, 1, 2], [1, 2, 0], matrix[0])
    with pytest.raises(tf.InputError, match="b has masked entries"):
        tf.solve(Graph.from_sparse(matrix), matrix[0])

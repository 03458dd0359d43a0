"""The NumPy path of `solve` has the results and the errors of the general one."""

import math

import pytest
import torch

import torchflow as tf
from torchflow.electrical.host_solve import solve_on_host
from torchflow.graph import GraphInput, generators


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(12,), (12, 3)])
def test_result_matches_dense_solve(dtype, shape):
    g = generators.grid(3, 4)
    g = g.with_weight(torch.linspace(1, 2, g.num_edges, dtype=dtype))
    b = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)
    shift = torch.linspace(0, 1, 12, dtype=dtype)
    x, _ = solve_on_host(GraphInput.from_input(g), b, shift, 1e-8)
    expected = torch.linalg.solve(g.laplacian(shift).to_dense().double(), b.double())
    torch.testing.assert_close(x, expected.to(dtype))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, value) for name in ("b", "weight", "shift") for value in (math.nan, math.inf)),
        ("weight", -1e-3),
        ("shift", -1e-3),
    ],
)
def test_invalid_value_raises(name, value):
    arguments = {key: torch.ones(3).double() for key in ("b", "weight", "shift")}
    arguments[name][1] = value
    with pytest.raises(tf.InputError, match=f"^{name} is"):
        tf.solve(tf.Graph.from_edges([0, 1, 2], [1, 2, 0]), **arguments)

"""The archives in `released` were written by torchflow 0.1.0. Never regenerate them."""

import math
from pathlib import Path

import pytest
import torch

from torchflow import read, read_flow_problem

RELEASED = Path(__file__).with_name("released")
DEFAULTS = {
    "edges": [[0, 1], [1, 2]],
    "weight": [1, 1],
    "dtype": torch.float64,
    "labels": range(3),
    "batch": None,
    "grid": None,
}
ARCHIVES = {
    "unweighted": {},
    "integer_weights": {"weight": [3, 2**62 + 1], "dtype": torch.int64},
    "float64_weights": {"weight": [0.1, math.inf]},
    "float32_weights": {"weight": [0.5, 2], "dtype": torch.float32},
    "integer_labels": {"labels": [-5, 7, 2**70]},
    "text_labels": {"labels": ["#a", "São Paulo", "=1"]},
    "mixed_labels": {"labels": [(0, "a"), 1.5, "x"]},
    "isolated_nodes": {"labels": range(5_000_000)},
    "grid": {"grid": [[True, True], [False, True]], "dtype": torch.float32},
    "batch": {
        "edges": [[0, 2], [1, 3]],
        "weight": [4, 4],
        "dtype": torch.int64,
        "labels": range(4),
        "batch": [0, 0, 1, 1],
    },
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_read_released_graph(name):
    g = read(RELEASED / f"{name}.npz")
    tensors = {field: getattr(g, field) for field in ("edges", "weight", "batch", "grid")}
    actual = {field: None if x is None else x.tolist() for field, x in tensors.items()}
    assert actual | {"dtype": g.weight.dtype, "labels": g.labels} == DEFAULTS | ARCHIVES[name]
    assert (g.num_nodes, g.num_graphs) == (len(g.labels), 2 if name == "batch" else 1)


def test_read_released_flow_problem():
    g, source, sink, reverse_capacity = read_flow_problem(RELEASED / "flow_problem.npz")
    assert (g.weight.tolist(), reverse_capacity.tolist()) == ([3, 2], [1, 0])
    assert (source, sink) == (0, {1, 2})

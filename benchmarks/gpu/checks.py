"""Identities and dense references that several cases check their results against."""

from typing import Any

import torch
from torch import Tensor

import torchflow as tf
from benchmarks.gpu.runner import Record
from torchflow.benchmarks import require_condition

RTOL = 1e-8


def check_residual(g: tf.Graph, x: Tensor, b: Tensor) -> None:
    """Require the relative residual `RTOL`, or the floor that rounding x to float64 sets."""
    laplacian = g.laplacian()
    rounding_floor = 4 * torch.finfo(x.dtype).eps * (laplacian.abs() @ x.abs()).norm(dim=0)
    residual = (laplacian @ x - b).norm(dim=0)
    is_small = residual <= torch.maximum(1.05 * RTOL * b.norm(dim=0), rounding_floor)
    require_condition(
        bool(is_small.all()), f"the residual is {(residual / b.norm(dim=0)).max():.1e}"
    )


def require_close(actual: Any, expected: Any, rtol: float = 1e-6) -> None:
    actual, expected = torch.as_tensor(actual).cpu(), torch.as_tensor(expected).cpu()
    error = float((actual - expected).double().norm() / expected.double().norm())
    require_condition(error <= rtol, f"the relative error is {error:.1e}, above {rtol:g}")


def check_gap(result: Any, max_gap: float) -> Record:
    value, bound = float(result.value), float(result.bound)
    require_condition(
        abs(bound - value) <= max_gap * max(value, bound), f"{value=} is far from {bound=}"
    )
    return {"value": value, "bound": bound}


def compute_cut_weight(g: tf.Graph, part: Tensor) -> float:
    return float(g.weight[part[g.edges[0]] != part[g.edges[1]]].sum())


def compute_pseudoinverse(g: tf.Graph) -> Tensor:
    return torch.linalg.inv(g.laplacian().to_dense() + 1 / g.num_nodes) - 1 / g.num_nodes


def compute_degrees(g: tf.Graph) -> Tensor:
    return g.adjacency() @ g.weight.new_ones(g.num_nodes, 1)


def check_leverage(g: tf.Graph, resistance: Tensor, rtol: float) -> None:
    """Foster's theorem: the leverages sum to the rank of the Laplacian."""
    require_close((g.weight * resistance).sum(), g.num_nodes - g.num_graphs, rtol)


def check_cut(g: tf.Graph, part: Tensor, value: Tensor) -> Record:
    require_close(value, compute_cut_weight(g, part))
    return {"value": float(value)}

"""Samples of a Gaussian field, by one solve each."""

from typing import Any

import torch
from torch import Tensor

from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.electrical.sketch import compute_root_weights
from torchflow.electrical.solver import check_shift
from torchflow.electrical.units import cast_result
from torchflow.entry_point import entry_point
from torchflow.graph import GraphInput
from torchflow.kernels.incidence import apply_incidence_transpose
from torchflow.progress import Callback
from torchflow.torch_compat import call_with_checkpoint
from torchflow.validation import check_count, check_seed, create_generator

MAX_SAMPLES = 2**31 - 1
MAX_NOISE_ENTRIES = 2**24  # that are held at once


@entry_point
def sample_gaussian_field(
    g: Any,
    num_samples: int,
    *,
    weight: Any = None,
    shift: Any = None,
    seed: int = 0,
    rtol: float = 1e-8,
    callback: Callback | None = None,
) -> Tensor:
    """Draw normal node values with mean 0 and covariance (L + diag(shift))⁺.

    For a fixed `seed`, the samples are differentiable in the positive weights and shifts. On a
    component with no shift, each sample sums to 0.

    Args:
        g: a `Graph`, or any input that converts to one.
        num_samples: the number of independent samples.
        weight: (m,) or (m, k) conductances that replace the graph's own. Default None.
        shift: each node's conductance to ground, >= 0: a number, (n,) or (n, k). Default None.
        seed: the seed of the noise. Default 0.
        rtol: the relative tolerance, as in `solve`. Default 1e-8.
        callback: called with a `Progress`; raise in it to cancel. Default None.

    Returns:
        (n, num_samples) values, or (n, num_samples, k) if `weight` or `shift` has k columns.

    >>> x = sample_gaussian_field(Graph.from_edges([0], [1], [2.0]), 10_000)
    >>> round((x[0] - x[1]).var().item(), 1)  # the effective resistance
    0.5
    """
    num_samples, seed = check_count(num_samples, "num_samples", 0, MAX_SAMPLES), check_seed(seed)
    graph_input = GraphInput.from_input(g, weight)
    checked_shift = check_shift(graph_input, shift)
    operator = LaplacianOperator(graph_input.graph, graph_input.weight, checked_shift)
    is_unshifted = operator.shift == 0
    root_shift = operator.shift.masked_fill(is_unshifted, 1).sqrt().masked_fill(is_unshifted, 0)
    root = torch.cat((compute_root_weights(operator), root_shift))

    def sample_currents(columns: range) -> Tensor:
        """Return BᵀW^½ z₁ + S^½ z₂ for standard normal z, whose covariance is L + S."""
        generator = create_generator(hash((seed, columns.start)) % 2**63, root.device)
        shape = len(root), len(columns)
        noise = torch.randn(shape, generator=generator, dtype=torch.float32, device=root.device)
        flow = root[:, None] * noise
        edge_flow, ground_flow = flow.split([operator.edges.shape[1], operator.num_nodes])
        return apply_incidence_transpose(operator.edges, edge_flow, len(ground_flow)) + ground_flow

    columns, width = range(num_samples), max(1, MAX_NOISE_ENTRIES // max(1, len(root)))
    column_ranges = [columns[start : start + width] for start in columns[::width]] or [columns]
    b = torch.cat(
        [call_with_checkpoint(sample_currents, each, like=root) for each in column_ranges], 1
    )
    x = operator.batch.unstack(operator.solve_block(b, rtol, callback, check_rounding=True).x)
    return cast_result(x, graph_input.get_result_dtype(shift), "a sample")

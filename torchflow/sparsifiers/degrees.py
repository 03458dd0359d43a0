"""Sums from edges to nodes and gathers back, and the scaling of weights towards given degrees."""

from functools import partial

import torch
from torch import Tensor

from torchflow.graph import Graph
from torchflow.kernels import Backend, BoundKernel, chain_kernels


def compute_degrees(edges: Tensor, weight: Tensor, num_nodes: int) -> Tensor:
    """Return each node's sum of `weight`."""
    degree = weight.new_empty(num_nodes)
    bind_degrees(edges, weight, degree)()
    return degree


def bind_degrees(edges: Tensor, weight: Tensor, out: Tensor) -> BoundKernel:
    """out = `compute_degrees(edges, weight, len(out))`."""
    return chain_kernels([out.zero_, *(partial(out.scatter_add_, 0, end, weight) for end in edges)])


def bind_endpoint_gather(edges: Tensor, values: Tensor) -> tuple[Tensor, BoundKernel]:
    """Return a (2, m) buffer for the node `values` at contiguous `edges`, and its kernel."""
    out = values.new_empty(edges.shape)
    return out, partial(torch.index_select, values, 0, edges.view(-1), out=out.view(-1))


def bind_degree_scaling(
    sparse: Graph, target_degree: Tensor, factor: Tensor, rate: Tensor, backend: Backend
) -> BoundKernel:
    """Scale `factor` in place by a Sinkhorn step, which moves `sparse` towards `target_degree`."""
    weight, ratio = torch.empty_like(factor), torch.empty_like(target_degree)
    endpoint_ratios, gather_ratios = bind_endpoint_gather(sparse.edges, ratio)
    return chain_kernels(
        [
            partial(torch.mul, sparse.weight, factor, out=weight),
            bind_degrees(sparse.edges, weight, ratio),
            partial(torch.div, target_degree, ratio, out=ratio),
            gather_ratios,
            backend.bind_elementwise(_scale_factors, (factor, *endpoint_ratios, rate), [factor]),
        ]
    )


def _scale_factors(
    factor: Tensor, tail_ratio: Tensor, head_ratio: Tensor, rate: Tensor
) -> tuple[Tensor]:
    return (factor * ((tail_ratio * head_ratio).log() * rate).exp(),)

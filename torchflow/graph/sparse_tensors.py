"""A graph's matrices as torch sparse tensors."""

from typing import Any

import torch
from torch import Tensor

from torchflow.graph.edge_list import EdgeList
from torchflow.graph.tensors import as_tensor
from torchflow.torch_compat import create_sparse_coo


def build_incidence(g: EdgeList) -> Tensor:
    row = torch.arange(g.num_edges, device=g.device)
    ones = torch.ones_like(row, dtype=g.float_dtype)
    index = torch.stack([row.repeat(2), g.edges.flatten()])
    return build_matrix(g, index, torch.cat([ones, -ones]), g.num_edges)


def build_laplacian(g: EdgeList, arcs: Tensor, weight: Tensor, shift: Any) -> Tensor:
    """Return L + diag(shift), given both directions of each edge as `arcs`."""
    is_non_loop = arcs[0] != arcs[1]
    arcs, weight = arcs[:, is_non_loop], weight[is_non_loop].to(g.float_dtype)
    degree = weight.new_zeros(g.num_nodes).index_add(0, arcs[0], weight)
    diagonal = degree + as_tensor(shift, "shift", g.device)
    nodes = torch.arange(g.num_nodes, device=g.device)
    index = torch.cat([arcs, nodes.expand(2, -1)], 1)
    return build_matrix(g, index, torch.cat([-weight, diagonal]), g.num_nodes)


def build_matrix(g: EdgeList, index: Tensor, values: Tensor, row_count: int) -> Tensor:
    """Return the coalesced floating matrix that has a column for each node."""
    values = values if values.is_floating_point() else values.to(g.float_dtype)
    return create_sparse_coo(index, values, (row_count, g.num_nodes)).coalesce()

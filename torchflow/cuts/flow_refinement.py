"""Flow-based refinement: the minimum cut within a band of nodes around a given cut."""

import torch
from torch import Tensor

from torchflow.cuts.bisection_problem import BisectionProblem
from torchflow.cuts.csr_batch import CsrBatch, list_row_entries
from torchflow.flow import max_flow
from torchflow.flow.exact_flows import FlowTensors, solve_exact_flows
from torchflow.graph import Graph
from torchflow.kernels import Segments

TIE_BREAK_WEIGHT = 1e-6
FLOW_EPS = 1e-3  # on an accelerator


def refine_by_flow(problem: BisectionProblem, side: Tensor, hops: int, stretch: float) -> Tensor:
    """Return for each column of `side` a lightest cut that differs from it only within its band.

    The band has at most `hops` whole BFS layers on each side, up to that side's surplus weight plus
    `stretch` times the slack of the balance. With `stretch` 0, the result is balanced.
    """
    node, column = _select_band(problem, side, hops, stretch)
    band_size, matrix = len(node), problem.adjacency
    if not band_size:
        return side
    # All bands form one network, in which the rest of each side is one terminal.
    flat_side, offset = side.T.flatten(), column * problem.num_nodes
    network_index = flat_side.int().add_(band_size)
    network_index[node + offset] = torch.arange(band_size, dtype=torch.int32, device=side.device)
    tail, entry = list_row_entries(matrix, node)
    head = offset.index_select(0, tail).add_(matrix.indices.index_select(0, entry))
    head = network_index.index_select(0, head)
    upper = (tail < head).nonzero()[:, 0]
    tail, head, entry = (each.index_select(0, upper) for each in (tail, head, entry))
    capacity = matrix.values.index_select(0, entry)
    # A light edge to each node's own terminal selects the nearest, best balanced of equal cuts.
    tail = torch.cat([tail, torch.arange(band_size, device=side.device)])
    head = torch.cat([head, flat_side[node + offset] + band_size])
    capacity = torch.cat([capacity, (TIE_BREAK_WEIGHT * capacity.min()).expand(band_size)])
    new_side = _find_source_side(problem, torch.stack([tail, head]), capacity, band_size)
    return flat_side.index_put((node + offset,), new_side[:band_size]).view(-1, len(side)).T


def _select_band(
    problem: BisectionProblem, side: Tensor, hops: int, stretch: float
) -> tuple[Tensor, Tensor]:
    """Return the node and the column of each entry of `side` that may change."""
    node, column, distance = _find_boundary_layers(problem, side, hops)
    (graph, num_graphs), k = problem.graphs, side.shape[1]
    layer = ((graph[node] * k + column) * 2 + side[node, column]) * hops + distance
    layer_weight = Segments(layer, num_graphs * k * 2 * hops).sum(problem.node_weight[node])
    weight = problem.get_side_weight(side)
    weight = torch.stack([problem.total_weight[:, None] - weight, weight], 2)
    surplus = weight - problem.min_side_weight[:, None] + stretch * problem.slack[:, None, None]
    fits = layer_weight.view(-1, k, 2, hops).cumsum(3) <= surplus.minimum(weight / 2)[..., None]
    selected = fits.flatten()[layer].nonzero()[:, 0]
    return node[selected], column[selected]


def _find_boundary_layers(batch: CsrBatch, side: Tensor, hops: int) -> tuple[Tensor, ...]:
    """Return the node, column and distance of entries fewer than `hops` steps from a cut edge."""
    block, sums = batch.adjacency.values.new_empty(2, *side.shape)
    multiply = batch.backend.bind_spmm(batch.adjacency, block, sums)

    def find_neighbors(mask: Tensor) -> Tensor:
        block.copy_(mask)
        multiply()
        return sums > 0

    is_visited = torch.where(side, find_neighbors(~side), find_neighbors(side))
    distance = (~is_visited).long()
    for _ in range(hops - 1):
        is_visited |= find_neighbors(is_visited)
        distance += ~is_visited
    node, column = is_visited.nonzero().T
    return node, column, distance[node, column]


def _find_source_side(batch: CsrBatch, edges: Tensor, capacity: Tensor, sink: int) -> Tensor:
    """Return the source side of a minimum cut between the last node, `sink` + 1, and `sink`."""
    if not batch.target.is_cpu:
        network = Graph.from_edges(edges[0], edges[1], capacity, num_nodes=sink + 2)
        return max_flow(network, sink + 1, sink, eps=FLOW_EPS).source_side
    # The caller evaluates the cut, so the checks of `max_flow` would only double the time.
    nodes, capacity = torch.arange(sink + 2, device=edges.device)[:, None], capacity[:, None]
    flows = FlowTensors(edges, capacity, capacity, nodes == sink + 1, nodes == sink, None, 1)
    return solve_exact_flows(flows, batch.element_count)[1][:, 0]

"""Edge sampling by leverage. Each sampler returns the factor on each edge's weight."""

import math
from functools import partial

import torch
from torch import Tensor

from torchflow.kernels import Backend, BoundKernel, chain_kernels
from torchflow.sparsifiers.degrees import (
    bind_degree_scaling,
    bind_degrees,
    bind_endpoint_gather,
    compute_degrees,
)
from torchflow.sparsifiers.forest import count_components, find_min_forest, select_edges
from torchflow.sparsifiers.pencil import Pencil
from torchflow.sparsifiers.selection import allocate_capped, argsort_nonnegative, mask_first

DISCOUNT = 2.0  # on the importance of edges at nodes of low degree
MAX_KEY = 2.0  # balancing considers the edges whose uniform sample is below this times probability
BALANCING_STEPS = 16
BALANCING_EXPONENTS = 0.6, 0.2  # of the ratio of degrees, in the first step and after the last
SCALING_STEPS = 6
MAX_DRAWS = 1e15  # of one edge; more would overflow, and change its weight no further


def sample_with_replacement(
    pencil: Pencil, leverage: Tensor, counts: Tensor, generator: torch.Generator
) -> Tensor:
    """Sample as Spielman and Srivastava do, until each component has `counts` distinct edges.

    Edges arrive as Poisson processes at the rates `leverage`, which is drawing with replacement.
    """
    arrival = torch.empty_like(leverage).exponential_(generator=generator).div_(leverage)
    kept = select_by_priority(pencil, arrival, counts)
    edges = pencil.edges.select(kept)
    rate, arrival = leverage[kept].double(), arrival[kept].double()
    expected = (edges.broadcast(edges.max(arrival)) * rate).clamp_max(MAX_DRAWS)
    draws = 1 + torch.poisson((expected - arrival * rate).clamp_min(0), generator)
    return torch.zeros_like(pencil.graph.weight).index_copy_(0, kept, draws / expected)


def sample_degree_balanced(
    pencil: Pencil, probability: Tensor, counts: Tensor, generator: torch.Generator
) -> Tensor:
    """Sample without replacement, so that each node has its expected number and weight of edges.

    Most of the error of independent sampling is in the degrees. Here each node has a multiplier on
    the probability of its edges, which is fitted after the draw.
    """
    graph, n = pencil.graph, pencil.graph.num_nodes
    is_certain = probability == 1
    key = torch.empty_like(probability).uniform_(generator=generator).div_(probability)
    expected_degree = compute_degrees(graph.edges, probability.masked_fill(is_certain, 0), n)

    pool = ((key < MAX_KEY) & ~is_certain).nonzero()[:, 0]
    pool_graph, pool_key, backend = select_edges(graph, pool), key[pool], pencil.select_backend()
    key[pool] = pool_key / _fit_multipliers(pool_graph.edges, pool_key, expected_degree, backend)

    kept = select_by_priority(pencil, key.masked_fill_(is_certain, 0), counts, MAX_KEY)
    sparse, probability = select_edges(graph, kept), probability[kept].double()
    factor, rate = 1 / probability, (1 - probability).sqrt() / 2  # certain edges stay unchanged
    scale = bind_degree_scaling(sparse, pencil.degree, factor, rate, backend)
    _repeat_kernel(scale, SCALING_STEPS, backend, graph.device)
    return torch.zeros_like(graph.weight).index_copy_(0, kept, factor)


class EdgeImportance:
    """The leverage, discounted at nodes of low degree.

    A node that keeps k of its D edges, and its weighted degree, has a variance of 1/k - 1/D. The
    discount equalises that. It vanishes for a leverage near 1, since no other edge can compensate.
    """

    def __init__(self, pencil: Pencil, leverage: Tensor) -> None:
        graph, self._pencil, self._leverage = pencil.graph, pencil, leverage
        mean = (
            compute_degrees(graph.edges, graph.weight * leverage, graph.num_nodes) / pencil.degree
        )
        discount = torch.maximum(*(mean.float().index_select(0, node) for node in graph.edges))
        self._discount = discount.clamp_max_(leverage).mul_((1 - leverage).square_())

    def compute_probabilities(self, counts: Tensor) -> Tensor:
        """Return probabilities that sum to `counts` in each component."""
        edges, rank = self._pencil.edges, self._pencil.rank
        divisor = (self._discount * edges.broadcast(DISCOUNT * counts / rank)).add_(1)
        importance = torch.div(self._leverage, divisor, out=divisor)
        return allocate_capped(edges, importance, 1.0, counts, atol=1e-3 * counts.min())


def select_by_priority(
    pencil: Pencil, key: Tensor, counts: Tensor, max_key: float = math.inf
) -> Tensor:
    """Return the indices of each component's `counts` edges of least `key`, with a spanning tree.

    Edges from `max_key` on are selected only if the tree needs them.
    """

    def select_smallest(key: Tensor) -> Tensor:
        order = (key < max_key).nonzero()[:, 0]
        order = order[argsort_nonnegative(key[order])]
        return order[mask_first(pencil.edges.select(order), counts)].sort().values

    graph, kept = pencil.graph, select_smallest(key)
    if count_components(select_edges(graph, kept)) == graph.num_nodes - pencil.rank.sum():
        return kept
    return select_smallest((key + 1e-30).masked_fill_(find_min_forest(graph, key), 0))


def _fit_multipliers(
    edges: Tensor, key: Tensor, expected_degree: Tensor, backend: Backend
) -> Tensor:
    """Return each edge's product of node multipliers, which keep it if they exceed its `key`."""
    multiplier, degree = torch.ones_like(expected_degree), torch.empty_like(expected_degree)
    is_kept, exponent = torch.empty_like(key), key.new_full((1,), BALANCING_EXPONENTS[0])
    endpoint_multipliers, gather_multipliers = bind_endpoint_gather(edges, multiplier)
    inputs = multiplier, degree, expected_degree, exponent
    kernels: list[BoundKernel] = [
        backend.bind_elementwise(_keep_edges, (*endpoint_multipliers, key), [is_kept]),
        bind_degrees(edges, is_kept, degree),
        backend.bind_elementwise(_update_multipliers, inputs, [multiplier]),
        gather_multipliers,
        partial(exponent.sub_, (BALANCING_EXPONENTS[0] - BALANCING_EXPONENTS[1]) / BALANCING_STEPS),
    ]
    endpoint_multipliers.fill_(1)
    _repeat_kernel(chain_kernels(kernels), BALANCING_STEPS, backend, key.device)
    return torch.mul(*endpoint_multipliers)


def _repeat_kernel(kernel: BoundKernel, count: int, backend: Backend, device: torch.device) -> None:
    replay = backend.capture_graph(kernel, device)
    for _ in range(count):
        replay()


def _keep_edges(tail_multiplier: Tensor, head_multiplier: Tensor, key: Tensor) -> tuple[Tensor]:
    return (tail_multiplier * head_multiplier > key,)


def _update_multipliers(
    multiplier: Tensor, degree: Tensor, expected_degree: Tensor, exponent: Tensor
) -> tuple[Tensor]:
    return (multiplier * (((expected_degree + 1) / (degree + 1)).log() * exponent).exp(),)

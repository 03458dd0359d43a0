"""Partitions into k parts by recursive bisection, with all cuts of one depth in one batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchflow.cuts import bin_packing
from torchflow.cuts.bin_packing import LOAD_RTOL
from torchflow.cuts.bisection_problem import BisectionProblem
from torchflow.cuts.csr_batch import CsrBatch
from torchflow.cuts.cut_input import CutInput, format_result, normalize_weights
from torchflow.cuts.multilevel import Effort, MultilevelBisector
from torchflow.entry_point import entry_point
from torchflow.errors import InputError
from torchflow.graph.tensors import find_first_row
from torchflow.kernels import Segments
from torchflow.progress import Callback
from torchflow.validation import check_count, check_real, create_generator

# Passes over the boundaries between adjacent parts, and the matchings of each. With four parts, a
# pass takes half as long as the bisections and gains 1%, so "fast" makes none.
REFINEMENT_PASSES, MATCHINGS_PER_PASS = {"fast": 1, "strong": 3}, {"fast": 2, "strong": 6}
MIN_REFINED_PARTS = {"fast": 9, "strong": 3}
MAX_BALANCING_ROUNDS = 12  # further rounds, while a part is overloaded


@dataclass(frozen=True, eq=False, repr=False)
class Parts:
    """A partition into k parts.

    Attributes:
        labels: (n,) or (n, columns), each node's part from 0 to k - 1.
        value: the float64 weight of the edges between parts, for each graph and column.
    """

    labels: Tensor
    value: Tensor

    def __repr__(self) -> str:
        return format_result(self, "value")


@entry_point
def partition(
    g: Any,
    k: int,
    *,
    weight: Any = None,
    node_weight: Any = None,
    imbalance: float = 0.03,
    effort: Effort = "fast",
    seed: int = 0,
    callback: Callback | None = None,
) -> Parts:
    """Split a graph into `k` non-empty parts of about equal size, with a light cut between them.

    Args:
        g: a `Graph`, or anything that one of its constructors takes. Each graph of a batch is cut.
        k: the number of parts, from 1 to the number of nodes.
        weight: (m,), or (m, columns) for several problems. The default is the graph's weights.
        node_weight: (n,) weights to balance. The default is the node count.
        imbalance: no part has more than (1 + imbalance) / k of the total,
            [if possible](cuts.md#partition); 0.03 by default.
        effort: "fast" (default), or "strong" for more hierarchies, flows and recombination.
        seed: of the random choices; 0 by default.
        callback: receives a `Progress` after each level; none by default.

    Returns:
        `Parts` with `labels` and `value`.

    Raises:
        InputError: also if bin packing neither meets the limit nor finds the optimal balance. The
            message names an `imbalance` that it meets.

    >>> partition(Graph.from_edges([0, 1, 2, 3, 4], [1, 2, 3, 4, 5]), 3).value
    tensor(2., dtype=torch.float64)
    """
    k = check_count(k, "k", 1)
    imbalance = min(check_real(imbalance, "imbalance", 0), k)
    inputs = CutInput.from_input(g, weight)
    batch, node_counts = inputs.batch, inputs.batch.node_counts
    generator = create_generator(seed, node_counts.device)
    bisector = MultilevelBisector(effort, "heat", generator, callback)
    if (node_counts < k).any():
        graph = find_first_row(node_counts < k)
        name = inputs.describe_graph(graph)
        raise InputError(f"k is {k}, but {name} has only {int(node_counts[graph])} nodes")
    if node_weight is None:
        node_weight = batch.adjacency.values.new_ones(batch.num_nodes)
    else:
        node_weight = inputs.convert_node_weight(node_weight)[0]
    with torch.inference_mode():
        part = _Partitioner(inputs, node_weight, k, imbalance, bisector).compute_parts()
    labels = inputs.restore_node_values(part % k)
    return Parts(labels, inputs.compute_cut_weight(labels))


class _Partitioner:
    """Graph j's parts are numbered from j k. A group that will become c parts has the first index.

    Such a group may weigh c · `capacity` + `granularity`. If no node exceeds `granularity`, two
    groups always have a balanced cut. Otherwise the result may need `_repair_balance`.
    """

    def __init__(
        self,
        inputs: CutInput,
        weight: Tensor,
        k: int,
        imbalance: float,
        bisector: MultilevelBisector,
    ) -> None:
        self.batch, graphs = inputs.batch, inputs.batch.graphs
        self.inputs, self.k, self.imbalance, self.bisector = inputs, k, imbalance, bisector
        self.mean_load, self.max_node_weight = graphs.sum(weight) / k, graphs.max(weight)
        self.parts = self.batch.create_segments(graphs.label * k, graphs.size * k)
        if (self.max_node_weight > (1 + imbalance) * self.mean_load).any():
            self.parts.label.add_(_isolate_oversized_nodes(self.batch, weight, k, imbalance))

        # The rest concerns the other nodes and their `num_parts` parts, rescaled by `scale`.
        self.is_free = self.parts.label % k == 0
        num_free = graphs.sum(self.is_free.double())
        self.num_parts = k - (self.batch.node_counts - num_free.long())
        weight, scale = normalize_weights(weight * self.is_free, graphs)
        self.scale = scale * (graphs.max(weight) > 0)
        self.weight = weight.where(graphs.broadcast(self.scale > 0), self.is_free.double())
        total, heaviest = graphs.sum(self.weight), graphs.max(self.weight)
        self.is_uniform = graphs.sum((self.weight == graphs.broadcast(heaviest)).long()) == num_free
        mean = total / self.num_parts
        limit = (1 + imbalance) * mean
        granularity = heaviest.minimum((limit - mean).maximum(total / num_free / 4))
        self.granularity = granularity = heaviest.where(self.is_uniform, granularity)
        capacity = (limit - granularity).maximum((total - granularity) / self.num_parts)
        self.capacity = capacity + LOAD_RTOL * mean
        rounded_up = limit.maximum((num_free / self.num_parts).ceil() * heaviest)
        self.limit = rounded_up.where(self.is_uniform, limit) * (1 + LOAD_RTOL)
        # This keeps a part non-empty. It is one node's weight, if all weigh the same.
        self.min_load = granularity * (1 - LOAD_RTOL) * self.is_uniform.double().clamp(min=1e-6)

    def compute_parts(self) -> Tensor:
        num_levels = (self.k - 1).bit_length()
        part_counts = self.num_parts.new_zeros(self.parts.size)
        part_counts[:: self.k] = self.num_parts
        for depth in range(num_levels):
            self.bisector.progress_range = depth / num_levels, (depth + 1) / num_levels
            self.bisector.search_fraction = 0.5 if depth else 1.0
            first = (part_counts > 1).nonzero()[:, 0]
            counts = torch.stack([part_counts[first] // 2, (part_counts[first] + 1) // 2], 1)
            pairs = torch.stack([first, first + counts[:, 0]], 1)
            part_counts[pairs] = counts
            self._bisect_pairs(pairs, counts)
        num_passes = REFINEMENT_PASSES[self.bisector.effort]
        num_rounds = MATCHINGS_PER_PASS[self.bisector.effort]
        for _ in range(num_passes if self.k >= MIN_REFINED_PARTS[self.bisector.effort] else 0):
            self._refine_boundaries(num_rounds)
        if self._find_unbalanced().any():
            for _ in range(MAX_BALANCING_ROUNDS):
                self._refine_boundaries(1)
                if not (is_unbalanced := self._find_unbalanced()).any():
                    return self.parts.label
            for graph in is_unbalanced.nonzero()[:, 0].tolist():
                self._repair_balance(graph)
            for _ in range(4 * num_passes):
                self._refine_boundaries(num_rounds)
        return self.parts.label

    def _refine_boundaries(self, num_rounds: int) -> None:
        """Improve up to `num_rounds` matchings of adjacent parts, no pair of them twice."""
        pairs = self._list_adjacent_parts()
        for _ in range(num_rounds):
            if not len(pairs):
                return
            is_matched = _match_greedily(pairs, self.parts.size)
            self._bisect_pairs(pairs[is_matched])
            pairs = pairs[~is_matched]

    def _bisect_pairs(self, pairs: Tensor, part_counts: Tensor | None = None) -> None:
        """Divide the nodes of each of the (p, 2) `pairs` of groups between the two.

        With the (p, 2) `part_counts` that the groups will become, the cut is new. Otherwise the
        groups are parts, and their current cut is improved.
        """
        part, node_counts = self.parts.label, self.parts.count_items()
        is_divisible = node_counts[pairs].sum(1) > 1
        if not len(pairs := pairs[is_divisible]):
            return
        pair_index = torch.full_like(node_counts, len(pairs))
        pair_index[pairs] = torch.arange(len(pairs), device=part.device)[:, None]
        batch, nodes = self.batch.induce_subgraphs(pair_index.index_select(0, part), len(pairs))
        weight, graph = self.weight.index_select(0, nodes), pairs[:, :1] // self.k
        total = batch.graphs.sum(weight)[:, None]
        if part_counts is None:
            # A pair above twice the limit splits the overload evenly, so that it diffuses.
            limit, even_load = self.limit[graph], (total + self.granularity[graph]) / 2
            minimum = (total - limit.where(total <= 2 * limit, even_load)).expand(-1, 2)
            minimum = minimum.maximum(self.min_load[graph])
            previous = part[nodes] == batch.graphs.broadcast(pairs[:, 1])
            problem = BisectionProblem.from_batch(batch, weight, minimum)
            side = self.bisector.improve_cuts(problem, previous)
            has_two_sides = batch.graphs.sum(side.long()) % batch.node_counts > 0
            side = side.where(batch.graphs.broadcast(has_two_sides), previous)
        else:
            minimum = self._compute_min_weights(total, graph, part_counts[is_divisible])
            problem = BisectionProblem.from_batch(batch, weight, minimum)
            side = self.bisector.bisect_graphs(problem, require_balance=False)
        part[nodes] = pairs[batch.graphs.label, side.long()]

    def _compute_min_weights(self, total: Tensor, graph: Tensor, part_counts: Tensor) -> Tensor:
        """Return each group's minimum weight, with the slack divided among the remaining levels."""
        granularity, num_parts = self.granularity[graph], part_counts.sum(1, keepdim=True)
        min_capacity = (total - granularity) / num_parts
        reserved = part_counts.double().log2().ceil() / num_parts.double().log2().ceil()
        capacity = torch.lerp(self.capacity[graph].maximum(min_capacity), min_capacity, reserved)
        max_weight = part_counts * capacity + granularity + LOAD_RTOL * total
        return (total - max_weight.flip(1)).maximum(part_counts * self.min_load[graph])

    def _find_unbalanced(self) -> Tensor:
        """Return whether each graph has an empty part or one above its limit."""
        has_empty_part = (self.parts.count_items().view(-1, self.k) == 0).any(1)
        return has_empty_part | (self.parts.sum(self.weight).view(-1, self.k).amax(1) > self.limit)

    def _repair_balance(self, graph: int) -> None:
        """Balance one graph by bin packing. Increase its limit if no packing meets it."""
        start, stop = self.batch.offsets[graph : graph + 2].tolist()
        nodes = start + self.is_free[start:stop].nonzero()[:, 0]
        nodes = nodes[self.weight[nodes].argsort(descending=True, stable=True)]
        weights, parts = self.weight[nodes].tolist(), (self.parts.label[nodes] % self.k).tolist()
        k, limit, node_list = int(self.num_parts[graph]), float(self.limit[graph]), nodes.tolist()
        item_of_node, matrix = {node: i for i, node in enumerate(node_list)}, self.batch.adjacency

        def get_neighbors(item: int) -> Iterator[tuple[int, float]]:
            row = slice(*matrix.indptr[node_list[item] : node_list[item] + 2].tolist())
            entries = zip(matrix.indices[row].tolist(), matrix.values[row].tolist(), strict=True)
            return ((item_of_node[node], value) for node, value in entries if node in item_of_node)

        repaired = bin_packing.repair_parts(weights, parts, k, limit, get_neighbors)
        if repaired is None:
            bins, max_load, is_optimal = bin_packing.pack_bins(weights, k, limit)
            if max_load > limit:
                if not is_optimal:
                    self._check_max_load(graph, max_load)
                self.limit[graph] = limit = max_load * (1 + LOAD_RTOL)
            repaired = bin_packing.merge_packing(weights, parts, bins, k, limit, get_neighbors)
        bin_packing.fill_empty_parts(repaired, k)
        self.parts.label[nodes] = graph * self.k + nodes.new_tensor(repaired)

    def _check_max_load(self, graph: int, max_load: float) -> None:
        """Raise `InputError` if the heaviest part of `graph` exceeds the caller's limit."""
        max_load, mean = max_load * float(self.scale[graph]), float(self.mean_load[graph])
        limit = max((1 + self.imbalance) * mean, float(self.max_node_weight[graph]))
        if max_load > limit * (1 + LOAD_RTOL):
            raise InputError(
                f"node_weight of {self.inputs.describe_graph(graph)} could not be packed into "
                f"k={self.k} parts with imbalance={self.imbalance:g}; increase imbalance to "
                f"{math.ceil(1e6 * (max_load / mean - 1)) / 1e6:g}"
            )

    def _list_adjacent_parts(self) -> Tensor:
        """Return the (p, 2) adjacent free parts in a random order that favours heavy boundaries."""
        backend = self.batch.backend
        quotient = backend.contract_adjacency(
            self.batch.adjacency, backend.group_items(*self.parts)
        )[0]
        rows, columns = quotient.rows, quotient.indices.long()
        is_listed = (rows < columns) & (columns % self.k < self.num_parts[columns // self.k])
        entries = is_listed.nonzero()[:, 0]
        weight = quotient.values[entries]
        key = torch.empty_like(weight).exponential_(generator=self.bisector.generator) / weight
        return torch.stack([rows, columns], 1)[entries[key.argsort()]]


def _match_greedily(pairs: Tensor, num_parts: int) -> Tensor:
    """Return the mask of the (p, 2) `pairs` that share no part with an earlier selected one."""
    count = len(pairs)
    rank, ends = torch.arange(count, device=pairs.device)[:, None].repeat(1, 2), pairs.flatten()
    is_matched = torch.zeros_like(rank[:, 0], dtype=torch.bool)
    while (rank < count).any():
        min_rank = rank.new_full((num_parts,), count - 1)
        min_rank.scatter_reduce_(0, ends, rank.flatten(), "amin")
        is_matched |= (min_rank[pairs] == rank).all(1)
        is_taken = Segments(ends, num_parts).sum(is_matched[:, None].repeat(1, 2).flatten().long())
        rank.masked_fill_(is_taken[pairs].any(1, keepdim=True), count)
    return is_matched


def _isolate_oversized_nodes(batch: CsrBatch, weight: Tensor, k: int, imbalance: float) -> Tensor:
    """Return a separate part, from k - 1 down, for each node above the limit, and else 0.

    Each such node lowers the limit of the remaining nodes and parts, which the next must exceed.
    """
    order, index = batch.sort_nodes(weight[:, None])[:, 0], torch.arange(k, device=weight.device)
    nodes = order[batch.offsets[:-1, None] + index]  # (graphs, k), the heaviest first
    heaviest, others = weight[nodes], batch.graphs.sum(weight[order] * (batch.local_index >= k))
    remaining = heaviest.flip(1).cumsum(1).flip(1) + others[:, None]
    is_oversized = heaviest * (k - index) > (1 + imbalance) * (1 + LOAD_RTOL) * remaining
    parts = is_oversized.long().cumprod(1) * (k - 1 - index)
    return torch.zeros_like(order).index_put_((nodes,), parts)

"""Better weights and further edges for a sparsifier, from its directions of largest error."""

from functools import partial

import torch
from torch import Tensor

from torchflow.electrical.sketch import sample_signed_currents
from torchflow.kernels import BoundKernel, Laplacian, Segments, chain_kernels
from torchflow.sparsifiers.degrees import bind_degree_scaling, bind_endpoint_gather
from torchflow.sparsifiers.forest import select_edges
from torchflow.sparsifiers.pencil import NUM_PROBES, Pencil, Reporter
from torchflow.sparsifiers.selection import select_largest

LEARNING_RATE = 0.35
RATE_DECAY = 0.8  # the fraction of the learning rate that is lost over all rounds
DEGREE_RATE = 0.1  # of the step towards the degrees, which cancels the noise from few probes
WARM_UP_STEPS = 3  # in which only the probes change
SMOOTHING = 0.3  # damps the step on edges with little energy under the probes
PROBABILITY_EXPONENT = 0.5  # a new edge's score is its gradient over its probability to this power


class EdgeReweighter:
    """Multiplicative updates of the factor on each kept edge's weight.

    The probe vectors x take power steps with A = L⁺ (L' - L), towards both ends of the spectrum.
    The gradient of their error in an edge is its weight times the product of its potential
    differences under x and under A x. A round costs one block solve.

    The kept edges occupy a fixed number of slots, so the rest of a round is replayed on CUDA. An
    empty slot repeats the first edge with the factor 0.

    Args:
        factor: (m,) the initial factors, which are 0 on the edges that are not kept.
        counts: (rounds, components) the number of edges after each round; the last adds none.
    """

    def __init__(
        self, pencil: Pencil, leverage: Tensor, probability: Tensor, factor: Tensor, counts: Tensor
    ) -> None:
        self._pencil, self._backend = pencil, pencil.select_backend(NUM_PROBES)
        self._leverage, self._inverse_probability = leverage, probability.double().reciprocal_()
        kept = factor.nonzero()[:, 0]
        self._additions = counts.diff(dim=0, prepend=pencil.edges.select(kept).count_items()[None])
        self._slot_counts = [len(kept), *counts.sum(1).tolist()]
        self._ids = torch.cat((kept, kept[:1].expand(self._slot_counts[-1] - len(kept))))
        self._factor = factor[self._ids]
        self._factor[len(kept) :] = 0
        self._sparse = select_edges(pencil.graph, self._ids)
        self._solver = pencil.get_probe_solver()
        self._currents, self._x = self._solver.b, self._solver.x
        self._previous_x = self._backend.allocate_buffer(self._x.shape, factor.dtype, factor.device)
        self._error = factor.new_empty(len(pencil.rank), NUM_PROBES)  # the norm of each A x
        self._score = torch.empty_like(probability)

    def run_rounds(self, seed: int, report: Reporter) -> Tensor:
        """Return the (m,) factors after all rounds."""
        graph, normalize = self._pencil.graph, self._bind_normalization()
        capture = partial(self._backend.capture_graph, device=graph.device)
        update = capture(chain_kernels([normalize, self._bind_update(), self._bind_scores()]))
        normalize, compute_currents = capture(normalize), capture(self._bind_currents())

        edges, root, columns = graph.edges, self._pencil.root_weight, range(NUM_PROBES)
        self._currents.copy_(sample_signed_currents(edges, root, graph.num_nodes, columns, seed))
        for _ in range(WARM_UP_STEPS):
            self._solver.solve(verify=True)
            normalize()
            compute_currents()
        for index in range(num_rounds := len(self._additions)):
            self._solver.solve(verify=False)
            update()
            if index + 1 < num_rounds:
                self._add_edges(index)
                compute_currents()
            report(index / num_rounds)
        return torch.zeros_like(graph.weight).index_add_(0, self._ids, self._factor)

    def _add_edges(self, round_index: int) -> None:
        start, stop = self._slot_counts[round_index : round_index + 2]
        if start < stop:
            counts = self._additions[round_index]
            added = select_largest(self._pencil.edges, self._score, counts, stop - start)
            self._ids[start:stop] = added
            torch.index_select(self._inverse_probability, 0, added, out=self._factor[start:stop])

    def _bind_currents(self) -> BoundKernel:
        """Load the slots' edges, and compute the currents (L' - L) x."""
        graph, sparse, ids = self._pencil.graph, self._sparse, self._ids
        new_weight, removed = torch.empty_like(sparse.weight), torch.empty_like(graph.weight)
        adjacency = graph.pattern.with_values(removed.new_empty(len(graph.pattern.edge)))
        matrix = Laplacian(adjacency, removed.new_zeros(graph.num_nodes))
        sources, targets = (*graph.edges, graph.weight), (*sparse.edges, sparse.weight)
        return chain_kernels(
            [
                *(
                    partial(torch.index_select, source, 0, ids, out=target)
                    for source, target in zip(sources, targets, strict=True)
                ),
                partial(torch.mul, sparse.weight, self._factor, out=new_weight),
                partial(removed.copy_, graph.weight),
                partial(removed.index_add_, 0, ids, new_weight, alpha=-1),
                partial(torch.index_select, removed, 0, graph.pattern.edge, out=adjacency.values),
                partial(self._previous_x.copy_, self._x),
                self._backend.bind_residual(
                    matrix, self._x, torch.zeros_like(self._x), self._currents
                ),
            ]
        )

    def _bind_normalization(self) -> BoundKernel:
        """Scale the potentials x of the currents to an energy of 1."""
        backend, (label, size), x = self._backend, self._pencil.nodes, self._x
        nodes = Segments(label.int(), size)  # as compiled for solves
        moments, affine = x.new_zeros(2, 2, nodes.size, NUM_PROBES)
        return chain_kernels(
            [
                partial(self._currents.mul_, x),
                backend.bind_moments(self._currents, nodes, moments),
                backend.bind_elementwise(_compute_norm, [moments[0]], (self._error, affine[0])),
                backend.bind_rescale(x, nodes, affine, x),
            ]
        )

    def _bind_update(self) -> BoundKernel:
        """Take a multiplicative step against each kept edge's gradient."""
        pencil, backend, sparse, factor = self._pencil, self._backend, self._sparse, self._factor
        previous, x, slots = self._previous_x, self._x, pencil.edges.select(self._ids)
        products, degree_rate = factor.new_empty(3, len(factor)), torch.empty_like(factor)
        leverage = self._leverage.new_empty(len(factor))
        rate = factor.new_full((1,), LEARNING_RATE)
        mean_error = factor.new_empty(slots.size)
        error, broadcast_error = slots.bind_broadcast(mean_error)
        smoothing, broadcast_smoothing = slots.bind_broadcast(
            SMOOTHING * NUM_PROBES / pencil.rank.double()
        )
        inputs = factor, sparse.weight, leverage, *products, error, smoothing, rate
        kernels = [partial(torch.index_select, self._leverage, 0, self._ids, out=leverage)]
        if slots.size > 1:
            label = pencil.edges.label
            kernels.append(partial(torch.index_select, label, 0, self._ids, out=slots.label))
        pairs = zip(((previous, x), (previous, previous), (x, x)), products, strict=True)
        return chain_kernels(
            [
                *kernels,
                *(backend.bind_edge_products(sparse.edges, *pair, out) for pair, out in pairs),
                partial(torch.mean, self._error, 1, out=mean_error),
                broadcast_error,
                broadcast_smoothing,
                backend.bind_elementwise(_update_factors, inputs, (factor, degree_rate)),
                bind_degree_scaling(sparse, pencil.degree, factor, degree_rate, backend),
                partial(rate.sub_, LEARNING_RATE * RATE_DECAY / len(self._additions)),
            ]
        )

    def _bind_scores(self) -> BoundKernel:
        """Score the edges that are not kept by their negative gradients."""
        backend, graph, score = self._backend, self._pencil.graph, self._score
        scale = self._inverse_probability.pow(PROBABILITY_EXPONENT).mul_(graph.weight).neg_()
        products, node_max = torch.empty_like(scale), score.new_empty(graph.num_nodes)
        endpoint_max, gather_max = bind_endpoint_gather(graph.edges, node_max)
        return chain_kernels(
            [
                backend.bind_edge_products(graph.edges, self._previous_x, self._x, products),
                backend.bind_elementwise(_compute_scores, (products, scale), [score]),
                partial(score.index_fill_, 0, self._ids, 0),
                node_max.zero_,
                *(partial(node_max.scatter_reduce_, 0, end, score, "amax") for end in graph.edges),
                gather_max,
                backend.bind_elementwise(_prioritize_best, (score, *endpoint_max), [score]),
            ]
        )


def _compute_norm(energy: Tensor) -> tuple[Tensor, Tensor]:
    norm = energy.clamp_min(1e-30).sqrt()
    return norm, 1 / norm


def _update_factors(
    factor: Tensor,
    weight: Tensor,
    leverage: Tensor,
    product: Tensor,
    previous_square: Tensor,
    square: Tensor,
    error: Tensor,
    smoothing: Tensor,
    rate: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the new factors, and the rates of their steps towards the degrees."""
    energy = weight * (previous_square + square) / 2 + leverage * smoothing
    step = -rate * error.clamp_max(1) * (weight * product) / energy
    return factor * step.exp(), DEGREE_RATE * (1 - leverage)


def _compute_scores(product: Tensor, scale: Tensor) -> tuple[Tensor]:
    return ((product * scale).clamp_min(1e-20),)


def _prioritize_best(score: Tensor, tail_max: Tensor, head_max: Tensor) -> tuple[Tensor]:
    """If a node lacks one edge, all of its edges score high, so only its best has priority."""
    return (torch.where(score == tail_max.maximum(head_max), score, 1e-9 * score),)

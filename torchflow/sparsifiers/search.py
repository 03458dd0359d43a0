"""Sampled sparsifiers, and the search for the smallest one that meets a given eps."""

from functools import cached_property, partial

import torch
from torch import Tensor

from torchflow.sparsifiers import sampling
from torchflow.sparsifiers.forest import find_min_forest
from torchflow.sparsifiers.pencil import Candidate, Pencil, Reporter
from torchflow.sparsifiers.reweighting import EdgeReweighter
from torchflow.validation import create_generator

MAX_TRIALS = 10  # each is one measurement, and adds to the probability of a wrong bound
SEARCH_RTOL = 0.01  # the search ends when twice this fraction of all edges may be surplus,
COMPONENT_RTOL = 0.1  # and at most this fraction of any one component's
OPERATION_BUDGET = 40_000_000  # reweighting rounds times the size of the graph
MIN_ROUNDS, MAX_ROUNDS = 6, 48
RESERVED_FRACTION = 0.2  # of the edges, which `MAX_ROUNDS` of reweighting select
GROWTH_FRACTION = 0.85  # of the rounds, in which edges are added


class Sampler:
    """Samples sparsifiers of one pencil. With `reweight`, they are balanced and improved."""

    def __init__(self, pencil: Pencil, generator: torch.Generator, *, reweight: bool) -> None:
        self.pencil, self.generator, self.reweight = pencil, generator, reweight
        self.leverage = pencil.compute_leverage().float().clamp_(1e-30, 1)

    @cached_property
    def _importance(self) -> sampling.EdgeImportance:
        return sampling.EdgeImportance(self.pencil, self.leverage)

    def sparsify_to_budget(self, counts: Tensor, report: Reporter) -> Candidate:
        """Return a sparsifier with at most `counts` edges in each component."""
        # With the same random numbers at every size, eps decreases smoothly with the size.
        generator = create_generator((self.generator.initial_seed() + 1) % 2**64, counts.device)
        pencil = self.pencil
        if self.reweight:
            factor = self._sample_and_reweight(counts, generator, report)
            if (is_tree := counts == pencil.rank).any():  # no other edge compensates for a poor one
                forest = find_min_forest(pencil.graph, -pencil.graph.weight)
                factor = torch.where(pencil.edges.broadcast(is_tree), forest, factor)
        else:
            factor = sampling.sample_with_replacement(pencil, self.leverage, counts, generator)
        report(0.8)
        return pencil.evaluate_factors(factor, self.generator)

    def _sample_and_reweight(
        self, counts: Tensor, generator: torch.Generator, report: Reporter
    ) -> Tensor:
        pencil = self.pencil
        round_cost = pencil.graph.num_edges + 4 * pencil.graph.num_nodes
        num_rounds = min(MAX_ROUNDS, OPERATION_BUDGET // round_cost) * pencil.is_solvable
        probability = self._importance.compute_probabilities(counts)
        if num_rounds < MIN_ROUNDS:
            return sampling.sample_degree_balanced(pencil, probability, counts, generator)
        variance = pencil.edges.sum(probability * (1 - probability))
        reserved = ((RESERVED_FRACTION * counts).minimum(variance) * num_rounds / MAX_ROUNDS).long()
        reserved = reserved.minimum(counts - pencil.rank)
        initial_counts = counts - reserved
        factor = sampling.sample_degree_balanced(
            pencil,
            self._importance.compute_probabilities(initial_counts),
            initial_counts,
            generator,
        )
        growth_rounds = int(GROWTH_FRACTION * num_rounds)
        remaining = (growth_rounds - 1 - torch.arange(num_rounds, device=counts.device)).clamp_min(
            0
        )
        schedule = counts - reserved * remaining[:, None] // growth_rounds
        reweighter = EdgeReweighter(pencil, self.leverage, probability, factor, schedule)
        return reweighter.run_rounds(
            generator.initial_seed(), lambda fraction: report(0.8 * fraction)
        )

    def sparsify_to_eps(self, eps: float, report: Reporter) -> Candidate:
        """Return the smallest sparsifier found for each component, at worst all of its edges."""
        pencil = self.pencil
        m, rank = pencil.edge_counts.double(), pencil.rank.double()
        best = Candidate(torch.ones_like(pencil.graph.weight), torch.zeros_like(m))
        low, high = rank - 1, m  # the largest edge count that failed, and the smallest that passed
        # With k of m edges, eps² is near a multiple of 1/k - 1/m: on an expander, of 1.6 rank.
        estimate = 1 / (eps**2 / (1.6 * rank) + 1 / m)
        for trial in range(MAX_TRIALS):
            counts = estimate.where((low < estimate) & (estimate < high), (low + high) / 2).round()
            counts = counts.clamp(low + 1, high - 1).maximum(rank)
            result = self.sparsify_to_budget(counts.long(), partial(_report_trial, report, trial))
            is_better = (result.eps <= eps) & (counts < high)
            best = best.replace_components(result, is_better, pencil.edges)
            low = torch.where(result.eps <= eps, low, counts.maximum(low))
            high = torch.where(is_better, counts, high)
            target_eps = (1 - SEARCH_RTOL / 2) * eps
            estimate = 1 / ((1 / counts - 1 / m) * (target_eps / result.eps) ** 2 + 1 / m)
            attainable = 1 / ((1 / high - 1 / m) * (eps / best.eps) ** 2 + 1 / m)
            surplus = high - attainable.nan_to_num(0).maximum(low + 1).minimum(high)
            is_close = surplus.sum() <= 2 * SEARCH_RTOL * high.sum()
            if is_close and (surplus <= COMPONENT_RTOL * high).all():
                break
        return best


def _report_trial(report: Reporter, trial: int, fraction: float) -> None:
    report(1 - 0.6 ** (trial + fraction))  # most searches need about four trials

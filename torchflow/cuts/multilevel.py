"""Multilevel bisection: spectral cuts of the coarsest graphs, refined at each finer level."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from torchflow.cuts import compiled_search
from torchflow.cuts._numba.clustering import MAX_COARSEST_NODES
from torchflow.cuts._numba.fm_refinement import IMBALANCE_COST
from torchflow.cuts._numba.sweeps import MIN_DEGREE_SKEW
from torchflow.cuts.bisection_problem import BisectionProblem, Cuts
from torchflow.cuts.coarsening import coarsen_problem, relax_balance
from torchflow.cuts.compiled_search import Bands, JobConfig
from torchflow.cuts.flow_refinement import refine_by_flow
from torchflow.cuts.sequential_refinement import refine_sequentially
from torchflow.cuts.spectral import Walk, find_spectral_cuts
from torchflow.cuts.subset_sum import pack_components, pack_nodes
from torchflow.cuts.synchronous_refinement import refine_synchronously
from torchflow.dispatch import Target
from torchflow.progress import Callback, Progress
from torchflow.validation import check_choice

Effort = Literal["fast", "strong"]
LARGE_ENTRY_COUNT = 1_200_000  # from which the finest levels take nearly all of the time
MAX_ENUMERATION_SIZE = 2**18  # nodes times cuts, up to which all cuts are evaluated
NUM_PARENTS = 3  # of a recombination
MAX_COARSENING_RATIO = 0.8  # a recombination stops at a level that keeps this fraction of the nodes
MAX_JOB_ENTRIES = LARGE_ENTRY_COUNT  # the compiled searches share the levels above this size
FAST_BANDS, STRONG_BANDS = ((10, 1.0),), ((16, 2.0), (8, 0.0))


@dataclass(frozen=True)
class SearchConfig:
    """The parameters of one `effort`. Counts are listed by depth, from the finest level."""

    copy_counts: tuple[int, ...]  # independent coarsenings of successive levels
    cut_counts: tuple[int, ...]  # cuts that a level refines; the last entry repeats
    flow_counts: tuple[int, ...]  # cuts that get flow refinement; deeper levels get none
    bands: Bands = FAST_BANDS
    num_cycles: int = 0  # of recombination
    # Limits a level's entries times its cuts, relative to the finest level's entries. Copies that
    # would exceed it are made at a coarser level.
    budget: float = math.inf


# For small graphs, and for large ones. On the CPU, compiled searches replace the levels that fit.
CPU_CONFIGS = {
    "fast": (
        SearchConfig((1, 2, 2), (2, 4, 8, 16), (1,)),
        SearchConfig((), (1, 2), (1,), budget=1),
    ),
    "strong": (
        SearchConfig((3, 2, 2), (6, 12, 24), (3, 3), STRONG_BANDS, num_cycles=2),
        SearchConfig((), (4,), (2, 2), STRONG_BANDS, num_cycles=1),
    ),
}
COMPILED_CONFIGS = {  # the number of searches of a graph, and the parameters of each
    "fast": (2, JobConfig((1, 1, 1, 4), (1, 1, 1, 4), (1, 0), FAST_BANDS, max_moves=50)),
    "strong": (4, JobConfig((1, 2, 8), (2, 4, 8), (1, 1, 0), STRONG_BANDS, budget=4.0)),
}
# Further candidates cost an accelerator little, and a flow costs it thousands of launches.
ACCELERATOR_CONFIGS = {
    "fast": (
        SearchConfig((2, 2, 2, 2), (8, 16, 32, 64), ()),
        SearchConfig((2, 2, 2, 2), (4, 8, 16, 32, 64), (), budget=2),
    ),
    "strong": (
        SearchConfig((4, 2, 2, 2), (16, 32, 64, 128), (3,), STRONG_BANDS, num_cycles=2),
        SearchConfig((2, 2, 2), (4, 8, 16), (2, 2), STRONG_BANDS, num_cycles=1, budget=8),
    ),
}


@dataclass
class MultilevelBisector:
    """The multilevel search. It reports fractions within `progress_range` to `callback`."""

    effort: Effort
    walk: Walk
    generator: torch.Generator
    callback: Callback | None = None
    progress_range: tuple[float, float] = (0.0, 1.0)
    search_fraction: float = 1.0  # of the compiled searches of each graph
    step_count: int = 0
    config: SearchConfig = field(init=False)
    _allows_small_side: bool = field(init=False)
    _is_connected: bool = field(init=False)  # whether all graphs are known to be

    def __post_init__(self) -> None:
        check_choice(self.effort, "effort", Effort)
        check_choice(self.walk, "walk", Walk)

    def bisect_graphs(self, problem: BisectionProblem, *, require_balance: bool = True) -> Tensor:
        """Return the (n,) side of a balanced cut of each graph.

        Without one, raise `UnbalancedError` if `require_balance`, or return the nearest cut found.
        """
        num_entries, graphs = problem.adjacency.num_entries + 1, problem.graphs
        configs = CPU_CONFIGS if problem.target.is_cpu else ACCELERATOR_CONFIGS
        config = self.config = configs[self.effort][num_entries >= LARGE_ENTRY_COUNT]
        self._is_connected = False
        if problem.has_at_most((MAX_ENUMERATION_SIZE // problem.num_nodes).bit_length() - 1):
            bitmasks = torch.arange(1 << int(problem.node_counts.max()), device=graphs.label.device)
            cuts = problem.evaluate_cuts((bitmasks >> problem.local_index[:, None]) & 1 == 1)
        else:
            cuts = self._run_v_cycle(problem, 0, config.copy_counts, config.budget * num_entries)
            for cycle in range(config.num_cycles):
                cuts = self._recombine_cuts(problem, cuts.select_cheapest(graphs, NUM_PARENTS).side)
                self._report_progress((cycle + 2) / (config.num_cycles + 1))
        cuts = cuts.select_cheapest(graphs, 1)
        side, cost = cuts.side[:, 0], cuts.cost[:, 0]
        if require_balance and (is_unbalanced := cost >= IMBALANCE_COST).any():
            side = pack_nodes(problem, side, is_unbalanced)
            side = self._refine_cuts(problem, side[:, None]).side[:, 0]
        self._report_progress(1.0)
        return side if self._is_connected else pack_components(problem, side, cost > 0)

    def improve_cuts(self, problem: BisectionProblem, side: Tensor) -> Tensor:
        """Return cuts at least as cheap as the (n,) `side`, without coarsening.

        It uses the `config` that the last `bisect_graphs` selected.
        """
        return self._refine_cuts(problem, side[:, None], any(self.config.flow_counts)).side[:, 0]

    def _run_v_cycle(
        self, problem: BisectionProblem, depth: int, copy_counts: tuple[int, ...], budget: float
    ) -> Cuts:
        """Return refined cuts of the level `depth`. `budget` limits its entries times its cuts."""
        config, relaxed = self.config, relax_balance(problem) if depth else problem
        if problem.target is Target.CPU_COMPILED and _fits_in_jobs(problem):
            num_searches, job_config = COMPILED_CONFIGS[self.effort]
            num_searches = math.ceil(num_searches * self.search_fraction)
            options = job_config, num_searches, self.walk, self.generator
            cuts, self._is_connected = compiled_search.search_cuts(relaxed, *options)
            return cuts
        if not depth:  # only a small side can be one node of a coarse level
            is_small = 4 * problem.min_side_weight[:, 1] < problem.total_weight
            self._allows_small_side = bool(is_small.any())
        if problem.has_at_most(MAX_COARSEST_NODES):
            side = find_spectral_cuts(relaxed, self.walk, self.generator)
        else:
            max_cuts, num_copies = budget / (problem.adjacency.num_entries + 1), 1
            if copy_counts and max_cuts >= 2 * copy_counts[0]:
                num_copies, copy_counts = copy_counts[0], copy_counts[1:]
            num_cuts = int(min(max_cuts, config.cut_counts[min(depth, len(config.cut_counts) - 1)]))
            coarse, label = coarsen_problem(problem.repeat_graphs(num_copies), self.generator)
            cuts = self._run_v_cycle(coarse, depth + 1, copy_counts, budget)
            cuts = cuts.select_cheapest(coarse.graphs, max(1, num_cuts // num_copies))
            side = cuts.side.index_select(0, label)
            side = side if num_copies == 1 else torch.cat(side.chunk(num_copies), 1)
        if depth < 2:
            side = _append_core_cut(problem, side)
        if depth == 0 or self._allows_small_side:
            side = _append_singleton_cut(relaxed, side)
        if depth >= len(config.flow_counts):
            cuts = self._refine_cuts(relaxed, side)
        else:
            if side.shape[1] > (num_flows := config.flow_counts[depth]):
                cuts = self._refine_cuts(relaxed, side)
                side = cuts.select_cheapest(problem.graphs, num_flows).side
            cuts = self._refine_cuts(relaxed, side, uses_flows=True)
        self._report_progress(0.6**depth / (config.num_cycles + 1))
        return cuts

    def _recombine_cuts(self, problem: BisectionProblem, side: Tensor) -> Cuts:
        """Refine the cuts `side` on a new hierarchy that contracts no edge of any of them."""
        constraint = (side << torch.arange(side.shape[1], device=side.device)).sum(1)
        coarse, label = coarsen_problem(problem, self.generator, constraint)
        if coarse.num_nodes < MAX_COARSENING_RATIO * problem.num_nodes:
            coarse_side = side.new_empty(coarse.num_nodes, side.shape[1]).index_put_((label,), side)
            side = self._recombine_cuts(coarse, coarse_side).side.index_select(0, label)
        return self._refine_cuts(problem, side)

    def _refine_cuts(
        self, problem: BisectionProblem, side: Tensor, uses_flows: bool = False
    ) -> Cuts:
        """Return cuts that cost at most as much as the (n, k) `side`, balanced if moves suffice."""
        bands, generator = self.config.bands if uses_flows else (), self.generator
        if problem.target is Target.CPU_COMPILED:
            job_config = COMPILED_CONFIGS[self.effort][1]._replace(bands=bands)
            return compiled_search.improve_cuts(problem, side, job_config, generator)
        refine = refine_sequentially if problem.target.is_cpu else refine_synchronously
        cuts = refine(problem, side, generator)
        for hops, stretch in bands:
            side = refine_by_flow(problem, cuts.side, hops, stretch)
            if not torch.equal(side, cuts.side):
                cuts = cuts.keep_cheaper(refine(problem, side, generator), problem.graphs)
        return cuts

    def _report_progress(self, fraction: float) -> None:
        self.step_count += 1
        if self.callback:
            start, stop = self.progress_range
            self.callback(Progress(self.step_count, start + fraction * (stop - start)))


def _fits_in_jobs(problem: BisectionProblem) -> bool:
    matrix = problem.adjacency
    if matrix.num_entries + matrix.num_rows <= MAX_JOB_ENTRIES:
        return True
    return bool((matrix.indptr[problem.offsets] + problem.offsets).diff().max() <= MAX_JOB_ENTRIES)


def _append_core_cut(problem: BisectionProblem, side: Tensor) -> Tensor:
    """If degrees are skewed, append the cut between the nodes of high degree and the others."""
    graphs, total = problem.graphs, problem.total_weight
    density = problem.degree / problem.node_weight
    if not (graphs.max(density) * total > MIN_DEGREE_SKEW * graphs.sum(problem.degree)).any():
        return side
    order = problem.sort_nodes(density.nan_to_num_(0)[:, None])
    max_weight = graphs.broadcast(total[:, None] - problem.min_side_weight[:, :1])
    is_core = problem.compute_prefix_sums(problem.node_weight[order]) <= max_weight
    return torch.cat([side, torch.empty_like(is_core).scatter_(0, order, is_core)], 1)


def _append_singleton_cut(problem: BisectionProblem, side: Tensor) -> Tensor:
    """If one node can be a side, append the best such cut, which coarse levels do not contain."""
    weight, graphs = problem.node_weight, problem.graphs
    if not (graphs.max(weight) >= problem.min_side_weight[:, 1]).any():
        return side
    cost = problem.compute_cost(problem.degree[:, None], weight[:, None], graphs.label)
    index = torch.arange(problem.num_nodes, device=side.device)[:, None]
    return torch.cat([side, index == problem.broadcast_argmin(cost)], 1)

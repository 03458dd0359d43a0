"""Runs the compiled multilevel search on the CPU, with graphs and candidate cuts on the threads."""

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchflow.cuts._numba import primitives
from torchflow.cuts._numba.fm_refinement import MAX_MOVES, CutBatch
from torchflow.cuts._numba.primitives import CsrArrays
from torchflow.cuts.bisection_problem import BisectionProblem, Cuts
from torchflow.cuts.sequential_refinement import create_cut_batch, view_cuts
from torchflow.cuts.spectral import LAZY_STEPS, Walk
from torchflow.jit.thread_pool import run_interruptibly
from torchflow.jit.tiered_jit import parallel_for

SEARCH_COST = 40  # per matrix entry and job, in entries of a sparse product
MIN_INTERRUPTIBLE_ENTRIES = 1_000_000  # a smaller matrix is searched too quickly for Ctrl-C
MIN_LONG_PASS_ENTRIES = 300_000  # per graph, from which MAX_MOVES cost little beside coarsening
MEAN_WALK_LENGTH = LAZY_STEPS

type Bands = tuple[tuple[int, float], ...]  # `hops` and `stretch` of each flow


class JobConfig(NamedTuple):
    """The parameters of one job, as `SearchPlan` describes them."""

    copy_counts: tuple[int, ...] = ()
    cut_counts: tuple[int, ...] = ()
    flow_counts: tuple[int, ...] = (1, 0)
    bands: Bands = ()
    budget: float = 1.0
    max_moves: int = MAX_MOVES


def search_cuts(
    problem: BisectionProblem,
    config: JobConfig,
    num_searches: int,
    walk: Walk,
    generator: torch.Generator,
) -> tuple[Cuts, bool]:
    """Return the best cuts of `num_searches` searches, and whether every graph is connected."""
    sides = np.empty((num_searches, problem.num_nodes), bool)
    return _run_jobs(problem, sides, config, walk, generator)


def improve_cuts(
    problem: BisectionProblem, side: Tensor, config: JobConfig, generator: torch.Generator
) -> Cuts:
    """Refine each column of `side` by moves, and then by a flow in each of `config.bands`."""
    config = config._replace(copy_counts=())
    return _run_jobs(problem, side.numpy().T.copy(), config, "heat", generator)[0]


def _run_jobs(
    problem: BisectionProblem,
    sides: np.ndarray,
    config: JobConfig,
    walk: Walk,
    generator: torch.Generator,
) -> tuple[Cuts, bool]:
    from torchflow.cuts._numba.search import run_searches

    matrix = primitives.view_csr(problem.adjacency)
    batch = create_cut_batch(problem, sides, generator)
    if len(matrix.indices) >= MIN_LONG_PASS_ENTRIES * problem.graphs.size:
        config = config._replace(max_moves=MAX_MOVES)
    cancel_flag, is_connected = np.zeros(1, bool), np.zeros(len(batch.cost), bool)
    arguments = matrix, batch, _create_plan(config, walk), cancel_flag, is_connected
    operation_count = SEARCH_COST * len(sides) * (len(matrix.indices) + problem.num_nodes)
    if len(matrix.indices) < MIN_INTERRUPTIBLE_ENTRIES:
        ranges = _split_jobs(matrix, batch, operation_count, problem.element_count)
        run_searches.bind(ranges, arguments, ())()
    else:

        def run_range(_: None, start: int, stop: int) -> None:
            run_searches.bind(np.array([[start, stop]], np.uint64), arguments, ())()

        run = partial(parallel_for, run_range, lambda: None, len(batch.cost), operation_count)
        run_interruptibly(run, cancel_flag)
    return view_cuts(batch), bool(is_connected.all())


def _split_jobs(
    matrix: CsrArrays, batch: CutBatch, operation_count: int, element_count: int
) -> np.ndarray:
    """Return a range of jobs for each thread, of about equal cost."""
    from torchflow.jit.openmp import get_thread_count
    from torchflow.kernels._numba.launch import bounds_to_ranges

    job_count, offsets = len(batch.cost), batch.offsets
    thread_count = min(job_count, get_thread_count(operation_count, element_count))
    if thread_count == job_count:
        return bounds_to_ranges(range(job_count + 1))
    job_costs = np.diff(matrix.indptr[offsets] + offsets).repeat(job_count // (len(offsets) - 1))
    midpoints = job_costs.cumsum() - job_costs / 2
    shares = np.arange(thread_count + 1) * (job_costs.sum() / thread_count)
    return bounds_to_ranges(midpoints.searchsorted(shares))


@cache
def _create_plan(config: JobConfig, walk: Walk) -> tuple:
    from torchflow.cuts._numba.search import SearchPlan

    copies, cuts, flows = (np.array(each, np.int64) for each in config[:3])
    bands, walk_weights = np.array(config.bands, float).reshape(-1, 2), _compute_walk_weights(walk)
    return SearchPlan(copies, cuts, flows, bands, config.budget, config.max_moves, walk_weights)


def _compute_walk_weights(walk: Walk) -> np.ndarray:
    """Return the distribution of the length of `walk`, truncated at twice its mean."""
    mean, lengths = MEAN_WALK_LENGTH, range(2 * MEAN_WALK_LENGTH + 1)
    weights = {
        "heat": [mean**k / math.factorial(k) for k in lengths],
        "lazy": [math.comb(2 * mean, k) for k in lengths],
        "pagerank": [(mean / (1 + mean)) ** k for k in lengths],
    }[walk]
    return np.array(weights) / sum(weights)

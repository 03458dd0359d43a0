"""Fiduccia-Mattheyses refinement of small graphs on the CPU, and its views of the tensors."""

import numpy as np
import torch
from torch import Tensor

from torchflow.cuts._numba import fm_refinement, primitives
from torchflow.cuts._numba.fm_refinement import CutBatch
from torchflow.cuts.bisection_problem import BisectionProblem, Cuts
from torchflow.jit.tiered_jit import TieredFunction

_refine_batch = TieredFunction(fm_refinement.refine_batch, primitives)


def refine_sequentially(
    problem: BisectionProblem, side: Tensor, generator: torch.Generator
) -> Cuts:
    """Refine the columns of the (n, k) `side` in turn, without waiting for the JIT."""
    batch = create_cut_batch(problem, side.numpy().T.copy(), generator)
    workspace = fm_refinement.create_workspace(len(side), np.zeros(1, bool))
    refine = _refine_batch.select_implementation(problem.element_count)
    refine(primitives.view_csr(problem.adjacency), batch, workspace)
    return view_cuts(batch)


def create_cut_batch(
    problem: BisectionProblem, sides: np.ndarray, generator: torch.Generator
) -> CutBatch:
    """Return the kernels' view of `problem` and of the contiguous (k, n) booleans `sides`."""
    return CutBatch(
        problem.node_weight.contiguous().numpy(),
        problem.offsets.numpy().astype(np.uint32),
        problem.min_side_weight.contiguous().numpy(),
        problem.is_ratio_cut,
        sides.view(np.uint8).ravel(),
        np.empty(problem.graphs.size * len(sides)),
        primitives.draw_seed(generator),
    )


def view_cuts(batch: CutBatch) -> Cuts:
    sides = batch.sides.view(bool).reshape(-1, len(batch.node_weight))
    return Cuts(torch.from_numpy(sides.T), torch.from_numpy(batch.cost.reshape(-1, len(sides))))

"""Whether a graph is so well connected that smoothing alone is a safe preconditioner.

Coarse levels of an expander keep most of its edges and add little. But without them, neither the
residual nor the estimate of the error shows an error across a bottleneck.
"""

import math

import torch

from torchflow.kernels import Backend, Csr
from torchflow.linalg.cg import TYPICAL_RATE, BlockCG
from torchflow.linalg.null_space import NullSpace, create_noise

PROBE_TOLERANCE = 0.003  # about the probability that a normal vector has a smaller coefficient
MAX_PROBE_RATE = 0.6  # the largest ratio of successive residual norms


def has_no_bottleneck(cg: BlockCG, null_space: NullSpace, backend: Backend) -> bool:
    """Return whether one column of CG reduces noise steadily to below its part in any slow mode."""
    noise = create_noise(len(cg.rhs), cg.rhs.device)
    null_space.bind_projection(noise, None, cg.rhs, backend)()
    cg.start()
    cg.goals[3] = PROBE_TOLERANCE
    previous = math.inf
    while True:
        estimate = math.log(PROBE_TOLERANCE / min(previous, len(noise) ** 0.5), TYPICAL_RATE)
        recent = noise.new_empty(min(cg.check_interval, math.ceil(estimate)))
        for entry in recent.split(1):
            cg.iterate()
            cg.compute_residual_norms(out=entry)
        for norm in recent.tolist():
            if not norm < MAX_PROBE_RATE * previous:
                return False
            if norm <= PROBE_TOLERANCE:
                return True
            previous = norm


def is_rapidly_mixing(
    adjacency: Csr,
    backend: Backend,
    start_count: int = 8,
    walk_count: int = 128,
    step_count: int = 10,
) -> bool:
    """Return whether short random walks from one node rarely end at the same node."""
    if not adjacency.num_entries:
        return False
    device = adjacency.indptr.device
    generator = torch.Generator(device).manual_seed(0)
    draws = torch.randint(
        2**31 - 1, (step_count + 1, start_count, walk_count), generator=generator, device=device
    )
    gaps = backend.walk_randomly(adjacency, draws).sort(1).values.diff(dim=1)
    return gaps.numel() - int(gaps.count_nonzero()) < 0.05 * start_count * walk_count

"""The parallel, width-independent multiplicative algorithm for packing and covering."""

from collections.abc import Iterator
from itertools import count

import torch

from torchflow.certificate import compute_relative_gap
from torchflow.lp.program import CoveringProgram, Iterate, divide_or_zero
from torchflow.online import Entropy, MultiplicativeWeights, Simplex
from torchflow.online.stopping import CHECK_INTERVAL

MOMENTUM = 0.9
AVERAGING_FACTOR = 10  # the averages span about the last tenth of the steps
ZERO_WEIGHT_LOSS = 1e4  # exp(-ZERO_WEIGHT_LOSS) underflows to 0


def iterate_mwu(program: CoveringProgram) -> Iterator[Iterate]:
    """Yield iterates of Luby and Nisan's scheme, in Allen-Zhu and Orecchia's form with momentum.

    x is proportional to a softmax of the column loads at temperature μ. Then every y_i is
    multiplied by about 1 + μ (1 - coverage_i), truncated. No load changes by more than a few μ for
    any A, so the step count is independent of the width. μ decreases with the gap.
    """
    (m, n), b, c = program.A.shape, program.b, program.c
    initial_y = program.create_initial_packing()
    lower = (b * initial_y).sum(0)
    upper = torch.full_like(lower, torch.inf)
    temperature = torch.full_like(lower, 0.2)
    column_regularizer = Entropy(Simplex(n))
    row_learner = MultiplicativeWeights(
        m, eta=1.0, batch=len(lower), device=b.device, dtype=b.dtype
    )
    row_learner.update(-divide_or_zero(b * initial_y, lower).log().clamp_min(-ZERO_WEIGHT_LOSS))
    velocity, mean_x, mean_y = torch.zeros_like(b), torch.zeros_like(c), torch.zeros_like(b)
    cover, packing = torch.empty_like(c), torch.empty_like(b)
    repair_cover = program.bind_cover_repair(mean_x, cover, scratch=packing)
    repair_packing = program.bind_packing_repair(mean_y, packing, scratch=torch.empty_like(c))
    for step in count(1):
        row_learner.hint(-MOMENTUM * velocity)
        y = lower * row_learner.play() * program.inverse_demand
        load = program.compute_load(y)
        column_weights = column_regularizer.argmin(-load, temperature)
        mean_load = (column_weights * load).sum(0)
        x = divide_or_zero(lower, mean_load) * column_weights * program.inverse_cost
        deficit = (1 - program.compute_coverage(x)).clamp_min(-1)
        velocity = MOMENTUM * velocity + temperature * deficit
        # Stop decreasing a negligible y_i, so that it can increase again in few steps.
        velocity.masked_fill_((b == 0) | ((y < 0.1 * temperature * initial_y) & (velocity < 0)), 0)
        row_learner.update(-velocity)
        # The iterates may oscillate, but their recent averages converge.
        mean_x.lerp_(x, AVERAGING_FACTOR / (step + AVERAGING_FACTOR))
        mean_y.lerp_(y, AVERAGING_FACTOR / (step + AVERAGING_FACTOR))
        if step % CHECK_INTERVAL == 0:
            repair_cover()
            repair_packing()
            yield step, cover, packing
            upper, lower = upper.minimum((c * cover).sum(0)), lower.maximum((b * packing).sum(0))
            # Keep the relative error of the softmax to a fraction of the gap.
            gap = compute_relative_gap(upper, lower)
            softmax_error = 1 - divide_or_zero(mean_load, load.amax(0))
            decay = (0.5 * gap / softmax_error.clamp_min(1e-300)).clamp(0.9, 1)
            temperature = (temperature * decay).minimum(0.3 * gap).clamp_min(1e-12)

"""The best feasible cover and packing among the repaired iterates of a method."""

import math
from functools import partial

import torch
from torch import Tensor

from torchflow.certificate import compute_relative_gap
from torchflow.kernels import BoundKernel, chain_kernels
from torchflow.lp.program import CoveringProgram


class BestSolutions:
    """`update` repairs the buffers `x` and `y`, and keeps each program's results if they improve.

    Attributes:
        cover, packing: the best x and y.
        cover_cost, packing_value: their (k,) objectives.
        max_gap: the largest relative gap between those, of shape ().
    """

    def __init__(self, program: CoveringProgram, x: Tensor, y: Tensor) -> None:
        b, c, bind = program.b, program.c, program.backend.bind_elementwise
        self.cover, self.packing = torch.zeros_like(c), torch.zeros_like(b)
        cover, column_terms = c.new_empty(2, *c.shape)
        packing, row_terms = b.new_empty(2, *b.shape)
        self.cover_cost, self.packing_value, cost, value, gap = b.new_zeros(5, b.shape[1])
        self.cover_cost.fill_(math.inf)
        self.max_gap, best_scores = b.new_empty(()), (self.cover_cost, self.packing_value)
        steps: list[BoundKernel] = [
            program.bind_cover_repair(x, cover, row_terms),
            program.bind_packing_repair(y, packing, column_terms),
            partial(torch.mul, c, cover, out=column_terms),
            partial(torch.sum, column_terms, 0, out=cost),
            partial(torch.mul, b, packing, out=row_terms),
            partial(torch.sum, row_terms, 0, out=value),
            bind(_select_if_less, [cost, self.cover_cost, cover, self.cover], [self.cover]),
            bind(
                _select_if_less, [self.packing_value, value, packing, self.packing], [self.packing]
            ),
            bind(_update_scores, [cost, value, *best_scores], [*best_scores, gap]),
            partial(torch.amax, gap, 0, out=self.max_gap),
        ]
        self.update = program.backend.capture_graph(chain_kernels(steps), b.device)


def _select_if_less(first: Tensor, second: Tensor, new: Tensor, old: Tensor) -> tuple[Tensor]:
    return (torch.where(first < second, new, old),)


def _update_scores(
    cost: Tensor, value: Tensor, best_cost: Tensor, best_value: Tensor
) -> tuple[Tensor, ...]:
    best_cost, best_value = cost.fmin(best_cost), value.fmax(best_value)
    return best_cost, best_value, compute_relative_gap(best_cost, best_value)

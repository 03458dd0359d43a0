"""The restarted primal-dual hybrid gradient method (PDHG) for covering programs."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from torchflow.kernels import BoundKernel, chain_kernels
from torchflow.lp.pdhg_step import PdhgIterate, bind_pdhg_step
from torchflow.lp.program import CoveringProgram, Iterate, divide_or_zero

FIRST_EPOCH_LENGTH, EPOCH_GROWTH = 16.0, 1.5
BLOCK_STEPS = 4  # steps in one CUDA graph, and between two iterates


def iterate_pdhg(program: CoveringProgram, max_steps: int) -> Iterator[Iterate]:
    """Yield every few iterates, and that of `max_steps`, in buffers that the next step overwrites.

    This is Chambolle and Pock's iteration, reflected and anchored at the start of the epoch as in
    Halpern's method. Each epoch recomputes a diagonal preconditioner from x and y, so that a
    variable's step is proportional to its value and those at 0 do not limit the other steps.
    """
    A, At, b, c, backend = program.A, program.At, program.b, program.c, program.backend
    initial_y = program.create_initial_packing()
    column_weight = At @ initial_y
    (x,) = backend.apply_elementwise(_compute_initial_x, column_weight, program.inverse_cost)
    for _ in range(2):
        (scale,) = backend.apply_elementwise(_invert_coverage, A @ x, program.inverse_demand)
        x *= At.compute_row_max(scale)

    primal, dual = (
        PdhgIterate.allocate_buffers(x, c),
        PdhgIterate.allocate_buffers(initial_y.clone(), b),
    )
    anchor_weights = x.new_empty(BLOCK_STEPS, 1)
    anchor_offsets = torch.arange(2, 2 + BLOCK_STEPS, dtype=x.dtype, device=x.device)[:, None]
    steps = [
        chain_kernels(
            [
                bind_pdhg_step(At.csr, dual.point, primal, weight),
                bind_pdhg_step(A.csr, primal.reflected, dual, weight),
            ]
        )
        for weight in anchor_weights
    ]
    divisors = torch.empty_like(anchor_offsets)
    set_weights = backend.bind_elementwise(_advance_anchor, [divisors], [anchor_weights, divisors])
    run_block = backend.capture_graph(chain_kernels([set_weights, *steps]), x.device)
    restart: list[BoundKernel] = [
        _bind_restart(program, primal, dual, initial_y, column_weight),
        partial(divisors.copy_, anchor_offsets),
    ]
    start_epoch = backend.capture_graph(chain_kernels(restart), x.device)

    step, epoch_length = 0, FIRST_EPOCH_LENGTH
    while step < max_steps:
        start_epoch()
        for _ in range(round(epoch_length / BLOCK_STEPS)):
            if step + BLOCK_STEPS <= max_steps:
                run_block()
            else:
                chain_kernels([set_weights, *steps[: max_steps - step]])()
            step = min(step + BLOCK_STEPS, max_steps)
            yield step, primal.projected, dual.projected
        epoch_length *= EPOCH_GROWTH


def _bind_restart(
    program: CoveringProgram,
    primal: PdhgIterate,
    dual: PdhgIterate,
    initial_y: Tensor,
    column_weight: Tensor,
) -> BoundKernel:
    """Anchor both variables at their projected values, and set their step sizes.

    Positive scalings u and v give step sizes that are stable for any A ≥ 0, by Schur's test.
    """
    A, At, bind, x, y = (
        program.A,
        program.At,
        program.bind_product,
        primal.projected,
        dual.projected,
    )
    base_x, u, v = primal.step_size, primal.reflected, dual.reflected  # all are overwritten later
    row_scale = initial_y, program.inverse_demand
    return chain_kernels(
        [
            bind(At, y, _compute_base_x, [program.inverse_cost], base_x),
            bind(A, base_x, _weigh_coverage, row_scale, v),
            bind(At, v, _compute_primal_scaling, [x, base_x, column_weight], u),
            bind(A, x, _compute_dual_scaling, [y, *row_scale], v),
            bind(At, v, _compute_primal_step_size, [u], primal.step_size),
            bind(A, u, _compute_dual_step_size, [v], dual.step_size),
            *(
                partial(buffer.copy_, each.projected)
                for each in (primal, dual)
                for buffer in (each.point, each.anchor)
            ),
        ]
    )


def _advance_anchor(divisor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the anchor's weight in a step of this block, and its divisor in the next block."""
    return divisor.reciprocal(), divisor + BLOCK_STEPS


def _compute_tightness(utilization: Tensor) -> Tensor:
    """Return about 1 for a tight constraint, and a small positive value for one with slack."""
    utilization = utilization.clamp_max(1)
    return (utilization * utilization).mul_(utilization).add_(1e-3)


# Each formula takes a sparse product first.


def _compute_base_x(product: Tensor, inverse_cost: Tensor) -> tuple[Tensor]:
    return (_compute_tightness(product * inverse_cost).mul_(inverse_cost),)


def _compute_initial_x(product: Tensor, inverse_cost: Tensor) -> tuple[Tensor]:
    return (torch.where(product > 0, *_compute_base_x(product, inverse_cost), 0),)


def _invert_coverage(product: Tensor, inverse_demand: Tensor) -> tuple[Tensor]:
    return (divide_or_zero(1, product * inverse_demand),)


def _weigh_coverage(product: Tensor, initial_y: Tensor, inverse_demand: Tensor) -> tuple[Tensor]:
    return (product.mul_(inverse_demand).mul_(initial_y),)


def _compute_primal_scaling(
    congestion: Tensor, x: Tensor, base_x: Tensor, column_weight: Tensor
) -> tuple[Tensor]:
    return (x.addcmul(base_x, divide_or_zero(column_weight, congestion)),)


def _compute_dual_scaling(
    product: Tensor, y: Tensor, initial_y: Tensor, inverse_demand: Tensor
) -> tuple[Tensor]:
    return (y.addcmul(initial_y, _compute_tightness(product.mul_(inverse_demand).reciprocal_())),)


def _compute_primal_step_size(product: Tensor, u: Tensor) -> tuple[Tensor]:
    return (divide_or_zero(u, product),)


def _compute_dual_step_size(product: Tensor, v: Tensor) -> tuple[Tensor]:
    return (divide_or_zero(-v, product),)

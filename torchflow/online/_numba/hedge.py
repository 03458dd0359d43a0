"""One round of a batch of multiplicative-weights learners, in one pass over memory.

The tensor implementation is `FollowTheRegularizedLeader` with the `Entropy` regularizer.
"""

import math
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

from torchflow.jit.openmp import ParallelKernel, get_thread_count
from torchflow.kernels._numba.launch import bind_kernel, bounds_to_ranges

BLOCK_SIZE = 1024  # learners whose running sums stay in the first-level cache
ENTRY_COST = 3  # of one loss entry, in entries of a sparse product


def _compute_taylor_coefficients(degree: int, dtype: type) -> tuple[Any, ...]:
    """Return the Taylor coefficients of 2**x, highest power first."""
    return tuple(dtype(math.log(2) ** j / math.factorial(j)) for j in range(degree, -1, -1))


# Exact to rounding for |x| ≤ 1/2. Numba does not vectorize its own exp.
EXP2_COEFFICIENTS = {
    torch.float32: _compute_taylor_coefficients(7, np.float32),
    torch.float64: _compute_taylor_coefficients(13, np.float64),
}


def run_hedge_round(
    point: Tensor,
    loss: Tensor,
    sums: tuple[Tensor, ...],
    eta: Tensor,
    width: Tensor | None,
    growth: float,
) -> tuple[Tensor, Tensor]:
    """Return the next (n, k) point and the next η, which grows by `growth` * the stability term.

    Updates the float64 `sums` in place: the total loss, the cumulative cost and the stability term.
    """
    point, loss = point.contiguous(), loss.contiguous()
    out, eta = torch.empty_like(point), eta.clone()
    min_loss_norm = np.empty(0) if width is None else width.numpy()
    thread_count = get_thread_count(ENTRY_COST * out.numel(), out.numel())
    ranges = bounds_to_ranges(len(eta) * i // thread_count for i in range(thread_count + 1))
    bind_kernel(
        _update_learners,
        ranges,
        point,
        loss,
        *sums,
        eta,
        out,
        min_loss_norm,
        growth,
        EXP2_COEFFICIENTS[out.dtype],
    )()
    return out, eta


@ParallelKernel
def _update_learners(
    point: Any,
    loss: Any,
    total_loss: Any,
    total_cost: Any,
    stability_term: Any,
    eta: Any,
    out: Any,
    width: Any,
    growth: float,
    coefficients: Any,
    start: int,
    stop: int,
) -> None:
    loss_norm, weight_sum = np.empty(BLOCK_SIZE, out.dtype), np.empty(BLOCK_SIZE, out.dtype)
    min_total, rate = np.empty(BLOCK_SIZE), np.empty(BLOCK_SIZE)
    for first in range(np.int64(start), np.int64(stop), BLOCK_SIZE):
        span = slice(first, min(first + BLOCK_SIZE, np.int64(stop)))
        loss_norm[:], min_total[:], weight_sum[:] = 0, np.inf, 0
        if len(width):
            rate[: span.stop - first] = width[span]
        else:
            rate[:] = 0
        for i in range(len(total_loss)):
            totals = total_loss[i, span], total_cost[span]
            _accumulate_losses(point[i, span], loss[i, span], *totals, loss_norm, min_total)
        _update_eta(loss_norm, stability_term[span], eta[span], growth, rate)
        for i in range(len(total_loss)):
            _compute_weights(
                total_loss[i, span], min_total, rate, coefficients, out[i, span], weight_sum
            )
        np.reciprocal(weight_sum, weight_sum)
        for i in range(len(total_loss)):
            row = out[i, span]
            for j in range(len(row)):
                row[j] *= weight_sum[j]


@numba.njit(fastmath={"contract"})
def _accumulate_losses(
    point: Any, loss: Any, total_loss: Any, total_cost: Any, loss_norm: Any, min_total: Any
) -> None:
    for j in range(len(total_loss)):
        entry = loss[j]
        total_loss[j] = summed = total_loss[j] + entry
        total_cost[j] += np.float64(point[j]) * entry
        loss_norm[j] = _compute_max(loss_norm[j], abs(entry))
        min_total[j] = -_compute_max(-min_total[j], -summed)


@numba.njit(inline="always")
def _update_eta(loss_norm: Any, stability_term: Any, eta: Any, growth: float, rate: Any) -> None:
    """Update `eta` and `stability_term`. `rate` is the width on entry, and log₂(e)/η on exit."""
    for j in range(len(eta)):
        effective_norm = loss_norm[j] if loss_norm[j] > rate[j] else rate[j]
        movement = 0.5 * effective_norm / eta[j]
        cost = effective_norm * (movement if movement < 2.0 else 2.0)
        stability_term[j] += cost
        eta[j] += growth * cost
        rate[j] = math.log2(math.e) / max(eta[j], 1e-308)


@numba.njit(fastmath={"contract"}, error_model="numpy")
def _compute_weights(
    total_loss: Any, min_total: Any, rate: Any, coefficients: Any, out: Any, weight_sum: Any
) -> None:
    min_exponent = out.dtype.type(np.finfo(out.dtype).minexp - 1)
    for j in range(len(out)):  # separate, since float64 would halve the next loop's lanes
        out[j] = (min_total[j] - total_loss[j]) * rate[j]
    for j in range(len(out)):
        exponent = min_exponent if out[j] < min_exponent else out[j]
        integer_part, power = np.rint(exponent), coefficients[0]
        for coefficient in coefficients[1:]:
            power = power * (exponent - integer_part) + coefficient
        weight = power * _compute_power_of_two(integer_part)
        out[j] = weight
        weight_sum[j] += weight


@intrinsic
def _compute_power_of_two(_: Any, integer_part: Any) -> Any:
    """Return 2**`integer_part` from its exponent bits; 0 just below the normal range."""
    limits, bits = np.finfo(integer_part.name), ir.IntType(integer_part.bitwidth)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        biased = builder.add(builder.fptosi(args[0], bits), bits(1 - limits.minexp))
        return builder.bitcast(builder.shl(biased, bits(limits.nmant)), args[0].type)

    return integer_part(integer_part), generate_code


@intrinsic
def _compute_max(_: Any, first: Any, second: Any) -> Any:
    """Return `max` by `llvm.maxnum`. A comparison compiles to a masked store, slow on AMD CPUs."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        float_type = args[0].type
        maximum = ir.FunctionType(float_type, [float_type, float_type])
        function = builder.module.declare_intrinsic("llvm.maxnum", [float_type], maximum)
        return builder.call(function, args)

    return first(first, first), generate_code

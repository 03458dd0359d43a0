"""Sweeps of simulated annealing on several replicas of a cut."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchflow.dispatch import Target
from torchflow.kernels import Backend, Csr, chain_kernels

NUM_REPLICAS = 16
YIELD_INTERVAL = 2e7  # matrix entries that the CPU kernel visits between two returns to Python
REVISION_COUNT = 3  # of the proposals; with none, cuts of tori were 3% lighter than the CPU's
SWEEPS_PER_REPLAY = 8
NOISE_STRIDE = 1009  # rows between the random numbers of two sweeps in a replay


def iterate_sweeps(
    matrix: Csr,
    spins: Tensor,
    scale: Tensor,
    schedule: Tensor,
    generator: torch.Generator,
    backend: Backend,
) -> Iterator[int]:
    """Sweep over the (n, NUM_REPLICAS) `spins` of ±1 in place, once for each row of `schedule`.

    Spin s_i flips if its gain s_i (matrix @ s)_i exceeds -scale_i T X, where T is the replica's
    temperature in `schedule` and X is exponentially distributed. All tensors are float32. Yields
    the number of rows used since the previous yield.

    The CPU kernel visits the nodes in order. The tensor version approximates a sweep in a random
    order by fixed-point iteration: it repeats every test with the flips that the preceding
    neighbours propose, and flips the nodes that pass the last two. It fills its last replay with
    sweeps at temperature 0.
    """
    if backend.target is Target.CPU_COMPILED:
        from torchflow.cuts._numba.metropolis import sweep_sequentially

        sweep_cost = matrix.num_entries + 4 * len(spins)
        for chunk in schedule.split(max(1, int(YIELD_INTERVAL / sweep_cost))):
            sweep_sequentially(matrix, spins, scale, chunk, generator)
            yield len(chunk)
        return
    size, stride = len(spins), min(len(spins), NOISE_STRIDE)
    order = torch.randperm(size, generator=generator, device=spins.device)
    entries = (order[matrix.indices] < order[matrix.rows]).nonzero()[:, 0]
    indptr = torch.searchsorted(entries, matrix.indptr.long(), out_int32=True)
    preceding = Csr(indptr, matrix.indices[entries], matrix.values[entries], size)
    field, margin, proposals = (torch.empty_like(spins) for _ in range(3))
    noise = spins.new_empty(size + (SWEEPS_PER_REPLAY - 1) * stride, NUM_REPLICAS)
    temperatures = spins.new_empty(SWEEPS_PER_REPLAY, NUM_REPLICAS)
    compute_field = backend.bind_spmm(matrix, spins, field)
    compute_change = backend.bind_spmm(preceding, proposals, field)
    revise = backend.bind_elementwise(_revise_flips, (spins, field, margin), (proposals,))
    accept = backend.bind_elementwise(_accept_flips, (spins, field, margin, proposals), (spins,))
    kernels = []
    for index, temperature in enumerate(temperatures):
        inputs = spins, field, noise[index * stride :][:size], scale[:, None], temperature
        propose = backend.bind_elementwise(_propose_flips, inputs, (margin, proposals))
        kernels += [compute_field, propose, compute_change]
        kernels += [revise, compute_change] * REVISION_COUNT + [accept]
    replay = backend.capture_graph(chain_kernels(kernels), spins.device)
    padded = torch.nn.functional.pad(schedule, (0, 0, 0, -len(schedule) % SWEEPS_PER_REPLAY))
    for start in range(0, len(schedule), SWEEPS_PER_REPLAY):
        temperatures.copy_(padded[start : start + SWEEPS_PER_REPLAY])
        noise.exponential_(generator=generator)
        replay()
        yield min(SWEEPS_PER_REPLAY, len(schedule) - start)


def _propose_flips(
    spins: Tensor, field: Tensor, noise: Tensor, scale: Tensor, temperature: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each spin's margin in the test, and the spin if it passes or else 0."""
    margin = torch.addcmul(noise * scale * temperature, spins, field)
    return margin, torch.where(margin > 0, spins, 0.0)


def _revise_flips(spins: Tensor, field_change: Tensor, margin: Tensor) -> tuple[Tensor]:
    return (torch.where(margin > 2 * spins * field_change, spins, 0.0),)


def _accept_flips(
    spins: Tensor, field_change: Tensor, margin: Tensor, proposals: Tensor
) -> tuple[Tensor]:
    return (torch.where(margin > 2 * proposals * field_change, spins - 2 * proposals, spins),)

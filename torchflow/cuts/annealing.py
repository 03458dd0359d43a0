"""Rounding of the relaxation's vectors to a cut: random hyperplanes, then simulated annealing."""

from itertools import accumulate

import torch
from torch import Tensor

from torchflow.cuts.csr_batch import CsrBatch
from torchflow.cuts.metropolis import NUM_REPLICAS, iterate_sweeps
from torchflow.cuts.relaxation import Relaxation
from torchflow.kernels import Csr
from torchflow.progress import Callback, Progress

NUM_HYPERPLANES = 2 * NUM_REPLICAS - 1
START_TEMPERATURES, END_TEMPERATURE = (0.4, 0.15), 0.04  # in units of a typical gain
ZERO_TEMPERATURE_SWEEPS = 16
ENTRY_BUDGET = 2e8  # matrix entries that all sweeps visit, within these limits:
MIN_SWEEPS, MAX_SWEEPS = 200, 4000


def round_and_anneal(
    relaxation: Relaxation, vectors: Tensor, sweeps: int | None, callback: Callback | None
) -> Tensor:
    """Return the (n,) sides of the best cut found in each component.

    The hyperplanes are those of Goemans and Williamson (1995). The replicas start at different
    temperatures, so some stay near their rounded cut and others are almost randomised.
    """
    batch, generator = relaxation.batch, relaxation.generator
    matrix, sweep_cost = batch.adjacency, batch.adjacency.num_entries + 4 * batch.num_nodes
    components = batch.backend.label_components(matrix)

    def select_heaviest(side: Tensor, num_cuts: int) -> Tensor:
        cut_degrees = map(batch.compute_cut_degrees, side.split(NUM_REPLICAS, 1))
        cut_weight = torch.cat([components.sum(block) for block in cut_degrees], 1)
        return side.gather(1, components.broadcast(cut_weight.topk(num_cuts).indices))

    normals = vectors.new_empty(vectors.shape[1], NUM_HYPERPLANES).normal_(generator=generator)
    # TF32 would change the signs of float32 products. Blocks of rows limit the memory.
    side = torch.cat([block.double() @ normals.double() > 0 for block in vectors.split(2**16)])
    rounded = select_heaviest(torch.cat([side, _find_signed_bipartition(batch)], 1), NUM_REPLICAS)
    if sweeps is None:
        limit = min(ENTRY_BUDGET / sweep_cost, 2 * int(batch.node_counts.max()) + 50, MAX_SWEEPS)
        sweeps = int(limit if sweep_cost * MIN_SWEEPS < ENTRY_BUDGET else MIN_SWEEPS)
    if not sweeps:
        return rounded[:, 0]

    gain = batch.with_values(matrix.values.square()).degree.sqrt()
    mean_gain = components.broadcast(components.sum(gain) / components.count_items())
    scale = (mean_gain / relaxation.degree).nan_to_num_(0, 0).clamp_max_(1e30).float()
    start = torch.linspace(*START_TEMPERATURES, NUM_REPLICAS, dtype=scale.dtype, device=side.device)
    fraction = torch.linspace(0, 1, sweeps, dtype=scale.dtype, device=side.device)[:, None]
    schedule = start + fraction * (END_TEMPERATURE - start)
    schedule = torch.nn.functional.pad(schedule, (0, 0, 0, ZERO_TEMPERATURE_SWEEPS))
    spins = 2 * rounded.float() - 1
    coupling = matrix.with_values(relaxation.transition.values.float())
    sweep_counts = iterate_sweeps(coupling, spins, scale, schedule, generator, batch.backend)
    for done_count in accumulate(sweep_counts):
        if callback:
            callback(Progress(done_count, done_count / len(schedule)))
    return select_heaviest(torch.cat([spins > 0, rounded[:, :1]], 1), 1)[:, 0]


def _find_signed_bipartition(batch: CsrBatch) -> Tensor:
    """Return (n, 1) sides that cut exactly the positive edges, in each component that has such.

    Annealing would leave domain walls in a long path. Node i + n of the double cover is node i on
    the other side, so the cover of such a component has two components.
    """
    matrix, n = batch.adjacency, batch.num_nodes
    offset = n * (matrix.values > 0).int()
    indptr = torch.cat([matrix.indptr, matrix.indptr[1:] + matrix.num_entries])
    indices = torch.cat([matrix.indices + offset, matrix.indices + n - offset])
    label = batch.backend.label_components(Csr(indptr, indices, matrix.values.repeat(2), 2 * n))[0]
    return (label[:n] > label[n:])[:, None]

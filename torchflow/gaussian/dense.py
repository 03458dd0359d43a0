"""Log-determinants of small components by batched dense algebra, differentiable to any order."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchflow.gaussian.components import ComponentSet
from torchflow.linalg.dense_batches import MAX_CONDITION, PaddedBatch
from torchflow.torch_compat import call_with_checkpoint

MAX_ELIMINATION_WIDTH = 512  # of matrices that are eliminated node by node
MAX_CHEAP_WIDTH = 64  # up to it, padding costs less than a further batch
MAX_SAVED_ENTRIES = 2**24  # beyond it, the backward pass factorizes again


def iterate_dense_values(
    components: ComponentSet, max_width: int, max_entries: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the ids and the log-determinants of components of up to `max_width` nodes.

    A batch holds at most `max_entries`. One that cannot be computed accurately is omitted.
    """
    sizes = components.sizes
    distinct_sizes, counts = torch.stack(sizes.unique(return_counts=True)).tolist()
    pairs = zip(distinct_sizes, counts, strict=True)
    entry_count = sum(size**2 * count for size, count in pairs if size <= max_width)
    min_size = max_width + 1
    for width in reversed(distinct_sizes):
        if width >= min_size:
            continue
        min_size = 1 + (width // 4 if width <= MAX_CHEAP_WIDTH else width * 2 // 3)
        batch_ids = ((sizes >= min_size) & (sizes <= width)).nonzero()[:, 0]
        for ids in batch_ids.split(max(1, max_entries // width**2)):
            batch = components.select_components(ids)
            if entry_count > MAX_SAVED_ENTRIES:
                like = torch.cat((batch.weight[:1], batch.shift[:1]))
                values = call_with_checkpoint(_compute_values, batch, width, like=like)
            else:
                values = _compute_values(batch, width)
            if values is not None:
                yield ids, values


def _compute_values(components: ComponentSet, width: int) -> Tensor | None:
    nodes, sizes, is_singular = components.nodes, components.sizes, ~components.is_grounded
    rank = nodes.rank_items()
    slots = rank.add(nodes.label, alpha=width)
    padded = PaddedBatch(width, sizes, sizes, slots, slots)
    adjacency = padded.build_adjacency(slots[components.graph.edges], components.weight)
    # With a shift of 1 at one node, the determinant is the product of the non-zero eigenvalues
    # divided by the size (Kirchhoff). The padding has shifts of 1 too.
    shift = components.shift + (nodes.broadcast(is_singular) & (rank == 0))
    shift = shift.new_ones(padded.size).index_copy(0, slots, shift).view(-1, width)
    pivots = _compute_cholesky_pivots(adjacency, shift)
    if pivots is None and width <= MAX_ELIMINATION_WIDTH:
        pivots = _compute_elimination_pivots(adjacency, shift)
    return None if pivots is None else pivots.log().sum(1) + sizes.double().log() * is_singular


def _compute_cholesky_pivots(adjacency: Tensor, shift: Tensor) -> Tensor | None:
    """Return None unless Σ A_ii (A⁻¹)_ii, which amplifies the rounding errors, is small."""
    diagonal = adjacency.sum(2) + shift
    factors, failed = torch.linalg.cholesky_ex(diagonal.diag_embed() - adjacency)
    roots = diagonal.detach().sqrt().diag_embed()
    scaled_inverses = torch.linalg.solve_triangular(factors.detach(), roots, upper=False)
    is_accurate = (scaled_inverses.square().sum((1, 2)) <= MAX_CONDITION) & (failed == 0)
    return factors.diagonal(0, 1, 2).square() if is_accurate.all() else None


def _compute_elimination_pivots(adjacency: Tensor, shift: Tensor) -> Tensor:
    """Each pivot is a sum of conductances, so any weight ratio is accurate."""
    pivots = []
    for node in reversed(range(shift.shape[1])):
        # A view would keep all of `adjacency` alive.
        row, node_shift = adjacency[:, node, :node].clone(), shift[:, node, None]
        pivots.append(row.sum(1, keepdim=True) + node_shift)
        fractions = row / pivots[-1]
        adjacency = torch.addcmul(adjacency[:, :node, :node], fractions[:, :, None], row[:, None])
        shift = torch.addcmul(shift[:, :node], fractions, node_shift)
    return torch.cat(pivots, 1)

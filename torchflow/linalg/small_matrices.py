"""Primitives on the padded (count, width, width) adjacency matrices of small graphs.

Each has a torch definition here, which is its specification. On CUDA each is one Triton kernel,
with one program for each graph. The nodes beyond a graph's entry of `sizes` are isolated padding.
"""

import torch
from torch import Tensor

from torchflow.dispatch import Target
from torchflow.linalg.small_constants import SAFE_WEIGHTS, WeightStatus


def rank_nodes(
    edges: Tensor,
    weight: Tensor,
    batch: Tensor | None,
    num_nodes: int,
    num_graphs: int,
    target: Target,
) -> tuple[Tensor, Tensor, int, WeightStatus]:
    """Check a batch. Return each node's index in its graph, the sizes, the largest and a status."""
    if target is Target.TRITON:
        from torchflow.linalg._triton import small_matrices as kernels

        batch = edges.new_zeros(num_nodes) if batch is None else batch
        rank, sizes, summary = kernels.rank_nodes(edges, weight, batch, num_graphs)
        width, status = summary.tolist()
        return rank, sizes, width, WeightStatus(status)
    rank, status = torch.arange(num_nodes, device=edges.device), _classify_weights(weight)
    if not _is_in_range(edges, num_nodes):
        return rank, rank, 0, WeightStatus.UNSUPPORTED
    if batch is None:
        return rank, rank.new_full((1,), num_nodes), num_nodes, status
    is_sorted = _is_in_range(batch, num_graphs) and not (batch[1:] < batch[:-1]).any()
    if not (is_sorted and torch.equal(*batch[edges])):
        return rank, rank, 0, WeightStatus.UNSUPPORTED
    sizes = batch.bincount(minlength=num_graphs)
    return rank - (sizes.cumsum(0) - sizes)[batch], sizes, int(sizes.max()), status


def _is_in_range(indices: Tensor, size: int) -> bool:
    minimum, maximum = map(int, indices.aminmax())
    return minimum >= 0 and maximum < size


def _classify_weights(weight: Tensor) -> WeightStatus:
    minimum, maximum = map(float, weight.aminmax())
    status = WeightStatus.POSITIVE
    if minimum == 0:
        minimum, status = float(weight.masked_fill(weight == 0, 1).min()), WeightStatus.ZERO
    is_safe = SAFE_WEIGHTS[0] <= minimum and maximum <= SAFE_WEIGHTS[1]
    return status if is_safe else WeightStatus.UNSUPPORTED


def label_components(
    adjacency: Tensor, sizes: Tensor, target: Target = Target.TENSOR_OPS
) -> Tensor:
    """Return the (count, width) lowest node of each node's component."""
    if target is Target.TRITON:
        from torchflow.linalg._triton import small_matrices as kernels

        return kernels.label_components(adjacency, sizes)
    reachable = (adjacency > 0).float()
    reachable.diagonal(0, 1, 2).fill_(1)
    for _ in range(max(0, adjacency.shape[1] - 2).bit_length()):
        reachable = reachable.bmm(reachable).clamp_(max=1)  # exact in any matmul precision
    return reachable.argmax(2)


def invert_laplacians(
    adjacency: Tensor,
    sizes: Tensor,
    shift: Tensor | None = None,
    target: Target = Target.TENSOR_OPS,
) -> tuple[Tensor, Tensor]:
    """Return the grounded inverses G of A = L + diag(`shift`), and the (count,) sums Σ A_ii G_ii.

    The lowest node of each component without a shift is grounded: its row and column of G are 0.
    Rounding changes a form bᵀGb by about ε times that sum, relative to its value.
    """
    if target is Target.TRITON:
        from torchflow.linalg._triton import small_matrices as kernels

        return kernels.invert_laplacians(adjacency, sizes, shift)
    label = label_components(adjacency, sizes)
    is_ground = label == torch.arange(label.shape[1], device=label.device)
    matrices = build_laplacians(adjacency)
    diagonal = matrices.diagonal(0, 1, 2)
    if shift is not None:
        is_ground &= torch.zeros_like(shift).scatter_add_(1, label, shift) == 0
        diagonal += shift
    is_grounded_entry = is_ground[:, None] | is_ground[:, :, None]
    matrices.masked_fill_(is_grounded_entry, 0)
    diagonal += is_ground
    factors, failed = torch.linalg.cholesky_ex(matrices)
    identity = torch.eye(label.shape[1], dtype=factors.dtype, device=factors.device)
    inverse_factors = torch.linalg.solve_triangular(factors, identity, upper=False)
    inverses = (inverse_factors.mT @ inverse_factors).masked_fill_(is_grounded_entry, 0)
    condition = (diagonal * inverses.diagonal(0, 1, 2)).sum(1)
    return inverses, condition.masked_fill_(failed != 0, torch.inf)


def build_laplacians(adjacency: Tensor) -> Tensor:
    """Return the Laplacians, which ignore the diagonal of `adjacency`."""
    matrices = adjacency.neg()
    diagonal = matrices.diagonal(0, 1, 2).zero_()
    diagonal -= matrices.sum(2)
    return matrices

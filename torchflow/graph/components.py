"""Connected components."""

import torch
from torch import Tensor

from torchflow import kernels


def label_components(pattern: kernels.SparsityPattern, weight: Tensor) -> Tensor:
    """Return each node's component under the edges of non-zero weight, numbered by lowest node."""
    backend = kernels.select_backend(weight.device, pattern.indices.shape[0])
    mask = backend.gather_values((weight != 0).to(torch.float32), pattern.edge)
    matrix = kernels.Csr(pattern.indptr, pattern.indices, mask, pattern.indptr.shape[0] - 1)
    return backend.label_components(matrix)[0].long()

"""Torch definitions of the setup's slowest kernels in the interpreter, for counts at full size."""

import torch
from torch import Tensor

from torchflow.kernels import Backend, Csr
from torchflow.kernels._triton import products, setup
from torchflow.linalg.direct.dense import invert_scaled_weights


def find_rows(keys: Tensor, rank: Tensor | None, num_rows: int, sizes: Tensor) -> setup._Rows:
    rows = torch.arange(num_rows + 1, dtype=keys.dtype)
    indptr = torch.searchsorted(keys, rows if rank is None else rows << 32, out_int32=True)
    if rank is not None:
        indptr = torch.cat((rank.new_zeros(1), rank))[indptr]
    length = indptr.diff(prepend=indptr[:1])
    chunk_counts = (-(-length // products.CHUNK_LENGTH.value)).clamp_(max=products.MAX_CHUNKS.value)
    chunk_counts *= length > products.MAX_ROW_LENGTH.value
    sizes[0], sizes[1] = indptr[-1], chunk_counts.sum()
    return setup._Rows(indptr, chunk_counts)


def label_aggregates(matrix: Csr, excluded: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    label, count = Backend().find_aggregates(matrix, excluded)
    sort_key = label.masked_fill(label == count, matrix.num_rows)
    return label, sort_key, torch.tensor([count, 0, 0, 0, 0, 0])


DEFINITIONS = {
    f"{setup.__name__}._find_rows": find_rows,
    f"{setup.__name__}._label_aggregates": label_aggregates,
    "torchflow.linalg._triton.dense_inverse.invert_scaled_weights": invert_scaled_weights,
}

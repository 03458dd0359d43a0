"""How work is scheduled on CUDA, whichever kernels do it."""

from collections.abc import Hashable

import torch

from torchflow.kernels.backend import Backend
from torchflow.kernels.sparse_types import Csr, Partition


class CudaBackend(Backend):
    """Few launches and host synchronisations. Without Triton, it runs the torch definitions."""

    dense_size = 1024
    min_float32_entries = 300_000

    def get_check_interval(self, element_count: int) -> int:
        return 32

    def count_launches(self, matrix: Csr, parts: Partition | None) -> int:
        return 7  # residual, restriction, prolongation, smoothing, product, scalars, update

    def get_context(self, device: torch.device) -> Hashable:
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        return super().get_context(device), stream

    def _get_spare_bytes(self, matrix: Csr) -> int:
        device = matrix.indptr.device
        if device.type != "cuda":
            return super()._get_spare_bytes(matrix)
        statistics = torch.cuda.memory_stats_as_nested_dict(device)
        reserved, allocated = (statistics[f"{key}_bytes"] for key in ("reserved", "allocated"))
        cached = reserved["all"]["current"] - allocated["all"]["current"]
        return (torch.cuda.mem_get_info(device)[0] + cached) // 2

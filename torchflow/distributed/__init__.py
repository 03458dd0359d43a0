"""Data parallelism over the columns of a batch, through `torch.distributed`.

Every rank makes the same call on its own copy of the inputs, computes one shard, and gets the full
result. Without a process group, these functions equal those of `torchflow`.
"""

from torchflow.distributed.columns import (
    effective_resistance,
    max_flow,
    resistance_embedding,
    solve,
)
from torchflow.distributed.ranks import session

__all__ = ["effective_resistance", "max_flow", "resistance_embedding", "session", "solve"]

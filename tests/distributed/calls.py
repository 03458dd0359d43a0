"""A tiny call of each function of `torchflow.distributed`, with no process group."""

import torch

from torchflow import distributed
from torchflow.graph import generators


def run_in_session(call):
    def run_call(device):
        with distributed.session(device) as local_device:
            return call(generators.grid(4, 4, device=local_device))

    return run_call


CALLS = {
    "session": run_in_session(lambda g: g.edges),
    "distributed.solve": run_in_session(
        lambda g: distributed.solve(g, torch.eye(16, 2, device=g.device))
    ),
    "distributed.effective_resistance": run_in_session(distributed.effective_resistance),
    "distributed.resistance_embedding": run_in_session(
        lambda g: distributed.resistance_embedding(g, 2)
    ),
    "distributed.max_flow": run_in_session(
        lambda g: distributed.max_flow(g, [0, 1], 15, method="electrical")
    ),
}

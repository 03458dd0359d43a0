"""Calls that launch each incidence kernel, for test_compilation.py."""

import torch

from torchflow.kernels import incidence


def run_workload():
    edges, gains = torch.tensor([[0, 1], [1, 2]]), torch.ones(2, 2, dtype=torch.float64)
    for width in (1, 37):
        x = torch.ones(3, width, dtype=torch.float64)
        incidence.apply_incidence_transpose(edges, incidence.apply_incidence(edges, x), 3)
        incidence.compute_relaxed_squares(edges, gains, x, x)
        incidence.sum_signed_flows(edges, gains[0], edges[0], x.shape)

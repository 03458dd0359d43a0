"""A minimal call of each public function of `torchflow.gaussian`."""

from unittest import mock

import torch

from torchflow import gaussian
from torchflow.graph import generators


def call_estimate(device):
    weight = torch.ones(24, dtype=torch.float64, device=device, requires_grad=True)
    with mock.patch("torchflow.gaussian.determinant.DEVICE_DENSE_LIMITS", (4, 16)):
        result = gaussian.estimate_log_determinant(
            generators.grid(4, 4, device=device), weight=weight, eps=0.3, projections=2
        )
    return result, torch.autograd.grad(result.value, weight)


CALLS = {
    "compute_log_determinant": lambda device: gaussian.compute_log_determinant(
        generators.grid(3, 3, device=device), shift=1
    ),
    "estimate_log_determinant": call_estimate,
    "sample_gaussian_field": lambda device: gaussian.sample_gaussian_field(
        generators.grid(3, 3, device=device), 2, shift=1
    ),
}

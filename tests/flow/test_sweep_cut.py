"""Threshold cuts, by each implementation, against brute force."""

import math

import pytest
import torch

from torchflow.flow import sweep_cut
from torchflow.kernels import Segments

THRESHOLD_COUNT = 8


@pytest.mark.parametrize("package", ["flow", "flow._numba", "flow._triton"])
@pytest.mark.parametrize(("problem_count", "edge_count"), [(1, 0), (1, 700), (3, 700)])
def test_lightest_threshold_is_found(
    device, force_multithreading, package, problem_count, edge_count
):
    module = pytest.importorskip(f"torchflow.{package}.sweep_cut")
    device = "cpu" if package == "flow._numba" else device
    options = {"generator": torch.Generator(device).manual_seed(0), "device": device}
    edges = torch.randint(50, (2, edge_count), **options)
    problems = Segments(torch.randint(problem_count, (edge_count,), **options), problem_count)
    x = 2 * torch.rand(50, dtype=torch.float64, **options) - 0.5
    x[:3] = x.new_tensor([math.nan, 0.5, 1.0])
    clamped, capacities = map(tuple, torch.randint(100, (2, 2, edge_count), **options).double())
    threshold, cut_capacity = x.new_ones(2, problem_count)
    sweep = sweep_cut.Sweep(edges, problems, x, clamped, capacities, threshold, cut_capacity)
    module.bind_sweep(sweep, THRESHOLD_COUNT)()

    def compute_cuts(capacity, level):
        tail, head = x[edges] >= level
        return problems.sum(capacity[0] * (tail & ~head) + capacity[1] * (head & ~tail))

    levels = (1 + torch.arange(THRESHOLD_COUNT, device=device).double()) / THRESHOLD_COUNT
    expected = levels[torch.stack([compute_cuts(clamped, level) for level in levels]).argmin(0)]
    assert torch.equal(threshold, expected)
    assert torch.equal(cut_capacity, compute_cuts(capacities, problems.broadcast(expected)))

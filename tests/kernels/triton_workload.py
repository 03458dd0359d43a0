"""Calls that launch each Triton kernel of the solver, for test_compilation.py."""

import torch

import torchflow as tf
from torchflow.benchmarks.families import create_grid_flow_problem, create_grid_with_hubs
from torchflow.graph import generators


def run_workload():
    hubs = create_grid_with_hubs(7000)
    tf.solve(hubs, torch.arange(hubs.num_nodes).double(), rtol=1e-3)
    tf.solve(generators.path(200), torch.eye(200, 1))
    grid = generators.grid(9, 9, weights="contrast", spread=1e8)
    weight = grid.weight.clone().requires_grad_()
    tf.solve(grid, torch.eye(81, 37), weight=weight, rtol=1e-3).sum().backward()
    tf.max_flow(*create_grid_flow_problem(4, 4), method="electrical", eps=0.1)

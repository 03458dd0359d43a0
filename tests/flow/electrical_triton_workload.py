"""Calls that launch each Triton kernel of the electrical flow methods, for test_compilation.py."""

import torch

import torchflow as tf
from torchflow.benchmarks.families import create_grid_flow_problem


def run_workload():
    g, source, sink = create_grid_flow_problem(4, 4)
    tf.max_flow(g, source, sink, method="mwu", eps=0.5)
    weight = torch.stack((g.weight, g.weight.flip(0)), 1)
    tf.max_flow(g, source, sink, weight=weight, method="electrical", eps=0.1)

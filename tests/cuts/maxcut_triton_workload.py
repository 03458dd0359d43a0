"""Calls that launch each Triton kernel of `max_cut`, for test_compilation.py."""

import torch

import torchflow as tf
from torchflow.cuts._triton import sphere_step
from torchflow.graph import generators


def run_workload():
    tf.max_cut(generators.mesh(8), sweeps=1, eps=0.1)
    blocks = torch.ones(3, 2, 256, dtype=torch.float64)
    sphere_step.bind_sphere_step(*blocks, blocks[0, 0, 0])

"""Calls that launch each Triton kernel of the linear programs, for test_compilation.py."""

import torch

import torchflow as tf


def run_workload():
    tf.covering_lp(torch.eye(3) + torch.eye(3).roll(1, 0), 1, [0, 1, 2], eps=0.1)

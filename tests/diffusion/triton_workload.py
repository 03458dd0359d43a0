"""Calls that launch each Triton kernel of the matrix recurrences, for test_compilation.py."""

import torch

import torchflow as tf
from torchflow.kernels.matrix_polynomial import multiply_sampled
from torchflow.kernels.recurrence_types import SquareMatrix
from torchflow.linalg.lanczos_process import LanczosProcess


def run_workload():
    leaves = torch.arange(70) % 4 + 1
    weight = torch.full((70,), 0.01, dtype=torch.float64, requires_grad=True)
    g, x = tf.Graph.from_edges(0 * leaves, leaves, weight), torch.eye(5, 32).double()
    time = torch.tensor(1e-3, requires_grad=True)
    tf.heat_kernel(g, x, time, rtol=0.1).sum().backward()
    matrix = SquareMatrix(g.pattern.with_values(weight.detach().repeat(2)), x[:, 0])
    multiply_sampled(matrix, x[:, :1], x[:, :1])
    LanczosProcess(matrix, x[:, :1]).compute_entries(1)

"""Calls that launch each kernel for small matrices and for LOBPCG, for test_compilation.py."""

import torch

import torchflow as tf
from torchflow.linalg._triton import block_algebra, jacobi


def run_workload():
    pair = tf.Graph.from_edges([0], [1])
    tf.solve(tf.Graph.from_graphs([pair, pair]), [1, -1, 1, -1])
    # The largest tile needs the most registers. Binding compiles a kernel.
    matrix = torch.zeros(1, 65, 65, dtype=torch.float64)
    label = torch.zeros(1, 65, dtype=torch.int64)
    jacobi.decompose_laplacians(matrix, label, label.new_ones(1), 1, True, False)
    block_algebra.bind_inverse_factor(matrix, matrix, 0.25)
    block_algebra.bind_lowest_eigenvectors(matrix, matrix)
    block_algebra.bind_gram(matrix, matrix, matrix, matrix[:, 0])
    block_algebra.bind_combination(matrix, matrix, matrix, matrix, matrix[:, 0])

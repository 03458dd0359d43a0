"""Calls that launch each fused formula of the sparsifier, for test_compilation.py."""

from unittest import mock

import torchflow as tf
from tests.sparsifiers.cases import make_complete_graph


def run_workload(device="cpu"):
    g = make_complete_graph(6, device)
    with (
        mock.patch("torchflow.sparsifiers.preprocessing.MAX_DENSE_NODES", 3),
        mock.patch.multiple("torchflow.sparsifiers.search", MIN_ROUNDS=3, MAX_ROUNDS=3),
    ):
        return g, tf.sparsify(g, num_edges=10)

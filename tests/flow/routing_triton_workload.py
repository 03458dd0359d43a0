"""Calls that launch each Triton kernel of the routing functions, for test_compilation.py."""

from unittest import mock

import torchflow as tf
from torchflow.graph import generators


def run_workload():
    tf.concurrent_flow(generators.grid(2, 3), [0, 1], [5, 3], eps=0.2)
    with mock.patch("torchflow.flow.oblivious.MAX_EDGES_EXACT_LOADS", 0):
        tf.oblivious_routing(generators.grid(3, 3), rounds=1, exact=False)

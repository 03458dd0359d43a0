"""A call that launches the fused formulas of the quadrature, for test_compilation.py."""

from unittest import mock

import torchflow as tf
from torchflow.graph import generators


def run_workload():
    with mock.patch("torchflow.gaussian.determinant.DEVICE_DENSE_LIMITS", (4, 16)):
        tf.compute_log_determinant(generators.grid(3, 3), eps=0.3)

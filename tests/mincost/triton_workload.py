"""A call that launches each fused formula of the interior-point method, for test_compilation.py."""

import torchflow as tf


def run_workload():
    tf.solve_min_cost_flow([[0, 0], [1, 1]], [1.5, -1.5], [1, 2], eps=0.5, method="electrical")

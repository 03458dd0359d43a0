"""Calls that launch each Triton kernel of push-relabel, for test_compilation.py."""

import torch

import torchflow as tf
from torchflow.flow.residual_network import ResidualNetwork
from torchflow.graph.batch import GraphBatch


def run_workload():
    star = tf.Graph.from_edges(torch.zeros(40).long(), torch.arange(1, 41))
    # Binding records the launches. The variant with hubs contains all the code of the others.
    ResidualNetwork(GraphBatch(star))

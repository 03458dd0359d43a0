"""A device without float64 is rejected where inputs are converted."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import torchflow as tf
from torchflow import Graph
from torchflow.graph import generators

PATH = Graph.from_edges([0, 1], [1, 2])
MESSAGE = "mps.* has no float64.* CPU"
TENSOR_CALLS = {
    "from_edges": lambda arcs, x: Graph.from_edges(arcs, arcs),
    "from_edge_index": lambda arcs, x: Graph.from_edge_index(arcs),
    "from_sparse": lambda arcs, x: Graph.from_sparse(x),
    "from_laplacian": lambda arcs, x: Graph.from_laplacian(x),
    "from_grid": lambda arcs, x: Graph.from_grid(x),
    "with_weight": lambda arcs, x: PATH.with_weight(x),
    "solve": lambda arcs, x: tf.solve(arcs, x),
    "max_flow": lambda arcs, x: tf.max_flow(arcs, 0, 1),
    "balanced_separator": lambda arcs, x: tf.balanced_separator(arcs),
    "sparsify": lambda arcs, x: tf.sparsify(arcs, eps=0.5),
    "learner": lambda arcs, x: tf.online.MultiplicativeWeights(3, device=x.device),
    "sketched learner": lambda arcs, x: tf.online.SketchedMatrixWeights(
        3, width=1, eta=1, device=x.device
    ),
}


@pytest.mark.parametrize("name", TENSOR_CALLS)
def test_mps_tensor_raises(name):
    with FakeTensorMode(allow_non_fake_inputs=True):
        arcs, x = (torch.empty(2, 2, dtype=t, device="mps") for t in (torch.int64, torch.float32))
    with pytest.raises(tf.InputError, match=MESSAGE):
        TENSOR_CALLS[name](arcs, x)


@pytest.mark.parametrize(
    "create",
    [
        PATH.to,
        lambda device: Graph.from_edges([0], [1], device=device),
        lambda device: Graph.from_graphs([PATH], device=device),
        lambda device: generators.grid(2, 2, device=device),
    ],
)
@pytest.mark.parametrize(("target", "message"), [("mps", MESSAGE), ("gpu", "device must be")])
def test_invalid_device_argument_raises(create, target, message):
    with pytest.raises(tf.InputError, match=message):
        create(target)

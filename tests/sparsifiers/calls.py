"""A minimal call of each public function of `torchflow.sparsifiers`."""

import torchflow as tf
from tests.sparsifiers.cases import make_complete_graph
from torchflow.graph import generators


def call_sparsify(device):
    small, large = make_complete_graph(12, device), generators.knn(410, 8, device=device)
    methods = [tf.sparsify(small, eps=0.7, method=m) for m in ("auto", "sampling", "barrier")]
    return methods, tf.sparsify(large, num_edges=1200, method="sampling")


CALLS = {
    "sparsify": call_sparsify,
    "spectral_error": lambda device: tf.spectral_error(
        make_complete_graph(9, device), make_complete_graph(9, device, 2)
    ),
}

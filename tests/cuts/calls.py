"""A minimal call of each public function that cuts a graph."""

import torchflow as tf
from torchflow.graph import generators


def call_separator(device):
    results = [tf.balanced_separator(generators.grid(n, n, device=device)) for n in (3, 7, 17)]
    return [(result.side, result.value, result.bound) for result in results]


def call_max_cut(device):
    g = generators.mesh(20, device=device)
    return tf.max_cut(g), tf.max_cut(g, method="multiplicative", sweeps=0)


CALLS = {
    "balanced_separator": call_separator,
    "partition": lambda device: tf.partition(generators.mesh(60, device=device), 3),
    "max_cut": call_max_cut,
}

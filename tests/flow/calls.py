"""A tiny call of each public name of `torchflow.flow` but `max_flow`."""

import tempfile
from pathlib import Path

import torch

import torchflow as tf
from torchflow.graph import generators


def route_on_grid(device, side):
    g = generators.grid(side, side, weights="integer", device=device)
    routing = tf.oblivious_routing(g, rounds=1, exact=False)
    return routing.ratio, routing(torch.linspace(-1, 1, g.num_nodes, device=device))


def read_trips(device):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "trips.tntp"
        path.write_text("<NUMBER OF ZONES> 2\nOrigin 1\n2 : 5.0;\n")
        return tf.read_trips(path, device=device)


def create_mwu_call(method):
    def call(device):
        g, rounds = generators.grid(4, 4, weights="integer", device=device), []
        return tf.max_flow(g, [0, 1], 15, eps=0.3, method=method, callback=rounds.append), rounds

    return call


CALLS = {
    "concurrent_flow": lambda device: tf.concurrent_flow(
        generators.grid(3, 3, device=device), [0, 2], [8, 6], callback=lambda _: None
    ),
    "oblivious_routing": lambda device: route_on_grid(device, 3),
    "ObliviousRouting": lambda device: route_on_grid(device, 17),
    "read_trips": read_trips,
    "solve_graph_cut": lambda device: tf.solve_graph_cut(
        tf.Graph.from_grid((2, 3, 3), batch_axis=0, device=device),
        torch.arange(18, device=device) % 5,
        2.5,
        method="push_relabel",
    ),
    "max_flow by push_relabel": lambda device: tf.max_flow(
        generators.grid(3, 3, device=device), [0, 1], 8, method="push_relabel"
    ),
    "max_flow by mwu": create_mwu_call("mwu"),
    "max_flow by paths": create_mwu_call("paths"),
}

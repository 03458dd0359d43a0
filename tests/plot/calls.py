"""A tiny call of each function of `torchflow.plot`, with its inputs on `device`."""

import tempfile
from pathlib import Path

import torch

import torchflow as tf
from torchflow import plot
from torchflow.graph import generators


def bind_path_graph(draw):
    def call(device):
        g = generators.path(4, device=device)
        return draw(g, torch.arange(4, device=device))

    return call


def plot_bounds(g, _):
    rounds = []
    tf.max_flow(g, 0, 3, method="electrical", callback=rounds.append)
    return plot.bounds(rounds)


def save_partition(g, x):
    with tempfile.TemporaryDirectory() as directory:
        plot.save(plot.partition(g, x), Path(directory, "g.svg"))


CALLS = {
    "bounds": bind_path_graph(plot_bounds),
    "currents": bind_path_graph(lambda g, x: plot.currents(g, g.weight)),
    "cut": bind_path_graph(lambda g, x: plot.cut(g, x < 2)),
    "edge_values": bind_path_graph(lambda g, x: plot.edge_values(g, g.weight)),
    "flow": bind_path_graph(
        lambda g, x: plot.flow(
            g, tf.max_flow(g, 0, 3, method="electrical"), source=x[0], sink=x > 2
        )
    ),
    "layout": bind_path_graph(lambda g, x: plot.layout(g)),
    "plot.partition": bind_path_graph(plot.partition),
    "potentials": bind_path_graph(plot.potentials),
    "save": bind_path_graph(save_partition),
}

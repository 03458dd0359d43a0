"""A tiny call of each public function of the core, with its inputs on `device`."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import networkx as nx
import scipy.sparse
import torch

import torchflow as tf
from torchflow import datasets
from torchflow.graph import generators

SAMPLES = Path(__file__).parents[1] / "datasets"


def make_road_graph(device):
    """Return a graph that is large enough for elimination and for a coarse level."""
    return generators.road(9000, device=device)


def make_ramp(g):
    return torch.linspace(-1, 1, g.num_nodes, dtype=torch.float64, device=g.device)


def convert_graphs(device):
    g = tf.Graph.from_grid(torch.rand(3, 3, device=device))
    batch = tf.Graph.from_graphs([g, tf.Graph.from_edges(*g.to_edges())])
    return (
        tf.Graph.from_edge_index(*g.to_edge_index()).incidence(),
        tf.Graph.from_sparse(g.adjacency()).weight,
        tf.Graph.from_laplacian(g.laplacian())[1],
        tf.Graph.from_networkx(nx.path_graph(3), device=device).weight,
        tf.Graph.from_scipy(scipy.sparse.csr_array([[0, 1], [1, 0]]), device=device).weight,
        batch.components(),
        batch.to_graphs()[0].edges,
        g.to_grid(make_ramp(g)),
    )


def write_graph(device):
    with tempfile.TemporaryDirectory() as directory:
        tf.write(make_road_graph(device), Path(directory) / "graph.npz")


def call_with_sample(call):
    def call_offline(device):
        with mock.patch.dict(os.environ, TORCHFLOW_DATA=str(SAMPLES)):
            return call(datasets.Dataset("mesh", "mesh.graph", "samples", "torchflow"), device)

    return call_offline


def call_on_road_graph(call):
    return lambda device: call(make_road_graph(device))


CALLS = {
    "Graph": convert_graphs,
    "read": lambda device: tf.read(SAMPLES / "lesmis.csv", device=device),
    "read_flow_problem": lambda device: tf.read_flow_problem(
        next(SAMPLES.glob("*.max")), device=device
    ),
    "write": write_graph,
    "fetch": call_with_sample(lambda mesh, _: datasets.fetch(mesh)),
    "load": call_with_sample(lambda mesh, device: datasets.load(mesh, device=device).edges),
    "solve": call_on_road_graph(lambda g: tf.solve(g, make_ramp(g))),
    "LaplacianSolver": call_on_road_graph(
        lambda g: tf.LaplacianSolver(g, shift=1).solve(make_ramp(g))
    ),
    "harmonic": call_on_road_graph(lambda g: tf.harmonic(g, [0, 1], [0, 1])),
    "electrical_flow": call_on_road_graph(lambda g: tf.electrical_flow(g, make_ramp(g))),
    "effective_resistance": call_on_road_graph(lambda g: tf.effective_resistance(g, [(0, 9)])),
    "max_flow": call_on_road_graph(
        lambda g: tf.max_flow(g, [0, 5], 9, eps=0.1, method="electrical")
    ),
}

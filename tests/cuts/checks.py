"""Reference cut weights, computed without the library, and inputs."""

import numpy as np
import torch

import torchflow as tf
from torchflow.cuts.bisection_problem import BisectionProblem
from torchflow.cuts.cut_input import CutInput


def compute_cut_weight(g, labels):
    (u, v), labels = g.edges.cpu().numpy(), labels.cpu().numpy()
    return g.weight.double().cpu().numpy() @ (labels[u] != labels[v])


def enumerate_cuts(g):
    """Return every side, as the rows of a boolean matrix, and the weight of each."""
    sides = (np.arange(2**g.num_nodes)[:, None] >> np.arange(g.num_nodes)) & 1 == 1
    u, v = g.edges.cpu().numpy()
    return sides, (sides[:, u] != sides[:, v]) @ g.weight.cpu().numpy()


def permute_graph(g, seed=0):
    """Return `g` with permuted nodes, and each edge split into two halves in random order."""
    rng = np.random.default_rng(seed)
    u, v = rng.permutation(g.num_nodes)[g.edges.cpu().numpy()]
    order = rng.permutation(2 * g.num_edges)
    rows = np.r_[u, v][order], np.r_[v, u][order], np.tile(g.weight.cpu().numpy() / 2, 2)[order]
    return tf.Graph.from_edges(*rows, num_nodes=g.num_nodes, device=g.device)


def make_disjoint_union(*graphs):
    """Return the disjoint union, as one graph."""
    batch = tf.Graph.from_graphs(graphs)
    return tf.Graph.from_edges(*batch.to_edges(), num_nodes=batch.num_nodes)


def make_problem(g, balance, node_weight=None, is_ratio_cut=False):
    """Return the `BisectionProblem` of `g`, and the unit of its costs."""
    inputs = CutInput.from_input(g, None)
    batch = inputs.batch
    node_weight = torch.ones_like(batch.degree) if node_weight is None else node_weight
    minimum = (balance * batch.graphs.sum(node_weight))[:, None].repeat(1, 2)
    problem = BisectionProblem.from_batch(batch, node_weight, minimum, is_ratio_cut)
    return problem, inputs.weight_scale

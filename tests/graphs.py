"""Seeded inputs, and answers computed without the library."""

import numpy as np
import torch

import torchflow as tf


def make_random_tensor(device, *shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape), device=device)


def make_edge_case_graph(seed, num_nodes, device):
    """Return a random sparse graph with chains, a hub, loops, parallel edges and zero weights."""
    rng = np.random.default_rng(seed)
    u, v = rng.integers(num_nodes, size=(2, int(num_nodes * rng.uniform(0.3, 2))))
    chain = rng.permutation(num_nodes)[: num_nodes // 3]
    hub_neighbors = rng.integers(num_nodes, size=num_nodes // 10)
    u, v = np.r_[u, u[:2], chain[:-1], hub_neighbors * 0], np.r_[v, v[:2], chain[1:], hub_neighbors]
    weight = 10 ** rng.uniform(-1, 1, len(u)) * (rng.random(len(u)) > 0.05)
    return tf.Graph.from_edges(u, v, weight, num_nodes=num_nodes, device=device)


def build_dense_adjacency(g):
    weights = np.zeros((g.num_nodes, g.num_nodes))
    np.add.at(weights, tuple(g.edges.cpu().numpy()), g.weight.cpu().numpy())
    np.fill_diagonal(weights, 0)
    return weights + weights.T


def build_dense_laplacian(g, shift=None):
    weights = build_dense_adjacency(g)
    return np.diag(weights.sum(1) + (0 if shift is None else shift.cpu().numpy())) - weights


def solve_exactly(g, shift, b):
    """Solve by subtraction-free Gaussian elimination, accurate at any weight ratio if b >= 0."""
    weights, shift, x = build_dense_adjacency(g), shift.cpu().numpy().copy(), b.cpu().numpy().copy()
    pivots = np.zeros(len(x))
    for i in range(len(x)):
        later = i + 1 + weights[i, i + 1 :].nonzero()[0]
        pivots[i] = weights[i, later].sum() + shift[i]
        fraction = weights[i, later] / pivots[i]
        weights[np.ix_(later, later)] += np.outer(fraction, weights[i, later])
        shift[later] += fraction * shift[i]
        x[later] += fraction * x[i]
    for i in reversed(range(len(x))):
        x[i] = (x[i] + weights[i, i + 1 :] @ x[i + 1 :]) / pivots[i]
    return x

"""Dense graphs, and their spectra computed without the library."""

import mpmath
import numpy as np
import scipy.linalg
from scipy.sparse.csgraph import connected_components

import torchflow as tf
from tests.graphs import build_dense_adjacency, build_dense_laplacian


def make_complete_graph(size, device, spread=1.0, seed=0):
    u, v = np.triu_indices(size, 1)
    weight = np.random.default_rng(seed).lognormal(0, spread, len(u))
    return tf.Graph.from_edges(u, v, weight, device=device)


def make_barbell(size, device, bridge_weight=1.0):
    """Return two cliques of `size` nodes. The last edge is the bridge."""
    u, v = np.triu_indices(size, 1)
    weight = np.r_[np.ones(2 * len(u)), bridge_weight]
    return tf.Graph.from_edges(
        np.r_[u, u + size, 0], np.r_[v, v + size, size], weight, device=device
    )


def compute_spectrum(g, h):
    """Return the eigenvalues of (L_h, L_g), with a node of each of g's components grounded."""
    label = connected_components(build_dense_adjacency(g) > 0)[1]
    free = np.setdiff1d(np.arange(g.num_nodes), np.unique(label, return_index=True)[1])
    base, other = (build_dense_laplacian(each)[np.ix_(free, free)] for each in (g, h))
    return scipy.linalg.eigh(other, base, eigvals_only=True) if len(free) else np.ones(1)


def compute_exact_eps(g, h):
    return abs(compute_spectrum(g, h) - 1).max()


def compute_high_precision_eps(g, h):
    """Return eps for a small connected `g` of any weight ratio, computed to 400 digits."""

    def build_grounded_laplacian(graph):
        matrix = mpmath.zeros(graph.num_nodes)
        for u, v, weight in zip(*(each.tolist() for each in graph.to_edges()), strict=True):
            for i, j in ((u, v), (v, u)):
                matrix[i, i] += weight
                matrix[i, j] -= weight
        return matrix[1:, 1:]

    with mpmath.workdps(400):
        whiten = mpmath.cholesky(build_grounded_laplacian(g), tol=mpmath.mpf(10) ** -390) ** -1
        whitened = np.array((whiten * build_grounded_laplacian(h) * whiten.T).tolist(), dtype=float)
    return abs(np.linalg.eigvalsh(whitened) - 1).max()


def assert_tight(reported, true):
    assert true - 1e-11 <= float(reported) <= 1.1 * true + 1e-11


def compute_baseline_eps(g, num_edges, seed=0):
    """Return the eps of Spielman-Srivastava sampling to `num_edges`, at its best scale."""
    (u, v), weight = g.edges.cpu().numpy(), g.weight.cpu().numpy()
    inverse = np.linalg.pinv(build_dense_laplacian(g), hermitian=True)
    probability = weight * (inverse[u, u] + inverse[v, v] - 2 * inverse[u, v]) / (g.num_nodes - 1)
    draws = np.random.default_rng(seed).choice(
        len(u), 20 * num_edges, p=probability / probability.sum()
    )
    last = np.sort(np.unique(draws, return_index=True)[1])[num_edges - 1]
    counts = np.bincount(draws[: last + 1], minlength=len(u))
    low, *_, high = compute_spectrum(g, tf.Graph.from_edges(u, v, weight * counts / probability))
    return (high - low) / (high + low)

import math

import networkx as nx
import numpy as np
import pytest
import torch

import torchflow as tf
from tests.graphs import make_edge_case_graph, make_random_tensor
from tests.sparsifiers.cases import (
    assert_tight,
    compute_exact_eps,
    compute_high_precision_eps,
    make_barbell,
    make_complete_graph,
)
from torchflow.graph import generators


def perturb_weights(g, size, seed=0):
    return g.with_weight(
        g.weight * (size * make_random_tensor(g.device, g.num_edges, seed=seed)).exp()
    )


@pytest.mark.parametrize("seed", range(6))
def test_bound_matches_dense_eigenvalues(device, pencil, seed):
    g = make_edge_case_graph(seed, 60, device)
    h = perturb_weights(g, 10.0 ** (seed - 5), seed)
    assert_tight(tf.spectral_error(g, h, seed=seed), compute_exact_eps(g, h))


def test_single_edge_error_with_multigrid(device):
    g = generators.grid(25, 25, weights="contrast", device=device)
    weight = perturb_weights(g, 0.01).weight
    weight[g.weight.argmax()] *= 1.1
    h = g.with_weight(weight)
    assert_tight(tf.spectral_error(g, h), compute_exact_eps(g, h))


def test_different_edge_sets(device, pencil):
    g, h = (generators.knn(50, 6, seed=seed, device=device) for seed in (0, 1))
    assert_tight(tf.spectral_error(g, h), compute_exact_eps(g, h))


@pytest.mark.parametrize("factor", [1, 0.25, 3])
def test_scaled_graph_error(device, pencil, factor):
    g = make_complete_graph(20, device)
    assert_tight(tf.spectral_error(g, g.with_weight(factor * g.weight)), abs(factor - 1))


@pytest.mark.parametrize("bridge_weight", [1e-6, 1e-12, 1e-30, 1e-300])
def test_light_bridge_error(device, pencil, bridge_weight):
    assert_tight(
        tf.spectral_error(
            make_barbell(9, device, bridge_weight), make_barbell(9, device, 1.3 * bridge_weight)
        ),
        0.3,
    )


def test_large_barbell_bridge_error(device):
    """The bridge current is so small a part of the residual that an inexact solve omits it."""
    g = make_barbell(1200, device)
    weight = perturb_weights(g, 0.1).weight
    weight[-1] = 1.6
    assert_tight(tf.spectral_error(g, g.with_weight(weight)), 0.6)


def test_extreme_weight_ratio(device):
    g = make_complete_graph(10, device, spread=25)
    h = perturb_weights(g, 0.2)
    assert float(tf.spectral_error(g, h)) == pytest.approx(
        compute_high_precision_eps(g, h), rel=1e-8
    )


def test_split_and_joined_components(device, pencil):
    joined, split = make_barbell(5, device), make_barbell(5, device, 0)
    assert float(tf.spectral_error(joined, split)) == pytest.approx(1)
    assert tf.spectral_error(split, joined) == math.inf


@pytest.mark.parametrize("scale", [1e-14, 1e14])
def test_invariance_to_scale_order_and_parallel_edges(device, scale):
    g = make_edge_case_graph(1, 30, device)
    h, label = perturb_weights(g, 0.3), torch.tensor(np.random.default_rng(0).permutation(30))

    def permute_and_scale(graph):
        edges = label.to(device)[torch.cat((graph.edges, graph.edges.flip(0)), 1).flip(1)]
        return tf.Graph.from_edges(*edges, graph.weight.repeat(2).flip(0) * scale / 2, num_nodes=30)

    expected = tf.spectral_error(g, h)
    torch.testing.assert_close(
        tf.spectral_error(permute_and_scale(g), permute_and_scale(h)), expected
    )


def test_batch_errors(device, pencil):
    graphs = [make_edge_case_graph(seed, size, device) for seed, size in enumerate((30, 1, 12))]
    others = [perturb_weights(g, 0.2) for g in graphs]
    errors = tf.spectral_error(tf.Graph.from_graphs(graphs), tf.Graph.from_graphs(others))
    for error, g, h in zip(errors, graphs, others, strict=True):
        assert_tight(error, compute_exact_eps(g, h))


def test_matches_nodes_by_label():
    g = nx.Graph([("a", "b", {"weight": 1}), ("b", "c", {"weight": 4})])
    h = nx.Graph([("c", "b", {"weight": 5}), ("b", "a", {"weight": 1})])
    assert float(tf.spectral_error(g, h)) == pytest.approx(0.25)
    with pytest.raises(tf.InputError, match="has the node 'd'"):
        tf.spectral_error(g, nx.relabel_nodes(h, {"c": "d"}))


def test_different_node_counts_raise(device):
    with pytest.raises(tf.InputError, match="same nodes"):
        tf.spectral_error(make_complete_graph(4, device), make_complete_graph(5, device))

import math

import numpy as np
import pytest
import torch

import torchflow as tf
from tests.cuts.checks import compute_cut_weight, permute_graph
from tests.graphs import make_edge_case_graph
from torchflow.graph import generators


@pytest.mark.parametrize("imbalance", [0, 0.03, 2])
@pytest.mark.parametrize(
    ("n", "k"), [(1, 1), (9, 1), (7, 2), (13, 13), (31, 6), (200, 7), (90, 61)]
)
def test_part_sizes(device, backend, n, k, imbalance):
    g = make_edge_case_graph(n + k, n, device)
    result = tf.partition(g, k, imbalance=imbalance)
    sizes = result.labels.bincount()
    assert len(sizes) == k
    assert 1 <= sizes.min() <= sizes.max() <= max((1 + imbalance) * n / k, math.ceil(n / k))
    assert float(result.value) == pytest.approx(compute_cut_weight(g, result.labels))


def pack_greedily(node_weight, k):
    """Return the heaviest load after adding each node, the heaviest first, to the lightest part."""
    loads = np.zeros(k)
    for weight in np.sort(node_weight)[::-1]:
        loads[loads.argmin()] += weight
    return loads.max()


def get_loads(labels, node_weight, k):
    labels = labels.cpu().numpy()
    assert np.unique(labels).tolist() == list(range(k))
    return np.bincount(labels, node_weight)


def sample_node_weights(rng, n):
    node_weight = rng.lognormal(0, rng.choice([0.3, 1, 3]), n)
    node_weight = np.ceil(node_weight) if rng.random() < 0.3 else node_weight
    node_weight[1:] *= rng.random(n - 1) > rng.choice([0, 0, 0.3, 0.9])
    return node_weight


@pytest.mark.parametrize("seed", range(6))
def test_node_weights(device, backend, seed):
    rng = np.random.default_rng(seed)
    g, k = make_edge_case_graph(seed, 80, device), int(rng.integers(2, 20))
    node_weight = sample_node_weights(rng, 80)
    loads = get_loads(tf.partition(g, k, node_weight=node_weight).labels, node_weight, k)
    assert loads.max() <= max(1.03 * loads.mean(), pack_greedily(node_weight, k)) * (1 + 1e-9)


@pytest.mark.parametrize("imbalance", [0, 0.03, 1])
@pytest.mark.parametrize("k", [2, 3, 4])
def test_balance_matches_brute_force(device, k, imbalance):
    rng, n, num_graphs = np.random.default_rng(k), 7, 12
    g = tf.Graph.from_graphs([make_edge_case_graph(seed, n, device) for seed in range(num_graphs)])
    node_weights = np.stack([sample_node_weights(rng, n) for _ in range(num_graphs)])
    result = tf.partition(g, k, node_weight=node_weights.flatten(), imbalance=imbalance)
    is_member = np.indices([k] * n).reshape(n, -1).T[:, None] == np.arange(k)[:, None]
    for labels, node_weight in zip(result.labels.view(-1, n), node_weights, strict=True):
        loads, optimum = get_loads(labels, node_weight, k), (is_member @ node_weight).max(1).min()
        assert loads.max() <= max((1 + imbalance) * loads.mean(), optimum) * (1 + 1e-9)


@pytest.mark.parametrize("heavy", [9, 1e30])
def test_oversized_nodes_are_isolated(device, heavy):
    node_weight = [heavy, 1, 1, 1, 1, 1, 1, heavy]
    result = tf.partition(generators.path(8, device=device), 4, node_weight=node_weight)
    assert sorted(get_loads(result.labels, node_weight, 4)) == [3, 3, heavy, heavy]
    assert float(result.value) == 3


def test_lognormal_grid_balance_and_cut(device):
    node_weight = np.random.default_rng(0).lognormal(size=900)
    result = tf.partition(generators.grid(30, 30, device=device), 64, node_weight=node_weight)
    loads = get_loads(result.labels, node_weight, 64)
    assert loads.max() <= 1.03 * loads.mean() * (1 + 1e-9)
    assert float(result.value) < 700  # 420 for equal squares, and 1713 for random parts


def test_imbalance_error_names_feasible_value(device):
    g, node_weight = (
        generators.path(300, device=device),
        np.random.default_rng(0).uniform(1, 2, 300),
    )
    with pytest.raises(tf.InputError, match="increase imbalance to") as error:
        tf.partition(g, 100, node_weight=node_weight, imbalance=0)
    imbalance = float(str(error.value).split()[-1])
    loads = get_loads(
        tf.partition(g, 100, node_weight=node_weight, imbalance=imbalance).labels, node_weight, 100
    )
    assert loads.max() <= (1 + imbalance) * loads.mean() * (1 + 1e-9)


@pytest.mark.parametrize("effort", ["fast", "strong"])
def test_ring_of_cliques_cut_is_optimal(device, backend, effort):
    clique = torch.combinations(torch.arange(12)).T
    first = 12 * torch.arange(7)
    edges = torch.cat([*(clique + i for i in first), torch.stack([first, first.roll(1) + 1])], 1)
    g = permute_graph(tf.Graph.from_edges(*edges, device=device))
    assert float(tf.partition(g, 7, effort=effort).value) == 7


def test_batches_and_scales(device):
    batch = tf.Graph.from_graphs([generators.path(n, device=device) for n in (3, 30, 90)])
    weight = batch.weight.double()[:, None] * batch.weight.new_tensor([2.0**-46, 2.0**46])
    result = tf.partition(batch, 3, weight=weight)
    assert result.value.tolist() == [[2.0**-45, 2.0**47]] * 3
    part_sizes = (3 * batch.batch + result.labels[:, 1]).bincount()
    assert part_sizes.view(3, 3).tolist() == [[1] * 3, [10] * 3, [30] * 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"k": 5}, "only 4 nodes"), ({"k": 0}, "least 1"), ({"k": 2, "imbalance": -1}, ">= 0")],
)
def test_bad_input(device, options, message):
    with pytest.raises(tf.InputError, match=message):
        tf.partition(generators.path(4, device=device), **options)

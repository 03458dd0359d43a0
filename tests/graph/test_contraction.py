import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchflow as tf
from torchflow.graph import generators


@given(seed=st.integers(0, 10**6))
def test_laplacian_is_the_galerkin_product(device, seed):
    rng = np.random.default_rng(seed)
    g = tf.Graph.from_edges(*rng.integers(9, size=(2, 20)), rng.random(20), num_nodes=9)
    labels = rng.choice([-9999, -1, 0, 4, 2**40], 9)
    contracted, node_map = g.to(device).contract_nodes(labels)
    regions = np.unique(labels[labels >= 0])
    expected = np.searchsorted(regions, labels)
    expected[labels < 0] = len(regions) + np.arange((labels < 0).sum())
    assert node_map.tolist() == expected.tolist()
    membership = np.eye(contracted.num_nodes)[expected]
    product = membership.T @ g.laplacian().to_dense().numpy() @ membership
    np.testing.assert_allclose(contracted.laplacian().to_dense().cpu(), product, atol=1e-14)


@pytest.mark.parametrize(
    "labels",
    [
        [[7, 7, 0], [3, -9999, 0]],
        [[7.0, 7, math.nan], [3, 0, -3.4e38]],
        np.ma.masked_equal(np.array([[7, 7, 255], [3, 255, 255]], np.uint8), 255),
    ],
)
def test_image_labels(device, labels):
    g = tf.Graph.from_grid((2, 3), mask=[[1, 1, 1], [1, 0, 1]], device=device)
    assert g.contract_nodes(labels)[1].tolist() == [1, 1, 2, 0, 3]


def test_internal_edges_may_have_infinite_weight(device):
    g = tf.Graph.from_grid(np.array([[0.0, 0, 4]]), values="resistance", device=device)
    contracted, _ = g.contract_nodes([True, True, False])
    assert tf.effective_resistance(contracted, [(0, 1)]).tolist() == pytest.approx([2])


def test_each_graph_of_a_batch_has_its_own_regions(device):
    g = tf.Graph.from_grid(torch.ones(2, 1, 3), batch_axis=0, device=device)
    contracted, node_map = g.contract_nodes([[0, 5, 5]])
    assert node_map.tolist() == [1, 0, 0, 3, 2, 2] and contracted.batch.tolist() == [0, 0, 1, 1]


def test_weights_stay_differentiable(device):
    weight = torch.tensor([1.0, 2, 4], device=device, requires_grad=True)
    g = generators.path(4, device=device).with_weight(weight)
    contracted, _ = g.contract_nodes([0, 0, -1, 1])
    for _ in range(2):
        tf.effective_resistance(contracted, [(0, 1)]).sum().backward()
    assert weight.grad.tolist() == pytest.approx([0, -2 / 4, -2 / 16])
    assert pickle.loads(pickle.dumps(contracted)).weight.tolist() == [0, 2, 4]


def test_region_is_a_zone_if_all_its_nodes_are(device):
    zones = torch.tensor([True, True, True, False], device=device)
    g = generators.path(4, device=device).with_fields(zones=zones)
    assert g.contract_nodes([0, 0, 1, 1])[0].zones.tolist() == [True, False]


@pytest.mark.parametrize("labels", [[0, 1], [[0, 1, 2]], [0, 0.5, 1], [0, 1, math.inf], "abc"])
def test_bad_labels(device, labels):
    with pytest.raises(tf.InputError, match="labels"):
        generators.path(3, device=device).contract_nodes(labels)

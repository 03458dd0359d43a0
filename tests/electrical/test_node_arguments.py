"""Node arguments are labels on a NetworkX graph, and a mask always selects by index."""

import networkx as nx
import numpy as np
import pytest
import torch

import torchflow as tf

LABELS = {
    "strings": ["c", "a", "d", "b"],
    "integers": [1, 2, 3, 7],
    "offset": [10, 20, 30, 40],
    "tuples": [(0, 1), (1, 0), (0, 0), (1, 1)],
}
pytestmark = pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)


def test_harmonic_resolves_labels_and_masks(labels):
    graph, mask = nx.path_graph(labels), [True, False, False, True]
    for nodes in [labels[0], labels[3]], mask, np.array(mask), torch.tensor(mask):
        assert tf.harmonic(graph, nodes, [0, 3]).tolist() == pytest.approx([0, 1, 2, 3])


def test_harmonic_rejects_invalid_nodes(labels):
    graph = nx.path_graph(labels)
    with pytest.raises(tf.InputError, match="not a node"):
        tf.harmonic(graph, ["missing"], [1])
    with pytest.raises(tf.InputError, match=r"mask of shape \(4,\)"):
        tf.harmonic(graph, [True, False], [1])
    with pytest.raises(tf.InputError, match="two different values") as failure:
        tf.harmonic(graph, [labels[0]] * 2, [1, 2])
    assert f"node {labels[0]!r} " in str(failure.value)


def test_resistance_resolves_any_collection_of_pairs(labels):
    graph, pairs = nx.path_graph(labels), [(labels[0], labels[2]), (labels[1], labels[3])]
    for collection in pairs, set(pairs), iter(pairs), nx.Graph(pairs).edges:
        assert tf.effective_resistance(graph, collection).tolist() == pytest.approx([2, 2])

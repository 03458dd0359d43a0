"""Electrical flows."""

import pytest
import torch

import torchflow as tf
from tests.graphs import make_random_tensor
from torchflow.graph import generators


@pytest.mark.parametrize("spread", [10, 1e14])
def test_flow_meets_demand(backend, device, spread):
    g = generators.grid(30, 30, weights="contrast", spread=spread).to(device)
    demand = make_random_tensor(device, 900)
    demand -= demand.mean()
    result = tf.electrical_flow(g, demand)
    assert (g.incidence().T @ result.flow - demand).norm() <= 1e-8 * demand.norm()
    assert float(result.energy) == pytest.approx(float((result.flow**2 / g.weight).sum()))


def test_energy_per_graph_and_balance_per_component(device):
    g = tf.Graph.from_graphs([generators.path(3), generators.path(2)], device=device)
    assert tf.electrical_flow(g, [1, 0, -1, 3, -3]).energy.tolist() == pytest.approx([2, 9])
    with pytest.raises(tf.InputError, match="sums to 1 on the component of node 0"):
        tf.electrical_flow(g, [1, 0, 0, 0, -1])


def test_results_in_edge_index_order(device):
    arcs = torch.tensor([[1, 0, 2, 1], [0, 1, 1, 2]], device=device)
    assert tf.electrical_flow(arcs, [1, 0, -1]).flow.tolist() == pytest.approx([-1, 1, -1, 1])
    resistance = tf.effective_resistance(arcs, weight=[2, 2, 4, 4])
    assert resistance.tolist() == pytest.approx([0.5, 0.5, 0.25, 0.25])

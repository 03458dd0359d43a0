"""Flow starts or ends at a TNTP zone, and never passes through one."""

import numpy as np
import pytest

import torchflow as tf
from tests.flow.checks import make_random_problem, solve_concurrent_lp


def write_network(path, edges, capacity, num_nodes, num_zones):
    links = [f"{u + 1} {v + 1} {c};" for u, v, c in zip(*edges, capacity, strict=True)]
    header = [f"<NUMBER OF NODES> {num_nodes}", f"<NUMBER OF LINKS> {len(links)}"]
    path.write_text("\n".join([*header, f"<FIRST THRU NODE> {num_zones + 1}", *links]))
    return path


@pytest.fixture
def g(tmp_path, device):
    """Zone 0 reaches zone 1 through zone 2 with capacity 90, or through node 3 with 10."""
    edges, capacity = [[0, 2, 0, 3], [2, 1, 3, 1]], [90, 90, 10, 10]
    return tf.read(write_network(tmp_path / "net.tntp", edges, capacity, 4, 3), device=device)


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_concurrent_flow_matches_linear_program(tmp_path, backend, device, seed, directed):
    edges, capacity, *_ = make_random_problem(seed, 9, "integer", False)
    ring = np.array([np.arange(9), np.roll(np.arange(9), 1)])
    edges, capacity = np.c_[edges, ring], np.r_[capacity, [2] * 9]
    file = tf.io.load(write_network(tmp_path / "net.tntp", edges, capacity, 9, 3), device=device)
    g, reverse = file.directed if directed else (file.graph, None)
    result = tf.concurrent_flow(g, [0, 1, 5], [1, 7, 2], reverse_capacity=reverse)
    supply = np.eye(9)[:, [0, 1, 5]] - np.eye(9)[:, [1, 7, 2]]
    arrays = (None if x is None else x.cpu().numpy() for x in (g.edges, g.weight, reverse))
    expected = solve_concurrent_lp(*arrays, supply, num_zones=3)
    assert result.value - 1e-7 <= expected <= result.bound + 1e-7


@pytest.mark.parametrize("method", ["auto", "electrical", "mwu", "paths"])
def test_max_flow_avoids_zones(g, method):
    assert tf.max_flow(g, 0, [1, 2], method=method).bound.tolist() == [10, 90]


def test_zones_survive_batching_and_reweighting(g):
    unrestricted = tf.Graph.from_edges(*g.to_edges())
    batch = tf.Graph.from_graphs([g.with_weight(2 * g.weight), unrestricted])
    result = tf.concurrent_flow(batch, [0, 4], [1, 5])
    assert result.value.tolist() == pytest.approx([20, 100], rel=0.01)
    assert [tf.max_flow(part, 0, 1).exact for part in batch.to_graphs()] == [20, 100]

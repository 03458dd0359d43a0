"""The repair of an interior point's flow, and the float32 rounds before it."""

import pytest
import torch

import torchflow as tf
from torchflow import kernels
from torchflow.benchmarks.families import create_grid_flow_problem
from torchflow.flow import excess_router, reweighted_solver


@pytest.mark.parametrize("max_forests", [0, excess_router.MAX_FORESTS])
def test_repair_conserves_flow(device, monkeypatch, max_forests):
    """Without forests, the electrical corrections alone must route the excess."""
    monkeypatch.setattr(excess_router, "MAX_FORESTS", max_forests)
    g, source, sink = create_grid_flow_problem(12, 12, device=device)
    result = tf.max_flow(g, source, sink, method="electrical")
    assert result.exact == tf.max_flow(g, source, sink, method="combinatorial").exact


def test_forest_prefers_the_edge_that_drains_an_excess():
    """Node 1 of the saturated path 0 → 1 → 2 has an excess, which only edge 0 can return."""
    ones, excess_difference = torch.ones(2), torch.tensor([-0.125, 0.125])
    (weight,) = excess_router._compute_forest_weight(ones, ones, ones, excess_difference)
    assert weight.tolist() == [0.25, 0]


def test_only_early_rounds_use_float32(monkeypatch):
    monkeypatch.setattr(reweighted_solver, "MIN_FLOAT32_EDGES", 0)
    dtypes, create_cg = [], reweighted_solver.ReweightedCG

    def record_dtype(matrix, *arguments):
        dtypes.append(matrix.shift.dtype)
        return create_cg(matrix, *arguments)

    monkeypatch.setattr(reweighted_solver, "ReweightedCG", record_dtype)
    g, source, sink = create_grid_flow_problem(100, 100)
    with kernels.override_backend(kernels.select_backend(g.device, 2**40)):
        result = tf.max_flow(g, source, sink, method="electrical")
    assert result.exact == tf.max_flow(g, source, sink).exact
    assert dtypes[1] == torch.float32 and dtypes[-1] == torch.float64

"""The Triton setup and fused formulas against their torch definitions, on many graph shapes."""

import math

import pytest
import torch

import torchflow as tf
from tests.graphs import make_random_tensor
from torchflow.benchmarks.families import FAMILIES
from torchflow.kernels import Backend, Csr, Laplacian
from torchflow.linalg.elimination import ParallelElimination

triton_backend = pytest.importorskip("torchflow.kernels._triton.backend")
setup = pytest.importorskip("torchflow.kernels._triton.setup")
REFERENCE_BACKEND = Backend()


@pytest.fixture
def backend(device, monkeypatch):
    if device.type == "cpu":  # the interpreter takes as long for any block
        monkeypatch.setattr(setup, "BLOCK", 2048)
    return triton_backend.TritonBackend()


@pytest.mark.parametrize("family", ["shuffled", "hubs-on-grid", "path", "star-of-cliques", "tree"])
def test_setup_matches_definitions(backend, device, family):
    g = FAMILIES[family](1500 if device.type == "cpu" else 2_000_000).to(device)
    pattern = backend.build_pattern(g.edges, g.num_nodes)
    expected_pattern = REFERENCE_BACKEND.build_pattern(g.edges, g.num_nodes)
    for field in ("indptr", "indices", "edge"):
        assert getattr(pattern, field).equal(getattr(expected_pattern, field))

    weight = make_random_tensor(device, g.num_edges).exp()
    for threshold in (0, 0.3, 1):
        matrix = pattern.with_values((weight * (weight > threshold))[pattern.edge])
        actual, expected = (
            backend.label_components(matrix),
            REFERENCE_BACKEND.label_components(matrix),
        )
        assert actual.size == expected.size and actual.label.equal(expected.label)

    shift = make_random_tensor(device, g.num_nodes).clamp(min=1) * 3 - 3
    matrix = Laplacian(pattern.with_values(weight[pattern.edge]), shift)
    excluded = shift >= REFERENCE_BACKEND.sum_rows(matrix.adjacency)
    results = []
    for each in (backend, REFERENCE_BACKEND):
        parts = each.select_aggregates(matrix.adjacency, excluded)
        coarse = each.contract_laplacian(matrix, parts)
        entries = coarse.adjacency.rows, coarse.adjacency.indices, coarse.adjacency.values
        results.append((parts.label, parts.indptr, parts.members, *entries, coarse.shift))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("family", ["road", "hubs-on-grid", "tree"])
def test_elimination_matches_definition(backend, device, family):
    g = FAMILIES[family](400 if device.type == "cpu" else 1_000_000).to(device)
    weight = make_random_tensor(device, g.num_edges).clamp(min=-1) + 1  # with zeros
    shift = make_random_tensor(device, g.num_nodes).clamp(min=1) - 1
    results = []
    for each in (backend, REFERENCE_BACKEND):
        pattern = each.build_pattern(g.edges, g.num_nodes)
        for values in (weight + 1, weight):  # the second elimination reuses the pattern's stages
            matrix = Laplacian(pattern.with_values(values[pattern.edge]), shift)
            elimination = ParallelElimination(matrix, each, g.num_nodes // 3)
        buffers = elimination.bind_buffers(3, each)
        buffers.b.copy_(make_random_tensor(device, g.num_nodes, 3))
        buffers.substitute_forward()
        buffers.core_x.copy_(buffers.core_b)
        buffers.substitute_backward()
        core = elimination.core
        results.append((core.adjacency.indices, core.adjacency.values, core.shift, buffers.x))
    torch.testing.assert_close(*results)


def test_chunks_cover_exactly_the_long_rows(backend, device):
    lengths = torch.tensor([0, 64, 65, 0, 513, 40_000, 1], device=device)
    tails = torch.repeat_interleave(lengths)
    g = tf.Graph.from_edges(tails, torch.arange(len(tails), device=device) + len(lengths))
    pattern = backend.build_pattern(g.edges, g.num_nodes)
    without_plans = Csr(pattern.indptr, pattern.indices, pattern.edge, g.num_nodes)
    for matrix in (pattern.with_values(pattern.edge), without_plans):
        offsets, bounds = setup.get_chunks(matrix)
        assert offsets[:8].diff().tolist() == [0, 0, 1, 0, 2, 64, 0]
        row, first, end = bounds.T
        covered = torch.zeros_like(lengths).index_add_(0, row, end - first)
        assert covered.equal(lengths * (lengths > 64)) and first[1:].equal(end[:-1])


@pytest.mark.parametrize("num_nodes", [0, 1, 3])
def test_setup_without_entries(backend, device, num_nodes):
    loops = torch.zeros(2, min(num_nodes, 1), dtype=torch.int64, device=device)
    pattern = backend.build_pattern(loops, num_nodes)
    matrix = pattern.with_values(pattern.edge.double())
    assert pattern.indptr.tolist() == [0] * (num_nodes + 1)
    assert backend.label_components(matrix).size == num_nodes
    assert (
        backend.select_aggregates(matrix, torch.ones(num_nodes, dtype=torch.bool, device=device))
        is None
    )


def test_walk_randomly(backend, device):
    pattern = FAMILIES["power-law"](500).to(device).pattern
    draws = (make_random_tensor(device, 6, 3, 7).abs() * 1e8).long()
    ends = [each.walk_randomly(pattern.with_values(None), draws) for each in (backend, Backend())]
    assert ends[0].equal(ends[1])


@pytest.mark.parametrize("column_count", [1, 3, 37])
def test_multiply_differences(backend, device, column_count):
    g = FAMILIES["mesh"](100).to(device)
    x, y = make_random_tensor(device, 2, g.num_nodes, column_count)
    expected = ((g.incidence().double() @ x) * (g.incidence().double() @ y)).sum(1)
    torch.testing.assert_close(backend.multiply_differences(g.edges, x, y), expected)


def apply_every_operation(x, y, mask):
    ratio = (x - y).abs().sqrt() / -y + 0.1 * (1 - x) - 3 / y.reciprocal()
    flags = (x < y) & (x <= 0.1) | ~mask & (x > y) | (x >= 1) & (x == y) | (x != x)
    extrema = x.maximum(y), x.minimum(y), x.fmax(y), y.fmin(x), x.clamp_min(0.1), x.clamp_max(y)
    extrema += ((x * y).nan_to_num(1.0, 2.0, 3.0),)
    return ratio, flags, torch.where(mask, ratio.addcmul(x, y), math.inf), mask.double(), *extrema


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fused_formula_matches_torch(backend, device, dtype):
    x, y = (
        make_random_tensor(device, 5, 70).to(dtype).T,
        make_random_tensor(device, 9).to(dtype)[3:8],
    )
    x[3], x[4], y[0] = math.nan, math.inf, math.nan
    inputs = x, y, x[:, 2:3] > 0
    actual = backend.apply_elementwise(apply_every_operation, *inputs)
    expected = torch.broadcast_tensors(*apply_every_operation(*inputs))
    tolerance = 100 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=tolerance, atol=tolerance)

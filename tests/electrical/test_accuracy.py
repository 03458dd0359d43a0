"""Low-weight bridges, tiny shifts and extreme scales."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import cg

import torchflow as tf
from tests.electrical.rational import RationalGraph
from tests.graphs import build_dense_laplacian, make_random_tensor, solve_exactly
from torchflow import kernels
from torchflow.graph import generators
from torchflow.kernels.cuda_backend import CudaBackend


@pytest.fixture(params=["small", "compiled", "cuda"])
def any_backend(request, device):
    element_count = 2**40 if request.param == "compiled" else 0
    with kernels.override_backend(
        CudaBackend() if request.param == "cuda" else kernels.select_backend(device, element_count)
    ):
        yield


def create_graph(edges, device):
    return tf.Graph.from_edges(*map(list, zip(*edges, strict=True)), device=device)


def assert_close_in_norm(actual, expected, rtol=1e-7):
    expected = np.asarray(expected, dtype=float)
    assert np.abs(actual.cpu().numpy() - expected).max() <= rtol * np.abs(expected).max()


@pytest.mark.parametrize("bridge", [1e-9, 1e-12, 1e-16])
def test_solve_across_small_bridge(any_backend, device, bridge):
    edges = [(0, 1, 8), (0, 2, 6), (1, 2, 5), (3, 4, 3), (3, 5, 3), (4, 5, 1), (2, 3, bridge)]
    expected = np.array([5, -6, 0, 0, 0, 0]) / 118
    x = tf.solve(create_graph(edges, device), [1, -1, 0, 0, 0, 0])
    assert_close_in_norm(x, expected - expected.mean())


@cache
def create_cluster(family):
    """Return a graph, an integer b that sums to 0, and SciPy's solution with x[0] = 0."""
    g = generators.grid(40, 40) if family == "grid" else generators.power_law(2500)
    b = np.random.default_rng(0).integers(-9, 10, g.num_nodes).astype(float)
    b[-1] -= b.sum()
    x, _ = cg(laplacian(g.to_scipy().astype(float)), b, rtol=1e-13)
    return g, b, x - x[0]


@pytest.mark.parametrize("family", ["grid", "expander"])
def test_currents_across_large_bridge(any_backend, force_multithreading, device, family):
    cluster, b, x = create_cluster(family)
    size, bridge = cluster.num_nodes, 1e-12
    u, v = torch.cat([cluster.edges, cluster.edges + size, torch.tensor([[0], [size]])], 1)
    weight = np.r_[np.ones(len(u) - 1), bridge]
    g = tf.Graph.from_edges(u, v, weight, device=device)
    demand = np.stack([np.r_[b, -2 * b]] * 2, 1)
    demand[[0, size], 1] += 1, -1  # in this column, a unit current crosses the bridge
    result, potential = tf.electrical_flow(g, demand), np.r_[x, -2 * x]
    assert_close_in_norm(result.potential[:, 0], potential - potential.mean())
    flow = weight * (potential[u] - potential[v])
    assert_close_in_norm(result.flow, np.stack([flow, np.r_[flow[:-1], 1]], 1))
    energy = demand[:, 0] @ potential
    np.testing.assert_allclose(result.energy.cpu(), [energy, energy + 1 / bridge], rtol=1e-7)


@pytest.mark.parametrize("shift", [1e-12, 1e-16])
def test_solve_with_tiny_shift(any_backend, device, shift):
    g, b = generators.grid(10, 10, device=device), np.r_[1.0, -1, np.zeros(98)]
    expected = np.linalg.pinv(build_dense_laplacian(g), 1e-10, True) @ b
    assert_close_in_norm(tf.solve(g, b, shift=shift), expected)


@pytest.mark.parametrize("edge_index", range(5))
def test_betweenness_on_path_with_weak_edge(device, edge_index):
    weight = [0.7, 1.3, 3.0, 0.9, 2.1]
    weight[edge_index] = 1.1e-16
    g = generators.path(6).with_weight(weight).to(device)
    assert_close_in_norm(tf.current_flow_betweenness(g, normalized=False), [0, 4, 6, 6, 4, 0])
    assert_close_in_norm(tf.edge_current_flow_betweenness(g, normalized=False), [5, 8, 9, 8, 5])


GRID_EDGES = generators.grid(2, 3).edges.tolist()
TWO_LEVEL_GRAPHS = [
    [(0, 1, 3e-30), (0, 3, 4e-30), (1, 2, 6), (1, 4, 5e-30), (2, 5, 1), (3, 4, 1), (4, 5, 8e-30)],
    list(zip(*GRID_EDGES, [1e-12, 1e-12, 1e-12, 1, 1e-12, 1, 1e-12], strict=True)),
]


@pytest.mark.parametrize("edges", TWO_LEVEL_GRAPHS)
def test_resistances_with_two_level_weights(any_backend, device, edges):
    exact = RationalGraph(6, edges)
    expected = [float(exact.compute_resistance(u, v)) for u, v, _ in edges]
    np.testing.assert_allclose(tf.effective_resistance(create_graph(edges, device)).cpu(), expected)


@pytest.mark.parametrize(("rows", "seed"), [(10, 0), (10, 1), (15, 2)])
def test_leverage_sum_with_two_level_weights(device, rows, seed):
    g = generators.grid(rows, 19, device=device)
    weight = 1e-9 ** (make_random_tensor(device, g.num_edges, seed=seed) > 0).double()
    leverage = weight * tf.effective_resistance(g, weight=weight)
    assert float(leverage.sum()) == pytest.approx(g.num_nodes - 1, rel=1e-9)


def test_resistance_gradient_at_large_weight_ratio(device):
    g = generators.path(4, device=device)
    weight = torch.tensor([2, 1e-12, 4], dtype=torch.float64, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(tf.effective_resistance(g, weight=weight).log().sum(), weight)
    torch.testing.assert_close(gradient, -1 / weight.detach())


@pytest.mark.parametrize("weight_scale", [1, 1e-300, 1e300])
def test_components_have_separate_scales(any_backend, device, weight_scale):
    b_scale = 1e-170 if weight_scale == 1 else weight_scale
    g = create_graph([(0, 1, 1.0), (2, 3, weight_scale)], device)
    b, voltage = [1, -1, b_scale, -b_scale], b_scale / weight_scale
    np.testing.assert_allclose(tf.solve(g, b).cpu(), [0.5, -0.5, voltage / 2, -voltage / 2])
    np.testing.assert_allclose(tf.electrical_flow(g, b).flow.cpu(), [1, b_scale])
    np.testing.assert_allclose(tf.effective_resistance(g).cpu(), [1, 1 / weight_scale])
    np.testing.assert_allclose(tf.harmonic(g, [0, 2], [1, b_scale]).cpu(), np.abs(b))


@pytest.mark.parametrize("scale", [1e308, 1e-320])
def test_weights_at_float64_limits(any_backend, device, scale):
    g = create_graph([(0, 1, scale), (1, 2, scale), (0, 2, scale)], device)
    assert_close_in_norm(tf.solve(g, [scale, -scale, 0]), [1 / 3, -1 / 3, 0])
    assert_close_in_norm(tf.harmonic(g, [0, 1], [1e308, 1.5e308]), [1e308, 1.5e308, 1.25e308])
    assert_close_in_norm(tf.current_map(g, [3, -3, 0]), [3, 3, 1])
    assert_close_in_norm(tf.edge_current_flow_betweenness(g, normalized=False), [4 / 3] * 3)
    if scale > 1:
        assert_close_in_norm(tf.effective_resistance(g), [2 / 3 / scale] * 3)
        assert_close_in_norm(tf.total_resistance(g), 2 / scale)
        assert_close_in_norm(tf.current_flow_closeness(g), [0.75 * scale] * 3)


@pytest.mark.parametrize(("dtype", "weight"), [(torch.float32, 1e-40), (torch.float64, 1e-320)])
@pytest.mark.parametrize(
    "function",
    [
        tf.effective_resistance,
        tf.total_resistance,
        lambda g: tf.solve(g, [1, 0, -1]),
        lambda g: tf.LaplacianSolver(g).solve([1, 0, -1]),
        lambda g: tf.electrical_flow(g, [1, 0, -1]),
    ],
)
def test_overflow_raises(device, function, dtype, weight):
    g = generators.path(3, device=device)
    with pytest.raises(tf.InputError, match="overflows float"):
        function(g.with_weight(torch.full((2,), weight, dtype=dtype, device=device)))


def test_negligible_weights_do_not_raise(any_backend, device):
    """Gaussian kernels give weights down to the underflow limit, and outliers with no others."""
    grid = generators.grid(20, 20)
    u, v = torch.cat([grid.edges, torch.tensor([[0, 7, 9, 30], [399, 400, 400, 400]])], 1)
    weight = np.r_[np.ones(grid.num_edges), 1e-310, 1e-60, 2e-60, 3e-60]
    g, shift = tf.Graph.from_edges(u, v, weight, device=device), torch.zeros(401).double()
    shift[:2], b = 1, np.r_[1.0, np.zeros(400)]
    expected = solve_exactly(g, shift, torch.tensor(b))
    assert_close_in_norm(tf.solve(g, b, shift=shift.to(device)), expected)


@pytest.mark.parametrize("bridge", [1e-40, 1e-200, 1e-320])
def test_unresolvable_bridge_raises_without_advising_rtol(device, bridge):
    cluster = generators.grid(12, 12)
    u, v = torch.cat([cluster.edges, cluster.edges + 144, torch.tensor([[0], [144]])], 1)
    g = tf.Graph.from_edges(u, v, np.r_[np.ones(len(u) - 1), bridge], device=device)
    with pytest.raises(tf.ConvergenceError, match="lightest edges") as failure:
        tf.effective_resistance(g, [(5, 6)])
    assert "rtol" not in str(failure.value)


@pytest.mark.parametrize("weights", ["uniform", "anisotropic", "contrast"])
def test_ordinary_input_skips_compensated_residuals(device, monkeypatch, weights):
    monkeypatch.setattr("torchflow.linalg.refinement.compute_residual", pytest.fail)
    g = generators.grid(70, 70, weights=weights, device=device)
    b = torch.cat(
        [make_random_tensor(device, 4900, 1), torch.eye(4900, 2, device=device).diff()], 1
    )
    assert (tf.LaplacianSolver(g).solve(b).residual <= 1e-8).all()


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda g, **options: tf.solve(g, [1, 0, -1], **options), "rtol"),
        (lambda g, **options: tf.harmonic(g, [0], [1], **options), "rtol"),
        (lambda g, **options: tf.current_map(g, [1, 0, -1], **options), "rtol"),
        *((tf.effective_resistance, name) for name in ("eps", "projections", "seed")),
        *((tf.resistance_embedding, name) for name in ("dim", "seed", "rtol")),
        (tf.resistance_shortcuts, "num_edges"),
        (lambda g, **options: tf.resistance_shortcuts(g, 1, **options), "new_weight"),
        (lambda g, **options: tf.resistance_shortcuts(g, 1, **options), "seed"),
    ],
)
def test_invalid_scalars_raise(device, function, name):
    for value in ("x", math.nan, 10**400, -0.5):
        with pytest.raises(tf.InputError, match=name):
            function(generators.path(3, device=device), **{name: value})


@pytest.mark.parametrize("degree", [1, 4])
def test_outlier_node_does_not_disturb_resistances(device, degree):
    grid, pairs = generators.grid(30, 30), [(5, 99)]
    u, v = torch.cat([grid.edges, torch.tensor([[3, 17, 50, 70], [900] * 4])[:, :degree]], 1)
    g = tf.Graph.from_edges(u, v, np.r_[np.ones(grid.num_edges), [1e-60] * degree], device=device)
    inverse = np.linalg.inv(build_dense_laplacian(grid) + 1)
    expected = inverse[5, 5] + inverse[99, 99] - 2 * inverse[5, 99]
    assert_close_in_norm(tf.effective_resistance(g, pairs), expected)
    with pytest.raises(tf.ConvergenceError, match="lightest edges"):
        tf.effective_resistance(g, projections=16)

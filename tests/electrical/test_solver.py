import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchflow as tf
from tests.graphs import (
    build_dense_laplacian,
    make_edge_case_graph,
    make_random_tensor,
    solve_exactly,
)
from torchflow import kernels
from torchflow.graph import generators
from torchflow.linalg import system

FAMILIES = {
    "uniform": lambda: generators.grid(50, 50),
    "anisotropic": lambda: generators.grid(50, 50, weights="anisotropic"),
    "contrast": lambda: generators.grid(50, 50, weights="contrast"),
    "cube": lambda: generators.grid(12, 12, 12),
    "image": lambda: generators.image(50, 50),
    "mesh": lambda: generators.mesh(2000),
    "road": lambda: generators.road(3000),
    "knn": lambda: generators.knn(2000, 8),
    "power law": lambda: generators.power_law(8000),
    "tree": lambda: generators.tree(3000),
    "path": lambda: generators.path(3000),
}


def compute_true_residual(g, x, b):
    laplacian = g.laplacian().double()
    return (b - laplacian @ x).norm(dim=0) / b.norm(dim=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_iteration_count_by_family(backend, device, family):
    g = FAMILIES[family]().to(device)
    b = make_random_tensor(device, g.num_nodes, 1)
    solution = tf.LaplacianSolver(g).solve(b)
    residual = compute_true_residual(g, solution.x, b - b.mean(0))
    assert residual <= 1e-8 and solution.iterations <= 40
    torch.testing.assert_close(solution.residual, residual, rtol=0.1, atol=1e-10)


@given(st.integers(0, 10**6), st.sampled_from([1, 2, 9, 40, 700]), st.booleans())
def test_solve_matches_pseudoinverse(device, seed, size, shifted):
    g = make_edge_case_graph(seed, size, device)
    b = make_random_tensor(device, size, 3, seed=seed)
    shift = make_random_tensor(device, size, seed=seed + 1).sub(1.5).clamp(min=0) * shifted
    expected = np.linalg.pinv(build_dense_laplacian(g, shift), 1e-11, True) @ b.cpu().numpy()
    x = tf.solve(g, b, shift=shift)
    np.testing.assert_allclose(x.cpu(), expected, atol=1e-6 * abs(expected).max() + 1e-14)


@pytest.mark.parametrize("shift", [0, 1e-9, 1])
def test_tolerance_per_component_and_column(backend, device, shift):
    scales = [1e-14, 1, 1e14]
    graphs = [generators.grid(25, 25), generators.mesh(600), generators.path(3)]
    graphs = [
        g.with_weight(g.weight * scale).to(device) for g, scale in zip(graphs, scales, strict=True)
    ]
    batch = tf.Graph.from_graphs(graphs)
    units = torch.tensor(scales, dtype=torch.float64, device=device)[batch.batch]
    b = make_random_tensor(device, batch.num_nodes, 3) * units.flip(0)[:, None]
    b[:, 1] *= 1e-30
    b[batch.batch != 2, 2] = 0
    x = tf.solve(batch, b, shift=shift * units)
    for index, g in enumerate(graphs):
        rows = batch.batch == index
        matrix = build_dense_laplacian(g, shift * units[rows])
        expected = np.linalg.pinv(matrix, 1e-13, True) @ b[rows].cpu().numpy()
        error = np.linalg.norm(x[rows].cpu().numpy() - expected, axis=0)
        assert (error <= 1e-5 * np.linalg.norm(expected, axis=0)).all()


def test_multigrid_converges_with_many_components(backend, device):
    grids = [generators.grid(side, side, weights="integer") for side in range(2, 28)]
    g = tf.Graph.from_graphs(grids * 4).to(device)
    solution = tf.LaplacianSolver(g).solve(make_random_tensor(device, g.num_nodes))
    assert solution.residual <= 1e-8 and 1 < solution.iterations <= 30


@pytest.mark.parametrize("spread", [1e6, 1e12, 1e20])
def test_large_weight_ratios_match_exact_elimination(backend, device, spread):
    g = generators.grid(26, 26, weights="contrast", spread=spread).to(device)
    shift = torch.zeros(g.num_nodes, dtype=torch.float64, device=device)
    shift[0] = 1
    b = make_random_tensor(device, g.num_nodes).abs()
    np.testing.assert_allclose(
        tf.solve(g, b, shift=shift).cpu(), solve_exactly(g, shift, b), rtol=1e-6
    )


@pytest.mark.parametrize("bridge_weight", [1e-5, 1e-9, 1e-14])
def test_harmonic_across_small_bridges(backend, device, bridge_weight):
    region = generators.grid(20, 20).edges
    bridges = torch.tensor([[399, 799], [400, 800]])
    u, v = torch.cat([region, region + 400, region + 800, bridges], 1).to(device)
    weight = torch.ones(len(u), dtype=torch.float64, device=device)
    weight[-2], weight[-1] = 3 * bridge_weight, bridge_weight
    x = tf.harmonic(tf.Graph.from_edges(u, v, weight), [0, 1199], [0, 1])
    assert (x[400:800] - 0.25).abs().max() < 1e-7 + 10 * bridge_weight


def test_solve_converges_at_rounding_floor(device):
    size = 30_000
    b = torch.linspace(-1, 1, size, dtype=torch.float64, device=device)
    solution = tf.LaplacianSolver(generators.path(size, device=device)).solve(b, rtol=1e-12)
    expected = -torch.cat([b.new_zeros(1), b.cumsum(0).cumsum(0)[:-1]])
    expected -= expected.mean()
    assert solution.residual > 1e-12
    assert (solution.x - expected).norm() < 1e-9 * expected.norm()


def test_jacobi_falls_back_to_multigrid(device):
    core, tail = generators.power_law(20_000), generators.grid(3, 600)
    u, v = torch.cat([core.edges, tail.edges + 19_999], 1).to(device)
    g = tf.Graph.from_edges(u, v)
    b = make_random_tensor(device, g.num_nodes, 1)
    solution = tf.LaplacianSolver(g).solve(b)
    assert compute_true_residual(g, solution.x, b - b.mean()) <= 1e-8 and solution.iterations < 70


@pytest.mark.parametrize("small", [False, True])
def test_bridge_between_expanders(device, small):
    half = generators.power_law(6000, 8).edges
    other = torch.triu_indices(40, 40, 1) if small else half
    u, v = torch.cat([half, other + 6000, torch.tensor([[17], [6001]])], 1).to(device)
    g = tf.Graph.from_edges(u, v, torch.ones(len(u), dtype=torch.float64, device=device))
    assert 0.3 < tf.effective_resistance(g, projections=16)[-1] < 2
    b = torch.zeros(g.num_nodes, dtype=torch.float64, device=device)
    b[5000], b[5001] = 1, -1
    x = tf.solve(g, b, rtol=1e-6)
    assert (x[6000:] - x[17]).norm() < 1e-5 * x.norm()  # no current crosses the bridge


def test_expander_has_one_level(device):
    assert "levels=8000," in repr(tf.LaplacianSolver(generators.power_law(8000, device=device)))


def test_weight_columns(device):
    g = make_edge_case_graph(3, 300, device)
    weight, b = make_random_tensor(device, g.num_edges, 3).exp(), make_random_tensor(device, 300, 3)
    weight[::2, 1] = 0
    for rhs in (b, b[:, 0]):
        x = tf.solve(g, rhs, weight=weight)
        for j in range(3):
            single = tf.solve(g, rhs[:, j] if rhs.ndim == 2 else rhs, weight=weight[:, j])
            torch.testing.assert_close(x[:, j], single, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-150, 1e-14, 1e14, 1e150])
def test_scale_invariance(device, scale):
    g = generators.mesh(600, device=device)
    b = make_random_tensor(device, 600)
    scaled = tf.solve(g, b / scale, weight=g.weight * scale) * scale * scale
    torch.testing.assert_close(scaled, tf.solve(g, b), rtol=1e-6, atol=1e-6)


def test_dtypes_shapes_and_empty_input(device):
    u, v = torch.tensor([[0, 1], [1, 2]], device=device)
    g, b = tf.Graph.from_edges(u, v), torch.tensor([1, 0, -1], device=device)
    assert tf.solve(g, b).dtype == torch.float32
    assert tf.solve(g, b.half()).dtype == torch.float16
    assert tf.solve(g, b.float(), weight=u.double() + 1).dtype == torch.float64
    assert tf.solve(g, b.new_zeros(3, 0)).shape == (3, 0)
    assert not tf.solve(g, b * 0 + 0.1).any()
    for size in (0, 1, 500):
        edgeless = tf.Graph.from_edges(u[:0], v[:0], num_nodes=size)
        ones = torch.ones(size, device=device)
        assert not tf.solve(edgeless, ones).any()
        torch.testing.assert_close(tf.solve(edgeless, ones, shift=4), ones / 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": [1, 2]}, "one row per node"),
        ({"b": [1, math.nan, 0]}, "NaN or infinite in row 1"),
        ({"shift": [0, 0, -1]}, "negative at node 2"),
        ({"weight": [1, -1]}, "negative"),
        ({"weight": np.ones((2, 3)), "b": np.ones((3, 2))}, "columns differ"),
        ({"rtol": -1}, "rtol"),
    ],
)
def test_invalid_input_raises(device, options, message):
    with pytest.raises(tf.InputError, match=message):
        tf.solve(generators.path(3, device=device), **{"b": [1, 0, -1], **options})


def test_convergence_error_has_best_solution(device, monkeypatch):
    limited_strategy = system.Strategy(
        torch.float32, True, math.inf, 0.1, max_iterations=2, max_passes=1
    )
    monkeypatch.setattr(system, "SINGLE", limited_strategy)
    monkeypatch.setattr(system, "DOUBLE", limited_strategy)
    with pytest.raises(tf.ConvergenceError) as failure, kernels.override_backend(kernels.Backend()):
        tf.solve(generators.grid(40, 40, device=device), make_random_tensor(device, 1600))
    assert 1e-8 < failure.value.best.residual < 1


def test_solver_updates_pickling_and_threads(device):
    g = generators.grid(70, 70, device=device)
    weight, b = g.weight.clone(), make_random_tensor(device, g.num_nodes)
    solver = tf.LaplacianSolver(g, weight=weight)
    x = solver.solve(b).x
    with ThreadPoolExecutor(3) as pool:
        for each in pool.map(lambda _: solver.solve(b).x, range(3)):
            torch.testing.assert_close(each, x)
    torch.testing.assert_close(pickle.loads(pickle.dumps(solver)).solve(b).x, x)
    weight *= 2
    torch.testing.assert_close(solver.solve(b).x, x / 2)
    solver.update(weight * 2)
    torch.testing.assert_close(solver.solve(b).x, x / 4)
    assert "levels=4900 > " in repr(solver)


def test_progress_ends_at_one(device):
    reports = []
    tf.solve(
        generators.grid(40, 40, device=device),
        make_random_tensor(device, 1600),
        callback=reports.append,
    )
    assert all(0 <= each.fraction <= 1 for each in reports) and reports[-1].fraction > 0.9


def create_solver(form, parameter):
    """Return a solver on the path 0-1-2, with the weights of its four arcs in `parameter`."""
    arcs = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]], device=parameter.device)
    if form == "arcs":
        return tf.LaplacianSolver(arcs, weight=parameter)
    return tf.LaplacianSolver(tf.Graph.from_edges(*arcs, parameter))


@pytest.mark.parametrize("form", ["arcs", "graph"])
def test_solver_deepcopy_follows_copied_parameter(device, form):
    parameter, b = torch.nn.Parameter(torch.ones(4, device=device)), [1, 0, -1]
    solver = create_solver(form, parameter)
    x = solver.solve(b).x
    copied_solver, copied_parameter = copy.deepcopy((solver, parameter))
    with torch.no_grad():
        copied_parameter.mul_(2)
    for _ in range(2):
        halved = copied_solver.solve(b).x
        halved[0].backward()
    torch.testing.assert_close(halved, x / 2)
    torch.testing.assert_close(solver.solve(b).x, x)
    assert copied_parameter.grad.any() and parameter.grad is None


@pytest.mark.parametrize("library", ["scipy", "torch"])
def test_solver_follows_sparse_matrix_values(device, library):
    g, b = generators.path(3, device=device), [1, 0, -1]
    matrix = g.to_scipy() if library == "scipy" else g.adjacency()
    solver = tf.LaplacianSolver(matrix)
    x = solver.solve(b).x
    (matrix.data if library == "scipy" else matrix.values())[:] *= 2
    torch.testing.assert_close(solver.solve(b).x, x / 2)


@given(st.integers(0, 10**6), st.sampled_from([3, 12, 60, 500]))
def test_harmonic_matches_dense_solve(device, seed, size):
    g = make_edge_case_graph(seed, size, device)
    fixed = np.random.default_rng(seed).permutation(size)[: 1 + size // 10]
    free, values = np.setdiff1d(np.arange(size), fixed), make_random_tensor(device, len(fixed), 2)
    matrix, expected = build_dense_laplacian(g), np.zeros((size, 2))
    expected[fixed] = values.cpu().numpy()
    inverse = np.linalg.pinv(matrix[np.ix_(free, free)], 1e-11, True)
    expected[free] = -inverse @ matrix[free] @ expected
    x = tf.harmonic(g, fixed, values)
    np.testing.assert_allclose(x.cpu(), expected, atol=1e-6)
    assert torch.equal(x[fixed], values)


def test_harmonic_masks_duplicates_and_weight_columns(device):
    g = generators.path(3, device=device)
    assert tf.harmonic(g, [True, False, True], [2, 4]).tolist() == pytest.approx([2, 3, 4])
    assert tf.harmonic(g, [0, 2, 0], [2, 4, 2]).tolist() == pytest.approx([2, 3, 4])
    assert tf.harmonic(g, [], []).tolist() == [0, 0, 0]
    x = tf.harmonic(g, [0, 2], [0, 1], weight=[[1, 1], [1, 3]])
    assert x[1].tolist() == pytest.approx([0.5, 0.75])
    with pytest.raises(tf.InputError, match="two different values"):
        tf.harmonic(g, [0, 0], [1, 2])
    with pytest.raises(tf.InputError, match="0 to 2"):
        tf.harmonic(g, [-1], [1])

"""The one-thread multigrid of medium-sized graphs, against dense algebra and SuperLU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import diags_array
from scipy.sparse.linalg import spsolve

import torchflow as tf
from torchflow.electrical.laplacian_operator import LaplacianOperator
from torchflow.graph import generators
from torchflow.linalg.sequential_multigrid import SequentialMultigrid


def create_solver(g):
    shift = np.zeros(g.num_nodes)
    return SequentialMultigrid.from_arrays(g.edges.numpy(), g.weight.double().numpy(), shift)


def solve_by_superlu(g, b):
    adjacency = g.to_scipy().astype(float)
    matrix = (diags_array(adjacency.sum(1)) - adjacency).tocsc()
    x = np.append(0, spsolve(matrix[1:, 1:], (b - b.mean())[1:], "MMD_AT_PLUS_A"))
    return x - x.mean()


@given(st.integers(0, 2**31), st.sampled_from([0.6, 1.2, 2, 5]), st.booleans(), st.booleans())
def test_solution_matches_pseudoinverse(seed, edges_per_node, is_shifted, is_warm):
    random, size = np.random.default_rng(seed), 120
    u = random.integers(size, size=int(edges_per_node * size))  # with loops and repeats
    v = (u + random.integers(random.choice([4, size]), size=len(u))) % size
    unit = 1e14 ** (seed % 3 - 1)
    weight = unit * 100 ** random.random(len(u)) * (random.random(len(u)) > 0.1)
    shift = unit * is_shifted * 1e3 ** random.random(size) * (random.random(size) < 0.1)
    b = random.normal(size=(size, 3)) * [1, 0, 1e-9]
    matrix = tf.Graph.from_edges(u, v, weight, num_nodes=size).laplacian(shift).to_dense().numpy()
    expected = np.linalg.pinv(matrix, rtol=1e-12, hermitian=True) @ b
    guess = expected * (1 + 1e-4 * random.normal(size=b.shape)) if is_warm else None
    solver = SequentialMultigrid.from_arrays(np.array((u, v)), weight, shift)
    x, residual, _ = solver.solve_block(b, 1e-8, guess)
    assert (np.linalg.norm(x - expected, axis=0) <= 1e-7 * np.linalg.norm(expected, axis=0)).all()
    assert (residual <= 1e-8).all()


@pytest.mark.parametrize(
    ("create_graph", "max_iterations"),
    [
        (lambda: generators.mesh(3000), 20),
        (lambda: generators.grid(70, 70, weights="contrast"), 30),
        (lambda: generators.road(9000), 20),
        (lambda: generators.tree(9000), 1),
        (lambda: generators.power_law(1700), 10),
    ],
)
def test_medium_graph_needs_no_general_setup(create_graph, max_iterations):
    g = create_graph()
    b = np.random.default_rng(0).normal(size=g.num_nodes)
    operator = LaplacianOperator(g, g.weight)
    solution, expected = operator.solve(torch.from_numpy(b), 1e-8), solve_by_superlu(g, b)
    assert operator.setups.system is None
    assert solution.iterations <= max_iterations
    assert np.linalg.norm(solution.x.numpy() - expected) <= 1e-7 * np.linalg.norm(expected)
    assert tf.solve(g, torch.from_numpy(b)).equal(solution.x)


def test_error_across_a_bottleneck_is_resolved():
    half = generators.power_law(500)
    edges = torch.cat((half.edges, half.edges + 500, torch.tensor([[0], [500]])), 1)
    g = tf.Graph.from_edges(
        *edges, torch.ones(edges.shape[1]).double().index_fill(0, torch.tensor(-1), 2e-3)
    )
    b = np.random.default_rng(0).normal(size=(2, 500))
    b = (b - b.mean(1, keepdims=True) + [[1e-6], [-1e-6]]).ravel()
    x, expected = create_solver(g).solve_block(b[:, None], 1e-4)[0][:, 0], solve_by_superlu(g, b)
    assert np.linalg.norm(x - expected) <= 1e-3 * np.linalg.norm(expected)


def test_extreme_values_are_left_to_the_general_solver():
    assert create_solver(tf.Graph.from_edges([0, 1, 2], [1, 2, 3], [1, 1e-11, 1])) is None
    solver = create_solver(generators.path(4))
    for value in (1e-200, 1e200, np.nan, np.inf):
        assert solver.solve_block(np.array([[value], [0], [0], [0]]), 1e-8) is None

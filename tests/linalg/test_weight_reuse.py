"""What the CPU kernels cache for new weights on one pattern, against dense algebra."""

import pytest
import torch

import torchflow as tf
from tests.graphs import build_dense_laplacian, make_edge_case_graph, make_random_tensor
from torchflow import kernels
from torchflow.graph import generators
from torchflow.kernels import Laplacian
from torchflow.linalg.elimination import eliminate_low_degree_nodes


def iterate_matrices(g, dtype=torch.float64):
    """Yield four Laplacians on the pattern of `g`, each with its dense form."""
    for seed in range(4):
        weight = make_random_tensor("cpu", g.num_edges, seed=seed).exp()
        shift = make_random_tensor("cpu", g.num_nodes, seed=seed).abs()
        matrix = Laplacian(g.pattern.with_values(weight[g.pattern.edge]), shift).to(dtype)
        yield matrix, torch.tensor(build_dense_laplacian(g.with_weight(weight), shift)).to(dtype)


def to_dense(matrix):
    adjacency, weights = matrix.adjacency, matrix.shift.new_zeros(matrix.size, matrix.size)
    weights.index_put_((adjacency.rows, adjacency.indices.long()), adjacency.values, True)
    return torch.diag(weights.sum(1) + matrix.shift) - weights


@pytest.fixture
def numba_backend(force_multithreading):
    return kernels.select_backend(torch.device("cpu"), 2**40)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_repeated_contraction(numba_backend, dtype):
    matrices = list(iterate_matrices(generators.mesh(300), dtype))
    parts = numba_backend.select_aggregates(matrices[0][0].adjacency, torch.arange(300) % 9 == 0)
    indicator = torch.nn.functional.one_hot(parts.label.long())[:, :-1].to(dtype)
    results = [numba_backend.contract_laplacian(matrix, parts) for matrix, _ in matrices]
    for coarse, (_, dense) in zip(results, matrices, strict=True):
        torch.testing.assert_close(to_dense(coarse), indicator.T @ dense @ indicator)
        assert coarse.adjacency.plans is results[0].adjacency.plans


@pytest.mark.parametrize("seed", range(3))
def test_repeated_elimination(numba_backend, seed):
    graphs = (
        make_edge_case_graph(seed, 60, "cpu"),
        generators.road(150, seed=seed),
        generators.path(30),
    )
    matrices = list(iterate_matrices(tf.Graph.from_graphs(graphs)))
    results = [eliminate_low_degree_nodes(matrix, numba_backend) for matrix, _ in matrices]
    for elimination, (_, dense) in zip(results, matrices, strict=True):
        schur_complement = dense.inverse()[elimination.kept][:, elimination.kept].inverse()
        torch.testing.assert_close(to_dense(elimination.core), schur_complement)
    assert results[3].core.adjacency.plans is results[1].core.adjacency.plans


@pytest.mark.parametrize(
    "g", [generators.grid(40, 40), generators.road(3000)], ids=["grid", "road"]
)
def test_update_solves_with_new_weights(numba_backend, g):
    b, shift = (
        make_random_tensor("cpu", g.num_nodes),
        torch.full((g.num_nodes,), 1e-3, dtype=torch.float64),
    )
    incidence = g.incidence().double()
    with kernels.override_backend(numba_backend):
        solver = tf.LaplacianSolver(g, shift=shift)
        for seed in range(4):
            weight = g.weight.double() * (
                1 + make_random_tensor("cpu", g.num_edges, seed=seed).tanh() / 2
            )
            solver.update(weight)
            x = solver.solve(b).x
            assert (
                incidence.T @ (weight * (incidence @ x)) + shift * x - b
            ).norm() < 2e-8 * b.norm()


@pytest.mark.parametrize(
    ("new", "expected"),
    [([3, 0, 1], [0.25, 1.5]), ([3, 1, 4], [1, float("inf")]), ([0, -0.0, 4], [0, 1])],
)
@pytest.mark.parametrize("element_count", [1, 10**6])
def test_ratio_range_takes_unchanged_zeros_as_one(new, expected, element_count):
    new, old = torch.tensor([new, [2, 0, 4]], dtype=torch.float64)
    backend = kernels.select_backend(old.device, element_count)
    assert torch.stack(backend.compute_ratio_range(new, old)).tolist() == expected

import math
from collections import defaultdict

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchflow import Graph, InputError, kernels
from torchflow.graph import generators

arcs = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(-3, 9)), max_size=25)
COMBINE = {"sum": sum, "mean": np.mean, "max": max}


@given(arcs, st.sampled_from(sorted(COMBINE)))
def test_symmetrize_matches_reference(device, triples, symmetrize):
    pairs = defaultdict(lambda: defaultdict(int))
    for u, v, w in triples:
        pairs[frozenset((u, v))][u, v] += w
    table = torch.tensor(triples, dtype=torch.int64, device=device).reshape(-1, 3).T
    g = Graph.from_edge_index(table[:2], table[2], symmetrize=symmetrize)
    assert g.edges.T.tolist() == [list(next(iter(directions))) for directions in pairs.values()]
    assert g.weight.tolist() == [
        COMBINE[symmetrize](list(directions.values())) for directions in pairs.values()
    ]


def test_gradient_splits_between_opposite_arcs(device):
    weight = torch.tensor([1, 1 + 1e-6, 3], dtype=torch.float64, device=device, requires_grad=True)
    g = Graph.from_edge_index([[0, 1, 1], [1, 0, 1]], weight)
    g.weight.sum().backward()
    assert g.weight.tolist() == pytest.approx([1 + 5e-7, 3], rel=1e-12)
    assert weight.grad.tolist() == [0.5, 0.5, 1]


@pytest.mark.parametrize("weight", [2**62 + 1, math.inf, 1.7e308, 5e-324])
def test_extreme_weights_are_exact(weight):
    assert Graph.from_edge_index([[0, 1], [1, 0]], [weight] * 2).weight.tolist() == [weight]


@pytest.mark.parametrize("weights", [[1e-14, 1.1e-14], [math.inf, 1.0], [0, 1]])
def test_asymmetry_error_names_nodes(weights):
    with pytest.raises(InputError, match=r"disagree: 4 -> 2 weighs .*symmetrize"):
        Graph.from_edge_index([[4, 2], [2, 4]], weights)


def test_integer_overflow_raises():
    with pytest.raises(InputError, match="beyond int64"):
        Graph.from_edge_index([[0, 1], [1, 0]], [2**62, 2**62], symmetrize="sum")


@pytest.mark.parametrize(
    ("make", "directed"),
    [
        (Graph.from_edge_index, [[0], [1]]),
        (Graph.from_scipy, sp.csr_array([[0, 1], [0, 0]])),
        (Graph.from_sparse, torch.tensor([[0, 1], [0, 0]]).to_sparse()),
        (Graph.from_networkx, nx.DiGraph([(0, 1)])),
    ],
)
def test_directed_input_requires_symmetrize(make, directed):
    with pytest.raises(InputError, match=r"directed.*symmetrize"):
        make(directed)
    with pytest.raises(InputError, match="symmetrize is 'min'"):
        make(directed, symmetrize="min")
    assert make(directed, symmetrize="mean").weight.tolist() == [1]


def run_on_cpu_backends(make):
    """Yield the result of `make`, or its error message, on each CPU backend."""
    for backend in (kernels.Backend(), kernels.select_backend(torch.device("cpu"), 2**30)):
        with kernels.override_backend(backend):
            try:
                g, *rest = make()
                yield [t.tolist() for t in (g.edges, g.weight, *rest)]
            except InputError as error:
                yield str(error)


@given(arcs, st.booleans(), st.sampled_from(["csr", "csc", "coo"]))
def test_compiled_conversions_match_reference(triples, mirrored, layout):
    u, v, w = np.array(triples, dtype=np.int64).reshape(-1, 3).T
    matrix = sp.coo_array((w / 2, (u, v)), shape=(5, 5))
    matrix = (matrix + matrix.T if mirrored else matrix).asformat(layout)
    for make in (
        lambda: [Graph.from_edge_index([u, v], w, symmetrize="mean")],
        lambda: [Graph.from_edge_index(np.array(matrix.tocsr().nonzero()))],
        lambda: [Graph.from_scipy(matrix)],
        lambda: Graph.from_laplacian(-abs(matrix)),
    ):
        reference, compiled = run_on_cpu_backends(make)
        assert reference == compiled


def test_large_input_converts_inside_function_transforms(device):
    index, weight = generators.grid(100, 100, device=device).to_edge_index()
    gradient = torch.func.grad(lambda w: Graph.from_edge_index(index, w).weight.sum())(weight)
    assert (gradient == 0.5).all()


def test_parallel_pairing_matches_reference():
    index = np.random.default_rng(0).integers(500, size=(2, 200_000))
    reference, compiled = run_on_cpu_backends(
        lambda: [Graph.from_edge_index(index, symmetrize="sum")]
    )
    assert reference == compiled

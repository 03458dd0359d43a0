"""PageRank and the lazy walk on arcs, against dense algebra and NetworkX."""

from functools import partial

import networkx as nx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import torchflow as tf
from tests.diffusion.directed_graphs import create_dense_walk, make_arcs
from tests.graphs import make_random_tensor
from torchflow.diffusion.directed import Arcs
from torchflow.graph import generators

NORMALIZATIONS = ["random_walk", "row_stochastic", "symmetric"]
seeds, sizes = st.integers(0, 10**6), st.sampled_from([4, 12, 70])


def compute_dense_pagerank(arcs, weight, x, restart, normalization="random_walk"):
    matrix, is_dangling = create_dense_walk(arcs, weight, len(x), normalization)
    if normalization == "random_walk":
        matrix = matrix + torch.outer(x / x.sum(), is_dangling.double())
    else:
        matrix = matrix + is_dangling.diag()
    return torch.linalg.solve(torch.eye(len(x)).to(x) - (1 - restart) * matrix, restart * x)


def compute_dense_lazy_walk(arcs, weight, x, steps, normalization="random_walk"):
    matrix, is_dangling = create_dense_walk(arcs, weight, len(x), normalization)
    return ((matrix + (1 + is_dangling).diag()) / 2).matrix_power(steps) @ x


@settings(max_examples=15)
@given(seeds, sizes, st.sampled_from(NORMALIZATIONS), st.sampled_from([1e-3, 1e-9]))
def test_pagerank_tolerance(device, seed, size, normalization, rtol):
    (arcs, weight), restarts = make_arcs(seed, size, device), [0.15, 1e-4, 1]
    x = make_random_tensor(device, size, 2, seed=seed)
    x[:, 0] = x[:, 0].abs()
    options = {"restart": restarts, "normalization": normalization, "rtol": rtol}
    actual = tf.pagerank(arcs, x, weight=weight, **options)
    degree = x.new_zeros(size).index_add(0, arcs[1], weight)
    scale = degree.where(degree > 0, 1).rsqrt() if normalization == "symmetric" else 1
    order = 1 if normalization == "random_walk" else torch.inf
    for restart, result in zip(restarts, actual, strict=True):
        for start, column in zip(x.T, result.T, strict=True):
            error = column - compute_dense_pagerank(arcs, weight, start, restart, normalization)
            assert (scale * error).norm(order) <= rtol * (scale * start).norm(order)
    assert actual[..., 0].min() >= 0


@settings(max_examples=15)
@given(seeds, sizes, st.sampled_from(NORMALIZATIONS), st.sampled_from([0, 1, 6, 230]))
def test_lazy_walk_and_gradient_match_dense(device, seed, size, normalization, steps):
    (arcs, weight), x = make_arcs(seed, size, device), make_random_tensor(device, size, 2)
    actual = tf.lazy_walk(
        arcs, x, steps, weight=weight.requires_grad_(), normalization=normalization
    )
    expected = compute_dense_lazy_walk(arcs, weight, x, steps, normalization)
    torch.testing.assert_close(actual, expected)
    if steps:
        torch.testing.assert_close(*(torch.autograd.grad(y, weight, x) for y in (actual, expected)))


def test_dangling_mass_and_periodic_cycles(device):
    arcs = torch.tensor([[0, 1, 1, 3, 4, 4], [1, 2, 3, 0, 0, 2]], device=device)
    expected = [0.363308228106, 0.30881199389, 0.131245097403, 0.196634680601, 0.0]
    start = torch.tensor([0.75, 0, 0, 0.25, 0], dtype=torch.float64, device=device)
    assert tf.pagerank(arcs, start).tolist() == pytest.approx(expected, abs=1e-9)
    arcs = arcs.new_tensor([[0, 0, 1, 2, 3, 4, 5, 0], [1, 3, 2, 1, 4, 5, 3, 4]])
    expected = [
        0.0001,
        0.166658332917,
        0.166641667083,
        0.22220000037,
        0.22221111037,
        0.222188889259,
    ]
    rank = tf.pagerank(arcs, torch.eye(6).to(start)[0], restart=1e-4)
    assert rank.tolist() == pytest.approx(expected, abs=1e-8)


def test_light_slow_component_meets_the_tolerance(device):
    ring = torch.arange(61, device=device)
    fast_arcs = torch.cartesian_prod(ring[:5], ring[:5]).T + 61
    arcs = torch.cat((torch.stack((ring, ring.roll(-1))), fast_arcs), 1)
    x = torch.zeros(66, dtype=torch.float64, device=device)
    x[0], x[61] = 1e-200, 1e100
    expected = 0.01 * 0.99 ** ring.double() / (1 - 0.99**61)
    assert (tf.pagerank(arcs, x, restart=0.01)[:61] * 1e200 - expected).abs().sum() < 1e-8


def test_input_types_agree_with_networkx(device):
    graph = nx.gnp_random_graph(30, 0.05, seed=1, directed=True)
    expected = list(nx.pagerank(graph, tol=1e-13, max_iter=500).values())
    matrix = nx.to_scipy_sparse_array(graph)
    tensor = torch.tensor(matrix.toarray(), dtype=torch.float64, device=device).to_sparse()
    for arcs in (graph, matrix, tensor):
        assert tf.pagerank(arcs, [1 / 30] * 30).tolist() == pytest.approx(expected, abs=1e-8)


def test_graphs_and_weight_columns_are_independent(device):
    """The second graph is undirected, so its isolated node keeps its mass."""
    directed, undirected = (
        make_arcs(1, 9, device, 1)[0],
        torch.tensor([[0, 1], [1, 0]], device=device),
    )
    arcs, graph_index = (
        torch.cat((directed, undirected + 9), 1),
        torch.arange(12, device=device) // 9,
    )
    x, weight = make_random_tensor(device, 12).abs(), make_random_tensor(device, 11, 2).exp()
    weight = weight / weight.max() * x.new_tensor([1e-14, 1.7e308])
    actual = tf.pagerank(Arcs(arcs, None, 12, graph_index), x, weight=weight)
    for column, rank in zip(weight.T, actual.T, strict=True):
        expected = compute_dense_pagerank(directed, column[:9] / column.max(), x[:9], 0.15)
        torch.testing.assert_close(rank[:9], expected)
        torch.testing.assert_close(
            rank[9:], tf.pagerank(tf.Graph.from_edge_index(undirected, num_nodes=3), x[9:])
        )


@pytest.mark.parametrize("normalization", NORMALIZATIONS)
def test_symmetric_arcs_have_their_own_gradients(device, normalization):
    arcs, weight = generators.grid(2, 3, weights="integer", device=device).to_edge_index()
    weight, x = weight.double().requires_grad_(), make_random_tensor(device, 6).abs()
    options = {"weight": weight, "normalization": normalization, "rtol": 1e-12}
    pairs = [
        (
            tf.pagerank(arcs, x, restart=r, **options),
            compute_dense_pagerank(arcs, weight, x, r, normalization),
        )
        for r in (0.15, 1e-4)
    ]
    pairs.append(
        (
            tf.lazy_walk(arcs, x, 120, **options),
            compute_dense_lazy_walk(arcs, weight, x, 120, normalization),
        )
    )
    for pair in pairs:
        torch.testing.assert_close(*pair)
        torch.testing.assert_close(*(torch.autograd.grad(each, weight, x) for each in pair))


@pytest.mark.parametrize("name", ["pagerank", "row_stochastic", "lazy_walk"])
def test_derivatives_in_every_mode(device, name):
    arcs, weight = make_arcs(4, 6, device)
    x = make_random_tensor(device, 6, 2).abs()

    def call(weight, x):
        if name == "lazy_walk":
            return tf.lazy_walk(arcs, x, 3, weight=weight)
        restart = weight[None, :2].sigmoid() / 2
        normalization = "random_walk" if name == "pagerank" else name
        return tf.pagerank(
            arcs, x, restart=restart, weight=weight, normalization=normalization, rtol=1e-13
        )

    inputs = weight.sqrt().requires_grad_(), x.clone().requires_grad_()
    options = {"fast_mode": True, "nondet_tol": 1e-10}
    assert gradcheck(call, inputs, check_forward_ad=True, **options)
    assert gradgradcheck(call, inputs, **options)
    expected = torch.autograd.functional.jacobian(call, (weight, x))
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(call, (0, 1))(weight, x), expected)
    mapped = torch.vmap(partial(call, weight))(torch.stack((x, x.flip(0))))
    torch.testing.assert_close(mapped[1], call(weight, x.flip(0)))
    with pytest.raises(tf.InputError, match="vmap can batch only"):
        torch.vmap(call, (0, None))(weight.expand(2, -1), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda arcs: tf.pagerank(arcs, [1, 0], restart=0), "restart must be at least 1e-07"),
        (lambda arcs: tf.pagerank(arcs, [1, -1]), "sums to 0"),
        (lambda arcs: tf.pagerank(arcs, [1, 0], normalization=None), "directed"),
        (lambda arcs: tf.pagerank(arcs, [1, 0], weight=[-1]), "negative"),
        (lambda arcs: tf.lazy_walk(arcs, [1, 0], 10**7), "steps must be at most"),
        (lambda arcs: tf.lazy_walk(arcs, [1, 0], 1, normalization=None), "row_stochastic"),
    ],
)
def test_invalid_input_raises(device, call, message):
    with pytest.raises(tf.InputError, match=message):
        call(torch.tensor([[0], [1]], device=device))

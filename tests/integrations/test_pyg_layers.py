"""The layers follow PyG's conventions for parameters, weights, sparse matrices and batches."""

import copy

import pytest
import torch

import torchflow as tf
from tests.diffusion.directed_graphs import make_arcs
from tests.graphs import make_random_tensor
from torchflow.graph import generators

pyg = pytest.importorskip("torchflow.integrations.pyg", exc_type=ImportError)

from torch_geometric import EdgeIndex  # noqa: E402
from torch_geometric.data import Data  # noqa: E402
from torch_geometric.nn import APPNP  # noqa: E402
from torch_geometric.transforms import ToSparseTensor  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:Failing to pass a value to the 'type_params'", "ignore:Sparse (CSR|invariant)"
)
TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}
DIFFUSIONS = [pyg.HeatDiffusion, pyg.PageRankDiffusion]


@pytest.fixture(params=[*DIFFUSIONS, pyg.HarmonicPropagation])
def call_layer(request, device):
    """Return a function of (x, edge_index, edge_weight) that calls one kind of layer."""
    if request.param in DIFFUSIONS:
        return request.param([0.3, 0.6]).to(device)
    layer = request.param()
    layer.reset_parameters()

    def call(x, edge_index, edge_weight=None):
        return layer(x, edge_index, torch.arange(len(x), device=device) % 7 % 3 == 0, edge_weight)

    return call


def create_data(device):
    """Return a grid with two heads of weights, and a last node that is isolated."""
    g = generators.grid(2, 3, device=device)
    weight = make_random_tensor(device, g.num_edges, 2).exp().repeat(2, 1)
    return make_random_tensor(device, 7, 4), g.to_edge_index()[0], weight


@pytest.mark.parametrize("kind", DIFFUSIONS)
def test_reset_parameters_and_channels(device, kind):
    x, edge_index, weight = create_data(device)
    layer = kind([0.2, 0.6], channels=4, learn=True).to(device)
    initial = copy.deepcopy(layer.state_dict())
    (parameter,) = layer.parameters()
    layer(x, edge_index, weight).square().sum().backward()
    parameter.data -= parameter.grad.sign() * torch.arange(1, 5, device=device) / 4
    result = layer(x, edge_index, weight).view(7, 2, 4)
    for channel, encoded in enumerate(parameter.T):
        single = kind(encoded.exp() if kind is pyg.HeatDiffusion else encoded.sigmoid())
        expected = single(x[:, channel], edge_index, weight[:, channel // 2])
        torch.testing.assert_close(result[..., channel], expected, **TOLERANCE)
    layer.reset_parameters()
    torch.testing.assert_close(layer.state_dict(), initial, rtol=0, atol=0)
    with pytest.raises(tf.InputError, match="channels=4"):
        layer(x[:, :2], edge_index)


def test_weight_shapes(device, call_layer):
    x, edge_index, weight = create_data(device)
    expected = call_layer(x, edge_index, weight[:, 0])
    torch.testing.assert_close(call_layer(x, edge_index, weight[:, :1]), expected)
    torch.testing.assert_close(call_layer(x, EdgeIndex(edge_index), weight[:, 0]), expected)
    if isinstance(call_layer, torch.nn.Module):
        inputs, actual = x.chunk(2, 1), call_layer(x.view(7, 2, 2), edge_index, weight)
        flat = call_layer(x, edge_index, weight).view(7, 2, 2, 2)
        torch.testing.assert_close(flat.transpose(1, 2).flatten(2), actual)
        with pytest.raises(tf.InputError, match="2 heads"):
            call_layer(x[:, :3], edge_index, weight)
    else:
        inputs, actual = (x, x), call_layer(x, edge_index, weight)
    heads = [call_layer(part, edge_index, w) for part, w in zip(inputs, weight.T, strict=True)]
    torch.testing.assert_close(actual, torch.stack(heads, 1), **TOLERANCE)
    with pytest.raises(tf.InputError, match="one row per arc"):
        call_layer(x, edge_index, weight[1:])


@pytest.mark.parametrize("heads", [None, 0, slice(1), slice(2)])
def test_output_of_to_sparse_tensor(device, call_layer, heads):
    x, edge_index, weight = create_data(device)
    weight = None if heads is None else weight[:, heads].requires_grad_()
    data = ToSparseTensor()(Data(x, edge_index, edge_weight=weight))
    results = call_layer(x, data.adj_t), call_layer(x, edge_index, weight)
    torch.testing.assert_close(*results, **TOLERANCE)
    if weight is not None:
        gradients = (torch.autograd.grad(each.square().sum(), weight) for each in results)
        torch.testing.assert_close(*gradients, **TOLERANCE)


def test_result_is_independent_of_the_batch(device, call_layer):
    x, edge_index, weight = create_data(device)
    batch = torch.cat((x, 1e9 * x)), torch.cat((edge_index, edge_index + 7), 1)
    actual = call_layer(*batch, torch.cat((weight[:, 0], 1e9 * weight[:, 1])))
    torch.testing.assert_close(actual[:7], call_layer(x, edge_index, weight[:, 0]), **TOLERANCE)


def test_vmap(device, call_layer):
    x, edge_index, weight = create_data(device)
    mapped = torch.vmap(lambda x: call_layer(x, edge_index))(torch.stack((x, x.abs())))
    torch.testing.assert_close(mapped[1], call_layer(x.abs(), edge_index), **TOLERANCE)
    with pytest.raises(tf.InputError, match="vmap can batch only"):
        torch.vmap(lambda weight: call_layer(x, edge_index, weight))(weight.T)


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_pagerank_matches_appnp_with_attention(device, is_symmetric):
    x, edge_index, weight = create_data(device)
    edge_index, weight = (edge_index, weight[:, 0]) if is_symmetric else make_arcs(3, 7, device)
    weight = weight.clone().requires_grad_()
    layer = pyg.PageRankDiffusion(0.25, rtol=1e-9).to(device)
    expected = APPNP(100, 0.25, add_self_loops=False)(x, edge_index, weight)
    actual = layer(x, ToSparseTensor()(Data(x, edge_index, edge_weight=weight)).adj_t)
    torch.testing.assert_close(actual, expected, **TOLERANCE)
    gradients = [torch.autograd.grad(each, weight, x)[0] for each in (actual, expected)]
    torch.testing.assert_close(*gradients, **TOLERANCE)

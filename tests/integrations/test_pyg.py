import numpy as np
import pytest
import torch

import torchflow as tf
from tests.graphs import make_random_tensor
from torchflow.graph import generators

pyg = pytest.importorskip("torchflow.integrations.pyg", exc_type=ImportError)

from torch_geometric.data import Batch, Data  # noqa: E402
from torch_geometric.nn import APPNP, GCNConv, LabelPropagation  # noqa: E402
from torch_geometric.transforms import GDC, Compose, RandomLinkSplit  # noqa: E402
from torch_geometric.utils import to_dense_adj, to_torch_coo_tensor  # noqa: E402

# PyG's `MessagePassing` calls `typing._eval_type` in a deprecated way on Python 3.13 and later.
pytestmark = pytest.mark.filterwarnings("ignore:Failing to pass a value to the 'type_params'")


def create_data(device, rows, columns, isolated=0):
    """Return a weighted grid whose arcs are shuffled."""
    g = generators.grid(rows, columns, weights="contrast", spread=10, device=device)
    arcs, weight = g.to_edge_index()
    order = make_random_tensor(device, len(weight)).argsort()
    x, edge_attr = (
        make_random_tensor(device, g.num_nodes + isolated, 2),
        make_random_tensor(device, len(weight), 3),
    )
    return Data(x, arcs[:, order], edge_attr, edge_weight=weight[order].double())


@pytest.fixture
def graphs(device):
    return [
        create_data(device, 2, 3),
        create_data(device, 1, 1),
        create_data(device, 3, 4, isolated=1),
    ]


def compute_dense_resistances(data, weight):
    adjacency = to_dense_adj(data.edge_index, None, weight, data.num_nodes)[0]
    adjacency = (adjacency + adjacency.T) / 2
    inverse, (u, v) = (adjacency.sum(1).diag() - adjacency).pinverse(1e-10), data.edge_index
    return inverse[u, u] + inverse[v, v] - 2 * inverse[u, v]


def test_results_and_gradients_in_arc_order(graphs, device):
    batch = Batch.from_data_list(graphs)
    weight, probe = batch.edge_weight.requires_grad_(), make_random_tensor(device, batch.num_edges)
    results = tf.effective_resistance(batch), compute_dense_resistances(batch, weight)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each @ probe, weight) for each in results))
    demand = torch.zeros_like(batch.x[:, 0])
    demand[0], demand[5] = 1, -1
    result, (u, v) = tf.electrical_flow(batch, demand), batch.edge_index
    torch.testing.assert_close(result.flow, weight * (result.potential[u] - result.potential[v]))
    assert result.energy.shape == (3,)


@pytest.mark.parametrize(
    "transform",
    [
        pyg.AddResistanceFeatures(closeness=True),
        pyg.AddResistanceFeatures(attr_name=None),
        Compose([pyg.ResistanceRewiring(2), pyg.AddResistanceFeatures()]),
        pyg.DiffusionRewiring(3, t=1.5),
    ],
    ids=["features", "appended", "rewiring", "diffusion"],
)
def test_batch_transform_matches_per_graph_transform(graphs, transform):
    batch = Batch.from_data_list(graphs)
    result = transform(batch)
    result.validate()
    for actual, data in zip(result.to_data_list(), graphs, strict=True):
        torch.testing.assert_close(actual.to_dict(), transform(data).to_dict())
    for original, data in zip(batch.to_data_list(), graphs, strict=True):
        torch.testing.assert_close(original.to_dict(), data.to_dict())


def test_resistance_features(graphs):
    data = graphs[2]
    result = pyg.AddResistanceFeatures(attr_name=None, embedding_dim=4)(data)
    expected = torch.column_stack(
        (data.edge_attr, compute_dense_resistances(data, data.edge_weight))
    )
    torch.testing.assert_close(result.edge_attr, expected)
    assert result.resistance_embedding.shape == (13, 4)


def test_rewiring_joins_path_endpoints(device):
    arcs = generators.path(4, device=device).to_edge_index()[0]
    data = Data(edge_index=arcs, edge_type=arcs[0] + 1, num_nodes=4)
    result = pyg.ResistanceRewiring(1)(data)
    assert result.edge_index[:, result.edge_is_new].tolist() == [[0, 3], [3, 0]]
    assert result.edge_type.tolist() == [*data.edge_type.tolist(), 0, 0]
    assert result.edge_weight is None and result.edge_type.dtype == torch.int64
    assert pyg.ResistanceRewiring(1, 0.5)(data).edge_weight.tolist() == [1] * 6 + [0.5] * 2


def test_diffusion_rewiring_equals_gdc_and_has_gradients(graphs):
    data = graphs[0]
    gdc = GDC(
        None, "col", None, {"method": "ppr", "alpha": 0.2}, {"method": "topk", "k": 3, "dim": 0}
    )
    expected = gdc(Data(data.x, data.edge_index, data.edge_weight.float()))
    data.edge_weight.requires_grad_()
    result = pyg.DiffusionRewiring(3, restart=0.2)(data)
    assert result.edge_index.equal(expected.edge_index) and result.edge_attr is None
    torch.testing.assert_close(result.edge_weight.float(), expected.edge_attr)
    GCNConv(2, 1).to(data.x)(result.x, result.edge_index, result.edge_weight).sum().backward()
    assert data.edge_weight.grad.any()


def test_layers_match_converged_pyg_layers(graphs, device):
    data = graphs[0]
    graph = data.edge_index, data.edge_weight
    expected = APPNP(200, 0.2, add_self_loops=False)(data.x, *graph)
    layer = pyg.PageRankDiffusion(0.2).to(device)
    torch.testing.assert_close(layer(data.x, *graph), expected, rtol=0, atol=1e-5)

    y, mask = (
        torch.tensor([0, -1, -1, -1, 2, 1], device=device),
        data.x.new_tensor([1, 0, 0, 0, 1, 1]),
    )
    mask, start = mask.bool(), torch.eye(3, dtype=torch.float64, device=device)[y]
    degree = torch.zeros_like(data.x[:, 0]).index_add(0, data.edge_index[1], data.edge_weight)
    walk = data.edge_weight / degree[data.edge_index[1]]
    expected = LabelPropagation(300, 1.0)(
        start, data.edge_index, mask, walk, lambda out: out.where(~mask[:, None], start)
    )
    actual = pyg.HarmonicPropagation()(y, data.edge_index, mask, data.edge_weight)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("kind", [pyg.HeatDiffusion, pyg.PageRankDiffusion])
def test_layer_gradients_and_trailing_isolated_nodes(graphs, device, kind):
    data, layer = graphs[2], kind([0.2, 0.6], learn=True).to(device)
    result = layer(data.x, data.edge_index, data.edge_weight.requires_grad_())
    matrix = to_torch_coo_tensor(data.edge_index, data.edge_weight.detach(), 13)
    second = kind(0.6).to(device)(data.x, matrix)
    torch.testing.assert_close(result[:, 2:], second, rtol=0, atol=1e-5)
    result.square().sum().backward()
    assert next(layer.parameters()).grad.all() and data.edge_weight.grad.any()
    assert not list(kind().parameters())
    with pytest.raises(tf.InputError, match="must be"):
        kind(0)


TRANSFORMS = {
    "features": pyg.AddResistanceFeatures(attr_name=None),
    "resistance": pyg.ResistanceRewiring(2),
    "diffusion": pyg.DiffusionRewiring(3),
    "sparsify": pyg.Sparsify(num_edges=24),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("options", [{}, {"key": "target"}, {"split_labels": True}])
def test_transforms_keep_link_labels(device, name, options):
    data = create_data(device, 4, 5)
    split = RandomLinkSplit(
        0, 0, True, neg_sampling_ratio=2 if "split_labels" in options else 1, **options
    )
    train = split(data)[0]
    label_names = set(train.keys()) - set(data.keys())
    assert any(train[key].shape == (train.num_edges,) for key in label_names)
    for before in train, Batch.from_data_list([train, train]):
        after = TRANSFORMS[name](before)
        for key in label_names:
            assert torch.equal(after[key], before[key])


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("isolated", [0, 42])  # 42 makes as many nodes as arcs
def test_transforms_separate_arc_and_node_attributes(device, name, isolated):
    data = create_data(device, 4, 5, isolated)
    nodes, arcs = list(range(data.num_nodes)), [tuple(arc) for arc in data.edge_index.T.tolist()]
    unchanged = {"knowledge": data.x[:, 0], "names": nodes, "ids": np.array(nodes), "title": "grid"}
    data.update(unchanged | {"edge_list": arcs, "edge_array": np.array(arcs)})
    batch = TRANSFORMS[name](Batch.from_data_list([data, data]))
    for result in TRANSFORMS[name](data), *batch.to_data_list():
        for key, expected in unchanged.items():
            assert type(result[key]) is type(expected) and list(result[key]) == list(expected)
        if name == "diffusion":
            assert "edge_list" not in result and "edge_array" not in result
            continue
        new_arcs = map(tuple, result.edge_index.T.tolist())
        expected = [arc if arc in arcs else None for arc in new_arcs]
        assert result.edge_list == expected
        assert result.edge_array.tolist() == [list(arc or (0, 0)) for arc in expected]


def test_transforms_keep_graph_attributes(device):
    graphs = [create_data(device, 1, columns) for columns in (1, 3, 1, 1)]
    for index, data in enumerate(graphs):
        data.y, data.title = data.x.new_full((1,), index), str(index)
    result = pyg.ResistanceRewiring(1)(Batch.from_data_list(graphs))  # 4 graphs and 4 arcs
    assert (result.y.tolist(), result.title, result.num_edges) == ([0, 1, 2, 3], list("0123"), 6)


def test_pagerank_layer_matches_appnp_on_isolated_nodes(device):
    edge_index = torch.tensor([[0, 1, 2, 3, 4], [1, 0, 2, 4, 3]], device=device)
    x = make_random_tensor(device, 6, 2)
    graph = edge_index, x.new_tensor([2, 2, 1, 0, 0])
    expected = [APPNP(100, restart, add_self_loops=False)(x, *graph) for restart in (0.2, 0.5)]
    actual = pyg.PageRankDiffusion([0.2, 0.5]).to(device)(x, *graph)
    torch.testing.assert_close(actual, torch.cat(expected, 1), rtol=0, atol=1e-5)

import itertools
import math

import numpy as np
import pytest
import torch

from torchflow import Graph, InputError, effective_resistance


@pytest.mark.parametrize(
    ("shape", "neighbors"), [((4, 5), 4), ((4, 5), 8), ((1, 5), 8), ((3, 2, 4), 6)]
)
@pytest.mark.parametrize("values", ["resistance", "conductance"])
def test_edge_resistance_is_cell_mean(device, shape, neighbors, values):
    rng = np.random.default_rng(0)
    resistance, mask = rng.uniform(1, 9, shape), rng.random(shape) < 0.8
    cells = [tuple(cell) for cell in np.argwhere(mask)]
    expected = {
        (i, j): 2 / (resistance[a] + resistance[b]) / math.dist(a, b)
        for (i, a), (j, b) in itertools.combinations(enumerate(cells), 2)
        if math.dist(a, b) < (1.5 if neighbors == 8 else 1.1)
    }
    image = np.where(mask, resistance if values == "resistance" else 1 / resistance, np.nan)
    with torch.device("meta"):
        g = Graph.from_grid(image, mask=mask, neighbors=neighbors, values=values, device=device)
        restored = g.to_grid(image[mask], fill=math.nan)
    assert g.edges.T.tolist() == [list(pair) for pair in expected]
    assert g.weight.tolist() == pytest.approx(list(expected.values()))
    np.testing.assert_array_equal(restored.cpu(), image)


@pytest.mark.parametrize("values", ["resistance", "conductance"])
def test_average_conductance(device, values):
    conductance = torch.tensor([[1.0, 3.0, 0.0], [4.0, 8.0, 2.0]], device=device)
    image = conductance if values == "conductance" else 1 / conductance
    g = Graph.from_grid(image, values=values, average="conductance", neighbors=8)
    diagonal = 1 / math.sqrt(2)
    expected = [2, 2.5, 4.5 * diagonal, 0, 3.5 * diagonal, 5.5, 2.5 * diagonal, 0, 0, 6, 5]
    assert g.weight.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("mask_kind", ["none", "shared", "per_image"])
@pytest.mark.parametrize(
    ("shape", "batch_axis", "channel_axis"),
    [((3, 4, 5), 0, None), ((4, 5, 3), -1, None), ((3, 2, 4, 5), 0, 1), ((2, 3, 3, 2, 4), 1, 0)],
)
def test_batch_equals_union_of_images(device, shape, batch_axis, channel_axis, mask_kind):
    rng = np.random.default_rng(0)
    images = rng.random(shape)
    parts = list(np.moveaxis(images, batch_axis, 0))
    part_channel_axis = None if channel_axis is None else 0
    masks = rng.random((3, *parts[0].shape[channel_axis is not None :])) < 0.8
    mask, masks = {
        "none": (None, [None] * 3),
        "shared": (masks[0], [masks[0]] * 3),
        "per_image": (np.moveaxis(masks, 0, -1 if batch_axis == -1 else 0), masks),
    }[mask_kind]
    graphs = [
        Graph.from_grid(part, mask=part_mask, channel_axis=part_channel_axis, device=device)
        for part, part_mask in zip(parts, masks, strict=True)
    ]
    expected = Graph.from_graphs(graphs)
    g = Graph.from_grid(
        images, mask=mask, channel_axis=channel_axis, batch_axis=batch_axis, device=device
    )
    assert g.num_graphs == 3
    assert g.batch.equal(expected.batch)
    assert g.edges.equal(expected.edges)
    torch.testing.assert_close(g.weight, expected.weight)
    assert g.to_grid(g.batch + 1).bool().equal(torch.stack([part.grid for part in graphs]))


@pytest.mark.parametrize("hidden_value", [1.0, -9999.0, math.nan])
def test_masked_cells_are_not_nodes(device, hidden_value):
    barrier = np.zeros((4, 5), bool)
    barrier[:, 2] = True
    image = np.ma.array(np.where(barrier, hidden_value, 2.0), mask=barrier)
    g = Graph.from_grid(image, values="resistance", device=device)
    assert g.grid.tolist() == (~barrier).tolist()
    assert effective_resistance(g, [(0, g.num_nodes - 1)]).tolist() == [math.inf]


def test_masked_channels_and_masked_masks():
    image = np.ma.ones((3, 2, 2))
    image[1, 0, 0] = np.ma.masked
    mask = np.ma.array([[1, 1], [1, 1]], mask=[[0, 1], [0, 0]])
    assert Graph.from_grid(image, channel_axis=0, mask=mask).grid.tolist() == [[0, 0], [1, 1]]


def test_half_precision_cells_do_not_overflow(device):
    image = torch.full((1, 2), 40_000, dtype=torch.float16, device=device)
    assert Graph.from_grid(image, values="conductance").weight.tolist() == [40_000]


def test_intensity_weights_are_scale_invariant():
    image = np.array([[0, 0, 255], [0, 10, 255]], dtype=np.uint8)
    squared_difference = np.array([0, 0, 255, 10, 0, 10, 245]) ** 2
    expected = np.exp(-squared_difference / (2 * squared_difference.mean()))
    np.testing.assert_allclose(Graph.from_grid(image).weight, expected)
    np.testing.assert_allclose(Graph.from_grid(image / 255).weight, expected)
    np.testing.assert_allclose(Graph.from_grid([image] * 3, channel_axis=0).weight, expected)
    assert Graph.from_grid(np.zeros((2, 2))).weight.tolist() == [1] * 4


@pytest.mark.parametrize("values", ["intensity", "conductance", "resistance", torch.mul])
def test_weights_are_differentiable_in_the_image(device, values):
    image = torch.arange(1.0, 7, dtype=torch.float64, device=device).view(2, 3).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: Graph.from_grid(x, values=values).weight, image)


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        ((3, 3), {"neighbors": 6}, "4 or 8"),
        ((3, 3), {"mask": np.ones((2, 3))}, "mask has shape"),
        ([[1, math.nan]], {}, "NaN"),
        ([[1, 2]], {"channel_axis": 2}, "channel_axis"),
        ([[1, 2]], {"neighbors": "4"}, "neighbors"),
        ((10**20, 2), {}, "grid size"),
        ([np.ma.array([1, 2], mask=[0, 1])], {}, "masked entries"),
        ([[1, -9999]], {"values": "resistance"}, "mask="),
        ([[1, 2]], {"values": "height"}, "values is"),
        ([[1, math.inf]], {}, "inf"),
        ([[1, 2]], {"average": "conductance"}, "average needs"),
        ([[1, 2]], {"values": "resistance", "average": "harmonic"}, "average is"),
        ((2, 3, 3), {"batch_axis": 3}, "batch_axis"),
        ((0, 3, 3), {"batch_axis": 0}, "no images"),
        ((2, 3, 3), {"batch_axis": 0, "mask": np.ones((3, 3, 3))}, "or the batch's"),
        (np.ones((2, 3, 3, 3)), {"batch_axis": 0, "channel_axis": -4}, "both axis 0"),
    ],
)
def test_invalid_grid_raises(image, options, message):
    with pytest.raises(InputError, match=message):
        Graph.from_grid(image, **options)

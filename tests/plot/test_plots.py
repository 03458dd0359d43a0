import io

import networkx as nx
import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist

import torchflow as tf
from torchflow import online, plot
from torchflow.graph import generators
from torchflow.plot import node_layout
from torchflow.plot.canvas import CUT_COLOR


def get_segments(figure, color):
    """The drawn lines of one color, each as the set of its two ends."""
    paths = [line.get_xydata() for line in figure.axes[0].lines if line.get_color() == color]
    return {frozenset(map(tuple, ends)) for ends in np.concatenate(paths).reshape(-1, 3, 2)[:, :2]}


def test_flow_draws_cut_and_bounds(device):
    g, rounds = tf.Graph.from_edges([0, 1, 2, 1], [1, 2, 3, 3], [5, 1, 5, 1], device=device), []
    result = tf.max_flow(g, 0, 3, method="electrical", callback=rounds.append)
    positions = [(0, 0), (1, 0), (2, 1), (3, 0)]
    figure = plot.flow(g, result, source=0, sink={3}, rounds=rounds, positions=positions)
    assert get_segments(figure, CUT_COLOR) == {
        frozenset([positions[1], positions[end]]) for end in (2, 3)
    }
    upper, lower = (line.get_ydata() for line in figure.axes[1].lines)
    assert (lower <= 2 + 1e-9).all() and (upper >= 2 - 1e-9).all() and len(lower) == len(rounds)


@pytest.mark.parametrize("labels", [[30, 10, 20], ["c", "a", "b"], [(0, 1), (1, 1), (2, 0)]])
def test_networkx_nodes_are_labels(labels):
    g, positions = nx.path_graph(labels), np.array([(0, 0), (1, 1), (2, 0)])
    expected = positions[[tf.Graph.from_networkx(g).labels.index(each) for each in labels]]
    nx.set_edge_attributes(g, 1, "capacity")
    terminals = {"source": labels[0], "sink": {labels[2]}}
    figure = plot.flow(g, tf.max_flow(g, **terminals), **terminals, positions=positions)
    assert [text.get_position() for text in figure.axes[0].texts] == [*map(tuple, expected[::2])]
    figure = plot.edge_values(g, [1], pairs=[labels[:1], labels[2:]], positions=positions)
    assert (figure.axes[0].lines[-1].get_xydata()[:2] == expected[::2]).all()
    with pytest.raises(tf.InputError, match="not a node"):
        plot.edge_values(g, [1], pairs=[[0], [1]])


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        lambda matrix: matrix.to_sparse(),
        lambda matrix: matrix.nonzero().T,
        lambda matrix: nx.DiGraph(matrix.numpy()),
    ],
    ids=["matrix", "edge_index", "DiGraph"],
)
def test_flow_accepts_one_row_per_arc(convert, is_symmetric):
    matrix = torch.tensor([[0.0, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
    g = convert(matrix + is_symmetric * matrix.T)
    result, positions = tf.max_flow(g, 0, 1), [(0, 0), (1, 0), (2, 1), (3, 3)]
    expected = {frozenset([positions[end], positions[2]]) for end in (0, 1)}
    for plot_function, data in ((plot.flow, result), (plot.currents, result.flow)):
        figure = plot_function(g, data, positions=positions)
        (line,) = (line for line in figure.axes[0].lines if line.zorder == 2)
        assert get_segments(figure, line.get_color()) == expected
    assert plot.layout(g).shape == (4, 2)


def test_grid_graph_draws_pixels(device):
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]], device=device).bool()
    g = tf.Graph.from_grid(torch.ones(2, 3, device=device), mask=mask, neighbors=8)
    x = torch.arange(5.0, device=device, requires_grad=True)
    pixels = plot.potentials(g, x).axes[0].images[0].get_array()
    assert pixels.tolist() == [[0, 1, 2], [3, 4, None]]
    figure = plot.cut(g, x == 0, image=np.zeros((2, 3, 3)))
    assert get_segments(figure, CUT_COLOR) == {
        frozenset([(0.5, -0.5), (0.5, 0.5)]),
        frozenset([(-0.5, 0.5), (0.5, 0.5)]),
    }


def test_partition_colors_are_distinct(device):
    g = generators.path(40, device=device)
    colors = plot.partition(g, torch.arange(40) // 2).axes[0].collections[0].get_facecolors()
    assert (colors[::2] == colors[1::2]).all() and pdist(colors[::2]).min() > 0.05


@pytest.mark.parametrize("side", [8, 30])
def test_layout_preserves_distances_and_separates_components(device, side):
    grid = generators.grid(side, side, device=device)
    g = tf.Graph.from_graphs(
        [generators.path(1, device=device), grid, generators.path(9, device=device)]
    )
    points = plot.layout(g).numpy(force=True)
    grid_indices, grid_points = np.argwhere(np.ones((side, side))), points[1:-9]
    assert np.corrcoef(pdist(grid_points), pdist(grid_indices))[0, 1] > 0.97
    others = np.delete(points, slice(1, -9), axis=0)
    assert ((others < grid_points.min(0)) | (others > grid_points.max(0))).any(1).all()


@pytest.mark.parametrize("n", [0, 1, 3])
def test_graphs_without_edges(device, n):
    g = tf.Graph.from_edges([], [], num_nodes=n, device=device)
    figures = plot.potentials(g, [0.0] * n), plot.cut(g, [0] * n), plot.currents(g, g.weight)
    for figure in figures:
        figure.savefig(stream := io.BytesIO(), format="png", dpi=10)
        assert stream.getvalue().startswith(b"\x89PNG")


def test_bounds_from_solve_game():
    rounds = []
    online.solve_game(torch.tensor([[2.0, 0], [0, 1]]), callback=rounds.append)
    upper, lower = (line.get_ydata()[-1] for line in plot.bounds(rounds).axes[0].lines)
    assert lower <= 2 / 3 <= upper


def test_invalid_arguments_raise(monkeypatch):
    g = generators.path(5)
    for draw, message in [
        (lambda: plot.potentials(g, torch.ones(5, 2)), "one column"),
        (lambda: plot.flow(g, tf.max_flow(g, [0, 1], 4)), "a batch"),
        (lambda: plot.cut(g, [0] * 5, image=np.ones((5, 1))), "from_grid"),
        (lambda: plot.potentials(g, np.ma.masked_less(range(5), 1)), "x has masked entries"),
        (lambda: plot.edge_values(g, [1], pairs=[[0], [5]]), "pairs"),
        (lambda: plot.edge_values(g, g.weight, image=np.ones((5, 1))), "omit image"),
        (lambda: plot.flow(g, tf.max_flow(g, 0, 4), rounds=[None], ax=object()), "omit ax"),
        (lambda: plot.bounds([]), "rounds is empty"),
        (lambda: plot.save(None, "plot.csv"), "no image suffix"),
    ]:
        with pytest.raises(tf.InputError, match=message):
            draw()
    monkeypatch.setattr(node_layout, "MAX_EDGES", 3)
    with pytest.raises(tf.InputError, match="at most 3"):
        plot.layout(g)

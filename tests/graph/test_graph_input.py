import math

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
import torch

from torchflow import Graph, InputError
from torchflow.graph import GraphInput

ARCS = [[0, 1, 1, 2, 1], [1, 0, 2, 1, 0]]  # 1 -> 0 comes twice


def test_result_dtype(device):
    ends = torch.tensor([0], device=device), torch.tensor([1], device=device)
    single, double = torch.ones(1, device=device), np.ones(1)
    cases = [
        (Graph.from_edges(*ends), None, [], torch.float32),
        (Graph.from_edges(*ends), [2], [0.5, [0.5], None], torch.float32),
        (Graph.from_edges(*ends), None, [double], torch.float64),
        (Graph.from_edges(*ends), None, [single.half()], torch.float16),
        (Graph.from_edges(*ends, double), None, [single], torch.float64),
        (Graph.from_edges(*ends, double), single, [], torch.float32),
        (Graph.from_edges([0], [1]), None, [], torch.float64),
        (Graph.from_edges([0], [1]), None, [single], torch.float32),
        (nx.path_graph(2), None, [], torch.float64),
        (sp.csr_array([[0, 1], [1, 0]]), None, [], torch.float64),
    ]
    for g, weight, others, expected in cases:
        assert GraphInput.from_input(g, weight).get_result_dtype(*others) == expected


@pytest.mark.parametrize("columns", [(), (2,)])
def test_restored_arc_flows_are_antisymmetric(device, columns):
    def make_block(values):
        values = torch.tensor(values, dtype=torch.float64, device=device)
        return values[:, None].repeat(1, *columns) if columns else values

    arcs, weight, flow = (
        torch.tensor(ARCS, device=device),
        make_block([4, 1, 2, 2, 3]),
        make_block([8, 6]),
    )
    with torch.device("meta"):
        graph_input = GraphInput.from_input(arcs, weight)
        flows, values = graph_input.restore_edge_flows(flow), graph_input.restore_edge_values(flow)
    assert graph_input.reverse is None
    assert graph_input.weight.equal(make_block([4, 2]))
    assert flows.equal(make_block([8, -2, 6, -6, -6]))
    assert values.equal(make_block([8, 8, 6, 6, 8]))


def test_infinite_duplicate_arc_carries_all_flow():
    graph_input = GraphInput.from_input(
        np.array(ARCS), [math.inf, math.inf, 2, 2, 3], capacities=True
    )
    assert graph_input.restore_edge_flows(torch.tensor([8.0, 6])).tolist() == [8, -8, 6, -6, 0]


@pytest.mark.parametrize(
    ("directed", "weight"),
    [
        (np.array([[0, 1], [1, 2]]), [3, 4]),
        (sp.csr_array([[0, 3, 0], [0, 0, 4], [0, 0, 0]]), None),
        (nx.DiGraph([(0, 1, {"capacity": 3, "weight": 9}), (1, 2, {"capacity": 4})]), None),
    ],
)
def test_directed_input(directed, weight):
    graph_input = GraphInput.from_input(directed, weight, capacities=True, directed=True)
    assert graph_input.graph.edges.tolist() == [[0, 1], [1, 2]]
    assert (graph_input.weight.tolist(), graph_input.reverse.tolist()) == ([3, 4], [0, 0])
    with pytest.raises(InputError, match="symmetrize"):
        GraphInput.from_input(directed, weight)


def test_accepted_graph_types():
    g = Graph.from_edges([0], [1], [2.0])
    assert GraphInput.from_input(g).graph is g
    assert GraphInput.from_input([g, g]).graph.num_graphs == 2
    assert GraphInput.from_input(g.to_edges()).weight.tolist() == [2]
    assert GraphInput.from_input(g.to_sparse(), capacities=True).reverse is None
    assert GraphInput.from_input(nx.Graph([(0, 1, {"ohm": 3})]), "ohm").weight.tolist() == [3]


@pytest.mark.parametrize(
    ("g", "weight", "message"),
    [
        (nx.Graph([("a", "b")]), [-1], r"negative on the edge \('a', 'b'\)"),
        (nx.path_graph(2), [[1, math.inf]], "infinite"),
        (nx.path_graph(2), [math.nan], "NaN"),
        (nx.path_graph(2), [1, 2], "one row per edge"),
        (nx.path_graph(2), torch.ones(1, device="meta"), "is on meta"),
        (np.array([[0, 1], [1, 0]]), [-1, 3], "negative"),
        (np.ones((2, 2)), None, "from_sparse for a dense matrix"),
        ([(0, 1), (1, 2), (2, 3)], None, "transpose"),
        ("graph.txt", None, "torchflow.read"),
    ],
)
def test_invalid_input_raises(g, weight, message):
    with pytest.raises(InputError, match=message):
        GraphInput.from_input(g, weight)

import math
import re

import pytest
import torch

import torchflow as tf

FILE = "c a comment\np min 4 4\nn 1 4\nn 3 -4\na 1 2 0 3 1\na 2 3 1 9 1\na 1 3 0 9 5\na 1 3 0 9 6\n"


def read_text(tmp_path, text, name="g.min"):
    (tmp_path / name).write_bytes(text.encode())
    return tf.read_min_cost_problem(tmp_path / name)


def list_fields(problem):
    tensors = problem.graph.edges, problem.graph.weight, problem.supply, problem.cost
    return [each.tolist() for each in (*tensors, problem.lower_bound)]


@pytest.mark.parametrize(
    "text",
    [FILE, FILE.upper(), FILE.replace(" ", "\t"), FILE.replace(" ", "  ").replace("\n", " \r\n\n")],
)
def test_arcs_keep_their_order(tmp_path, text):
    problem = read_text(tmp_path, text, "g.txt")
    edges, supply = [[0, 1, 0, 0], [1, 2, 2, 2]], [4, 0, -4, 0]
    assert list_fields(problem) == [edges, [3, 9, 9, 9], supply, [1, 1, 5, 6], [0, 1, 0, 0]]
    assert tf.solve_min_cost_flow(problem).exact == 11


def test_other_readers_take_the_capacities(tmp_path):
    read_text(tmp_path, FILE)
    assert tf.read(tmp_path / "g.min").weight.tolist() == [3, 9, 9, 9]
    assert tf.max_flow(tf.read_flow_problem(tmp_path / "g.min", source=1, sink=3)).exact == 21
    assert tf.max_flow(tf.read_flow_problem(tmp_path / "g.min", source=3, sink=1)).exact == 0


def test_infinite_capacity(tmp_path):
    problem = read_text(tmp_path, "p min 2 3\na 1 2 0 -1 1\na 1 2 0 inf 1\na 1 2 -2 -1 1\n")
    assert problem.graph.weight.tolist() == [math.inf, math.inf, -1]


def test_assignment(tmp_path):
    text = "p asn 4 4\nn 1\nn 2\na 1 3 1\na 1 4 2\na 2 3 3\na 2 4 9\n"
    assert tf.solve_min_cost_flow(read_text(tmp_path, text)).flow.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("n 3", "n 1", "line 4: the node '1' already has"),
        ("1 9 1", "10 9 1", "line 6: the capacity '9' is below"),
        ("0 9 5", "0 9 x", "line 7: the cost 'x' is not a number"),
        ("0 9 5", "0 9 inf", "line 7: the cost 'inf' is not finite"),
        ("0 9 5", "9 5", "line 7: expected 6 fields"),
        ("a 1 3 0 9 6\n", "", "is it truncated"),
        (FILE, "1 2\n2 3\n", "the file has no supplies and costs"),
    ],
)
def test_errors(tmp_path, old, new, message):
    with pytest.raises(tf.InputError, match=re.escape(message)):
        read_text(tmp_path, FILE.replace(old, new), "g.txt")


def test_round_trip(tmp_path):
    g = tf.Graph.from_edges([0, 0, 1], [1, 1, 1], [0.1, math.inf, 2], num_nodes=3)
    data = [0.1, -0.1, 0], [2**60 + 1, -1, 0], [-math.inf, 0, 1]
    problem = tf.mincost.MinCostProblem(g, *map(torch.tensor, data))
    tf.write(problem, tmp_path / "g.min.gz")
    assert list_fields(tf.read_min_cost_problem(tmp_path / "g.min.gz")) == list_fields(problem)
    for content, name in ((problem, "g.max"), (g, "g.min")):
        with pytest.raises(tf.InputError, match="MinCostProblem"):
            tf.write(content, tmp_path / name)

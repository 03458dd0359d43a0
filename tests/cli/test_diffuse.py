import networkx as nx
import numpy as np
import pytest
import scipy.linalg

import torchflow as tf
from tests.cli.test_cli import LESMIS, read_csv, write_file


def test_diffuse_defaults_to_pagerank(run_json):
    graph = tf.read(LESMIS).to_networkx()
    for seeds in (None, {"Valjean": 1, "Javert": 1}):
        sources = [word for name in seeds or () for word in ("--source", name)]
        rows = run_json("diffuse", LESMIS, *sources, "--top", 4)["rows"]
        expected = nx.pagerank(graph, personalization=seeds, tol=1e-12, max_iter=500)
        top_nodes = sorted(expected.items(), key=lambda item: -item[1])[:4]
        assert [(row["node"], pytest.approx(row["value"])) for row in rows] == top_nodes


def test_diffuse_times_steps_and_start_file(run_json):
    path, start = write_file("path.txt", "a b\nb c\n"), write_file("start.txt", "a 4\n")
    rows = run_json("diffuse", path, "--start", start, "--steps", 2)["rows"]
    assert [row["value"] for row in rows] == pytest.approx([1.5, 2, 0.5])
    summary = run_json("diffuse", path, "--start", start, "-t", 0.5, "-t", "inf", "--out", "x.csv")
    assert summary["method"] == "heat kernel" and summary["total"] == pytest.approx(4)
    heat = scipy.linalg.expm(-0.5 * np.array([[1, -1, 0], [-1, 2, -1], [0, -1, 1]]))
    for name, expected in {"t=0.5": 4 * heat[0], "t=inf": [4 / 3] * 3}.items():
        assert [float(row[name]) for row in read_csv("x.csv")] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("-t", 1, "--steps", 2), "choose one"),
        (("--restart", 2), "from 0 to 1"),
        (("-t", 1, "--directed"), "undirected"),
        (("--source", "Nobody"), "no node"),
        (("--normalization", "sym"), "symmetric"),
    ],
)
def test_diffuse_rejects_invalid_options(run_cli, arguments, message):
    status, _, error = run_cli("diffuse", LESMIS, *arguments)
    assert status == 1 and message in error


def test_diffuse_follows_arcs(run_json):
    arcs = [(1, 2, 2.0), (2, 3, 1.0), (2, 1, 5.0), (2, 4, 3.0), (4, 4, 1.0)]
    lines = "".join(f"{u} {v} {weight}\n" for u, v, weight in arcs)
    table = write_file("arcs.txt", "source target weight capacity\n" + lines.replace("\n", " 7\n"))
    header = "%%MatrixMarket matrix coordinate real general\n4 4 5\n"
    matrix, graph = write_file("arcs.mtx", header + lines), nx.DiGraph()
    graph.add_weighted_edges_from(arcs)
    expected = nx.pagerank(graph, tol=1e-12, max_iter=500)
    for arguments in ((table, "--directed"), (matrix,)):
        result = run_json("diffuse", *arguments)
        assert result["directed"]
        assert {row["node"]: row["value"] for row in result["rows"]} == pytest.approx(expected)
    rows = run_json("diffuse", matrix, "--source", 1, "--steps", 1)["rows"]
    assert [row["value"] for row in rows] == [0.5, 0.5, 0, 0]
    assert not run_json("diffuse", matrix, "--symmetrize", "sum")["directed"]

"""Files are interpreted by their format and header, or the error names the cause and the option."""

import math
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from torchflow import Graph, InputError, read, write
from torchflow.io import csv_fast_path, load

SAMPLES = Path(__file__).with_name("samples")
TNTP = "<NUMBER OF NODES> 3\n<NUMBER OF LINKS> 2\n"


@pytest.mark.parametrize(
    ("name", "options", "num_nodes", "num_edges", "total_weight"),
    [
        ("out.members", {}, 6, 5, 5),
        ("resistors.txt", {}, 3, 2, 0.35),
        ("proteins.tsv", {"weight_column": "combined_score"}, 4, 3, 1.65),
        ("proteins.tsv", {"weight_column": "combined_score", "header": True}, 4, 3, 1.65),
        ("proteins.tsv", {"weight_column": "4"}, 4, 3, 1.65),
        ("hashtags.csv", {}, 4, 3, 6),
        ("hashtags.csv", {"comments": True}, 2, 1, 1),
        ("pipes.edgelist", {}, 3, 2, 11),
        ("grid.edgelist", {}, 3, 2, 2),
        ("contacts.edges", {"weights": "ignore"}, 4, 3, 4),
        ("messages.txt", {"weight_column": "timestamp"}, 4, 3, 5100000160),
        ("sparse_ids_net.tntp", {}, 3, 2, 1300),
        ("empty_cell_net.tntp", {}, 3, 2, 1300),
        ("square.col", {}, 4, 4, 4),
        ("square.gr", {}, 4, 4, 4),
    ],
)
def test_read_samples(name, options, num_nodes, num_edges, total_weight):
    g = read(SAMPLES / name, **options)
    assert (g.num_nodes, g.num_edges) == (num_nodes, num_edges)
    assert g.weight.sum().item() == pytest.approx(total_weight, rel=1e-12)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("contacts.edges", 'line 1: .* timestamp; pass weight_column="3" or weights="ignore"'),
        ("messages.txt", "'timestamp' with weight_column="),
        ("proteins.tsv", "'coexpression', 'combined_score' with weight_column="),
        ("creator.gml", "GML.* not read"),
        ("pattern_with_values.mtx", "line 3: the banner declares 'pattern'"),
        ("first_weight_missing.txt", "line 1: the weight '' is not a number"),
    ],
)
def test_sample_errors_name_cause(name, message):
    with pytest.raises(InputError, match=message):
        read(SAMPLES / name)


def test_timestamps_with_unknown_times_are_ambiguous(tmp_path):
    (path := tmp_path / "log.txt").write_text("1 2 0\n2 3 1082155839\n3 4 1082155840\n")
    with pytest.raises(InputError, match="timestamp"):
        read(path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "% bip positive\n% 2 1 2\n1 1 3 1700000020\n1\t2 4 1700000021 \n",
            [("L1", "R1", 3), ("L1", "R2", 4)],
        ),
        ("% sym positive\n1 2 3 1700000020\n", [(1, 2, 3)]),
        ("% columns: u, v, resistance (ohm)\n% ---\n1 2 4\n", [(1, 2, 0.25)]),
        ("# from to resistance in ohms\n1 2 4\n", [(1, 2, 0.25)]),
        ("#weight,target,source\n5,2,1\n", [(1, 2, 5)]),
        ("#gene1\tgene2\nTP53\tMYC\n", [("TP53", "MYC", 1)]),
        ("# conductance not resistance\n1 2 4\n", [(1, 2, 4)]),
        ("# a comment\n#####\na b\n", [("a", "b", 1)]),
        ("#3 4\n1 2\n", [(1, 2, 1)]),
        ("source,target\n#a,b\n# note\n%c,b\n", [("#a", "b", 1), ("%c", "b", 1)]),
        ("tag user count\n#a b 2\n#c b 3\n", [("#a", "b", 2), ("#c", "b", 3)]),
        ("#source,target\n#a,b\nb,c\n", [("#a", "b", 1), ("b", "c", 1)]),
        ("#b c\na #b\n", [("#b", "c", 1), ("a", "#b", 1)]),
        ("John Smith,Jane Doe\n", [("John Smith", "Jane Doe", 1)]),
        ("Bus 1,Bus 2,5\n", [("Bus 1", "Bus 2", 5)]),
        ("a|1,b|2\n", [("a|1", "b|2", 1)]),
        ('"a,1" "b,2"\n', [("a,1", "b,2", 1)]),
        ("(0, 0) (0, 1)\n", [("(0, 0)", "(0, 1)", 1)]),
        ("a b {}\nb c {'capacity': 2}\n", [("a", "b", math.inf), ("b", "c", 2)]),
        ("a b {'resistance': 4, 'color': 'red'}\n", [("a", "b", 0.25)]),
        ("1 2 1000000000\n2 3 400000000\n", [(1, 2, 10**9), (2, 3, 4 * 10**8)]),
        ("u v weight\n1 2 1700000020\n", [(1, 2, 1700000020)]),
        ("p edge 2 2\ne 1 2 7\ne 2 1 7\n", [(1, 2, 7)]),
        ("3 4 100\n2 2\n1 1 3\n2 3\n", [(1, 2, 2), (2, 3, 1), (3, 3, 1)]),
        ("3 7 100\n2 2\n1 1 3\n2 3\n", [(1, 2, 2), (2, 3, 1), (3, 3, 1)]),
    ],
)
def test_read_follows_header(write_file, list_edges, content, expected):
    assert list_edges(read(write_file(content))) == expected


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        ("A|1 B|2\nB|2 C|3\nC|3 A|1\n", 'delimiter="space"', {"delimiter": "space"}, (3, 3)),
        ("a b|1\nc b|1\n", 'delimiter="space"', {"delimiter": " "}, (3, 2)),
        ("Li,K Wu,J 2\nWu,J Ng,A 3\n", 'delimiter="space"', {"delimiter": "space"}, (3, 5)),
        ("a,1 b\nb c,2\nc,2 a,1\n", 'delimiter="space"', {"delimiter": "space"}, (3, 3)),
        ("a;1,b;2\n", 'delimiter="comma"', {"delimiter": "comma"}, (2, 1)),
        ("#rain,ann\nann,bob\n", "comments=False", {"comments": False}, (3, 2)),
        ("#rain ann\n#sun ann\n", "comments=False", {"comments": False}, (3, 2)),
        ("source,target\n#ann,bob\nann,cy\n", "pass comments=True", {"comments": True}, (2, 1)),
        (
            "source,target\n#draft, see notes\na,b\n",
            "pass comments=True",
            {"comments": True},
            (2, 1),
        ),
        ("a b 1700000020123\n", "timestamp", {"weights": "ignore"}, (2, 1)),
        ("a b 1289241911.72\n", "timestamp", {"weights": "ignore"}, (2, 1)),
        ("u,v,day\n1,2,20240131\n", "timestamp", {"weight_column": "day"}, (2, 20240131)),
        ("# user item time\n1 2 17\n", "weight_column=", {"weights": "ignore"}, (2, 1)),
    ],
)
def test_ambiguity_names_option(write_file, content, message, options, expected):
    with pytest.raises(InputError, match=message):
        read(write_file(content))
    g = read(write_file(content), **options)
    assert (g.num_nodes, g.weight.sum().item()) == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("ncols 2\nnrows 1\nxllcorner 0\ncellsize 1\n1 2\n", {}, "raster.*from_grid"),
        ("graph\n[\n", {}, "from_networkx"),
        ("1 2\n2 3 12\n3 4 1\n", {}, "line 1: .* missing weight"),
        ("# user item\n1 2\n2 3\n", {"header": True}, "line 1 or line 2 could be the header"),
        ("a b {'weight': 1}\n", {"weight_column": "cost"}, "no edge has the attribute 'cost'"),
        (TNTP + "1\t2\t9\t5\t;\n2\t3\t\t5\t;\n", {}, "line 4: .* capacity may be missing"),
        (TNTP + "1 2 9 ;\n3 40 9 ;\n", {}, "is 3, but the links have 4 distinct nodes"),
        ("1 2\n", {"delimiter": 3}, "delimiter must be"),
        ("1 2\n", {"header": "no"}, "header must be"),
    ],
)
def test_errors_name_cause(write_file, content, options, message):
    with pytest.raises(InputError, match=message):
        read(write_file(content), **options)


@pytest.mark.parametrize(
    ("header", "row", "last"),
    [
        ("% bip unweighted", "{} {}", "1 1"),
        ("# source target resistance", "{} {} 4", "1 1 2"),
        ("#node1\tnode2\tscore", "n{}\tm{}\t4", "a\tb\t2"),
        ("source,target", "n{},m{}", "#tag,a"),
    ],
)
def test_fast_path_matches_line_parser(write_file, list_edges, monkeypatch, header, row, last):
    path = write_file("\n".join([header, *(row.format(i + 2, i + 3) for i in range(300)), last]))
    expected = list_edges(read(path))
    monkeypatch.setattr(csv_fast_path, "HEAD_BYTES", 1000)
    assert list_edges(read(path)) == expected and len(expected) == 301


def test_read_networkx_attribute(tmp_path, list_edges):
    nx.write_edgelist(nx.Graph([("a", "b", {"weight": 2, "cost": 5})]), tmp_path / "g.edgelist")
    assert list_edges(read(tmp_path / "g.edgelist", weight_column="cost")) == [("a", "b", 5)]


def test_read_unsigned_matrix(tmp_path, list_edges):
    scipy.io.mmwrite(tmp_path / "m.mtx", sp.coo_array(np.array([[0, 4e9], [4e9, 0]], np.uint32)))
    assert list_edges(read(tmp_path / "m.mtx")) == [(2, 1, 4 * 10**9)]


@pytest.mark.parametrize("name", ["g.graph", "g.npz"])
def test_node_weights_round_trip(tmp_path, list_edges, device, name):
    g, node_weight = Graph.from_edges([0], [1], [5], num_nodes=3), [[9, 1], [0, 2], [4, 3]]
    write(g, tmp_path / name, node_weight=node_weight)
    file = load(tmp_path / name, device=device)
    assert (file.node_weight.tolist(), file.node_weight.device) == (node_weight, device)
    assert file.graph.weight.tolist() == [5]
    with pytest.raises(InputError, match="must have shape"):
        write(g, tmp_path / name, node_weight=[1])
    with pytest.raises(InputError, match="only METIS"):
        write(g, tmp_path / "g.mtx", node_weight=node_weight)


@pytest.mark.parametrize("content", ["2 1 110\n8 3 2\n8 1 1\n", "p edge 2 1\nn 1 3\ne 1 2\n"])
def test_load_node_weights(write_file, content):
    assert load(write_file(content, "g.graph")).node_weight.tolist() == [[3], [1]]

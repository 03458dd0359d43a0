import math

import networkx as nx
import numpy as np
import pyarrow as pa
import pytest

from torchflow import InputError, read
from torchflow.io import csv_fast_path
from torchflow.io._numba import tokenizer

NOTATIONS = {
    "spaces": "10 2 0.5\n2 7 3\n",
    "aligned": "  10   2  0.5 \n\n   2 \t 7    3",
    "tabs and spaces": "10\t2\t0.5\n2 7\t3\n",
    "windows": "\ufeffsource,target,weight\r\n10,2,0.5\r\n2,7,3\r\n,,\r\n",
    "old mac": "10, 2, 0.5\r2, 7, 3\r",
    "decimal commas": "von;nach;Gewicht\n10;2;0,5\n2;7;3\n",
    "decimal commas and spaces": "10 2 0,5\n2 7 3,0\n",
    "quoted": '"a b","c d","w"\n"10","2","0.5"\n"2","7","3"\n',
    "comments": "% one\n10 2 0.5  # two\n  # three\n2 7 3\n",
    "latin-1 comment": b"# caf\xe9\n10 2 0.5\n2 7 3\n",
    "float ids": "1.0e+01 2.000 5e-1\n2.0 7.0 +3\n",
    "title": "My network\n\nFrom Node\tTo Node\tCapacity\n10\t2\t0.5\n2\t7\t3\n",
    "pandas index": ",u,v,weight\n0,10,2,0.5\n1,2,7,3\n",
    "gephi": "Id,Target,Source,Type,Weight\n0,2,10,Undirected,0.5\n1,7,2,Undirected,3\n",
    "resistances": "a,b,resistance\n10,2,2\n2,7,0.3333333333333333\n",
    "both directions": "10 2 0.5\n2 7 1\n2 10 0.5\n2 7 2\n",
    "networkx": "10 2 {'weight': 0.5, 'colour': 'red'}\n2 7 {'age': 1, 'weight': 3}\n",
}


@pytest.mark.parametrize("notation", NOTATIONS)
def test_notations_give_same_graph(write_file, list_edges, device, notation):
    g = read(write_file(NOTATIONS[notation]), device=device)
    assert (list(g.labels), g.device) == ([2, 7, 10], device)
    assert list_edges(g) == [(10, 2, 0.5), (2, 7, 3)]


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("New York\tSão Paulo\nSa\u0303o Paulo\tNA\n", ["New York", "São Paulo", "NA"]),
        ('"Smith, J." "Li" 2\n', ["Smith, J.", "Li"]),
        ("source sink 3\nsink a 1\n", ["source", "sink", "a"]),
        ("s 1\n1 t\n", ["s", "1", "t"]),
        ("n1 n2\nn3 n4\n", ["n1", "n2", "n3", "n4"]),
        ("node_a,node_b\nx,y\n", ["x", "y"]),
        ("007 7\n", ["007", "7"]),
        ("1.1 1.10\n", ["1.1", "1.10"]),
        (f"-5 {2**62 + 1}\n{2**62} -5\n", [-5, 2**62, 2**62 + 1]),
        (f"{2**64} {2**64 + 1}\n", [str(2**64), str(2**64 + 1)]),
    ],
)
def test_labels(write_file, content, labels):
    assert list(read(write_file(content)).labels) == labels


def test_weight_options(write_file):
    path = write_file("from,to,length,lanes\n1,2,4,2\n1,2,4,1\n2,3,0,1\n3,3,0,1\n")
    assert read(path, weight_column="Lanes").weight.tolist() == [3, 1, 1]
    assert read(path, weights="ignore").weight.tolist() == [2, 1, 1]
    inverted = read(path, weight_column="length", weights="resistance")
    assert inverted.weight.tolist() == [0.5, math.inf, 0]
    assert read(write_file("1 2 5 1999\n"), weight_column="3").weight.tolist() == [5]
    assert read(write_file(f"1 2 {2**62 + 1}\n")).weight.tolist() == [2**62 + 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no data"),
        ("source,target\n", "no edges"),
        ("1 2 3\n\n# note\n2 3\n", "line 4: expected 3 fields in '2 3'"),
        ("0 1\n1 2\n2", "line 3: expected 2 fields"),
        ("1 2 3\n2 3 x\n", "line 2: the weight 'x' is not a number"),
        ("1 2 nan\n", "line 1: the weight 'nan'"),
        ("1,2,3\n2,3,\n", "line 2: the weight ''"),
        ("a,b\nc,\n", "line 2: a node is missing"),
        ('a,b\n"c,d\ne,f\n', "line 2: a quote is not closed"),
        (b"a b\nc caf\xe9\n", "line 2: the node .* is not UTF-8"),
        ("a b".encode("utf-16"), "not UTF-8"),
        ("0 1\n1 2.5\n2 3\n", "line 2: the node '2.5'"),
        ("1;2;1,500\n", "line 1: the comma in the weight '1,500' is ambiguous"),
        ("a b 1\nc a 1\nb a 2\n", "line 1: opposite arcs disagree: a -> b .*symmetrize"),
        ("1 2 5 1999\n", "name one of '3', '4' with weight_column="),
        ("u,v,timestamp\n1,2,1999\n", "weight column is ambiguous"),
        ("gene1,gene2\nTP53,MYC\n", "line 1: .* a header or an edge"),
        ("source sink\nsource a\n", "line 1: .* a header or an edge"),
        ("Results,,\n1,2,3\n", "line 1: .* title"),
        ("target,weight\na,1\n", "line 1: .* two columns of nodes"),
        ("a,b\n#b,c\n", "line 2: .* a comment or an edge"),
        ("# Nodes: 3 Edges: 9\n0 1\n", "line 1: the header declares 9 edges"),
        ("4 2\n1 2\n2 3\n", "line 1: .* numbers of nodes and edges"),
        ("3 3\n2 3\n1 3\n1 2\n", 'line 1: .* format="metis"'),
        ('<?xml version="1.0"?>\n', "from_networkx"),
    ],
)
def test_errors_name_line_and_cause(write_file, content, message):
    with pytest.raises(InputError, match=rf"graph\.txt: .*{message}"):
        read(write_file(content))


def test_options_resolve_ambiguity(write_file):
    assert read(write_file("gene1,gene2\nTP53,MYC\n"), header=True).num_edges == 1
    assert read(write_file("gene1,gene2\nTP53,MYC\n"), header=False).num_edges == 2
    assert read(write_file("4 2\n1 2\n2 3\n"), header=True).num_edges == 2
    assert read(write_file("4 2\n1 2\n2 3\n"), format="edgelist").num_edges == 3


@pytest.mark.parametrize(
    "last",
    ["", "5 6 0.5", "# end", "5  6 1\n\n", f"5 {2**40} 1", "x 6 1", "5 6 nan", "5 6", "5 6.5 1"],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_fast_path_matches_line_parser_on_numbers(
    write_file, list_edges, monkeypatch, backend, last, newline
):
    rows = np.random.default_rng(0).integers(300, size=(400, 3)).tolist()
    lines = ["# comment", "u v weight", *(f"{3 * u} {3 * v + 1} {w}" for u, v, w in rows), last]
    path, outcomes = write_file(newline.join(lines)), []
    for head_bytes in (1000, 10**6):
        monkeypatch.setattr(csv_fast_path, "HEAD_BYTES", head_bytes)
        try:
            outcomes.append(list_edges(read(path)))
        except InputError as error:
            assert "line 403" in str(error)
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize(
    "last",
    [
        "a,b",
        "#a,b",
        " a ,b",
        "007,7",
        '"a,b",c',
        '"a,b',
        'a,"b\nc"',
        ",",
        "a,",
        "e\u0301,\xe9",
        "a\0,b",
    ],
)
@pytest.mark.parametrize("delimiter", [",", " "])
def test_fast_path_matches_line_parser_on_strings(
    write_file, list_edges, monkeypatch, backend, last, delimiter
):
    rows = np.random.default_rng(0).integers(300, size=(400, 2)).tolist()
    lines = ["source,target", *(f"{u},a_rather_long_name_{v}" for u, v in rows), last]
    path, outcomes = write_file("\n".join(lines).replace(",", delimiter)), []
    for head_bytes in (1000, 10**6):
        monkeypatch.setattr(csv_fast_path, "HEAD_BYTES", head_bytes)
        try:
            outcomes.append(list_edges(read(path)))
        except InputError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("delimiter", [",", ", ", " ", "\t", ";", "|"])
@pytest.mark.parametrize("label", ["007", "0x7"])
@pytest.mark.parametrize("row", ["{} 1", "1 {}"])
def test_zero_padded_id_after_head_is_distinct(
    write_file, monkeypatch, backend, delimiter, label, row
):
    monkeypatch.setattr(csv_fast_path, "HEAD_BYTES", 100)
    monkeypatch.setattr(csv_fast_path, "_SCAN_BYTES", 3)
    lines = [*(f"{i} {i + 1}" for i in range(50)), row.format(label)]
    g = read(write_file("\n".join(lines).replace(" ", delimiter)))
    assert g.labels == [*map(str, range(51)), label]


@pytest.mark.parametrize("delimiter", ",\t|")
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_tokenizer_splits_fields_of_every_length(monkeypatch, delimiter, newline):
    monkeypatch.setattr(tokenizer, "BLOCK_BYTES", 100)
    rng = np.random.default_rng(0)
    integers = [0, *(int(rng.integers(10**i, 10 ** (i + 1))) for i in range(18)), 10**18 - 1]
    names = ["".join(rng.choice(list("aZ9 !$-é"), 1 + i)) for i in range(len(integers))]
    columns = [integers, names, rng.normal(size=len(names)).tolist(), names[::-1]]
    rows = (delimiter.join(map(str, row)) for row in zip(*columns, strict=True))
    data, types = newline.join(rows).encode(), [pa.int64(), pa.string(), pa.float64(), pa.string()]
    actual = tokenizer.split_rows(data, 0, len(data), delimiter, types, '#"')
    assert [column.to_pylist() for column in actual] == columns


@pytest.mark.parametrize(
    "row",
    [
        *("", "1", "1,", ",a", "1,a,b", "1,a\rb", "1,#a", '1,"a"'),
        *("01,a", "-1,a", "1:,a", "1/,a", "1é,a", "1.0,a", f"{10**18},a", "123456789x,a"),
    ],
)
def test_tokenizer_rejects_irregular_rows(row):
    data = f"1,a\n{row}\n2,b".encode()
    assert tokenizer.split_rows(data, 0, len(data), ",", [pa.int64(), pa.string()], '#"') is None


@pytest.mark.parametrize("name", [lambda i: i * 7**15 - 9, "n{}".format, lambda i: "x" * i + "y"])
def test_label_order_on_each_backend(write_file, list_edges, monkeypatch, backend, name):
    monkeypatch.setattr("torchflow.io._numba.interning.BLOCK_ROWS", 16)
    pairs = [(name(u), name(v)) for u, v in nx.gnm_random_graph(200, 600, seed=0).edges][::-1]
    g = read(write_file("".join(f"{u},{v}\n" for u, v in pairs)))
    labels = list(dict.fromkeys(node for pair in pairs for node in pair))
    assert g.labels == (labels if isinstance(labels[0], str) else sorted(labels))
    assert list_edges(g) == [(u, v, 1) for u, v in pairs]


def test_hash_collision_keeps_labels_distinct(write_file, monkeypatch, backend):
    monkeypatch.setattr(
        "torchflow.io._numba.interning.hash_strings", lambda _, __, out: out.fill(0)
    )
    assert read(write_file("a,b\nb,c\n")).labels == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        ("1 1 5;1 2 3;2 1 3;2 3 4;3 2 4", [(1, 1, 5), (1, 2, 3), (2, 3, 4)]),
        ("1 2 3;2 1 3;3 2 4", [(1, 2, 3), (3, 2, 4)]),
        ("1 2;1 3;2 3", [(1, 2, 1), (1, 3, 1), (2, 3, 1)]),
        ("1 2;1 2;2 3", [(1, 2, 2), (2, 3, 1)]),
        ("3 2;2 1;2 3", [(3, 2, 1), (2, 1, 1)]),
    ],
)
def test_sorted_arcs_merge(write_file, list_edges, backend, text, edges):
    assert list_edges(read(write_file(text.replace(";", "\n")), format="edgelist")) == edges
    with pytest.raises(InputError, match="line 1: opposite arcs disagree"):
        read(write_file("1 2 3\n2 1 4\n"), format="edgelist")


def test_read_networkx_edge_list(tmp_path):
    graph = nx.gnm_random_graph(3000, 70_000, seed=0)
    nx.set_edge_attributes(graph, {(u, v): u / (1 + v) for u, v in graph.edges}, "weight")
    nx.write_weighted_edgelist(graph.to_directed(), tmp_path / "both.txt.gz")
    assert nx.utils.graphs_equal(read(tmp_path / "both.txt.gz").to_networkx(), graph)

import gzip
import io
import itertools

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from torchflow import InputError, read, read_flow_problem
from torchflow.io import load

BANNER = "%%MatrixMarket matrix coordinate real symmetric\n"


@pytest.mark.parametrize("code", list(itertools.product((0, 1), repeat=3)))
@pytest.mark.parametrize("name", ["g.graph", "g.txt"])
def test_metis_format_codes(write_file, list_edges, code, name):
    size, node_weights, weighted = code
    lines = ["% comment", f"4 2 {size}{node_weights}{weighted}" + " 2" * node_weights]
    for neighbours in ([(2, 5)], [(1, 5), (4, 7)], [], [(2, 7)]):
        words = [9] * (size + 2 * node_weights) + [x for p in neighbours for x in p[: 1 + weighted]]
        lines.append(" ".join(map(str, words)))
    g = read(write_file("\n".join(lines), name))
    assert g.num_nodes == 4
    assert list_edges(g) == [(1, 2, 5 if weighted else 1), (2, 4, 7 if weighted else 1)]


@pytest.mark.parametrize("symmetry", ["general", "symmetric"])
@pytest.mark.parametrize("layout", [np.array, sp.coo_array])
def test_read_scipy_matrix_market(tmp_path, symmetry, layout):
    matrix = np.array([[0, 2, 0.1, 0], [2, 3, 0, 0], [0.1, 0, 0, 0], [0, 0, 0, 0]])
    scipy.io.mmwrite(tmp_path / "m.mtx", layout(matrix), symmetry=symmetry)
    np.testing.assert_array_equal(read(tmp_path / "m.mtx").to_scipy().toarray(), matrix)


@pytest.mark.parametrize("name", ["m.mtx", "m.npz"])
def test_laplacian_gives_graph_and_shift(tmp_path, name):
    matrix = sp.csr_array([[3, -2, 0], [-2, 2, 0], [0, 0, 0.0]])
    (sp.save_npz if name == "m.npz" else scipy.io.mmwrite)(tmp_path / name, matrix)
    file = load(tmp_path / name)
    assert (file.graph.weight.tolist(), file.shift.tolist()) == ([2], [1, 0, 0])


def test_lengths_are_inverted_before_merging(write_file, list_edges):
    path = write_file("c roads\np sp 3 3\na 1 2 4\na 1 2 4\na 2 1 2\n", "roads")
    assert list_edges(read(path)) == [(1, 2, 0.5)]
    assert read(path, weights="conductance", symmetrize="max").weight.tolist() == [8]


def test_flow_files_are_directed(write_file, list_edges, device):
    path = write_file("p max 4 4\nn 1 s\nn 3 t\nn 4 t\na 1 2 5\na 2 1 3\nc\na 1 2 1\na 3 2 4\n")
    graph, source, sink, reverse = read_flow_problem(path, device=device)
    assert (list_edges(graph), reverse.tolist()) == ([(1, 2, 6), (3, 2, 4)], [3, 0])
    assert (source, sink, reverse.device) == (0, {2, 3}, device)
    assert list_edges(read(path)) == [(1, 2, 9), (3, 2, 4)]
    with pytest.raises(InputError, match="lacks a source"):
        read_flow_problem(write_file("p max 2 1\na 1 2 5\n"))


def make_archive(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


INVALID_FILES = [
    ("g.graph", f"{10**12} 1\n2\n1\n", "line 1: the header declares 1000000000000 nodes"),
    ("g.graph", "2 5\n2\n1\n", "line 1: the header declares 5 edges"),
    ("g.graph", "2 1\n2\n3\n", "line 3: the node '3' is not in the range 1 to 2"),
    ("g.graph", "2 1\n2\n1\n1\n", "line 4: there are more nodes"),
    ("g.graph", "3 1\n\n1\n2\n", "line 3: .* 2 -> 1 has no opposite"),
    ("g.graph", "2 1 1\n2 4\n1\n", "line 3: format 001 needs"),
    ("g.graph", "2 1 7\n2\n1\n", "line 1: the format code 007"),
    ("g.graph", f"2 1 10 {10**30}\n2\n1\n", "line 2: format 010 needs"),
    ("g.txt", "9 5\n1 2 1\n2 3 1\n3", "line 1: the header declares 5 edges, but the file has 3"),
    ("g.mtx", BANNER + f"2 2 {10**15}\n2 1 1\n", "line 2: the header declares"),
    ("g.mtx", BANNER + f"{10**10} {10**10} 1\n2 1 1\n", "line 2: .* far more than"),
    ("g.mtx", BANNER + "2 3 1\n2 1 1\n", "line 2: the matrix is 2 x 3"),
    ("g.mtx", BANNER + "2 2 1\n2 0 1\n", "line 3: the node '0'"),
    ("g.mtx", BANNER + "2 2 1\n2 1\n", "line 3: expected 3 fields"),
    ("g.mtx", BANNER, "header line, .* is missing"),
    ("g.mtx", BANNER.replace("real", "complex"), "line 1: expected"),
    (
        "g.mtx",
        BANNER.replace("symmetric", "general") + "2 2 2\n1 1 1\n1 2 -1\n",
        "line 4: .*directed",
    ),
    ("g.max", "p max 2 1\na 1 2 1\na 2 1 1\n", "line 3: there are more arcs"),
    ("g.max", "p max 2 1\nn 1 x\na 1 2 1\n", "line 2: a terminal is"),
    ("g.max", "p max 2 1\nn 1 s\ne 1 2\n", "line 3: expected 'a tail"),
    ("g.max", f"p max {10**30} 1\na 1 2 1\n", "line 1: .* far more than"),
    ("g.dat", "p mst 2 1\na 1 2 0 1 1\n", "line 1: expected the header"),
    ("g.txt.gz", gzip.compress(b"1 2\n" * 99)[:-9], "truncated"),
    ("g.txt.xz", b"1 2\n" * 9, "corrupt"),
    ("g.npz", make_archive(x=[1])[:-9], "truncated"),
    ("g.npz", make_archive(x=[1]), "not from torchflow.write"),
    ("g.npz", make_archive(torchflow_version=2), "version 2"),
    ("g.npz", make_archive(torchflow_version=1), "incomplete"),
    ("g.npz", make_archive(torchflow_version=np.array(None)), "allow_pickle=False"),
]


@pytest.mark.parametrize(
    ("name", "content", "message"), INVALID_FILES, ids=range(len(INVALID_FILES))
)
def test_errors_name_line_and_cause(write_file, name, content, message):
    with pytest.raises(InputError, match=message):
        read(write_file(content, name))

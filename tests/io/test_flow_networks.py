import networkx as nx
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from torchflow import Graph, InputError, max_flow, read_flow_problem, write


@settings(max_examples=10)
@given(seed=st.integers(0, 10**6), is_symmetric=st.booleans())
def test_directed_formats_match_networkx(tmp_path, device, seed, is_symmetric):
    rng = np.random.default_rng(seed)
    matrix = rng.integers(1, 9, (5, 5)) * (rng.random((5, 5)) < 0.5)
    matrix[0, 1] = matrix[3, 4] = 1
    matrix = matrix + matrix.T if is_symmetric else matrix
    graph = nx.from_numpy_array(matrix, create_using=nx.DiGraph)
    expected = nx.maximum_flow_value(graph, 0, 4, capacity="weight")
    rows = [f"{u + 1} {v + 1} {w}\n" for u, v, w in graph.edges(data="weight")]
    texts = {
        "g.max": f"p max 5 {len(rows)}\n" + "".join(f"a {row}" for row in rows),
        "g.gr": f"p sp 5 {len(rows)}\n" + "".join(f"a {row}" for row in rows),
        "g.tntp": f"<NUMBER OF NODES> 5\n<NUMBER OF LINKS> {len(rows)}\n" + "".join(rows),
        "out.g": "% asym positive\n" + "".join(rows),
        "g.edges": "".join(rows),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    scipy.io.mmwrite(tmp_path / "g.mtx", sp.coo_array(matrix), symmetry="general")
    sp.save_npz(tmp_path / "g.npz", sp.csr_array(matrix))
    for name in [*texts, "g.mtx", "g.npz"]:
        first = int(name != "g.npz")
        options = {"g.edges": {"directed": True}, "g.gr": {"weights": "conductance"}}.get(name, {})
        problem = read_flow_problem(
            tmp_path / name, source=first, sink=first + 4, device=device, **options
        )
        assert problem.reverse_capacity is not None
        assert max_flow(problem).exact == expected


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("s a {'capacity': 7}\na t {'capacity': 4}\n", {}, 4),
        ("s t {'weight': 2, 'capacity': 10}\n", {}, 10),
        ("source,target,capacity,weight\ns,t,10,2\n", {}, 10),
        ("source,target,weight,max_cap\ns,t,2,10\n", {}, 10),
        ("source,target,capacity,weight\ns,t,10,2\n", {"weight_column": "weight"}, 2),
        ("s t 1000000\nt s 1000008\n", {"directed": True}, 1000000),
        ("t s 3\n", {}, 3),
        ("t s 3\n", {"directed": True}, 0),
        ("s t\ns t\nt s\n", {"directed": True}, 2),
    ],
)
def test_edge_list_capacities(write_file, device, content, options, expected):
    problem = read_flow_problem(write_file(content), source="s", sink="t", device=device, **options)
    assert max_flow(problem).value == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("forward", "backward"), [(1_000_000, 1_000_008), (0.5, 0.5000001), (2**50, 2**50 + 2)]
)
def test_nearly_equal_opposite_capacities_raise(write_file, forward, backward):
    path = write_file(f"a,s,1\ns,t,{forward}\nt,s,{backward}\n")
    with pytest.raises(InputError, match=r"line 2: opposite capacities differ.*directed=True"):
        read_flow_problem(path, source="s", sink="t")
    for options in ({"symmetrize": "mean"}, {"directed": False}):
        problem = read_flow_problem(path, source="s", sink="t", **options)
        assert max_flow(problem).value == pytest.approx((forward + backward) / 2, rel=1e-9)


def test_opposite_capacities_may_differ_by_rounding(write_file):
    path = write_file("s,t,0.1\ns,t,0.2\nt,s,0.3\n")
    assert max_flow(read_flow_problem(path, source="s", sink="t")).value == pytest.approx(0.3)


def test_general_laplacian_is_directed(tmp_path):
    sp.save_npz(tmp_path / "g.npz", sp.csr_array([[3, -3], [-2, 2]]))
    assert max_flow(read_flow_problem(tmp_path / "g.npz", source=1, sink=0)).exact == 2


@pytest.mark.parametrize(
    ("sink", "directed", "expected"), [(30, None, 1), (30, False, 1), ({20, 30}, None, 10)]
)
def test_flow_avoids_other_zones(write_file, device, sink, directed, expected):
    metadata = "<NUMBER OF NODES> 4\n<FIRST THRU NODE> 40\n<NUMBER OF LINKS> 4\n"
    path = write_file(metadata + "10 20 9;\n20 30 9;\n10 40 1;\n40 30 1;\n")
    problem = read_flow_problem(path, source=10, sink=sink, directed=directed, device=device)
    assert max_flow(problem).exact == expected


def test_conflicting_directions_raise(write_file, tmp_path):
    path = write_file("s t 1\nt s 2\n")
    with pytest.raises(InputError, match="or pass directed=True"):
        read_flow_problem(path, source="s", sink="t")
    with pytest.raises(InputError, match="not both"):
        read_flow_problem(path, directed=True, symmetrize="sum")
    write(Graph.from_edges([0], [1]), tmp_path / "g.npz")
    with pytest.raises(InputError, match="undirected graph"):
        read_flow_problem(tmp_path / "g.npz", source=0, sink=1, directed=True)

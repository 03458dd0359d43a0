"""The backend gives NetworkX's answers, and passes NetworkX's tests."""

import os
import re
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path

import networkx as nx
import numpy as np
import pytest

from torchflow.integrations.nx import FUNCTIONS

NETWORKX_TESTS = [
    "algorithms/tests/test_distance_measures.py::TestResistanceDistance",
    "algorithms/tests/test_distance_measures.py::TestEffectiveGraphResistance",
    "algorithms/centrality/tests/test_current_flow_closeness.py",
    "algorithms/centrality/tests/test_current_flow_betweenness_centrality.py",
    "algorithms/centrality/tests/test_current_flow_betweenness_centrality_subset.py",
    "algorithms/link_analysis/tests/test_pagerank.py",
    "algorithms/flow/tests/test_maxflow.py",
    "algorithms/flow/tests/test_mincost.py",
    "algorithms/flow/tests/test_networksimplex.py",
    "linalg/tests/test_algebraic_connectivity.py",
]


def test_networkx_test_suite(tmp_path):
    """The log shows that the backend, and not the fallback, ran each function."""
    root, log = Path(nx.__file__).parent, tmp_path / "log"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-c", os.devnull]
    command += [f"--rootdir={root}", f"--confcutdir={root}", f"--log-file={log}"]
    command += ["--log-file-level=DEBUG", *(f"{root}/{name}" for name in NETWORKX_TESTS)]
    command += [
        "-k",
        "not (test_digraph1 and (mincost or simplex))",
    ]  # one of several optimal flows
    settings = {"NETWORKX_TEST_BACKEND": "torchflow", "NETWORKX_FALLBACK_TO_NX": "True"}
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
    called = set(re.findall(r"Using backend 'torchflow' for call to '(\w+)'", log.read_text()))
    assert called >= FUNCTIONS.keys() - {"minimum_cut_value"}


def test_importing_networkx_does_not_import_torch():
    code = "import sys, networkx; assert 'torchflow' in networkx.pagerank.backends"
    subprocess.run([sys.executable, "-c", f"{code} and 'torch' not in sys.modules"], check=True)


def create_shuffled_graph(seed, kind=nx.Graph):
    """Return a connected graph with a loop and randomly ordered labels."""
    rng, graph = np.random.default_rng(seed), kind()
    nodes = rng.permutation(12).tolist()
    pairs = [*nx.utils.pairwise(nodes), *rng.integers(12, size=(15, 2)).tolist(), (3, 3)]
    graph.add_weighted_edges_from(((u, v, rng.uniform(0.5, 4)) for u, v in pairs), "w")
    return graph


def call_both_backends(function, *arguments, **options):
    return [function(*arguments, **options, backend=name) for name in ("torchflow", "networkx")]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("resistance_distance", (2, 5)),
        ("resistance_distance", (None, 5)),
        ("effective_graph_resistance", ()),
        ("current_flow_closeness_centrality", ()),
        ("current_flow_betweenness_centrality", ()),
        ("edge_current_flow_betweenness_centrality", (False,)),
        ("current_flow_betweenness_centrality_subset", ([0, 4], [4, 7, 9])),
        ("edge_current_flow_betweenness_centrality_subset", ([0, 4], [4, 7, 9])),
        ("algebraic_connectivity", ()),
    ],
)
def test_values_and_keys_match_networkx(name, arguments):
    simple = create_shuffled_graph(1)
    simple.remove_edges_from(list(nx.selfloop_edges(simple)))
    for graph in (
        [simple] if "betweenness" in name else [simple, create_shuffled_graph(1, nx.MultiGraph)]
    ):
        actual, expected = call_both_backends(getattr(nx, name), graph, *arguments, weight="w")
        assert actual == pytest.approx(expected, rel=1e-7, abs=1e-10)


@pytest.mark.parametrize("normalized", [False, True])
def test_fiedler_vector(normalized):
    actual, expected = call_both_backends(
        nx.fiedler_vector, create_shuffled_graph(2), "w", normalized, seed=0
    )
    np.testing.assert_allclose(actual * np.sign(actual @ expected), expected, atol=1e-6)


@pytest.mark.parametrize("start", [None, {0: 1, "a": 2}])
@pytest.mark.parametrize("dangling", [None, {"a": 1, "b": 2, 4: 1}])
@pytest.mark.parametrize("kind", [nx.MultiGraph, nx.DiGraph, nx.MultiDiGraph])
def test_pagerank_redistributes_dangling_mass(start, dangling, kind):
    graph = create_shuffled_graph(3, kind)
    graph.add_edge("a", "b", w=0)
    actual, expected = call_both_backends(
        nx.pagerank, graph, 0.7, start, 200, 1e-13, weight="w", dangling=dangling
    )
    assert actual == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph])
@pytest.mark.parametrize("unit", [1, 0.25, 2**52 + 1])
def test_tied_cuts_match_networkx(kind, unit):
    for seed in range(8):
        graph = create_shuffled_graph(seed, kind)
        for u, v, data in graph.edges(data=True):
            if data["w"] < 3.7 or 0 in (u, v):
                data["capacity"] = unit * (round(data["w"] * 1.5) - 2)
        actual, expected = call_both_backends(nx.minimum_cut, graph, 0, 11)
        assert actual == expected and (unit == 0.25 or type(actual[0]) is int)


def test_edited_weights_are_read_again():
    graph = nx.path_graph(3)
    for length in (1, 5):
        for _, _, data in graph.edges(data=True):
            data["length"] = length
        actual = nx.resistance_distance(graph, 0, 2, "length", backend="torchflow")
        assert actual == pytest.approx(2 * length)


@pytest.mark.parametrize(
    "call",
    [
        lambda **o: nx.pagerank(nx.DiGraph([(0, 1)]), 1.0, **o),
        lambda **o: nx.pagerank(nx.Graph([(0, 1, {"weight": -1})]), **o),
        lambda **o: nx.current_flow_betweenness_centrality(
            create_shuffled_graph(0, nx.MultiGraph), **o
        ),
        lambda **o: nx.maximum_flow_value(
            create_shuffled_graph(0), 0, 1, "w", nx.flow.dinitz, cutoff=1, **o
        ),
    ],
)
def test_unsupported_input_falls_back(call):
    with pytest.raises(NotImplementedError):
        call(backend="torchflow")
    with nx.config(backend_priority=["torchflow"]):
        assert call() == call(backend="networkx")


TINY_GRAPHS = [
    nx.Graph(),
    nx.empty_graph(1),
    nx.empty_graph(2),
    nx.Graph([(0, 0, {"w": 2})]),
    nx.Graph([(0, 1, {"w": 2})]),
    nx.Graph([(0, 1, {"w": 2}), (1, 2, {"w": 3})]),
    nx.Graph([(0, 1, {"w": 2}), (1, 1, {"w": 3})]),
    nx.MultiGraph([(0, 1, {"w": 2}), (0, 1, {"w": 3})]),
    nx.Graph([(0, 1, {"w": 0})]),
    nx.Graph([(0, 1, {"w": 0}), (2, 3, {"w": 1})]),
    nx.Graph([(0, 1, {"w": 0}), (1, 2, {"w": 1}), (0, 2, {"w": 2})]),
]


def list_calls(name):
    """Return the (arguments, options) with which to call a function on each tiny graph."""
    if "betweenness" in name:
        subsets = [([0], [0]), ([0], [1]), ([], [])] if "subset" in name else [()]
        return [(each, {"normalized": flag}) for each in subsets for flag in (False, True)]
    if name == "resistance_distance":
        return [((0,), {}), ((0, 0), {}), ((0, 1), {})]
    return [((0, 1) if FUNCTIONS[name] == "flows" else (), {})]


def get_outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_tiny_graphs_match_networkx(name):
    keyword = "capacity" if FUNCTIONS[name] == "flows" else "weight"
    for graph, (arguments, options) in product(TINY_GRAPHS, list_calls(name)):
        if arguments == ([0], [1]) and 1 not in graph:
            continue
        call = partial(get_outcome, getattr(nx, name), graph, *arguments, **{keyword: "w"})
        actual, expected = call_both_backends(call, **options)
        case = graph.edges(data=True), len(graph), arguments, options
        if actual is NotImplementedError:
            has_zero = 0 in nx.get_edge_attributes(graph, "w").values()
            is_simple = not (graph.is_multigraph() or nx.number_of_selfloops(graph))
            assert expected is ZeroDivisionError or has_zero or not is_simple, case
        elif isinstance(expected, type | tuple):
            assert actual == expected and actual is not ZeroDivisionError, case
        elif name == "fiedler_vector":
            assert abs(actual @ expected) == pytest.approx(expected @ expected), case
        else:
            assert actual == pytest.approx(expected, abs=1e-5), case

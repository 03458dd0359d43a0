import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import scipy.io

import torchflow as tf
from torchflow.cli import main
from torchflow.cli.error_reporting import classify_error

ROOT = Path(__file__).parents[2]
LESMIS, FRAMES, GRID = (ROOT / "datasets" / n for n in ("lesmis.csv", "frames.max", "grid.mtx"))
TERMINALS = "--source", "Valjean", "--sink", "Javert"


def write_file(name, text):
    Path(name).write_text(text)
    return name


def read_csv(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def get_potentials(result):
    return [row["potential"] for row in result["rows"]]


def test_help_does_not_import_torch():
    code = (
        "import sys; from torchflow.cli import main\n"
        "assert main(['--help']) == main(['maxflow', '--help']) == 0\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, cwd=ROOT)


def test_version_prints_environment(capsys):
    assert main(["--version", "--json"]) == 0
    environment = json.loads(capsys.readouterr().out)
    assert environment["torchflow"] == tf.__version__
    assert main(["--version"]) == 0
    width = max(map(len, environment))
    expected = [f"{name:{width}}  {value}" for name, value in environment.items()]
    assert capsys.readouterr().out.splitlines() == expected
    assert main(["--json"]) == main(["--json", "info", str(LESMIS)]) == 2


def test_info_summary_and_conversion(run_json):
    summary = run_json("info", LESMIS, "--out", "lesmis.mtx.gz")
    assert [summary[key] for key in ("nodes", "edges", "components")] == [77, 254, 1]
    assert run_json("info", "lesmis.mtx.gz") == summary | {"format": "matrixmarket"}
    assert run_json("info", FRAMES, "--out", "f.npz") | {"format": "npz"} == run_json(
        "info", "f.npz"
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("p max 3 2\nn 1 s\nn 3 t\na 1 2 5\na 3 2 4\n", "directions of the arcs; write .max"),
        ("<NUMBER OF NODES> 2\n<NUMBER OF LINKS> 2\n1 2 5;\n2 1 5;\n", "directions"),
        ("p sp 3 3\na 1 2 1\na 2 1 1\na 2 3 1\n", "directions"),
        ("%%MatrixMarket matrix coordinate real general\n2 2 1\n1 2 5\n", "directions"),
        ("% asym positive\n1 2 5\n", "directions"),
        ("p edge 2 1\nn 1 3\ne 1 2\n", "node weights"),
    ],
)
def test_info_rejects_lossy_conversion(run_cli, content, message):
    arguments = "info", write_file("input", content), "--out", "g.csv"
    status, _, err = run_cli(*arguments)
    assert status == 1 and message in err and not Path("g.csv").exists()
    assert run_cli(*arguments, "--symmetrize", "sum")[0] == (message == "node weights")


def test_info_converts_symmetric_arcs(run_json):
    run_json("info", write_file("g.gr", "p sp 2 2\na 1 2 4\na 2 1 4\n"), "--out", "g.csv")
    assert tf.read("g.csv").weight.tolist() == [0.25]


def test_maxflow_writes_flow_and_cut(run_json):
    graph = nx.les_miserables_graph()
    expected = nx.maximum_flow_value(graph, "Valjean", "Javert", capacity="weight")
    result = run_json("maxflow", LESMIS, *TERMINALS, "--out", "flow.csv", "--cut", "cut.csv")
    assert (result["value"], result["bound"], result["gap"]) == (expected, expected, 0)
    assert isinstance(result["value"], int)
    side = {row["node"] for row in read_csv("cut.csv") if row["source_side"] == "1"}
    assert nx.cut_size(graph, side, weight="weight") == expected
    out = sum(
        float(row["flow"]) * ((row["source"] in side) - (row["target"] in side))
        for row in read_csv("flow.csv")
    )
    assert out == pytest.approx(expected, rel=1e-6)


def test_maxflow_directions_and_terminal_sets(run_json):
    path = write_file("p.max", "p max 4 3\nn 1 s\nn 3 t\na 1 2 5\na 3 2 4\na 1 4 2\n")
    assert run_json("maxflow", path)["value"] == 0
    assert run_json("maxflow", path, "--undirected")["value"] == 4
    assert run_json("maxflow", path, "--sink", 2, "--sink", 4)["value"] == 7
    fractional = run_json(
        "maxflow", write_file("e.txt", "a b 0.25\n"), "--source", "a", "--sink", "b"
    )
    assert fractional["value"] == pytest.approx(0.25) and not fractional["exact"]


@pytest.mark.parametrize(("flags", "value"), [([], 5462), (["--undirected"], 5623)])
def test_maxflow_public_file(run_json, data, flags, value):
    assert run_json("maxflow", data / "maxflow/mesh_60x60.dmx", *flags)["value"] == value


def test_resistance(run_json):
    graph = nx.les_miserables_graph()
    expected = nx.resistance_distance(graph, "Valjean", "Javert", "weight", invert_weight=False)
    assert run_json("resistance", LESMIS, *TERMINALS)["resistance"] == pytest.approx(expected)
    path = write_file("e.txt", "1 2 2\n2 3 2\n8 9 1\n")
    contracted = run_json("resistance", path, "--source", 1, "--source", "3.0", "--sink", 2)
    assert contracted["resistance"] == pytest.approx(0.25)
    rows = run_json("resistance", path, "--pairs", write_file("p.csv", "u,v\n1,3\n1,9\n"))["rows"]
    assert [row["resistance"] for row in rows] == [pytest.approx(1), "inf"]
    rows = run_json("resistance", path, "--edges")["rows"]
    assert [row["resistance"] for row in rows] == pytest.approx([0.5, 0.5, 1])


@pytest.mark.parametrize("case", ["sgNetworkVerify1", "sgNetworkVerify2"])
def test_circuitscape_resistances(run_json, data, case):
    stem = data / "circuitscape" / case / case
    table = np.loadtxt(f"{stem}_resistances.out")
    index = {int(node): i for i, node in enumerate(table[0]) if i}
    result = run_json(
        "resistance", f"{stem}_graph_conductances.txt", "--nodes", f"{stem}_focal_nodes.txt"
    )
    assert result["pairs"] == len(index) * (len(index) - 1) // 2
    for row in result["rows"]:
        expected = table[index[row["source"]], index[row["target"]]]
        assert row["resistance"] == ("inf" if expected == -1 else pytest.approx(expected))


@pytest.mark.parametrize("case", ["mgNetworkVerify1", "mgNetworkVerify2"])
def test_circuitscape_voltages(run_json, data, case):
    stem = data / "circuitscape" / case / case
    files = "--rhs", f"{stem}_sources.txt", "--grounds", f"{stem}_grounds_resistances.txt"
    result = run_json("solve", f"{stem}_graph_resistances.txt", "--weights", "resistance", *files)
    assert get_potentials(result) == pytest.approx(np.loadtxt(f"{stem}_voltages.txt")[:, 1])


def test_solve_uses_matrix_row_sums(run_json):
    b = np.arange(64.0)
    scipy.io.mmwrite("b.mtx", b[:, None])
    expected = np.linalg.solve(scipy.io.mmread(GRID, spmatrix=False).toarray(), b)
    assert get_potentials(run_json("solve", GRID, "--rhs", "b.mtx")) == pytest.approx(expected)


def test_solve_rejects_non_dominant_matrix(run_cli, data):
    status, _, err = run_cli(
        "solve", data / "matrixmarket/1138_bus.mtx", "--source", 1, "--sink", 2
    )
    assert status == 1 and "not diagonally dominant" in err


def test_solve_with_terminals_grounds_and_projection(run_json):
    path = write_file("e.txt", "a b\nb c\n")
    terminals = "--source", "a", "--sink", "c"
    assert get_potentials(run_json("solve", path, *terminals)) == pytest.approx([1, 0, -1])
    grounded = run_json("solve", path, *terminals, "--grounds", write_file("g.txt", "c 0\n"))
    assert get_potentials(grounded) == pytest.approx([2, 1, 0])
    projected = run_json(
        "solve", path, "--rhs", write_file("b.csv", "node,current\nb,3\n"), "--project"
    )
    assert get_potentials(projected) == pytest.approx([-1 / 3, 2 / 3, -1 / 3])


def test_output_escapes_labels(run_cli):
    path = write_file("e.csv", "[red],=SUM(A1)\n=SUM(A1),\x1b[2J\n")
    out = run_cli("resistance", path, "--edges")[1]
    assert "[red]" in out and "=SUM(A1)" in out and "\x1b" not in out
    assert run_cli("resistance", path, "--edges", "--out", "r.csv")[0] == 0
    assert read_csv("r.csv")[0]["target"] == "'=SUM(A1)"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_terminal_shows_progress_bar(run_cli, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    master_fd, terminal_fd = os.openpty()
    with open(master_fd, "rb", 0) as reader, open(terminal_fd, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        assert json.loads(run_cli("maxflow", FRAMES, "--json")[1])["exact"]
        print("done", file=stream, flush=True)
        text = b""
        while b"done" not in text:
            text += reader.read(4096)
    assert b"max flow" in text


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["info"], 2, "FILE"),
        (["info", LESMIS, "--nope"], 2, "--nope"),
        (["info", "absent.csv"], 1, "absent.csv: No such file"),
        (["info", "arcs.txt"], 1, "--symmetrize sum, mean or max"),
        (["info", LESMIS, "--device", "tpu"], 1, "unknown device 'tpu'"),
        (["info", "arcs.txt", "--out", "arcs.txt"], 1, "would overwrite"),
        (["info", GRID, "--out", "grid.csv"], 1, "row sums"),
        (["maxflow", LESMIS], 1, "--source and --sink"),
        (["maxflow", LESMIS, *TERMINALS, "--out", "no/flow.csv"], 1, "existing directory"),
        (["maxflow", FRAMES, "--sink", 0], 1, "its nodes are 1 to 80"),
        (["maxflow", FRAMES, "--sink", 1], 1, "both a source and a sink"),
        (["maxflow", FRAMES, "--eps", -1], 1, "eps"),
        (["maxflow", FRAMES, "--method", "magic"], 1, "method"),
        (["resistance", LESMIS, *TERMINALS, "--edges"], 1, "choose one"),
        (["solve", LESMIS, "--rhs", "b.txt"], 1, "sum to 1, not 0"),
        (["solve", FRAMES, "--rhs", "b.txt"], 1, "b.txt: line 1: the graph has no node 'Valjean'"),
    ],
)
def test_error_status_and_message(run_cli, arguments, status, message):
    write_file("arcs.txt", "a b 1\nb a 2\n")
    write_file("b.txt", "Valjean 1\n")
    actual, out, err = run_cli(*arguments)
    assert (actual, out, err.count("\n")) == (status, "", 1)
    assert message in err


def test_maxflow_direction_options(run_cli, run_json):
    terminals = "--source", 1, "--sink", 3
    banner = "%%MatrixMarket matrix coordinate integer general\n"
    matrix, table = write_file("m.mtx", banner + "3 3 2\n2 1 5\n2 3 5\n"), "t.csv"
    assert run_json("maxflow", matrix, *terminals)["value"] == 0
    assert run_json("maxflow", matrix, *terminals, "--undirected")["value"] == 5
    write_file(table, "source,target,capacity,weight\n1,3,10,2\n3,1,7,2\n")
    assert "or pass --directed for" in run_cli("maxflow", table, *terminals)[2]
    assert run_json("maxflow", table, *terminals, "--directed")["value"] == 10
    assert "choose one" in run_cli("maxflow", table, *terminals, "--directed", "--undirected")[2]
    write_file(matrix, banner + "3 3 2\n1 3 5\n3 1 5\n")
    assert run_json("maxflow", matrix, *terminals, "--method", "mwu")["value"] == pytest.approx(
        5, 0.01
    )


def test_maxflow_honors_first_through_node(run_json, data):
    path = data / "tntp/Anaheim_net.tntp"
    assert run_json("maxflow", path, "--source", 37, "--sink", 34)["value"] == 18000


def test_node_files_keep_special_labels(run_json):
    path = write_file("e.csv", "source,target\n#a,b|1\nb|1,c|2\n")
    result = run_json("solve", path, "--rhs", write_file("b.txt", "# currents\n#a 1\nc|2 -1\n"))
    assert get_potentials(result) == pytest.approx([1, 0, -1])
    rows = run_json("resistance", path, "--pairs", write_file("p.txt", "#a c|2\nb|1 c|2\n"))["rows"]
    assert [row["resistance"] for row in rows] == pytest.approx([2, 1])


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("did not reach rtol=1e-08: x", "did not reach --rtol 1e-08: x"),
        ("eps=0.001 is too small", "--eps 0.001 is too small"),
        ('pass header=False or weight_column="a b"', "pass --no-header or --weight-column a b"),
        ("pass format=) or steps=3", "pass --format) or steps=3"),
    ],
)
def test_messages_convert_keywords_to_flags(message, expected):
    assert classify_error(tf.InputError(message)) == (expected, 1)

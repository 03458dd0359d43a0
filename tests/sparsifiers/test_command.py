import json

import pytest

import torchflow as tf
from tests.sparsifiers.cases import assert_tight, compute_exact_eps, make_complete_graph
from torchflow.cli import main


@pytest.fixture
def run_sparsify(capsys, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tf.write(make_complete_graph(20, device), "dense.csv")
    start = ["sparsify", "dense.csv", "--device", str(device)]
    return lambda line: (main([*start, *line.split()]), *capsys.readouterr())


@pytest.mark.parametrize(
    ("goal", "name"), [("--eps 0.5", "sparse.csv"), ("--edges 90 --method barrier", "sparse.mtx")]
)
def test_output_file_matches_printed_eps(run_sparsify, goal, name):
    status, out, err = run_sparsify(f"{goal} --out {name} --json")
    summary, g, sparse = json.loads(out), tf.read("dense.csv"), tf.read(name)
    assert (status, err) == (0, "")
    assert summary["edges"] == sparse.num_edges < 100 < summary["input_edges"] == 190
    assert_tight(summary["eps"], compute_exact_eps(g, sparse))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "one of --eps and --edges"),
        ("--eps 0.5 --edges 50", "one of --eps and --edges"),
        ("--edges 5", "spanning forest"),
        ("--eps 0.5 --method best", "choose from auto"),
    ],
)
def test_errors_are_one_line(run_sparsify, line, message):
    status, out, err = run_sparsify(line)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err

from pathlib import Path

import numpy as np
import pytest
import torch

import torchflow as tf
from tests.cuts.checks import compute_cut_weight

MESH = Path(__file__).parents[2] / "datasets" / "mesh.graph"


@pytest.mark.parametrize(
    ("command", "parts"), [(["separate"], 2), (["partition", "-k", 5], 5), (["maxcut"], 2)]
)
def test_out_writes_metis_partition(run_json, command, parts):
    summary = run_json(*command, MESH, "--out", "mesh.part")
    labels = np.array(Path("mesh.part").read_text().splitlines(), int)
    sizes = np.bincount(labels)
    assert (len(labels), len(sizes)) == (200, parts)
    assert (summary["smallest_part"], summary["largest_part"]) == (sizes.min(), sizes.max())
    assert summary["value"] == compute_cut_weight(tf.read(MESH), torch.tensor(labels))


def test_node_weights_and_table_output(run_json):
    Path("path.txt").write_text("a b\nb c\nc d\n")
    Path("weights.txt").write_text("a 3\n")
    summary = run_json(
        "separate", "path.txt", "--node-weights", "weights.txt", "--out", "sides.csv"
    )
    assert Path("sides.csv").read_text().split() == [
        "node,part",
        '"a",0',
        '"b",1',
        '"c",1',
        '"d",1',
    ]
    assert 0 < summary["bound"] <= summary["value"] == 1
    assert "bound" not in run_json("separate", "path.txt", "--no-bound")


def test_partition_rejects_too_many_parts(run_cli):
    status, _, error = run_cli("partition", MESH, "--parts", 201)
    assert (status, error.count("\n")) == (1, 1)
    assert "200" in error


@pytest.mark.parametrize("command", ["partition", "separate"])
def test_balances_metis_node_weights(run_cli, run_json, command):
    Path("path.graph").write_text("4 3 010\n3 2\n1 1 3\n1 2 4\n1 3\n")
    run_json("info", "path.graph", "--out", "path.npz")
    for name in ("path.graph", "path.npz"):
        summary = run_json(command, name)
        assert (summary["min_part_weight"], summary["max_part_weight"]) == (3, 3)
        assert summary["largest_part"] == 3
    Path("two.graph").write_text("4 3 010 2\n1 3 2\n1 1 1 3\n1 1 2 4\n1 1 3\n")
    assert "--node-weight-column" in run_cli(command, "two.graph")[2]
    assert "at most 2" in run_cli(command, "two.graph", "--node-weight-column", 3)[2]
    summaries = [run_json(command, "two.graph", "--node-weight-column", i) for i in range(3)]
    assert [summary.get("max_part_weight") for summary in summaries] == [None, 2, 3]

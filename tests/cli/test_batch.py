import csv
import shutil
from importlib import metadata
from pathlib import Path

import networkx as nx
import pytest

import torchflow as tf
from torchflow.cli import maxflow
from torchflow.cli.batch import runner
from torchflow.cli.batch.output_directory import OutputDirectory
from torchflow.cli.registry import batch_app
from torchflow.graph import generators

SAMPLES = Path(__file__).parents[2] / "datasets"
LESMIS = SAMPLES / "lesmis.csv"
TERMINALS = "--source", 1, "--sink", 6
# These two read other kinds of files, and their own test files have their batches.
TASKS = sorted({each.name for each in batch_app.registered_commands} - {"concurrent", "mincost"})
OPTIONS = {
    "info": (),
    "maxflow": TERMINALS,
    "resistance": ("--edges",),
    "solve": TERMINALS,
    "diffuse": ("--source", 2),
    "sparsify": ("--eps", 0.5),
    "separate": (),
    "partition": ("--parts", 2),
    "maxcut": (),
}


def read_table(path="out/results.csv"):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def read_numbers(path):
    return [float(field) for row in read_table(path) for field in row.values()]


@pytest.fixture
def graphs(run_cli):
    """A directory of small graphs of different sizes."""
    Path("graphs").mkdir()
    for i in range(18):
        tf.write(generators.grid(2, 3 + i, weights="integer", seed=i), f"graphs/{i:02}.mtx")
    return sorted(Path("graphs").iterdir())


@pytest.mark.parametrize("task", TASKS)
def test_batch_matches_single_commands(run_json, graphs, task):
    inputs = graphs if task in ("maxflow", "resistance", "solve", "diffuse") else graphs[:2]
    assert run_json("batch", task, *inputs, *OPTIONS[task], "--out", "out")["computed"] == len(
        inputs
    )
    for path, row in list(zip(inputs, read_table(), strict=True))[::4]:
        single = run_json(task, path, *OPTIONS[task], "--out", "single.csv")
        assert (row["input"], row["status"], row["error"]) == (str(path), "ok", "")
        for name in single.keys() & {"nodes", "edges", "value", "bound", "pairs", "eps"}:
            assert float(row[name]) == pytest.approx(single[name])
        if task not in ("info", "maxflow"):  # a maximum flow is not unique
            assert read_numbers(f"out/{row['rows']}") == pytest.approx(
                read_numbers("single.csv"), abs=1e-7
            )


def test_small_graphs_are_batched(run_json, graphs, monkeypatch):
    calls = []

    def record_max_flow(g, *arguments, **options):
        calls.append(g.num_graphs)
        return tf.max_flow(g, *arguments, **options)

    monkeypatch.setattr(maxflow, "max_flow", record_max_flow)
    run_json("batch", "maxflow", "graphs", *TERMINALS, "--out", "out")
    assert calls == [3] * 6
    for path, row in zip(graphs, read_table(), strict=True):
        graph = tf.read(path).to_networkx()
        side = {int(r["node"]) for r in read_table(f"out/{row['cut']}") if r["source_side"] == "1"}
        value = nx.maximum_flow_value(graph, 1, 6, capacity="weight")
        assert int(row["value"]) == value == nx.cut_size(graph, side, weight="weight")


@pytest.mark.parametrize("task", ["separate", "partition", "maxcut"])
def test_batched_cuts_match_graphs(run_json, graphs, task):
    run_json("batch", task, *graphs[:9], "--out", "out")
    for path, row in zip(graphs[:9], read_table(), strict=True):
        side = {int(r["node"]) for r in read_table(f"out/{row['rows']}") if r["part"] == "1"}
        weight = nx.cut_size(tf.read(path).to_networkx(), side, weight="weight")
        assert float(row["value"]) == pytest.approx(weight) and weight > 0


def test_batched_sparsifiers_match_graphs(run_json, graphs):
    run_json("batch", "sparsify", *graphs[:9], "--eps", 0.7, "--out", "out")
    for path, row in zip(graphs[:9], read_table(), strict=True):
        error = tf.spectral_error(tf.read(path), tf.read(f"out/{row['rows']}"))
        assert float(error) == pytest.approx(float(row["eps"]), abs=1e-3)


def test_saved_graph_batch_is_one_problem(run_json):
    tf.write(tf.Graph.from_graphs([generators.path(3)] * 2), "two.npz")
    assert run_json("maxflow", "two.npz", "--source", 0, "--sink", 2)["value"] == 1
    assert run_json("separate", "two.npz")["value"] == 0


def test_batch_records_errors_and_continues(run_cli, graphs):
    Path("graphs/03.mtx").write_text("nonsense")
    tf.write(tf.read(graphs[7]).with_weight(-1), graphs[7])  # fails only during execution
    Path("graphs/README.md").write_text("not a graph")
    status, _, err = run_cli(
        "batch", "maxflow", "graphs", "=absent.txt", *TERMINALS, "--out", "out"
    )
    assert status == 1 and "3 of 19 jobs failed" in err
    failed = {row["input"]: row["error"] for row in read_table() if row["status"] == "failed"}
    assert list(failed) == [str(graphs[3]), str(graphs[7]), "'=absent.txt"]
    assert "negative" in failed[str(graphs[7])] and "No such file" in failed["'=absent.txt"]


def test_resume_after_interrupt(run_cli, run_json, graphs, monkeypatch):
    batch = "batch", "resistance", "graphs", *TERMINALS, "--out"
    save_result, remaining_saves = OutputDirectory.save_result, iter(range(7))

    def save_or_interrupt(*arguments, **options):
        if next(remaining_saves, None) is None:
            raise KeyboardInterrupt
        return save_result(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(OutputDirectory, "save_result", save_or_interrupt)
        assert run_cli(*batch, "out")[0] == 130
    (journal,) = Path("out/journal").iterdir()
    journal.write_bytes(journal.read_bytes()[:-9])  # as if killed while writing the seventh
    counts = run_json(*batch, "out")
    assert (counts["reused"], counts["computed"]) == (6, 12)
    run_json(*batch, "uninterrupted")
    actual, expected = (
        read_table(f"{directory}/results.csv") for directory in ("out", "uninterrupted")
    )
    resistances = ([float(row.pop("resistance")) for row in rows] for rows in (actual, expected))
    assert next(resistances) == pytest.approx(next(resistances)) and actual == expected


def test_changed_inputs_are_recomputed(run_json, graphs):
    def count_computed(*options):
        return run_json("batch", "solve", "graphs", *options, "--out", "out")["computed"]

    Path("b.txt").write_text("1 1\n2 -1\n")
    assert [count_computed("--rhs", "b.txt") for _ in range(2)] == [18, 0]
    tf.write(generators.grid(3, 3), graphs[0])
    graphs[1].touch()
    Path("out", read_table()[2]["rows"]).unlink()
    assert count_computed("--rhs", "b.txt") == 2
    assert count_computed("--rhs", "b.txt", "--weights", "ignore") == 18
    Path("b.txt").write_text("1 2\n2 -2\n")
    assert count_computed("--rhs", "b.txt") == count_computed("--rhs", "b.txt", "--shift", 1) == 18


@pytest.mark.parametrize("header", ["", "source,sink\n", "From,To\n"])
def test_queries_on_one_graph(run_cli, run_json, header):
    graph = nx.les_miserables_graph()
    pairs = [("Valjean", name) for name in list(graph)[:10]]
    Path("q.csv").write_text(header + "".join(f"{u},{v}\n" for u, v in [*pairs, ("Valjean", "?")]))
    for task in ("maxflow", "resistance", "solve"):
        assert run_cli("batch", task, LESMIS, "--queries", "q.csv", "--out", task)[0] == 1
        *rows, failed_row = read_table(f"{task}/results.csv")
        assert [(row["source"], row["sink"]) for row in rows] == pairs and "'?'" in failed_row[
            "error"
        ]
    results = (read_table(f"{task}/results.csv") for task in ("maxflow", "resistance", "solve"))
    for (u, v), flow, resistance, solution in zip(pairs, *results, strict=False):
        assert int(flow["value"]) == nx.maximum_flow_value(graph, u, v, capacity="weight")
        expected = nx.resistance_distance(graph, u, v, "weight", invert_weight=False)
        x = {
            row["node"]: float(row["potential"]) for row in read_table(f"solve/{solution['rows']}")
        }
        assert [float(resistance["resistance"]), x[u] - x[v]] == pytest.approx([expected] * 2)


def test_queries_set_any_option(run_cli):
    Path("q.tsv").write_text("rhs\tshift\tproject\nb.txt\t2\t\nb.txt\t\ttrue\nb.txt\tx\t\n")
    Path("b.txt").write_text("a 1\n")
    Path("e.txt").write_text("a b\n")
    assert run_cli("batch", "solve", "e.txt", "--queries", "q.tsv", "--out", "out")[0] == 1
    *rows, failed_row = read_table()
    actual = [float(read_table(f"out/{row['rows']}")[0]["potential"]) for row in rows]
    assert actual == pytest.approx([3 / 8, 1 / 4]) and "--shift" in failed_row["error"]


def test_tu_dataset(run_cli, run_json):
    Path("TOY").mkdir()
    Path("TOY/TOY_A.txt").write_text("1, 2\n2, 1\n2, 3\n3, 2\n4, 5\n5, 4\n")
    Path("TOY/TOY_graph_indicator.txt").write_text("1\n1\n1\n2\n2\n2\n")
    run_json("batch", "resistance", "TOY", "--source", 1, "--sink", 3, "--out", "out")
    assert [(row["graph"], float(row["resistance"])) for row in read_table()] == [
        ("1", pytest.approx(2)),
        ("2", float("inf")),
    ]
    Path("TOY/TOY_A.txt").write_text("1, 2\n3, 4\n")
    status, _, err = run_cli("batch", "info", "TOY", "--out", "out")
    assert status == 1 and "line 2: the node '4' is in another graph" in err


def test_public_tu_dataset(run_json, data):
    assert run_json("batch", "resistance", data / "tu", "--edges", "--out", "out")["jobs"] == 188
    assert sum(int(row["pairs"]) for row in read_table()) == 3721
    for row in read_table():  # Foster's theorem
        total = sum(float(edge["resistance"]) for edge in read_table(f"out/{row['rows']}"))
        assert total == pytest.approx(int(row["nodes"]) - 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["empty", "--out", "out"], "no graph was found"),
        (["empty", "--out", "empty"], "also an input"),
        ([LESMIS, "--out", "."], "would overwrite"),
        ([LESMIS, "--out", "out", "--queries", "results.csv"], "must name an option"),
    ],
)
def test_batch_rejects_invalid_arguments(run_cli, arguments, message):
    Path("empty").mkdir()
    Path("results.csv").write_text("source,colour\n1,red\n")
    status, out, err = run_cli("batch", "maxflow", *arguments)
    assert (status, out) == (1, "") and message in err


def test_resume_released_output_directory(run_json):
    """`released` is an interrupted run of torchflow 0.1.0, which got three of six values wrong."""
    shutil.copytree(Path(__file__).with_name("released"), ".", dirs_exist_ok=True)
    before = {path: path.read_bytes() for path in Path("out").glob("*/*")}
    batch = "batch", "maxflow", "graphs", "--source", 1, "--sink", 3, "--out", "out"
    counts = run_json(*batch)
    assert (counts["reused"], counts["reused_from_0.1.0"], counts["computed"]) == (3, 3, 5)
    assert [int(row["value"]) for row in read_table()] == [4, 6, 3, 0, 10, 1, 11, 13]
    assert [Path("out", row["rows"]) in before for row in read_table()] == [True] * 3 + [False] * 5
    assert all(path.read_bytes() == content for path, content in before.items())
    assert run_json(*batch)["computed"] == 0
    assert run_json(*batch, "--directed")["computed"] == 8


def test_truncated_row_file_is_recomputed(run_json):
    Path("e.txt").write_text("a b\nb c\n")
    batch = "batch", "resistance", "e.txt", "--edges", "--out", "out"
    run_json(*batch)
    path = Path("out", read_table()[0]["rows"])
    expected = path.read_bytes()
    path.write_bytes(expected[:-4])
    assert run_json(*batch)["computed"] == 1 and path.read_bytes() == expected


def test_queries_set_direction(run_json):
    Path("e.csv").write_text("source,target,capacity\nb,#a,5\n")
    Path("q.csv").write_text("source,sink,directed\n#a,b,\n#a,b,true\nb,#a,true\n")
    run_json("batch", "maxflow", "e.csv", "--queries", "q.csv", "--out", "out")
    assert [row["value"] for row in read_table()] == ["5", "0", "5"]


def test_batched_queries_use_separate_zones(run_json):
    network = Path(__file__).with_name("released") / "graphs/f_zones.tntp"
    Path("q.csv").write_text("1,3\n1,2\n" * 8)
    run_json("batch", "maxflow", network, "--queries", "q.csv", "--out", "out")
    assert [row["value"] for row in read_table()] == ["1", "9"] * 8


def test_batch_needs_no_package_metadata(run_json, monkeypatch):
    def raise_not_found(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata.Distribution, "from_name", raise_not_found)
    assert run_json("batch", "info", LESMIS, "--out", "out")["computed"] == 1


def test_unshared_output_directory_is_rejected(run_cli, monkeypatch):
    """As rank 1, whose `--out` lacks the file that rank 0 created in its own."""
    monkeypatch.setattr(runner, "get_rank_and_world_size", lambda: (1, 2))
    monkeypatch.setattr(runner, "all_gather_objects", lambda value: [value or True, value])
    status, _, err = run_cli("batch", "info", LESMIS, "--out", "out")
    assert status == 1 and "--out is another directory on rank 1" in err
    assert not list(Path("out/journal").iterdir())

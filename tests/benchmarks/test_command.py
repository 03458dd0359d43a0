"""`torchflow benchmark`: own graphs and solvers, resumption and comparison. Nothing is timed."""

import json
import pickle
import subprocess
import sys
import time

import pytest

from torchflow.benchmarks import Task, find_tasks, map_on_cores, require_condition, runner, worker
from torchflow.benchmarks.plots import compute_profile
from torchflow.benchmarks.records import load_records, save_record
from torchflow.benchmarks.runner import Settings, run_task
from torchflow.cli import main

SOLVERS = """
import numpy as np
from torchflow.benchmarks.tasks.solver import single

single.register("my pinv")(lambda problem: np.linalg.pinv(problem.matrix.toarray()) @ problem.b)
single.register("my |zeros$")(lambda problem: 0 * problem.b)
"""


@pytest.fixture
def doubling(monkeypatch):
    def check_answer(number, answer):
        require_condition(answer == 2 * number, "not doubled")

    task = Task("Doubling.", {"one": int}, int, check_answer)
    monkeypatch.setattr(worker, "find_tasks", lambda name: {name: task})
    return task


def make_record(date=1, **results):
    implementations = {
        name: {"status": value}
        if isinstance(value, str)
        else {"status": "ok", "seconds": value, "range": [0.9 * value, 1.1 * value]}
        for name, value in results.items()
    }
    record = {"input": "a", "size": 1, "device": "cpu", "machine": {"date": date}}
    return record | {"implementations": implementations}


def test_own_graph_and_solvers(tmp_path, capsys):
    (graph := tmp_path / "my graph.csv").write_text("a,b\nb,c\nc,a\nd,e\n")
    (solvers := tmp_path / "solvers.py").write_text(SOLVERS)
    arguments = "--graph", graph, "--solver", solvers, "--save", tmp_path / "out", "--json"
    task = find_tasks("solver.single")["solver.single"]
    try:
        status = main(["benchmark", "solver.single", "--only", "my", *map(str, arguments)])
    finally:
        del task.implementations["my pinv"], task.implementations["my |zeros$"]
    (record,) = json.loads(capsys.readouterr().out)["solver.single"]
    assert [record] == load_records(tmp_path / "out/solver.single.json")
    assert (status, record["input"], record["size"]) == (1, str(graph), 4)
    assert [each["status"] for each in record["implementations"].values()] == ["ok", "wrong"]
    assert r"my \|zeros$" in (tmp_path / "out/solver.single.md").read_text()
    assert (tmp_path / "out/solver.single.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("solver.none", "has no task 'none'"),
        ("solver.single --inputs none", "has the input 'none'"),
        ("solver.single --graph none.csv", "none.csv"),
        ("solver.single --solver none.py", "none.py cannot be imported"),
        ("solver.single --device cuda:99", "cuda:99 is not available"),
        ("learners.game --graph none.csv", "takes --graph"),
        ("--compare none none", "none does not exist"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["benchmark", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_only_verified_answers_are_timed(doubling):
    doubling.register("torchflow")(lambda n: 2 * n)
    doubling.register("torchflow wrong")(lambda n: n)
    doubling.register("torchflow absent")(lambda n: __import__("no_such_baseline"))
    doubling.register("torchflow broken")(lambda n: time.sleep(-1))
    (record,) = run_task("double", doubling, Settings(quick=True))
    results = record["implementations"].values()
    assert [result["status"] for result in results] == ["ok", "wrong", "missing", "failed"]
    assert ["seconds" in result for result in results] == [True, False, False, False]


def test_interrupted_run_resumes(doubling, tmp_path, monkeypatch):
    calls = []

    def double_and_record(name, number):
        calls.append(name)
        if calls == ["first", "second"]:
            raise KeyboardInterrupt
        return 2 * number

    def run_and_list_calls(**options):
        calls.clear()
        list(run_task("double", doubling, Settings(quick=True, save=tmp_path, **options)))
        return calls

    doubling.register("torchflow first")(lambda n: double_and_record("first", n))
    doubling.register("torchflow second")(lambda n: double_and_record("second", n))
    with pytest.raises(KeyboardInterrupt):
        run_and_list_calls()
    assert run_and_list_calls() == ["second"]
    assert run_and_list_calls() == []
    only = {"only": ["torchflow first"]}
    assert run_and_list_calls(overwrite=True, **only) == ["first"]
    assert run_and_list_calls(timeout=7, **only) == ["first"]
    monkeypatch.setattr(runner, "_get_own_version", lambda: "edited")
    assert run_and_list_calls(timeout=7, **only) == ["first"]
    assert len(load_records(tmp_path / "double.json")[0]["implementations"]) == 2


def test_save_keeps_other_implementations(tmp_path):
    save_record("task", make_record(1, torchflow="wrong", baseline="ok", absent="ok"), tmp_path)
    save_record("task", make_record(2, torchflow="ok", absent="missing"), tmp_path)
    save_record("task", make_record(3, other="ok"), tmp_path)
    (record,) = load_records(tmp_path / "task.json")
    assert list(record["implementations"].items()) == [
        ("torchflow", {"status": "ok", "machine": {"date": 2}}),
        ("baseline", {"status": "ok", "machine": {"date": 1}}),
        ("absent", {"status": "ok", "machine": {"date": 1}}),
        ("other", {"status": "ok"}),
    ]


def test_foreign_file_is_not_replaced(tmp_path, capsys):
    (path := tmp_path / "solver.small.json").write_text('{"notes": 1}')
    assert main(["benchmark", "solver.small", "--quick", "--save", str(tmp_path)]) == 1
    assert "does not hold benchmark records" in capsys.readouterr().err
    assert path.read_text() == '{"notes": 1}'


@pytest.mark.parametrize(
    ("result", "status"), [(0.5, 0), (1.24, 0), (1.3, 1), ("wrong", 1), ("timeout", 1)]
)
def test_comparison_fails_on_regression(tmp_path, capsys, result, status):
    for name, value in (("old", 1.0), ("new", result)):
        (tmp_path / name).mkdir()
        save_record("task", make_record(torchflow=value, baseline="failed"), tmp_path / name)
    assert main(["benchmark", "--compare", str(tmp_path / "old"), str(tmp_path / "new")]) == status
    assert capsys.readouterr().out.count("regression") == status


def test_performance_profile():
    records = [make_record(a=1.0, b=4.0, c="missing"), make_record(a="timeout", b=3.0)]
    assert compute_profile(records) == {"a": [1, float("inf")], "b": [1, 4]}


def test_baseline_timeout():
    settings = Settings(inputs=["grid"], edges=[200_000], only=["Jacobi"], timeout=0.02)
    (record,) = run_task("solver.single", find_tasks("solver")["solver.single"], settings)
    assert record["implementations"]["Jacobi CG"]["status"] == "timeout"


def test_preloaded_tasks_leave_openmp_enabled():
    """Workers are forked from the process that imports the tasks, and a fork disables OpenMP."""
    code = "import sys, torchflow.benchmarks as b; b.find_tasks(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torchflow.benchmarks.tasks.solver" in modules and "torchflow.jit.openmp" not in modules


def test_repeat_count_is_bounded(doubling, monkeypatch, tmp_path):
    (problem := tmp_path / "problem").write_bytes(pickle.dumps(None))
    clock = iter(range(9999))
    doubling.register("torchflow")(lambda problem: next(clock))  # fails instead of hanging
    monkeypatch.setattr(worker, "time_call", lambda call: (0.0, call()))
    outcome = worker.run_in_process(worker.Job("nothing", "torchflow", "cpu", problem, problem, 3))
    assert (outcome.status, len(outcome.seconds)) == ("ok", worker.MAX_REPEATS)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_map_on_cores_keeps_order(monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    assert map_on_cores(lambda number: -number, range(5)) == [0, -1, -2, -3, -4]

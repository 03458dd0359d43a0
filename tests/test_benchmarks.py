"""The benchmark tasks run, pass their checks, and cover the library."""

import pytest
import typer

import torchflow as tf
from benchmarks import documentation
from tests.benchmark_calls import record_calls
from torchflow.benchmarks import find_tasks
from torchflow.benchmarks.command import run_benchmarks
from torchflow.cli.app import app

TASKS = find_tasks()
CALLED_BY_RANKS = {"distributed.solve", "session"}  # in the processes that torchrun starts
PYG_NAMES = {
    *("AddLaplacianEigenvectorPE", "AddRandomWalkPE", "AddResistanceMatrix"),
    *("AddResistanceFeatures", "DiffusionRewiring", "ResistanceRewiring", "Sparsify"),
    *("HarmonicPropagation", "HeatDiffusion", "PageRankDiffusion"),
}


@pytest.mark.parametrize("name", TASKS)
def test_torchflow_answers_pass_check(device, name):
    """Each task also calls everything that it claims to cover."""
    task, arguments = TASKS[name], [name, "--quick", "--only", "torchflow", "--device", str(device)]
    unobserved = set(task.covers) - CALLED_BY_RANKS
    for index, label in enumerate(task.inputs):
        # Of the later inputs, only the command lines are needed.
        with record_calls(unobserved, start_processes=not index) as called:
            exit_code = run_benchmarks([*arguments, "--inputs", label])
        assert index or exit_code == 0
        if not (unobserved := unobserved - called):
            break
    if unobserved & PYG_NAMES:
        pytest.importorskip("torchflow.integrations.pyg", exc_type=ImportError)
    assert not unobserved


def test_every_function_and_command_is_timed():
    covered = {name.split()[-1] for task in TASKS.values() for name in task.covers}
    expected = {*tf.__all__, *typer.main.get_command(app).commands} - {
        "ConvergenceError",
        "InputError",
        "benchmark",
    }
    assert not (expected | PYG_NAMES) - covered


def test_docs_match_saved_results():
    page = (documentation.DOCS / "performance.md").read_text()
    assert page == documentation.replace_sections(page)
    shown = {
        name
        for match in documentation.SECTION.findall(page)
        for name in find_tasks(*match[2].split())
    }
    assert {path.stem for path in documentation.RESULTS.glob("*.json")} <= shown

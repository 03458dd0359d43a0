from pathlib import Path

import pytest

from tests.cli.test_batch import OPTIONS, SAMPLES, TASKS


@pytest.mark.parametrize("task", TASKS)
def test_plot_option_writes_svg(run_json, task):
    run_json(task, SAMPLES / "grid.mtx", *OPTIONS[task], "--plot", "plot.svg")
    assert Path("plot.svg").read_text().count("<path") > 3


def test_plot_option_is_validated_before_reading(run_cli, monkeypatch):
    assert "plot.txt" in run_cli("info", "absent.txt", "--plot", "plot.txt")[2]
    monkeypatch.setattr("torchflow.plot.figures.find_spec", lambda name: None)
    assert "Matplotlib" in run_cli("info", "absent.txt", "--plot", "plot.png")[2]

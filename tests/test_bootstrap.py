"""bootstrap.py on a real virtual environment, with pip's installs replaced by a record."""

import runpy
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    for name in ("bootstrap.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    state = SimpleNamespace(environment=tmp_path / ".venv", creations=0, installs=[], fail={})
    run_process, create_environment = subprocess.run, venv.create

    def create_with_empty_pip(directory, *, with_pip, **options):
        create_environment(directory, **options)
        next(directory.rglob("site-packages")).joinpath("pip.py").touch()
        state.creations += 1

    def record_install(command, **options):
        if command[1:3] != ["-m", "pip"]:
            return run_process(command, **options) if command[1] == "-c" else SUCCESS
        failure = state.fail.pop(command[-1].removeprefix(str(tmp_path)), None)
        if failure is KeyboardInterrupt:
            raise failure
        state.installs.append(command[-1])
        return SimpleNamespace(returncode=failure or 0)

    monkeypatch.setattr(venv, "create", create_with_empty_pip)
    monkeypatch.setattr(subprocess, "run", record_install)
    state.main = runpy.run_path(str(tmp_path / "bootstrap.py"))["main"]
    return state


SUCCESS = SimpleNamespace(returncode=0)


def test_second_run_installs_nothing(clone):
    assert clone.main(["--help"]) == clone.main(["test"]) == 0
    assert (clone.creations, len(clone.installs)) == (1, 1)


def test_interrupted_install_is_discarded(clone):
    clone.fail["[test,pyg]"] = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        clone.main(["test"])
    (partial_package := clone.environment / "partial").touch()
    assert clone.main(["test"]) == 0
    assert len(clone.installs) == 1 and not partial_package.exists()


def test_environment_of_another_python_is_replaced(clone, monkeypatch):
    clone.main(["test"])
    monkeypatch.setattr(sys, "version", "3.99.0 (main)")
    clone.main(["test"])
    assert (clone.creations, len(clone.installs)) == (2, 2)


def test_environment_without_interpreter_is_replaced(clone):
    clone.main(["test"])
    for interpreter in clone.environment.glob("*/python*"):
        if not interpreter.is_dir():
            interpreter.unlink()
    clone.main(["test"])
    assert (clone.creations, len(clone.installs)) == (2, 2)


def test_failed_baseline_does_not_stop_the_others(clone, capsys):
    clone.fail["networkit"] = 1
    assert clone.main(["bench", "--list"]) == 0
    assert "pandas" in clone.installs
    assert "Skipping the baseline networkit" in capsys.readouterr().err


def test_cpu_only_torch_is_reported_beside_a_driver(clone, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    clone.main(["--help"])
    assert "CPU-only" in capsys.readouterr().err

import json

import pytest

from torchflow.cli import main


@pytest.fixture
def run_cli(capsys, device, tmp_path, monkeypatch):
    """Run a command in an empty directory, and return its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torchflow.cli.terminal.LOG_INTERVAL", 1e9)  # compilation may take longer

    def run_cli(*arguments):
        words = [str(each) for each in arguments]
        command_length = 1 + (words[0] == "batch")
        return main(
            [*words[:command_length], "--device", str(device), *words[command_length:]]
        ), *capsys.readouterr()

    return run_cli


@pytest.fixture
def run_json(run_cli):
    """Run a command that must succeed, and return its parsed JSON output."""

    def run_json(*arguments):
        status, out, err = run_cli(*arguments, "--json")
        assert (status, err) == (0, "")
        return json.loads(out, parse_constant=pytest.fail)

    return run_json

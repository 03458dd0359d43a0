import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import torchflow as tf
from torchflow.cli import main
from torchflow.graph import generators

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")


def start_ranks(*arguments):
    """Start two processes with the environment that torchrun would set."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
    }
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("worker.py"), *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return [
        subprocess.Popen(command, env=environment | {"RANK": rank, "LOCAL_RANK": rank}, **pipes)
        for rank in "01"
    ]


def read_csv_files(directory):
    return {
        path.relative_to(directory): path.read_text() for path in Path(directory).rglob("*.csv")
    }


def test_two_ranks_match_single_process_and_resume(tmp_path, monkeypatch, capsys, device):
    """One test, because starting the processes is most of its cost."""
    monkeypatch.chdir(tmp_path)
    Path("graphs").mkdir()
    for i in range(16):
        tf.write(generators.grid(3, 3 + i, weights="integer", seed=i), f"graphs/{i}.mtx")
    batch = ["batch", "maxflow", "graphs", "--source", "1", "--sink", "9", "--device", device.type]
    ranks = start_ranks(*batch)
    try:
        errors = [rank.communicate(timeout=300)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, -9], errors
    assert "torchflow: error: lost contact with another rank" in errors[0]
    assert not Path("killed/results.csv").exists()

    assert main([*batch, "--out", "killed", "--json"]) == 0
    counts = json.loads(capsys.readouterr().out)
    assert (counts["reused"], counts["computed"]) == (15, 1)
    assert main([*batch, "--out", "one"]) == 0
    assert read_csv_files("one") == read_csv_files("two") == read_csv_files("killed")

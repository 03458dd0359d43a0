"""Calls in a forked child whose parent has used its threads."""

import os
import subprocess
import sys

import pytest

# A fresh process, since the test runner may have one thread. The child keeps both threads.
SCRIPT = """
import os, signal, torch, torchflow as tf

def compute_results():
    results = []
    for side in (5, 20):
        g = tf.Graph.from_grid((side, side))
        b = torch.zeros(side * side, dtype=torch.float64)
        b[0], b[-1] = 1, -1
        results += [tf.solve(g, b), tf.harmonic(g, [0, 3], b[:2]), tf.current_map(g, b)]
    g = tf.Graph.from_grid((5, 5))
    functions = tf.effective_resistance, tf.total_resistance, tf.current_flow_betweenness
    return results + [function(g) for function in functions]

torch.set_num_threads(2)
expected = compute_results()
if pid := os.fork():
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status == 0, f"the child ended with status {status}"
else:
    signal.alarm(30)
assert torch.get_num_threads() == 2
assert all(map(torch.allclose, compute_results(), expected))
os._exit(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_child_does_not_deadlock():
    environment = os.environ | {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}
    command = [sys.executable, "-c", SCRIPT]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

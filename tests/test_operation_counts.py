"""No public function's host launches, synchronisations or unfused traffic on CUDA's path grow.

After an improvement, `python -m benchmarks.gpu --count --device cpu --edges 2500 --out
tests/operation_counts.json` records the lower counts.
"""

import json
from pathlib import Path

import pytest

from benchmarks.gpu.cases import CASES
from benchmarks.gpu.runner import Settings, measure_case

RECORDED = json.loads(Path(__file__).with_name("operation_counts.json").read_text())["cases"]
SLACK = 1.15  # iteration counts vary with the rounding of each torch build


@pytest.mark.skipif("config.getoption('--device') != 'cpu'", reason="recorded by emulation")
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("CuPy")])
def test_counts_do_not_grow(name):
    pytest.importorskip("triton")
    recorded = RECORDED[name]
    record = measure_case(CASES[name], Settings("cpu", recorded["edges"], count=True))
    assert record["status"] == "ok", record
    for field in ("launches", "syncs", "traffic_bytes", "captures"):
        assert record[field] <= SLACK * recorded[field], field

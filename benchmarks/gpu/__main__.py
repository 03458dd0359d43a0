"""Run the tests on CUDA, then time every public function. Nothing is downloaded."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.gpu.cases import CASES
from benchmarks.gpu.runner import CASE_TIMEOUT_SECONDS, Settings, run_cases
from torchflow.cli.version import describe_environment

TOTAL_SECONDS = 460  # with the imports, less than 8 minutes
TEST_SECONDS = 270
MAX_TEST_WORKERS = 16
EMULATION_TIMEOUT_SECONDS = 3600


def run_tests(device: str) -> str:
    """Run the test suite on `device`, and return its status."""
    workers = str(min(os.cpu_count() or 1, MAX_TEST_WORKERS))
    options = ["-q", f"--device={device}", "-n", workers, "--dist=worksteal", "--tb=short"]
    command = [sys.executable, "-m", "pytest", *options]
    with psutil.Popen(command, cwd=Path(__file__).parents[2]) as tests:
        try:
            return "failed" if tests.wait(TEST_SECONDS) else "passed"
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            for process in [*tests.children(recursive=True), tests]:
                process.kill()  # a worker left running would distort the timings
            return f"timed out after {TEST_SECONDS} s"


def main(arguments: list[str] | None = None) -> int:
    deadline = time.monotonic() + TOTAL_SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="time only the cases whose names start so")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--edges", type=int, help="the largest number of edges in any case")
    parser.add_argument("--count", action="store_true", help="count operations, with no tests")
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args(arguments)
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.exit(1, "torch finds no CUDA device\n")
    prefixes = tuple(options.prefixes) or ""
    cases = {name: case for name, case in CASES.items() if name.startswith(prefixes)}
    if not cases:
        parser.error(f"no case starts with {options.prefixes}; the cases are {list(CASES)}")

    settings, timeout = Settings(options.device, options.edges, options.count), CASE_TIMEOUT_SECONDS
    if options.count and options.device == "cpu":  # the interpreter takes minutes at full size
        os.environ["TRITON_INTERPRET"], timeout = "1", EMULATION_TIMEOUT_SECONDS
        deadline += len(cases) * timeout

    records = {name: {"status": "not run"} for name in cases}
    results: dict[str, Any] = {
        "environment": describe_environment(),
        "device": options.device,
        "threads": torch.get_num_threads(),
        "date": time.strftime("%F"),
        "tests": "not run" if options.no_tests or options.count else run_tests(options.device),
        "cases": records,
    }

    def save_results() -> None:
        options.out.write_text(json.dumps(results, indent=1) + "\n")

    save_results()
    for name, record in run_cases(cases, settings, deadline, timeout):
        print(name, record, flush=True)
        records[name] = record
        save_results()
    is_complete = all(record["status"] in ("ok", "missing") for record in records.values())
    return 0 if is_complete and results["tests"] in ("passed", "not run") else 1


if __name__ == "__main__":
    sys.exit(main())

"""The GPU benchmark, at a tiny size on any device."""

import multiprocessing
import os
import re
import time

import pytest
import torch

import torchflow as tf
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.runner import Case, Job, Settings, measure_case, run_cases


@pytest.mark.parametrize("name", CASES)
def test_case_passes_its_check(device, name):
    record = measure_case(CASES[name], Settings(str(device), max_edges=150))
    if record["status"] == "missing" and name.startswith("CuPy"):
        pytest.skip("CuPy is not installed")
    assert record["status"] == "ok", record


def test_every_public_function_has_a_case():
    names = set(re.findall(r"\w+", " ".join(CASES)))
    assert set(tf.__all__) - names == {"ConvergenceError", "InputError"}


def create_hanging_job(*_):
    time.sleep(60)


def create_crashing_job(*_):
    os._exit(1)


def create_trivial_job(*_):
    return Job(int, lambda result: {"result": result})


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_cases_continue_after_a_hang_and_a_crash(monkeypatch):
    if "fork" in multiprocessing.get_all_start_methods():  # saves importing torch three times
        context = multiprocessing.get_context("fork")
        monkeypatch.setattr(multiprocessing, "get_context", lambda _: context)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    jobs = create_hanging_job, create_crashing_job, create_trivial_job
    cases = {job.__name__: Case(job, 1) for job in jobs}
    records = run_cases(cases, Settings("cpu"), deadline=time.monotonic() + 120, timeout=2)
    assert [record["status"] for _, record in records] == ["stopped", "failed", "ok"]

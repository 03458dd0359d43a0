"""Times cases in a worker process, which is replaced when a case fails or exceeds its timeout."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.counting import count_operations, use_cuda_path
from torchflow.benchmarks.worker import time_call

CASE_TIMEOUT_SECONDS = 45.0  # includes building the input and compiling
REPEAT_SECONDS = 1.0
MAX_REPEATS = 9

type Record = dict[str, Any]


class Job(NamedTuple):
    """The timed `call`, and a `check` of its result that raises or returns figures."""

    call: Callable[[], Any]
    check: Callable[[Any], Record | None]


class Case(NamedTuple):
    """`create_job(edge_count, device)`, which must pickle, and its full `edge_count`."""

    create_job: Callable[[int, str], Job]
    edge_count: int


class Settings(NamedTuple):
    device: str
    max_edges: int | None = None  # caps the size of every case
    count: bool = False  # count the operations on CUDA's path, in place of timing


def run_cases(
    cases: Mapping[str, Case],
    settings: Settings,
    deadline: float,
    timeout: float = CASE_TIMEOUT_SECONDS,
) -> Iterator[tuple[str, Record]]:
    """Yield each case's name and record, until `time.monotonic()` reaches `deadline`."""
    context = multiprocessing.get_context("spawn")
    pending = list(cases)
    while pending and time.monotonic() < deadline:
        receiver, sender = context.Pipe(duplex=False)
        arguments = ([cases[name] for name in pending], settings, sender)
        worker = context.Process(target=_serve_cases, args=arguments)
        worker.start()
        sender.close()
        try:
            _receive_record(receiver, deadline - time.monotonic())  # the imports are complete
            while pending:
                record = _receive_record(receiver, min(timeout, deadline - time.monotonic()))
                yield pending.pop(0), record
                if record["status"] not in ("ok", "missing"):
                    break  # a CUDA error leaves the worker's context unusable
        finally:
            worker.kill()
            worker.join()


def measure_case(case: Case, settings: Settings) -> Record:
    """Return the case's status, its times or counts, and the figures from its check."""
    edge_count = min(case.edge_count, settings.max_edges or case.edge_count)
    try:
        torch.manual_seed(0)
        with use_cuda_path(settings.device) if settings.count else nullcontext():
            job = case.create_job(edge_count, settings.device)
            figures, result = (_count_job if settings.count else _time_job)(job, settings)
        return {"status": "ok", "edges": edge_count, **figures, **(job.check(result) or {})}
    except ImportError as error:
        return {"status": "missing", "reason": str(error)}
    except Exception as error:
        return {"status": "failed", "reason": f"{type(error).__name__}: {error}"[:300]}


def _time_job(job: Job, settings: Settings) -> tuple[Record, Any]:
    """Time the first call, which compiles, and take the median of later ones."""
    first_seconds, result = time_call(job.call)
    seconds: list[float] = []
    while (
        len(seconds) < (1 if settings.max_edges else MAX_REPEATS) and sum(seconds) < REPEAT_SECONDS
    ):
        elapsed, result = time_call(job.call)
        seconds.append(elapsed)
    return {"seconds": median(seconds), "first_seconds": first_seconds}, result


def _count_job(job: Job, settings: Settings) -> tuple[Record, Any]:
    results = []
    counts = count_operations(lambda: results.append(job.call()))
    return asdict(counts), results[0]


def _serve_cases(cases: list[Case], settings: Settings, sender: Connection) -> None:
    sender.send({"status": "ready"})
    for case in cases:
        sender.send(measure_case(case, settings))


def _receive_record(receiver: Connection, timeout: float) -> Record:
    try:
        if receiver.poll(max(timeout, 0)):
            return receiver.recv()
        return {"status": "stopped", "reason": f"no result within {timeout:.0f} s"}
    except EOFError:
        return {"status": "failed", "reason": "the worker process died"}

"""Times one implementation on one problem, in a subprocess with a timeout."""

import math
import multiprocessing
import os
import pickle
import resource
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchflow.benchmarks.task import (
    Adapter,
    UnavailableError,
    WrongAnswerError,
    find_tasks,
    load_solver_file,
)
from torchflow.progress import compilation_callback

MIN_REPEATS = 5
MAX_REPEATS = 1000  # bounds the runs of an adapter that returns immediately
MIN_TOTAL_SECONDS = 0.2  # so that small inputs are repeated more often
STARTUP_TIMEOUT = 120.0  # seconds for imports, the tiny input, Numba and the answer's transfer
FIRST_RUN_FACTOR = (
    2  # times the timeout, for every implementation's first run, whose caches are cold
)
SLOW_IMPORTS = "scipy.sparse.linalg", "numba", "torchflow.graph", "torch_geometric"
TASK_PREFIX = f"{__package__}.tasks."
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Job(NamedTuple):
    task: str
    implementation: str
    device: str
    problem: Path  # pickled
    warm_up: Path
    time_budget: float
    timeout: float = math.inf  # for each run, in a subprocess
    solver_files: Sequence[Path] = ()


class Outcome(NamedTuple):
    """The runs' seconds, the last answer and the peak memory; or a status other than "ok"."""

    status: str
    reason: str = ""
    seconds: tuple[float, ...] = ()
    answer: Any = None
    peak_bytes: int = 0


def run_in_subprocess(job: Job) -> Outcome:
    """Run `job`, and terminate it when a single run exceeds its timeout."""
    context = multiprocessing.get_context("forkserver")
    loaded = [name for name in sys.modules if name in SLOW_IMPORTS or name.startswith(TASK_PREFIX)]
    context.set_forkserver_preload([__name__, *loaded])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_worker, args=(job, sender))
    process.start()
    sender.close()
    try:
        stage_seconds = STARTUP_TIMEOUT
        while receiver.poll(stage_seconds):
            message = pickle.loads(receiver.recv_bytes())
            if isinstance(message, Outcome):
                return message
            stage_seconds = message
        return Outcome("timeout", f"> {job.timeout:.3g}")
    except EOFError:
        return Outcome("failed", "the process died")
    finally:
        assert process.pid is not None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # with any command that it started
        process.kill()
        process.join()


def _run_worker(job: Job, sender: Connection) -> None:
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # baselines' own logs

    def start_stage(seconds: float) -> None:
        signal.alarm(math.ceil(seconds) + 5)  # so that a baseline does not outlive a killed suite
        sender.send_bytes(pickle.dumps(seconds))

    start_stage(STARTUP_TIMEOUT)
    compilation_callback.set(partial(start_stage, STARTUP_TIMEOUT + job.timeout))
    outcome = run_in_process(job, start_stage)
    try:
        message = pickle.dumps(outcome, protocol=5)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        message = pickle.dumps(Outcome("failed", f"the answer cannot be pickled: {error}"))
    sender.send_bytes(message)


def run_in_process(job: Job, start_stage: Adapter = lambda seconds: None) -> Outcome:
    """Run `job`. Before each stage, `start_stage` receives the seconds that it may take."""
    try:
        for path in job.solver_files:
            load_solver_file(path)
        task = find_tasks(job.task)[job.task]
        implementation = task.implementations[job.implementation]
        solve = implementation.bind_device(job.device)
        if job.warm_up != job.problem:
            solve(_load_problem(job.warm_up))
        problem, before = _load_problem(job.problem), _get_peak_bytes()
        for options in [{"tolerance": each} for each in implementation.tolerances] or [{}]:
            start_stage(FIRST_RUN_FACTOR * job.timeout)
            call = partial(solve, problem, **options)
            elapsed, answer = time_call(call)
            seconds, peak = [elapsed], _get_peak_bytes() - before
            start_stage(STARTUP_TIMEOUT)
            with suppress(WrongAnswerError):
                if options:
                    task.check(problem, answer)
                break
        while not _has_enough_runs(seconds, job.time_budget):
            start_stage(job.timeout)
            answer = None  # frees the previous answer
            elapsed, answer = time_call(call)
            seconds.append(elapsed)
        start_stage(STARTUP_TIMEOUT)
        return Outcome("ok", "", tuple(seconds[1:] or seconds), answer, peak)
    except (ImportError, UnavailableError) as error:
        return Outcome("missing", str(error))
    except Exception as error:
        return Outcome("failed", f"{type(error).__name__}: {error}"[:300])


def time_call(call: Adapter) -> tuple[float, Any]:
    """Return the seconds of `call`, including its pending GPU work, and its result."""
    start = time.perf_counter()
    result = call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def _has_enough_runs(seconds: list[float], time_budget: float) -> bool:
    """With a `time_budget`, the first run is a warm-up, and is not counted."""
    if not time_budget:
        return True
    total = sum(seconds[1:])
    if total >= time_budget or len(seconds) > MAX_REPEATS:
        return True
    return len(seconds) > MIN_REPEATS and total >= MIN_TOTAL_SECONDS


def _load_problem(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def _get_peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT

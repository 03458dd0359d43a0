"""The one pool of Python threads, for functions that release the GIL. It survives `fork`."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import cache
from typing import Any

import numpy as np
from torch import get_num_threads

MIN_ELEMENTS_PER_THREAD = 60_000  # matrix entries that take as long as waking a thread
MAX_WORKERS = 1024  # started on demand; a task may wait for tasks of its own


@cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_WORKERS, "torchflow")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_executor.cache_clear)


def get_pool_thread_count(element_count: int) -> int:
    return max(1, min(get_num_threads(), element_count // MIN_ELEMENTS_PER_THREAD))


def run_concurrently(tasks: Sequence[Callable[[], object]]) -> None:
    """Run the first of `tasks` on this thread and the others on the pool, and wait for all."""
    futures = [_get_executor().submit(task) for task in tasks[1:]]
    try:
        tasks[0]()
    finally:
        wait(futures)
    for future in futures:
        future.result()


def map_in_threads[Result](
    function: Callable[..., Result],
    arguments: Iterable[tuple[Any, ...]],
    thread_count: int | None = None,
    create_workspace: Callable[[], Any] | None = None,
) -> list[Result]:
    """Return `function(*each)` for each of `arguments`, on `thread_count` or torch's threads.

    With `create_workspace`, each thread makes one and passes it as the first argument. After an
    error or Ctrl-C, no further call starts.
    """
    calls = list(arguments)
    results: list[Any] = [None] * len(calls)
    pending = iter(range(len(calls)))

    def serve_calls() -> None:
        try:
            workspace = (create_workspace(),) if create_workspace else ()
            for index in pending:
                results[index] = function(*workspace, *calls[index])
        finally:
            list(pending)

    run_concurrently([serve_calls] * max(1, min(len(calls), thread_count or get_num_threads())))
    return results


def run_interruptibly[Result](call: Callable[[], Result], cancel_flag: np.ndarray) -> Result:
    """Run `call` on the pool, while this thread waits where Ctrl-C can reach it.

    Ctrl-C sets `cancel_flag[0]`, which `call` must poll.
    """
    future = _get_executor().submit(copy_context().run, call)
    try:
        return future.result()
    finally:
        cancel_flag[0] = True
        wait([future])

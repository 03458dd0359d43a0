"""Terminal-safe text and progress bars."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from torchflow.progress import Callback, compilation_callback

LOG_INTERVAL = 30.0  # seconds between progress lines if standard error is not a terminal

_in_batch = ContextVar("in_batch", default=False)


def escape_unprintable(text: str) -> str:
    """Escape the control characters in `text`, and those that standard output cannot encode."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


@contextmanager
def announce_compilation() -> Iterator[None]:
    """Print one line to a terminal when the first kernel starts to compile."""

    @cache
    def print_notice() -> None:
        if sys.stderr.isatty():
            print("Compiling kernels for this CPU; later runs reuse them.", file=sys.stderr)

    token = compilation_callback.set(print_notice)
    try:
        yield
    finally:
        compilation_callback.reset(token)


@contextmanager
def show_progress(title: str) -> Iterator[Callback | None]:
    """Yield a callback for a transient progress bar, or None if stderr is not a terminal."""
    if not sys.stderr.isatty() or _in_batch.get():
        yield None
        return
    from rich.progress import TaskProgressColumn

    with _create_bar(title, TaskProgressColumn()) as bar:
        task = bar.add_task(title, total=None)
        yield lambda progress: bar.update(task, completed=progress.fraction, total=1)


@contextmanager
def track_jobs(title: str, total: int, *, enabled: bool) -> Iterator[Callable[[int], object]]:
    """Yield a callback that shows the finished job count, and disable the jobs' progress bars."""
    token, next_log_time = _in_batch.set(True), time.monotonic() + LOG_INTERVAL

    def log_progress(done_count: int) -> None:
        nonlocal next_log_time
        if enabled and time.monotonic() >= next_log_time:
            print(f"{title}: {done_count} of {total} jobs done", file=sys.stderr, flush=True)
            next_log_time = time.monotonic() + LOG_INTERVAL

    try:
        if enabled and sys.stderr.isatty():
            from rich.progress import MofNCompleteColumn

            with _create_bar(title, MofNCompleteColumn()) as bar:
                task = bar.add_task(title, total=total)
                yield lambda done_count: bar.update(task, completed=done_count)
        else:
            yield log_progress
    finally:
        _in_batch.reset(token)


def _create_bar(title: str, count_column: Any) -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = title, BarColumn(), count_column, TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True)

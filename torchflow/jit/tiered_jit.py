"""Sequential loops that are interpreted until their total work justifies JIT compilation."""

import sys
from collections.abc import Callable
from functools import cache, cached_property
from types import ModuleType
from typing import Any

import numpy as np
import torch

from torchflow.dispatch import JIT_WORK_THRESHOLD, MIN_JIT_ELEMENTS, Target, select_target
from torchflow.jit.thread_pool import get_pool_thread_count, map_in_threads

CHUNKS_PER_THREAD = 16  # for load balance, since items differ in cost


class TieredFunction:
    """A function of scalars, arrays and named tuples of them, which allocates nothing.

    It may call the functions of its own module and of `helpers`. Numba invalidates its cache only
    by the function's own file, so touch that file after a change to a helper.
    """

    def __init__(self, function: Callable[..., Any], *helpers: ModuleType) -> None:
        self._function, self._modules = function, (*helpers, sys.modules[function.__module__])
        self._operation_count = 0

    def select_implementation(self, operation_count: int) -> Callable[..., Any]:
        """Return the compiled function once a call is large, or the total work is.

        The total is the sum of `operation_count` in this process, up to `JIT_WORK_THRESHOLD`.
        """
        is_large = _is_compiled(operation_count)
        if is_large or operation_count >= MIN_JIT_ELEMENTS:
            self._operation_count += JIT_WORK_THRESHOLD if is_large else operation_count
        return (
            self._compiled if self._operation_count >= JIT_WORK_THRESHOLD else self.run_interpreted
        )

    def run_interpreted(self, *arguments: Any) -> Any:
        return self._function(*map(_to_memoryviews, arguments))

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        from torchflow.jit.compilation import compile_serial

        for module in self._modules:
            register_functions(module)
        return compile_serial(self._function)


def parallel_for(
    process_range: Callable[..., Any],
    create_workspace: Callable[[], Any],
    item_count: int,
    operation_count: int,
) -> list:
    """Return `process_range(workspace, start, stop)` for ranges that cover `item_count` items.

    Each thread creates its own workspace. After an error or Ctrl-C, no further range starts.
    """
    if item_count == 1 or not _is_compiled(operation_count // CHUNKS_PER_THREAD):
        return [process_range(create_workspace(), 0, item_count)]
    thread_count = get_pool_thread_count(operation_count)
    chunk_count = max(CHUNKS_PER_THREAD * min(item_count, thread_count), operation_count >> 25)
    step = max(1, item_count // chunk_count)
    ranges = [(start, min(start + step, item_count)) for start in range(0, item_count, step)]
    return map_in_threads(process_range, ranges, thread_count, create_workspace)


def _is_compiled(element_count: int) -> bool:
    return select_target(torch.device("cpu"), element_count, detached=True) is Target.CPU_COMPILED


def _to_memoryviews(value: Any) -> Any:
    """Replace arrays by memoryviews, whose Python scalars are faster than NumPy's."""
    if isinstance(value, np.ndarray):
        return value.data
    return type(value)(*map(_to_memoryviews, value)) if isinstance(value, tuple) else value


@cache
def register_functions(module: ModuleType) -> None:
    """Let compiled code call the plain functions of `module`, which allocate nothing."""
    from numba.extending import register_jitable

    for function in vars(module).values():
        if getattr(function, "__globals__", None) is vars(module):
            # Reference counting would slow the loops.
            register_jitable(_nrt=False, error_model="numpy")(function)

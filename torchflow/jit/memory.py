"""Large buffers in huge pages. With torch's 4 KiB pages, page faults would dominate a setup."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

HUGE_PAGE_BYTES = 2**21


class BufferPool(defaultdict[int, list[np.ndarray]]):
    """Free buffers by page count. Unlike a plain dictionary, it supports weak references."""


_buffer_pool: ContextVar[BufferPool | None] = ContextVar("buffer_pool", default=None)


def allocate_array(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialized CPU tensor, from the pool of `reuse_buffers` if one is active."""
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count < 2 * HUGE_PAGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    page_count, pool = -(-byte_count // HUGE_PAGE_BYTES), _buffer_pool.get()
    # NumPy requests huge pages, which the kernel grants for the aligned part of an array.
    try:
        memory = ([] if pool is None else pool[page_count]).pop()  # atomic, as threads share pools
    except IndexError:
        memory = np.empty((page_count + 1) * HUGE_PAGE_BYTES, np.uint8)
    aligned = memory[-memory.ctypes.data % HUGE_PAGE_BYTES :][:byte_count]
    if pool is not None:
        weakref.finalize(aligned, _release_buffer, weakref.ref(pool), page_count, memory)
    return torch.from_numpy(aligned).view(dtype).view(shape)


@contextmanager
def reuse_buffers(pool: BufferPool | None) -> Iterator[None]:
    """Allocate from `pool`, which gets the buffers back while it lives. None changes nothing."""
    token = _buffer_pool.set(_buffer_pool.get() if pool is None else pool)
    try:
        yield
    finally:
        _buffer_pool.reset(token)


def _release_buffer(
    pool_reference: "weakref.ref[BufferPool]", page_count: int, memory: np.ndarray
) -> None:
    if (pool := pool_reference()) is not None:
        pool[page_count].append(memory)

"""Chooses where a job runs. No other module of the algorithms reads a device's type.

A job's size is its `element_count`: the matrix entries times the columns that one pass touches.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from typing import Protocol

import torch

from torchflow.errors import InputError
from torchflow.torch_compat import is_transform_active
from torchflow.triton_toolchain import diagnose_triton

MIN_COMPILED_ELEMENTS = 16_000  # a smaller job does not trigger JIT compilation by itself
MIN_JIT_ELEMENTS = 2_000  # a smaller job never does, however often it repeats
JIT_WORK_THRESHOLD = 1_000_000  # in all the calls of one interpreted loop, after which it compiles


class Target(Enum):
    TENSOR_OPS = auto()  # the plain torch definition, which runs on any device
    CPU_INTERPRETED = auto()  # a CPU job too small to wait for the JIT
    CPU_COMPILED = auto()
    TRITON = auto()

    @property
    def is_cpu(self) -> bool:
        """Whether sequential loops over NumPy views can run."""
        return self in (Target.CPU_INTERPRETED, Target.CPU_COMPILED)


class HasTarget(Protocol):
    target: Target


override: ContextVar[HasTarget | None] = ContextVar("override", default=None)
_call_count: ContextVar[int] = ContextVar("call_count", default=1)


def select_target(device: torch.device, element_count: int, *, detached: bool = False) -> Target:
    """Return the implementation for a job of `element_count` elements on `device`.

    Within `torch.func` that is `TENSOR_OPS`, unless the job's tensors are `detached` from it.
    """
    if not detached and is_transform_active():
        return Target.TENSOR_OPS
    if forced := override.get():
        return forced.target
    is_large = element_count * _call_count.get() >= MIN_COMPILED_ELEMENTS
    if is_host(device):
        return Target.CPU_COMPILED if is_large else Target.CPU_INTERPRETED
    has_triton = is_large and is_cuda(device) and not diagnose_triton()
    return Target.TRITON if has_triton else Target.TENSOR_OPS


def is_host(device: torch.device) -> bool:
    return device.type == "cpu"


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def supports_float64(device: torch.device) -> bool:
    return device.type != "mps"


def check_device(device: torch.device | str | int) -> torch.device:
    """Return `device` as a `torch.device`. It must have float64, which every algorithm uses."""
    if not isinstance(device, torch.device):
        try:
            device = torch.device(device)
        except (RuntimeError, TypeError):
            raise InputError(f'device must be like "cpu" or "cuda:0", got {device!r}') from None
    if not supports_float64(device):
        raise InputError(
            f"the device {device} has no float64, which torchflow needs; move the tensors to the "
            'CPU with .cpu(), or pass device="cpu"'
        )
    return device


def amortize_compilation(call_count: int) -> AbstractContextManager[None]:
    """Size each job as `call_count` of them, which share the time of one compilation."""
    return set_context(_call_count, call_count)


@contextmanager
def set_context[Value](variable: ContextVar[Value], value: Value) -> Iterator[None]:
    """Set `variable` to `value` within a `with` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)

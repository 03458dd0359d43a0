"""Replays a list of kernel launches in one compiled call, as a CUDA graph does.

Numba types and unpacks every argument of a call, which takes longer than a coarse level's kernel.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchflow.jit.compilation import compile_sparse_kernel
from torchflow.jit.openmp import RECORD_WORDS, BoundKernel, Launch, generate_fork


def merge_launches(kernels: Iterable[BoundKernel]) -> list[BoundKernel]:
    """Return `kernels` with each run of `Launch` objects as one kernel."""
    merged: list[BoundKernel] = []
    for is_launch, group in groupby(kernels, lambda kernel: isinstance(kernel, Launch)):
        run: list[Any] = list(group)
        merged += [_Replay(run)] if is_launch and len(run) > 1 else run
    return merged


class _Replay:
    def __init__(self, launches: list[Launch]) -> None:
        # The launches keep alive the arrays to which their records point.
        self._records = {launch: np.empty(RECORD_WORDS, np.uint64) for launch in launches}
        rows = {launch: launch.write_record(record) for launch, record in self._records.items()}
        self._program = np.array([rows[launch] for launch in launches], np.uint64)

    def __call__(self) -> None:
        _run_program(self._program)


@compile_sparse_kernel
def _run_program(program: Any) -> None:
    for step in range(len(program)):
        _run_record(program[step, 0], program[step, 1])


@intrinsic
def _run_record(_: Any, fork_address: Any, record_address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        worker_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t]).as_pointer()
        worker = builder.load(builder.inttoptr(args[1], worker_type.as_pointer()))
        frame = builder.inttoptr(builder.add(args[1], args[1].type(8)), cgutils.voidptr_t)
        is_parallel = builder.icmp_unsigned("!=", args[0], args[0].type(0))
        generate_fork(builder, is_parallel, args[0], worker, frame)
        return context.get_dummy_value()

    return types.none(fork_address, record_address), generate_code

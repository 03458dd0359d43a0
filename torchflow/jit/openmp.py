"""Kernels whose row ranges run on torch's own OpenMP threads, without the GIL.

Those threads spin for milliseconds after each large torch operation. A second pool would compete
with them for the cores, and has about 100 times their wake-up latency. The ranges run on
`thread_pool` instead if torch has no GCC-compatible runtime, in a forked child, or if the
environment has TORCHFLOW_DISABLE_OPENMP=1 when this module is imported.
"""

import ctypes
import os
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, ClassVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from torchflow.jit import thread_pool
from torchflow.jit.compilation import compile_serial
from torchflow.jit.pipeline import Pipeline, SparsePipeline, compile_subroutine
from torchflow.torch_compat import load_torch_library

type BoundKernel = Callable[[], object]
Array = Any
ENTRY_POINTS = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
RECORD_WORDS = 512  # of a recorded launch; an array argument takes 7 or more
TORCH_GRAIN_SIZE = 2**15  # elements above which a torch operation uses several threads
OPENMP_WORK_FACTOR = 2  # an OpenMP thread needs this factor less work than a pool thread


def _find_entry_points() -> tuple[int, ...] | None:
    """Return the addresses of `ENTRY_POINTS` in torch's OpenMP runtime, or None if unavailable."""
    library = load_torch_library()
    is_disabled = os.environ.get("TORCHFLOW_DISABLE_OPENMP") == "1"
    if is_disabled or not all(hasattr(library, name) for name in ENTRY_POINTS):
        return None
    return tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in ENTRY_POINTS)


def _disable_openmp() -> None:
    global _entry_points
    _entry_points = None


_entry_points = _find_entry_points()
if _entry_points:
    os.register_at_fork(after_in_child=_disable_openmp)


def get_thread_count(operation_count: int, element_count: int) -> int:
    """Return the thread count for a job whose largest tensor has `element_count` elements.

    A job that torch would run on one thread must not start the OpenMP threads either.
    """
    if element_count <= TORCH_GRAIN_SIZE:
        return 1
    factor = OPENMP_WORK_FACTOR if _entry_points else 1
    return thread_pool.get_pool_thread_count(factor * operation_count)


class ParallelKernel:
    """Compiles `function(*shared, *per_thread, start, stop)`, which raises only `MemoryError`."""

    allocates: ClassVar[bool] = True
    pipeline_class: ClassVar[type[Pipeline]] = Pipeline

    def __init__(self, function: Callable[..., None]) -> None:
        # Numba caches this copy of `_launch_kernel` under the kernel's name and file.
        kernel_code = function.__code__
        code = _launch_kernel.__code__.replace(
            co_filename=kernel_code.co_filename,
            co_firstlineno=kernel_code.co_firstlineno,
            co_qualname=kernel_code.co_qualname,
        )
        run_ranges = _define_range_loop(function, self.allocates)
        names = {"__name__": function.__module__, "_run_ranges": run_ranges}
        # Without Numba's runtime the arrays have no reference counts for threads to contend on.
        self._launch_kernel = compile_serial(
            FunctionType(code, names), _nrt=False, pipeline_class=self.pipeline_class
        )

    def bind(
        self, ranges: Array, shared: tuple[Any, ...], per_thread: tuple[Array, ...]
    ) -> BoundKernel:
        """Bind a thread to each row (start, stop) of `ranges`, and to its row of `per_thread`."""

        def bind_ranges(first: int, count: int) -> BoundKernel:
            rows = tuple(each[first] for each in per_thread)
            addresses = *(_entry_points or (0, 0, 0)), 0
            bind = partial if self.allocates else Launch
            return bind(self._launch_kernel, addresses, shared, rows, ranges[first : first + count])

        if _entry_points or len(ranges) == 1:
            return bind_ranges(0, len(ranges))
        tasks = [bind_ranges(first, 1) for first in range(len(ranges))]
        return partial(thread_pool.run_concurrently, tasks)


class Launch(partial[None]):
    """A bound kernel that cannot fail, which `replay` can run without the interpreter."""

    def write_record(self, record: Array) -> tuple[int, int]:
        """Write the worker's address and its arguments to `record`, without running it.

        Return the address of `GOMP_parallel`, or 0 for a single range, and that of `record`.
        """
        addresses, *arguments, ranges = self.args
        address = record.__array_interface__["data"][0]
        self.func((*addresses[:-1], address), *arguments, ranges)
        return addresses[0] * (len(ranges) > 1), address


class SparseKernel(ParallelKernel):
    """A kernel over short rows that allocates nothing, which compiles in less time."""

    allocates = False
    pipeline_class = SparsePipeline


_run_ranges: Any = None


def _launch_kernel(addresses: Any, shared: Any, per_thread: Any, ranges: Array) -> None:
    """`addresses` are those of `ENTRY_POINTS`, then of a record to write in place of the run."""
    if _run_ranges((addresses, shared, per_thread, ranges)):
        raise MemoryError


def _define_range_loop(body: Callable[..., None], allocates: bool) -> Any:
    """Return an intrinsic that calls `body` for each range, and returns whether a call failed."""

    @intrinsic
    def run_ranges(_: Any, job: Any) -> Any:
        argument_types = *job[1], *job[2], types.uint64, types.uint64
        compiled = compile_subroutine(body, argument_types, allocates=allocates)
        return types.boolean(job), partial(_generate_launch, compiled, job)

    return run_ranges


def _generate_launch(compiled: Any, job: Any, context: Any, builder: Any, _: Any, args: Any) -> Any:
    """Call the worker, with OpenMP if there are several ranges."""
    context.add_linking_libs([compiled.library])
    fields = args[0], cgutils.false_bit
    frame = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
    worker = _define_worker(context, builder.module, compiled, job, frame.type)
    addresses, *_, ranges = cgutils.unpack_tuple(builder, args[0])
    fork_address, *_, record = cgutils.unpack_tuple(builder, addresses)
    frame_size = context.get_abi_sizeof(frame.type.pointee)
    assert frame_size < 8 * RECORD_WORDS, f"the arguments take {frame_size} bytes"
    with builder.if_else(builder.icmp_signed("==", record, record.type(0))) as (if_run, if_record):
        with if_run:
            is_parallel = _has_multiple_ranges(context, builder, job[3], ranges)
            generate_fork(builder, is_parallel, fork_address, worker, frame)
        with if_record:
            builder.store(worker, builder.inttoptr(record, worker.type.as_pointer()))
            copy = builder.inttoptr(builder.add(record, record.type(8)), frame.type)
            cgutils.raw_memcpy(builder, copy, frame, cgutils.intp_t(1), frame_size)
    return builder.load(cgutils.gep(builder, frame, 0, 1))


def generate_fork(builder: Any, is_parallel: Any, address: Any, worker: Any, frame: Any) -> None:
    """Call `worker(frame)`, through `GOMP_parallel` at `address` if `is_parallel`."""
    with builder.if_else(is_parallel) as (if_multiple, if_single):
        with if_multiple:
            # The default thread count, since a smaller team would terminate the other threads.
            arguments = worker, frame, cgutils.int32_t(0), cgutils.int32_t(0)
            _call_address(builder, address, ir.VoidType(), *arguments)
        with if_single:
            builder.call(worker, [frame])


def _define_worker(context: Any, module: Any, compiled: Any, job: Any, frame_type: Any) -> Any:
    """Define the function in which thread t of T runs the ranges t, t + T, t + 2T and so on."""
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [frame_type]), "worker")
    worker.linkage = "internal"
    worker.attributes.add("noinline")  # or else the kernel is emitted twice
    builder, frame = ir.IRBuilder(worker.append_basic_block()), worker.args[0]
    fields = builder.load(cgutils.gep(builder, frame, 0, 0))
    addresses, shared, per_thread, ranges = cgutils.unpack_tuple(builder, fields)
    first, stride = (cgutils.alloca_once_value(builder, cgutils.intp_t(i)) for i in (0, 1))
    with builder.if_then(_has_multiple_ranges(context, builder, job[3], ranges)):
        for entry_point, slot in ((1, first), (2, stride)):
            address = builder.extract_value(addresses, entry_point)
            number = _call_address(builder, address, cgutils.int32_t)
            builder.store(builder.zext(number, cgutils.intp_t), slot)

    bounds = context.make_array(job[3])(context, builder, ranges)
    span = builder.load(first), builder.extract_value(bounds.shape, 0), builder.load(stride)
    with cgutils.for_range_slice(builder, *span) as (range_index, _):
        arguments = cgutils.unpack_tuple(builder, shared)
        for row_type, value in zip(job[2], cgutils.unpack_tuple(builder, per_thread), strict=True):
            row = context.make_array(row_type)(context, builder, value)
            row.data = builder.gep(row.data, [builder.mul(range_index, row.nitems)])
            arguments.append(row._getvalue())
        pair = builder.gep(bounds.data, [builder.add(range_index, range_index)])
        arguments += [builder.load(cgutils.gep(builder, pair, end)) for end in (0, 1)]
        status, _ = context.call_internal_no_propagate(
            builder, compiled.fndesc, compiled.signature, arguments
        )
        with builder.if_then(status.is_error):
            builder.store(cgutils.true_bit, cgutils.gep(builder, frame, 0, 1))
    builder.ret_void()
    return worker


def _has_multiple_ranges(context: Any, builder: Any, value_type: Any, ranges: Any) -> Any:
    count = builder.extract_value(context.make_array(value_type)(context, builder, ranges).shape, 0)
    return builder.icmp_signed(">", count, count.type(1))


def _call_address(builder: Any, address: Any, result: Any, *arguments: Any) -> Any:
    value_type = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(builder.inttoptr(address, value_type.as_pointer()), arguments)

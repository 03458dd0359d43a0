"""Compiles serial kernels. Numba's own `parallel=True` would reset torch's thread count."""

from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.core import cgutils, event
from numba.extending import intrinsic

from torchflow.jit.pipeline import Pipeline, SparsePipeline, compile_subroutine
from torchflow.progress import compilation_callback

OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "pipeline_class": Pipeline}


class _CompilationListener(event.Listener):
    def on_start(self, _: Any) -> None:
        if callback := compilation_callback.get():
            callback()

    def on_end(self, _: Any) -> None:
        pass


event.register("numba:compile", _CompilationListener())


def compile_serial(function: Callable[..., Any], **overrides: Any) -> Any:
    """Compile on first use, without the GIL, and cache the code if any directory is writable."""
    options = OPTIONS | {"nogil": True} | overrides
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        return numba.njit(**options)(function)


def compile_sparse_kernel(function: Callable[..., Any]) -> Any:
    """Compile loops over short rows that allocate nothing, in less time than `compile_serial`."""
    return compile_serial(function, _nrt=False, pipeline_class=SparsePipeline)


def define_subroutine(function: Callable[..., Any]) -> Any:
    """Let compiled code call `function`, which allocates nothing. Only its callers optimise it."""

    @intrinsic
    def call_subroutine(_: Any, *argument_types: Any) -> Any:
        packed = types.StarArgTuple.from_types(tuple(map(types.unliteral, argument_types)))
        compiled = compile_subroutine(function, tuple(packed))

        def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
            context.add_linking_libs([compiled.library])
            arguments = cgutils.unpack_tuple(builder, args[0])
            return context.call_internal(builder, compiled.fndesc, compiled.signature, arguments)

        return compiled.signature.return_type(packed), generate_code

    return call_subroutine


def compile_inline(function: Callable[..., Any]) -> Any:
    """Compile a helper that allocates nothing. LLVM inlines it, without reference counting."""
    return numba.njit(forceinline=True, _nrt=False, **OPTIONS)(function)


def compile_allocating(function: Callable[..., Any]) -> Any:
    """Compile a helper that only compiled code calls, and that may allocate arrays."""
    return numba.njit(no_cpython_wrapper=True, **OPTIONS)(function)

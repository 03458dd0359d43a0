"""A Numba pipeline that optimises each function once, which halves the time of compilation.

Numba's own runs LLVM's full optimiser on each function and again on its module, and generates
machine code for every helper before it repeats all of that in each caller. This is the only module
that uses Numba's private compiler classes.
"""

import gc
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from numba.core import codegen, compiler, typed_passes, untyped_passes
from numba.core.registry import cpu_target


class _Library(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Simplify only enough to prune the reference counts, which would block vectorisation."""
        module.data_layout = self._codegen._data_layout
        builder = self._codegen._pass_builder()
        for function in module.functions:
            if not function.is_declaration:
                passes = llvm.create_new_function_pass_manager()
                passes.add_sroa_pass()
                passes.add_instruction_combine_pass()
                passes.add_simplify_cfg_pass()
                passes.add_refprune_pass()
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _SparseLibrary(_Library):
    def _optimize_functions(self, module: Any) -> None:
        """Exempt the wrapper that unpacks Python's arguments, which is longer than most kernels."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if function.name.startswith("_ZN7cpython"):
                function.add_function_attribute("noinline")
                function.add_function_attribute("optnone")

    def _optimize_final_module(self) -> None:
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = True
        options.loop_unrolling = options.slp_vectorization = False
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _SubroutineLibrary(_Library):
    """LLVM IR that is optimised and emitted only as part of its callers."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class Pipeline(compiler.Compiler):
    library_class = _Library

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        if self.state.library is None:
            target = self.state.targetctx.codegen()
            self.state.library = self.library_class(target, function.__qualname__)
            self.state.library.enable_object_caching()
        # Numba's many short-lived objects would trigger collections of torch's large heap.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_enabled:
                gc.enable()


class SparsePipeline(Pipeline):
    """Unrolls no loop. Over short sparse rows that would add only compilation time."""

    library_class = _SparseLibrary

    def define_pipelines(self) -> list[Any]:
        """Omit the passes for closures and array expressions, which such kernels do not have."""
        (manager,) = super().define_pipelines()
        omitted = untyped_passes.InlineClosureLikes, typed_passes.NopythonRewrites
        manager.passes = [each for each in manager.passes if each[0] not in omitted]
        manager.finalize()
        return [manager]


@cache
def compile_subroutine(
    function: Callable[..., Any], argument_types: tuple[Any, ...], *, allocates: bool = False
) -> Any:
    """Return Numba's `CompileResult` for `function`, whose library a caller must link."""
    flags, context = compiler.Flags(), cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model, flags.nrt = "numpy", allocates
    library = _SubroutineLibrary(context.codegen(), function.__qualname__)
    pipeline_class = Pipeline if allocates else SparsePipeline
    arguments = context.typing_context, context, library, argument_types, None, flags
    return pipeline_class(*arguments, {}).compile_extra(function)

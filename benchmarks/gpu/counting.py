"""Counts the host launches, synchronisations and unfused traffic of a call on CUDA's code path.

On a CPU the setup kernels run in Triton's interpreter, which needs TRITON_INTERPRET=1, and bound
kernels are counted while their torch definitions compute the results.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchflow import kernels
from torchflow.kernels import Backend, BoundKernel

SYNCHRONIZING = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select"),
    *("_unique2", "unique_dim", "unique_consecutive", "bincount", "_coalesce"),
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "cholesky_inverse"),
}
GATHERING = {"index", "index_select", "gather", "searchsorted"}  # read only what they return
INTERPRETED_BLOCK = 2**13  # the interpreter takes about as long for any block
EMULATED_PRIMITIVES = [
    name for name in vars(Backend) if name.startswith(("bind_", "multiply_diff", "sum_rows"))
]
EMULATED_SPARE_BYTES = 20 * 2**30  # half of a 40 GB card
_DEFINITIONS: dict[str, Callable[..., Any]] = {}


@dataclass
class Counts:
    launches: int = 0  # torch operations, Triton launches and graph replays
    syncs: int = 0
    traffic_bytes: int = 0  # read and written by torch operations
    captures: int = 0


class _State:
    counts: ClassVar[Counts] = Counts()
    is_paused: ClassVar[bool] = False  # within a replay, an interpreted kernel or a definition
    is_dry_run: ClassVar[bool] = False  # kernels are counted, and not run


@contextmanager
def _set_state(name: str) -> Iterator[None]:
    previous = getattr(_State, name)
    setattr(_State, name, True)
    try:
        yield
    finally:
        setattr(_State, name, previous)


class _OperationCounter(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, counts = function.overloadpacket.__name__, kwargs or {}, _State.counts
        result = function(*args, **kwargs)
        if _State.is_paused or function.is_view or "empty" in name or name == "promote_types":
            return result
        indices = args[1] if name.startswith("index") and isinstance(args[1], list | tuple) else []
        has_mask = any(each is not None and each.dtype == torch.bool for each in indices)
        is_unsized = name == "repeat_interleave" and "output_size" not in kwargs
        counts.syncs += name in SYNCHRONIZING or has_mask or is_unsized
        counts.launches += 1
        outputs = tree_leaves(result)
        inputs = outputs + tree_leaves(args[1:]) if name in GATHERING else tree_leaves(args)
        if name.startswith("new_") or name.endswith("_like"):
            inputs = []
        tensors = [each for each in inputs + outputs if isinstance(each, Tensor)]
        counts.traffic_bytes += sum(
            each.numel() * each.itemsize for each in tensors if not each.is_sparse
        )
        return result


class _TransferCounter(TorchFunctionMode):
    """On a CPU these reach no operation."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("tolist", "numpy", "cpu") and not _State.is_paused:
            _State.counts.syncs += 1
            _State.counts.launches += 1
            with _set_state("is_paused"):
                return function(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def _count_replays(step: BoundKernel, eager_calls: int) -> BoundKernel:
    """Run `step` directly, and count it as `CudaGraphRunner` would launch it."""
    call_count = 0

    def run_step() -> None:
        nonlocal call_count
        call_count += 1
        if not _State.is_paused:
            _State.counts.captures += call_count == eager_calls + 1
            _State.counts.launches += call_count > eager_calls
        with _set_state("is_paused") if call_count > eager_calls + 1 else nullcontext():
            step()

    return run_step


def register_definition(launcher: str, definition: Callable[..., Any]) -> None:
    """On a CPU, count the kernels of `launcher` and let `definition` compute its result.

    `launcher` is a "module.function" in a `_triton` package, which its callers look up on each
    call. It takes the arguments of `definition`, and reads back nothing that its kernels write. If
    its name starts with `bind_`, both return a `BoundKernel`. Other kernels run in the interpreter.
    """
    _DEFINITIONS[launcher] = definition


def _emulate_launcher(launcher: Callable[..., Any], definition: Callable[..., Any]) -> Callable:
    """Return a function that counts the launches of `launcher`, with the result of `definition`."""

    def emulate_call(*args: Any, **kwargs: Any) -> Any:
        with _set_state("is_dry_run"):
            result = launcher(*args, **kwargs)
        if _State.is_dry_run:  # a part of another launcher
            return result
        with _set_state("is_paused"):
            return definition(*args, **kwargs)

    def emulate_binding(*args: Any, **kwargs: Any) -> BoundKernel:
        with _set_state("is_paused"):
            bound_definition = definition(*args, **kwargs)
        return _emulate_launcher(launcher(*args, **kwargs), bound_definition)

    is_binder = getattr(launcher, "__name__", "").startswith("bind_")  # a kernel chain has no name
    return emulate_binding if is_binder else emulate_call


@contextmanager
def use_cuda_path(device: str) -> Iterator[Backend]:
    """Within this, calls make the Triton backend's choices, and `count_operations` sees them."""
    from benchmarks.gpu import setup_definitions
    from torchflow.kernels._triton import backend as triton_backend
    from torchflow.kernels._triton import launch, setup

    bind_kernel, backend_type = launch.bind_kernel, triton_backend.TritonBackend
    # A process traces a formula only once.
    compile_formula = _set_state("is_paused")(triton_backend.compile_formula)

    def bind_counted_kernel(*args: Any, **kwargs: Any) -> BoundKernel:
        step = bind_kernel(*args, **kwargs)

        def run_step() -> None:
            _State.counts.launches += not _State.is_paused
            if not _State.is_dry_run:
                with _set_state("is_paused"):
                    step()

        return run_step

    def capture_counted_graph(
        _: Backend, step: BoundKernel, device: torch.device, eager_calls: int = 0
    ) -> BoundKernel:
        return _count_replays(step, eager_calls)

    patches = [
        (launch, "bind_kernel", bind_counted_kernel),
        (backend_type, "capture_graph", capture_counted_graph),
        (triton_backend, "compile_formula", compile_formula),
    ]
    if device == "cpu":
        patches.append((setup, "BLOCK", INTERPRETED_BLOCK))
        patches.append((backend_type, "_get_spare_bytes", lambda *_: EMULATED_SPARE_BYTES))
        for name in EMULATED_PRIMITIVES:
            emulated = _emulate_launcher(getattr(backend_type, name), getattr(Backend, name))
            patches.append((backend_type, name, emulated))
        for path, definition in (setup_definitions.DEFINITIONS | _DEFINITIONS).items():
            module_name, name = path.rsplit(".", 1)
            module = import_module(module_name)
            patches.append((module, name, _emulate_launcher(getattr(module, name), definition)))
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.enter_context(kernels.override_backend(backend := backend_type()))
        yield backend


def count_operations(call: Callable[[], Any]) -> Counts:
    """Return the counts of `call()`. Its solvers must have been made within `use_cuda_path` too."""
    _State.counts = Counts()
    with _TransferCounter(), _OperationCounter():
        call()
    counts, _State.counts = _State.counts, Counts()
    return counts

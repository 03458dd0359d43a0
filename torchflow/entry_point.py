"""What every public algorithm does about the caller's compiler, autocast and graph capture."""

import sys
from collections.abc import Callable
from functools import wraps

import torch

from torchflow.errors import InputError


def entry_point[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Run `function` outside `torch.compile` and autocast, and never in a CUDA graph capture.

    The algorithms branch on their data and choose their own precision.
    """

    def run_without_autocast(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        # Raising before the first host synchronisation leaves the caller's capture valid.
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise InputError(
                f"{function.__qualname__} reads values back from the device, which a CUDA graph "
                "capture does not allow; call it outside torch.cuda.graph"
            )
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                with torch.autocast(device_type, enabled=False):
                    return run_without_autocast(*args, **kwargs)
        return function(*args, **kwargs)

    uncompiled: list[Callable[Parameters, Result]] = []

    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if "torch._dynamo" not in sys.modules:  # importing the compiler takes a second
            return run_without_autocast(*args, **kwargs)
        if not uncompiled:
            uncompiled.append(torch.compiler.disable(run_without_autocast))
        return uncompiled[0](*args, **kwargs)

    # The compiler limits its attempts for each code object, so these must not share one.
    call_function.__code__ = call_function.__code__.replace(co_name=function.__name__)
    return wraps(function)(call_function)

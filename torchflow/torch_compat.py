"""Every use of a private torch API, and what lets data-dependent code run under autograd."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from torchflow.errors import InputError

NO_VMAP = (
    "vmap can batch only node values; pass weights and shifts as columns, (m, k) and (n, k), times "
    "or restarts as a list, and graphs as one Graph.from_graphs or PyG Batch"
)


def is_transform_active(*tensors: Tensor) -> bool:
    """Return whether `torch.func` is active, or forward-mode autograd tracks one of `tensors`."""
    return torch._C._are_functorch_transforms_active() or any(
        forward_ad.unpack_dual(each).tangent is not None for each in tensors
    )


def is_autograd_active(*tensors: Tensor) -> bool:
    """Return whether any mode of autograd tracks `tensors`, which rules out custom kernels."""
    is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return is_recorded or is_transform_active(*tensors)


def are_kernel_inputs(*tensors: Tensor) -> bool:
    """Return whether a Numba or Triton kernel may read the memory of `tensors`."""
    # Autograd batches gradients without torch.func too, and those have no memory.
    is_batched = any(map(torch._C._functorch.is_legacy_batchedtensor, tensors))
    return not is_batched and not is_autograd_active(*tensors)


def enable_forward_mode() -> AbstractContextManager[None]:
    """Return a context in which forward-mode autograd runs inside a custom `jvp`."""
    return forward_ad._set_fwd_grad_enabled(True)


@contextmanager
def unpack_primals(ctx: Any) -> Iterator[list[Tensor]]:
    """Yield the saved tensors, for a `jvp` that an enclosing one can differentiate.

    Torch disables forward mode here, which would make `jacfwd(jacfwd(f))` silently zero.
    """
    with enable_forward_mode():
        yield [forward_ad.unpack_dual(saved).primal for saved in ctx.saved_tensors]


def get_update_count(tensor: Tensor) -> int:
    """Return the number of in-place updates of `tensor`, which must not be an inference tensor."""
    return tensor._version


def zero_tensors(*tensors: Tensor) -> None:
    """Fill `tensors` of one dtype with zeros, in one launch."""
    torch._foreach_zero_(tensors)


def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each of `sources` to its target, in one launch if all have one dtype."""
    torch._foreach_copy_(targets, sources)


def create_sparse_coo(
    index: Tensor, values: Tensor, shape: tuple[int, int], *, coalesced: bool | None = None
) -> Tensor:
    """Return `sparse_coo_tensor` of valid entries, which in torch 2.11 always warns."""
    options = {"dtype": values.dtype, "layout": torch.sparse_coo, "device": values.device}
    unchecked = torch.ops.aten._sparse_coo_tensor_unsafe
    return unchecked(index, values, shape, is_coalesced=coalesced, **options)


def load_torch_library() -> ctypes.CDLL:
    """Return a handle that resolves the symbols of torch's libraries, such as OpenMP's."""
    return ctypes.CDLL(torch._C.__file__)


def get_default_store() -> Any:
    """Return the key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def call_detached[Result](function: Callable[..., Result], *tensors: Tensor) -> Result:
    """Return `function(*tensors)` on plain tensors, untracked by every mode of autograd."""
    values = [each.detach() if each.is_floating_point() else each for each in tensors]
    if not is_transform_active():
        return function(*values)
    results: list[Result] = []
    _Unwrap.apply(lambda *plain: results.append(function(*plain)), *values)
    return results[0]


def reduce_vmap_by_maximum(value: Tensor) -> Tensor:
    """Return `value` for the host to read; under `vmap`, its largest magnitude in the batch."""
    return _VmapMaximum.apply(value.detach()) if is_transform_active() else value.detach()


def call_with_checkpoint[Result](
    function: Callable[..., Result], *arguments: Any, like: Tensor
) -> Result:
    """Return `function(*arguments)`, recomputed in backward if `like` requires a gradient."""
    if is_autograd_active(like) and not is_transform_active(like):
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
    return function(*arguments)


class _VmapMaximum(torch.autograd.Function):
    @staticmethod
    def forward(value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(_: Any, axes: tuple[int], value: Tensor) -> tuple[Tensor, None]:
        return _VmapMaximum.apply(value.abs().amax(axes[0])), None


class _Unwrap(torch.autograd.Function):
    """Calls a function in `forward`, to which `torch.func` passes unwrapped tensors."""

    @staticmethod
    def forward(function: Callable[..., None], *tensors: Tensor) -> Tensor:
        function(*tensors)
        return tensors[0].new_zeros((), dtype=torch.bool)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(*_: Any) -> Any:
        raise InputError(NO_VMAP)

"""Process group setup, and collective operations between the ranks."""

import itertools
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchflow.dispatch import check_device, is_cuda
from torchflow.errors import ConvergenceError, InputError
from torchflow.graph.tensors import Device, allocate_tensor
from torchflow.torch_compat import get_default_store

COLLECTIVE_TIMEOUT = timedelta(days=7)  # a terminated rank is detected by its closed connection
CHUNK_ELEMENTS = 2**20  # of a shard, in one message

_session_ids = itertools.count()


@contextmanager
def session(device: Device = None) -> Iterator[torch.device]:
    """Join the ranks that `torchrun` started, if it did, and yield this rank's device.

    The backend is NCCL if every rank has a GPU of its own, and otherwise Gloo. An existing process
    group is used unchanged, and stays open.

    Args:
        device: the default is "cuda" if it is available, and otherwise "cpu". "cuda" without an
            index is the local rank modulo the number of GPUs.

    Raises:
        InputError: `device` is invalid, or is a GPU that this machine does not have.
    """
    device = _resolve_device(device)
    if _has_process_group() or not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        yield device
        return
    with torch.cuda.device(device if is_cuda(device) else -1):
        store, rank, world_size = next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))
        store = dist.PrefixStore(f"torchflow/{next(_session_ids)}", store)  # it outlives a session
        backend = _negotiate_backend(store, rank, world_size, device)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=COLLECTIVE_TIMEOUT
        )
        try:
            yield device
        finally:
            dist.destroy_process_group()


def _resolve_device(device: Device) -> torch.device:
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = check_device(("cuda" if gpu_count else "cpu") if device is None else device)
    if not is_cuda(device):
        return device
    if (device.index or 0) >= gpu_count:
        raise InputError(f"device {device} is not available: this machine has {gpu_count} GPUs")
    local_rank = int(os.getenv("LOCAL_RANK", 0))
    return torch.device("cuda", local_rank % gpu_count) if device.index is None else device


def _negotiate_backend(store: Any, rank: int, world_size: int, device: torch.device) -> str:
    """Return the same backend on every rank. NCCL fails if two ranks share a GPU.

    Gloo implements `broadcast` and `all_reduce` for CUDA tensors, which is all that is needed.
    """
    has_nccl = is_cuda(device) and dist.is_nccl_available()
    store.set(f"gpu/{rank}", str(torch.cuda.get_device_properties(device).uuid) if has_nccl else "")
    gpu_ids = {store.get(f"gpu/{other_rank}") for other_rank in range(world_size)} - {b""}
    return "cpu:gloo,cuda:nccl" if len(gpu_ids) == world_size else "gloo"


def get_rank_and_world_size() -> tuple[int, int]:
    """Return (0, 1) if there is no process group."""
    return (dist.get_rank(), dist.get_world_size()) if _has_process_group() else (0, 1)


def all_gather_objects[Result](value: Result) -> list[Result]:
    """Return every rank's `value`, in rank order."""
    values = [value] * get_rank_and_world_size()[1]
    if len(values) > 1:
        with _convert_connection_errors():
            dist.all_gather_object(values, value)
    return values


def propagate_errors[Result](function: Callable[[], Result]) -> Result:
    """Return `function()`. If it raises on any rank, raise on all, to prevent a deadlock."""
    try:
        result = function()
    except Exception as error:
        error_type = type(error) if type(error) in (InputError, ConvergenceError) else RuntimeError
        all_gather_objects((error_type, str(error)))
        raise
    for rank, failure in enumerate(all_gather_objects(None)):
        if failure is not None:
            raise failure[0](f"on rank {rank}: {failure[1]}")
    return result


class SharedCounter:
    """An atomic counter shared by all ranks. Its constructor is a collective operation."""

    def __init__(self) -> None:
        self._key, self._total = all_gather_objects(f"torchflow/{uuid.uuid4().hex}")[0], 0

    def add(self, amount: int) -> int:
        """Add `amount`, and return the new total."""
        if not _has_process_group():
            self._total += amount
            return self._total
        with _convert_connection_errors():
            return get_default_store().add(self._key, amount)


def all_gather(shard: Tensor) -> tuple[Tensor, ...]:
    """Return every rank's `shard`, of any shape and dtype, in rank order."""
    return _Gather.apply(shard)


def concatenate_shards(shard: Tensor, shard_count: int | None, dim: int = -1) -> Tensor:
    """Return the shards of the first `shard_count` ranks, concatenated along `dim`."""
    if shard.requires_grad or dim == 0 or shard.ndim != 2 or is_cuda(shard.device):
        return torch.cat(all_gather(shard)[:shard_count], dim)
    # Rows pass through small buffers, which halves the peak memory and the page faults.
    layouts = all_gather_objects((shard.shape[1], shard.dtype))[:shard_count]
    widths, dtypes = zip(*layouts, strict=True)
    shape, rank = (len(shard), sum(widths)), get_rank_and_world_size()[0]
    out = allocate_tensor(shape, reduce(torch.promote_types, dtypes), shard.device)
    row_count = max(1, min(len(shard), CHUNK_ELEMENTS // max(1, *widths)))
    buffers = [shard.new_empty(row_count, width, dtype=dtype) for width, dtype in layouts]
    for source, target in zip(shard.split(row_count), out.split(row_count), strict=True):
        chunks = [buffer[: len(source)] for buffer in buffers]
        if rank < len(chunks):
            chunks[rank].copy_(source)
        _broadcast_from_each_rank(chunks)
        torch.cat(chunks, 1, out=target)
    return out


def _broadcast_from_each_rank(buffers: Sequence[Tensor]) -> None:
    """Fill buffer i from rank i. `dist.all_gather` needs equal shapes, and copies more."""
    with _convert_connection_errors():
        transfers: list[Any] = [
            dist.broadcast(buffer.view(-1).view(torch.uint8), rank, async_op=True)
            for rank, buffer in enumerate(buffers)
        ]
        for transfer in transfers:
            transfer.wait()


def replicate(*values: Any) -> list[Any]:
    """Return views of `values` whose gradients are averaged over the ranks."""
    tracked = [value for value in values if isinstance(value, Tensor) and value.requires_grad]
    copies = iter(_Replicate.apply(*tracked) if tracked else ())
    return [next(copies) if any(value is each for each in tracked) else value for value in values]


class _Gather(torch.autograd.Function):
    """All ranks compute the same loss, so the backward pass needs no communication.

    It multiplies the local shard's gradient by the world size. The mean in `_Replicate` is then
    correct both for sharded and for replicated computations.
    """

    @staticmethod
    def forward(ctx: Any, shard: Tensor) -> tuple[Tensor, ...]:
        shards = [
            allocate_tensor(*layout, shard.device)
            for layout in all_gather_objects((shard.shape, shard.dtype))
        ]
        shards[get_rank_and_world_size()[0]].copy_(shard)
        _broadcast_from_each_rank(shards)
        return tuple(shards)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[get_rank_and_world_size()[0]] * len(gradients)


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *values: Tensor) -> tuple[Tensor, ...]:
        return tuple(value.view_as(value) for value in values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        totals = tuple((each / get_rank_and_world_size()[1]).contiguous() for each in gradients)
        with _convert_connection_errors():
            for total in totals:
                dist.all_reduce(total)
        return totals


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@contextmanager
def _convert_connection_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(f"lost contact with another rank ({error})") from error

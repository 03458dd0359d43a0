from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from torchflow import InputError, distributed
from torchflow.distributed.ranks import _negotiate_backend


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        (["cuda:0", "cuda:1", "cuda:2"], "cpu:gloo,cuda:nccl"),
        (["cuda:0", "cuda:1", "cuda:1"], "gloo"),
        (["cuda:0", "cpu"], "gloo"),
        (["cpu", "cpu"], "gloo"),
    ],
)
def test_all_ranks_select_same_backend(monkeypatch, devices, expected):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=device.index)
    )
    store, world_size = dist.HashStore(), len(devices)
    with ThreadPoolExecutor(world_size) as executor:
        futures = [
            executor.submit(_negotiate_backend, store, rank, world_size, torch.device(name))
            for rank, name in enumerate(devices)
        ]
    assert [future.result() for future in futures] == [expected] * world_size


def mock_gpu_count(monkeypatch, gpu_count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)


def test_session_maps_local_rank_to_gpu(monkeypatch):
    mock_gpu_count(monkeypatch, 2)
    monkeypatch.setenv("LOCAL_RANK", "3")
    with distributed.session() as device:
        assert device == torch.device("cuda:1")


@pytest.mark.parametrize(
    ("name", "gpu_count", "message"),
    [("cuda", 0, "has 0 GPUs"), ("cuda:2", 2, "has 2 GPUs"), ("gpu", 1, "got 'gpu'")],
)
def test_session_rejects_unavailable_device(monkeypatch, name, gpu_count, message):
    mock_gpu_count(monkeypatch, gpu_count)
    with pytest.raises(InputError, match=message), distributed.session(name):
        pass

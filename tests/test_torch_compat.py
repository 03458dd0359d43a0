"""The wrappers of private torch APIs, which a new torch release may change."""

import sys

import pytest
import torch
from torch.autograd import forward_ad

from torchflow import InputError, torch_compat


def record_calls(predicate, results):
    """Return a differentiable function that appends `predicate(x)` to `results`."""
    return lambda x: results.append(predicate(x)) or x.sum()


@pytest.mark.parametrize(
    ("predicate", "expected"),
    [
        (torch_compat.is_transform_active, [False, False, False, True, True]),
        (torch_compat.is_autograd_active, [False, True, False, True, True]),
        (torch_compat.are_kernel_inputs, [True, False, True, False, False]),
    ],
)
def test_autograd_predicates(device, predicate, expected):
    x, results = torch.ones(2, device=device), []
    function = record_calls(predicate, results)
    function(x)
    function(x.clone().requires_grad_())
    torch.no_grad()(function)(x.clone().requires_grad_())
    torch.func.grad(function)(x)
    with forward_ad.dual_level():
        function(forward_ad.make_dual(x, x))
    assert results == expected


def test_batched_gradients_are_not_kernel_inputs(device):
    x, results = torch.ones(2, device=device, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda gradient: results.append(torch_compat.are_kernel_inputs(gradient)))
    torch.autograd.grad(y, x, torch.eye(2, device=device), is_grads_batched=True)
    assert results == [False]


def test_enable_forward_mode(device):
    tangents = []

    class Identity(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def jvp(ctx, tangent):
            with torch_compat.enable_forward_mode():
                tangents.append(forward_ad.unpack_dual(3 * dual).tangent)
            return tangent

    with forward_ad.dual_level():
        dual = forward_ad.make_dual(*torch.ones(2, device=device))
        Identity.apply(dual)
    assert tangents == [3]


def test_zero_tensors(device):
    tensors = torch.ones(2, device=device), torch.ones(3, 4, device=device)
    torch_compat.zero_tensors(*tensors)
    assert not any(each.any() for each in tensors)


def test_copy_tensors(device):
    sources = [torch.ones(2, device=device), torch.eye(3, device=device)]
    targets = [torch.zeros_like(each) for each in sources]
    torch_compat.copy_tensors(targets, sources)
    assert all(map(torch.equal, targets, sources))


@pytest.mark.parametrize("coalesced", [None, True])
def test_create_sparse_coo(device, coalesced):
    index = torch.tensor([[0, 1], [2, 0]], device=device)
    values = torch.tensor([5.0, 7.0], device=device)
    matrix = torch_compat.create_sparse_coo(index, values, (2, 3), coalesced=coalesced)
    assert matrix.to_dense().tolist() == [[0, 0, 5], [7, 0, 0]]
    assert matrix.is_coalesced() == bool(coalesced)


@pytest.mark.skipif(sys.platform != "linux", reason="other builds of torch have other runtimes")
def test_load_torch_library():
    thread_count = torch.get_num_threads()
    assert torch_compat.load_torch_library().omp_get_max_threads() == thread_count


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_get_default_store():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        torch_compat.get_default_store().set("key", "value")
        assert torch_compat.get_default_store().get("key") == b"value"
    finally:
        torch.distributed.destroy_process_group()


def test_call_detached(device):
    def scale_by_own_values(x):
        values = torch_compat.call_detached(lambda plain: plain.cpu().numpy().tolist(), x)
        return (x * torch.tensor(values, device=device)).sum()

    x = torch.tensor([2.0, 3.0], device=device)
    assert torch.func.grad(scale_by_own_values)(x).tolist() == [2, 3]
    with pytest.raises(InputError, match="vmap"):
        torch.vmap(scale_by_own_values)(x)
    assert torch.autograd.grad(scale_by_own_values(x.requires_grad_()), x)[0].tolist() == [2, 3]


def test_call_with_checkpoint(device):
    x, calls = torch.tensor(3.0, device=device, requires_grad=True), []
    y = torch_compat.call_with_checkpoint(lambda x: calls.append(x) or x * x, x, like=x)
    assert len(calls) == 1
    assert torch.autograd.grad(y, x)[0] == 6
    assert len(calls) == 2


def test_update_count_follows_views():
    x = torch.ones(2)
    count = torch_compat.get_update_count(x)
    x[0].mul_(2)
    assert torch_compat.get_update_count(x) == count + 1

"""The Triton kernels of LOBPCG equal their torch definitions, on strided views."""

import pytest
import torch

from tests.graphs import make_random_tensor
from torchflow.linalg import block_algebra

triton_algebra = pytest.importorskip("torchflow.linalg._triton.block_algebra")


def run_both(name, create_arguments, out):
    """Return what each version writes to a copy of `out`."""
    results = out.clone(), out.clone()
    for module, result in zip((triton_algebra, block_algebra), results, strict=True):
        getattr(module, name)(*create_arguments(result))()
    return results


@pytest.mark.parametrize("is_weighted", [False, True])
def test_products(device, monkeypatch, is_weighted):
    monkeypatch.setattr(triton_algebra, "MIN_CHUNK_ROWS", 7 if is_weighted else 99)
    block, minuend = make_random_tensor(device, 2, 2, 18, 35)
    left, minuend = block[:, :, 1:34], minuend[:, :, :17].contiguous()
    mass = block[:, :, :1].square() if is_weighted else None
    gram, expected = run_both(
        "bind_gram", lambda out: (left, minuend, out, mass), block.new_zeros(2, 33, 17)
    )
    torch.testing.assert_close(gram, expected)
    options = (minuend, mass) if is_weighted else ()
    coefficients = gram.mT.contiguous().mT
    torch.testing.assert_close(
        *run_both(
            "bind_combination", lambda out: (left, coefficients, out[..., 3:20], *options), block
        )
    )


def test_small_dense_problems(device):
    size = 6 if device.type == "cpu" else 70
    block = make_random_tensor(device, 2, 2 * size, size)
    block[:, :, 1], block[0, :, 4] = 0, block[0, :, 0] - block[0, :, 2]
    gram = block.mT @ block
    actual, expected = run_both("bind_inverse_factor", lambda out: (gram, out, 1e-12), gram)
    torch.testing.assert_close(actual, expected)
    assert (actual @ gram @ actual.mT).sum((1, 2)).tolist() == pytest.approx([size - 2, size - 1])
    actual, expected = run_both("bind_lowest_eigenvectors", lambda out: (gram, out), gram[:, :3])
    torch.testing.assert_close(actual * (actual * expected).sum(2, keepdim=True), expected)

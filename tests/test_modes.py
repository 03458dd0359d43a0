"""torch's global modes change no result: deterministic algorithms, TF32 and autocast."""

from contextlib import contextmanager

import pytest
import torch

from tests.test_devices import CALLS, iterate_tensors


@contextmanager
def use_deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def use_reduced_precision(device):
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, torch.bfloat16):
            yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("name", CALLS)
def test_results_ignore_global_modes(device, name):
    with use_deterministic_algorithms():
        torch.manual_seed(0)
        expected = list(iterate_tensors(CALLS[name](device)))
        torch.manual_seed(0)
        with use_reduced_precision(device):
            actual = list(iterate_tensors(CALLS[name](device)))
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-9, equal_nan=True)

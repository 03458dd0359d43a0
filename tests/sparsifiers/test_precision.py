import pytest
import torch
from torch.overrides import TorchFunctionMode

import torchflow as tf
from tests.sparsifiers.cases import assert_tight, compute_exact_eps, make_complete_graph


class ReducedPrecisionProducts(TorchFunctionMode):
    """Round the factors of float32 matrix products, as the matmul precision "medium" may."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("matmul", "baddbmm_") and args[0].dtype == torch.float32:
            args = *args[:-2], *(factor.bfloat16().float() for factor in args[-2:])
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("eps", [0.02, 0.05, 0.1, 0.3, 0.6])
def test_barrier_meets_eps_with_reduced_precision_products(device, eps):
    g = make_complete_graph(16, device, spread=3)
    with ReducedPrecisionProducts():
        result = tf.sparsify(g, eps=eps, method="barrier")
    assert result.eps <= eps
    assert_tight(result.eps, compute_exact_eps(g, result.graph))

"""The Triton inverse of the coarsest level equals its torch definition."""

import pytest
import torch

from tests.graphs import make_random_tensor
from torchflow.linalg.direct import dense

triton_dense = pytest.importorskip("torchflow.linalg._triton.dense_inverse")


def create_weights(device, size):
    """Return sparse symmetric weights with a hub at node 0, and an empty row at node 1."""
    weights = (make_random_tensor(device, size, size) - 1).clamp(min=0).triu(1)
    weights[0, 1:] = 1
    weights[1:2] = weights[:, 1:2] = 0
    return weights + weights.T


def invert_with_both(weights, diagonal, max_condition=dense.MAX_CONDITION):
    scale = diagonal.rsqrt().nan_to_num(posinf=0.0)
    modules = triton_dense, dense
    return [each.invert_scaled_weights(weights.clone(), scale, max_condition) for each in modules]


@pytest.mark.parametrize("size", [1, 5, 64, 65, 131])
def test_inverse_equals_definition(device, size):
    weights = create_weights(device, size)
    diagonal = weights.sum(1)
    diagonal[0] = 0  # the ground
    (inverse, failed), (expected, _) = invert_with_both(weights, diagonal)
    assert not failed.any()
    torch.testing.assert_close(inverse, expected, rtol=1e-11, atol=0)


@pytest.mark.parametrize("factor", [0.9, 1.0, 1 + 1e-13])
def test_indefinite_or_nearly_singular_matrix_is_reported(device, factor):
    weights = create_weights(device, 70)
    assert all(failed.any() for _, failed in invert_with_both(weights, factor * weights.sum(1)))

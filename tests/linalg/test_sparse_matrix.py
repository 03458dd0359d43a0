import numpy as np
import pytest
import torch
from scipy import sparse

from torchflow.linalg.sparse_matrix import infer_result_dtype


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ([torch.ones(1, dtype=torch.bfloat16), np.ones(1, np.float16)], torch.float32),
        ([torch.empty(1, dtype=torch.float32), sparse.eye_array(2)], torch.float64),
        ([sparse.eye_array(2, dtype=np.float32), 1.0, [2.0]], torch.float32),
        ([np.ones(1, ">f4")], torch.float32),
        ([torch.arange(2), 1.0], torch.get_default_dtype()),
        ([np.arange(2), [1.0]], torch.float64),
    ],
)
def test_infer_result_dtype(inputs, expected):
    assert infer_result_dtype(*inputs) == expected

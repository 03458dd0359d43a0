"""Gaussian fields whose precision matrix is a Laplacian plus a diagonal."""

from torchflow.gaussian.determinant import (
    LogDeterminant,
    compute_log_determinant,
    estimate_log_determinant,
)
from torchflow.gaussian.sampling import sample_gaussian_field

__all__ = [
    "LogDeterminant",
    "compute_log_determinant",
    "estimate_log_determinant",
    "sample_gaussian_field",
]

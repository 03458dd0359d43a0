"""Spectral sparsifiers, and the measurement of their quality."""

from torchflow.sparsifiers.error import spectral_error
from torchflow.sparsifiers.sparsifier import Sparsifier, sparsify

__all__ = ["Sparsifier", "sparsify", "spectral_error"]

"""Random walks, the heat kernel, sparse diffusion matrices and the lowest eigenpairs."""

from torchflow.diffusion.eigenpairs import Eigenpairs, lowest_eigenpairs
from torchflow.diffusion.matrix import diffusion_matrix
from torchflow.diffusion.return_probabilities import compute_return_probabilities
from torchflow.diffusion.spectral_filter import apply_spectral_filter
from torchflow.diffusion.walks import heat_kernel, lazy_walk, pagerank

__all__ = [
    "Eigenpairs",
    "apply_spectral_filter",
    "compute_return_probabilities",
    "diffusion_matrix",
    "heat_kernel",
    "lazy_walk",
    "lowest_eigenpairs",
    "pagerank",
]

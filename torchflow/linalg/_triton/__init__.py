"""The CUDA kernels of `linalg`."""

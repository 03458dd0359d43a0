"""The CPU kernels of `linalg`."""

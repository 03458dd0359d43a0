"""The CPU kernels of `linalg.direct`."""

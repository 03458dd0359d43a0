"""The CPU kernels of `graph`."""

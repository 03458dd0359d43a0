"""The CPU kernels of `kernels`."""

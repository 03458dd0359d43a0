"""The CPU kernels of `lp`."""

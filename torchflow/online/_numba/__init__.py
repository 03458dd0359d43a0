"""The CPU kernels of `online`."""

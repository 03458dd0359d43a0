"""The CPU kernels of `flow`."""

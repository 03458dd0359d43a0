"""The CPU kernels of `electrical`."""

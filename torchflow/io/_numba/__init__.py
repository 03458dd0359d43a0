"""The CPU kernels of `io`."""

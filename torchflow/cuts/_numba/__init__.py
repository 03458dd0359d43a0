"""The CPU kernels of `cuts`."""

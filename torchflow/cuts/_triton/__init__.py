"""The Triton kernels of `cuts`."""

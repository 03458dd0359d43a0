"""The CUDA kernels of `kernels`."""

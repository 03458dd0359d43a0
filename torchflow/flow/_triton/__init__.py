"""The CUDA kernels of the flow algorithms."""

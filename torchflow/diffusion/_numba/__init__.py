"""The CPU kernels of `diffusion`."""

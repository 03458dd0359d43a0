"""The Numba runtime: compilation, threads, SIMD types and memory. It has no graph code."""

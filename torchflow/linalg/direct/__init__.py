"""Direct solvers: dense inverses, SuperLU and a sparse Cholesky factorization."""

"""Laplacian solvers and matrix functions."""

"""Gaussian fields: log-determinants with their gradients, and samples."""

import math
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu

import torchflow as tf
from torchflow import Graph
from torchflow.benchmarks import Task, require_condition
from torchflow.benchmarks.tasks.solver import create_laplacian
from torchflow.graph import generators

SHIFT = 0.01
EPS = 1e-3  # the error allowed for each node
SAMPLE_COUNT = 32  # also the projections of a sampled gradient


class Lattice(NamedTuple):
    graph: Graph
    shape: tuple[int, ...]


class Answer(NamedTuple):
    value: float
    weight_gradient: np.ndarray


def create_lattice(dimension: int, edges: int) -> Lattice:
    shape = (max(3, round((edges / dimension) ** (1 / dimension))),) * dimension
    g = generators.grid(*shape)
    return Lattice(g.with_weight(g.weight.double()), shape)


def check_determinant(problem: Lattice, actual: Answer) -> dict[str, float]:
    """A lattice's eigenvalues are the sums of those of its axes."""
    axes = [4 * np.sin(np.arange(side) * math.pi / (2 * side)) ** 2 for side in problem.shape]
    eigenvalues = reduce(np.add.outer, axes)
    error = abs(actual.value - np.log(eigenvalues + SHIFT).sum()) / eigenvalues.size
    require_condition(error <= EPS, f"the error for each node is {error}")
    expected = (eigenvalues / (eigenvalues + SHIFT)).sum()
    gradient_error = abs(actual.weight_gradient.sum() / expected - 1)
    require_condition(gradient_error <= 0.1, "the sum of the gradient is wrong")
    return {"error per node": error, "gradient sum error": gradient_error}


LATTICES = {"grid": partial(create_lattice, 2), "3d-grid": partial(create_lattice, 3)}
determinant = Task(
    f"The log-determinant at a shift of {SHIFT}, and its gradient in the weights.",
    inputs=LATTICES,
    size=lambda problem: problem.graph.num_edges,
    check=check_determinant,
    edges=[100_000, 500_000],
    timeout=10,
    covers=["compute_log_determinant"],
)


@determinant.register("torchflow")
def run_determinant(problem: Lattice, device: str) -> Answer:
    g = Graph.from_edges(*problem.graph.to_edges(), device=device)
    weight = g.weight.clone().requires_grad_()
    value = tf.compute_log_determinant(g, weight=weight, shift=SHIFT, eps=EPS)
    return Answer(value.item(), torch.autograd.grad(value, weight)[0].cpu().numpy())


def factorize_with_superlu(g: Graph) -> Any:
    matrix = sparse.csc_array(create_laplacian(g) + SHIFT * sparse.eye_array(g.num_nodes))
    return splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})


def sample_with_superlu(g: Graph, factor: Any) -> np.ndarray:
    rng, ends, ones = np.random.default_rng(0), g.edges.numpy(), np.ones(g.num_edges)
    transpose = sparse.csr_array((np.r_[ones, -ones], (ends.ravel(), np.tile(range(len(ones)), 2))))
    flow, ground_flow = (
        rng.standard_normal((size, SAMPLE_COUNT), np.float32) for size in transpose.shape[::-1]
    )
    return factor.solve(transpose @ flow + math.sqrt(SHIFT) * ground_flow)


@determinant.register("SciPy, SuperLU with a sampled gradient", package="scipy")
def run_superlu(problem: Lattice) -> Answer:
    factor, (u, v) = factorize_with_superlu(problem.graph), problem.graph.edges.numpy()
    x = sample_with_superlu(problem.graph, factor)
    gradient = sum((column[u] - column[v]) ** 2 for column in x.T) / SAMPLE_COUNT
    return Answer(np.log(factor.U.diagonal()).sum(), gradient)


def check_samples(problem: Lattice, x: np.ndarray) -> None:
    """The energy of a sample is a sum of n squared standard normal values."""
    energy = (x * (create_laplacian(problem.graph) @ x + SHIFT * x)).mean()
    require_condition(abs(energy - 1) <= 5 * math.sqrt(2 / x.size), f"the mean energy is {energy}")


samples = Task(
    f"{SAMPLE_COUNT} samples at a shift of {SHIFT}.",
    inputs=LATTICES,
    size=determinant.size,
    check=check_samples,
    edges=[100_000, 500_000],
    timeout=10,
    covers=["sample_gaussian_field"],
)


@samples.register("torchflow")
def run_samples(problem: Lattice, device: str) -> np.ndarray:
    g = Graph.from_edges(*problem.graph.to_edges(), device=device)
    return tf.sample_gaussian_field(g, SAMPLE_COUNT, shift=SHIFT).cpu().numpy()


@samples.register("SciPy, SuperLU", package="scipy")
def run_superlu_samples(problem: Lattice) -> np.ndarray:
    return sample_with_superlu(problem.graph, factorize_with_superlu(problem.graph))

"""Dense algebra on one small connected graph on the CPU, without gradients.

A transform calls these for each graph of a data set. At that size the time is the overhead of the
operations, which is several times smaller in NumPy than in torch, and no compilation is awaited.
Each function returns None for any other input, or if it cannot certify its result.
"""

import numpy as np

from torchflow.dispatch import select_target
from torchflow.linalg.dense_batches import MAX_CONDITION
from torchflow.linalg.small_constants import MAX_WIDTH, PIVOT_RTOL, ROUNDING, SAFE_WEIGHTS, TIE_RTOL
from torchflow.linalg.small_graphs import GraphTensors
from torchflow.torch_compat import is_autograd_active

MAX_ERROR = 1e-3  # of the second eigenvalue, which then proves that the graph is connected


def build_laplacian(tensors: GraphTensors) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the Laplacian, and each node's degree including its loops."""
    size, weight = tensors.num_nodes, tensors.weight
    if tensors.batch is not None or not 1 < size <= MAX_WIDTH:
        return None
    if not select_target(tensors.edges.device, 0, detached=True).is_cpu:
        return None
    edges, values = tensors.edges.numpy(), None
    if edges.view(np.uint64).max() >= size:  # which also finds a negative index
        return None
    if weight is not None:
        if is_autograd_active(weight):
            return None
        values = weight.numpy(force=True)
        if not SAFE_WEIGHTS[0] <= values.min() <= values.max() <= SAFE_WEIGHTS[1]:
            return None
    adjacency = np.bincount(edges[0] * size + edges[1], values, size**2).reshape(size, size)
    loops = adjacency.diagonal()
    if not tensors.are_arcs:
        adjacency = adjacency + adjacency.T
    elif adjacency.tobytes() != adjacency.tobytes("F"):
        return None
    laplacian = adjacency * -1.0
    diagonal = laplacian.reshape(-1)[:: size + 1]
    diagonal.fill(0)
    diagonal -= laplacian.sum(1)
    return laplacian, diagonal + loops


def invert_laplacian(tensors: GraphTensors) -> np.ndarray | None:
    """Return a matrix G with bᵀGb = bᵀL⁺b whenever b sums to zero."""
    if not (matrices := build_laplacian(tensors)):
        return None
    from scipy.linalg import lapack

    laplacian = matrices[0]
    laplacian[0, 0] *= 2  # which grounds node 0
    factor, failed = lapack.dpotrf(laplacian)
    if failed:
        return None
    inverse_factor = lapack.dtrtri(factor, overwrite_c=True)[0]
    inverse = inverse_factor @ inverse_factor.T
    return inverse if laplacian.diagonal() @ inverse.diagonal() <= MAX_CONDITION else None


def compute_eigenpairs(
    tensors: GraphTensors, k: int, is_normalized: bool, rtol: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray] | None:
    """Return up to k lowest values, their canonical vectors and errors, and the (n, 1) M^½."""
    if not (matrices := build_laplacian(tensors)):
        return None
    laplacian, mass = matrices
    if not laplacian.diagonal().all():
        return None
    sqrt_mass = np.sqrt(mass)[:, None] if is_normalized else np.ones((len(mass), 1))
    laplacian /= sqrt_mass * sqrt_mass.T
    rounding = ROUNDING * laplacian.diagonal().max()
    spectrum, vectors = np.linalg.eigh(laplacian)
    if not rounding <= MAX_ERROR * spectrum[1]:
        return None
    spectrum[0], vectors[:, :1] = 0, sqrt_mass / np.linalg.norm(sqrt_mass)
    values, errors = spectrum.tolist(), np.zeros(min(k, len(spectrum)))
    first = 1
    while first < len(errors):
        last = first + 1
        while last < len(values) and values[last] - values[last - 1] <= TIE_RTOL * values[last]:
            last += 1
        errors[first:last] = (rounding + values[last - 1] - values[first]) / values[first]
        if last > first + 1:
            projector = vectors[:, first:last] @ vectors[:, first:last].T
            for column in range(first, min(last, len(errors))):
                pivot = _find_pivots(projector.diagonal())
                vectors[:, column] = projector[pivot] / projector[pivot, pivot] ** 0.5
                projector -= np.outer(vectors[:, column], vectors[:, column])
        first = last
    vectors = vectors[:, : len(errors)]
    vectors *= np.sign(vectors[_find_pivots(vectors**2), np.arange(len(errors))])
    return (spectrum[: len(errors)], vectors, errors, sqrt_mass) if errors.max() <= rtol else None


def _find_pivots(diagonal: np.ndarray) -> np.ndarray:
    return (diagonal >= (1 - PIVOT_RTOL) * diagonal.max(0)).argmax(0)

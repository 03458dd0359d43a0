"""The levels of `sequential_multigrid`, in NumPy arrays, and CG on them."""

from typing import Any, NamedTuple, Self

import numpy as np

from torchflow.kernels._numba import graph_kernels
from torchflow.linalg._numba import gauss_seidel

MIN_ELIMINATED_FRACTION = 0.05  # of the nodes, with one or two edges
MAX_COARSE_FRACTION = 0.9  # of the nodes; a larger coarse level is not built
LEVEL_COST_DECAY = 0.5  # the cost of a level's visits, relative to the finer level's
type Arrays = tuple[np.ndarray, ...]


class Triangle(NamedTuple):
    """L + diag(shift), by the upper triangle of the adjacency matrix."""

    rows: Arrays  # indptr, indices, values
    sources: np.ndarray  # each entry's row
    shift: np.ndarray

    @classmethod
    def from_edges(cls, edges: Arrays, shift: np.ndarray, label: np.ndarray, count: int) -> Self:
        """Contract the nodes by `label`. Those with the label `count` are grounded."""
        size, indptr = len(edges[0]) + 1, np.zeros(count + 3, np.uint32)
        arrays = indptr, np.empty(size, np.uint32), np.empty(size), np.empty(size, np.uint32)
        shift = (
            np.bincount(label, shift, count + 1) if np.count_nonzero(shift) else np.zeros(count + 1)
        )
        slots = np.zeros(count, np.uint32)
        size = gauss_seidel.contract_edges(edges, label, shift, arrays, slots)
        indices, values, sources = (each[:size] for each in arrays[1:])
        return cls((indptr[: count + 1], indices, values), sources, shift[:count])

    def get_edges(self, first_row: int = 0) -> Arrays:
        indptr, indices, values = self.rows
        first = indptr[first_row]
        return self.sources[first:], indices[first:], values[first:]


class Level(NamedTuple):
    """A matrix whose first `core` nodes are eliminated exactly, with the fill among its edges."""

    matrix: Triangle
    core: int
    degree: np.ndarray  # the sum of each node's weights, at its elimination or in the core
    label: np.ndarray  # the node here of each finer node, or the node count if it has none

    @classmethod
    def from_matrix(cls, matrix: Triangle, label: np.ndarray) -> Self:
        size, core, indptr = len(matrix.shift), 0, matrix.rows[0]
        edge_counts = indptr[1:] - indptr[:-1]
        gauss_seidel.count_degrees(matrix.get_edges(), edge_counts)
        if np.count_nonzero(edge_counts - 1 < 2) > MIN_ELIMINATED_FRACTION * size:
            edges = tuple(
                np.append(each, np.empty(size, each.dtype)) for each in matrix.get_edges()
            )
            shift, rank = matrix.shift.copy(), np.full(size + 1, size, np.uint32)
            core, edge_count = gauss_seidel.eliminate_nodes(
                edges, len(matrix.sources), shift, np.zeros((size, 3), np.int64), rank[:size]
            )
            edges = tuple(each[:edge_count] for each in edges)
            matrix, label = Triangle.from_edges(edges, shift, rank[:size], size), rank.take(label)
        degree = np.zeros(size)
        gauss_seidel.sum_weights(matrix.rows, core, degree)
        return cls(matrix, core, degree, label)

    def count_operations(self) -> int:
        """Return the relative cost of a sweep over the core."""
        return len(self.matrix.get_edges(self.core)[0]) + 3 * (len(self.degree) - self.core) + 20

    def build_coarse_level(self) -> "Level | None":
        """Return the level of the core's aggregates, as `Backend.find_aggregates` forms them."""
        matrix, size = self.matrix, len(self.degree)
        excluded = matrix.shift >= self.degree  # smoothing alone converges there
        excluded[: self.core] = True
        forest = parent, _ = np.empty(size, np.uint32), np.zeros(size, np.bool_)
        gauss_seidel.select_parents(
            matrix.rows, self.core, excluded, np.zeros(size, np.int64), forest
        )
        label = np.empty(size, np.uint32)
        graph_kernels.find_roots.bind(np.array([[0, size]], np.uint64), (*forest, label), ())()
        count = graph_kernels.number_roots(excluded, parent, label)
        if not 0 < count < MAX_COARSE_FRACTION * (size - self.core):
            return None
        coarse = Triangle.from_edges(matrix.get_edges(self.core), matrix.shift, label, count)
        return Level.from_matrix(coarse, label)


class Hierarchy(NamedTuple):
    """The levels as one block-diagonal matrix: the arguments of `gauss_seidel.run_iteration`."""

    rows: Arrays
    inverse: np.ndarray  # of the diagonal, or 0 where that is 0
    parent: np.ndarray
    levels: np.ndarray

    @classmethod
    def from_levels(cls, levels: list[Level]) -> Self:
        node_count = sum(len(level.degree) for level in levels)
        fields: list[Any] = []
        table, first, entry_count, visits = [], 0, 0, 1
        budget = levels[0].count_operations()
        for depth, (matrix, core, degree, label) in enumerate(levels):
            # As in `cg.py`, a level gets a second step where that is cheap.
            step_count = 1 + (
                2 * visits * levels[depth].count_operations() <= budget * LEVEL_COST_DECAY**depth
            )
            table.append((first, first + core, step_count))
            indptr, indices, values = matrix.rows
            parent = (
                np.where(label < len(degree), label + first, node_count) if depth else label[:0]
            )
            rows = indptr[bool(depth) :] + entry_count, indices + first, values
            fields.append((*rows, degree + matrix.shift, parent))
            first, entry_count = first + len(degree), entry_count + len(values)
            visits *= step_count
        indptr, indices, values, diagonal, parent = map(np.concatenate, zip(*fields, strict=True))
        inverse = np.reciprocal(diagonal, out=diagonal, where=diagonal > 0)
        return cls((indptr, indices, values), inverse, parent, np.array([*table, (first, 0, 0)]))


class SequentialCG:
    """Flexible CG from x = 0, for a right-hand side `b` in the node order of the first level.

    Attributes:
        error: the estimate of x's error on the core, before the last step.
    """

    def __init__(self, hierarchy: Hierarchy, label: np.ndarray, b: np.ndarray) -> None:
        self._hierarchy, self._label = hierarchy, label
        self._block = np.zeros((6, len(hierarchy.inverse) + 1))
        self._state = np.zeros((len(hierarchy.levels), 2))
        self._eliminated = *hierarchy[:2], 0, int(hierarchy.levels[0, gauss_seidel.CORE])
        if self._eliminated[-1]:
            self._block[0][label] = b
            gauss_seidel.substitute_forward(*self._eliminated, self._block[0])
        else:
            self._block[0, : len(b)] = b

    def run_iteration(self) -> tuple[float, float, float]:
        """Return the squared norms of the residual, of the estimated error and of x on the core."""
        return gauss_seidel.run_iteration(*self._hierarchy, self._block, self._state)

    def compute_solution(self) -> tuple[np.ndarray, np.ndarray]:
        """Return x, and the estimate of its error on the core before the last step."""
        r, x, error = self._block[:3]
        if not self._eliminated[-1]:
            return x[: len(self._label)], error[: len(self._label)]
        gauss_seidel.substitute_backward(*self._eliminated, r, x)
        return x.take(self._label), error.take(self._label)

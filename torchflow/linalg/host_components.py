"""Sums over connected components in NumPy, whose calls cost far less than torch's."""

from typing import Any

import numpy as np

SAFE_RANGE = 1e-60, 1e60  # of weights and of |b|, within which no square leaves float64


class HostComponents:
    """The components of a graph, given each node's `label`. Node data is (n,) or (n, k).

    A sum has a row for each component. One component needs no `label`.
    """

    def __init__(self, label: Any, count: int, shift: np.ndarray) -> None:
        self.label, self.count = label, count
        self.sizes = np.bincount(label) if count > 1 else np.array([len(shift)])
        self.is_singular = self.sum_nodes(shift) == 0
        self._divisors = np.where(self.is_singular, self.sizes, np.inf)

    def sum_nodes(self, values: np.ndarray) -> np.ndarray:
        if self.count == 1:
            return np.add.reduce(values, keepdims=True)
        if values.ndim == 1:
            return np.bincount(self.label, values)
        return np.stack([self.sum_nodes(column) for column in values.T], 1)

    def compute_norms(self, values: np.ndarray) -> np.ndarray:
        return np.sqrt(self.sum_nodes(values * values))

    def broadcast_to_nodes(self, values: np.ndarray) -> np.ndarray:
        """Return each node's row of `values`, or a single row that broadcasts."""
        return values if self.count == 1 else values.take(self.label, 0)

    def subtract_means(self, values: np.ndarray) -> np.ndarray:
        """Return `values` less their mean on each component that has no shift."""
        return values - self.broadcast_to_nodes((self.sum_nodes(values).T / self._divisors).T)

"""Resistances in small components: the compiled form of `PaddedBatch.compute_resistances`.

A node with fractions s_k of its degree d is replaced by edges between its neighbours. In reverse
order, R(i, j) = 1 / d + Σ s_k R(k, j) - Σ s_k s_l R(k, l) / 2. No term is much larger than the
result, so it is accurate at any weight ratio.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchflow.jit.compilation import compile_serial
from torchflow.jit.openmp import ParallelKernel
from torchflow.kernels._numba.backend import NumbaBackend
from torchflow.kernels._numba.launch import as_arrays, bind_kernel, split_by_cost
from torchflow.kernels.segments import Segments
from torchflow.kernels.sparse_types import Csr

MAX_NODES = 256  # of a component
INTERRUPT_CHECK_INTERVAL = 2**16  # in nodes


def compute_small_resistances(
    matrix: Csr, edge: Tensor, components: Segments, out: Tensor
) -> Tensor | None:
    """Write edge resistances to `out`. Return a node of each skipped component, or None."""
    groups = NumbaBackend().group_items(*components)
    offsets = groups.indptr.numpy()
    arguments = as_arrays((matrix, edge, (groups.indptr, groups.members, groups.label), out))
    slot = np.empty(matrix.num_rows, np.uint32)
    starts = offsets.searchsorted(np.arange(0, matrix.num_rows, INTERRUPT_CHECK_INTERVAL)).tolist()
    for first, last in pairwise([*starts, groups.count]):
        costs = 32 * (offsets[first : last + 1] - offsets[first]).astype(np.int64)
        ranges = split_by_cost(last - first, costs.item, matrix)
        bind_kernel(_compute_resistances, ranges, *arguments, slot, first)()
    large_starts = offsets[:-1][np.diff(offsets) > MAX_NODES]
    return groups.members[torch.from_numpy(large_starts)].long() if len(large_starts) else None


@ParallelKernel
def _compute_resistances(
    matrix: Any, edge: Any, groups: Any, out: Any, slot: Any, first: int, start: int, stop: int
) -> None:
    (indptr, indices, values), (offsets, members, label) = matrix, groups
    buffer, degree = np.empty(2 * MAX_NODES**2), np.empty(MAX_NODES)
    for component in range(first + np.int64(start), first + np.int64(stop)):
        nodes = members[offsets[component] : offsets[component + 1]]
        size = len(nodes)
        for node in nodes:
            for entry in range(indptr[node], indptr[node + 1]):
                if label[indices[entry]] != component:
                    out[edge[entry]] = np.inf
        if size > MAX_NODES:
            continue
        weight = buffer[: size * size].reshape(size, size)
        resistance = buffer[size * size : 2 * size * size].reshape(size, size)
        weight[:] = 0
        for i, node in enumerate(nodes):
            slot[node] = i
            for entry in range(indptr[node], indptr[node + 1]):
                if values[entry] and indices[entry] < node:
                    weight[i, slot[indices[entry]]] += values[entry]
        _eliminate_nodes(weight, degree)
        _back_substitute(weight, degree, resistance)
        for i, node in enumerate(nodes):
            for entry in range(indptr[node], indptr[node + 1]):
                if label[indices[entry]] == component:
                    out[edge[entry]] = resistance[i, slot[indices[entry]]]


@compile_serial
def _eliminate_nodes(weight: Any, degree: Any) -> None:
    """Eliminate from the last node, and store the fractions in the lower triangle of `weight`."""
    for i in range(len(weight) - 1, 0, -1):
        row, total = weight[i], 0.0
        for k in range(i):
            total += row[k]
        degree[i] = total
        for k in range(i - 1, -1, -1):
            if row[k]:
                row[k] = fraction = row[k] / total
                target = weight[k]
                for j in range(k):
                    target[j] += fraction * row[j]


@compile_serial
def _back_substitute(fractions: Any, degree: Any, resistance: Any) -> None:
    resistance[0, 0] = 0
    for i in range(1, len(fractions)):
        row, offset = resistance[i], 1 / degree[i]
        row[: i + 1] = 0
        for k in range(i):
            if fractions[i, k]:
                fraction, source = fractions[i, k], resistance[k]
                for j in range(i):
                    row[j] += fraction * source[j]
        for k in range(i):
            offset -= fractions[i, k] * row[k] / 2
        for j in range(i):
            row[j] = resistance[j, i] = row[j] + offset

"""The effective resistances on the pattern of a Cholesky factor, in the factor's own memory.

The shifts are edges to one more node, the ground. If node p has the pivot d and the fractions s of
it on its front, then R(p, j) = 1 / d + Σ s_k R(k, j) - Σ s_k s_l R(k, l) / 2. No term is much
larger than the result, so unlike the inverse's entries, these are accurate at any weight ratio.
"""

from typing import Any

import numpy as np

from torchflow.jit.openmp import ParallelKernel
from torchflow.jit.simd import create_zero, view_columns
from torchflow.linalg.direct._numba.cholesky import LANES, ONE, SIMD_WIDTH, get_panel

Array = Any


@ParallelKernel
def convert_panels(
    pattern: Any,
    structure: Any,
    factorization: Any,
    phase_mask: Any,
    edge_resistance: Array,
    column: Array,
    table: Array,
    fractions: Array,
    first: int,
    stop: int,
) -> None:
    """Replace the panels' weights to their fronts and to the ground by resistances, last first.

    `table` gets the resistances within one front, and `fractions` the panel's rows. In both, the
    ground is the last column.
    """
    indptr, indices, edge = pattern
    permutation, inverse_permutation, panel_index = structure[:3]
    factor, ground, inverse_pivot = factorization
    is_deferred, is_deferred_phase = phase_mask
    for panel in range(np.int64(stop) - 1, np.int64(first) - 1, -1):
        start, count, front, origin = get_panel(structure, panel)
        if is_deferred[start] != is_deferred_phase:
            continue
        size, target = front.size, -1
        stride = size + SIMD_WIDTH  # the last strip may extend beyond the ground
        target_start, target_front, target_origin = start, front, origin
        for j in range(count, size):
            p = np.int64(front[j])
            if panel_index[p] != target:
                target, cursor = np.int64(panel_index[p]), 0
                target_start, _, target_front, target_origin = get_panel(structure, target)
                for k in range(j, size):
                    while target_front[cursor] != front[k]:
                        cursor += 1
                    column[front[k]] = cursor
            row = target_origin + (p - target_start) * target_front.size
            for k in range(j + 1, size):
                resistance = factor[np.uint64(row + column[front[k]])]
                table[np.uint64(j * stride + k)] = table[np.uint64(k * stride + j)] = resistance
            table[j * stride + j] = 0
            table[j * stride + size] = table[size * stride + j] = ground[p]
        table[size * stride + size] = 0
        for i in range(count):
            for k in range(i + 1, size):
                weight = factor[np.uint64(origin + i * size + k)]
                fractions[np.uint64(i * stride + k)] = weight * inverse_pivot[start + i]
            fractions[i * stride + size] = ground[start + i] * inverse_pivot[start + i]

        # The terms from beyond the panel, by strips of columns that stay in the cache.
        for k in range(count, size + 1, SIMD_WIDTH):
            strip = view_columns(table, LANES, k, stride)
            for i in range(count):
                total, row_fractions = create_zero(strip), fractions[i * stride :]
                for j in range(np.uint64(count), np.uint64(size + 1)):
                    total += row_fractions[j] * strip[j]
                strip[i] = total

        for k in range(size):
            column[front[k]] = k
        for i in range(count - 1, -1, -1):
            row_fractions, means = fractions[i * stride :], table[i * stride :]
            for j in range(i + 1, count):
                other, mean, fraction = table[j * stride :], 0.0, row_fractions[j]
                for k in range(np.uint64(count), np.uint64(size + 1)):
                    means[k] += fraction * other[k]
                for k in range(np.uint64(i + 1), np.uint64(size + 1)):
                    mean += row_fractions[k] * other[k]
                means[j] = mean
            offset = inverse_pivot[start + i]
            for k in range(np.uint64(i + 1), np.uint64(size + 1)):
                offset -= row_fractions[k] * means[k] / 2
            for k in range(np.uint64(i + 1), np.uint64(size)):
                means[k] += offset
                factor[np.uint64(origin + i * size) + k] = means[k]
            means[size] += offset
            means[i], ground[start + i] = 0, means[size]
            for j in range(i + 1, count):
                table[j * stride + i] = means[j]
            node = permutation[start + i]
            for entry in range(indptr[node], indptr[node + ONE]):
                neighbor = inverse_permutation[indices[entry]]
                if neighbor > start + i:
                    edge_resistance[edge[entry]] = means[column[neighbor]]

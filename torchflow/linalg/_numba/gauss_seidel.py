"""The kernels of `sequential_multigrid`, on the upper triangle of an adjacency matrix.

`rows` is (indptr, indices, values), and `edges` is (u, v, weight). With A = D - L - U, a cycle and
its product with A take five passes over the triangle (Eisenstat's trick). The sweeps over the rows
of eliminated nodes are the forward and back substitutions.
"""

import math
from typing import Any

import numpy as np

from torchflow.jit.compilation import compile_sparse_kernel, define_subroutine
from torchflow.jit.simd import add_in_any_order, multiply_add
from torchflow.kernels._numba.graph_kernels import compute_strength_key
from torchflow.linalg.cg import MAX_STEP

Array = Any
ONE = np.uint64(1)
FIRST, CORE, STEP_COUNT = range(3)  # a level's first node, first kept node, and steps per visit


@compile_sparse_kernel
def contract_edges(edges: Any, label: Array, shift: Array, rows: Any, slots: Array) -> int:
    """Fill `rows` with the merged edges between labels, and return their count.

    The last label is the ground, whose edges are added to `shift`. `rows[0]` and `slots` are zeros,
    and `rows[3]` gets each entry's row.
    """
    (u, v, weight), (indptr, indices, values, sources) = edges, rows
    ground = np.uint64(shift.size - 1)
    for edge in range(np.uint64(u.size)):
        i, j = label[u[edge]], label[v[edge]]
        indptr[min(i, j) + np.uint64(2)] += (i != j) & (weight[edge] != 0)
    for i in range(ground):
        indptr[i + np.uint64(2)] += indptr[i + ONE]
    for edge in range(np.uint64(u.size)):
        i, j = label[u[edge]], label[v[edge]]
        row, is_entry = min(i, j) + ONE, (i != j) & (weight[edge] != 0)
        entry = np.uint64(indptr[row]) if is_entry else np.uint64(u.size)  # a spare, not a branch
        indices[entry], values[entry] = max(i, j), weight[edge]
        indptr[row] += is_entry
    count = start = np.uint64(0)
    for i in range(ground):
        first, stop = count, np.uint64(indptr[i + ONE])
        for entry in range(start, stop):
            j, value = indices[entry], values[entry]
            if j == ground:
                shift[i] += value
                continue
            slot = slots[j] - ONE if slots[j] > first else count
            values[count], indices[count], sources[count] = 0, j, i
            values[slot] += value
            slots[j], count = slot + ONE, count + np.uint64(slot == count)
        indptr[i + ONE], start = count, stop
    return count


@compile_sparse_kernel
def count_degrees(edges: Any, degree: Array) -> None:
    u, v, _ = edges
    for edge in range(np.uint64(u.size)):
        degree[v[edge]] += 1


@define_subroutine
def _link_edge(incidence: Array, node: int, edge: int, sign: int) -> None:
    incidence[node, 0] += sign
    incidence[node, 1] += sign * edge
    incidence[node, 2] += sign * edge * edge


@compile_sparse_kernel
def eliminate_nodes(
    edges: Any, edge_count: int, shift: Array, incidence: Array, rank: Array
) -> tuple[int, int]:
    """Eliminate nodes with one or two edges, append the fill edges, and `rank` those nodes first.

    The zeros of `incidence` get each node's count, sum and sum of squares of edge indices, which
    determine up to two edges. Return the counts of the eliminated nodes and of all edges.
    """
    (u, v, weight), step = edges, 0
    for edge in range(edge_count):
        _link_edge(incidence, u[edge], edge, 1)
        _link_edge(incidence, v[edge], edge, 1)
    for start in range(np.uint64(rank.size)):
        node = np.uint32(start)
        while 0 < incidence[node, 0] <= 2:
            degree, total = incidence[node, 0], incidence[node, 1]
            difference = np.int64(math.sqrt(2 * incidence[node, 2] - total * total))
            first = (total + difference) >> 1
            second = first if degree == 1 else total - first
            i, j = np.uint32(u[first] ^ v[first] ^ node), np.uint32(u[second] ^ v[second] ^ node)
            first_weight, second_weight = weight[first], weight[second] * (degree - 1)
            inverse_pivot = 1 / (first_weight + second_weight + shift[node])
            shift[i] += first_weight * inverse_pivot * shift[node]
            shift[j] += second_weight * inverse_pivot * shift[node]
            _link_edge(incidence, i, first, -1)
            _link_edge(incidence, j, second, 1 - degree)
            if i != j:
                u[edge_count], v[edge_count] = i, j
                weight[edge_count] = first_weight * inverse_pivot * second_weight
                _link_edge(incidence, i, edge_count, 1)
                _link_edge(incidence, j, edge_count, 1)
                edge_count += 1
            incidence[node, 0], rank[node], step = -1, step, step + 1
            node = i if i < start else node  # the scan has passed it
    cursor = step
    for node in range(np.uint64(rank.size)):
        if incidence[node, 0] >= 0:
            rank[node], cursor = cursor, cursor + 1
    return step, edge_count


@compile_sparse_kernel
def sum_weights(rows: Any, core: int, degree: Array) -> None:
    """Add to `degree` the weights that each node has when it is eliminated, or in the core."""
    indptr, indices, values = rows
    for i in range(np.uint64(degree.size)):
        total, is_kept = 0.0, i >= np.uint64(core)
        for entry in range(indptr[i], indptr[i + ONE]):
            total += values[entry]
            degree[indices[entry]] += values[entry] * is_kept
        degree[i] += total


@compile_sparse_kernel
def select_parents(rows: Any, core: int, excluded: Array, keys: Array, forest: Any) -> None:
    """Do what `select_heaviest_neighbors` does, for the nodes from `core` on. `keys` is zeros."""
    (indptr, indices, values), (parent, has_child) = rows, forest
    for i in range(np.uint64(parent.size)):
        best = max(keys[i], np.int64(i))
        for entry in range(indptr[i], indptr[i + np.uint64(i >= np.uint64(core))]):
            j = indices[entry]
            key = compute_strength_key(np.int64(i), np.int64(j), values[entry])
            best, keys[j] = max(best, key | j), max(keys[j], key | np.int64(i))
        chosen = np.uint64(best & 0xFFFFFFFF)
        parent[i] = i if excluded[i] | excluded[chosen] else chosen
        has_child[parent[i]] = True


@compile_sparse_kernel
def subtract_product(rows: Any, shift: Array, x: Array, out: Array) -> None:
    """Subtract A x from `out`, with the differences taken first."""
    indptr, indices, values = rows
    for i in range(np.uint64(x.size)):
        x_i, total = x[i], shift[i] * x[i]
        for entry in range(indptr[i], indptr[i + ONE]):
            current = values[entry] * (x_i - x[indices[entry]])
            out[indices[entry]] += current
            total += current
        out[i] -= total


@define_subroutine
def _gather_row(rows: Any, i: int, x: Array, total: float) -> float:
    indptr, indices, values = rows
    for entry in range(indptr[i], indptr[i + ONE]):
        total = multiply_add(values[entry], x[indices[entry]], total)
    return total


@define_subroutine
def _scatter_row(rows: Any, i: int, factor: float, out: Array) -> None:
    indptr, indices, values = rows
    for entry in range(indptr[i], indptr[i + ONE]):
        out[indices[entry]] = multiply_add(values[entry], factor, out[indices[entry]])


@compile_sparse_kernel
def substitute_forward(rows: Any, inverse: Array, first: int, stop: int, r: Array) -> None:
    for i in range(np.uint64(first), np.uint64(stop)):
        _scatter_row(rows, i, inverse[i] * r[i], r)


@compile_sparse_kernel
def substitute_backward(
    rows: Any, inverse: Array, first: int, stop: int, r: Array, x: Array
) -> None:
    for offset in range(np.uint64(stop - first)):
        i = np.uint64(stop) - ONE - offset
        x[i] = inverse[i] * _gather_row(rows, i, x, r[i])


@define_subroutine
def _take_step(
    vectors: Any, first: int, stop: int, previous_curvature: float
) -> tuple[float, float, float, float]:
    """Take a step of flexible CG along z, whose product is t. Return p·Ap, r·r, z·z and x·x."""
    r, x, z, t, p, q = vectors
    zt = zr = zq = zz = rr = xx = 0.0
    for i in range(first, stop):
        zt, zr = add_in_any_order(zt, z[i] * t[i]), add_in_any_order(zr, z[i] * r[i])
        zq, zz = add_in_any_order(zq, z[i] * q[i]), add_in_any_order(zz, z[i] * z[i])
    beta = -zq / previous_curvature if previous_curvature > 0 else 0.0
    curvature = zt + beta * zq
    alpha = max(-MAX_STEP, min(zr / curvature, MAX_STEP)) if curvature > 0 else 0.0
    for i in range(first, stop):
        p[i] = p_i = z[i] + beta * p[i]
        x[i] = x_i = x[i] + alpha * p_i
        xx = add_in_any_order(xx, x_i * x_i)
    for i in range(first, stop):
        q[i] = q_i = t[i] + beta * q[i]
        r[i] = r_i = r[i] - alpha * q_i
        rr = add_in_any_order(rr, r_i * r_i)
    return curvature, rr, zz, xx


@compile_sparse_kernel
def run_iteration(
    rows: Any, inverse: Array, parent: Array, levels: Array, block: Array, state: Array
) -> tuple[float, float, float]:
    """Run a K-cycle and a step of CG on the first level's core, and return r·r, z·z and x·x.

    The rows of `block` are r, x, z, t, p and q, on the nodes of all levels and a last one that is
    the `parent` of excluded nodes. `state` has each level's last p·Ap and its remaining steps.
    """
    vectors = r, x, z, t, _, _ = block[0], block[1], block[2], block[3], block[4], block[5]
    level, is_descending, last_level = 0, True, len(levels) - 2
    while True:
        core, stop = np.uint64(levels[level, CORE]), np.uint64(levels[level + 1, FIRST])
        if is_descending:
            for i in range(core, stop):
                t[i] = r[i]
            for i in range(core, stop):
                z[i] = z_i = inverse[i] * t[i]
                _scatter_row(rows, i, z_i, t)
            if level < last_level:
                level += 1
                for i in range(stop, np.uint64(levels[level + 1, FIRST])):
                    r[i] = x[i] = 0
                for i in range(core, stop):
                    r[parent[i]] += _gather_row(rows, i, z, 0.0)
                substitute_forward(rows, inverse, levels[level, FIRST], levels[level, CORE], r)
                state[level, 0], state[level, 1] = 0, levels[level, STEP_COUNT]
                continue
        else:
            for i in range(core, stop):
                _scatter_row(rows, i, x[parent[i]], t)
        for offset in range(stop - core):
            i = stop - ONE - offset
            z[i] = z_i = inverse[i] * _gather_row(rows, i, z, t[i])
            _scatter_row(rows, i, -z_i, t)
        state[level, 0], rr, zz, xx = _take_step(vectors, core, stop, state[level, 0])
        if not level:
            return rr, zz, xx
        state[level, 1] -= 1
        is_descending = state[level, 1] > 0
        if not is_descending:
            substitute_backward(rows, inverse, levels[level, FIRST], levels[level, CORE], r, x)
            level -= 1

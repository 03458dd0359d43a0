"""Grouping, components, aggregation and contraction. Indices are unsigned, as in `products`."""

from typing import Any

import numpy as np

from torchflow.jit.compilation import compile_serial, compile_sparse_kernel, define_subroutine
from torchflow.jit.openmp import SparseKernel
from torchflow.kernels.backend import HASH_FIRST, HASH_SECOND, JUMPS, NOISE

Array = Any
ONE = np.uint64(1)


@SparseKernel
def gather_values(values: Array, index: Array, out: Array, start: int, stop: int) -> None:
    for i in range(start, stop):
        out[i] = values[index[i]]


@SparseKernel
def bound_ratios(new: Array, old: Array, out: Array, start: int, stop: int) -> None:
    """Compare the ratios' bits, which are in the same order, so that LLVM vectorises the loop."""
    low, high = np.int64(2**63 - 1), np.int64(0)
    for i in range(start, stop):
        ratio = new[i] / old[i]
        bits = np.float64(abs(ratio) if ratio == ratio else 1.0).view(np.int64)
        low, high = min(low, bits), max(high, bits)
    out[0], out[1] = np.int64(low).view(np.float64), np.int64(high).view(np.float64)


@compile_sparse_kernel
def sort_by_label(label: Array, offsets: Array, members: Array) -> None:
    """Sort items by counting. `offsets` is count + 3 zeros, and then starts with indptr."""
    for part in label:
        offsets[part + np.uint64(2)] += 1
    for i in range(1, offsets.size):
        offsets[i] += offsets[i - 1]
    for item in range(label.size):
        slot = label[item] + ONE
        members[offsets[slot]] = item
        offsets[slot] += 1


@SparseKernel
def count_endpoints(u: Array, v: Array, counts: Array, start: int, stop: int) -> None:
    for edge in range(start, stop):
        if u[edge] != v[edge]:
            counts[u[edge]] += 1
            counts[v[edge]] += 1


@compile_sparse_kernel
def convert_to_cursors(counts: Array, indptr: Array) -> None:
    """Replace each thread's count of a node's entries by the index of the first."""
    total = 0
    for node in range(counts.shape[1]):
        indptr[node] = total
        for thread in range(counts.shape[0]):
            counts[thread, node], total = total, total + counts[thread, node]
    indptr[-1] = total


@SparseKernel
def scatter_endpoints(
    u: Array, v: Array, indices: Array, edges: Array, cursor: Array, start: int, stop: int
) -> None:
    for edge in range(start, stop):
        i, j = u[edge], v[edge]
        if i != j:
            slot_i, slot_j = cursor[i], cursor[j]
            cursor[i], cursor[j] = slot_i + ONE, slot_j + ONE
            indices[slot_i], indices[slot_j] = j, i
            edges[slot_i] = edges[slot_j] = edge


@SparseKernel
def sum_rows(matrix: Any, out: Array, start: int, stop: int) -> None:
    indptr, _, values = matrix
    for i in range(start, stop):
        total = 0.0
        for entry in range(indptr[i], indptr[i + ONE]):
            total += values[entry]
        out[i] = total


@compile_sparse_kernel
def label_components(matrix: Any, label: Array) -> int:
    """Label components by union-find, with the lower node as the parent. Return their count."""
    indptr, indices, values = matrix
    for i in range(np.uint64(label.size)):
        root = np.uint32(i)
        label[i] = root
        for entry in range(indptr[i], indptr[i + ONE]):
            j = indices[entry]
            if j < i and label[j] != root and values[entry] != 0:
                j = find_root(label, j)
                label[max(root, j)] = root = min(root, j)
    return _number_trees(label)


@compile_sparse_kernel
def label_edge_components(u: Array, v: Array, weight: Array, label: Array) -> int:
    """`label_components` for a list of edges."""
    for i in range(label.size):
        label[i] = i
    for edge in range(u.size):
        i, j = label[u[edge]], label[v[edge]]
        if i != j and weight[edge] != 0:
            i, j = find_root(label, i), find_root(label, j)
            label[max(i, j)] = label[u[edge]] = label[v[edge]] = min(i, j)
    return _number_trees(label)


@define_subroutine
def find_root(parent: Array, node: Any) -> Any:
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@define_subroutine
def _number_trees(label: Array) -> int:
    """Replace each parent, which is at most its child, by its root's rank. Return the count."""
    count = 0
    for i in range(np.uint64(label.size)):
        if label[i] == i:
            label[i] = count
            count += 1
        else:
            label[i] = label[label[i]]
    return count


@define_subroutine
def compute_strength_key(i: int, j: int, weight: float) -> int:
    """Return the upper 32 bits of `weight` times a symmetric hash, which breaks ties."""
    mixed = ((i * HASH_FIRST) ^ (j * HASH_FIRST)) & 0xFFFFFFFF
    mixed = ((mixed ^ (mixed >> 15)) * HASH_SECOND) & 0xFFFFFFFF
    return np.float64(weight * (1 + NOISE * (mixed >> 16))).view(np.int64) >> 32 << 32


@SparseKernel
def select_heaviest_neighbors(
    matrix: Any, excluded: Array, parent: Array, has_child: Array, start: int, stop: int
) -> None:
    indptr, indices, values = matrix
    for i in range(start, stop):
        best = np.int64(i)
        for entry in range(indptr[i], indptr[i + ONE]):
            j = np.int64(indices[entry])
            best = max(best, compute_strength_key(np.int64(i), j, values[entry]) | j)
        chosen = np.uint64(best & 0xFFFFFFFF)
        parent[i] = i if excluded[i] | excluded[chosen] else chosen
        has_child[parent[i]] = True


@SparseKernel
def find_roots(parent: Array, has_child: Array, root: Array, start: int, stop: int) -> None:
    for i in range(start, stop):
        node = i
        for _ in range(2**JUMPS):  # climb to within two steps of the central pair
            first_parent, second_parent = parent[node], parent[parent[node]]
            if parent[parent[second_parent]] == second_parent:
                break
            node = first_parent
        splits = has_child[node] & (parent[second_parent] != first_parent)
        root[i] = node if splits else min(second_parent, parent[second_parent])


@compile_sparse_kernel
def number_roots(excluded: Array, rank: Array, root: Array) -> int:
    """Replace each root by its rank among the roots."""
    rank[:] = 0
    for i in range(root.size):
        rank[root[i]] = not excluded[i]
    count = 0
    for i in range(root.size):
        rank[i], count = count, count + rank[i]
    for i in range(root.size):
        root[i] = count if excluded[i] else rank[root[i]]
    return count


@compile_sparse_kernel
def count_prefix_entries(indptr: Array, members: Array, out: Array) -> None:
    out[0] = total = 0
    for member in range(members.size):
        i = members[member]
        total += np.int64(indptr[i + ONE]) - np.int64(indptr[i])
        out[member + 1] = total


@SparseKernel
def contract_rows(
    matrix: Any,
    parts: Any,
    scale: Any,
    lengths: Array,
    excluded_weight: Array,
    slot_of_part: Array,
    columns: Array,
    sums: Array,
    start: int,
    stop: int,
) -> None:
    """Contract by Gustavson's method, into the thread's `columns` and `sums` from slot 2 on.

    Slots 0 and 1 collect the weight within the part and to excluded nodes, which avoids branches.
    """
    indptr, indices, values = matrix
    offsets, members, label = parts
    next_slot, excluded_label = np.uint32(2), slot_of_part.size - 1
    slot_of_part[:] = 0
    for part in range(start, stop):
        first_slot = next_slot
        sums[1] = 0
        for member in range(offsets[part], offsets[part + ONE]):
            i = members[member]
            for entry in range(indptr[i], indptr[i + ONE]):
                j, weight = indices[entry], values[entry]
                if scale is not None:
                    weight *= scale[i] * scale[j]
                other = label[j]
                sums[next_slot] = 0
                slot = slot_of_part[other] if slot_of_part[other] >= first_slot else next_slot
                slot = np.uint32(0) if other == part else slot
                slot = np.uint32(1) if other == excluded_label else slot
                slot_of_part[other], columns[slot] = slot, other
                sums[slot] += weight
                next_slot = np.uint32(next_slot + np.uint32(slot == next_slot))
        lengths[part], excluded_weight[part] = next_slot - first_slot, sums[1]


@compile_serial
def map_contraction(matrix: Any, parts: Any, coarse: Any, scatter_map: Any) -> None:
    """List by part each entry that leaves it, and that entry's slot in the `coarse` pattern.

    After the coarse entries comes one slot per part, for its weight to excluded nodes.
    """
    (indptr, indices), (offsets, members, label) = matrix, parts
    (coarse_indptr, coarse_indices), (bounds, entries, slots) = coarse, scatter_map
    slot_of_part = np.empty(offsets.size, np.uint32)
    bounds[0] = cursor = np.uint64(0)
    for part in range(np.uint64(offsets.size - 1)):
        for slot in range(coarse_indptr[part], coarse_indptr[part + ONE]):
            slot_of_part[coarse_indices[slot]] = slot
        slot_of_part[-1] = coarse_indices.size + np.int64(part)
        for member in range(offsets[part], offsets[part + ONE]):
            i = members[member]
            for entry in range(indptr[i], indptr[i + ONE]):
                other = label[indices[entry]]
                entries[cursor], slots[cursor] = entry, slot_of_part[other]
                cursor += np.uint64(other != part)
        bounds[part + ONE] = cursor


@SparseKernel
def scatter_values(scatter_map: Any, values: Array, out: Array, start: int, stop: int) -> None:
    """Add the `values` that `map_contraction` lists for the parts to their slots in `out`."""
    bounds, entries, slots = scatter_map
    for k in range(bounds[start], bounds[stop]):
        out[slots[k]] += values[entries[k]]

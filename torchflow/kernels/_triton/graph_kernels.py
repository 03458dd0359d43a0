# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The Triton kernels of a setup: adjacency, components, aggregates and contraction.

A program takes BLOCK nodes or matrix entries, so hub rows need no special case. Where an output
has several writers, they store one constant or use an integer minimum, maximum or sum, and the
result does not depend on their order. `sizes` collects the counts that the host reads back.
"""

import inspect

import triton
import triton.language as tl

from torchflow.kernels import backend
from torchflow.kernels._triton.products import CHUNK_LENGTH, MAX_CHUNKS, MAX_ROW_LENGTH

HASH_FIRST, HASH_SECOND = tl.constexpr(backend.HASH_FIRST), tl.constexpr(backend.HASH_SECOND)
NOISE, MAX_DEPTH = tl.constexpr(backend.NOISE), tl.constexpr(2**backend.JUMPS)
DISCARD_SLOTS = tl.constexpr(4096)  # spread out, because atomic sums on one address serialise


def compile_kernel(function):
    """Compile `function` once for all sizes and alignments, which scattered accesses ignore."""
    names = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=names)


@triton.jit
def get_block(size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return index, index < size


@triton.jit
def _find_lower_bound(keys, key_count, value):
    """The index of the first of the sorted `keys` that is at least `value`."""
    low = tl.zeros_like(value).to(tl.int64)
    high, remaining = low + key_count, key_count
    while remaining > 0:
        middle, is_open = (low + high) >> 1, low < high
        is_below = tl.load(keys + middle, is_open, 0) < value
        low = tl.where(is_open & is_below, middle + 1, low)
        high = tl.where(is_open & ~is_below, middle, high)
        remaining = remaining >> 1
    return low


@triton.jit
def _store_chunk_counts(chunk_counts, total, row, length, inside):
    chunks = tl.where(
        inside & (length > MAX_ROW_LENGTH), tl.minimum(tl.cdiv(length, CHUNK_LENGTH), MAX_CHUNKS), 0
    )
    tl.store(chunk_counts + row, chunks.to(tl.int32), inside)
    tl.atomic_add(total, tl.sum(chunks.to(tl.int64), 0), sem="relaxed")


# Rows from sorted keys


@compile_kernel
def find_row_starts(
    keys, rank, indptr, chunk_counts, sizes, key_count, size,
    RANKED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The `size` offsets of the rows in the sorted `keys`; sizes = (last offset, chunks).

    If RANKED, the row is a key's high half, and `rank` counts the distinct keys up to each.
    """
    row, inside = get_block(size, BLOCK)
    shift: tl.constexpr = 32 if RANKED else 0
    start = _find_lower_bound(keys, key_count, row << shift)
    previous = _find_lower_bound(keys, key_count, (row - 1) << shift)
    if RANKED:
        start = tl.load(rank + start - 1, inside & (start > 0), 0).to(tl.int64)
        previous = tl.load(rank + previous - 1, inside & (previous > 0), 0).to(tl.int64)
    tl.store(indptr + row, start.to(tl.int32), inside)
    tl.store(sizes + row * 0, start, row == size - 1)
    _store_chunk_counts(chunk_counts, sizes + 1, row, start - previous, inside)


@compile_kernel
def count_chunks(indptr, chunk_counts, total, size, BLOCK: tl.constexpr):
    """chunk_counts[i] = the chunks of row i - 1, for the `size` offsets in `indptr`."""
    row, inside = get_block(size, BLOCK)
    length = tl.load(indptr + row, inside, 0) - tl.load(indptr + row - 1, inside & (row > 0), 0)
    _store_chunk_counts(chunk_counts, total, row, length, inside)


@compile_kernel
def list_chunks(indptr, chunk_indptr, bounds, key_count, size, BLOCK: tl.constexpr):
    """bounds[chunk] = (row, first entry, end), with a row's chunks of equal length."""
    chunk, inside = get_block(size, BLOCK)
    row = _find_lower_bound(chunk_indptr, key_count, chunk + 1) - 1
    first_chunk, first = tl.load(chunk_indptr + row, inside, 0), tl.load(indptr + row, inside, 0)
    count = tl.load(chunk_indptr + row + 1, inside, 1) - first_chunk
    length = (tl.load(indptr + row + 1, inside, 0) - first).to(tl.int64)
    tl.store(bounds + 3 * chunk, row, inside)
    tl.store(bounds + 3 * chunk + 1, first + length * (chunk - first_chunk) // count, inside)
    tl.store(bounds + 3 * chunk + 2, first + length * (chunk - first_chunk + 1) // count, inside)


# Adjacency. Arc 2e + s leaves the end edges[s, e], and `ends` is edges.flatten().


@compile_kernel
def list_arc_tails(ends, tails, count, size, BLOCK: tl.constexpr):
    """Each arc's tail, or the node `count` for a loop."""
    arc, inside = get_block(size, BLOCK)
    tail = tl.load(ends + (arc & 1) * (size // 2) + (arc >> 1), inside, 0)
    head = tl.load(ends + (1 - (arc & 1)) * (size // 2) + (arc >> 1), inside, 0)
    tl.store(tails + arc, tl.where(tail == head, count, tail).to(tl.int32), inside)


@compile_kernel
def gather_arcs(ends, order, tails, rows, indices, edge, count, size, BLOCK: tl.constexpr):
    """The entries for the arcs in `order`, of `count` edges, whose sorted tails are `tails`."""
    entry, inside = get_block(size, BLOCK)
    arc = tl.load(order + entry, inside, 0)
    head = tl.load(ends + (1 - (arc & 1)) * count + (arc >> 1), inside, 0)
    tl.store(rows + entry, tl.load(tails + entry, inside, 0).to(tl.int64), inside)
    tl.store(indices + entry, head.to(tl.int32), inside)
    tl.store(edge + entry, (arc >> 1).to(tl.int32), inside)


@compile_kernel
def walk_randomly(
    indptr, indices, draws, ends, entry_count, walk_count, count, size, BLOCK: tl.constexpr
):
    """`size` walks of `count` steps, in groups of `walk_count` that start at the same node."""
    walk, inside = get_block(size, BLOCK)
    first_draw = tl.load(draws + walk // walk_count * walk_count, inside, 0)
    node, step = tl.load(indices + first_draw % entry_count), 1
    while step <= count:
        first = tl.load(indptr + node)
        draw = tl.load(draws + step * size + walk, inside, 0)
        node = tl.load(indices + first + draw % (tl.load(indptr + node + 1) - first))
        step += 1
    tl.store(ends + walk, node, inside)


# Components, by concurrent union-find. A parent is in its node's component and only decreases.


@triton.jit
def _find_root(parent, node, active):
    """Follow the parents from `node`, and point each visited node at its grandparent."""
    ancestor = tl.where(active, tl.load(parent + node, active, 0, volatile=True), node)
    while tl.max((ancestor != node).to(tl.int32), 0) > 0:
        is_moving = ancestor != node
        grandparent = tl.where(
            is_moving, tl.load(parent + ancestor, is_moving, 0, volatile=True), ancestor
        )
        tl.atomic_min(parent + node, grandparent, grandparent != ancestor, sem="relaxed")
        node, ancestor = ancestor, grandparent
    return node


@compile_kernel
def merge_components(rows, indices, values, parent, size, BLOCK: tl.constexpr):
    entry, inside = get_block(size, BLOCK)
    high, low = tl.load(rows + entry, inside, 0).to(tl.int32), tl.load(indices + entry, inside, 0)
    active = (low < high) & (tl.load(values + entry, inside, 0) != 0)
    while tl.max(active.to(tl.int32), 0) > 0:
        first, second = _find_root(parent, high, active), _find_root(parent, low, active)
        high, low = tl.maximum(first, second), tl.minimum(first, second)
        active &= high != low
        # If `high` had got a parent meanwhile, that parent must still be merged with `low`.
        previous = tl.atomic_min(parent + high, low, active, sem="relaxed")
        active &= previous != high
        high = tl.where(active, previous, high)


@compile_kernel
def find_component_roots(parent, root, is_root, size, BLOCK: tl.constexpr):
    node, inside = get_block(size, BLOCK)
    found = _find_root(parent, node.to(tl.int32), inside)
    tl.store(root + node, found, inside)
    tl.store(is_root + node, (found == node).to(tl.int32), inside)


@compile_kernel
def number_roots(root, rank, label, sort_key, sizes, size, BLOCK: tl.constexpr):
    """Each node's label from the running count `rank` of the roots; sizes = (roots,).

    A node whose root is `size` is in no part: its label is the count, and its `sort_key` `size`.
    """
    node, inside = get_block(size, BLOCK)
    found, count = tl.load(root + node, inside, 0), tl.load(rank + size - 1)
    number = tl.load(rank + found, inside & (found < size), 0) - 1
    tl.store(sort_key + node, tl.where(found < size, number, size), inside)
    tl.store(label + node, tl.where(found < size, number, count), inside)
    tl.store(sizes + node * 0, count.to(tl.int64), node == 0)


# Aggregates, as `Backend.find_aggregates` defines them


@compile_kernel
def find_heaviest_entries(rows, indices, values, best_key, size, BLOCK: tl.constexpr):
    entry, inside = get_block(size, BLOCK)
    row, column = tl.load(rows + entry, inside, 0), tl.load(indices + entry, inside, 0).to(tl.int64)
    mixed = ((row * HASH_FIRST) ^ (column * HASH_FIRST)) & 0xFFFFFFFF
    mixed = ((mixed ^ (mixed >> 15)) * HASH_SECOND) & 0xFFFFFFFF
    noise = 1 + NOISE * (mixed >> 16).to(tl.float64)
    strength = (tl.load(values + entry, inside, 0).to(tl.float64) * noise).to(
        tl.int64, bitcast=True
    )
    tl.atomic_max(best_key + row, (strength >> 32 << 32) | column, inside, sem="relaxed")


@compile_kernel
def select_parents(best_key, excluded, parent, has_child, size, BLOCK: tl.constexpr):
    node, inside = get_block(size, BLOCK)
    best = tl.load(best_key + node, inside, 0) & 0xFFFFFFFF
    is_alone = tl.load(excluded + node, inside, 0) | tl.load(excluded + best, inside, 0)
    best = tl.where(is_alone, node, best).to(tl.int32)
    tl.store(parent + node, best, inside)
    tl.store(has_child + best, 1, inside)


@compile_kernel
def find_aggregate_roots(parent, has_child, excluded, root, is_root, size, BLOCK: tl.constexpr):
    start, inside = get_block(size, BLOCK)
    is_member = inside & (tl.load(excluded + start, inside, 1) == 0)
    node, is_moving, depth = start.to(tl.int32), is_member, 0
    while (tl.max(is_moving.to(tl.int32), 0) > 0) & (depth < MAX_DEPTH):
        first = tl.load(parent + node, is_moving, 0)
        second = tl.load(parent + first, is_moving, 0)
        third = tl.load(parent + second, is_moving, 0)
        fourth = tl.load(parent + third, is_moving, 0)
        splits = (
            (tl.load(has_child + node, is_moving, 0) != 0) & (third != first) & (fourth == second)
        )
        is_moving &= ~(splits | ((second == node) & (node <= first)))
        node = tl.where(is_moving, first, node)
        depth += 1
    tl.store(root + start, tl.where(is_member, node, size), inside)
    tl.store(is_root + node, 1, is_member)


# Contraction


@compile_kernel
def compute_coarse_keys(rows, indices, sort_key, keys, count, size, BLOCK: tl.constexpr):
    """(part of the row, part of the column). An entry that joins no two parts sorts last."""
    entry, inside = get_block(size, BLOCK)
    row = tl.load(sort_key + tl.load(rows + entry, inside, 0), inside, 0).to(tl.int64)
    column = tl.load(sort_key + tl.load(indices + entry, inside, 0), inside, 0).to(tl.int64)
    is_between = (row != column) & (row < count) & (column < count)
    # The low half of the others holds the part that the entry grounds, or `count` for none.
    ground = tl.where(column == count, row, count)
    key = tl.where(is_between, (row << 32) | column, (count.to(tl.int64) << 32) | ground)
    tl.store(keys + entry, key, inside)


@compile_kernel
def mark_new_keys(keys, is_new, size, BLOCK: tl.constexpr):
    entry, inside = get_block(size, BLOCK)
    previous = tl.load(keys + entry - 1, inside & (entry > 0), -1)
    tl.store(is_new + entry, (tl.load(keys + entry, inside, 0) != previous).to(tl.int32), inside)


@triton.jit
def _get_ground_slot(part, item, count, entry_count):
    return entry_count + tl.where(part < count, part, count + item % DISCARD_SLOTS)


@compile_kernel
def assign_entry_slots(
    keys, order, rank, rows, indices, slots, count, entry_count, size, BLOCK: tl.constexpr
):
    """The coarse entries, and where each fine entry adds: to one of them, or to a shift."""
    entry, inside = get_block(size, BLOCK)
    key, slot = tl.load(keys + entry, inside, 0), tl.load(rank + entry, inside, 0) - 1
    row, column = key >> 32, key & 0xFFFFFFFF
    tl.store(rows + slot, row, inside & (row < count))
    tl.store(indices + slot, column.to(tl.int32), inside & (row < count))
    slot = tl.where(row < count, slot, _get_ground_slot(column, entry, count, entry_count))
    tl.store(slots + tl.load(order + entry, inside, 0), slot.to(tl.int32), inside)


@compile_kernel
def assign_node_slots(label, order, members, slots, count, entry_count, size, BLOCK: tl.constexpr):
    """Where each fine node's shift adds, and the int32 copy `members` of `order`."""
    node, inside = get_block(size, BLOCK)
    slot = _get_ground_slot(tl.load(label + node, inside, 0), node, count, entry_count)
    tl.store(slots + node, slot.to(tl.int32), inside)
    tl.store(members + node, tl.load(order + node, inside, 0).to(tl.int32), inside)

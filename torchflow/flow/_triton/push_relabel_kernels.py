# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The Triton kernels of the primitives in `flow/push_relabel_steps.py`.

A step visits only the nodes of its queue, ROWS to a tile. It appends to the next queue, and clears
the counter of the one after that. The atomics are integer sums and minima, so their order affects
only the order of a queue.

The `lanes` of a tile are the arcs that a row handles at once. A row's values have the shape
(ROWS, 1), or (1,) for a hub, whose tile is a vector.
"""

import triton
import triton.language as tl

from torchflow.flow import push_relabel_steps as steps
from torchflow.kernels._triton.graph_kernels import compile_kernel

UNREACHED = tl.constexpr(steps.UNREACHED)
HUB_DEGREE = tl.constexpr(32)  # a node with more arcs gets a whole tile
HUB_WIDTH = tl.constexpr(512)


@triton.jit
def _append_nodes(queue, count, nodes, is_selected):
    """Append the selected `nodes`, a tile of any shape, with one atomic."""
    flags = tl.reshape(is_selected.to(tl.int32), (nodes.numel,))
    total = tl.sum(flags, 0)
    first = tl.atomic_add(count, total, total > 0, sem="relaxed")
    position = first + tl.cumsum(flags, 0) - 1
    tl.store(queue + position, tl.reshape(nodes, (nodes.numel,)), flags > 0)


@triton.jit
def _count_tiles(size, ROWS: tl.constexpr, HAS_HUBS: tl.constexpr):
    tile_count = tl.cdiv(size, ROWS)
    if HAS_HUBS:
        tile_count = tl.maximum(tile_count, tl.minimum(size, tl.num_programs(0)))
    return tile_count


@triton.jit
def _load_tile(queue, size, tile, tile_count, indptr, ROWS: tl.constexpr, HAS_HUBS: tl.constexpr):
    """The nodes of a tile, their mask, first entries and degrees."""
    if HAS_HUBS:  # interleaved, since a program takes its hubs one after another
        position = tile + tl.arange(0, ROWS) * tile_count
    else:
        position = tile * ROWS + tl.arange(0, ROWS)
    inside = position < size
    node = tl.load(queue + position, inside, 0)
    start = tl.load(indptr + node, inside, 0)
    return node, inside, start, tl.load(indptr + node + 1, inside, 0) - start


@triton.jit
def _select_row(values, is_selected):
    return tl.sum(tl.where(is_selected, values, 0), 0) + tl.zeros((1,), values.dtype)


@compile_kernel
def start_search(excess, incoming, label, queue, count, size, BLOCK: tl.constexpr):
    node = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = node < size
    received = tl.load(incoming + node, inside, 0)
    total = tl.load(excess + node, inside, 0) + received
    tl.debug_barrier()
    tl.store(excess + node, total, received > 0)
    tl.store(incoming + node, 0, received > 0)
    tl.store(label + node, tl.where(total < 0, 0, UNREACHED), inside)
    _append_nodes(queue, count, node, total < 0)


@compile_kernel
def start_sweeps(
    excess, label, next_label, queue, count, excess_count, max_label, size, BLOCK: tl.constexpr
):
    node = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = node < size
    has_excess, own_label = tl.load(excess + node, inside, 0) > 0, tl.load(label + node, inside, 0)
    is_active = has_excess & (own_label < UNREACHED)
    tl.store(next_label + node, own_label, inside)
    tl.atomic_add(excess_count, tl.sum(has_excess.to(tl.int32), 0), sem="relaxed")
    tl.atomic_max(max_label, tl.max(tl.where(is_active, own_label, 0), 0), sem="relaxed")
    _append_nodes(queue, count, node, is_active)


@triton.jit
def _label_tails(graph, label, outputs, start, degree, level, lanes):
    """Give `level` to the unlabelled nodes with a residual arc into these rows, and queue them."""
    heads, arcs, residual = graph
    next_queue, next_count = outputs
    max_degree, offset = tl.max(degree), 0
    while offset < max_degree:
        entry, present = start + offset + lanes, offset + lanes < degree
        head, arc = tl.load(heads + entry, present, 0), tl.load(arcs + entry, present, 0)
        is_open = tl.load(residual + (arc ^ 1), present, 0) > 0
        is_open &= tl.load(label + head, present, 0) == UNREACHED
        previous = tl.atomic_min(label + head, level + tl.zeros_like(head), is_open, sem="relaxed")
        _append_nodes(next_queue, next_count, head, is_open & (previous == UNREACHED))
        offset += lanes.numel


@compile_kernel
def search_level(
    indptr, heads, arcs, residual, label, queue, next_queue, count, next_count, stale_count,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, HAS_HUBS: tl.constexpr,
):  # fmt: skip
    graph, outputs = (heads, arcs, residual), (next_queue, next_count)
    size, tile = tl.load(count), tl.program_id(0)
    tile_count = _count_tiles(size, ROWS, HAS_HUBS)
    tl.store(stale_count, 0, tile == 0)
    while tile < tile_count:
        level = tl.load(label + tl.load(queue)) + 1
        node, _, start, degree = _load_tile(queue, size, tile, tile_count, indptr, ROWS, HAS_HUBS)
        is_hub = degree > HUB_DEGREE
        short_degree = tl.where(is_hub, 0, degree)[:, None]
        lanes = tl.arange(0, WIDTH)[None, :]
        _label_tails(graph, label, outputs, start[:, None], short_degree, level, lanes)
        if HAS_HUBS:
            hub = tl.max(tl.where(is_hub, node, -1), 0)
            while hub >= 0:
                is_row = is_hub & (node == hub)
                first, length = _select_row(start, is_row), _select_row(degree, is_row)
                _label_tails(graph, label, outputs, first, length, level, tl.arange(0, HUB_WIDTH))
                hub = tl.max(tl.where(is_hub & (node < hub), node, -1), 0)
        tile += tl.num_programs(0)


@triton.jit
def _push_excess(graph, label, outputs, start, degree, own_label, remaining, lanes):
    """Push from these rows. Return their remaining excess, and their lowest open neighbour."""
    heads, arcs, residual = graph
    next_incoming, next_queue, next_count = outputs
    lowest, max_degree, offset = tl.zeros_like(own_label) + (UNREACHED - 1), tl.max(degree), 0
    while offset < max_degree:
        entry, present = start + offset + lanes, offset + lanes < degree
        head, arc = tl.load(heads + entry, present, 0), tl.load(arcs + entry, present, 0)
        head_label = tl.load(label + head, present, UNREACHED)
        rise = head_label - own_label
        # Only an arc whose `rise` is 1 has another writer, and its residual is not used.
        arc_residual = tl.load(residual + arc, present, 0)
        is_open = ((arc_residual > 0) & (rise >= 0)) | (rise == 1)
        open_label = tl.where(is_open, head_label, UNREACHED)
        lowest = tl.minimum(lowest, tl.min(open_label, -1, keep_dims=True))
        capacity = tl.where(rise == -1, arc_residual, 0)
        unsent = remaining - (tl.cumsum(capacity, -1) - capacity)
        amount = tl.minimum(tl.maximum(unsent, 0), capacity)
        remaining -= tl.sum(amount, -1, keep_dims=True)
        tl.debug_barrier()
        tl.store(residual + arc, capacity - amount, amount > 0)
        tl.atomic_add(residual + (arc ^ 1), amount, amount > 0, sem="relaxed")
        previous = tl.atomic_add(next_incoming + head, amount, amount > 0, sem="relaxed")
        _append_nodes(next_queue, next_count, head, (amount > 0) & (previous == 0))
        offset += lanes.numel
    return remaining, lowest


@compile_kernel
def discharge_nodes(
    indptr, heads, arcs, residual, excess, incoming, next_incoming, label, next_label,
    queue, next_queue, count, next_count, stale_count,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, HAS_HUBS: tl.constexpr,
):  # fmt: skip
    """One sweep. The first to add to a node's `next_incoming` queues that node."""
    graph, outputs = (heads, arcs, residual), (next_incoming, next_queue, next_count)
    size, tile = tl.load(count), tl.program_id(0)
    tile_count = _count_tiles(size, ROWS, HAS_HUBS)
    tl.store(stale_count, 0, tile == 0)
    while tile < tile_count:
        node, inside, start, degree = _load_tile(
            queue, size, tile, tile_count, indptr, ROWS, HAS_HUBS
        )
        available = tl.load(excess + node, inside, 0) + tl.load(incoming + node, inside, 0)
        own_label = tl.load(label + node, inside, UNREACHED)
        is_active = (available > 0) & (own_label < UNREACHED)
        is_hub = is_active & (degree > HUB_DEGREE)
        short_degree = tl.where(is_active & ~is_hub, degree, 0)
        remaining, lowest = _push_excess(
            graph, label, outputs, start[:, None], short_degree[:, None],
            own_label[:, None], available[:, None], tl.arange(0, WIDTH)[None, :],
        )  # fmt: skip
        remaining, lowest = tl.sum(remaining, 1), tl.sum(lowest, 1)  # drops the axis of size 1
        if HAS_HUBS:
            hub = tl.max(tl.where(is_hub, node, -1), 0)
            while hub >= 0:
                is_row = is_hub & (node == hub)
                hub_remaining, hub_lowest = _push_excess(
                    graph, label, outputs, _select_row(start, is_row), _select_row(degree, is_row),
                    _select_row(own_label, is_row), _select_row(available, is_row),
                    tl.arange(0, HUB_WIDTH),
                )  # fmt: skip
                remaining = tl.where(is_row, hub_remaining, remaining)
                lowest = tl.where(is_row, hub_lowest, lowest)
                hub = tl.max(tl.where(is_hub & (node < hub), node, -1), 0)

        # A relabelled node sends its excess to itself. The next sweep then visits it, and so
        # copies its label to the other buffer.
        is_relabelled = is_active & (remaining > 0)
        tl.debug_barrier()
        tl.store(incoming + node, 0, inside)
        tl.store(excess + node, tl.where(is_active, 0, available), inside)
        tl.store(next_label + node, tl.where(is_relabelled, lowest + 1, own_label), inside)
        previous = tl.atomic_add(next_incoming + node, remaining, is_relabelled, sem="relaxed")
        _append_nodes(next_queue, next_count, node, is_relabelled & (previous == 0))
        tile += tl.num_programs(0)

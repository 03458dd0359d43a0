"""The primal network simplex method, with block pivoting and strongly feasible trees.

An artificial root has an arc to or from each node, and these form the first tree. Supply that
cannot be routed stays on them. The tree is stored as in Király and Kovács, "Efficient
implementations of minimum-cost flow algorithms" (2012).
"""

import math
from typing import NamedTuple

from torchflow.flow._numba.pseudoflow import Array
from torchflow.mincost._numba.residual_graph import NONE, Instance

AT_LOWER, IN_TREE, AT_UPPER = 1, 0, -1  # the direction in which an arc's flow can change
UNLIMITED = 2**62
MIN_BLOCK_SIZE = 10


class PricedArcs(NamedTuple):
    """The arcs of positive capacity, interleaved so that each block samples the whole input."""

    tail: Array
    head: Array
    index: Array  # in the instance
    cost: Array
    state: Array


class SpanningTree(NamedTuple):
    """Arrays by node. The flow of a tree arc is kept at its child, as two residual capacities."""

    parent: Array
    arc: Array  # to the parent, among the `PricedArcs`; NONE for an artificial one
    next: Array  # in preorder
    previous: Array
    size: Array  # of the subtree
    last: Array  # of the subtree, in preorder
    upward: Array
    downward: Array
    potential: Array


def run_network_simplex(
    instance: Instance, arcs: PricedArcs, tree: SpanningTree, cancel_flag: Array
) -> None:
    """Write an optimal `instance.flow`."""
    arc_count = initialize_tree(instance, arcs, tree)
    block_size = max(int(math.sqrt(arc_count)), MIN_BLOCK_SIZE)
    start = unimproving_count = 0
    while unimproving_count < arc_count and not cancel_flag[0]:
        stop = min(start + block_size, arc_count)
        entering = find_entering_arc(arcs, tree.potential, start, stop)
        if entering == NONE:
            unimproving_count += stop - start
        else:
            pivot_arc(arcs, tree, entering, instance.capacity[arcs.index[entering]])
            unimproving_count = 0
        start = stop if stop < arc_count else 0
    for arc in range(arc_count):
        if arcs.state[arc] == AT_UPPER:
            instance.flow[arcs.index[arc]] = instance.capacity[arcs.index[arc]]
    for node in range(len(instance.supply)):
        arc = tree.arc[node]
        if arc != NONE:
            is_upward = arcs.tail[arc] == node
            instance.flow[arcs.index[arc]] = tree.downward[node] if is_upward else tree.upward[node]


def initialize_tree(instance: Instance, arcs: PricedArcs, tree: SpanningTree) -> int:
    """Write the arcs and the tree of artificial arcs, and return the number of arcs."""
    root, arc_count, max_cost = len(instance.supply), 0, 0
    stride = max(len(instance.tail) // max(root, 1), 3)
    for offset in range(stride):
        for index in range(offset, len(instance.tail), stride):
            if instance.capacity[index] > 0:
                arcs.tail[arc_count] = instance.tail[index]
                arcs.head[arc_count] = instance.head[index]
                arcs.cost[arc_count] = instance.cost[index]
                arcs.index[arc_count], arcs.state[arc_count] = index, AT_LOWER
                max_cost = max(max_cost, abs(instance.cost[index]))
                arc_count += 1
    for node in range(root):
        supply = instance.supply[node]
        tree.parent[node], tree.arc[node], tree.size[node], tree.last[node] = root, NONE, 1, node
        tree.next[node], tree.previous[node + 1] = node + 1, node
        tree.upward[node] = UNLIMITED if supply >= 0 else -supply
        tree.downward[node] = supply if supply >= 0 else UNLIMITED
        tree.potential[node] = 0 if supply >= 0 else -(max_cost * root + 1)
    tree.parent[root], tree.size[root], tree.last[root] = NONE, root + 1, max(root - 1, 0)
    tree.next[root], tree.previous[0] = 0, root
    return arc_count


def find_entering_arc(arcs: PricedArcs, potential: Array, start: int, stop: int) -> int:
    """Return the arc from `start` to `stop` that most violates optimality, or NONE."""
    tail, head = arcs.tail[start:stop], arcs.head[start:stop]
    cost, state = arcs.cost[start:stop], arcs.state[start:stop]
    best_arc, best_rate = NONE, 0
    for arc in range(len(tail)):
        rate = state[arc] * (cost[arc] - potential[tail[arc]] + potential[head[arc]])
        if rate < best_rate:
            best_arc, best_rate = start + arc, rate
    return best_arc


def pivot_arc(arcs: PricedArcs, tree: SpanningTree, entering: int, capacity: int) -> None:
    """Send flow around the cycle of `entering`, and exchange it for the last blocking arc."""
    parent, size, upward, downward = tree.parent, tree.size, tree.upward, tree.downward
    tail, head, state = arcs.tail[entering], arcs.head[entering], arcs.state[entering]
    source, target = (tail, head) if state == AT_LOWER else (head, tail)
    u, v = source, target
    source_limit, source_blocker, target_limit, target_blocker = capacity, u, capacity + 1, v
    while u != v:  # flow descends from the common ancestor to `source`, and ascends from `target`
        if size[u] < size[v]:
            if downward[u] < source_limit:
                source_limit, source_blocker = downward[u], u
            u = parent[u]
        else:
            if upward[v] <= target_limit:
                target_limit, target_blocker = upward[v], v
            v = parent[v]
    ancestor, amount = u, min(source_limit, target_limit)
    if amount > 0:
        send_upward(tree, source, ancestor, -amount)
        send_upward(tree, target, ancestor, amount)
    if target_limit == amount:
        leaving, child, new_parent = target_blocker, target, source
        child_upward, child_downward = amount, capacity - amount
    elif amount < capacity:
        leaving, child, new_parent = source_blocker, source, target
        child_upward, child_downward = capacity - amount, amount
    else:
        arcs.state[entering] = -state
        return
    leaving_arc = tree.arc[leaving]
    if leaving_arc != NONE:
        is_saturated = (arcs.tail[leaving_arc] == leaving) == (upward[leaving] == 0)
        arcs.state[leaving_arc] = AT_UPPER if is_saturated else AT_LOWER
    arcs.state[entering] = IN_TREE
    detach_subtree(tree, leaving, ancestor)
    reroot_subtree(tree, leaving, child)
    tree.arc[child], upward[child], downward[child] = entering, child_upward, child_downward
    attach_subtree(tree, child, new_parent, ancestor)
    reduced_cost = arcs.cost[entering] - tree.potential[tail] + tree.potential[head]
    shift_potentials(tree, child, reduced_cost if child == tail else -reduced_cost)


def send_upward(tree: SpanningTree, node: int, ancestor: int, amount: int) -> None:
    while node != ancestor:
        tree.upward[node] -= amount
        tree.downward[node] += amount
        node = tree.parent[node]


def link_nodes(tree: SpanningTree, first: int, second: int) -> None:
    tree.next[first], tree.previous[second] = second, first


def replace_last(tree: SpanningTree, node: int, old_last: int, new_last: int) -> None:
    """Update `last` of `node` and of those ancestors whose subtrees end at `old_last`."""
    while node != NONE and tree.last[node] == old_last:
        tree.last[node] = new_last
        node = tree.parent[node]


def add_size(tree: SpanningTree, node: int, ancestor: int, change: int) -> None:
    while node != ancestor:
        tree.size[node] += change
        node = tree.parent[node]


def detach_subtree(tree: SpanningTree, top: int, ancestor: int) -> None:
    """Remove the subtree of `top`, which will be attached again below `ancestor`."""
    before, last = tree.previous[top], tree.last[top]
    link_nodes(tree, before, tree.next[last])
    replace_last(tree, tree.parent[top], last, before)
    add_size(tree, tree.parent[top], ancestor, 0 - tree.size[top])


def reroot_subtree(tree: SpanningTree, top: int, new_top: int) -> None:
    """Reverse the path from `new_top` to `top`, the root of a detached subtree.

    In the new preorder each node of that path follows its former child's subtree, with those of
    its descendants that came before that subtree and then those that came after it.
    """
    total_size, node, end = tree.size[top], new_top, tree.last[new_top]
    parent, size, last = tree.parent[node], tree.size[node], tree.last[node]
    before, after = tree.previous[node], tree.next[last]
    arc, upward, downward = tree.arc[node], tree.upward[node], tree.downward[node]
    while node != top:
        parent_before, parent_last = tree.previous[parent], tree.last[parent]
        link_nodes(tree, end, parent)
        end = before
        if parent_last != last:
            link_nodes(tree, before, after)
            end, after = parent_last, tree.next[parent_last]
        arc, tree.arc[parent] = tree.arc[parent], arc
        upward, tree.downward[parent], downward, tree.upward[parent] = (
            tree.upward[parent],
            upward,
            tree.downward[parent],
            downward,
        )
        size, tree.size[parent] = tree.size[parent], total_size - size
        grandparent = tree.parent[parent]
        tree.parent[parent] = node
        node, parent, before, last = parent, grandparent, parent_before, parent_last
    while node != new_top:
        tree.last[node] = end
        node = tree.parent[node]
    tree.last[new_top], tree.size[new_top] = end, total_size


def attach_subtree(tree: SpanningTree, top: int, parent: int, ancestor: int) -> None:
    """Insert the detached subtree of `top` as the first child of `parent`."""
    tree.parent[top] = parent
    link_nodes(tree, tree.last[top], tree.next[parent])
    link_nodes(tree, parent, top)
    replace_last(tree, parent, parent, tree.last[top])
    add_size(tree, parent, ancestor, tree.size[top])


def shift_potentials(tree: SpanningTree, top: int, change: int) -> None:
    """Add `change` in the subtree of `top`. Walking from both ends overlaps the cache misses."""
    front, back = top, tree.last[top]
    for _ in range(tree.size[top] // 2):
        tree.potential[front] += change
        tree.potential[back] += change
        front, back = tree.next[front], tree.previous[back]
    if tree.size[top] % 2:
        tree.potential[front] += change

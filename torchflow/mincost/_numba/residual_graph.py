"""The residual graph of a flow in CSR form, and its shortest paths."""

from typing import NamedTuple

from torchflow.flow._numba.pseudoflow import Array

NONE = 2**32 - 1
# An entry of `ResidualGraph.head` is a node and two flags, so that searches read no capacities.
NODE_MASK, MATE_SATURATED, SATURATED = 2**30 - 1, 2**30, 2**31


class Instance(NamedTuple):
    """An int64 problem with flows from 0 to `capacity`, and its outputs `flow` and `potential`.

    The reduced cost of an arc is `cost - potential[tail] + potential[head]`.
    """

    tail: Array
    head: Array
    cost: Array
    capacity: Array
    supply: Array
    flow: Array
    potential: Array


class ResidualGraph(NamedTuple):
    """An entry for each direction of each arc of positive capacity, grouped by its first node."""

    first: Array  # each node's first entry
    head: Array
    mate: Array  # the entry of the opposite direction
    entry: Array  # each arc's forward entry
    cost: Array
    residual: Array


class SearchTree(NamedTuple):
    """Arrays of n + 1 entries for `find_potentials`. The tree is a list in preorder."""

    next: Array
    previous: Array
    depth: Array  # 0 for a node outside the tree
    queue: Array
    is_queued: Array


def build_residual_graph(instance: Instance, graph: ResidualGraph, cursor: Array) -> None:
    """Write the residual graph of `instance.flow`."""
    tail, head, cost, capacity, supply, flow, _ = instance
    first = graph.first
    for node in range(len(supply)):
        cursor[node] = 0
    for arc in range(len(tail)):
        if capacity[arc] > 0:
            cursor[tail[arc]] += 1
            cursor[head[arc]] += 1
    first[0] = 0
    for node in range(len(supply)):
        first[node + 1] = first[node] + cursor[node]
        cursor[node] = first[node]
    for arc in range(len(tail)):
        if capacity[arc] > 0:
            u, v = tail[arc], head[arc]
            forward, backward = cursor[u], cursor[v]
            cursor[u], cursor[v] = forward + 1, backward + 1
            graph.entry[arc] = forward
            graph.mate[forward], graph.mate[backward] = backward, forward
            graph.cost[forward], graph.cost[backward] = cost[arc], -cost[arc]
            set_residual(graph, forward, v, capacity[arc] - flow[arc], flow[arc])
            set_residual(graph, backward, u, flow[arc], capacity[arc] - flow[arc])


def set_residual(graph: ResidualGraph, entry: int, head: int, own: int, opposite: int) -> None:
    graph.residual[entry] = own
    graph.head[entry] = head + SATURATED * (own == 0) + MATE_SATURATED * (opposite == 0)


def find_potentials(
    graph: ResidualGraph, potential: Array, tree: SearchTree, max_scans: int
) -> bool:
    """Raise `potential` by the least amounts that leave no negative reduced cost.

    Returns False at a negative cycle, or after `max_scans` nodes. This is the Bellman-Ford method
    with Tarjan's subtree disassembly.
    """
    first, head, cost = graph.first, graph.head, graph.cost
    following, preceding, depth, queue, is_queued = tree
    root = len(potential)
    for node in range(root):
        following[node], preceding[node + 1] = node + 1, node
        depth[node], queue[node], is_queued[node] = 1, node, 1
    following[root], preceding[0], depth[root] = 0, root, 0
    front, back = 0, root
    while front != back:
        u = queue[front]
        front = front + 1 if front < root else 0
        is_queued[u] = 0
        if depth[u] == 0:
            continue
        max_scans -= 1
        if max_scans < 0:
            return False
        tail_potential = potential[u]
        for entry in range(first[u], first[u + 1]):
            v = head[entry] & NODE_MASK
            if (head[entry] < SATURATED) & (tail_potential - cost[entry] > potential[v]):
                potential[v] = tail_potential - cost[entry]
                if depth[v] > 0:  # the potentials of its descendants are now out of date
                    descendant = following[v]
                    while depth[descendant] > depth[v]:
                        if descendant == u:
                            return False
                        depth[descendant] = 0
                        descendant = following[descendant]
                    following[preceding[v]], preceding[descendant] = descendant, preceding[v]
                following[v], preceding[v], depth[v] = following[u], u, depth[u] + 1
                preceding[following[u]] = v
                following[u] = v
                if not is_queued[v]:
                    queue[back], is_queued[v] = v, 1
                    back = back + 1 if back < root else 0
    return True

"""Hochbaum's pseudoflow algorithm, highest label first (Operations Research 56, 2008).

Nodes form a forest in which only roots have an excess or a deficit. A node's label is at most its
residual distance to a deficit, and at least its parent's label. A tree with excess searches for an
admissible arc (a residual arc to the next lower label), merges along it, and pushes its excess to
the new root, splitting at each arc that saturates. Nodes without an admissible arc are relabelled.

These are plain functions for `TieredFunction`.
"""

from typing import Any, NamedTuple

Array = Any
NONE = 2**32 - 1  # no node or arc; as a label, no deficit is reachable
UNVISITED = NONE - 1


class Arcs(NamedTuple):
    """The residual graph in CSR form. `mate` is the opposite arc; only `residual` is int64."""

    first: Array
    head: Array
    mate: Array
    residual: Array


class Forest(NamedTuple):
    """uint32 arrays, with three entries more than there are nodes."""

    label: Array
    parent: Array
    parent_arc: Array  # the arc to the parent
    child: Array  # the first of a doubly linked list
    next_node: Array  # the next sibling, or the next root in the queue
    previous_node: Array
    current: Array  # no earlier arc of the node is admissible
    label_count: Array  # the number of nodes with each label
    queue_head: Array  # each label's queue of roots with excess
    queue_tail: Array
    cancel_flag: Array  # one boolean, which another thread sets to cancel


def label_by_distance(arcs: Arcs, forest: Forest, excess: Array, num_nodes: int) -> int:
    """Label by a backward BFS from the deficits to every excess. Return the largest label."""
    first, head, mate, residual = arcs
    label, queue = forest.label, forest.parent
    begin = end = unreached_count = depth = 0
    for node in range(num_nodes):
        if label[node] != NONE:
            label[node], queue[end] = 0 if excess[node] < 0 else UNVISITED, node
            end += int(excess[node] < 0)
            unreached_count += int(excess[node] > 0)
    while begin < end and unreached_count > 0:
        start, begin, depth = begin, end, depth + 1
        for node in queue[start:begin]:
            for arc in range(first[node], first[node + 1]):
                tail = head[arc]
                if label[tail] == UNVISITED and residual[mate[arc]] > 0:
                    label[tail], queue[end] = depth, tail
                    end += 1
                    unreached_count -= int(excess[tail] > 0)
    for node in range(num_nodes):
        if label[node] == UNVISITED:
            label[node] = NONE if unreached_count > 0 else depth + 1
    return depth + 1


def run_pseudoflow(arcs: Arcs, forest: Forest, excess: Array, num_nodes: int) -> None:
    """Push excess to deficits until none is reachable. Nodes labelled NONE are ignored."""
    first, head, mate, residual = arcs
    (
        label,
        parent,
        parent_arc,
        child,
        next_node,
        previous_node,
        current,
        label_count,
        queue_head,
        queue_tail,
        cancel_flag,
    ) = forest

    def enqueue_root(root: int) -> None:
        node_label = label[root]
        if queue_head[node_label] == NONE:
            queue_head[node_label] = root
        else:
            next_node[queue_tail[node_label]] = root
        queue_tail[node_label], next_node[root] = root, NONE

    def attach_child(node: int, parent_node: int, arc: int) -> None:
        sibling = child[parent_node]
        parent[node], parent_arc[node], next_node[node] = parent_node, arc, sibling
        previous_node[node] = NONE
        child[parent_node] = node
        if sibling != NONE:
            previous_node[sibling] = node

    def detach_child(node: int) -> None:
        left, right = previous_node[node], next_node[node]
        if left == NONE:
            child[parent[node]] = right
        else:
            next_node[left] = right
        if right != NONE:
            previous_node[right] = left

    def remove_tree(node: int) -> None:
        """Label every node of the tree NONE."""
        while node != NONE:
            child_node = child[node]
            if child_node != NONE:
                child[node], node = next_node[child_node], child_node
            else:
                label_count[label[node]] -= 1
                label[node], node = NONE, parent[node]

    def find_admissible_arc(node: int, node_label: int) -> int:
        """Return a tree node whose current arc is admissible. Relabel the others in post-order."""
        while node != NONE:
            arc, stop = current[node], first[node + 1]
            while arc < stop and (label[head[arc]] != node_label - 1 or residual[arc] == 0):
                arc += 1
            current[node] = arc
            if arc < stop:
                break
            child_node = child[node]
            while node != NONE:
                while child_node != NONE and label[child_node] != node_label:
                    child_node = next_node[child_node]
                if child_node != NONE:
                    node = child_node
                    break
                label[node], current[node] = node_label + 1, first[node]
                label_count[node_label] -= 1
                label_count[node_label + 1] += 1
                child_node, node = next_node[node], parent[node]
        return node

    def merge_tree(root: int, node: int) -> None:
        """Reverse the path from `node` to `root`, and attach it by the current arc of `node`."""
        arc = current[node]
        parent_node = head[arc]
        while node != root:
            old_parent, reverse_arc = parent[node], mate[parent_arc[node]]
            detach_child(node)
            attach_child(node, parent_node, arc)
            parent_node, arc, node = node, reverse_arc, old_parent
        attach_child(root, parent_node, arc)

    def push_excess(node: int) -> None:
        amount, excess[node] = excess[node], 0
        while amount > 0 and parent[node] != NONE:
            arc, parent_node = parent_arc[node], parent[node]
            if residual[arc] < amount:
                excess[node], amount = amount - residual[arc], residual[arc]
                detach_child(node)
                parent[node] = NONE
                enqueue_root(node)
            residual[arc] -= amount
            residual[mate[arc]] += amount
            node = parent_node
        if excess[node] <= 0 < excess[node] + amount:
            enqueue_root(node)
        excess[node] += amount

    active_label = max_label = label_by_distance(arcs, forest, excess, num_nodes)
    for node_label in range(max_label + 1):
        label_count[node_label], queue_head[node_label] = 0, NONE
    for node in range(num_nodes):
        if label[node] != NONE:
            parent[node], child[node], current[node] = NONE, NONE, first[node]
            label_count[label[node]] += 1
            if excess[node] > 0:
                enqueue_root(node)

    while active_label >= 0 and not cancel_flag[0]:
        root = queue_head[active_label]
        if root == NONE:
            active_label -= 1
            continue
        queue_head[active_label] = next_node[root]
        if active_label > 0 and label_count[active_label - 1] == 0:  # the gap heuristic
            remove_tree(root)
            continue
        if active_label == max_label:
            max_label += 1
            label_count[max_label], queue_head[max_label] = 0, NONE
        node = find_admissible_arc(root, active_label)
        if node == NONE:
            enqueue_root(root)
            active_label += 1
        else:
            merge_tree(root, node)
            push_excess(root)

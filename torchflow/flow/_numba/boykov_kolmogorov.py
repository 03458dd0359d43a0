"""Boykov and Kolmogorov's augmenting paths (IEEE TPAMI 26, 2004), for terminals on every node.

Search trees grow from all the excesses and all the deficits, and are repaired after each
augmentation. That is fastest when paths are short, and has no polynomial bound, so it has a work
limit, after which `pseudoflow` can continue from its state.

These are plain functions for `TieredFunction`.
"""

from torchflow.flow._numba.pseudoflow import NONE, Arcs, Array, Forest

FREE, EXCESS_TREE, DEFICIT_TREE = 0, 1, 2
ROOT, ORPHAN = NONE - 1, NONE  # in place of a parent
MAX_WORK = 2**32 - 2  # timestamps are uint32


def cancel_adjacent(arcs: Arcs, excess: Array, num_nodes: int) -> None:
    """Augment along every single arc from an excess to a deficit, with few branches."""
    first, head, mate, residual = arcs
    for node in range(num_nodes):
        remaining = excess[node]
        if remaining > 0:
            for arc in range(first[node], first[node + 1]):
                amount = max(0, min(remaining, residual[arc], -excess[head[arc]]))
                residual[arc] -= amount
                residual[mate[arc]] += amount
                excess[head[arc]] += amount
                remaining -= amount
            excess[node] = remaining


def run_boykov_kolmogorov(
    arcs: Arcs, forest: Forest, excess: Array, side: Array, work_limit: int
) -> bool:
    """Augment until no excess reaches a deficit, and write to `side` the nodes that excess reaches.

    Returns False, with `side` undefined, after `work_limit` steps along trees or a cancellation.
    """
    first, head, mate, residual = arcs
    tree, parent, parent_arc = forest.label, forest.parent, forest.parent_arc
    next_active, orphans = forest.next_node, forest.child
    # `depth` was a node's distance to its root at the time `timestamp`.
    timestamp, depth = forest.previous_node, forest.current
    num_nodes = len(side)
    sentinel = num_nodes  # precedes the first active node, and follows the last

    def activate_node(node: int, last: int) -> int:
        if next_active[node] != NONE:
            return last
        next_active[last], next_active[node] = node, sentinel
        return node

    def find_bottleneck(node: int, amount: int) -> tuple[int, int]:
        length = 0
        while parent[node] != ROOT:
            amount, node, length = min(amount, residual[parent_arc[node]]), parent[node], length + 1
        return min(amount, abs(excess[node])), length

    def augment_to_root(node: int, amount: int, orphan_count: int) -> int:
        while parent[node] != ROOT:
            arc, parent_node = parent_arc[node], parent[node]
            residual[arc] -= amount
            residual[mate[arc]] += amount
            if residual[arc] == 0:
                parent[node], orphans[orphan_count] = ORPHAN, node
                orphan_count += 1
            node = parent_node
        excess[node] -= amount if excess[node] > 0 else -amount
        if excess[node] == 0:
            parent[node], orphans[orphan_count] = ORPHAN, node
            orphan_count += 1
        return orphan_count

    def measure_depth(start: int, time: int) -> tuple[int, int]:
        """Return the depth of `start`, or NONE if it is below an orphan, and the steps taken."""
        node, length = start, 0
        while timestamp[node] != time and parent[node] < ROOT:
            node, length = parent[node], length + 1
        if parent[node] == ORPHAN:
            return NONE, length
        total = length + (0 if parent[node] == ROOT else depth[node])
        for step in range(length):
            timestamp[start], depth[start], start = time, total - step, parent[start]
        return total, length

    last = sentinel
    next_active[sentinel] = sentinel
    for node in range(num_nodes):
        tree[node] = EXCESS_TREE * (excess[node] > 0) + DEFICIT_TREE * (excess[node] < 0)
        parent[node], next_active[node], timestamp[node], depth[node] = ROOT, NONE, 0, 0
    for node in range(num_nodes):
        if tree[node] != FREE:
            last = activate_node(node, last)

    time = work = 0
    while next_active[sentinel] != sentinel:
        if work > min(work_limit, MAX_WORK) or forest.cancel_flag[0]:
            return False

        # Grow the first active node's tree until it touches one of the other kind.
        node = next_active[sentinel]
        kind, is_touching, bridge = tree[node], False, first[node]
        work += (first[node + 1] - first[node]) >> 3  # a hub may be scanned many times
        for arc in range(first[node], first[node + 1] if kind != FREE else first[node]):
            neighbor = head[arc]
            if tree[neighbor] == kind:
                continue
            flow_arc = arc if kind == EXCESS_TREE else mate[arc]
            if residual[flow_arc] == 0:
                continue
            if tree[neighbor] != FREE:
                is_touching, bridge = True, flow_arc
                break
            tree[neighbor], parent[neighbor], parent_arc[neighbor] = kind, node, flow_arc
            timestamp[neighbor], depth[neighbor] = timestamp[node], depth[node] + 1
            last = activate_node(neighbor, last)
        if not is_touching:
            next_active[sentinel], next_active[node] = next_active[node], NONE
            last = sentinel if last == node else last
            continue

        tail, tip = head[mate[bridge]], head[bridge]
        amount, tail_length = find_bottleneck(tail, residual[bridge])
        amount, tip_length = find_bottleneck(tip, amount)
        residual[bridge] -= amount
        residual[mate[bridge]] += amount
        orphan_count = augment_to_root(tip, amount, augment_to_root(tail, amount, 0))
        time, work = time + 1, work + 1 + tail_length + tip_length

        # Give each orphan the shallowest parent that still has a root, or else free it.
        while orphan_count > 0:
            orphan_count -= 1
            orphan = orphans[orphan_count]
            kind, best_depth = tree[orphan], NONE
            best_parent = best_arc = orphan
            for arc in range(first[orphan], first[orphan + 1]):
                neighbor, flow_arc = head[arc], mate[arc] if kind == EXCESS_TREE else arc
                if tree[neighbor] == kind and residual[flow_arc] > 0:
                    neighbor_depth, length = measure_depth(neighbor, time)
                    work += length
                    if neighbor_depth < best_depth:
                        best_depth, best_parent, best_arc = neighbor_depth, neighbor, flow_arc
            work += 1 + ((first[orphan + 1] - first[orphan]) >> 2)
            if best_depth != NONE:
                parent[orphan], parent_arc[orphan] = best_parent, best_arc
                timestamp[orphan], depth[orphan] = time, best_depth + 1
                continue
            tree[orphan] = FREE
            for arc in range(first[orphan], first[orphan + 1]):
                neighbor = head[arc]
                if tree[neighbor] == kind:
                    if residual[mate[arc] if kind == EXCESS_TREE else arc] > 0:
                        last = activate_node(neighbor, last)
                    if parent[neighbor] == orphan:
                        parent[neighbor], orphans[orphan_count] = ORPHAN, neighbor
                        orphan_count += 1

    for node in range(num_nodes):
        side[node] = tree[node] == EXCESS_TREE
    return True

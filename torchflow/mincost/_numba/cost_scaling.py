"""Goldberg and Tarjan's cost-scaling method, with partial augmentations and global updates.

A flow is ε-optimal if no residual arc has a reduced cost below -ε. Each phase divides ε, which is
a power of two, saturates the arcs that violate it, and pushes the excess to the deficits. Excess
that can reach no deficit is dropped. See Király and Kovács, "Efficient implementations of
minimum-cost flow algorithms" (2012).
"""

from typing import NamedTuple

from torchflow.flow._numba.pseudoflow import Array
from torchflow.mincost._numba.residual_graph import (
    MATE_SATURATED,
    NODE_MASK,
    NONE,
    SATURATED,
    Instance,
    ResidualGraph,
    SearchTree,
    find_potentials,
    set_residual,
)

PHASE_BITS = 4  # each phase divides ε by 2 to this power
MAX_PATH_LENGTH = 6  # of a partial augmentation
MAX_TEST_SCANS = 10  # per node, in the search for potentials that end the phases early
MAX_PRICE, MAX_EXCESS = 2**61, 2**62
UNREACHED = 3 * 2**60  # the least offer of a saturated entry


class NodeState(NamedTuple):
    price: Array
    excess: Array
    current: Array  # no earlier entry of the node is admissible
    rank: Array  # the distance to a deficit in units of ε
    bucket: Array  # the first node of each rank
    path: Array


def run_cost_scaling(
    instance: Instance,
    graph: ResidualGraph,
    nodes: NodeState,
    lists: SearchTree,
    cancel_flag: Array,
) -> bool:
    """Make the zero flow in `graph` optimal. Return False if int64 might overflow."""
    node_count, max_cost = len(instance.supply), 0
    for node in range(node_count):
        nodes.price[node], nodes.excess[node] = 0, instance.supply[node]
        instance.potential[node] = abs(instance.supply[node])  # a bound on its excess
    for arc in range(len(instance.tail)):
        for node in (instance.tail[arc], instance.head[arc]):
            instance.potential[node] += instance.capacity[arc]
            if instance.potential[node] > MAX_EXCESS:
                return False
        if instance.capacity[arc] > 0:
            max_cost = max(max_cost, abs(instance.cost[arc]))
    exponent = phase_count = 0
    while max_cost >> exponent > 1:
        exponent += 1
    is_rescaled = False
    while not cancel_flag[0]:
        if exponent < PHASE_BITS and not is_rescaled:
            exponent += rescale_costs(graph, nodes.price, node_count)
            is_rescaled = True
        exponent = max(exponent - PHASE_BITS, 0)
        saturate_arcs(graph, nodes, node_count, 1 << exponent)
        if not discharge_nodes(graph, nodes, lists, node_count, exponent, cancel_flag):
            return False
        phase_count += 1
        if is_rescaled and exponent == 0:
            break
        if phase_count > 2:
            for node in range(node_count):
                instance.potential[node] = nodes.price[node]
            if find_potentials(graph, instance.potential, lists, MAX_TEST_SCANS * node_count):
                break
    return True


def rescale_costs(graph: ResidualGraph, price: Array, node_count: int) -> int:
    """Replace the costs by the reduced costs times 2^k > `node_count`, and return k.

    A 1-optimal flow is then optimal. The clamp affects only arcs whose flow is already final.
    """
    exponent = 0
    while node_count >> exponent:
        exponent += 1
    limit = MAX_PRICE >> (exponent + 2)
    for u in range(node_count):
        for entry in range(graph.first[u], graph.first[u + 1]):
            reduced_cost = graph.cost[entry] - price[u] + price[graph.head[entry] & NODE_MASK]
            graph.cost[entry] = max(-limit, min(reduced_cost, limit)) << exponent
    for node in range(node_count):
        price[node] = 0
    return exponent


def push_flow(graph: ResidualGraph, excess: Array, tail: int, entry: int, amount: int) -> None:
    mate, head = graph.mate[entry], graph.head[entry] & NODE_MASK
    forward, backward = graph.residual[entry] - amount, graph.residual[mate] + amount
    set_residual(graph, entry, head, forward, backward)
    set_residual(graph, mate, tail, backward, forward)
    excess[tail] -= amount
    excess[head] += amount


def compute_offer(graph: ResidualGraph, price: Array, entry: int) -> int:
    """Return the price of its tail at which `entry` has reduced cost 0, or at least `UNREACHED`."""
    head = graph.head[entry]
    return graph.cost[entry] + price[head & NODE_MASK] + ((head & SATURATED) << 31)


def saturate_arcs(graph: ResidualGraph, nodes: NodeState, node_count: int, epsilon: int) -> None:
    price = nodes.price
    for u in range(node_count):
        for entry in range(graph.first[u], graph.first[u + 1]):
            if compute_offer(graph, price, entry) < price[u] - epsilon:
                push_flow(graph, nodes.excess, u, entry, graph.residual[entry])


def discharge_nodes(
    graph: ResidualGraph,
    nodes: NodeState,
    lists: SearchTree,
    node_count: int,
    exponent: int,
    cancel_flag: Array,
) -> bool:
    """Remove all excess, in FIFO order. Return False if a price exceeds `MAX_PRICE`."""
    first, head, cost, residual = graph.first, graph.head, graph.cost, graph.residual
    price, excess, current, path = nodes.price, nodes.excess, nodes.current, nodes.path
    queue, is_queued = lists.queue, lists.is_queued
    front = back = 0
    for node in range(node_count):
        current[node], is_queued[node] = first[node], excess[node] > 0
        if excess[node] > 0:
            queue[back] = node
            back += 1
    relabel_budget = node_count  # until the next global update
    while front != back:
        start = queue[front]
        if relabel_budget <= 0:
            if cancel_flag[0] or not update_prices(graph, nodes, lists, node_count, exponent):
                return False
            relabel_budget = 3 * node_count // 2
        if excess[start] <= 0:
            front = front + 1 if front < node_count else 0
            is_queued[start] = 0
            continue
        tip, length = start, 0
        while length < MAX_PATH_LENGTH and excess[tip] >= 0:
            tip_price, lowest, has_admissible = price[tip], UNREACHED, False
            for entry in range(current[tip], first[tip + 1]):
                offer = compute_offer(graph, price, entry)
                if offer < tip_price:
                    current[tip], path[length], has_admissible = entry, entry, True
                    break
                lowest = min(lowest, offer)
            if has_admissible:
                tip, length = head[path[length]] & NODE_MASK, length + 1
                continue
            for entry in range(first[tip], current[tip]):
                lowest = min(lowest, compute_offer(graph, price, entry))
            previous = head[path[length - 2]] & NODE_MASK if length > 1 else start
            if length > 0:  # the path's last arc will not be admissible after this relabeling
                lowest = min(lowest, price[previous] - cost[path[length - 1]])
            elif lowest == UNREACHED:
                excess[start] = 0
                break
            if lowest > MAX_PRICE:
                return False
            price[tip], current[tip] = lowest + (1 << exponent), first[tip]
            tip, length = previous, max(length - 1, 0)
            relabel_budget -= 1
            if relabel_budget <= 0 and length == 0:
                break
        tail = start
        for step in range(length):
            entry = path[step]
            push_flow(graph, excess, tail, entry, min(excess[tail], residual[entry]))
            if excess[tail] > 0 and not is_queued[tail]:
                queue[back], is_queued[tail] = tail, 1
                back = back + 1 if back < node_count else 0
            tail = head[entry] & NODE_MASK
        if excess[tail] > 0 and not is_queued[tail]:
            queue[back], is_queued[tail] = tail, 1
            back = back + 1 if back < node_count else 0
    return True


def update_prices(
    graph: ResidualGraph, nodes: NodeState, lists: SearchTree, node_count: int, exponent: int
) -> bool:
    """Raise the prices until each excess has an admissible path to a deficit, by Dial's method.

    Returns False if a price would exceed `MAX_PRICE`.
    """
    first, head, cost = graph.first, graph.head, graph.cost
    price, excess, rank, bucket = nodes.price, nodes.excess, nodes.rank, nodes.bucket
    following, preceding = lists.next, lists.previous
    max_rank, pending_count = node_count, 0
    for node in range(node_count + 1):
        bucket[node] = NONE
    for node in range(node_count):
        rank[node] = NONE
        pending_count += excess[node] > 0
        if excess[node] < 0:
            insert_node(nodes, lists, node, 0)
    level = last_level = 0
    while pending_count and level <= max_rank:
        u = bucket[level]
        if u == NONE:
            level += 1
            continue
        bucket[level], last_level = following[u], level
        pending_count -= excess[u] > 0
        head_price = price[u]
        for entry in range(first[u], first[u + 1]):
            v = head[entry] & NODE_MASK
            reduced_cost = head_price - cost[entry] - price[v]
            new_rank = min(level + (reduced_cost >> exponent) + 1, max_rank)
            if ((head[entry] & MATE_SATURATED) == 0) & (new_rank < rank[v]):
                if rank[v] != NONE:
                    if bucket[rank[v]] == v:
                        bucket[rank[v]] = following[v]
                    else:
                        following[preceding[v]] = following[v]
                        if following[v] != NONE:
                            preceding[following[v]] = preceding[v]
                insert_node(nodes, lists, v, new_rank)
    for node in range(node_count):
        if pending_count and rank[node] == NONE:
            excess[node] = 0
        price[node] += min(rank[node], last_level) << exponent
        nodes.current[node] = first[node]
        if price[node] > MAX_PRICE:
            return False
    return True


def insert_node(nodes: NodeState, lists: SearchTree, node: int, rank: int) -> None:
    successor = nodes.bucket[rank]
    nodes.rank[node], nodes.bucket[rank], lists.next[node] = rank, node, successor
    if successor != NONE:
        lists.previous[successor] = node

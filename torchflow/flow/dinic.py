"""Dinic's blocking flows on Python lists and integers, for graphs of a few hundred edges.

Interpreted, this is several times faster than `mincut`, and arbitrary-precision integers represent
every float exactly. The result has the same properties.
"""

import math
from typing import Any

from torchflow.flow._numba.mincut import SINK, SOURCE


def solve_max_flow(
    u: list[int], v: list[int], forward: list[Any], backward: list[Any], role: list[int]
) -> tuple[list[Any], list[bool]] | None:
    """Return the flow and the smallest minimum-cut source side, or None if it is unbounded."""
    m, capacity, scale, infinite_capacity = len(u), forward + backward, None, math.inf
    if m and isinstance(forward[0], float):
        ratios = {c: c.as_integer_ratio() for c in set(capacity) - {math.inf}}
        scale = max((denominator for _, denominator in ratios.values()), default=1)
        units = {
            c: numerator * (scale // denominator) for c, (numerator, denominator) in ratios.items()
        }
        infinite_capacity = units[math.inf] = 2 * m * max(units.values(), default=0) + 1
        capacity = [units[c] for c in capacity]

    # Arc e runs along edge e, and arc m + e against it. So arc a - m is the opposite of a.
    head, residual, arcs = v + u, capacity.copy(), [list[int]() for _ in role]
    for arc, tail in enumerate(u + v):
        arcs[tail].append(arc)
    sources, value = [node for node, node_role in enumerate(role) if node_role == SOURCE], 0
    while True:
        incoming, sinks = _build_level_graph(arcs, head, residual, role, sources)
        if not sinks:
            break
        value += sum(_augment_to_sink(sink, incoming, head, residual, role) for sink in sinks)
    if value >= infinite_capacity:
        return None
    flow = [initial - remaining for initial, remaining in zip(capacity[:m], residual, strict=False)]
    side = [each is not None for each in incoming]
    return (flow if scale is None else [_convert_to_float(each, scale) for each in flow]), side


def _build_level_graph(
    arcs: list[list[int]],
    head: list[int],
    residual: list[int],
    role: list[int],
    frontier: list[int],
) -> tuple[list[Any], list[int]]:
    """Return each node's incoming level-graph arcs (None if unreached), and the sinks reached."""
    incoming: list[Any] = [[] if node_role == SOURCE else None for node_role in role]
    sinks: list[int] = []
    while frontier:
        next_level: dict[int, list[int]] = {}
        for node in frontier:
            for arc in arcs[node]:
                if incoming[head[arc]] is None and residual[arc]:
                    next_level.setdefault(head[arc], []).append(arc)
        frontier = []
        for node, level_arcs in next_level.items():
            incoming[node] = level_arcs
            (sinks if role[node] == SINK else frontier).append(node)
    return incoming, sinks


def _augment_to_sink(
    sink: int, incoming: list[Any], head: list[int], residual: list[int], role: list[int]
) -> int:
    """Augment in the level graph until no path reaches `sink`. Return the total flow."""
    m, total, node, path = len(head) // 2, 0, sink, list[int]()
    while True:
        if role[node] == SOURCE:
            amount = min([residual[arc] for arc in path])
            for arc in path:
                residual[arc] -= amount
                residual[arc - m] += amount
            total, node, path = total + amount, sink, []
        elif not incoming[node]:
            if not path:
                return total
            node = head[path.pop()]
            incoming[node].pop()
        elif residual[arc := incoming[node][-1]]:
            path.append(arc)
            node = head[arc - m]
        else:
            incoming[node].pop()


def _convert_to_float(units: int, scale: int) -> float:
    try:
        return units / scale
    except OverflowError:
        return math.inf if units > 0 else -math.inf

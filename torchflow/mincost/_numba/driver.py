"""Solves each problem of a batch by cost scaling or by the network simplex method."""

from typing import NamedTuple

from torchflow.flow._numba.pseudoflow import Array
from torchflow.mincost._numba.cost_scaling import NodeState, run_cost_scaling
from torchflow.mincost._numba.network_simplex import PricedArcs, SpanningTree, run_network_simplex
from torchflow.mincost._numba.residual_graph import (
    Instance,
    ResidualGraph,
    SearchTree,
    build_residual_graph,
    find_potentials,
)


class Workspace(NamedTuple):
    graph: ResidualGraph
    search_tree: SearchTree
    nodes: NodeState
    arcs: PricedArcs
    spanning_tree: SpanningTree
    cancel_flag: Array


def solve_instances(
    batch: Instance,
    node_start: Array,
    arc_start: Array,
    uses_scaling: Array,
    workspace: Workspace,
    start: int,
    stop: int,
) -> None:
    """Solve problems `start` to `stop`. Each numbers its nodes from 0, and its outputs are 0."""
    for index in range(start, stop):
        first_arc, last_arc = arc_start[index], arc_start[index + 1]
        first_node, last_node = node_start[index], node_start[index + 1]
        instance = Instance(
            batch.tail[first_arc:last_arc],
            batch.head[first_arc:last_arc],
            batch.cost[first_arc:last_arc],
            batch.capacity[first_arc:last_arc],
            batch.supply[first_node:last_node],
            batch.flow[first_arc:last_arc],
            batch.potential[first_node:last_node],
        )
        solve_instance(instance, uses_scaling[index], workspace)


def solve_instance(instance: Instance, uses_scaling: bool, workspace: Workspace) -> None:
    """Write an optimal flow, and the least non-negative potentials that prove it."""
    graph, search_tree, nodes, arcs, spanning_tree, cancel_flag = workspace
    if uses_scaling:
        build_residual_graph(instance, graph, nodes.current)
    if uses_scaling and run_cost_scaling(instance, graph, nodes, search_tree, cancel_flag):
        for arc in range(len(instance.tail)):
            if instance.capacity[arc] > 0:
                instance.flow[arc] = instance.capacity[arc] - graph.residual[graph.entry[arc]]
    else:
        run_network_simplex(instance, arcs, spanning_tree, cancel_flag)
    build_residual_graph(instance, graph, nodes.current)
    for node in range(len(instance.supply)):
        instance.potential[node] = 0
    find_potentials(graph, instance.potential, search_tree, 2**62)

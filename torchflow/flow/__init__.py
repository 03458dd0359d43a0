"""Maximum flows and minimum cuts, many commodities, and oblivious routing."""

from torchflow.flow.certificate import MaxFlow, Round
from torchflow.flow.concurrent import ConcurrentFlow, concurrent_flow
from torchflow.flow.graph_cut import GraphCut, solve_graph_cut
from torchflow.flow.max_flow_dispatch import max_flow
from torchflow.flow.oblivious import ObliviousRouting, oblivious_routing

__all__ = [
    "ConcurrentFlow",
    "GraphCut",
    "MaxFlow",
    "ObliviousRouting",
    "Round",
    "concurrent_flow",
    "max_flow",
    "oblivious_routing",
    "solve_graph_cut",
]

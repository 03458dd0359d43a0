"""Graphs, their conversions and their generators."""

from torchflow.graph import generators
from torchflow.graph.core import Graph
from torchflow.graph.flow_problem import FlowProblem
from torchflow.graph.graph_input import GraphInput

__all__ = ["FlowProblem", "Graph", "GraphInput", "generators"]

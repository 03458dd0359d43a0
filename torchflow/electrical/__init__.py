"""Laplacian solves, and the electrical quantities that follow from them."""

from torchflow.electrical.centrality import (
    current_flow_betweenness,
    current_flow_closeness,
    edge_current_flow_betweenness,
    total_resistance,
)
from torchflow.electrical.current_maps import current_map
from torchflow.electrical.flows import ElectricalFlow, electrical_flow
from torchflow.electrical.resistance import (
    compute_resistance_matrix,
    effective_resistance,
    resistance_embedding,
)
from torchflow.electrical.rewiring import resistance_shortcuts
from torchflow.electrical.solver import LaplacianSolver, harmonic, solve
from torchflow.linalg.refinement import Solution

__all__ = [
    "ElectricalFlow",
    "LaplacianSolver",
    "Solution",
    "compute_resistance_matrix",
    "current_flow_betweenness",
    "current_flow_closeness",
    "current_map",
    "edge_current_flow_betweenness",
    "effective_resistance",
    "electrical_flow",
    "harmonic",
    "resistance_embedding",
    "resistance_shortcuts",
    "solve",
    "total_resistance",
]

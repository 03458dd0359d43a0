"""Graph files: edge lists, METIS, Matrix Market, DIMACS, Gset, TNTP and NumPy archives."""

from torchflow.io.reading import GraphFile, load, read, read_flow_problem, read_min_cost_problem
from torchflow.io.tntp import Trips, read_trips
from torchflow.io.writing import write

__all__ = [
    "GraphFile",
    "Trips",
    "load",
    "read",
    "read_flow_problem",
    "read_min_cost_problem",
    "read_trips",
    "write",
]

"""The NetworkX backend. `import networkx` loads this module, so it imports no torch."""

from typing import Any

FUNCTIONS = {
    "algebraic_connectivity": "spectral",
    "current_flow_betweenness_centrality": "currents",
    "current_flow_betweenness_centrality_subset": "currents",
    "current_flow_closeness_centrality": "currents",
    "edge_current_flow_betweenness_centrality": "currents",
    "edge_current_flow_betweenness_centrality_subset": "currents",
    "effective_graph_resistance": "currents",
    "fiedler_vector": "spectral",
    "maximum_flow_value": "flows",
    "min_cost_flow": "min_cost",
    "min_cost_flow_cost": "min_cost",
    "minimum_cut": "flows",
    "minimum_cut_value": "flows",
    "network_simplex": "min_cost",
    "pagerank": "spectral",
    "resistance_distance": "currents",
}
"""The functions that the backend implements, and the module of each."""


def describe() -> dict[str, Any]:
    """Return the backend's metadata, which NetworkX adds to its docstrings."""
    return {
        "backend_name": "torchflow",
        "project": "torchflow",
        "package": "torchflow",
        "short_summary": "Certified sparse graph algorithms on PyTorch.",
        "functions": {name: {} for name in FUNCTIONS},
    }

"""Minimum-cost flows, and optimal transport on graphs."""

from torchflow.graph.min_cost_problem import MinCostProblem
from torchflow.mincost.certificate import MinCostFlow
from torchflow.mincost.min_cost_flow import solve_min_cost_flow
from torchflow.mincost.wasserstein import compute_wasserstein_distance

__all__ = ["MinCostFlow", "MinCostProblem", "compute_wasserstein_distance", "solve_min_cost_flow"]

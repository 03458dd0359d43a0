"""Calls that launch each Triton kernel of the separator, for test_compilation.py."""

import networkx as nx
import torch

from tests.cuts.checks import make_problem
from torchflow.cuts._triton.moves import bind_move_step
from torchflow.cuts.synchronous_refinement import create_move_state


def run_workload():
    for graph in (nx.wheel_graph(70), nx.path_graph(5)):
        problem, side = make_problem(graph, 0.4)[0], torch.zeros(len(graph), 1, dtype=torch.bool)
        bind_move_step(problem, create_move_state(problem, side, 1, torch.Generator()))()

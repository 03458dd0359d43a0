"""A tiny call of each public name of `torchflow.mincost`, and of its reader and its plot."""

from pathlib import Path

import torch

import torchflow as tf
from torchflow import plot
from torchflow.graph import generators

SAMPLE = Path(__file__).parents[2] / "datasets" / "depots.min"


def solve_sample(device, **options):
    return tf.solve_min_cost_flow(tf.read_min_cost_problem(SAMPLE, device=device), **options)


def differentiate_flow(device):
    problem = tf.read_min_cost_problem(SAMPLE, device=device)
    cost = problem.cost.double().requires_grad_()
    flow = tf.solve_min_cost_flow(problem, cost=cost, lower_bound=-1, regularization=1).flow
    return torch.autograd.grad(flow.square().sum(), cost)


def compute_distances(device):
    mass = torch.rand(9, 3, device=device).softmax(0)
    g = generators.grid(3, 3, device=device)
    return tf.compute_wasserstein_distance(g, mass[:, 0], mass, method="electrical")


def plot_transport(device):
    problem = tf.read_min_cost_problem(SAMPLE, device=device)
    return plot.transport(problem.graph, tf.solve_min_cost_flow(problem), supply=problem.supply)


CALLS = {
    "solve_min_cost_flow": solve_sample,
    "solve_min_cost_flow, electrical": lambda device: solve_sample(device, method="electrical"),
    "solve_min_cost_flow, regularized": differentiate_flow,
    "compute_wasserstein_distance": compute_distances,
    "read_min_cost_problem": lambda device: tf.read_min_cost_problem(SAMPLE, device=device),
    "transport": plot_transport,
}

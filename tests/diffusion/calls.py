"""A tiny call of each diffusion, by each of its methods."""

import math

import torch

import torchflow as tf
from tests.calls import make_ramp
from tests.electrical.calls import bind_grid
from torchflow.graph import generators

CALLS = {
    "heat_kernel": bind_grid(lambda g: tf.heat_kernel(g, make_ramp(g), [1e9, 1, math.inf])),
    "pagerank": bind_grid(lambda g: tf.pagerank(g, make_ramp(g), restart=[1e-6, 0.2, 0])),
    "lazy_walk": bind_grid(lambda g: [tf.lazy_walk(g, make_ramp(g), steps) for steps in (3, 200)]),
    "pagerank, directed": bind_grid(lambda g: tf.pagerank(g.edges, make_ramp(g).abs())),
    "lazy_walk, directed": bind_grid(lambda g: tf.lazy_walk(g.edges, make_ramp(g), 3)),
    "compute_return_probabilities": lambda device: [
        tf.compute_return_probabilities(generators.path(size, device=device), 2)
        for size in (3, 400, 1030)
    ],
    "apply_spectral_filter": bind_grid(
        lambda g: [tf.apply_spectral_filter(g, make_ramp(g), f) for f in (torch.cos, torch.sqrt)]
    ),
    "diffusion_matrix": bind_grid(lambda g: tf.diffusion_matrix(g, 3)),
    "lowest_eigenpairs": lambda device: [
        tf.lowest_eigenpairs(generators.grid(side, side, device=device), 2) for side in (4, 21)
    ],
}

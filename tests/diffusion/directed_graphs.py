"""Seeded arcs with loops, duplicates, dangling and isolated nodes, and their walk matrices."""

import torch


def make_arcs(seed, size, device, density=2):
    """Return the (2, a) arcs, of which the first joins the last node, and their weights."""
    generator = torch.Generator().manual_seed(seed)
    arcs = torch.randint(size, (2, density * size), generator=generator)
    arcs[0, 0] = size - 1
    weight = torch.randn(density * size, dtype=torch.float64, generator=generator).mul(2).exp()
    return arcs.to(device), weight.to(device)


def create_dense_walk(arcs, weight, size, normalization="random_walk"):
    """Return the matrix that moves values along the arcs, and the mask of its dangling nodes."""
    matrix = weight.new_zeros(size, size).index_put((arcs[1], arcs[0]), weight, accumulate=True)
    degree = matrix.sum(0 if normalization == "random_walk" else 1)
    inverse = 1 / degree.where(degree > 0, torch.inf)
    if normalization == "symmetric":
        inverse = degree.where(degree > 0, 1).rsqrt() * (degree > 0)
        return inverse[:, None] * matrix * inverse, degree == 0
    return matrix * (inverse if normalization == "random_walk" else inverse[:, None]), degree == 0
